"""Reads a job's summary from its state folder, and shows it."""

import msgspec
from rich.console import Group
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from coordinator import fleet
from coordinator.job_file import JobFile
from coordinator.summary import HISTORY_PREFIXES, STATE_PREFIXES, Summary, summarize
from fedling.data.spec import counted
from fedling.files import is_locked
from fedling.machine import rows_under
from fedling.protocol.messages import Choice
from fedling.store import read_rows

SHARES = "accuracy", "precision", "recall", "false_alarms"


def read_summary(job_file: JobFile, history: bool) -> Summary:
    rows = read_rows(job_file.store, *STATE_PREFIXES, *HISTORY_PREFIXES * history)
    members = read_rows(fleet.Registry(job_file.state).path, fleet.DEVICE_PREFIX)
    enrolled = rows_under(members, fleet.DEVICE_PREFIX)
    return summarize(rows, enrolled, is_locked(job_file.serving), job_file.job)


def to_json(summary: Summary) -> bytes:
    return msgspec.json.format(msgspec.json.encode(summary)) + b"\n"


def figures_of(metrics: dict[str, float]) -> str:
    return ", ".join(
        f"{name} {value:{'.1%' if name in SHARES else '.4g'}}" for name, value in metrics.items()
    )


def headline(summary: Summary, rounds: int | str) -> str:
    parts = [f"round {summary.rounds}" + (f" of {rounds}" if isinstance(rounds, int) else "")]
    if summary.rounds:
        modelled = " (modelled)" if summary.time_source == "modelled" else ""
        parts.append(f"{summary.time_s:.1f} s{modelled}")
    if summary.metrics:
        parts.append("held-out " * (summary.metrics_source != "test") + figures_of(summary.metrics))
    reason = f" ({summary.reason})" if summary.reason else ""
    return f"{summary.state}: {', '.join(parts)}{reason}"


def render(summary: Summary, rounds: int | str) -> Group:
    """Every cell is plain text, since devices write some of it."""
    table = Table(box=None, pad_edge=False)
    for title in ("device", "board", "state"):
        table.add_column(title, overflow="fold")
    for title in ("updates", "up", "down", "CPU s", "joules*"):
        table.add_column(title, justify="right", no_wrap=True)
    notes = ["* estimated from the board's profile"]
    for name, device in summary.devices.items():
        traffic = decimal(device.bytes_up), decimal(device.bytes_down)
        figures = device.updates_applied, *traffic, f"{device.cpu_s:.1f}", f"{device.energy_j:.1f}"
        state, _, detail = device.state.partition(": ")
        cells = (name, device.board or "-", state, *figures)
        table.add_row(*(Text(str(cell)) for cell in cells))
        refused = f"{device.updates_refused} refused" if device.updates_refused else ""
        economy = Choice(part_size=device.part_size, frozen_layers=device.frozen_layers).economy
        skipped = f"skipped {counted(device.skipped)}" if device.skipped else ""
        if remarks := list(filter(None, (detail, economy, refused, skipped, device.last_error))):
            notes.append(f"{name}: {'; '.join(remarks)}")
    if summary.test_skipped:
        notes.append(f"data.test: skipped {counted(summary.test_skipped)}")
    if summary.best_round:
        held_out = (
            f"on {summary.held_out_samples:,} held-out samples, {figures_of(summary.held_out)}"
        )
        notes.append(f"{held_out}; round {summary.best_round} was best")
    if any(device.emulated for device in summary.devices.values()):
        notes[0] += "; emulated boards' CPU time is modelled"
    return Group(Text(headline(summary, rounds), style="bold"), table, Text("\n".join(notes)))
