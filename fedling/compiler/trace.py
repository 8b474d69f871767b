"""A trace: what torch computed, as a list of calls without side effects."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fedling.plan.format import Noise

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Ref:
    """One value in a trace. It `varies` if it depends on the samples, the weights or noise."""

    shape: Shape
    dtype: str
    varies: bool


@dataclass(frozen=True)
class Call:
    """An ATen operator, with a `Ref` in place of each tensor, and the layer that ran it."""

    operator: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Ref | None, ...]
    layer: str

    @property
    def operands(self) -> list[Ref]:
        return list(_refs_in((self.args, self.kwargs)))


def _refs_in(arguments: Any) -> Iterator[Ref]:
    if isinstance(arguments, Ref):
        yield arguments
    elif isinstance(arguments, dict | list | tuple):
        for item in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from _refs_in(item)


@dataclass(frozen=True)
class Trace:
    """Inputs and outputs go by port name, and gradients by their weight's place in the plan.

    The backward pass starts from `seed`, so what depends on that value is a gradient.
    """

    calls: tuple[Call, ...]
    inputs: dict[str, Ref]
    outputs: dict[str, Ref]
    gradients: dict[int, Ref]
    seed: Ref | None
    noise: tuple[Noise, ...]
