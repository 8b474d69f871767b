"""Final accuracy of the reference job under outages and under kill -9, beside undisturbed runs.

    python benchmarks/disturbances.py outages DATA
    python benchmarks/disturbances.py kills DATA       # needs Mosquitto

DATA is as for reference_job.py.
"""

import subprocess
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

import click
import msgspec

from coordinator.figures import Summary
from fedling.shipped import MODELS
from fleet_lab.processes import ProcessFleet
from fleet_lab.proxy import free_port
from fleet_lab.scenario import Scenario, arrange
from fleet_lab.simulation.fleet import SimulatedFleet

KILLS = 200
BROKER = "mosquitto"

data_argument = click.argument(
    "data", type=click.Path(exists=True, path_type=Path, resolve_path=True)
)


def reference(data: Path, out: str, seed: int, fleet: str | None, *settings: str) -> Scenario:
    job = MODELS / "fashion_mnist/job.yaml"
    settings = (f"data.test={data}/test.npz", "data.holdout=0", "evaluate_every=40", *settings)
    return arrange(job, data, Path(out), 10, "dirichlet:0.5", fleet, seed, settings)


def report(title: str, summary: Summary) -> None:
    parts = [(n, e.round - d.staleness) for e in summary.history for n, d in e.devices.items()]
    steps = sum(d.steps for entry in summary.history for d in entry.devices.values())
    refused = sum(device.updates_refused for device in summary.devices.values())
    print(
        f"{title}: {summary.metrics['accuracy']:.2%} after {summary.rounds} rounds, "
        f"{steps} steps in {len(parts)} updates, "
        f"{len(parts) - len(set(parts))} applied twice, {refused} refused",
        flush=True,
    )


@click.group()
def main() -> None:
    pass


@main.command()
@data_argument
@click.option("--seed", default=0)
def outages(data: Path, seed: int) -> None:
    with ProcessPoolExecutor() as pool:
        steady, flaky = pool.map(partial(run_on_lte, data, seed), (True, False))
    report("always online", steady)
    report("offline half the time", flaky)


def run_on_lte(data: Path, seed: int, steady: bool) -> Summary:
    with tempfile.TemporaryDirectory() as out:
        scenario = reference(data, out, seed, "flaky")
        links = (msgspec.structs.replace(d.link, outages=None) for d in scenario.devices)
        devices = tuple(replace(d, link=next(links)) for d in scenario.devices)
        return SimulatedFleet(replace(scenario, devices=devices) if steady else scenario).finish()


@main.command()
@data_argument
@click.option("--seed", default=0)
def kills(data: Path, seed: int) -> None:
    for count in (0, KILLS):
        with tempfile.TemporaryDirectory() as out:
            killed, summary = run_with_kills(data, out, seed, count)
        report(f"{killed.total()} kills {dict(killed)}", summary)


def run_with_kills(data: Path, out: str, seed: int, count: int) -> tuple[Counter[str], Summary]:
    """The kills are spread over all rounds but the last two, at random moments within them."""
    port, rng, killed = free_port(), Random(seed), Counter[str]()
    (config := Path(out) / "mosquitto.conf").write_text(
        f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\nlog_dest none\n"
    )
    scenario = reference(data, out, seed, None, f"broker.url=mqtt://127.0.0.1:{port}")
    broker = subprocess.Popen([BROKER, "-c", config])
    try:
        with closing(ProcessFleet(scenario)) as fleet:
            while killed.total() < count and not fleet.done:
                fleet.wait_for_round(killed.total() * (fleet.job_file.job.rounds - 2) // count, 600)
                fleet.run_for(rng.expovariate(2))
                kind = rng.choices(["agent", "coordinator", BROKER], [3, 1, 1])[0]
                killed[kind] += 1
                if kind == BROKER:
                    broker.kill()
                    broker.wait()
                    broker = subprocess.Popen(broker.args)
                else:
                    victim = rng.choice(fleet.names) if kind == "agent" else fleet.coordinator
                    fleet.kill(victim)
                    fleet.start(victim)
            return killed, fleet.finish()
    finally:
        broker.kill()
        broker.wait()


if __name__ == "__main__":
    main()
