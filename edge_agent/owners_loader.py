"""Data that the device's owner reads with a Python function of their own."""

import logging
import runpy
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge_agent.home import Membership
from fedling.config import split_function
from fedling.data.arrays import array_block
from fedling.data.blocks import Block, DataError, Reading
from fedling.data.sources import Source, stamp_of, walk
from fedling.data.spec import Format
from fedling.packing import digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoaderSource(Source):
    """All that lies under the path counts as one file."""

    loader: str = ""

    @property
    def code(self) -> tuple[Path, str]:
        file, function = split_function(self.loader, "load")
        return Path(file), function

    def stamps(self, format: Format, skipped: Counter[str]) -> Iterator[tuple[str, object]]:
        if format != "arrays":
            raise DataError(f"its own loader serves jobs of the format arrays, and not {format}")
        names, state = walk(self.path) if self.path.is_dir() else [self.path.name], b""
        for file in (self.code[0], *(self.root / name for name in names)):
            with suppress(FileNotFoundError):
                state = digest(state, ascii((file, stamp_of(file))).encode())
        yield self.loader, state

    def reader(self, format: Format) -> Callable[[str, Reading], Iterator[Block]]:
        return lambda _, reading: (
            array_block(x, y, reading, self.loader) for x, y in self._batches()
        )

    def _batches(self) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        file, function = self.code
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))
        try:
            given = runpy.run_path(str(file))[function](self.path)
            for x, y in [given] if isinstance(given, tuple) else given:
                if y is not None and len(x) != len(y):
                    raise DataError(f"{self.loader} gave {len(x)} samples with {len(y)} labels")
                if len(x):
                    yield np.asarray(x), None if y is None else np.asarray(y)
        except (DataError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            # Its text may quote a sample, so only this device's log gets that.
            log.exception("%s failed", self.loader)
            raise DataError(
                f"{self.loader} failed with {type(error).__name__}: see the agent's log"
            ) from None


def source_of(membership: Membership) -> Source:
    path = Path(membership.data)
    return LoaderSource(path, loader=membership.loader) if membership.loader else Source(path)
