"""An owner's cap on traffic, which holds in any day or month, through any crash.

Bytes are leased on disk before they move, so a crash can only overcount. Time is counted only while
the agent runs, since a board's clock may say anything.
"""

import logging
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from fedling.errors import FedlingError, FormatError
from fedling.files import give_to_folder_owner, write_file
from fedling.packing import checked_body, pack, unpack, with_digest

LEDGER_FORMAT = 1
LEDGER_FILES = "traffic.ledger", "traffic.ledger.spare"
HOUR_S, FIRST_SAVE_S, SAVE_GAP_S = 3600, 15, 600
HOURS = {"daily": 24, "monthly": 31 * 24}
LEASES_PER_CAP = 100

DIAL_BYTES, TLS_BYTES, DIALLING_SHARE = 1000, 10_000, 0.25

WORTH_DIALLING_BYTES = 90_000
"""A connection, and the largest chunk."""

IN_FLIGHT_BYTES = 70_000
"""What may still arrive once the agent stops reading: the socket's receive window."""

log = logging.getLogger(__name__)


class CapReached(ConnectionAbortedError):
    pass


class _Ledger(Struct, frozen=True):
    format: int = LEDGER_FORMAT
    clock_s: float = 0.0
    bytes_by_hour: dict[int, int] = {}


class Cap:
    def __init__(self, limits: dict[str, int], folder: Path, now_s: Callable[[], float]) -> None:
        """`limits` has the bytes for one or both of the periods in `HOURS`."""
        self._limits, self._files = limits, [folder / name for name in LEDGER_FILES]
        ledger, self._lock = self._load(), threading.Lock()
        self._spent, self._leased = dict(ledger.bytes_by_hour), 0
        self._now_s, self._origin_s = now_s, now_s() - ledger.clock_s
        self._started_s = self._saved_at_s = ledger.clock_s

    def check(self, wanted_bytes: int) -> None:
        """Raises unless that many can move, with room for what may then be in flight."""
        with self._lock:
            self._check(wanted_bytes)

    def spend(self, count: int) -> None:
        """Raises instead if they must not move. The connection must then end."""
        with self._lock:
            try:
                self._check(count)
            except CapReached:
                self._charge(IN_FLIGHT_BYTES)
                self._save(0)
                raise
            if count > self._leased:
                self._save(count + min(self._limits.values()) // LEASES_PER_CAP)
            self._leased -= count
            self._charge(count)

    def redial_gap_s(self, failures: int) -> float:
        """Dials cost bytes, so they thin out until an outage takes a small part of the cap. A
        refusal by the cap itself costs none."""
        with suppress(CapReached):
            self.check(WORTH_DIALLING_BYTES)
            s_per_byte = max(HOURS[period] * HOUR_S / n for period, n in self._limits.items())
            longest_s = s_per_byte * (DIAL_BYTES + TLS_BYTES) / DIALLING_SHARE
            return min(math.pow(1.5, min(failures, 50)) - 1, longest_s)
        return 0.0

    def used(self) -> dict[str, int]:
        hour = self._clock_s // HOUR_S
        return {
            period: sum(
                count for then, count in self._spent.items() if then >= hour - HOURS[period]
            )
            for period in self._limits
        }

    def close(self) -> None:
        """Gives back the rest of the lease."""
        with self._lock, suppress(CapReached):
            self._save(0)

    @property
    def _clock_s(self) -> float:
        return self._now_s() - self._origin_s

    def _check(self, wanted_bytes: int) -> None:
        # Sooner after a start, so that time passes on a board that is never up for long.
        gap_s = min(max(self._saved_at_s - self._started_s, FIRST_SAVE_S), SAVE_GAP_S)
        if self._clock_s >= self._saved_at_s + gap_s:
            self._save(self._leased)
        for period, used in self.used().items():
            if used + wanted_bytes + IN_FLIGHT_BYTES > self._limits[period]:
                cap = f"{period} cap of {self._limits[period] / 1e6:g} MB"
                raise CapReached(f"its {cap} is used up, so it stays offline until some is free")

    def _charge(self, count: int) -> None:
        hour = int(self._clock_s // HOUR_S)
        self._spent[hour] = self._spent.get(hour, 0) + count

    def _save(self, lease_bytes: int) -> None:
        clock_s = self._clock_s
        hour = int(clock_s // HOUR_S)
        self._spent = {h: count for h, count in self._spent.items() if h >= hour - HOURS["monthly"]}
        booked = self._spent | {hour: self._spent.get(hour, 0) + lease_bytes}
        body = pack(_Ledger(LEDGER_FORMAT, clock_s, booked))
        try:
            for file in self._files:
                write_file(file, with_digest(body))
                give_to_folder_owner(file)
        except OSError as error:
            self._leased = min(self._leased, lease_bytes)
            raise CapReached(f"it cannot count its traffic, so it stays offline: {error}") from None
        self._leased, self._saved_at_s = lease_bytes, clock_s

    def _load(self) -> _Ledger:
        """The two copies are written together, so either will do."""
        for file in self._files:
            with suppress(OSError, FormatError):
                body = checked_body(file.read_bytes(), file)
                if (ledger := unpack(body, _Ledger)).format > LEDGER_FORMAT:
                    raise FedlingError(f"{file} was written by a newer Fedling; upgrade this one")
                return ledger
        if not any(file.exists() for file in self._files):
            return _Ledger()
        log.warning("%s and its spare are damaged, so the cap counts as used", self._files[0])
        return _Ledger(bytes_by_hour={0: max(self._limits.values())})
