"""Has Arrow split chunks into columns, and settles what their spelling leaves in doubt."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from fedling.data.blocks import DataError
from fedling.data.spec import DataSpec
from fedling.data.table.arrow import joined, require_room, to_numpy
from fedling.data.table.cells import SPACES
from fedling.data.table.columns import Roles, title_of
from fedling.data.table.layout import Layout
from fedling.data.table.numbers import NUMBER, numbers_of, readings
from fedling.data.table.text import Chunk, chunks_of, places_of
from fedling.data.table.times import COMPACT_DATE, doubtful_dates, times_of
from fedling.plan.format import Array

_NULLS = ["", "NA", "N/A", "null", "NULL", "None"]


class Parsed(NamedTuple):
    """`rows` and `ragged` are places among the chunk's lines: those with the right number of
    cells, and the others. The rest have an entry for each of `rows`, by column."""

    rows: Array
    ragged: Array
    numbers: dict[int, Array]
    unreadable: dict[int, Array]
    texts: dict[int, pa.Array]


class Parser:
    def __init__(self, file: Path, layout: Layout, roles: Roles, spec: DataSpec) -> None:
        self._file, self._layout, self._roles = file, layout, roles
        counter = self._counter = roles.time if self._time_is_number() else []
        targets = roles.label if spec.task == "regression" else []
        self._numeric = sorted({*roles.features, *targets, *counter})
        self._textual = {*roles.group, *range(layout.filled, layout.width)}
        self._textual.update(() if counter else roles.time, () if targets else roles.label)
        shown, _ = readings(row[i] for row in layout.sample for i in self._numeric)
        self._mark = {"point": ".", "comma": ",", "auto": shown}[spec.decimal]
        self._day_first = None if spec.dates == "auto" else spec.dates == "day-first"

    def _time_is_number(self) -> bool:
        if len(self._roles.time) != 1:
            return False
        cells = [row[self._roles.time[0]] for row in self._layout.sample]
        cells = [cell for cell in cells if cell]
        numbers = sum(
            any(number.fullmatch(cell) for number in NUMBER.values())
            and not COMPACT_DATE.fullmatch(cell)
            for cell in cells
        )
        return 2 * numbers > len(cells)

    def parse(self, chunk: Chunk) -> Parsed:
        plain = [i for i in self._numeric if i not in self._textual]
        try:
            # Until the decimal mark is known, only whole numbers are safe to leave to Arrow.
            dtype = np.float64 if self._mark else np.int64
            kind = pa.from_numpy_dtype(dtype)
            rows, ragged, texts = self._split(chunk, dict.fromkeys(plain, kind))
            numbers = {i: to_numpy(texts.pop(i), dtype) for i in plain}
        except pa.ArrowInvalid:
            (rows, ragged, texts), numbers = self._split(chunk, {}), {}
        unreadable = {}
        for i in self._numeric:
            if i not in numbers:
                self._mark = self._mark or self._mark_in_file()
                numbers[i], unreadable[i] = numbers_of(texts[i], self._mark)
        return Parsed(rows, ragged, numbers, unreadable, texts)

    def times(self, parsed: Parsed) -> tuple[Array, Array]:
        if self._counter:
            first, none = self._counter[0], np.zeros(len(parsed.rows), bool)
            return parsed.numbers[first].astype(float), parsed.unreadable.get(first, none)
        cells = joined(parsed.texts, self._roles.time)

        def day_first() -> bool:
            if self._day_first is None:
                self._day_first = self._day_first_in_file(cells)
            return self._day_first

        return times_of(cells, day_first)

    def _split(
        self, chunk: Chunk, kinds: dict[int, pa.DataType]
    ) -> tuple[Array, Array, dict[int, pa.Array]]:
        layout, wanted = self._layout, sorted({*self._numeric, *self._textual})
        above = min(max(layout.first_line - chunk.first_line, 0), len(chunk.ends))
        start = chunk.ends[above - 1] + 1 if above else 0
        text, ends = chunk.text[start:], chunk.ends[above:] - start
        if (tidy := _tidied(text, layout.separator)) is not text:
            text, ends = tidy, places_of("\n", tidy)
        lines = np.flatnonzero(np.diff(ends, prepend=-1) > 1) + above
        ragged: list[int] = []

        def note(row: csv.InvalidRow) -> str:
            ragged.append(row.number - 1)
            return "skip"

        require_room(len(text))
        table = csv.read_csv(
            pa.BufferReader(text or b"\n"),
            csv.ReadOptions(
                use_threads=False,
                block_size=len(text) + 1,
                column_names=[str(i) for i in range(layout.width)],
            ),
            csv.ParseOptions(
                delimiter=layout.separator,
                invalid_row_handler=note,
            ),
            csv.ConvertOptions(
                check_utf8=False,
                column_types={str(i): kinds.get(i, pa.string()) for i in wanted},
                include_columns=[str(i) for i in wanted],
                null_values=_NULLS,
                decimal_point=self._mark or ".",
            ),
        )
        if table.num_rows + len(ragged) != len(lines):
            raise DataError(f"{self._file.name} has a stray quote after line {chunk.first_line}")
        arrays = (c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in table.columns)
        return np.delete(lines, ragged), lines[ragged], dict(zip(wanted, arrays, strict=True))

    def _all_texts(self) -> Iterator[dict[int, pa.Array]]:
        return (self._split(chunk, {})[2] for chunk in chunks_of(self._file))

    def _mark_in_file(self) -> str:
        # Between commas or spaces, 1.234 is never a thousand and more.
        harmless = {"."} if self._layout.separator in (",", SPACES) else set()
        in_doubt = None
        for texts in self._all_texts():
            for i in self._numeric:
                marked = texts[i].filter(pc.match_substring_regex(texts[i], "[.,]"))
                shown, doubtful = readings(marked.unique().to_pylist())
                if shown:
                    return shown
                if doubtful - harmless:
                    in_doubt = i
        if in_doubt is not None:
            raise DataError(
                f"{self._file.name}: the mark in the numbers of {title_of(in_doubt, self._layout)} "
                "may be decimal or stand between thousands; set `decimal` to point or comma"
            )
        return "."

    def _day_first_in_file(self, at_hand: pa.Array) -> bool:
        pairs: set[tuple[int, int]] = set()
        later = (joined(texts, self._roles.time) for texts in self._all_texts())
        for cells in chain([at_hand], later):
            pairs |= doubtful_dates(cells)
            if lead := sum((b <= 12 < a <= 31) - (a <= 12 < b <= 31) for a, b in pairs):
                return lead > 0
        if len(pairs) > 1 and any(a != b for a, b in pairs):
            raise DataError(
                f"{self._file.name}: the dates in {title_of(self._roles.time[0], self._layout)} "
                "may have the day or the month first; set `dates` to day-first or month-first"
            )
        return True


def _tidied(text: bytes, separator: str) -> bytes:
    """Arrow takes one character between cells, and a quote only straight after it."""
    if separator == SPACES:
        codes = np.frombuffer(text.replace(b"\t", b" "), np.uint8)
        space, edge = codes == ord(" "), codes == ord("\n")
        edge |= space
        codes = codes[~(space & np.roll(edge, -1))]
        leading = (codes == ord(" ")) & np.roll(codes == ord("\n"), 1)
        return bytes((codes[~leading] if leading.any() else codes).data)
    if b'"' in text and b' "' in text:
        return re.sub(rb'(?m)(^|[%b]) +"(?=[^%b\n])' % ((separator.encode(),) * 2), rb'\1"', text)
    return text
