"""Finds the columns that a job names in one file."""

from dataclasses import dataclass

from fedling.config import suggestion
from fedling.data.blocks import DataError, Reading
from fedling.data.names import key_of, natural_order
from fedling.data.spec import Column, Columns, DataSpec, listed
from fedling.data.table.cells import is_word
from fedling.data.table.layout import Layout

MAX_FEATURES = 1000


@dataclass(frozen=True)
class Roles:
    """Positions in the file. `columns` is what the fleet calls the features."""

    columns: tuple[Column, ...]
    features: list[int]
    label: list[int]
    time: list[int]
    group: list[int]


def title_of(position: int, layout: Layout) -> str:
    name = layout.names[position] if layout.names else ""
    return f"column '{name}'" if name else f"column {position} (counting from 0)"


def roles_of(file: str, layout: Layout, reading: Reading) -> Roles:
    spec = reading.spec
    absent = [] if reading.labelled else _absent_labels(file, layout, spec)

    def find(key: str, given: Columns) -> list[int]:
        return [_position(f"{file}: `{key}`", column, layout, absent) for column in listed(given)]

    label = find("label", spec.label) if reading.labelled else []
    time, group = find("time", spec.time), find("group", spec.group)
    if columns := listed(spec.features):
        features = find("features", columns)
    else:
        ignored = {key_of(column) for column in listed(spec.ignore) if isinstance(column, str)}
        # Without a header, a name to ignore is an error like any other name.
        others = tuple(c for c in listed(spec.ignore) if isinstance(c, int) or not layout.names)
        left_out = {*time, *group, *find("ignore", others)}
        left_out.update(i for i, name in enumerate(layout.names) if name in ignored)
        if not (spec.horizon and spec.task == "regression"):
            left_out.update(label)
        columns = _remaining(file, layout, left_out)
        features = find("features", columns[: MAX_FEATURES + 1])
    if not 0 < len(columns) <= MAX_FEATURES:
        raise DataError(
            f"{file} has {len(columns):,} feature columns; "
            f"choose 1 to {MAX_FEATURES:,} with `features` or `ignore`"
        )
    if not spec.horizon and (both := set(label) & set(features)):
        raise DataError(
            f"{file}: {title_of(min(both), layout)} is both the label and a feature; "
            "take it out of `features`, or set `horizon` to forecast it"
        )
    return Roles(columns, features, label, time, group)


def _remaining(file: str, layout: Layout, left_out: set[int]) -> tuple[Column, ...]:
    kept = [i for i in range(layout.filled) if i not in left_out]
    if not layout.names:
        return tuple(kept)
    for i in kept:
        if i and not layout.names[i] and any(row[i] for row in layout.sample):
            raise DataError(
                f"{file}: {title_of(i, layout)} has no name; give it one, or add {i} to `ignore`"
            )
    names = sorted(layout.names[i] for i in kept if layout.names[i])
    return tuple(sorted(names, key=natural_order))


def _position(where: str, column: Column, layout: Layout, absent: list[int]) -> int:
    if isinstance(column, int):
        width = layout.filled + len(absent)
        if not -width <= column < width:
            raise DataError(f"{where} asks for column {column}, but there are {layout.filled}")
        return column % width - sum(gone < column % width for gone in absent)
    if not layout.names:
        raise DataError(
            f"{where} names '{column}', but no header with {layout.filled} names stands above "
            "the rows; add one, or give positions from 0"
        )
    key = key_of(column)
    if key not in layout.names:
        hint = suggestion(key, filter(None, layout.names))
        raise DataError(f"{where} names '{column}', which is not in the header; {hint}")
    if layout.names.count(key) > 1:
        raise DataError(f"{where}: the header has '{column}' twice; rename one, or give positions")
    return layout.names.index(key)


def _absent_labels(file: str, layout: Layout, spec: DataSpec) -> list[int]:
    """Positions are those of a file with labels. Which of them does this file lack?"""
    labels = [column for column in listed(spec.label) if isinstance(column, int)]
    used = [c for given in (spec.features, spec.time, spec.group) for c in listed(given)]
    positions = [column for column in used if isinstance(column, int)]
    if not labels or not positions:
        return []

    def places(width: int, lacking: bool) -> list[int] | None:
        if not all(-width <= column < width for column in (*labels, *positions)):
            return None
        gone, found = {c % width for c in labels}, [c % width for c in positions]
        if gone.intersection(found) and (lacking or not spec.horizon):
            return None
        return [i - lacking * sum(label < i for label in gone) for i in found]

    width = layout.filled
    present, lacking = places(width, False), places(width + len(labels), True)
    if lacking is None or lacking == present:
        return []
    if present is None:
        return [column % (width + len(labels)) for column in labels]
    named = [layout.names.index(k) for k in map(key_of, map(str, used)) if k in layout.names]
    known = (*labels, *positions, *named, *listed(spec.ignore))
    all_known = len({column % width for column in known if isinstance(column, int)}) == width
    if all_known or all(is_word(row[labels[0]]) for row in layout.sample):
        return []
    raise DataError(
        f"{file}: cannot tell whether it has the label column, which moves the others; "
        "keep that column, and list every column that is not used in `ignore`"
    )
