"""Deals one data set out as a file or folder for each device."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fedling.data.blocks import NO_LABEL, Block, DataError, hash_of, tail_tickets
from fedling.data.dealt import SUFFIX, write_dealt
from fedling.data.names import compile_pattern, key_of
from fedling.data.paths import marks_of
from fedling.data.shelf import stock_of
from fedling.data.sources import KINDS, Source
from fedling.data.spec import DataSpec
from fedling.data.stock import Stock
from fedling.errors import FedlingError
from fedling.plan.format import Array
from fleet_lab.split import split_rows
from fleet_lab.spoiling import Spoiling

STRETCHES_PER_DEVICE = 10
"""A series is cut this finely for a split by label or quantity."""

Hand = Callable[[Path], Path]
"""Writes one device's data in a folder, and returns its path."""


@dataclass(frozen=True)
class Dealer:
    """Whole groups stay together if there are enough to go round."""

    spoilings: Sequence[Spoiling]
    split: str
    seed: int

    @property
    def devices(self) -> int:
        return len(self.spoilings)

    def hands(self, source: Source, spec: DataSpec) -> list[Hand]:
        if spec.task != "classification" and any(each.luck for each in self.spoilings):
            raise FedlingError("only classes can be mislabelled")
        if spec.format in ("images", "audio"):
            return self._files(source, spec)
        stock = stock_of(source, spec)
        rows = np.concatenate(list(stock.chunks()))
        pieces = self.devices * (
            1 if self.split.startswith(("iid", "features")) else STRETCHES_PER_DEVICE
        )
        units = rows * pieces // len(rows) if spec.ordered else rows
        y = _labels(stock, rows)
        dealt = self._deal(y, stock.marks[rows]["group"], units)
        if stock.whole_numbers and spec.format == "arrays" and self.split.startswith("features"):
            raise FedlingError(f"the split '{self.split}' cannot scale whole numbers, as x holds")
        classes = np.unique(y[y >= 0])
        shares = [
            _Share(stock, rows[own], each, classes)
            for own, each in zip(dealt, self.spoilings, strict=True)
        ]
        if spec.format == "arrays":
            return [partial(_write_arrays, share) for share in shares]
        counts = [Counter(stock.skipped), *[Counter[str]()] * len(dealt)]
        return [partial(_write_table, *each) for each in zip(shares, counts, strict=False)]

    def _files(self, source: Source, spec: DataSpec) -> list[Hand]:
        root, names = source.root.absolute(), np.array(list(source.names(spec.format)), object)
        if not len(names):
            raise DataError(f"no samples in {source.path}: it holds no {KINDS[spec.format]} file")
        marks = [marks_of(root, name, spec) for name in names]
        labels = _numbered([key_of(each.get("label", "")) for each in marks])
        groups = _numbered([key_of(each.get("group", "")) for each in marks])
        dealt = self._deal(labels, groups, np.arange(len(names)))
        if spec.format == "audio" and self.split.startswith("features"):
            raise FedlingError("recordings are not split by features; give each site a folder")
        said = {
            code: each["label"] for code, each in zip(labels, marks, strict=True) if "label" in each
        }
        hands: list[Hand] = []
        for own, spoiling in zip(dealt, self.spoilings, strict=True):
            given = spoiling.labels(labels[own], np.array(sorted(said)))
            pairs = zip(names[own], given, strict=True)
            places = {
                name: _place(name, said.get(label) if spoiling.luck else None, spec)
                for name, label in pairs
            }
            hands.append(partial(_write_files, root, places, spoiling))
        return hands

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


@dataclass(frozen=True)
class _Share:
    stock: Stock
    rows: Array
    spoiling: Spoiling
    classes: Array

    def read(self) -> tuple[Array, Array]:
        y = self.spoiling.labels(_labels(self.stock, self.rows), self.classes)
        return self.spoiling.inputs(self.stock.x[self.rows]), y


def _place(name: str, label: str | None, spec: DataSpec) -> str:
    """Where a file goes among a device's, so that it has its own label or else the given one."""
    if spec.pattern:
        found = compile_pattern(spec.pattern).search(name) if label else None
        return (
            f"{name[: found.start('label')]}{label}{name[found.end('label') :]}" if found else name
        )
    # A class folder must be seen to hold files itself.
    top, slash, rest = name.partition("/")
    return (label or top) + slash + rest.replace("/", "%2F")


def _write_files(root: Path, places: dict[str, str], spoiling: Spoiling, folder: Path) -> Path:
    for name, place in places.items():
        (file := folder / "data" / place).parent.mkdir(parents=True, exist_ok=True)
        if spoiling.gain == 1 or not _darken(root / name, file, spoiling):
            file.symlink_to(root / name)
    return folder / "data"


def _darken(original: Path, file: Path, spoiling: Spoiling) -> bool:
    """A damaged image is left for the device to skip."""
    try:
        with Image.open(original) as image:
            upright = ImageOps.exif_transpose(image).convert("L" if image.mode == "L" else "RGB")
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    Image.fromarray(spoiling.inputs(np.asarray(upright))).save(file, "PNG", compress_level=1)
    return True


def _write_arrays(share: _Share, folder: Path) -> Path:
    stock, (x, y) = share.stock, share.read()
    arrays: dict[str, Any] = {"x": x.astype(np.int32) if stock.whole_numbers else x}
    if not np.isnan(y).all():
        arrays["y"] = np.array([*stock.names, ""])[y] if stock.layout.named else y
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


def _write_table(share: _Share, skipped: Counter[str], folder: Path) -> Path:
    stock, rows, (x, y) = share.stock, share.rows, share.read()
    marks, layout = stock.marks[rows], stock.layout
    depth, tickets = _cut(rows, marks, stock.spec.span, x) if stock.spec.ordered else (None, None)
    names = stock.names if layout.named else None
    block = Block(x, y, names, layout.columns, None, depth, marks["group"], tickets)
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
