"""Finds the files of a format under a path, and hands each to its reader.

Readers are imported when first used, since they are extras and take memory.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedling.data import arrays, dealt
from fedling.data.blocks import Block, DataError, Reading
from fedling.data.names import key_of
from fedling.data.paths import lacks_label, marks_of, named_block
from fedling.data.spec import DataSpec, Format, listed
from fedling.plan.format import Array

FILE_NAMES: dict[Format, re.Pattern[str]] = {
    "arrays": re.compile(rf"\.np[zy]$|{arrays.IDX_NAME.pattern}", re.IGNORECASE),
    "table": re.compile(rf"\.(csv|tsv|tab|txt|dat|data|log)$|\{dealt.SUFFIX}$", re.IGNORECASE),
    "images": re.compile(r"\.(jpe?g|png|bmp|webp)$", re.IGNORECASE),
    "audio": re.compile(r"\.(wav|flac)$", re.IGNORECASE),
}
KINDS = {
    "arrays": ".npz, .npy or IDX",
    "table": "CSV or TSV",
    "images": "JPEG or PNG",
    "audio": "WAV",
}
LAB_MARKER = ".fedling-lab"

_CLUTTER = re.compile(r"\.|~\$|__MACOSX$|@eaDir$|lost\+found$")
_PAPERS = re.compile(r"thumbs\.db$|(readme|licen[cs]e)(\.(md|txt|rst))?$", re.IGNORECASE)
_DRAFT = re.compile(r"\.(tmp|part|draft)$", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    """A file or a folder of data, less the files `without`."""

    path: Path
    without: Collection[Path] = ()

    @property
    def root(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

    def names(self, format: Format, skipped: Counter[str] | None = None) -> Iterator[str]:
        """Relative to the root, in a fixed order."""
        if not self.path.exists():
            raise DataError(f"{self.path} does not exist")
        if not self.path.is_dir():
            yield self.path.name
            return
        for name in walk(self.path, FILE_NAMES[format] if format == "arrays" else None):
            if not FILE_NAMES[format].search(name):
                if skipped is not None and format != "arrays" and not _DRAFT.search(name):
                    skipped[f"files that are not {KINDS[format]}"] += 1
            elif format == "arrays" and arrays.holds_labels(name.rpartition("/")[2]):
                continue
            elif not (self.without and (self.path / name).resolve() in self.without):
                yield name

    def stamps(self, format: Format, skipped: Counter[str]) -> Iterator[tuple[str, object]]:
        """Each name, with what changes when its content does."""
        root = self.root
        for name in self.names(format, skipped):
            partner = arrays.partner_of(root / name) if format == "arrays" else None
            with suppress(FileNotFoundError):
                yield name, (stamp_of(f"{root}/{name}"), partner and stamp_of(partner))

    def settled(self, spec: DataSpec) -> DataSpec:
        if spec.format != "images":
            return spec
        with _extra("images"):
            from fedling.data.images import settled
        return settled(spec, (f"{self.root}/{name}" for name in self.names("images")))

    def reader(self, format: Format) -> Callable[[str, Reading], Iterator[Block]]:
        root = self.root
        kinds = [kind for kind, names in FILE_NAMES.items() if names.search(self.path.name)]
        if self.path.is_file() and kinds and format not in kinds:
            raise DataError(f"{self.path} needs data.format: {kinds[0]}, and the job has {format}")
        if format == "arrays":
            return lambda name, reading: arrays.read_arrays(root / name, reading)
        if format == "table":
            return lambda name, reading: _read_table(root / name, reading)
        decode = _decoder(format)

        def read(name: str, reading: Reading) -> Iterator[Block]:
            marks = marks_of(root, name, reading.spec) if reading.labelled else {}
            x = None if lacks_label(marks, reading) else decode(f"{root}/{name}", reading)
            if x is not None:
                yield named_block(x, marks)

        return read


def features_of(sample: Any, spec: DataSpec) -> Array:
    """Of a sample in memory, as a reader would make them of a file."""
    with _extra(spec.format):
        if spec.format == "images":
            from fedling.data.images import pixels_in_memory

            return pixels_in_memory(sample, spec)
        if spec.format == "audio":
            from fedling.data.audio import features_in_memory

            return features_in_memory(sample, spec)
    if hasattr(sample, "columns"):  # A data frame's own order need not be the model's.
        own = {key_of(str(name)): name for name in sample.columns}
        wanted = [key_of(str(name)) for name in listed(spec.features)]
        if lacking := [name for name in wanted if name not in own]:
            raise DataError(f"the sample lacks the column {lacking[0]}")
        sample = sample[[own[name] for name in wanted]] if wanted else sample
    try:
        return np.asarray(sample, np.float64 if spec.format == "table" else None)
    except (TypeError, ValueError):
        raise DataError("a sample must be numbers, in rows of equal length") from None


def stamp_of(file: str | Path) -> tuple[int, int, int]:
    status = os.stat(file)  # noqa: PTH116
    return status.st_size, status.st_mtime_ns, status.st_mode


def walk(
    folder: str | Path,
    enough: re.Pattern[str] | None = None,
    prefix: str = "",
    above: tuple[str, ...] = (),
) -> Iterator[str]:
    """Files come before folders, which are left out where a file's name is `enough`."""
    if (real := os.path.realpath(folder)) in above:
        return
    files, folders = list[str](), list[str]()
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name == LAB_MARKER:
                return
            if _CLUTTER.match(entry.name):
                continue
            if entry.is_dir():
                folders.append(entry.name)
            elif entry.is_file() and not _PAPERS.match(entry.name):
                files.append(entry.name)
    yield from (prefix + name for name in sorted(files))
    for name in () if enough and any(map(enough.search, files)) else sorted(folders):
        yield from walk(f"{folder}/{name}", enough, f"{prefix}{name}/", (*above, real))


def _read_table(file: Path, reading: Reading) -> Iterator[Block]:
    if file.suffix == dealt.SUFFIX:
        return dealt.read_dealt(file, reading)
    with _extra("table"):
        from fedling.data.table.read import read_table
    return read_table(file, reading)


def _decoder(format: Format) -> Callable[[str, Reading], Array | None]:
    with _extra(format):
        if format == "images":
            from fedling.data.images import read_image

            return read_image
        from fedling.data.audio import read_recording

        return read_recording


@contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise DataError(
            f"{error.name} is missing: install Fedling with its `{name}` extra"
        ) from None
