"""Times the ways in which this device can run a plan, and finds the fastest."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from edge_agent.engine import Engine
from edge_agent.pace import Pace
from edge_agent.work import Calibration
from fedling.errors import FedlingError
from fedling.plan.format import Array, Plan, Precision, Weights
from fedling.plan.memory import need_mib
from fedling.protocol.messages import Choice

MOST_STEPS = 6
ENOUGH_S = 3.0
WORTHWHILE_GAIN = 1.2
"""More cores, or a GPU, must be this much faster: they cost power and the board's real job."""

LOSS_TOLERANCE = 0.05

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Trial:
    precision: Precision
    choice: Choice
    step_s: float
    loss: float


@dataclass(frozen=True)
class Trials:
    engine: Engine
    plan: Plan
    room_mib: int
    weights: Weights
    x: Array
    y: Array

    def calibrate(self, pace: Pace) -> Calibration:
        precision, choice = self._in_torch() or self._fastest()
        step_s = self._run(precision, choice, pace.now_s, pace, steps=2).step_s
        return Calibration(precision, 1 / step_s, choice, self.engine.equipment)

    @property
    def _plain(self) -> Choice:
        return Choice("cpu", 1, self.plan.economy.part_size, self.plan.held_layers)

    def _in_torch(self) -> tuple[Precision, Choice] | None:
        """An owner who installed the job's model has asked for torch."""
        choice = replace(self._plain, engine="torch")
        if self.engine.torch is None:
            return None
        if "float32" not in self._precisions():
            log.warning("not using torch: the job or this device's memory rules out float32")
            return None
        return ("float32", choice) if self._attempt("float32", choice) else None

    def _fastest(self) -> tuple[Precision, Choice]:
        precisions, plain = self._precisions(), self._plain
        precision = precisions[0]
        if len({(self.plan.steps[p], self.plan.features.get(p)) for p in precisions}) > 1:
            # Other programs disturb CPU time least.
            precision = min(precisions, key=lambda p: self._run(p, plain, time.thread_time).step_s)
        rivals = [(precision, replace(plain, threads=n)) for n in _counts(self.engine.threads)]
        if self.engine.cuda and "float32" in precisions:
            rivals.append(("float32", replace(plain, engine="cuda")))
        if not rivals:
            return precision, plain
        best = self._run(precision, plain, time.monotonic)
        for trial in filter(None, (self._attempt(*rival) for rival in rivals)):
            agrees = math.isclose(trial.loss, best.loss, rel_tol=LOSS_TOLERANCE)
            if agrees and WORTHWHILE_GAIN * trial.step_s < best.step_s:
                best = trial
        return best.precision, best.choice

    def _precisions(self) -> list[Precision]:
        """float32 goes first: it needs most memory, and a tiny model's int8 step is the same."""
        return [p for p in sorted(self.plan.steps) if need_mib(self.plan, p) <= self.room_mib]

    def _attempt(self, precision: Precision, choice: Choice) -> _Trial | None:
        """The plain way is always left, so the failure of another is only logged."""
        try:
            return self._run(precision, choice, time.monotonic)
        except (FedlingError, RuntimeError, MemoryError) as error:
            log.warning("not using %s with %d threads: %s", choice.engine, choice.threads, error)
            return None

    def _run(
        self,
        precision: Precision,
        choice: Choice,
        clock: Callable[[], float],
        pace: Pace | None = None,
        steps: int = MOST_STEPS,
    ) -> _Trial:
        trainer = self.engine.trainer(self.plan, precision, choice, self.room_mib)
        times_s: list[float] = []
        trainer.load(self.weights)
        while len(times_s) < 2 or (len(times_s) < steps and sum(times_s) < ENOUGH_S):
            started_s = clock()
            loss = trainer.step(self.x, self.y, 0.0, np.random.default_rng(0))
            if pace:
                pace.after_step(self.plan.uncached_step_flops, started_s)
            times_s.append(clock() - started_s)
        return _Trial(precision, choice, max(min(times_s), 1e-6), loss)


def _counts(cores: int) -> list[int]:
    """Powers of two from 2, and all the cores."""
    return sorted({min(2**power, cores) for power in range(1, cores.bit_length() + 1)} - {1})
