"""Training at an emulated board's speed."""

import time

from edge_agent.pace import Pace
from fedling.boards import modelled_step_s


class BoardPace(Pace):
    """A step takes as long as it would on the board. The wait counts as the board's CPU time."""

    emulated = True

    def __init__(self, train_gflops: float, steps_per_s: float | None) -> None:
        self._train_gflops, self._steps_per_s = train_gflops, steps_per_s
        self._waited_s = 0.0

    def step_s(self, flops: float) -> float:
        if self._steps_per_s:
            return 1 / self._steps_per_s
        return modelled_step_s(flops, self._train_gflops)

    def cpu_s(self) -> float:
        return time.process_time() + self._waited_s

    def after_step(self, flops: float, started_s: float, steps: float = 1) -> None:
        wait_s = max(started_s + steps * self.step_s(flops) - time.monotonic(), 0)
        self._waited_s += wait_s
        time.sleep(wait_s)


class ModelledPace(BoardPace):
    """Its clock moves only by the modelled time of each step."""

    def now_s(self) -> float:
        return self._waited_s

    def cpu_s(self) -> float:
        return self._waited_s

    def after_step(self, flops: float, started_s: float, steps: float = 1) -> None:
        self._waited_s += steps * self.step_s(flops)
