"""What each device is doing, as the coordinator sees it. No device spends a byte on telling."""

import math
from collections.abc import Iterable

from coordinator.device import Device
from coordinator.records import DOING_KEY, TIMELINE_PREFIX, Activity, Doing, Span, numbered
from fedling.machine import Effects, Saved
from fedling.packing import pack, unpack

SAVE_GAP_S = 2.0
KEPT_PAGES, PAGE_SPANS = 200, 1000


class Timeline:
    """Times are the job's. Spans fill a page, and then go to the log."""

    def __init__(self, saved: Saved, effects: Effects) -> None:
        doing = unpack(saved.get(DOING_KEY, pack({})), Doing)
        self._effects, self._page, self._spans = effects, doing.page, list(doing.spans)
        self._open: dict[str, tuple[Activity, float]] = {}
        self._spans += [
            Span(n, kind, since_s, doing.now_s) for n, (kind, since_s) in doing.open.items()
        ]
        self._next_save_s, self._changed = -math.inf, False

    def observe(self, device: Device, activity: Activity, time_s: float) -> None:
        if self._open.get(device.name, ("",))[0] != activity:
            self._close(device.name, time_s)
            self._open[device.name], self._changed = (activity, time_s), True

    def backdate(self, device: Device, activity: Activity, ago_s: float, time_s: float) -> float:
        """For what shows only afterwards. It began no sooner than the task in hand was done.
        Returns how long it has gone on."""
        kind, since_s = self._open.get(device.name, (activity, time_s))
        task_s = device.offer.task.steps / device.speeds[-1] if device.offer else 0
        began_s = max(time_s - ago_s, since_s + task_s * (kind == "training"))
        if began_s < time_s:
            self.observe(device, activity, began_s)
        kind, since_s = self._open.get(device.name, (activity, time_s))
        return (time_s - since_s) * (kind == activity)

    def save(self, names: Iterable[str], time_s: float, at_once: bool) -> None:
        for name in self._open.keys() - set(names):
            self._close(name, time_s)
        if not (at_once or (self._changed and time_s >= self._next_save_s)):
            return
        if len(self._spans) >= PAGE_SPANS:
            self._effects.save[numbered(TIMELINE_PREFIX, self._page)] = pack(self._spans)
            self._effects.save[numbered(TIMELINE_PREFIX, self._page - KEPT_PAGES)] = None
            self._page, self._spans = self._page + 1, []
        self._effects.save[DOING_KEY] = pack(Doing(self._page, self._spans, self._open, time_s))
        self._next_save_s, self._changed = time_s + SAVE_GAP_S, False

    def _close(self, name: str, time_s: float) -> None:
        kind, since_s = self._open.pop(name, ("waiting", time_s))
        if kind != "waiting" and time_s > since_s:
            self._spans.append(Span(name, kind, round(since_s, 2), round(time_s, 2)))
