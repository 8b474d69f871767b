"""The cache of prepared rows. Each file is read once, and again only when it changes.

Rows are appended to three files, and count once the index names them, so a power cut costs only
the reading since the last index. Anything amiss with the cache is cured by reading all again.
"""

import fcntl
import os
import tempfile
import time
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fedling.data.blocks import DataError, Reading
from fedling.data.index import INDEX_FILE, Index
from fedling.data.shelving import PARTS, Shelver
from fedling.data.sources import KINDS, Source
from fedling.data.spec import DataSpec, counted
from fedling.data.stock import Rows, Stock
from fedling.files import make_private_folder
from fedling.packing import digest
from fedling.plan.format import Array
from fedling.protocol.messages import printable

SAVE_GAP_S = 60.0


class Shelf:
    def __init__(self, folder: Path, source: Source, strict: bool = False) -> None:
        """Unless `strict`, files that cannot be read are passed over while they are a minority."""
        self._folder, self._source, self._strict = folder, source, strict
        self._last: tuple[object, Stock] | None = None
        self.rewritten_bytes = 0
        """What was prepared before, and has been read again or thrown away."""

    def stock(self, spec: DataSpec) -> Stock:
        """Of the files as they now are. It is the same object while nothing changes."""
        stamps = self._source.stamps(spec.format, ignored := Counter[str]())
        keys = np.fromiter(map(_key, stamps), np.uint64)
        state = spec, digest(keys.data), ignored
        if self._last is None or self._last[0] != state:
            with self._alone():
                index = self._index_for(replace(spec, holdout=0, stride=1, normal=()), keys)
                if len(index.entries(keys)) < len(keys):
                    keys = self._read(index)
                self._last = state, self._open(index, spec, keys, ignored)
        return self._last[1]

    def _index_for(self, asked: DataSpec, keys: Array) -> Index:
        """It starts afresh once half of the rows are of files that have changed or gone."""
        if (index := Index.load(self._folder)) and index.layout:
            entries, settled = (
                index.entries(keys),
                replace(index.settled, features=index.layout.columns),
            )
            if (
                asked in (index.asked, settled)
                and 2 * (entries["end"] - entries["first"]).sum() > index.rows
            ):
                # A file that lacked nothing but what is now left out deserves another try.
                retry = asked != index.asked and any(index.left_out(keys)[1])
                if not retry:
                    index.asked = asked
                    return index
        # They are unlinked, for a file that shrank under a map would kill its reader.
        for file in (self._folder / name for name in (INDEX_FILE, *PARTS)):
            self.rewritten_bytes += file.stat().st_size if file.exists() else 0
            file.unlink(missing_ok=True)
        return Index(asked, self._source.settled(asked))

    def _read(self, index: Index) -> Array:
        """Returns the files' keys as it met them, for one may have changed since the scan."""
        spec = index.asked if index.asked.format == "table" else index.settled
        read, root = self._source.reader(spec.format), self._source.root
        known, met, saved_at_s = np.sort(index.entries()["key"]), array("Q"), time.monotonic()
        with closing(Shelver(self._folder, index)) as shelver:
            for name, stamp in self._source.stamps(spec.format, Counter()):
                met.append(key := _key((name, stamp)))
                if len(known) and known[known.searchsorted(np.uint64(key)) % len(known)] == key:
                    continue
                reading, first = Reading(spec, scratch=self._folder), index.rows
                try:
                    index.add(key, first, shelver.add(read(name, reading), f"{root}/{name}"))
                except DataError as error:
                    if self._strict:
                        raise
                    index.add(key, index.rows, True)
                    index.failures[key] = printable(str(error))
                else:
                    index.skipped |= {key: dict(+reading.skipped)} if reading.skipped else {}
                if time.monotonic() > saved_at_s + SAVE_GAP_S:
                    shelver.save()
                    saved_at_s = time.monotonic()
        return np.array(met, np.uint64)

    def _open(self, index: Index, spec: DataSpec, keys: Array, ignored: Counter[str]) -> Stock:
        (skipped, failures), entries = index.left_out(keys), index.entries(keys)
        skipped, entries = skipped + ignored, entries[entries["end"] > entries["first"]]
        if len(failures) > len(entries):
            raise DataError(failures[0])
        if failures:
            skipped[printable(f"unusable files ({failures[0][:350]})")] = len(failures)
        if index.layout is None or not len(entries):
            why = (
                f"skipped {counted(skipped)}"
                if skipped
                else f"no {KINDS[spec.format]} file has any"
            )
            raise DataError(f"no samples in {self._source.path}: {why}")
        # Neighbours share an edge, which is then no edge.
        edges, uses = np.unique(np.append(entries["first"], entries["end"]), return_counts=True)
        live, layout, settled = edges[uses == 1].reshape(-1, 2), index.layout, index.settled
        parts = (Rows(self._folder / part, row, index.rows) for part, row in layout.rows.items())
        spec = replace(spec, features=layout.columns, size=settled.size, colour=settled.colour)
        whole = bool(entries["whole"].all())
        return Stock(spec, layout, tuple(index.names), whole, live, dict(skipped), *parts)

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
    """For someone at the keyboard: strict, and with no lasting cache. Maps outlive their files."""
    with tempfile.TemporaryDirectory() as folder:
        return Shelf(Path(folder), source, strict=True).stock(spec)


def _key(stamp: object) -> int:
    return int.from_bytes(digest(ascii(stamp).encode()), "little")
