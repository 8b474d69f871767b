"""The cache of prepared rows. Each file is read once, and again only when it changes.

Rows are appended to three files, and count once the index names them, so a power cut costs only
the reading since the last index. Anything amiss with the cache is cured by reading all again.
"""

import fcntl
import os
import struct
import tempfile
import time
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from fedling.data.blocks import DataError, Reading
from fedling.data.shelving import Shelver
from fedling.data.sources import KINDS, Source
from fedling.data.spec import DataSpec, counted
from fedling.data.stock import Layout, Rows, Stock
from fedling.errors import FormatError
from fedling.files import give_to_folder_owner, make_private_folder, write_file
from fedling.packing import DIGEST_BYTES, digest, pack, unpack
from fedling.plan.format import Array

CACHE_FORMAT = 1
SAVE_GAP_S = 60.0
PARTS = "x", "y", "marks"

_ENTRY = np.dtype([("key", "<u8"), ("first", "<i8"), ("end", "<i8"), ("whole", "?")])


class _Index(Struct):
    """`entries` has an `_ENTRY` for each file that was read, as it then was."""

    asked: DataSpec
    settled: DataSpec
    format: int = CACHE_FORMAT
    layout: Layout | None = None
    first_file: str = ""
    names: list[str] = []
    entries: bytes = b""
    skipped: dict[int, dict[str, int]] = {}


