"""Runs the cells of a study that have no result yet, and keeps each result as it comes."""

import statistics
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import joblib
import msgspec

from coordinator.editions import Setup
from coordinator.figures import Summary
from coordinator.records import SETUP_KEY
from coordinator.workshop import Workshop
from fedling.data.sources import LAB_MARKER
from fedling.errors import FedlingError
from fedling.files import locked, write_file
from fedling.packing import unpack
from fleet_lab.simulation.fleet import SimulatedFleet
from fleet_lab.study.baselines import Baselines
from fleet_lab.study.cells import Cell, Outcome, Result, read_cells
from fleet_lab.study.report import Row, rows_of, write_report


def run_study(
    study: str | Path,
    out: str | Path,
    data: str | Path | None = None,
    settings: Sequence[str] = (),
    jobs: int = -1,
    tell: Callable[[str], object] = print,
) -> list[Row]:
    """Cells run on joblib's active back end. One that fails does not stop the others."""
    cells, folder = read_cells(Path(study), Path(data) if data else None, settings), Path(out)
    files = [folder / "cells" / f"{cell.key}.json" for cell in cells]
    (folder / "cells").mkdir(parents=True, exist_ok=True)
    with locked(folder / "cells" / "lock", f"another study is using {folder}"):
        results = {file: _kept(cell, file) for cell, file in zip(cells, files, strict=True)}
        due = {file: cell for cell, file in zip(cells, files, strict=True) if not results[file]}
        tell(f"{len(due)} of {len(results)} cells to run")
        failures = []
        running = joblib.Parallel(jobs, return_as="generator_unordered", batch_size=1)
        for file, result in running(joblib.delayed(_attempt)(*each) for each in due.items()):
            title = f"{due[file].case.name}, {due[file].training}, seed {due[file].seed}"
            if isinstance(result, str):
                failures.append(f"{title}: {result}")
            else:
                write_file(file, msgspec.json.encode(result), mode=0o644)
                results[file] = result
            tell(failures[-1] if isinstance(result, str) else f"{title}: done")
        rows = rows_of([(cell, results[file]) for cell, file in zip(cells, files, strict=True)])
        write_report(rows, folder / "report")
        # Its CSV file must not pass for data, should --out lie within --data.
        (folder / "report" / LAB_MARKER).touch()
    if failures:
        raise FedlingError(f"{len(failures)} of {len(results)} cells failed; {failures[0]}")
    return rows


def _kept(cell: Cell, file: Path) -> Result | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        result = msgspec.json.decode(file.read_bytes(), type=Result)
        if result.source == Workshop(cell.job_file, b"", bytes).source_of(result.files):
            return result
    return None


def _attempt(file: Path, cell: Cell) -> tuple[Path, Result | str]:
    try:
        with tempfile.TemporaryDirectory() as folder:
            return file, _result(cell, Path(folder))
    except (FedlingError, OSError) as error:
        return file, str(error)


def _result(cell: Cell, folder: Path) -> Result:
    scenario = cell.arrange(folder)
    if cell.training != "federated":
        baselines = Baselines(scenario)
        outcomes = baselines.pooled() if cell.training == "pooled" else baselines.alone()
        return Result(outcomes, baselines.setup.files, baselines.setup.source)
    summary = (fleet := SimulatedFleet(scenario)).finish()
    setup = unpack(fleet.nodes[fleet.coordinator].disk.rows[SETUP_KEY], Setup)
    outcome = Outcome(
        summary.metrics | _means(summary, "held_out") | _means(summary, "personal"),
        summary.time_s,
        sum(device.bytes_up + device.bytes_down for device in summary.devices.values()),
        sum(device.energy_j for device in summary.devices.values()),
        tuple(name for name, device in summary.devices.items() if device.suspect),
    )
    return Result({"federated": outcome}, setup.files, setup.source)


def _means(summary: Summary, kind: str) -> dict[str, float]:
    scores = [score for device in summary.devices.values() if (score := getattr(device, kind))]
    names = dict.fromkeys(name for score in scores for name in score)
    return {f"{kind}_{n}": statistics.fmean(s[n] for s in scores if n in s) for n in names}
