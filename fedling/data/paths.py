"""The label and group that the path of an image or a recording gives it."""

import os
from pathlib import Path

import numpy as np

from fedling.data.blocks import NO_LABEL, Block, DataError, Reading, hash_of
from fedling.data.names import compile_pattern, key_of
from fedling.data.spec import DataSpec
from fedling.plan.format import Array


def marks_of(root: Path, name: str, spec: DataSpec) -> dict[str, str]:
    """The `label` and `group`, where the file of that name under the root has them."""
    if spec.pattern:
        found = compile_pattern(spec.pattern).search(name)
        return found.groupdict() if found else {}
    *folders, file = name.split("/")
    if len(folders) > 1 and not _holds(root / folders[0], Path(file).suffix):
        raise DataError(
            f"{root / folders[0]} holds only folders, so it is unclear which of them name the "
            "classes; give the folder that holds the class folders, or set data.pattern, as in "
            "'{label}/*/*' or '*/{label}/*'"
        )
    return {"label": folders[0]} if folders else {}


def named_block(x: Array, marks: dict[str, str]) -> Block:
    label, group = marks.get("label"), marks.get("group")
    groups = np.array([hash_of(os.fsencode(key_of(group)))]) if group else None
    return Block(x[None], _FIRST if label else _NONE, (label,) if label else (), groups=groups)


def lacks_label(marks: dict[str, str], reading: Reading) -> bool:
    """Counts the file if so."""
    lacking = reading.labelled and reading.spec.task != "anomaly" and "label" not in marks
    if lacking:
        place = (
            "whose names do not fit data.pattern"
            if reading.spec.pattern
            else "outside a class folder"
        )
        reading.skipped[f"files {place}"] += 1
    return lacking


def _holds(folder: Path, suffix: str) -> bool:
    with os.scandir(folder) as entries:
        return any(entry.name.lower().endswith(suffix.lower()) for entry in entries)


_FIRST, _NONE = np.array([0]), np.array([NO_LABEL])
