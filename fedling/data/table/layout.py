"""Finds the header and the first row among a file's first lines."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fedling.data.blocks import DataError
from fedling.data.names import key_of
from fedling.data.spec import DataSpec, listed
from fedling.data.table.cells import (
    is_blank,
    is_comment,
    is_value,
    is_word,
    late_lines,
    separator_of,
    split,
)
from fedling.data.table.header import Line, after_units, header_of
from fedling.data.table.text import Chunk, chunks_of

SAMPLE_LINES = 100
TYPICAL_ROWS = 8
MAX_COLUMNS = 2000


@dataclass(frozen=True)
class Layout:
    """Rows have `width` cells, of which those after the first `filled` are empty. `names` has the
    keys of the header, if there is one. `preamble` is the text above `first_line`, and `sample`
    some early rows."""

    separator: str
    width: int
    filled: int
    names: tuple[str, ...]
    first_line: int
    preamble: frozenset[str]
    sample: list[list[str]]


def layout_of(file: Path, chunks: Iterator[Chunk], spec: DataSpec) -> Layout | None:
    """None if the file has no rows."""
    texts = dict(islice(_texts(chunks), SAMPLE_LINES))
    whole = {number: text for number, text in texts.items() if "\0" not in text}
    if not whole:
        if len(texts) > 1:
            raise DataError(f"{file.name} is not UTF-8 text; save it as UTF-8 CSV")
        return None
    if len(whole) == 2 and _is_cut_short(file, *whole.values()):
        whole.popitem()
    separator = separator_of(list(whole.values()), spec.decimal == "comma")
    lines = [Line(number, text, separator) for number, text in whole.items()]
    late = [split(text, separator) for text in late_lines(list(whole.values()), 2 * TYPICAL_ROWS)]
    widths = Counter(map(len, late))
    if len(late) < TYPICAL_ROWS:
        widths = Counter(len(cells) for cells in late if any(map(is_value, cells))) or widths
    width = max(widths, key=lambda width: (widths[width], width))
    if width > MAX_COLUMNS:
        raise DataError(f"{file.name} has {width:,} columns; the limit is {MAX_COLUMNS:,}")
    typical = [cells for cells in late if len(cells) == width][-TYPICAL_ROWS:]
    valued = [i for i in range(width) if any(is_value(cells[i]) for cells in typical)]

    asked = (spec.label, spec.features, spec.time, spec.group, spec.ignore)
    wanted = {key_of(name) for given in asked for name in listed(given) if isinstance(name, str)}
    header, names = header_of(lines, typical, valued, wanted)
    if header:
        first_line = after_units(lines, header, valued)
    elif valued:
        first_line = next(line.number for line in lines if _starts_rows(line, width))
        if spec.decimal == "auto" and _may_be_one_column(lines, first_line, typical):
            raise DataError(
                f"{file.name} may have two columns, or one with decimal commas; "
                "set `decimal` to point or comma"
            )
    elif sum(not is_comment(line.text) for line in lines) > 1:
        raise DataError(f"{file.name} has no column of numbers in its first {SAMPLE_LINES} lines")
    else:
        return None
    if first_line > max(texts) and len(texts) < SAMPLE_LINES:
        return None
    rows = (n.cells for n in lines if n.number >= first_line and len(n.cells) == width)
    sample = list(islice(rows, TYPICAL_ROWS))
    sample += typical if next(rows, None) else []
    filled = width
    while filled > 1 and not any(row[filled - 1] for row in (names, *sample) if row):
        filled -= 1
    preamble = frozenset(line.text.strip() for line in lines if line.number < first_line)
    return Layout(separator, width, filled, names, first_line, preamble, sample)


def _texts(chunks: Iterator[Chunk]) -> Iterator[tuple[int, str]]:
    """A long run of comments must leave room for rows. Its end may hold the header."""
    held: deque[tuple[int, str]] = deque(maxlen=TYPICAL_ROWS)
    for chunk in chunks:
        for index in range(len(chunk.ends)):
            if is_blank(text := chunk.line(index)):
                continue
            if not is_comment(text):
                yield from held
                held.clear()
                yield chunk.first_line + index, text
            else:
                held.append((chunk.first_line + index, text))
    yield from held


def _is_cut_short(file: Path, header: str, row: str) -> bool:
    """A file's only row, if a power failure cut it, would pass for the pattern of its rows."""
    separator = separator_of([header], False)
    names, cells = split(header.rstrip(separator), separator), split(row, separator)
    is_short = len(cells) < len(names) and not any(map(is_value, names))
    return is_short and any(chunk.unfinished for chunk in chunks_of(file))


def _may_be_one_column(lines: list[Line], first_line: int, typical: list[list[str]]) -> bool:
    above = [line for line in lines if line.number < first_line and not is_comment(line.text)]
    if not above or above[-1].cells[1:] or above[-1].separator != ",":
        return False
    return all(re.fullmatch(r"-?\d+,\d+", ",".join(row)) for row in typical)


def _starts_rows(line: Line, width: int) -> bool:
    values, words = (sum(map(test, line.cells)) for test in (is_value, is_word))
    if len(line.cells) != width:
        return values > words
    return values > 0 or (words < sum(map(bool, line.cells)) and not is_comment(line.text))
