"""Keeps the device's prepared data up to date, without holding up rounds or wearing its card."""

import math
import threading
import time
from concurrent.futures import Future, wait

from edge_agent.assignment import BULK_BURST_BYTES, BULK_BYTES_PER_S
from fedling.data.shelf import Shelf
from fedling.data.spec import DataSpec
from fedling.data.stock import Stock

PATIENCE_S, WAIT_S, GLANCE_S = 2.0, 20.0, 0.2
QUICK_S, REST_FACTOR, LONGEST_REST_S = 0.25, 20, 3600.0
"""After a look that is not quick, the next waits so many times as long."""


class StillReading(Exception):
    """Ask again. Reading goes on meanwhile, on a thread of its own."""


class Library:
    def __init__(self, shelf: Shelf, stopping: threading.Event) -> None:
        self._shelf, self._stopping = shelf, stopping
        self._held: tuple[DataSpec, Stock] | None = None
        self._reading: tuple[DataSpec, Future[Stock]] | None = None
        self._started_s, self._next_look_s = time.monotonic(), -math.inf

    def stock(self, spec: DataSpec) -> Stock:
        """While new files take long to read, it gives the samples that it had."""
        known = self._held[1] if self._held and self._held[0] == spec else None
        if self._reading is None:
            if known and time.monotonic() < self._next_look_s:
                return known
            self._reading = spec, Future()
            threading.Thread(target=self._read, args=self._reading, daemon=True).start()
        asked, result = self._reading
        give_up_s = time.monotonic() + (PATIENCE_S if known else WAIT_S)
        while not wait([result], GLANCE_S).done:
            if self._stopping.is_set() or time.monotonic() > give_up_s:
                if known:
                    return known
                raise StillReading
        self._reading = self._held = None
        if asked != spec:
            raise StillReading
        self._held = spec, result.result()
        return self._held[1]

    def _read(self, spec: DataSpec, result: "Future[Stock]") -> None:
        began_s = time.thread_time()
        try:
            stock = self._shelf.stock(spec)
        except Exception as error:
            result.set_exception(error)
            return
        took_s = time.thread_time() - began_s
        rested_s = time.monotonic() + min(REST_FACTOR * took_s, LONGEST_REST_S) * (took_s > QUICK_S)
        overdrawn_bytes = self._shelf.rewritten_bytes - BULK_BURST_BYTES
        self._next_look_s = max(rested_s, self._started_s + overdrawn_bytes / BULK_BYTES_PER_S)
        result.set_result(stock)
