"""Cuts a file into chunks of whole lines, in which each row is one line."""

import codecs
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from fedling.data.blocks import BLOCK_BYTES, DataError
from fedling.plan.format import Array

CHUNK_BYTES = BLOCK_BYTES // 2
MAX_LINE_BYTES = 100_000
MAX_LINES_IN_CELL = 20

DAMAGED = b"\0"
"""Stands for a line that held NUL bytes or a quote that never closes."""

_OPENS = re.compile(rb'(?:^|[,;\t| ])"(?:[^"]|"")*$')
_CLOSES = re.compile(rb'(?:[^"]|"")*"(?:[,;\t| ]|$)')


@dataclass(frozen=True)
class Chunk:
    """`text` ends in a newline. If the file does not, its last line is a chunk of its own, which
    is `unfinished`."""

    text: bytes
    first_line: int
    ends: Array
    unfinished: bool = False

    def line(self, index: int) -> str:
        return self.text[self.ends[index - 1] + 1 if index else 0 : self.ends[index]].decode()


def places_of(character: str, text: bytes) -> Array:
    return np.flatnonzero(np.frombuffer(text, np.uint8) == ord(character))


def chunks_of(file: Path) -> Iterator[Chunk]:
    rest, line = b"", 1
    for piece in _pieces(file):
        text = rest + piece
        if b"\0" in text:
            text = re.sub(rb"\0+", DAMAGED, text)
        _check_lengths(text, file, line)
        cut = text.rfind(b"\n") + 1
        rest = text[cut:]
        if cut:
            chunk = _mended(text[:cut], line)
            line += len(chunk.ends)
            yield chunk
    if rest:
        yield _mended(rest + b"\n", line, unfinished=True)


def _pieces(file: Path) -> Iterator[bytes]:
    # The decoder is never told of the end, where a power failure may have cut a character.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), True)
    with file.open("rb") as stream:
        while piece := stream.read(CHUNK_BYTES):
            try:
                yield decoder.decode(piece).encode()
            except UnicodeDecodeError:
                raise DataError(f"{file.name} is not UTF-8 text; save it as UTF-8 CSV") from None
    if decoder.getstate()[1] & 1:  # It holds back a last CR, in case LF follows.
        yield b"\n"


def _check_lengths(text: bytes, file: Path, first_line: int) -> None:
    start = 0
    while len(text) - start > MAX_LINE_BYTES:
        end = text.rfind(b"\n", start, start + MAX_LINE_BYTES + 1)
        if end < 0:
            line = first_line + text.count(b"\n", 0, start)
            raise DataError(
                f"{file.name}: line {line} is over {MAX_LINE_BYTES:,} bytes; is the file a table?"
            )
        start = end + 1


def _mended(text: bytes, first_line: int, unfinished: bool = False) -> Chunk:
    if b"\0" in text:
        text = b"\n".join(DAMAGED if b"\0" in line else line for line in text.split(b"\n"))
    ends = places_of("\n", text)
    if b'"' in text:
        quotes = np.diff(np.searchsorted(places_of('"', text), ends), prepend=0)
        if odd := np.flatnonzero(quotes % 2).tolist():
            text = _close_quotes(text.split(b"\n"), odd)
            ends = places_of("\n", text)
    return Chunk(text, first_line, ends, unfinished)


def _close_quotes(lines: list[bytes], odd: list[int]) -> bytes:
    """Joins the lines of a quoted cell, leaving blank ones so that line numbers hold."""
    for first, last in pairwise([*odd, odd[-1] + MAX_LINES_IN_CELL]):
        if not _OPENS.search(lines[first]):
            continue
        if last - first < MAX_LINES_IN_CELL and _CLOSES.match(lines[last]):
            lines[first : last + 1] = [b" ".join(lines[first : last + 1])] + [b""] * (last - first)
        else:
            lines[first] = DAMAGED
    return b"\n".join(lines)
