"""Writes readers' blocks as rows of one layout."""

import math
import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from fedling.data.blocks import MAX_CLASSES, TICKETS, Block, DataError, hash_of
from fedling.data.index import Index
from fedling.data.names import key_of
from fedling.data.stock import MARKS, Layout
from fedling.files import give_to_folder_owner
from fedling.plan.format import Array
from fedling.protocol.messages import printable

PARTS = "x", "y", "marks"

GOLDEN = 2_654_435_769
"""Steps of this much of `TICKETS` fill the range evenly, however many are taken."""

MAX_NAME_CHARS = 100
MAX_EXACT = 2**24


class Shelver:
    def __init__(self, folder: Path, index: Index) -> None:
        """It keeps the index's layout, names and count of rows up to date."""
        self._folder, self._index = folder, index
        self._codes = {key_of(name): code for code, name in enumerate(index.names)}
        self._tables: dict[tuple[str, ...], Array] = {}
        self._files = [(folder / part).open("ab", 2**18) for part in PARTS]
        for part, file in zip(PARTS, self._files, strict=True):
            give_to_folder_owner(folder / part)
            file.truncate(index.size_bytes(part))

    def add(self, blocks: Iterable[Block], file: str) -> bool:
        """One file's. Returns whether its `x` could be indices."""
        first, salt, whole = self._index.rows, 0, True
        for block in (block for block in blocks if len(block.x)):
            count, x_type = len(block.x), "uint8" if block.x.dtype == np.uint8 else "<f4"
            whole = whole and x_type != "uint8" and _could_index(block.x, self._index.asked.private)
            x, y = np.ascontiguousarray(block.x, x_type), self._labels(block, file)
            named = block.names is not None
            self._check(Layout(x_type, x.shape[1:], y.shape[1:], named, block.columns), file)
            # A row's ticket holds when its file grows or is renamed.
            salt, marks = salt or hash_of(x[:1].tobytes()), np.zeros(count, MARKS)
            start = salt + (self._index.rows - first) * GOLDEN % TICKETS
            drawn = np.arange(start, start + count * GOLDEN, GOLDEN)
            marks["ticket"] = drawn if block.tickets is None else block.tickets
            for name, given in (("depth", block.depth), ("group", block.groups)):
                if given is not None:
                    marks[name] = given
            for part, rows in zip(self._files, (x, y, marks), strict=True):
                part.write(rows.data if rows.size else b"")
            self._index.rows += count
        return whole

    def save(self) -> None:
        for file in self._files:
            file.flush()
            os.fsync(file.fileno())
        self._index.save(self._folder)

    def close(self) -> None:
        with ExitStack() as closing:
            for file in self._files:
                closing.push(file)
            self.save()

    def _check(self, layout: Layout, file: str) -> None:
        index = self._index
        if index.layout is None:
            index.layout, index.first_file = layout, printable(file)
        elif layout != index.layout:
            cure = "; list those to use in data.features" * bool(layout.columns)
            raise DataError(f"{file} has {layout}, but {index.first_file} has {index.layout}{cure}")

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
        names = self._index.names
        if (key := key_of(name)) not in self._codes:
            if len(names) >= MAX_CLASSES:
                raise DataError(f"{file} brings the classes to over {MAX_CLASSES:,}")
            self._codes[key] = len(names)
            names.append(name)
        return self._codes[key]


def _could_index(x: Array, private: bool) -> bool:
    """The answer is told, so under privacy it goes by the type alone."""
    if x.dtype.kind not in "iu":
        return False
    return private or max(int(x.max(initial=0)), -int(x.min(initial=0))) <= MAX_EXACT
