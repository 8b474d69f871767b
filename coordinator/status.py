"""Reads a job's summary from its state folder, and shows it."""

from collections.abc import Iterator
from itertools import islice

import msgspec
from rich.console import Group
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from coordinator.figures import DeviceSummary, Summary
from coordinator.job_file import JobFile
from coordinator.records import FLEET_FILE, MEMBER_PREFIX
from coordinator.summary import HISTORY_PREFIXES, STATE_PREFIXES, summarize
from fedling.data.spec import counted
from fedling.files import is_locked
from fedling.machine import rows_under
from fedling.protocol.messages import Choice
from fedling.store import read_rows

SHARES = "accuracy", "precision", "recall", "false_alarms"


def read_summary(job_file: JobFile, history: bool) -> Summary:
    rows = read_rows(job_file.store, *STATE_PREFIXES, *HISTORY_PREFIXES * history)
    enrolled = rows_under(read_rows(job_file.state / FLEET_FILE, MEMBER_PREFIX), MEMBER_PREFIX)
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
    table, devices = Table(box=None, pad_edge=False), summary.devices
    for title in ("device", "board", "state"):
        table.add_column(title, overflow="fold")
    last = "epsilon" if summary.privacy else "\N{DEGREE SIGN}C"
    for title in ("updates", "steps/s", "up", "down", "joules", last):
        table.add_column(title, justify="right", no_wrap=True)
    for name, device in devices.items():
        state = device.activity if device.state == "online" else ""
        speed = f"{device.steps_per_s:.1f}" if device.steps_per_s else "-"
        joules = f"{device.energy_j:.1f}{' ' if device.energy_source == 'measured' else '*'}"
        figures = (
            device.updates_applied,
            speed,
            decimal(device.bytes_up),
            decimal(device.bytes_down),
            joules,
        )
        cells = (
            name,
            device.board or "-",
            state or device.state.partition(": ")[0],
            *figures,
            f"{device.epsilon:.3f}" if summary.privacy else device.temperature_c or "-",
        )
        table.add_row(*(Text(str(cell)) for cell in cells))
    notes = [
        f"{name}: {remarks}" for name, device in devices.items() if (remarks := _remarks(device))
    ]
    return Group(
        Text(headline(summary, rounds), style="bold"),
        table,
        Text("\n".join([*_footnotes(summary), *notes])),
    )


def _remarks(device: DeviceSummary) -> str:
    remarks = (
        device.suspect and f"suspect: {device.suspect}",
        device.state.partition(": ")[2],
        device.slowed and f"slowed, as {device.slowed}",
        Choice(part_size=device.part_size, frozen_layers=device.frozen_layers).economy,
        f"epsilon {device.epsilon_total or 0:.3f} with its earlier jobs"
        * (device.epsilon_total not in (None, device.epsilon)),
        f"{device.updates_refused} refused" * bool(device.updates_refused),
        f"its {device.samples:,} samples count as {device.counted_samples:,}"
        * (device.counted_samples < device.samples / 2),
        f"skipped {counted(device.skipped)}" * bool(device.skipped),
        device.last_error,
    )
    return "; ".join(filter(None, remarks))


def _footnotes(summary: Summary) -> Iterator[str]:
    if any(device.energy_source != "measured" for device in summary.devices.values()):
        yield "* estimated from the board's profile, wholly or in part"
    if summary.privacy:
        yield f"epsilon is for each {summary.privacy}, at delta {summary.delta:g}"
    if summary.test_skipped:
        yield f"data.test: skipped {counted(summary.test_skipped)}"
    if summary.best_round:
        samples = f"on {summary.held_out_samples:,} held-out samples"
        yield f"{samples}, {figures_of(summary.held_out)}; round {summary.best_round} was best"
    if summary.worst_device and len(summary.devices) > 1:
        figures = figures_of(summary.devices[summary.worst_device].held_out)
        yield f"the fleet's model does worst on {summary.worst_device}: {figures}"
    if summary.worst_personal:
        figures = figures_of(summary.devices[summary.worst_personal].personal)
        yield f"the worst personal model is on {summary.worst_personal}: {figures}"
    # A stalled job's headline has named them.
    for name, why in islice(summary.held_back_by.items(), 0 if summary.reason else 3):
        yield f"held back by {name}: {why}"
