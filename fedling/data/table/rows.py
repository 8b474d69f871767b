"""Turns chunks of text into the rows that can be used, in the file's order."""

import zlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fedling.data.blocks import MAX_CLASSES, NO_LABEL, DataError, Reading, hash_of
from fedling.data.names import key_of
from fedling.data.table import skips
from fedling.data.table.arrow import distinct, joined
from fedling.data.table.cells import is_comment, split
from fedling.data.table.columns import Roles, title_of
from fedling.data.table.layout import SAMPLE_LINES, Layout
from fedling.data.table.numbers import NO_NAME
from fedling.data.table.parser import Parsed, Parser
from fedling.data.table.text import Chunk
from fedling.plan.format import Array


class Rows(NamedTuple):
    """What a job does not ask for is zero.

    series  the `hash_of` the row's group, above 32 more bits that tell colliding groups apart
    losses  a count that differs between two rows of a series if a row between them was skipped
    """

    x: Array
    y: Array
    lines: Array
    times: Array
    series: Array
    losses: Array


class RowReader:
    def __init__(self, file: Path, layout: Layout, roles: Roles, reading: Reading) -> None:
        self._file, self._layout, self._roles = file.name, layout, roles
        self._spec, self._skipped = reading.spec, reading.skipped
        self._parser = Parser(file, layout, roles, reading.spec)
        self._lost: Counter[int] = Counter()
        self._previous: Chunk | None = None
        self.skips = skips.Skips(file.name, layout, roles)
        self.classes: dict[str, int] = {}

    def read(self, chunk: Chunk) -> Rows:
        roles, parsed = self._roles, self._parser.parse(chunk)
        self._check_spare_columns(parsed)
        x = _stacked(parsed, roles.features)
        absent, unreadable = {}, dict(parsed.unreadable)
        if not np.isfinite(x).all():
            absent = dict(zip(roles.features, ~np.isfinite(x.T), strict=True))
        times, series = np.zeros(len(x)), np.zeros(len(x), np.uint64)
        if roles.time:
            times, unreadable[roles.time[0]] = self._parser.times(parsed)
            absent[roles.time[0]] = ~np.isfinite(times)
        if roles.group:
            texts, codes = distinct(joined(parsed.texts, roles.group))
            series = np.array([_series_of(text) for text in texts], np.uint64)[codes]
            for i in roles.group if roles.group[1:] else ():
                texts, codes = distinct(parsed.texts[i])
                series[np.array([text.lower() in NO_NAME for text in texts], bool)[codes]] = 0
            absent[roles.group[0]] = series == 0
        bad = self._comments(chunk, parsed.rows)
        for mask in absent.values():
            bad |= mask
        if chunk.unfinished and len(x) and self._looks_cut(chunk.line(0)):
            bad[:] = True
        self._previous = chunk

        lost, ragged = self._count(chunk, parsed, x, bad, absent, unreadable)
        losses = self._losses(parsed.rows, series, lost, ragged)
        keep = np.flatnonzero(~bad) if bad.any() else slice(None)
        lines = parsed.rows[keep] + chunk.first_line
        y = self._labels(parsed, keep) if roles.label else np.zeros(len(lines), np.int32)
        return Rows(x[keep], y, lines, times[keep], series[keep], losses[keep])

    def _comments(self, chunk: Chunk, rows: Array) -> Array:
        """One can have as many cells as a row. Where the rows begin with #, it marks none."""
        sample = self._layout.sample
        if b"#" not in chunk.text or 2 * sum(row[0][:1] == "#" for row in sample) > len(sample):
            return np.zeros(len(rows), bool)
        starts = np.r_[0, chunk.ends + 1][rows]
        marked: Array = np.frombuffer(chunk.text, np.uint8)[starts] == ord("#")
        marked[marked] = [is_comment(chunk.line(i)) for i in rows[marked].tolist()]
        return marked

    def _check_spare_columns(self, parsed: Parsed) -> None:
        for i in range(self._layout.filled, self._layout.width):
            if not self._layout.names and any(distinct(parsed.texts[i])[0]):
                raise DataError(
                    f"{self._file}: {title_of(i, self._layout)} is empty at first and filled "
                    "later, so the columns cannot be counted; add a header"
                )

    def _looks_cut(self, line: str) -> bool:
        layout, roles, before = self._layout, self._roles, self._previous
        if before is None or line[-1] in '" \t':
            return False
        last, cell = layout.width - 1, split(line, layout.separator)[-1]
        recent = range(len(before.ends))[max(layout.first_line - before.first_line, 0) :]
        rows = (split(before.line(i), layout.separator) for i in recent[-SAMPLE_LINES:])
        earlier = [row[last] for row in rows if len(row) == layout.width]
        if last in roles.time:
            return skips.time_looks_cut(cell, earlier)
        if last in roles.group:
            return skips.name_looks_cut(cell, earlier)
        if last in roles.label and self._spec.task != "regression":
            return skips.name_looks_cut(cell, self.classes)
        return last in roles.features + roles.label and skips.number_looks_cut(cell, earlier)

    def _count(
        self,
        chunk: Chunk,
        parsed: Parsed,
        x: Array,
        bad: Array,
        absent: dict[int, Array],
        unreadable: dict[int, Array],
    ) -> tuple[Array, list[int]]:
        """Returns which of the `bad` rows, and which ragged lines, are lost data."""
        first, is_filler = chunk.first_line, self.skips.is_filler
        lost, suspects = bad.copy(), np.flatnonzero(bad)
        has_numbers = (np.isfinite(x[suspects]).sum(axis=1) > 0).tolist()
        places = parsed.rows[suspects].tolist()
        lost[suspects] = [
            not is_filler(chunk.line(i), first + i, numbers)
            for i, numbers in zip(places, has_numbers, strict=True)
        ]
        ragged = [
            i for i in parsed.ragged.tolist() if not is_filler(chunk.line(i), first + i, False)
        ]
        if chunk.unfinished and (ragged or lost.any()):
            # A cut harms only the last cell, so a fault in another has some other cause.
            others = (mask for i, mask in absent.items() if i != self._layout.width - 1)
            if not any(mask.any() for mask in others):
                self._skipped[skips.CUT_OFF] += 1
                return lost, ragged
        real, garbled = lost | ~bad, np.zeros(len(x), bool)
        self.skips.rows += int(real.sum()) + len(ragged)
        for column, mask in unreadable.items():
            if (faults := mask & real).any():
                self.skips.note(column, int(faults.sum()), first + parsed.rows[faults.argmax()])
                garbled |= faults & lost
        if ragged:
            self.skips.note(None, len(ragged), first + ragged[0])
        self.skips.missing.update({i: int((mask & lost).sum()) for i, mask in absent.items()})
        counts = Counter(skips.DAMAGED if "\0" in chunk.line(i) else skips.RAGGED for i in ragged)
        counts[skips.UNREADABLE] = int(garbled.sum())
        counts[skips.MISSING_VALUE] = int((lost & ~garbled).sum())
        self._skipped.update(+counts)
        return lost, ragged

    def _losses(self, rows: Array, series: Array, lost: Array, ragged: list[int]) -> Array:
        """A lost row of no known group may have belonged to any."""
        anyones = lost & (series == 0)
        losses = self._lost[0] + np.cumsum(anyones, dtype=np.int32)
        if ragged:
            losses += np.searchsorted(ragged, rows)
        self._lost[0] += int(anyones.sum()) + len(ragged)
        if (owned := lost & ~anyones).any() or len(self._lost) > 1:
            order = np.argsort(series, kind="stable")
            keys, starts, sizes = np.unique(series[order], return_index=True, return_counts=True)
            counts = np.cumsum(owned[order])
            earlier = np.array([self._lost[key] if key else 0 for key in keys.tolist()], int)
            losses[order] += counts + np.repeat(earlier - (counts - owned[order])[starts], sizes)
            self._lost.update(series[owned].tolist())
        return losses

    def _labels(self, parsed: Parsed, keep: Array | slice) -> Array:
        if self._spec.task == "regression":
            y = _stacked(parsed, self._roles.label)[keep]
            y[np.isinf(y)] = np.nan
            unlabelled = int(np.isnan(y).any(axis=1).sum())
        else:
            y = self._codes(joined(parsed.texts, self._roles.label), keep)
            unlabelled = int((y == NO_LABEL).sum())
        if unlabelled:
            self._skipped[skips.UNLABELLED] += unlabelled
        return y

    def _codes(self, cells: pa.Array, keep: Array | slice) -> Array:
        texts, codes = distinct(cells)
        codes, classes = codes[keep], np.full(len(texts), NO_LABEL, np.int32)
        for code in np.flatnonzero(np.bincount(codes)).tolist():
            if texts[code].lower() not in NO_NAME:
                classes[code] = self.classes.setdefault(texts[code], len(self.classes))
            if len(self.classes) > MAX_CLASSES:
                raise DataError(
                    f"{self._file}: {title_of(self._roles.label[0], self._layout)} has over "
                    f"{MAX_CLASSES:,} different labels; to predict a number set `task: regression`"
                )
        found: Array = classes[codes]
        return found


def _stacked(parsed: Parsed, positions: list[int]) -> Array:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(np.array([parsed.numbers[i] for i in positions], np.float32).T)


def _series_of(group: str) -> int:
    key = key_of(group).encode()
    return 0 if group.lower() in NO_NAME else hash_of(key) << 32 | zlib.adler32(key)
