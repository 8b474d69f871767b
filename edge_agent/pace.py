"""The clock of training."""

import time


class Pace:
    """An emulated board replaces it to run at that board's speed."""

    emulated = False

    def now_s(self) -> float:
        return time.monotonic()

    def cpu_s(self) -> float:
        return time.process_time()

    def after_step(self, flops: float, started_s: float, steps: float = 1) -> None:
        pass
