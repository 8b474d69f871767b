"""Puts rows in order: series by series, and each by time."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fedling.data.table.rows import Rows
from fedling.plan.format import Array

STEP_ROWS = 2**15
SHUFFLED_SHARE = 0.3
MAX_LATE_PLACES = 3


class Order(NamedTuple):
    """`bounds` has the start of each series, and the end of the last. If the file was not in
    order, `rows` says which row comes at each place, and `breaks` which follow no other."""

    bounds: Array
    rows: Array | None = None
    breaks: Array | None = None


def order_of(rows: Rows, release: Callable[[], None]) -> Order:
    starts, seen = [0], {int(rows.series[0])}
    for start in range(0, len(rows.x), STEP_ROWS):
        series, times = (a[start : start + STEP_ROWS + 1] for a in (rows.series, rows.times))
        changes = series[1:] != series[:-1]
        starts += (np.flatnonzero(changes) + start + 1).tolist()
        seen.update(series[1:][changes].tolist())
        if len(seen) < len(starts) or ((times[1:] < times[:-1]) & ~changes).any():
            return _sorted(rows)
        release()
    return Order(np.array([*starts, len(rows.x)]))


def _sorted(rows: Rows) -> Order:
    by_series = np.argsort(rows.series, kind="stable")
    members = np.split(by_series, np.flatnonzero(np.diff(rows.series[by_series])) + 1)
    members.sort(key=lambda member: int(member[0]))
    bounds = np.cumsum([0, *map(len, members)])
    order, breaks = np.empty_like(by_series), np.empty(len(by_series), bool)
    for member, (start, end) in zip(members, pairwise(bounds), strict=True):
        order[start:end], breaks[start:end] = _by_time(rows, member)
    return Order(bounds, order, breaks)


def _by_time(rows: Rows, member: Array) -> tuple[Array, Array]:
    times = rows.times[member]
    back, forth = int((times[1:] < times[:-1]).sum()), int((times[1:] > times[:-1]).sum())
    # One step forward in a file that is newest-first is a restart, as one step back is in others.
    if back > forth:
        member, times = member[::-1], times[::-1]
    breaks = np.diff(rows.losses[member], prepend=rows.losses[member[0]]) != 0
    if not back:
        return member, breaks
    shuffled = min(back, forth) > max(SHUFFLED_SHARE * (back + forth), 2)
    restarts = [] if shuffled else _restarts(times, ticks=back + forth > 0.9 * (len(times) - 1))
    stretch = np.zeros(len(times), np.int32)
    stretch[restarts] = 1
    order = np.lexsort((member, times, np.cumsum(stretch, out=stretch)))
    breaks = breaks[order]
    breaks[restarts] = True
    return member[order], breaks


def _restarts(times: Array, ticks: bool) -> list[int]:
    """Where the clock was set back. Late rows fit into a few holes among the earlier ones, but
    rows after a restart would be dealt in among them all. A clock that `ticks` with each row
    also gives itself away by repeating times."""
    back = (times[2:-1] < times[1:-2]) & (times[3:] <= times[1:-2]) & (times[:-3] >= times[2:-1])
    restarts: list[int] = []
    previous = longest = times[:0]
    for start, end in pairwise([0, *(np.flatnonzero(back) + 2).tolist(), len(times)]):
        run = np.unique(times[start:end])
        if start and any(_interleave(earlier, run, ticks) for earlier in (previous, longest)):
            restarts.append(start)
            longest = run
        previous, longest = run, max(longest, run, key=len)
    return restarts


def _interleave(earlier: Array, later: Array, ticks: bool) -> bool:
    places = np.searchsorted(earlier, later)
    repeats = np.count_nonzero(earlier.take(places, mode="clip") == later)
    return bool(np.count_nonzero(np.diff(places)) >= MAX_LATE_PLACES or (ticks and repeats > 1))
