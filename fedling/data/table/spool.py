"""An array that grows on disk once it is larger than a block."""

import mmap
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from fedling.data.blocks import BLOCK_BYTES
from fedling.plan.format import Array


class Spool:
    def __init__(self, scratch: Path | None, files: ExitStack) -> None:
        self._scratch, self._files = scratch, files
        self._held: list[Array] = []
        self._file: IO[bytes] | None = None
        self._map: mmap.mmap | None = None

    def append(self, part: Array) -> None:
        self._held.append(part)
        if self._file is None and sum(held.nbytes for held in self._held) > BLOCK_BYTES:
            self._file = self._files.enter_context(tempfile.TemporaryFile(dir=self._scratch))  # noqa: SIM115
        if self._file is not None:
            self._file.writelines(held.data for held in self._held if len(held))
            self._held = [part[:0].copy()]

    def whole(self) -> Array:
        first = self._held[0]
        if self._file is None:
            return np.concatenate(self._held) if self._held[1:] else first
        self._file.flush()
        self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(self._map, first.dtype).reshape(-1, *first.shape[1:])

    def release(self) -> None:
        """Pages that were read would otherwise count as the process's own."""
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)
