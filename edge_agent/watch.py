"""Samples the board's sensors on a thread of its own, for the meter and the guest."""

import logging
import resource
import threading
import time
from collections.abc import Iterator

import psutil

from edge_agent.guest import Guest
from edge_agent.home import Membership
from edge_agent.meter import Meter
from edge_agent.pace import Pace
from edge_agent.sensors.health import HealthSensors
from edge_agent.sensors.power import OWNERS_METER, find_sensors
from fedling.machine import Event

GAP_S, CPU_SHARE, SEARCH_GAP_S = 1.0, 0.005, 300.0
"""A reading of power that costs more than this share of a core is taken less often."""

BUSY_MEMORY_S = 10.0

log = logging.getLogger(__name__)


class Watch:
    def __init__(self, membership: Membership, meter: Meter, pace: Pace) -> None:
        self._command, self._meter, self._pace = membership.power_command, meter, pace
        board = membership.profile()
        self.guest = Guest(board, membership.manners)
        self._told = self.guest.restraint
        # A desktop or an emulated board shares its cores as a matter of course.
        self._minds_others = bool(board.device_tree) and not pace.emulated
        self._others_share, self._others_s = 0.0, _others_cpu_s()
        self._sampled_at_s = self._powered_at_s = self._power_due_s = time.monotonic()
        self._sensor: str | None = None
        self._search()
        self._review(self._sampled_at_s)

    def start(self, stopping: threading.Event) -> None:
        threading.Thread(target=self._run, args=(stopping,), daemon=True).start()

    def news(self) -> Iterator[Event]:
        if (restraint := self.guest.restraint) != self._told:
            self._told = restraint
            yield restraint

    def sample(self) -> None:
        before_s, now_s = self._sampled_at_s, time.monotonic()
        self._sampled_at_s = now_s
        if now_s >= self._power_due_s:
            began_s = _cost_s()
            self._sample_power(now_s)
            self._power_due_s = now_s + (_cost_s() - began_s) / CPU_SHARE
        if self._minds_others:
            others_s, self._others_s = (total := _others_cpu_s()) - self._others_s, total
            share = others_s / (now_s - before_s) / (psutil.cpu_count() or 1)
            weight = min((now_s - before_s) / BUSY_MEMORY_S, 1)
            self._others_share += (share - self._others_share) * weight
        self._review(now_s)

    def _sample_power(self, now_s: float) -> None:
        self._pace.feed_sensors()
        # Each is read, so that a counter is current when the sensor before it fails.
        readings = [(each.name, each.watts(now_s - self._powered_at_s)) for each in self._sensors]
        name, watts = next((each for each in readings if each[1]), ("", None))
        self._meter.book(watts, name, measured=not self._pace.emulated)
        if name != self._sensor and not self._pace.emulated:
            silent = [
                each for each, _ in readings if each != name and (not name or each == OWNERS_METER)
            ]
            lack = f"; no reading comes from {', '.join(silent)}" * bool(silent)
            log.info("energy is %s%s", f"measured by {name}" if name else "estimated", lack)
        self._sensor, self._powered_at_s = name, now_s
        if now_s > self._searched_at_s + SEARCH_GAP_S:
            self._search()

    def _run(self, stopping: threading.Event) -> None:
        gap_s, failing = GAP_S / 10, False
        while not stopping.wait(gap_s):
            try:
                self.sample()
                failing = False
            except Exception:  # Were this thread to end, a pause would stand for ever.
                if not failing:
                    log.exception("the sensors could not be read")
                failing = True
            gap_s = GAP_S

    def _search(self) -> None:
        """A sensor that vanished may return under another name."""
        self._pace.feed_sensors()
        self._health, self._searched_at_s = HealthSensors(self._pace.sysfs), time.monotonic()
        self._sensors = find_sensors(self._pace.sysfs, self._command)

    def _review(self, now_s: float) -> None:
        health, day = self._health.read(), time.localtime(time.time())
        self._meter.temperature_c = round(health.temperature_c) if health.temperature_c else None
        minute, spent_j = 60 * day.tm_hour + day.tm_min, self._meter.spent_in_a_day_j
        self.guest.review(health, self._others_share, minute, spent_j, now_s)


def _others_cpu_s() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system) - time.process_time()


def _cost_s() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + children.ru_utime + children.ru_stime
