"""Spaces out a pass over the whole fleet, which would cost too much after every message."""

import math

from fedling.machine import Effects

GAP_S_PER_DEVICE = 0.002


class Sweeps:
    def __init__(self, effects: Effects) -> None:
        self._effects, self._next_s = effects, -math.inf

    def is_due(self, devices: int, now_s: float) -> bool:
        """If it is too soon, the machine is woken when it no longer is."""
        if now_s < self._next_s:
            self._effects.wake_by(self._next_s)
            return False
        self._next_s = now_s + GAP_S_PER_DEVICE * devices
        return True
