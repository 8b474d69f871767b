"""Estimated joules and bytes to an accuracy on a mixed fleet, beside float32 synchronous FedAvg.

    python benchmarks/energy.py DATA [--seed N]

DATA is as for reference_job.py. The reference job is simulated on ten boards, with speeds and power
from their profiles. The target is one point under where FedAvg's 40 rounds end. Two choices count
against Fedling: a float32 step is modelled as no slower than an int8 one, and only Fedling pays for
coding, at the nine steps' worth that overheads.py measures.

It also measures what sampling a board's sensors costs, on a tree like a Jetson's.
"""

import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import click

from edge_agent.home import Membership
from edge_agent.meter import Meter, Reading
from edge_agent.pace import Pace
from edge_agent.watch import GAP_S, Watch
from edge_agent.workshop import Workshop
from fedling.board_files import load_board
from fedling.shipped import MODELS
from fleet_lab.scenario import arrange
from fleet_lab.sensors import build_tree
from fleet_lab.simulation.fleet import SimulatedFleet

BOARDS = {"pi5": 2, "pi4": 3, "pi3b-plus": 3, "pi-zero-2w": 2}
FEDAVG = "schedule=sync", "compression=none", "training.precision=float32", "data.holdout=0"
FEDAVG_ROUNDS, CODING_STEPS = 40, 9


def curve(data: Path, seed: int, settings: tuple[str, ...], target: float | None) -> list[dict]:
    """A point for each version that is scored, with what every agent's meter then shows."""
    with tempfile.TemporaryDirectory() as out:
        entries = (f"{{board: {name}, count: {n}, link: wifi}}" for name, n in BOARDS.items())
        (boards := Path(out, "fleet.yaml")).write_text(f"devices: [{', '.join(entries)}]")
        settings = f"data.test={data}/test.npz", "rounds=endless", *settings
        given = MODELS / "fashion_mnist/job.yaml", data / "train.npz", Path(out)
        fleet = SimulatedFleet(arrange(*given, None, "dirichlet:0.5", boards, seed, settings))
        points, gap = [], fleet.job_file.job.evaluate_every or 1
        while not points or (
            points[-1]["accuracy"] < target if target else len(points) < FEDAVG_ROUNDS
        ):
            now = fleet.wait_for_round(gap * (len(points) + 1))
            usages = [fleet.nodes[name].driver.machine._meter.usage() for name in fleet.names]
            point = {"accuracy": now.metrics["accuracy"], "s": now.time_s}
            point["J"] = sum(usage.energy_mj for usage in usages) / 1000
            point["J above idle"] = (
                sum(u.training_mj + u.coding_mj + u.radio_mj for u in usages) / 1000
            )
            points.append(point | {"bytes": sum(u.bytes_up + u.bytes_down for u in usages)})
    return points


def paying_for_coding(workshop: Workshop, work, train=Workshop._train):
    if (result := train(workshop, work)).progress.complete:
        workshop._pace.after_step(work.plan.step_flops, 0, CODING_STEPS)
    return result


def sampling_share() -> float:
    with tempfile.TemporaryDirectory() as name:
        pace, board = Pace(), load_board("orin-nano")
        pace.sysfs = build_tree(Path(name))
        (chip := Path(name, "bus/i2c/drivers/ina3221/1-0040/hwmon/hwmon1")).mkdir(parents=True)
        for file, text in {
            "in1_label": "VDD_IN",
            "in1_input": "5000",
            "curr1_input": "900",
        }.items():
            (chip / file).write_text(text)
        meter = Meter(board, lambda: Reading(time.monotonic(), time.process_time()), {}, bytes)
        watch, began_s = Watch(Membership(None, "", board), meter, pace), time.process_time()
        for _ in range(20):
            time.sleep(GAP_S)
            watch.sample()
        return (time.process_time() - began_s) / (20 * GAP_S)


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path, resolve_path=True))
@click.option("--seed", default=0)
def main(data: Path, seed: int) -> None:
    print(f"sampling: {sampling_share():.3%} of a core", flush=True)
    fedavg = curve(data, seed, FEDAVG, None)
    target = fedavg[-1]["accuracy"] - 0.01
    with patch.object(Workshop, "_train", paying_for_coding):
        ours = curve(data, seed, ("evaluate_every=5",), target)[-1]
    theirs = next(point for point in fedavg if point["accuracy"] >= target)
    print(f"target {target:.2%}; time is modelled and energy estimated")
    for key in ("s", "J", "J above idle", "bytes"):
        print(f"{key}: {theirs[key]:,.0f} against {ours[key]:,.0f}: {theirs[key] / ours[key]:.1f}x")


if __name__ == "__main__":
    main()
