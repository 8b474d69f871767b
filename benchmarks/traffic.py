"""Bytes against accuracy: `compression: auto` beside `none` and the ISO codec NNC, in simulation.

    python benchmarks/traffic.py FASHION CIFAR OUT [JOB ...]

FASHION and CIFAR are folders with train.npz and test.npz. The job `nnc` needs the codec (see
nnc.py). Each finished run is kept in OUT, so the benchmark resumes where it stopped, and
OUT/traffic.svg plots the reference job. Every device does all its steps, whatever the codec.
"""

import json
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import click

from fedling.codec.encode import encode
from fedling.shipped import MODELS
from fleet_lab.scenario import arrange
from fleet_lab.simulation.fleet import SimulatedFleet

ZOO = Path(__file__).resolve().with_name("zoo.py")
SHORT = "rounds=30", "training.local_steps=20"
GRU = f"model={ZOO}:RowGru", "training.optimizer=adam", "training.learning_rate=0.003"
JOBS = {
    "reference": (),
    "resnet8": (f"model={ZOO}:resnet8", "training.learning_rate=0.1", *SHORT),
    "gru": GRU,
    "gru-short": (*GRU, *SHORT),
    "hundred": ("devices_per_round=10",),
    "small": (f"model={ZOO}:small", *SHORT),
}
NNC_QPS = -28, -24

Result = dict[str, float]


def simulate(job: str, codec: str, seed: int, data: Path) -> Result:
    """`payload` is a round's mean update and its delta of the model, summed over the rounds."""
    sizes: dict[str, list[int]] = {"edge_agent.assignment": [], "coordinator.global_model": []}
    if codec.startswith("nnc"):
        from nnc import Nnc

        measured = Nnc(int(codec.removeprefix("nnc"))).encode
    else:

        def measured(*arguments):
            payload, residual = encode(*arguments)
            return len(payload), payload, residual

    def counted(sender: str):
        def replacement(*arguments):
            size, *result = measured(*arguments)
            sizes[sender].append(size)
            return result

        return patch(f"{sender}.encode", replacement)

    compression = "auto" if codec == "auto" else "none"
    settings = f"data.test={data}/test.npz", "data.holdout=0", "evaluate_every=99"
    settings += (f"compression={compression}",)
    devices, (up, down) = 100 if job == "hundred" else 10, map(counted, sizes)
    with tempfile.TemporaryDirectory() as out, up, down:
        given = MODELS / "fashion_mnist/job.yaml", data / "train.npz", Path(out), devices
        scenario = arrange(*given, "dirichlet:0.5", None, seed, (*settings, *JOBS[job]))
        summary = SimulatedFleet(scenario).finish()
    return {
        "accuracy": summary.metrics["accuracy"],
        "payload": summary.rounds * sum(map(statistics.mean, sizes.values())),
        "wire": statistics.mean(d.bytes_up + d.bytes_down for d in summary.devices.values()),
        "steps": sum(d.steps for entry in summary.history for d in entry.devices.values()),
    }


def run(out: Path, job: str, codec: str, seed: int, data: Path) -> Result:
    if not (kept := out / f"{job}-{codec}-{seed}.json").exists():
        kept.write_text(json.dumps(simulate(job, codec, seed, data)))
    return json.loads(kept.read_text())


def plot(means: dict[str, Result], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6, 3.5), layout="constrained")
    axes.axhline(100 * means["none"]["accuracy"], color="grey", ls="--", label="No compression")
    for label, prefix in (("Fedling", "auto"), ("NNC", "nnc")):
        found = [each for codec, each in means.items() if codec.startswith(prefix)]
        points = [(each["payload"] / 1000, 100 * each["accuracy"]) for each in found]
        axes.plot(*zip(*points, strict=True), marker="o", label=label)
    axes.set(xlabel="Payload of one device, up and down, kB", ylabel="Test accuracy, %", xlim=0)
    axes.legend()
    with pyplot.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


@click.command()
@click.argument("fashion", type=click.Path(exists=True, path_type=Path, resolve_path=True))
@click.argument("cifar", type=click.Path(exists=True, path_type=Path, resolve_path=True))
@click.argument("out", type=click.Path(path_type=Path))
@click.argument("jobs", nargs=-1, type=click.Choice([*JOBS, "nnc"]))
@click.option("--seeds", default=3)
def main(fashion: Path, cifar: Path, out: Path, jobs: tuple[str, ...], seeds: int) -> None:
    out.mkdir(parents=True, exist_ok=True)
    codecs = {job: ["none", "auto"] for job in jobs or JOBS if job != "nnc"}
    if "nnc" in jobs:
        codecs["reference"] = ["none", "auto", *(f"nnc{qp}" for qp in NNC_QPS)]
    with ProcessPoolExecutor() as pool:
        runs = {
            (job, codec, seed): pool.submit(
                run, out, job, codec, seed, cifar if job == "resnet8" else fashion
            )
            for job in codecs
            for seed in range(seeds)
            for codec in codecs[job]
        }
    for job in codecs:
        means = {}
        for codec in codecs[job]:
            results = [runs[job, codec, seed].result() for seed in range(seeds)]
            mean = means[codec] = {k: statistics.mean(r[k] for r in results) for k in results[0]}
            each = ", ".join(f"{result['accuracy']:.2%}" for result in results)
            kinds = ["payload"] + ["wire"] * (not codec.startswith("nnc"))
            sizes = (f"{k} {mean[k]:,.0f} ({means['none'][k] / mean[k]:.0f}x)" for k in kinds)
            work = f"{mean['steps']:.0f} steps"
            print(f"{job}, {codec}: {mean['accuracy']:.2%} ({each})", *sizes, work, sep="; ")
        if len(means) > 2:
            plot(means, out / "traffic.svg")


if __name__ == "__main__":
    main()
