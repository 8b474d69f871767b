"""Deals one data set out as a file or folder for each device."""

import re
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
from fedling.plan.format import Array
from fleet_lab.split import split_rows

STRETCHES_PER_DEVICE = 10
"""A series is cut this finely for a split by label."""


@dataclass(frozen=True)
class Dealer:
    """Whole groups stay together if there are enough to go round."""

    devices: int
    split: str
    seed: int

    def hands(self, source: Source, spec: DataSpec) -> list[Callable[[Path], Path]]:
        """For each device, a function that writes its data in a folder and returns the path."""
        return (
            self._files(source, spec)
            if spec.format in ("images", "audio")
            else self._rows(source, spec)
        )

    def _files(self, source: Source, spec: DataSpec) -> list[Callable[[Path], Path]]:
        root, names = source.root.absolute(), np.array(list(source.names(spec.format)), object)
        if not len(names):
            raise DataError(f"no samples in {source.path}: it holds no {KINDS[spec.format]} file")
        marks = [marks_of(root, name, spec) for name in names]
        labels, groups = (
            _numbered([key_of(m.get(kind, "")) for m in marks]) for kind in ("label", "group")
        )

        def link(rows: Array, folder: Path) -> Path:
            for name in names[rows]:
                # Without a pattern, the class folder must be seen to hold files itself.
                place = (
                    folder
                    / "data"
                    / (
                        name
                        if spec.pattern
                        else re.sub(
                            r"(?<=/)(.*)", lambda m: m[1].replace("/", "%2F"), name, count=1
                        )
                    )
                )
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(root / name)
            return folder / "data"

        return [partial(link, rows) for rows in self._deal(labels, groups, np.arange(len(names)))]

    def _rows(self, source: Source, spec: DataSpec) -> list[Callable[[Path], Path]]:
        stock = stock_of(source, spec)
        rows = np.concatenate(list(stock.chunks()))
        y, marks, named = stock.y[rows], stock.marks[rows], stock.layout.named
        y = np.nan_to_num(y[:, 0], nan=NO_LABEL).astype(np.int32) if named else y
        pieces = self.devices * (1 if self.split == "iid" else STRETCHES_PER_DEVICE)
        units = rows * pieces // len(rows) if spec.ordered else rows

        def write_arrays(chosen: Array, _first: bool, folder: Path) -> Path:
            x, labels = (
                stock.x[chosen],
                np.array([*stock.names, ""])[y[chosen]] if named else y[chosen],
            )
            arrays: dict[str, Any] = {"x": x.astype(np.int32) if stock.whole_numbers else x}
            if named or not np.isnan(labels).all():
                arrays["y"] = labels
            np.savez(folder / "data.npz", **arrays)
            return folder / "data.npz"

        def write_table(chosen: Array, first: bool, folder: Path) -> Path:
            x, own, names = stock.x[chosen], marks[chosen], stock.names if named else None
            depth, tickets = _cut(chosen, own, spec, x) if spec.ordered else (None, None)
            block = Block(
                x, y[chosen], names, stock.layout.columns, None, depth, own["group"], tickets
            )
            write_dealt(folder / f"data{SUFFIX}", block, Counter(stock.skipped if first else {}))
            return folder / f"data{SUFFIX}"

        write = write_table if spec.format == "table" else write_arrays
        dealt = self._deal(y, marks["group"], units)
        return [partial(write, chosen, index == 0) for index, chosen in enumerate(dealt)]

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


def _cut(rows: Array, marks: Array, spec: DataSpec, x: Array) -> tuple[Array, Array]:
    """The depth and tickets of rows that were cut from their series. Each stretch is a new one."""
    apart = np.diff(rows, prepend=-2) != 1
    begins = (
        apart
        | (np.diff(marks["group"], prepend=0) != 0)
        | (np.diff(marks["ticket"].astype(np.int64), prepend=0) > 0)
    )
    firsts, series = np.flatnonzero(begins), np.cumsum(begins) - 1
    places, lengths = np.arange(len(rows)) - firsts[series], np.bincount(series)[series]
    salts = np.array([hash_of(x[first].tobytes()) for first in firsts])
    return np.minimum(marks["depth"], places), tail_tickets(
        places, lengths, spec.span, salts[series]
    )


def _numbered(values: Array | list[str]) -> Array:
    return np.unique(values, return_inverse=True)[1]
