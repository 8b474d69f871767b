"""Deals one data set out as a file or folder for each device."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedling.data.blocks import NO_LABEL, Block, DataError, hash_of, tail_tickets
from fedling.data.dealt import SUFFIX, write_dealt
from fedling.data.names import key_of
from fedling.data.paths import marks_of
from fedling.data.shelf import stock_of
from fedling.data.sources import KINDS, Source
from fedling.data.spec import DataSpec
from fedling.data.stock import Stock
from fedling.plan.format import Array
from fleet_lab.split import split_rows

STRETCHES_PER_DEVICE = 10
"""A series is cut this finely for a split by label."""

Hand = Callable[[Path], Path]
"""Writes one device's data in a folder, and returns its path."""


@dataclass(frozen=True)
class Dealer:
    """Whole groups stay together if there are enough to go round."""

    devices: int
    split: str
    seed: int

    def hands(self, source: Source, spec: DataSpec) -> list[Hand]:
        if spec.format in ("images", "audio"):
            return self._files(source, spec)
        stock = stock_of(source, spec)
        rows = np.concatenate(list(stock.chunks()))
        pieces = self.devices * (1 if self.split == "iid" else STRETCHES_PER_DEVICE)
        units = rows * pieces // len(rows) if spec.ordered else rows
        dealt = self._deal(_labels(stock, rows), stock.marks[rows]["group"], units)
        if spec.format == "arrays":
            return [partial(_write_arrays, stock, own) for own in dealt]
        counts = [Counter(stock.skipped), *[Counter[str]()] * len(dealt)]
        return [partial(_write_table, stock, *each) for each in zip(dealt, counts, strict=False)]

    def _files(self, source: Source, spec: DataSpec) -> list[Hand]:
        root, names = source.root.absolute(), np.array(list(source.names(spec.format)), object)
        if not len(names):
            raise DataError(f"no samples in {source.path}: it holds no {KINDS[spec.format]} file")
        marks = [marks_of(root, name, spec) for name in names]
        labels = _numbered([key_of(each.get("label", "")) for each in marks])
        groups = _numbered([key_of(each.get("group", "")) for each in marks])
        dealt = self._deal(labels, groups, np.arange(len(names)))
        return [partial(_link_files, root, names[own], spec) for own in dealt]

    def _deal(self, y: Array, groups: Array, otherwise: Array) -> list[Array]:
        """The rows of a unit go to one device, by the label of its last."""
        enough = len(np.unique(groups)) >= max(self.devices, 2)
        units = _numbered(groups if enough else otherwise)
        last = np.zeros(units.max() + 1, np.int64)
        last[units] = np.arange(len(units))
        owners = np.empty(len(last), np.int64)
        for device, own in enumerate(split_rows(y[last], self.devices, self.split, self.seed)):
            owners[own] = device
        order = np.argsort(owners[units], kind="stable")
        return np.split(order, np.cumsum(np.bincount(owners[units]))[:-1])


def _link_files(root: Path, names: Array, spec: DataSpec, folder: Path) -> Path:
    for name in names:
        # Without a pattern, a class folder must be seen to hold files itself.
        top, slash, rest = name.partition("/")
        place = folder / "data" / (name if spec.pattern else top + slash + rest.replace("/", "%2F"))
        place.parent.mkdir(parents=True, exist_ok=True)
        place.symlink_to(root / name)
    return folder / "data"


def _write_arrays(stock: Stock, rows: Array, folder: Path) -> Path:
    x, y = stock.x[rows], _labels(stock, rows)
    arrays: dict[str, Any] = {"x": x.astype(np.int32) if stock.whole_numbers else x}
    if not np.isnan(y).all():
        arrays["y"] = np.array([*stock.names, ""])[y] if stock.layout.named else y
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


def _write_table(stock: Stock, rows: Array, skipped: Counter[str], folder: Path) -> Path:
    x, marks, layout = stock.x[rows], stock.marks[rows], stock.layout
    depth, tickets = _cut(rows, marks, stock.spec.span, x) if stock.spec.ordered else (None, None)
    labels = _labels(stock, rows), stock.names if layout.named else None
    block = Block(x, *labels, layout.columns, None, depth, marks["group"], tickets)
    write_dealt(file := folder / f"data{SUFFIX}", block, skipped)
    return file


def _labels(stock: Stock, rows: Array) -> Array:
    y = stock.y[rows]
    return np.nan_to_num(y[:, 0], nan=NO_LABEL).astype(np.int32) if stock.layout.named else y


def _cut(rows: Array, marks: Array, span: int, x: Array) -> tuple[Array, Array]:
    """The depth and tickets of rows that were cut from their series. Each stretch is a new one."""
    begins = np.diff(rows, prepend=-2) != 1
    begins |= np.diff(marks["group"], prepend=0) != 0
    begins |= np.diff(marks["ticket"].astype(np.int64), prepend=0) > 0
    firsts, series = np.flatnonzero(begins), np.cumsum(begins) - 1
    places, lengths = np.arange(len(rows)) - firsts[series], np.bincount(series)[series]
    salts = np.array([hash_of(x[first].tobytes()) for first in firsts])[series]
    return np.minimum(marks["depth"], places), tail_tickets(places, lengths, span, salts)


def _numbered(values: Array | list[str]) -> Array:
    return np.unique(values, return_inverse=True)[1]
