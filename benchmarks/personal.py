"""Spoken digits, one speaker a device: the fleet's model, the personal one, and training alone.

    python benchmarks/personal.py FOLDER

FOLDER has `speakers` and `test`, as the spoken_digits template writes them. Every model is scored
on its own speaker's test clips. `predict` is whichever of the first two the agent chose.
"""

import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from coordinator.evaluation import every_sample
from fedling.data.shelf import stock_of
from fedling.data.sources import Source
from fedling.plan.predictor import Predictor
from fedling.shipped import MODELS
from fleet_lab.scenario import Scenario, arrange
from fleet_lab.simulation.fleet import SimulatedFleet


def accuracies(scenario: Scenario, test: Path) -> dict[str, list[float]]:
    (fleet := SimulatedFleet(scenario)).finish()
    found = {"fleet": [], "personal": [], "predict": []}
    for name in fleet.names:
        machine = fleet.nodes[name].driver.machine
        plan, published = machine.holdings.plan, machine.holdings.replica.weights
        others = {clip.resolve() for clip in test.iterdir() if f"_{name}_" not in clip.name}
        samples = every_sample(stock_of(Source(test, others), plan.schema.spec), plan, test)
        batch, own = samples[np.arange(len(samples))], machine.assignment.own
        for kind, uses_own in (("fleet", False), ("personal", True), ("predict", own.is_better)):
            outputs = Predictor(plan).outputs(
                published | (own.tensors if uses_own else {}), batch.x
            )
            found[kind].append((outputs.argmax(1) == batch.y).mean())
    return found


def run(folder: Path, pull: float, seed: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as out:
        given = MODELS / "spoken_digits/job.yaml", folder / "speakers", Path(out)
        scenario = arrange(*given, split="folders", seed=seed)
        settings = scenario.settings
        personal = replace(scenario, settings=(*settings, f"training.personal_pull={pull}"))
        found = accuracies(personal, folder / "test") | {"alone": []}
        for device in scenario.devices:
            alone = replace(scenario, devices=(device,), settings=(*settings, "compression=none"))
            found["alone"] += accuracies(alone, folder / "test")["fleet"]
    return found


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path, resolve_path=True))
@click.option("--pull", default=1.0)
@click.option("--seeds", default=3)
def main(folder: Path, pull: float, seeds: int) -> None:
    with ProcessPoolExecutor() as pool:
        runs = list(pool.map(run, [folder] * seeds, [pull] * seeds, range(seeds)))
    for kind in runs[0]:
        each = ", ".join(f"{statistics.mean(found[kind]):.2%}" for found in runs)
        mean = statistics.mean(accuracy for found in runs for accuracy in found[kind])
        worst = statistics.mean(min(found[kind]) for found in runs)
        print(f"{kind}: {mean:.2%} ({each}); the worst speaker {worst:.1%}")


if __name__ == "__main__":
    main()
