"""The user's files that a model is made from, so that a restart knows whether to compile again."""

import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path

from fedling.data.sources import Source
from fedling.data.spec import DataSpec
from fedling.packing import digest

_recordings: list[set[str]] = []


@contextmanager
def files_read(folder: Path) -> Iterator[list[str]]:
    """Afterwards, the list names the files under the folder that Python opened in the block."""
    _watch_opens()
    folder, names = Path(os.path.normpath(folder)), list[str]()
    _recordings.append(opened := set[str]())
    try:
        yield names
    finally:
        _recordings.pop()
    for path in (Path(source_from_cache(p) if "__pycache__" in p else p) for p in opened):
        ours = path.is_relative_to(folder) and "site-packages" not in path.parts
        if ours and path.is_file() and (name := str(path.relative_to(folder))) not in names:
            names.append(name)
    names.sort()


def fingerprint(folder: Path, names: Iterable[str]) -> bytes:
    paths = (folder / name for name in names)
    return digest(*(digest(path.read_bytes()) if path.is_file() else b"" for path in paths))


def stamps_of(path: Path, spec: DataSpec) -> object:
    """It changes with a file, or with the data in a folder."""
    return list(Source(path).stamps(spec.format, Counter()))


@cache
def _watch_opens() -> None:
    def hook(event: str, arguments: tuple[object, ...]) -> None:
        if _recordings and event == "open" and isinstance(arguments[0], str | Path):
            _recordings[-1].add(os.path.abspath(arguments[0]))  # noqa: PTH100

    sys.addaudithook(hook)
