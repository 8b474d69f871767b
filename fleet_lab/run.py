"""Runs a scenario to its end in a terminal, and writes its results."""

import signal
import time
from contextlib import closing
from pathlib import Path

from rich.console import Console
from rich.live import Live

from coordinator.dashboard.link import read_link
from coordinator.dashboard.report import FILES, write_report
from coordinator.figures import Summary
from coordinator.job_file import JobFile
from coordinator.status import headline, render, to_json
from fedling.data.sources import LAB_MARKER
from fedling.files import write_file
from fleet_lab.fleet import Fleet
from fleet_lab.processes import ProcessFleet
from fleet_lab.scenario import Scenario
from fleet_lab.simulation.fleet import SimulatedFleet

REDRAW_S = 0.2
ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def start_fleet(scenario: Scenario, simulate: bool) -> Fleet:
    return SimulatedFleet(scenario) if simulate else ProcessFleet(scenario)


def run_to_end(scenario: Scenario, simulate: bool) -> None:
    """An interrupted or failed run still leaves what it has reached."""
    console, out = Console(highlight=False), scenario.folder.parent
    for name in ("summary.json", "model.onnx", *(f"report/{name}" for name in FILES)):
        (out / name).unlink(missing_ok=True)
    for number in ENDING_SIGNALS:
        signal.signal(number, _interrupt)
    console.print("Starting the fleet, and compiling the model")
    fleet = start_fleet(scenario, simulate)
    try:
        with closing(fleet), Live(console=console, auto_refresh=False, transient=True) as live:
            fleet.finish(_Progress(live, fleet.job_file).show)
    finally:
        summary = fleet.summary()
        write_file(out / "summary.json", to_json(summary), mode=0o644)
        if summary.rounds:
            write_file(out / "model.onnx", fleet.model(), mode=0o644)
            console.print(render(summary, fleet.job_file.job.rounds))
            console.print(
                f"Wrote model.onnx and summary.json in {out}", markup=False, soft_wrap=True
            )
            page = _report(fleet, out / "report")
            console.print(f"The report is {page}", markup=False, soft_wrap=True)


def _report(fleet: Fleet, folder: Path) -> Path:
    page = write_report(fleet.job_file, folder)
    # Its CSV files must not pass for data, should --out lie within --data.
    (folder / LAB_MARKER).touch()
    return page


def _interrupt(*_details: object) -> None:
    """A second Ctrl-C must not cut the clean-up short."""
    for number in ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


class _Progress:
    """A live table in a terminal, and a line for each change anywhere else."""

    def __init__(self, live: Live, job_file: JobFile) -> None:
        self._live, self._job_file, self._rounds = live, job_file, job_file.job.rounds
        self._drawn_s, self._line, self._link = 0.0, "", ""

    def show(self, summary: Summary) -> None:
        if time.monotonic() < self._drawn_s + REDRAW_S or summary.state == "stopped":
            return
        self._drawn_s = time.monotonic()
        if (link := read_link(self._job_file)) not in ("", self._link):
            self._link = link
            self._live.console.print(f"Watch it at {link}", markup=False, soft_wrap=True)
        if self._live.console.is_terminal:
            self._live.update(render(summary, self._rounds), refresh=True)
            return
        away = [
            f"{name} {d.state}"
            for name, d in summary.devices.items()
            if d.state not in ("online", "done")
        ]
        line = "; ".join([headline(summary, self._rounds), *away[: 0 if summary.reason else 3]])
        if line != self._line:
            self._line = line
            self._live.console.print(line, markup=False, soft_wrap=True)
