"""The one driver. It saves first and sends second, over a real link or a simulated one."""

import math
from collections.abc import Callable, Iterable
from typing import Protocol

from fedling.errors import StorageError
from fedling.machine import (
    Changes,
    Datagram,
    DiskFailed,
    Effects,
    Event,
    LinkChanged,
    Machine,
    Saved,
    Work,
)

FIRST_DISK_RETRY_S = 1.0
LONGEST_DISK_RETRY_S = 60.0


class Disk(Protocol):
    def load(self) -> Saved: ...

    def commit(self, changes: Changes) -> None:
        """Writes all or nothing, durably, or raises StorageError."""


class World(Protocol):
    def send(self, datagram: Datagram) -> None: ...

    def start(self, work: Work, deliver: Callable[[Event, float], None]) -> None:
        """Runs the work, and later calls `deliver` on the driver's thread."""

    def note(self, text: str) -> None: ...


class Driver:
    def __init__(self, build: Callable[[Saved], Machine], disk: Disk, world: World) -> None:
        self._build, self._disk, self._world = build, disk, world
        self._link_up = False
        self._disk_wait_s, self._disk_retry_at_s = 0.0, -math.inf
        self.machine = build(disk.load())
        self.wake_at_s = -math.inf
        self.done = False

    def feed(self, event: Event, now_s: float) -> None:
        self.feed_all([(event, now_s)])

    def feed_all(self, events: Iterable[tuple[Event, float]]) -> None:
        """Their rows share one commit, and nothing is sent before it. It takes no more events
        once the machine is done."""
        effects, now_s = Effects(wake_at_s=self.wake_at_s, done=self.done), -math.inf
        try:
            for event, now_s in events:
                if isinstance(event, LinkChanged):
                    self._link_up = event.up
                effects.extend(self.machine.handle(event, now_s))
                if effects.done:
                    break
            self._carry_out(effects)
        except StorageError as error:
            self._fall_back(error, now_s)

    def _carry_out(self, effects: Effects) -> None:
        machine = self.machine
        if effects.save:
            self._disk.commit(effects.save)
        for text in effects.notes:
            self._world.note(text)
        for datagram in effects.send:
            self._world.send(datagram)

        def deliver(result: Event, then_s: float) -> None:
            if self.machine is machine:
                self.feed(result, then_s)

        for work in effects.work:
            self._world.start(work, deliver)
        self.wake_at_s, self.done = effects.wake_at_s, effects.done

    def _fall_back(self, error: StorageError, now_s: float) -> None:
        """The machine has run ahead of the disk, so it is replaced, as after a crash."""
        again = now_s < self._disk_retry_at_s + LONGEST_DISK_RETRY_S
        doubled_s = min(2 * self._disk_wait_s, LONGEST_DISK_RETRY_S)
        self._disk_wait_s = doubled_s if again else FIRST_DISK_RETRY_S
        self._disk_retry_at_s = now_s + self._disk_wait_s
        self._world.note(f"{error}; carrying on from the last saved state")
        self.machine = self._build(self._disk.load())
        for event in (DiskFailed(str(error), self._disk_retry_at_s), LinkChanged(self._link_up)):
            self._carry_out(self.machine.handle(event, now_s))
