"""How a job's data is read, and what the fleet has agreed on about it."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Format = Literal["arrays", "table", "images", "audio"]
Task = Literal["classification", "regression", "anomaly"]

Column = int | str
"""A name, or a position from 0. Negative positions count from the end."""

Columns = Column | tuple[Column, ...]
Rows = Annotated[int, Meta(ge=1, le=100_000)]
Side = Annotated[int, Meta(ge=1, le=2048)]


class DataOptions(Struct, frozen=True, omit_defaults=True):
    """The keys under `data` that devices are told."""

    format: Format = "arrays"
    holdout: Annotated[float, Meta(ge=0, le=0.5)] = 0.1
    normal: str | tuple[str, ...] = ()

    label: Columns = ()
    features: Columns = ()
    ignore: Columns = ()
    time: Columns = ()
    group: Columns = ()
    window: Rows | None = None
    stride: Rows = 1
    horizon: Annotated[int, Meta(ge=0, le=100_000)] = 0
    decimal: Literal["auto", "point", "comma"] = "auto"
    dates: Literal["auto", "day-first", "month-first"] = "auto"

    pattern: str | None = None
    size: Side | tuple[Side, ...] = ()
    colour: Literal["auto", "rgb", "grey"] = "auto"
    seconds: Annotated[float, Meta(ge=0.05, le=60)] = 1.0
    mels: Annotated[int, Meta(ge=4, le=256)] = 40
    max_hz: Annotated[int, Meta(ge=500, le=192_000)] = 8000


class DataSpec(DataOptions, frozen=True, omit_defaults=True):
    task: Task = "classification"

    @property
    def span(self) -> int:
        """The rows of a table that one sample covers, with its target."""
        return (self.window or 1) + self.horizon

    @property
    def ordered(self) -> bool:
        """Whether neighbouring rows belong together."""
        return self.span > 1 or self.time != ()


def listed(given: Columns) -> tuple[Column, ...]:
    return given if isinstance(given, tuple) else (given,)
