"""An entropy code for a vector of whole numbers, most of them zero or small.

Blocks of similar magnitude are pooled into classes. Within a class, each question "has it another
binary digit?" is answered for all numbers at once, as the Rice-coded gaps between the rarer
answers (Golomb, 1966). So the code adapts as an arithmetic coder would, in whole-array operations.
"""

import numpy as np

from fedling.errors import FormatError
from fedling.plan.format import Array

BLOCK = 128
MAX_DIGITS = 24
MAX_CLASS = 31


def pack_integers(values: Array) -> bytes:
    blocks = np.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
    classes = np.frexp(np.abs(blocks).sum(1))[1]
    bits = _vector(np.diff(classes, prepend=0))
    for each in np.unique(classes[classes > 0]):
        bits += _vector(blocks[classes == each].ravel())
    return np.packbits(np.concatenate(bits)).tobytes() if bits else b""


def unpack_integers(data: bytes, count: int) -> Array:
    reader, blocks = _Reader(data), np.zeros((-(-count // BLOCK), BLOCK), np.int32)
    classes = np.cumsum(reader.vector(len(blocks)))
    if classes.min(initial=0) < 0 or classes.max(initial=0) > MAX_CLASS:
        raise FormatError("malformed: a block of numbers has no valid class")
    for each in np.unique(classes[classes > 0]):
        members = np.flatnonzero(classes == each)
        blocks[members] = reader.vector(BLOCK * len(members)).reshape(-1, BLOCK)
    if -(-reader.position // 8) != len(data):
        raise FormatError("wrong shape: the numbers go on past the model's tensors")
    return blocks.ravel()[:count]


def _vector(values: Array) -> list[Array]:
    bits, magnitudes, digit = [], np.abs(values), 0
    while len(magnitudes):
        longer = magnitudes >> digit > 0
        bits += _answers(longer)
        magnitudes = magnitudes[longer]
        if digit:
            bits.append(magnitudes >> (digit - 1) & 1 > 0)
        digit += 1
    return [*bits, values[values != 0] < 0]


def _answers(yes: Array) -> list[Array]:
    size, count = len(yes), int(np.count_nonzero(yes))
    header = _fixed(np.array([count]), size.bit_length())
    rare = np.flatnonzero(yes if 2 * count <= size else ~yes)
    if not len(rare):
        return [header]
    gaps, width = _steps(rare + 1) - 1, _rice_width(size, len(rare))
    ends = np.cumsum((gaps >> width) + 1)
    unary = np.zeros(ends[-1], bool)
    unary[ends - 1] = True
    return [header, unary, _fixed(gaps, width)]


def _steps(rising: Array) -> Array:
    """From zero. On short vectors `np.diff` takes longer to set up than to run."""
    steps = rising.copy()
    steps[1:] -= rising[:-1]
    return steps


def _fixed(values: Array, width: int) -> Array:
    bits: Array = (values[:, None] >> np.arange(width)[::-1] & 1 > 0).ravel()
    return bits


def _rice_width(size: int, rare: int) -> int:
    return ((3 * size - 2 * rare) // (3 * rare)).bit_length() - 1


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._bits, self.position = np.unpackbits(np.frombuffer(data, np.uint8)), 0

    def vector(self, size: int) -> Array:
        values = np.zeros(size, np.int32)
        nonzero = longer = np.flatnonzero(self._answers(size))
        values[nonzero], digit = 1, 1
        while len(longer := longer[self._answers(len(longer))]):
            if digit == MAX_DIGITS:
                raise FormatError(f"malformed: a number has more than {MAX_DIGITS} binary digits")
            # The leading one moves up a place, and the digit that was read takes its place.
            values[longer] += (1 + self._take(len(longer)).astype(np.int32)) << (digit - 1)
            digit += 1
        values[nonzero[self._take(len(nonzero)) > 0]] *= -1
        return values

    def _answers(self, size: int) -> Array:
        count = int(self._fixed(1, size.bit_length())[0])
        if count > size:
            raise FormatError("malformed: more answers than questions")
        yes, rare = np.full(size, 2 * count > size), min(count, size - count)
        if rare:
            width = _rice_width(size, rare)
            ends = np.flatnonzero(self._bits[self.position :][: rare + (size >> width)])[:rare] + 1
            if len(ends) < rare:
                raise FormatError("wrong shape: the numbers end too soon")
            self._take(int(ends[-1]))
            gaps = (_steps(ends) - 1 << width) + self._fixed(rare, width)
            places = np.cumsum(gaps + 1) - 1
            if places[-1] >= size:
                raise FormatError("malformed: a gap leads past the end")
            yes[places] ^= True
        return yes

    def _fixed(self, count: int, width: int) -> Array:
        values: Array = self._take(count * width).reshape(count, width) @ (
            1 << np.arange(width)[::-1]
        )
        return values

    def _take(self, count: int) -> Array:
        start, self.position = self.position, self.position + count
        if self.position > len(self._bits):
            raise FormatError("wrong shape: the numbers end too soon")
        return self._bits[start : self.position]
