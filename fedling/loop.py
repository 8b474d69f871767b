"""Runs a machine in real time: the link on one thread, work on another, the driver on this one."""

import logging
import math
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Protocol

from fedling.driver import Disk, Driver
from fedling.machine import Datagram, Event, Machine, Saved, Stopping, Tick, Work
from fedling.systemd import notify

MAX_QUEUED_DATAGRAMS = 10_000
POLL_S = 0.25
BATCH_S = 0.05
"""Messages that queue up are handled for this long, and share a commit."""

WORK_GRACE_S = 3.0
WATCHDOG_GAP_S = 5.0
HUNG_WORK_S = 1200.0
"""Work that has not ended by then starves systemd's watchdog, which restarts the program."""

Deliver = Callable[[Event, float], None]
_News = Event | Callable[[float], None]
"""From the link, or the end of some work."""

log = logging.getLogger(__name__)


class Transport(Protocol):
    def open(self, post: Callable[[Event], None]) -> None: ...

    def send(self, datagram: Datagram) -> None: ...

    def close(self) -> None: ...


class Loop:
    def __init__(
        self, link: Transport, perform: Callable[[Work], Event], stopping: threading.Event
    ) -> None:
        """`stopping` is set on SIGINT and SIGTERM; long work should watch it."""
        self._link, self._perform, self._stopping = link, perform, stopping
        # Not a SimpleQueue: in some CPython releases its get() can miss a short timeout.
        self._news: queue.Queue[_News] = queue.Queue()
        self._in_hand: deque[_News] = deque()
        self._work: queue.SimpleQueue[tuple[Work, Deliver]] = queue.SimpleQueue()
        self._unfinished = 0
        self._hung_at_s, self._watchdog_due_s = math.inf, -math.inf

    def run(
        self,
        build: Callable[[Saved], Machine],
        disk: Disk,
        poll: Callable[[], Iterable[Event]] = tuple,
    ) -> None:
        """`poll` gives news from outside, which the machine hears before anything else."""
        driver = Driver(build, disk, self)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        threading.Thread(target=self._do_work, daemon=True).start()
        self._link.open(self._post)
        notify("READY=1")
        try:
            while not (driver.done or self._stopping.is_set()):
                self._turn(driver, poll)
            give_up_s = time.monotonic() + WORK_GRACE_S
            while self._unfinished and time.monotonic() < give_up_s:
                self._turn(driver, poll)
            driver.feed(Stopping(), time.monotonic())
        finally:
            self._stopping.set()
            self._link.close()

    def send(self, datagram: Datagram) -> None:
        self._link.send(datagram)

    def start(self, work: Work, deliver: Deliver) -> None:
        if not self._stopping.is_set():
            self._unfinished += 1
            self._work.put((work, deliver))

    def note(self, text: str) -> None:
        log.info("%s", text)

    def _turn(self, driver: Driver, poll: Callable[[], Iterable[Event]]) -> None:
        if self._watchdog_due_s <= time.monotonic() < self._hung_at_s:
            self._watchdog_due_s = time.monotonic() + WATCHDOG_GAP_S
            notify("WATCHDOG=1")
        # News is taken before the poll, so a revocation holds for all that was sent after it.
        self._take_news(min(max(driver.wake_at_s - time.monotonic(), 0), POLL_S))
        for event in poll():
            driver.feed(event, time.monotonic())
        if not self._in_hand:
            if time.monotonic() >= driver.wake_at_s:
                driver.feed(Tick(), time.monotonic())
        elif isinstance(first := self._in_hand[0], Event):
            driver.feed_all(self._batch())
        else:
            self._in_hand.popleft()
            first(time.monotonic())

    def _take_news(self, patience_s: float) -> None:
        with suppress(queue.Empty):
            if not self._in_hand:
                self._in_hand.append(self._news.get(timeout=patience_s))
            self._in_hand.extend(self._news.get_nowait() for _ in range(self._news.qsize()))

    def _batch(self) -> Iterator[tuple[Event, float]]:
        end_s = (now_s := time.monotonic()) + BATCH_S
        while self._in_hand and isinstance(event := self._in_hand[0], Event) and now_s < end_s:
            self._in_hand.popleft()
            yield event, now_s
            now_s = time.monotonic()

    def _post(self, event: Event) -> None:
        queued = self._news.qsize() + len(self._in_hand)
        if not isinstance(event, Datagram) or queued < MAX_QUEUED_DATAGRAMS:
            self._news.put(event)

    def _do_work(self) -> None:
        while True:
            work, deliver = self._work.get()
            self._hung_at_s = time.monotonic() + HUNG_WORK_S
            outcome: Event | Exception
            try:
                outcome = self._perform(work)
            except Exception as error:
                outcome = error
            self._hung_at_s = math.inf
            self._news.put(partial(self._finish, outcome, deliver))
            del work, outcome  # They may hold whole models, and the next work may be long coming.

    def _finish(self, outcome: Event | Exception, deliver: Deliver, now_s: float) -> None:
        self._unfinished -= 1
        if isinstance(outcome, Exception):
            raise outcome
        deliver(outcome, now_s)

    def _on_signal(self, *_details: object) -> None:
        self._stopping.set()
