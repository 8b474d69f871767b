"""Pushes an order, or knocks, until a device shows that it has heard."""

from collections.abc import Iterable, Iterator
from random import Random

from coordinator.device import Device
from fedling.machine import Effects
from fedling.protocol.backoff import backoff_s

FIRST_WAIT_S = 1.5
LONGEST_WAIT_S = 40.0
LONGEST_ALLOWANCE_S = 10.0
"""A slow link gets up to this much more time to answer."""


class Nudges:
    def __init__(self, rng: Random, effects: Effects) -> None:
        self._rng, self._effects = rng, effects
        self._pending: dict[str, tuple[Device, float, int]] = {}

    def start(self, devices: Iterable[Device], now_s: float) -> None:
        self._pending.update({device.name: (device, now_s, 0) for device in devices})

    def stop(self, name: str) -> None:
        self._pending.pop(name, None)

    def unanswered(self, name: str) -> bool:
        """Whether it has let a push and its repeat go by."""
        return name in self._pending and self._pending[name][2] > 2

    def due(self, now_s: float) -> Iterator[Device]:
        for name, (device, due_s, tries) in self._pending.items():
            if now_s >= due_s:
                first_s = FIRST_WAIT_S + min(device.overhead_s, LONGEST_ALLOWANCE_S)
                due_s = now_s + backoff_s(first_s, tries, LONGEST_WAIT_S, self._rng)
                self._pending[name] = device, due_s, tries + 1
                yield device
            self._effects.wake_by(due_s)
