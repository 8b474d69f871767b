"""Whether thousands of rounds leave memory, the time of a round and the disk as they were.

    python benchmarks/long_run.py [--rounds 5000] [--devices 3]

A real coordinator and real agents train a perceptron of 2,410 weights on the digits job's data,
with its test set and two steps a task, so that a round is nearly all runtime. Each line covers a
tenth of the rounds. Time is the median of the job's own log of rounds. CPU time is that of all
processes, for one round. Resident memory and the size of the state folders are the highest seen
from outside, and of the agents the worst counts.
"""

import runpy
import statistics
import tempfile
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import click
import numpy as np
import psutil
from process_trees import own_cpu_s

from coordinator.templates import copy_template
from fleet_lab.processes import ProcessFleet
from fleet_lab.scenario import arrange

PARTS, GLANCE_S = 10, 0.2

MODEL = """\
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
"""


def folder_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def sizes_mib(fleet: ProcessFleet) -> list[float]:
    """Memory and then disk, of the coordinator and then of an agent."""
    memory = [psutil.Process(child.pid).memory_info().rss for child in fleet.children.values()]
    folders = [fleet.job_file.state, *(fleet.home(name).folder for name in fleet.names)]
    disk = list(map(folder_bytes, folders))
    return [size / 2**20 for size in (memory[0], max(memory[1:]), disk[0], max(disk[1:]))]


def cpu_s(fleet: ProcessFleet) -> float:
    return sum(own_cpu_s(child.pid) for child in fleet.children.values())


def watch_until(fleet: ProcessFleet, last: int) -> str:
    first, began_cpu_s, sizes = fleet.summary(history=False).rounds, cpu_s(fleet), []
    while (reached := fleet.summary(history=False).rounds) < last or not sizes:
        sizes.append(sizes_mib(fleet))
        fleet.run_for(GLANCE_S)
    cpu_ms = 1000 * (cpu_s(fleet) - began_cpu_s) / (reached - first)
    times_s = [entry.time_s for entry in fleet.summary().history if first <= entry.round <= reached]
    round_ms = 1000 * statistics.median(after - before for before, after in pairwise(times_s))
    highest = "".join(f"{size:12.1f}" for size in np.max(sizes, axis=0))
    return f"{last:6} {round_ms:9.1f} {cpu_ms:7.1f}{highest}"


@click.command()
@click.option("--rounds", default=5000)
@click.option("--devices", default=3)
@click.option("--set", "more", multiple=True)
def main(rounds: int, devices: int, more: tuple[str, ...]) -> None:
    settings = ("rounds=endless", "training.local_steps=2", *more)
    with tempfile.TemporaryDirectory() as name:
        copy_template("digits", job := Path(name) / "job")
        runpy.run_path(str(job / "write_data.py"), run_name="__main__")
        (job / "model.py").write_text(MODEL)
        given = job / "job.yaml", job / "train.npz", Path(name)
        with closing(ProcessFleet(arrange(*given, devices, settings=settings))) as fleet:
            fleet.wait_for_round(1)
            print(f"{'memory, MiB':>48}{'disk, MiB':>24}")
            print(f" round  round ms  CPU ms{' coordinator       agent' * 2}")
            for part in range(1, PARTS + 1):
                print(watch_until(fleet, rounds * part // PARTS), flush=True)


if __name__ == "__main__":
    main()
