"""What the job has cost this device so far."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from fedling.boards import Board
from fedling.machine import Changes, Entropy, Saved
from fedling.packing import pack, unpack
from fedling.protocol.messages import Usage

USAGE_KEY, SPENDING_KEY = "usage", "spending"
METER_ID_BYTES = 4
HOUR_S = 3600

ByteKind = Literal["model", "update", "resent"]

QUIET_SHARE, IDLE_MEMORY_S = 0.05, 60.0
"""While the agent uses less of a core than this, a sensor shows the board's draw without it."""


@dataclass(frozen=True)
class Reading:
    """Totals since the process started. `coding_s` is the part of `cpu_s` spent off training."""

    elapsed_s: float = 0.0
    cpu_s: float = 0.0
    bytes_up: int = 0
    bytes_down: int = 0
    coding_s: float = 0.0


class _Spending(Struct):
    """Joules above idle, by the hours for which the agent has run, through all jobs."""

    clock_s: float = 0.0
    by_hour: dict[int, float] = {}


class Meter:
    """It belongs to the process, so it keeps counting when a machine is replaced."""

    def __init__(
        self,
        board: Board,
        read: Callable[[], Reading],
        saved: Saved,
        entropy: Entropy,
        lock: AbstractContextManager[object] | None = None,
    ) -> None:
        """Threads that share it must give a reentrant lock."""
        self._board, self._read, self._entropy = board, read, entropy
        self._lock, self._last = lock or nullcontext(), Reading()
        self._idle_w: dict[str, float] = {}
        self._sensor_is_live = False
        self._spending = unpack(saved.get(SPENDING_KEY, pack({})), _Spending)
        usage = unpack(saved[USAGE_KEY], Usage) if USAGE_KEY in saved else None
        self._totals: dict[str, float] = asdict(usage or Usage())
        self._id = usage.meter if usage else entropy(METER_ID_BYTES)
        del self._totals["meter"]
        self.temperature_c: int | None = None

    def restart(self) -> None:
        with self._lock:
            self.usage()
            self._id, self._totals = self._entropy(METER_ID_BYTES), dict.fromkeys(self._totals, 0)

    def count(self, kind: ByteKind, size: int) -> None:
        with self._lock:
            self._totals[f"bytes_{kind}"] += size

    def forget_idling(self) -> None:
        """The wait for a job is no part of it."""
        with self._lock:
            self.usage()
            totals = self._totals
            above_mj = totals["training_mj"] + totals["coding_mj"] + totals["radio_mj"]
            totals["measured_mj"] *= above_mj / (totals["energy_mj"] or 1)
            totals["energy_mj"] = above_mj

    def book(self, watts: float | None, sensor: str = "", measured: bool = True) -> None:
        """Closes the time since the last call, at a sensor's mean power or else by the profile."""
        with self._lock:
            self._sensor_is_live, before, now = watts is not None, self._last, self._read()
            self._last, seconds = now, now.elapsed_s - before.elapsed_s
            cpu_s, coding_s = now.cpu_s - before.cpu_s, now.coding_s - before.coding_s
            up, down = now.bytes_up - before.bytes_up, now.bytes_down - before.bytes_down
            radio_j, busy_j = self._board.radio_j(up, down), self._board.core_w * cpu_s
            total_j = self._board.idle_w * seconds + busy_j + radio_j
            quiet = cpu_s < QUIET_SHARE * seconds
            if watts is not None:
                total_j = watts * seconds
                above_j = max(total_j - self._idle_w_by(sensor, watts, seconds, quiet) * seconds, 0)
                radio_j = min(radio_j, total_j if quiet else above_j)
                busy_j = 0 if quiet else above_j - radio_j
            coding_j = busy_j * min(max(coding_s / cpu_s, 0), 1) if cpu_s > 0 else 0
            joules = {"energy": total_j, "training": busy_j - coding_j, "coding": coding_j}
            joules |= {"radio": radio_j, "measured": total_j * (measured and watts is not None)}
            spent = {"bytes_up": up, "bytes_down": down, "cpu_ms": 1000 * cpu_s}
            for name, amount in (spent | {f"{n}_mj": 1000 * j for n, j in joules.items()}).items():
                self._totals[name] += amount
            # A paused agent must not keep its own budget spent.
            self._spend(radio_j + busy_j * (not quiet), seconds)

    def usage(self) -> Usage:
        """With a sensor, its energy is as of the last sample."""
        with self._lock:
            if not self._sensor_is_live:
                self.book(None)
            now, last = self._read(), self._last
            since = Counter(
                bytes_up=now.bytes_up - last.bytes_up, bytes_down=now.bytes_down - last.bytes_down
            )
            return Usage(
                self._id, **{n: round(total) + since[n] for n, total in self._totals.items()}
            )

    @property
    def spent_in_a_day_j(self) -> float:
        with self._lock:
            return sum(self._spending.by_hour.values())

    def rows(self) -> Changes:
        with self._lock:
            return {USAGE_KEY: pack(self.usage()), SPENDING_KEY: pack(self._spending)}

    def _idle_w_by(self, sensor: str, watts: float, seconds: float, quiet: bool) -> float:
        known = self._idle_w.pop(sensor, None)
        if quiet:
            known = watts + ((known or watts) - watts) * max(1 - seconds / IDLE_MEMORY_S, 0)
        # If it draws less while the agent is busy, the board's other work has ended.
        if known and (quiet or known < watts):
            self._idle_w[sensor] = known
        return self._idle_w.get(sensor, self._board.idle_w)

    def _spend(self, joules: float, seconds: float) -> None:
        spending = self._spending
        spending.clock_s += seconds
        hour = int(spending.clock_s // HOUR_S)
        spending.by_hour = {h: j for h, j in spending.by_hour.items() if h >= hour - 24}
        spending.by_hour[hour] = spending.by_hour.get(hour, 0) + joules
