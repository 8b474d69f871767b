"""Pushes an order, or knocks, until a device shows that it has heard."""

import heapq
import itertools
from collections.abc import Iterable, Iterator
from random import Random
from typing import NamedTuple

from coordinator.device import Device
from fedling.machine import Effects
from fedling.protocol.backoff import backoff_s

FIRST_WAIT_S = 1.5
LONGEST_WAIT_S = 40.0
LONGEST_ALLOWANCE_S = 10.0
"""A slow link gets up to this much more time to answer."""


class _Nudge(NamedTuple):
    due_s: float
    order: int
    device: Device
    tries: int


class Nudges:
    def __init__(self, rng: Random, effects: Effects) -> None:
        self._rng, self._effects, self._order = rng, effects, itertools.count()
        self._pending: dict[str, _Nudge] = {}
        self._heap: list[_Nudge] = []
        """Also holds nudges that were stopped or replaced, until they come to its top."""

    def start(self, devices: Iterable[Device], now_s: float) -> None:
        for device in devices:
            self._set(device, now_s, 0)

    def stop(self, name: str) -> None:
        self._pending.pop(name, None)

    def unanswered(self, name: str) -> bool:
        """Whether it has let a push and its repeat go by."""
        return name in self._pending and self._pending[name].tries > 2

    def due(self, now_s: float) -> Iterator[Device]:
        while self._heap:
            due_s, _, device, tries = nudge = self._heap[0]
            stands = self._pending.get(device.name) is nudge
            if stands and now_s < due_s:
                self._effects.wake_by(due_s)
                return
            heapq.heappop(self._heap)
            if stands:
                first_s = FIRST_WAIT_S + min(device.overhead_s, LONGEST_ALLOWANCE_S)
                wait_s = backoff_s(first_s, tries, LONGEST_WAIT_S, self._rng)
                self._set(device, now_s + wait_s, tries + 1)
                yield device

    def _set(self, device: Device, due_s: float, tries: int) -> None:
        nudge = self._pending[device.name] = _Nudge(due_s, next(self._order), device, tries)
        heapq.heappush(self._heap, nudge)
