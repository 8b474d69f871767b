"""Prepared rows, memory-mapped. Their pages are let go after use, so memory stays flat."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from fedling.data.blocks import BLOCK_BYTES
from fedling.data.spec import Column, DataSpec
from fedling.plan.format import Array, Sample

MARKS = np.dtype([("depth", "<i4"), ("group", "<u4"), ("ticket", "<u4")])

MIN_MAPPED_BYTES = 2**21
"""A smaller file is read whole, since each map holds a descriptor."""

MAX_RESIDENT_BYTES = 2**22


class Layout(Struct, frozen=True):
    """What all files must agree on. uint8 is scaled and all else is float32, so the two must never
    be joined. A label is a number in `y`: with `named`, a position in the list of names."""

    x_type: str
    x_shape: tuple[int, ...]
    y_shape: tuple[int, ...]
    named: bool
    columns: tuple[Column, ...]

    @property
    def rows(self) -> dict[str, np.dtype[Any]]:
        x, y = np.dtype((self.x_type, self.x_shape)), np.dtype(("<f4", self.y_shape))
        return {"x": x, "y": y, "marks": MARKS}

    def __str__(self) -> str:
        if self.columns:
            return f"the columns {', '.join(map(str, self.columns))[:120]}"
        kind, y = "uint8" if self.x_type == "uint8" else "unscaled", "text y" if self.named else "y"
        return f"{kind} x of shape {self.x_shape} and {y} of shape {self.y_shape}"


class Rows:
    """One file of rows."""

    def __init__(self, file: Path, row: np.dtype[Any], count: int) -> None:
        self._size_bytes = count * row.itemsize
        with file.open("rb") as stream:
            self._buffer: bytes | mmap.mmap
            if self._size_bytes < MIN_MAPPED_BYTES:
                self._buffer = stream.read(self._size_bytes)
            else:
                self._buffer = mmap.mmap(stream.fileno(), self._size_bytes, access=mmap.ACCESS_READ)
                with suppress(OSError):
                    self._buffer.madvise(mmap.MADV_NOHUGEPAGE)
        self._array: Array = np.ndarray(count, row, self._buffer)

    def __getitem__(self, rows: Array) -> Array:
        if not isinstance(self._buffer, mmap.mmap) or self._size_bytes <= MAX_RESIDENT_BYTES:
            return self._array.take(rows, 0)
        taken = np.empty((*rows.shape, *self._array.shape[1:]), self._array.dtype)
        # The kernel maps whole stretches around each row, so scattered rows go a few at a time.
        near = len(rows) == 0 or np.ptp(rows) * self._array.strides[0] < MAX_RESIDENT_BYTES
        step = max(len(rows), 1) if near else 16
        for first in range(0, len(rows), step):
            taken[first : first + step] = self._array.take(rows[first : first + step], 0)
            self._buffer.madvise(mmap.MADV_DONTNEED)
        return taken


@dataclass(frozen=True)
class Stock:
    """Only the rows in the `live` ranges belong to files as they now are. The spec is settled."""

    spec: DataSpec
    layout: Layout
    names: tuple[str, ...]
    whole_numbers: bool
    live: Array
    skipped: dict[str, int]
    x: Rows
    y: Rows
    marks: Rows

    @property
    def sample(self) -> Sample:
        window = (self.spec.window,) if self.spec.window else ()
        return Sample((*window, *self.layout.x_shape), "int64" if self.whole_numbers else "float32")

    def chunks(self, row_bytes: int = 64) -> Iterator[Array]:
        """The numbers of the live rows, as many at once as suit work of that size a row."""
        step = max(BLOCK_BYTES // max(row_bytes, 64), 1)
        for first, end in self.live:
            for start in range(first, end, step):
                yield np.arange(start, min(start + step, end))
