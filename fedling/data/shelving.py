"""Writes readers' blocks as rows of one layout."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import BinaryIO

import numpy as np

from fedling.data.blocks import MAX_CLASSES, TICKETS, Block, DataError, hash_of
from fedling.data.names import key_of
from fedling.data.stock import MARKS, Layout
from fedling.plan.format import Array

GOLDEN = 2_654_435_769
"""Steps of this much of `TICKETS` fill the range evenly, however many are taken."""

MAX_NAME_CHARS = 100
MAX_EXACT = 2**24


class Shelver:
    def __init__(
        self,
        files: Mapping[str, BinaryIO],
        rows: int,
        layout: Layout | None,
        first_file: str,
        names: list[str],
    ) -> None:
        self._files, self.rows, self.layout, self.first_file = files, rows, layout, first_file
        self._codes = {key_of(name): code for code, name in enumerate(names)}
        self.names, self._tables = list(names), dict[tuple[str, ...], Array]()

    def add(self, blocks: Iterable[Block], file: str) -> bool:
        """One file's. Returns whether its `x` could be indices."""
        first, salt, whole = self.rows, 0, True
        for block in (block for block in blocks if len(block.x)):
            count, scaled = len(block.x), block.x.dtype == np.uint8
            whole = whole and not scaled and _could_index(block.x)
            x = np.ascontiguousarray(block.x, np.uint8 if scaled else "<f4")
            y = self._labels(block, file)
            x_type, named = "uint8" if scaled else "<f4", block.names is not None
            self._check(Layout(x_type, x.shape[1:], y.shape[1:], named, block.columns), file)
            # A row's ticket holds when its file grows or is renamed.
            salt, marks = salt or hash_of(x[:1].tobytes()), np.zeros(count, MARKS)
            start = salt + (self.rows - first) * GOLDEN % TICKETS
            drawn = np.arange(start, start + count * GOLDEN, GOLDEN)
            marks["ticket"] = drawn if block.tickets is None else block.tickets
            for name, given in (("depth", block.depth), ("group", block.groups)):
                if given is not None:
                    marks[name] = given
            for part, rows in (("x", x), ("y", y), ("marks", marks)):
                self._files[part].write(rows.data if rows.size else b"")
            self.rows += count
        return whole

    def flush(self) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())

    def _check(self, layout: Layout, file: str) -> None:
        if self.layout is None:
            self.layout, self.first_file = layout, file.encode(errors="replace").decode()
        elif layout != self.layout:
            cure = "; list those to use in data.features" * bool(layout.columns)
            raise DataError(f"{file} has {layout}, but {self.first_file} has {self.layout}{cure}")

    def _labels(self, block: Block, file: str) -> Array:
        if block.y is None:
            return np.full((len(block.x), 1), np.nan, "<f4")
        if block.names is None:
            y = np.ascontiguousarray(block.y, "<f4")
            return y.reshape(len(y), math.prod(y.shape[1:]))
        if block.names not in self._tables:
            self._tables = self._tables if len(self._tables) <= MAX_CLASSES else {}
            codes = [self._code(name, file) for name in block.names]
            self._tables[block.names] = np.array([*codes, np.nan], "<f4")[:, None]
        return self._tables[block.names].take(block.y, 0)

    def _code(self, name: str, file: str) -> float:
        name = " ".join(name.encode(errors="replace").decode().split())
        if len(name) > MAX_NAME_CHARS or not name.isprintable():
            raise DataError(
                f"{file} has a label of over {MAX_NAME_CHARS} characters, or unprintable"
            )
        if not name:
            return np.nan
        if (code := self._codes.setdefault(key_of(name), len(self.names))) == len(self.names):
            if code >= MAX_CLASSES:
                raise DataError(f"{file} brings the classes to over {MAX_CLASSES:,}")
            self.names.append(name)
        return code


def _could_index(x: Array) -> bool:
    return (
        x.dtype.kind in "iu"
        and -MAX_EXACT <= int(x.min(initial=0)) <= int(x.max(initial=0)) <= MAX_EXACT
    )
