"""What the lab does to a device's data on purpose: wrong labels, and a weaker sensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedling.config import suggestion
from fedling.errors import FedlingError
from fedling.plan.format import Array
from fleet_lab.split import gains_of

Mapping = Literal["shared", "own"]


@dataclass(frozen=True)
class Spoiling:
    """Labels are swapped by the mapping that `luck` draws, if there is one."""

    gain: float = 1.0
    luck: tuple[int, ...] = ()

    def labels(self, y: Array, classes: Array) -> Array:
        """Every class becomes another. A missing label stays so."""
        if not self.luck:
            return y
        if len(classes) < 2:
            raise FedlingError("mislabelling needs at least two classes")
        order, wrong = np.random.default_rng(self.luck).permutation(len(classes)), classes.copy()
        wrong[order] = classes[np.roll(order, 1)]
        places = classes.searchsorted(y).clip(max=len(classes) - 1)
        return np.where(classes[places] == y, wrong[places], y)

    def inputs(self, x: Array) -> Array:
        if self.gain == 1:
            return x
        weaker = x * np.float32(self.gain)
        return np.rint(weaker).astype(np.uint8) if x.dtype == np.uint8 else weaker


def spoilings(
    names: Sequence[str], split: str, mislabel: Sequence[str], mapping: Mapping, seed: int
) -> list[Spoiling]:
    for name in mislabel:
        if name not in names:
            raise FedlingError(
                f"no emulated device '{name}' to mislabel; {suggestion(name, names)}"
            )
    return [
        Spoiling(gain, (seed, 1, i * (mapping == "own")) if name in mislabel else ())
        for i, (name, gain) in enumerate(zip(names, gains_of(split, len(names)), strict=True))
    ]
