"""The clock of training, and where the board's sensors are."""

import time

from edge_agent.sensors.sysfs import SYSFS


class Pace:
    """An emulated board replaces it to run at that board's speed."""

    emulated = False
    sysfs = SYSFS

    def now_s(self) -> float:
        return time.monotonic()

    def cpu_s(self) -> float:
        return time.process_time()

    def after_step(self, flops: float, started_s: float, steps: float = 1) -> None:
        pass

    def feed_sensors(self) -> None:
        pass
