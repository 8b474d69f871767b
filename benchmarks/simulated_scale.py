"""What `fedling-lab run --simulate` costs beyond its devices' own work, as the fleet grows.

    python benchmarks/simulated_scale.py DATA [--devices 250 --devices 1000] [--rounds 2]

DATA is a folder with Fashion-MNIST as train.npz and test.npz. Each size runs the reference job in a
fresh process, with every device in every round. Times are CPU seconds of that process.

The devices' own work is their training (with the scoring of held-out samples that a task asks for)
and their coding (of updates, and of the models that they download). Overhead is all the rest, from
the process's start to its report: imports, compiling, dealing the data, reading it, the coordinator
with its test set, the protocol and the simulation itself.
"""

import io
import multiprocessing
import os
import resource
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

import click


def book(spent_s: Counter[str], kind: str, owner: type, method: str) -> None:
    original = getattr(owner, method)

    def timed(*arguments: object) -> object:
        began_s = time.process_time()
        try:
            return original(*arguments)
        finally:
            spent_s[kind] += time.process_time() - began_s

    setattr(owner, method, timed)


def measure(data: Path, devices: int, settings: tuple[str, ...]) -> str:
    from edge_agent.assignment import Assignment
    from edge_agent.replica import Replica
    from edge_agent.training import Slice
    from fedling.shipped import MODELS
    from fleet_lab.run import run_to_end
    from fleet_lab.scenario import arrange

    spent_s = Counter[str]()
    book(spent_s, "training", Slice, "run")
    book(spent_s, "coding", Assignment, "complete")
    book(spent_s, "coding", Replica, "install")
    settings = (f"data.test={data}/test.npz", f"devices_per_round={devices}", *settings)
    with tempfile.TemporaryDirectory() as out, redirect_stdout(io.StringIO()):
        job = MODELS / "fashion_mnist/job.yaml"
        run_to_end(arrange(job, data, Path(out), devices, settings=settings), simulate=True)
    total_s, own_s = time.process_time(), spent_s.total()
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return (
        f"{devices:7} {total_s:7.1f} {spent_s['training']:9.1f} {spent_s['coding']:7.1f} "
        f"{total_s - own_s:7.1f} {total_s / own_s - 1:9.1%} {total_s / devices:9.3f} "
        f"{peak_mib:9.0f}"
    )


@click.command()
@click.argument("data", type=click.Path(exists=True, path_type=Path, resolve_path=True))
@click.option("--devices", "sizes", multiple=True, default=(125, 250, 500, 1000))
@click.option("--rounds", default=2)
@click.option("--set", "settings", multiple=True)
def main(data: Path, sizes: tuple[int, ...], rounds: int, settings: tuple[str, ...]) -> None:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # As `fedling-lab` sets it.
    print("devices   total  training  coding    rest  overhead  a device  peak MiB")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for devices in sizes:
            line = pool.submit(measure, data, devices, (f"rounds={rounds}", *settings))
            print(line.result(), flush=True)


if __name__ == "__main__":
    main()