class Shelf:
    def __init__(self, folder: Path, source: Source) -> None:
        self._folder, self._source = folder, source
        self._last: tuple[object, Stock] | None = None
        self.rewritten_bytes = 0
        """What was prepared before, and has been read again or thrown away."""

    def stock(self, spec: DataSpec) -> Stock:
        """Of the files as they now are. It is the same object while nothing changes."""
        keys, ignored = self._scan(spec)
        state = spec, digest(keys.data), ignored
        if self._last is None or self._last[0] != state:
            with self._alone():
                self._last = state, self._updated(spec, keys, ignored)
        return self._last[1]

    def _scan(self, spec: DataSpec) -> tuple[Array, Counter[str]]:
        stamps = self._source.stamps(spec.format, ignored := Counter[str]())
        return np.fromiter(map(_key, stamps), np.uint64), ignored

    def _updated(self, spec: DataSpec, keys: Array, skipped: Counter[str]) -> Stock:
        asked = replace(spec, holdout=0, stride=1, normal=())
        index = self._load(asked)
        entries = np.frombuffer(index.entries if index else b"", _ENTRY)
        rows, kept = entries["end"] - entries["first"], np.isin(entries["key"], keys)
        if index is None or rows[kept].sum() <= rows[~kept].sum():
            self.rewritten_bytes += self._clear()
            settled = self._source.settled(asked)
            index, entries = _Index(asked, settled), entries[:0]
        if not np.isin(keys, entries["key"]).all():
            keys = self._read(index, asked if spec.format == "table" else index.settled)
        return self._open(index, spec, keys, skipped.copy())

    def _read(self, index: _Index, spec: DataSpec) -> Array:
        """Returns the files' keys as it met them, for one may have changed since the scan."""
        known = np.sort(np.frombuffer(index.entries, _ENTRY)["key"])
        read, root = self._source.reader(spec.format), self._source.root
        met, added, saved_at_s = array("Q"), bytearray(), time.monotonic()
        with ExitStack() as stack:
            files = {part: stack.enter_context(self._appending(part, index)) for part in PARTS}
            shelver = Shelver(files, _rows(index), index.layout, index.first_file, index.names)

            def save() -> None:
                shelver.flush()
                index.layout, index.first_file = shelver.layout, shelver.first_file
                index.names, index.entries = shelver.names, index.entries + added
                added.clear()
                write_file(self._folder / "index", digest(body := pack(index)) + body)
                give_to_folder_owner(self._folder / "index")

            stack.callback(save)
            for name, stamp in self._source.stamps(spec.format, Counter()):
                met.append(key := _key((name, stamp)))
                if len(known) and known[known.searchsorted(np.uint64(key)) % len(known)] == key:
                    continue
                reading, first = Reading(spec, scratch=self._folder), shelver.rows
                whole = shelver.add(read(name, reading), f"{root}/{name}")
                added += struct.pack("<Qqq?", key, first, shelver.rows, whole)
                if skipped := +reading.skipped:
                    index.skipped[key] = dict(skipped)
                if time.monotonic() > saved_at_s + SAVE_GAP_S:
                    save()
                    saved_at_s = time.monotonic()
        return np.array(met, np.uint64)

    def _open(self, index: _Index, spec: DataSpec, keys: Array, skipped: Counter[str]) -> Stock:
        entries = np.frombuffer(index.entries, _ENTRY)
        entries = entries[np.isin(entries["key"], keys)]
        for key in np.intersect1d(np.array(list(index.skipped), np.uint64), entries["key"]):
            skipped.update(index.skipped[int(key)])
        entries = entries[entries["end"] > entries["first"]]
        if index.layout is None or not len(entries):
            found = (
                f"skipped {counted(skipped)}"
                if len(keys)
                else f"it holds no {KINDS[spec.format]} file"
            )
            raise DataError(
                f"no samples in {self._source.path}" + f": {found}" * bool(skipped or not len(keys))
            )
        # Neighbours share an edge, which is then no edge.
        edges, uses = np.unique(np.append(entries["first"], entries["end"]), return_counts=True)
        live, layout = edges[uses == 1].reshape(-1, 2), index.layout
        parts = (Rows(self._folder / p, row, _rows(index)) for p, row in layout.rows.items())
        chosen = {"size": index.settled.size, "colour": index.settled.colour}
        spec = replace(spec, features=layout.columns, **chosen)
        whole = bool(entries["whole"].all())
        return Stock(spec, layout, tuple(index.names), whole, live, dict(skipped), *parts)

    def _load(self, asked: DataSpec) -> _Index | None:
        with suppress(OSError, FormatError):
            data = (self._folder / "index").read_bytes()
            index = unpack(body := data[DIGEST_BYTES:], _Index)
            if (
                index.layout
                and digest(body) == data[:DIGEST_BYTES]
                and index.format == CACHE_FORMAT
            ):
                rows = index.layout.rows.items()
                sizes = (
                    (self._folder / p).stat().st_size - row.itemsize * _rows(index)
                    for p, row in rows
                )
                settled = replace(index.settled, features=index.layout.columns)
                if min(sizes) >= 0 and asked in (index.asked, settled):
                    index.asked = asked
                    return index
        return None

    def _clear(self) -> int:
        """Unlinks, for a file that shrank under a map would kill its reader."""
        freed_bytes = 0
        for file in (self._folder / name for name in ("index", *PARTS)):
            freed_bytes += file.stat().st_size if file.exists() else 0
            file.unlink(missing_ok=True)
        return freed_bytes

    def _appending(self, part: str, index: _Index) -> BinaryIO:
        file = (self._folder / part).open("ab", 2**18)
        give_to_folder_owner(self._folder / part)
        file.truncate(index.layout.rows[part].itemsize * _rows(index) if index.layout else 0)
        return file

    @contextmanager
    def _alone(self) -> Iterator[None]:
        make_private_folder(self._folder)
        handle = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX)
            yield
        finally:
            os.close(handle)


def stock_of(source: Source, spec: DataSpec) -> Stock:
    """With no lasting cache. Its maps outlive their files."""
    with tempfile.TemporaryDirectory() as folder:
        return Shelf(Path(folder), source).stock(spec)


def _key(stamp: object) -> int:
    return int.from_bytes(digest(repr(stamp).encode(errors="backslashreplace")), "little")


def _rows(index: _Index) -> int:
    return int(np.frombuffer(index.entries, _ENTRY)["end"].max(initial=0))
