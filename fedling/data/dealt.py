"""Rows of a table that were read already, as `fedling-lab` deals them to an emulated device."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedling.data.blocks import Block, Reading

SUFFIX = ".dealt"


def write_dealt(file: Path, block: Block, skipped: Counter[str]) -> None:
    arrays: dict[str, Any] = {
        name: value for name, value in vars(block).items() if isinstance(value, np.ndarray)
    }
    with file.open("wb") as stream:
        np.savez(stream, about=json.dumps([block.names, block.columns, skipped]), **arrays)


def read_dealt(file: Path, reading: Reading) -> Iterator[Block]:
    with np.load(file) as archive:
        arrays = dict(archive)
    names, columns, skipped = json.loads(str(arrays.pop("about")))
    reading.skipped.update(skipped)
    yield Block(names=None if names is None else tuple(names), columns=tuple(columns), **arrays)
