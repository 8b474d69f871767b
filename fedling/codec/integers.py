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
_PLACE_VALUES = 1 << np.arange(62, -1, -1, dtype=np.int64)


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
    for each in np.bincount(classes)[1:].nonzero()[0] + 1:
        members = (classes == each).nonzero()[0]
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
    """Most of its vectors are short, so it counts calls to numpy more than arithmetic."""

    def __init__(self, data: bytes) -> None:
        self._data, self.position = data, 0
        self._bits = np.unpackbits(np.frombuffer(data, np.uint8)).view(bool)

    def vector(self, size: int) -> Array:
        nonzero = longer = self._yeses(size)
        digits: list[tuple[int, Array, Array]] = []
        while len(longer := self._yeses(asked := len(longer))):
            if len(digits) + 1 == MAX_DIGITS:
                raise FormatError(f"malformed: a number has more than {MAX_DIGITS} binary digits")
            digits.append((asked, longer, self._take(len(longer))))
        # From the leading ones down, each digit joins the numbers that have it.
        magnitudes = np.ones(asked, np.int32)
        for asked, longer, digit in reversed(digits):
            upper, magnitudes = magnitudes, np.ones(asked, np.int32)
            magnitudes[longer] = upper + upper + digit
        values = np.zeros(size, np.int32)
        values[nonzero] = magnitudes - 2 * magnitudes * self._take(len(nonzero))
        return values

    def _yeses(self, size: int) -> Array:
        """Their places among so many answers."""
        count = self._number(size.bit_length())
        if count > size:
            raise FormatError("malformed: more answers than questions")
        if count in (0, size):
            return np.arange(count)
        if 2 * count <= size:
            return self._places(count, size)
        yes = np.ones(size, bool)
        yes[self._places(size - count, size)] = False
        return yes.nonzero()[0]

    def _places(self, rare: int, size: int) -> Array:
        width, start = _rice_width(size, rare), self.position
        places: Array = self._bits[start : start + rare + (size >> width)].nonzero()[0][:rare]
        if len(places) < rare:
            raise FormatError("wrong shape: the numbers end too soon")
        self.position += int(places[-1]) + 1
        if width:
            # The zeros before a one are the sum of the high parts of all gaps so far.
            low = self._take(rare * width).reshape(rare, width) @ _PLACE_VALUES[-width:]
            earlier = np.arange(rare)
            places = (places - earlier << width) + low.cumsum() + earlier
        if places[-1] >= size:
            raise FormatError("malformed: a gap leads past the end")
        return places

    def _number(self, width: int) -> int:
        first_byte = self.position // 8
        self._take(width)
        covering = int.from_bytes(self._data[first_byte : (self.position + 7) // 8], "big")
        return covering >> (-self.position % 8) & (1 << width) - 1

    def _take(self, count: int) -> Array:
        start, self.position = self.position, self.position + count
        if self.position > len(self._bits):
            raise FormatError("wrong shape: the numbers end too soon")
        return self._bits[start : self.position]
