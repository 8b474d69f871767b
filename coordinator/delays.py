"""Shares out the time that rounds wait, among the devices for which they wait."""

from collections.abc import Set

from coordinator.device import Device

SETTLE_GAP_S = 1.0


class Delays:
    """One clock runs for all laggards, slower the more they are. Each is charged what it has
    gained when it delivers, and now and then before that."""

    def __init__(self, devices: dict[str, Device]) -> None:
        self._devices = devices
        self._charged_to_s: dict[str, float] = {}
        self._clock_s = self._booked_at_s = self._settled_at_s = 0.0

    def book(self, laggards: Set[str], now_s: float) -> None:
        """The time since the last call goes to those who lagged then."""
        marks = self._charged_to_s
        self._clock_s += (now_s - self._booked_at_s) / len(marks) if marks else 0
        self._booked_at_s = now_s
        if settling := now_s >= self._settled_at_s + SETTLE_GAP_S:
            self._settled_at_s = now_s
        for name in list(marks) if settling else marks.keys() - laggards:
            owed_s = self._clock_s - marks.pop(name)
            if device := self._devices.get(name):
                device.record.delay_s += owed_s
        if len(marks) < len(laggards):
            marks.update(dict.fromkeys(laggards - marks.keys(), self._clock_s))
