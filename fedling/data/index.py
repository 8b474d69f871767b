"""The cache's index: which files were read, and where their rows lie."""

import struct
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
from msgspec import Struct, field

from fedling.data.spec import DataSpec
from fedling.data.stock import Layout
from fedling.errors import FormatError
from fedling.files import give_to_folder_owner, write_file
from fedling.packing import checked_body, pack, unpack, with_digest
from fedling.plan.format import Array

CACHE_FORMAT = 1
INDEX_FILE = "index"

_ENTRY = np.dtype([("key", "<u8"), ("first", "<i8"), ("end", "<i8"), ("whole", "?")])


class Index(Struct):
    """A key stands for a file as it was when it was read. `failures` say why one gave no rows."""

    asked: DataSpec
    settled: DataSpec
    format: int = CACHE_FORMAT
    layout: Layout | None = None
    first_file: str = ""
    names: list[str] = []
    rows: int = 0
    packed_entries: bytearray = field(default_factory=bytearray)
    skipped: dict[int, dict[str, int]] = {}
    failures: dict[int, str] = {}

    @classmethod
    def load(cls, folder: Path) -> "Index | None":
        """None unless it is sound, and the files of rows hold all that it names."""
        with suppress(OSError, FormatError):
            index = unpack(checked_body((folder / INDEX_FILE).read_bytes(), folder), cls)
            if index.format == CACHE_FORMAT and index.layout:
                sizes = {part: (folder / part).stat().st_size for part in index.layout.rows}
                return index if all(sizes[p] >= index.size_bytes(p) for p in sizes) else None
        return None

    def save(self, folder: Path) -> None:
        write_file(folder / INDEX_FILE, with_digest(pack(self)))
        give_to_folder_owner(folder / INDEX_FILE)

    def add(self, key: int, first: int, whole_numbers: bool) -> None:
        """The file's rows are those from `first` to the end."""
        self.packed_entries += struct.pack("<Qqq?", key, first, self.rows, whole_numbers)

    def entries(self, keys: Array | None = None) -> Array:
        entries: Array = np.frombuffer(bytes(self.packed_entries), _ENTRY)
        return entries if keys is None else entries[np.isin(entries["key"], keys)]

    def size_bytes(self, part: str) -> int:
        return self.rows * self.layout.rows[part].itemsize if self.layout else 0

    def left_out(self, keys: Array) -> tuple[Counter[str], list[str]]:
        """Of these files: the counts of what was skipped, and the failures."""
        noted = np.array([*self.skipped, *self.failures], np.uint64)
        found = noted[np.isin(noted, keys)].tolist()
        counts = sum((Counter(self.skipped.get(key, {})) for key in found), Counter[str]())
        return counts, [self.failures[key] for key in found if key in self.failures]
