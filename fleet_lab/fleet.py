"""A running fleet, as tests and `fedling-lab` steer it. Its two kinds differ only underneath."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from coordinator.figures import Summary
from coordinator.job_file import JobFile
from coordinator.records import NO_BROKER
from fedling.config import suggestion
from fedling.errors import OUT_OF_MEMORY, FedlingError
from fedling.protocol.topics import COORDINATOR
from fleet_lab.scenario import Scenario
from fleet_lab.script import Script

HOPELESS_S = 6.0
SILENT_S = 3600.0


class Fleet(ABC):
    """Where a method takes a name, it is a device's, or `fleet.coordinator`."""

    coordinator = COORDINATOR
    tick_s = 0.1
    timeout_s = 120.0

    def __init__(self, scenario: Scenario, job_file: JobFile) -> None:
        self.scenario, self.job_file = scenario, job_file
        self.names = [device.name for device in scenario.emulated]
        self._script = Script(scenario.emulated, self, job_file.job.seed)

    @property
    @abstractmethod
    def now_s(self) -> float:
        """Seconds since the fleet started."""

    @property
    @abstractmethod
    def done(self) -> bool:
        """Whether the coordinator has finished the job and left."""

    @abstractmethod
    def summary(self, history: bool = True) -> Summary: ...

    @abstractmethod
    def model(self) -> bytes:
        """The last version, as ONNX."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def jump_clock(self, name: str, by_s: float) -> None: ...

    @abstractmethod
    def _apply_fault(self, name: str, kind: str, active: bool) -> None: ...

    @abstractmethod
    def _pass(self, seconds: float) -> None: ...

    def set_fault(self, name: str, kind: str, active: bool) -> None:
        known = self.names + [COORDINATOR] * (kind in ("power_cut", "stall", "full_disk"))
        if name not in known:
            raise FedlingError(f"no emulated device '{name}'; {suggestion(name, known)}")
        self._apply_fault(name, kind, active)

    def kill(self, name: str) -> None:
        self.set_fault(name, "power_cut", True)

    def start(self, name: str) -> None:
        self.set_fault(name, "power_cut", False)

    def cut_link(self, name: str) -> None:
        self.set_fault(name, "link_down", True)

    def restore_link(self, name: str) -> None:
        self.set_fault(name, "link_down", False)

    def stall(self, name: str) -> None:
        self.set_fault(name, "stall", True)

    def resume(self, name: str) -> None:
        self.set_fault(name, "stall", False)

    def fill_disk(self, name: str) -> None:
        self.set_fault(name, "full_disk", True)

    def free_disk(self, name: str) -> None:
        self.set_fault(name, "full_disk", False)

    def run_for(self, seconds: float) -> None:
        end_s = self.now_s + seconds
        while self.now_s < end_s:
            self._script.play(self.now_s, self._rounds_done)
            self._pass(min(self.tick_s, max(end_s - self.now_s, 1e-6)))

    def wait_until(
        self, condition: Callable[[Summary], object], timeout_s: float | None = None
    ) -> Summary:
        """The condition sees summaries without their history; the one returned has it."""
        limit_s = self.now_s + (timeout_s or self.timeout_s)
        while True:
            done = self.done
            if condition(summary := self.summary(history=False)):
                return self.summary()
            if done or self.now_s >= limit_s:
                raise TimeoutError(
                    f"still {summary.state} at round {summary.rounds} {summary.reason}"
                )
            self.run_for(self.tick_s)

    def wait_for_round(self, number: int, timeout_s: float | None = None) -> Summary:
        return self.wait_until(lambda summary: summary.rounds >= number, timeout_s)

    def finish(self, watch: Callable[[Summary], None] = lambda _: None) -> Summary:
        """Runs the job to its end, or raises with the reason why it cannot get there."""
        rounds, moved_at_s, hopeless_at_s = -1, 0.0, math.inf
        self_contained = len(self.names) == len(self.scenario.devices)
        while not self.done:
            watch(summary := self.summary(history=False))
            if summary.rounds > rounds or self._script.pending or not self_contained:
                rounds, moved_at_s = summary.rounds, self.now_s
            hopeless_at_s = min(hopeless_at_s, self.now_s) if self._hopeless(summary) else math.inf
            given_up = self.now_s > min(hopeless_at_s + HOPELESS_S, moved_at_s + SILENT_S)
            if summary.reason and given_up:
                raise FedlingError(f"the job cannot go on: {summary.reason}")
            self._await_news()
        return self.summary()

    def _rounds_done(self) -> int:
        return self.summary(history=False).rounds

    def _await_news(self) -> None:
        """Runs until another summary is worth making."""
        self.run_for(2 * self.tick_s)

    def _hopeless(self, summary: Summary) -> bool:
        if summary.reason.startswith(NO_BROKER):
            return summary.rounds == 0
        # A device that ran out of memory is on its way to a smaller plan.
        stuck = (
            device.last_error not in ("", OUT_OF_MEMORY) for device in summary.devices.values()
        )
        return all(stuck) and not self._script.healing
