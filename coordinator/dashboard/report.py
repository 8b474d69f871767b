"""Writes the dashboard as one HTML file, and the records as CSV."""

import csv
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import msgspec
from msgspec.structs import asdict

from coordinator.dashboard.page import report_page
from coordinator.dashboard.view import Viewer, energy_source_of
from coordinator.figures import Summary
from coordinator.job_file import JobFile
from coordinator.status import read_summary
from coordinator.summary import TIMELINE_PREFIXES, read_timeline
from fedling.cells import cell
from fedling.data.spec import counted
from fedling.errors import FedlingError
from fedling.files import replacing, write_file
from fedling.store import exists, read_rows

FILES = "report.html", "rounds.csv", "devices.csv", "updates.csv", "timeline.csv"

Row = dict[str, object]
_COLUMNS = {
    "energy_by_kind_j": "energy_{}_j",
    "bytes_by_kind": "bytes_{}",
    "metrics": "{}",
    "held_out": "held_out_{}",
    "personal": "personal_{}",
}


def write_report(job_file: JobFile, folder: Path) -> Path:
    if not exists(job_file.store):
        raise FedlingError(
            f"{job_file.state} has no records of this job; run `fedling serve`, or give --state"
        )
    page, rounds, devices, updates, timeline = (folder / name for name in FILES)
    write_file(page, report_page(msgspec.json.encode(Viewer(job_file).view())).encode(), 0o644)
    summary = read_summary(job_file, history=True)
    spans = read_timeline(read_rows(job_file.store, *TIMELINE_PREFIXES))
    clock = {"time_source": summary.time_source}
    write_csv(rounds, lambda: _rounds(summary))
    write_csv(devices, lambda: _devices(summary))
    write_csv(updates, lambda: _updates(summary), alike=True)
    write_csv(timeline, lambda: (asdict(s) | clock for s in spans), alike=True)
    return page


def _rounds(summary: Summary) -> Iterator[Row]:
    for entry in summary.history:
        parts = entry.devices.values()
        sums = "bytes_up", "bytes_down", "energy_j", "energy_above_idle_j"
        yield {
            "round": entry.round,
            "time_s": entry.time_s,
            "time_source": summary.time_source,
            "updates": len(parts),
            **{key: round(sum(getattr(part, key) for part in parts), 3) for key in sums},
            "energy_source": energy_source_of(parts),
            **_flat({"metrics": entry.metrics, "held_out": entry.held_out}),
        }


def _updates(summary: Summary) -> Iterator[Row]:
    for entry in summary.history:
        for name, part in entry.devices.items():
            yield {"round": entry.round, "device": name, **_flat(asdict(part))}


def _devices(summary: Summary) -> Iterator[Row]:
    for name, device in summary.devices.items():
        more = {"skipped": counted(device.skipped), "holds_back": summary.held_back_by.get(name)}
        yield {"device": name, **_flat(asdict(device) | more)}


def _flat(fields: Row) -> Row:
    row: Row = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            row |= {_COLUMNS[name].format(key): inner for key, inner in value.items()}
        else:
            row[name] = value
    return row


def write_csv(path: Path, rows: Callable[[], Iterable[Row]], alike: bool = False) -> None:
    """Rows are made again rather than kept. If they are `alike`, the first has every column."""
    columns = list(dict.fromkeys(k for row in islice(rows(), 1 if alike else None) for k in row))
    with replacing(path, 0o644) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(cell, columns))
        for row in rows():
            writer.writerow(cell(v) if isinstance(v, str) else v for v in map(row.get, columns))
