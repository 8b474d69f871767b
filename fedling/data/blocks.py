"""What every reader makes of a file: blocks of rows, a few megabytes at a time."""

import zlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedling.data.spec import Column, DataSpec
from fedling.errors import FedlingError
from fedling.plan.format import Array

BLOCK_BYTES = 2**21
MAX_CLASSES = 1000
NO_LABEL = -1
TICKETS = 2**32

SHORT_SERIES_SPANS = 5


class DataError(FedlingError):
    """Its text goes to the coordinator, so it never quotes a sample."""


@dataclass(frozen=True)
class Reading:
    """What a reader is asked. It counts what it leaves out in `skipped`, under plural phrases
    such as "rows with a missing value".

    Without `labelled`, a file need hold no labels, and none are read. `scratch` is a folder on
    disk for temporary files, or else the system's.
    """

    spec: DataSpec
    labelled: bool = True
    scratch: Path | None = None
    skipped: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Block:
    """Each array has an entry for each row of `x`.

    With `names`, `y` holds positions in that list, or `NO_LABEL`. Without, it holds numbers, or
    NaN. The rest is for tables:

    columns  what the features are
    lines    the row's line in its file, from 1
    depth    how many rows come straight before it in its series, with no gap
    groups   the `hash_of` its group, which is never 0
    tickets  see `tail_tickets`
    """

    x: Array
    y: Array | None = None
    names: tuple[str, ...] | None = None
    columns: tuple[Column, ...] = ()
    lines: Array | None = None
    depth: Array | None = None
    groups: Array | None = None
    tickets: Array | None = None


def hash_of(content: bytes) -> int:
    # A checksum is linear, so that of similar names would not be spread evenly by itself.
    mixed = zlib.crc32(content) * 0x9E3779B97F4A7C15 % 2**64
    return ((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 % 2**64 >> 32) or 1


def tail_tickets(places: Array, length: Array | int, span: int, salt: Array | int) -> Array:
    """The rows with the lowest tickets are held out. For the rows at these `places` in a series
    of that `length`, those are the last, so that training never sees what follows them. A series
    too short to cut draws its `salt` as one ticket for all its rows."""
    starts = np.maximum(length - span + 1, 1)
    falling = np.maximum(starts - places - 0.5, 0) / starts * TICKETS
    return np.where(length < SHORT_SERIES_SPANS * span, salt, falling).astype(np.uint32)
