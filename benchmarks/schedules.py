"""Modelled time to accuracy under each schedule, on the shipped `mixed` fleet.

    python benchmarks/schedules.py DATA OUT

DATA is as for reference_job.py. The target is one point under the accuracy after 60 synchronous
rounds. In the rare case only the two slowest devices hold classes 8 and 9. Each finished run is
kept in OUT, so the benchmark resumes where it stopped.
"""

import json
import math
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import click
import numpy as np

from fedling.plan.predictor import Predictor
from fedling.shipped import MODELS
from fleet_lab.scenario import arrange
from fleet_lab.simulation.fleet import SimulatedFleet
from fleet_lab.split import split_rows

SYNC_ROUNDS = 60
RARE_CLASSES = [8, 9]
RIVALS = {"mixed": ["auto", "fedbuff"], "rare": ["auto"]}
SCORE_GAP_S = 9.0
"""Versions are scored at most this often, which can only count against short rounds."""

Point = dict[str, float]


def deal(train: dict[str, np.ndarray], case: str, seed: int, folder: Path) -> None:
    rare = np.isin(train["y"], RARE_CLASSES) & (case == "rare")
    parts: list[list[np.ndarray]] = [[] for _ in range(10)]
    for rows, holders in ((np.flatnonzero(~rare), parts), (np.flatnonzero(rare), parts[8:])):
        if len(rows):
            shares = split_rows(train["y"][rows], len(holders), "dirichlet:0.5", seed)
            for holder, share in zip(holders, shares, strict=True):
                holder.append(rows[share])
    for index, rows in enumerate(map(np.concatenate, parts)):
        (device := folder / f"d{index}").mkdir(parents=True)
        np.savez(device / "data.npz", x=train["x"][rows], y=train["y"][rows])


def curve(
    job: Path, data: Path, case: str, seed: int, schedule: str, enough: Callable[[Point], bool]
) -> list[Point]:
    test, points = dict(np.load(data / "test.npz")), [{"time_s": -math.inf, "round": 0}]
    settings = f"schedule={schedule}", "rounds=endless", "data.test=", "data.holdout=0"
    with tempfile.TemporaryDirectory() as name:
        deal(dict(np.load(data / "train.npz")), case, seed, sites := Path(name) / "sites")
        fleet = SimulatedFleet(
            arrange(job, sites, Path(name), None, "folders", "mixed", seed, settings)
        )
        while len(points) == 1 or not enough(points[-1]):
            now = fleet.wait_until(
                lambda now: now.rounds and now.time_s >= points[-1]["time_s"] + SCORE_GAP_S
            )
            campaign = fleet.nodes[fleet.coordinator].driver.machine.campaign
            x = test["x"] / np.float32(255)
            right = (
                Predictor(campaign.plan).outputs(campaign.model.lineage.weights, x).argmax(1)
                == test["y"]
            )
            scores = {
                "accuracy": right.mean(),
                "recall": right[np.isin(test["y"], RARE_CLASSES)].mean(),
            }
            points.append({"time_s": now.time_s, "round": now.rounds, **scores})
    return points[1:]


def compare(job: Path, data: Path, out: Path, case: str, seed: int) -> dict[str, Point | None]:
    """Where each schedule first reaches the target. fedbuff gets twice the time that auto took."""

    def run(schedule: str, enough: Callable[[Point], bool]) -> list[Point]:
        if not (kept := out / f"{case}-{seed}-{schedule}.json").exists():
            kept.write_text(json.dumps(curve(job, data, case, seed, schedule, enough)))
        return json.loads(kept.read_text())

    curves = {"sync": run("sync", lambda point: point["round"] >= SYNC_ROUNDS)}
    target, limit_s = curves["sync"][-1]["accuracy"] - 0.01, curves["sync"][-1]["time_s"]
    for schedule in RIVALS[case]:
        curves[schedule] = run(
            schedule, lambda p, end_s=limit_s: p["accuracy"] >= target or p["time_s"] > end_s
        )
        limit_s = 2 * curves[schedule][-1]["time_s"]
    reached = {n: next((p for p in c if p["accuracy"] >= target), None) for n, c in curves.items()}
    cells = [
        f"{name} {p['time_s']:.0f} s, recall {p['recall']:.1%}"
        if p
        else f"{name} not in {curves[name][-1]['time_s']:.0f} s"
        for name, p in reached.items()
    ]
    print(f"{case}, seed {seed}, target {target:.2%}: {'; '.join(cells)}", flush=True)
    return reached


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
@click.option(
    "--job", type=click.Path(exists=True, path_type=Path), default=MODELS / "fashion_mnist/job.yaml"
)
def main(data: Path, out: Path, job: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        run = partial(pool.submit, compare, job, data, out)
        runs = {case: [run(case, seed) for seed in range(3)] for case in RIVALS}
    for case, futures in runs.items():
        seeds = [future.result() for future in futures]
        for name in (name for name in seeds[0] if all(reached[name] for reached in seeds)):
            time_s, recall = (
                statistics.mean(r[name][k] for r in seeds) for k in ("time_s", "recall")
            )
            gain = statistics.mean(r["sync"]["time_s"] for r in seeds) / time_s
            print(
                f"{case}, mean: {name} {time_s:.0f} s (modelled), {gain:.1f}x, recall {recall:.1%}"
            )


if __name__ == "__main__":
    main()
