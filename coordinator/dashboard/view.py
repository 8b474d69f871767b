"""What the page draws: a job's records, thinned to a size that no length of history changes."""

from collections.abc import Callable, Collection
from typing import Generic, TypeVar

import numpy as np
from msgspec import Struct

from coordinator import records
from coordinator.dashboard.lanes import ACTIVITIES, Lanes, Painter
from coordinator.figures import Spent, Summary
from coordinator.job_file import JobFile
from coordinator.status import SHARES, read_summary
from coordinator.summary import TIMELINE_PREFIXES, read_timeline
from fedling.machine import Saved, rows_under
from fedling.packing import unpack
from fedling.store import read_rows

MAX_POINTS, RECENT_ROUNDS = 400, 10

T = TypeVar("T")


class Point(Struct, frozen=True):
    """A scored round, and what the whole fleet had spent by then."""

    round: int
    time_s: float
    bytes: int
    energy_j: float
    metrics: dict[str, float]


class View(Struct, frozen=True):
    """`holders` keeps the order of `held_back_by`, which JavaScript would not for numeric names."""

    job: str
    last_round: int | str
    summary: Summary
    holders: list[str]
    energy_source: str
    energy_by_kind_j: dict[str, float]
    bytes_by_kind: dict[str, int]
    points: list[Point]
    whole: Lanes
    recent: Lanes
    activities: tuple[str, ...] = ACTIVITIES
    shares: tuple[str, ...] = SHARES


class _Closed(Struct, frozen=True):
    """A round's record, without its devices."""

    time_s: float
    fleet_bytes: int = 0
    fleet_mj: int = 0


class _Digests(Generic[T]):
    """A row of the log never changes, so each is decoded once."""

    def __init__(self, prefix: str, digest: Callable[[bytes], T]) -> None:
        self._prefix, self._digest = prefix, digest
        self._known: dict[str, T] = {}

    def of(self, rows: Saved) -> dict[str, T]:
        self._known = {
            key: self._known[key] if key in self._known else self._digest(row)
            for key, row in rows_under(rows, self._prefix).items()
        }
        return self._known


class Viewer:
    def __init__(self, job_file: JobFile) -> None:
        self._job_file, self._painter = job_file, Painter()
        self._rounds = _Digests(records.ROUND_PREFIX, lambda row: unpack(row, _Closed))
        self._pages = _Digests(
            records.TIMELINE_PREFIX,
            lambda row: self._painter.table(unpack(row, list[records.Span])),
        )

    def view(self) -> View:
        summary = read_summary(self._job_file, history=False)
        tested = summary.metrics_source == "test"
        scores = records.METRICS_PREFIX if tested else records.HELD_OUT_PREFIX
        prefixes = records.ROUND_PREFIX, scores, *TIMELINE_PREFIXES
        rows = read_rows(self._job_file.store, *prefixes)
        rounds, devices = self._rounds.of(rows), summary.devices.values()
        unpaged = {k: row for k, row in rows.items() if not k.startswith(records.TIMELINE_PREFIX)}
        tables = [*self._pages.of(rows).values(), self._painter.table(read_timeline(unpaged))]
        times_s = [closed.time_s for closed in rounds.values()]
        recent_s = times_s[-RECENT_ROUNDS - 1] if len(times_s) > RECENT_ROUNDS else 0.0
        return View(
            job=self._job_file.path.name,
            last_round=self._job_file.job.rounds,
            summary=summary,
            holders=list(summary.held_back_by),
            energy_source=energy_source_of(devices),
            energy_by_kind_j=_sums([device.energy_by_kind_j for device in devices]),
            bytes_by_kind=_sums([device.bytes_by_kind for device in devices]),
            points=_points(rounds, rows_under(rows, scores)),
            whole=self._painter.lanes(tables, summary.devices, 0.0),
            recent=self._painter.lanes(tables, summary.devices, recent_s),
        )


def energy_source_of(devices: Collection[Spent]) -> str:
    sources = {device.energy_source for device in devices if device.energy_j} or {"estimated"}
    return sources.pop() if len(sources) == 1 else "partly measured"


def _sums(parts: list[dict[str, T]]) -> dict[str, T]:
    return {kind: np.sum([part[kind] for part in parts]).item() for kind in next(iter(parts), ())}


def _points(rounds: dict[str, _Closed], scores: Saved) -> list[Point]:
    scored = [(key, closed) for key, closed in rounds.items() if key in scores]
    kept = np.linspace(0, len(scored) - 1, min(len(scored), MAX_POINTS)).round().astype(int)
    return [
        Point(
            int(key),
            r.time_s,
            r.fleet_bytes,
            r.fleet_mj / 1e3,
            unpack(scores[key], dict[str, float]),
        )
        for key, r in (scored[index] for index in kept)
    ]
