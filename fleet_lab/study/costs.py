"""What the baselines would cost, by the profiles and links that a simulated fleet goes by.

As in a federated run, every device idles until the last is done.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from fedling.data.sources import Source
from fedling.plan.format import Plan
from fleet_lab.pace import BoardPace
from fleet_lab.scenario import Scenario

Cost = tuple[float, int, float]
"""Seconds, bytes and joules."""


class Costs:
    def __init__(self, scenario: Scenario, plan: Plan) -> None:
        self._scenario, self._devices, self._plan = scenario, scenario.devices, plan
        paces = (BoardPace(d.profile.train_gflops, d.steps_per_s) for d in self._devices)
        self._step_s = [pace.step_s(plan.uncached_step_flops) for pace in paces]
        self._model_bytes = sum(spec.size_bytes for spec in plan.trained.values())

    def pooled(self, steps: int) -> Cost:
        """The devices send their files, the fastest board trains, and each gets the model."""
        fastest = self._step_s.index(min(self._step_s))
        ups = [self._size_bytes(self._scenario.data[device.name]) for device in self._devices]
        busy_s = [steps * step_s * (i == fastest) for i, step_s in enumerate(self._step_s)]
        return self._total(busy_s, ups, self._model_bytes)

    def alone(self, steps: int, models_up: int, models_down: int) -> Cost:
        """Each device trains, and then sends and gets so many whole models."""
        ups = [models_up * self._model_bytes] * len(self._devices)
        return self._total([steps * s for s in self._step_s], ups, models_down * self._model_bytes)

    def _total(self, busy_s: Sequence[float], ups: Sequence[int], down: int) -> Cost:
        each = list(zip(self._devices, busy_s, ups, strict=True))
        time_s = max(busy_s) + max(up / 125 / (d.link.up_kbit_s or math.inf) for d, _, up in each)
        time_s += max(down / 125 / (d.link.down_kbit_s or math.inf) for d in self._devices)
        energy_j = sum(
            d.profile.idle_w * time_s + d.profile.core_w * seconds + d.profile.radio_j(up, down)
            for d, seconds, up in each
        )
        return time_s, sum(ups) + down * len(ups), energy_j

    def _size_bytes(self, path: Path) -> int:
        source = Source(path)
        names = source.names(self._plan.schema.spec.format)
        return sum((source.root / name).stat().st_size for name in names)
