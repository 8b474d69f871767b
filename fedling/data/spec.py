"""How a job's data is read, and what the fleet has agreed on about it."""

from collections.abc import Mapping
from typing import Annotated, Literal, overload

from msgspec import Meta, Struct

Format = Literal["arrays", "table", "images", "audio"]
Task = Literal["classification", "regression", "anomaly", "generation"]

MAX_INPUT, MAX_TARGET = 30, 100
"""In standard deviations. A sensor's error code would otherwise wreck a round."""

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
    """If it is `private`, a device tells nothing of its samples, and holds none out."""

    task: Task = "classification"
    private: bool = False

    @property
    def span(self) -> int:
        """The rows of a table that one sample covers, with its target."""
        return (self.window or 1) + self.horizon

    @property
    def sides(self) -> tuple[int, int]:
        """An image's height and width, once `size` is settled."""
        sides = self.size if isinstance(self.size, tuple) else (self.size,)
        return sides[0], sides[-1]

    @property
    def ordered(self) -> bool:
        """Whether neighbouring rows belong together."""
        return self.span > 1 or self.time != ()


@overload
def listed(given: str | tuple[str, ...]) -> tuple[str, ...]: ...
@overload
def listed(given: Columns) -> tuple[Column, ...]: ...
def listed(given: Columns) -> tuple[Column, ...]:
    return given if isinstance(given, tuple) else (given,)


def counted(skipped: Mapping[str, int]) -> str:
    return ", ".join(f"{what}: {count:,}" for what, count in sorted(skipped.items()))


class Scaling(Struct, frozen=True):
    """The model sees (value - mean) / std, and no input beyond `MAX_INPUT` either way."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


class Schema(Struct, frozen=True, omit_defaults=True):
    """All that lies between a file and the model. Its spec leaves no column or size open, and
    output i is class i. `outputs` is what the model's function was told that it needs, and
    `generated` the shape of the samples that a generator makes."""

    spec: DataSpec = DataSpec()
    classes: tuple[str, ...] = ()
    outputs: int | None = None
    inputs: Scaling | None = None
    targets: Scaling | None = None
    classes_are_listed: bool = False
    generated: tuple[int, ...] | None = None
