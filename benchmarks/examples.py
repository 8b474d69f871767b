"""Each template's federated result, beside pooled training and beside a device alone.

    python benchmarks/examples.py FOLDER [TEMPLATE ...]

FOLDER has a subfolder for each template, with the data that its README describes. Results are kept
there, so the benchmark resumes where it stopped. Every run is simulated, and scored on the same
test set. Pooled training is one device with all the data and all the fleet's steps, none held out
and nothing compressed. A device alone is the same with one device's data and steps; it counts with
the best of its versions by the test set, which can only flatter it.
"""

import json
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import click

from coordinator.job_file import JobFile
from fedling.shipped import MODELS
from fleet_lab.scenario import arrange
from fleet_lab.simulation.fleet import SimulatedFleet

# The data, the test set, the devices, the split, the metric, and how many devices are tried alone.
EXAMPLES = {
    "fashion_mnist": ("train.npz", "test.npz", 10, "dirichlet:0.5", "accuracy", 2),
    "cifar10": ("cifar10/train", "cifar10/test", 5, "iid", "accuracy", 1),
    "spoken_digits": ("speakers", "test", 6, "folders", "accuracy", 6),
    "turbofan": ("train.csv", "test.csv", 10, "iid", "rmse", 10),
    "sensor_anomaly": ("train.csv", "test.csv", 10, "iid", "f1", 10),
}


def result(folder: Path, kind: str | int, seed: int) -> float:
    """`kind` is federated, pooled, or the number of a device."""
    data, test, devices, split, metric, _ = EXAMPLES[folder.name]
    job = JobFile.read(path := MODELS / folder.name / "job.yaml").job
    settings = [f"data.test={folder / test}", f"evaluate_every={job.rounds // 10}"]
    with tempfile.TemporaryDirectory() as out:
        scenario = arrange(
            path, folder / data, Path(out, "a"), devices, split, None, seed, settings
        )
        if kind != "federated":
            own = folder / data if kind == "pooled" else list(scenario.data.values())[int(kind)]
            steps = job.training.local_steps * (devices if kind == "pooled" else 1)
            settings += ["compression=none", f"training.local_steps={steps}"]
            # A threshold for anomalies comes from held-out data.
            settings += ["data.holdout=0"] * (job.task != "anomaly")
            scenario = replace(
                scenario,
                settings=(*settings, f"seed={seed}"),
                devices=scenario.devices[:1],
                data={scenario.devices[0].name: own},
            )
        summary = SimulatedFleet(scenario).finish()
    scores = [entry.metrics[metric] for entry in summary.history if metric in entry.metrics]
    return scores[-1] if isinstance(kind, str) else (min if metric == "rmse" else max)(scores)


def kept(folder: Path, kind: str | int, seed: int) -> float:
    if not (file := folder / f"result-{kind}-{seed}.json").exists():
        file.write_text(json.dumps(result(folder, kind, seed)))
    return json.loads(file.read_text())


@click.command()
@click.argument("folder", type=click.Path(exists=True, path_type=Path, resolve_path=True))
@click.argument("names", nargs=-1, type=click.Choice(list(EXAMPLES)))
@click.option("--seeds", default=1)
def main(folder: Path, names: tuple[str, ...], seeds: int) -> None:
    with ProcessPoolExecutor() as pool:
        for name in names or EXAMPLES:
            *_, metric, lone = EXAMPLES[name]
            kinds = {"federated": ["federated"], "pooled": ["pooled"], "alone": range(lone)}
            runs = {
                title: [pool.submit(kept, folder / name, k, s) for k in each for s in range(seeds)]
                for title, each in kinds.items()
            }
            for title, futures in runs.items():
                found = [future.result() for future in futures]
                span = f"{min(found):.4g} to {max(found):.4g} in {len(found)} runs"
                print(
                    f"{name}, {title}: {metric} {statistics.mean(found):.4g} ({span})", flush=True
                )


if __name__ == "__main__":
    main()
