"""Training at an emulated board's speed."""

import time

from edge_agent.pace import Pace
from fedling.boards import Board, modelled_step_s
from fleet_lab.sensors import set_energy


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
        time.sleep(wait_s)
        self._waited_s += wait_s


class EmulatedBoard(BoardPace):
    """Its power sensor shows what its profile would draw, but for the radio."""

    def __init__(self, board: Board, steps_per_s: float | None) -> None:
        super().__init__(board.train_gflops, steps_per_s)
        self._board = board

    def feed_sensors(self) -> None:
        set_energy(
            self.sysfs, self._board.idle_w * self.now_s() + self._board.core_w * self.cpu_s()
        )


class ModelledPace(BoardPace):
    """Its clock moves only by the modelled time of each step."""

    def now_s(self) -> float:
        return self._waited_s

    def cpu_s(self) -> float:
        return self._waited_s

    def after_step(self, flops: float, started_s: float, steps: float = 1) -> None:
        self._waited_s += steps * self.step_s(flops)
