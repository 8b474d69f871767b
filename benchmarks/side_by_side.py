"""The reference job on Fedling, on Flower's deployment runtime, and as a bare torch FedAvg loop.

    python benchmarks/side_by_side.py DATA [--rounds 40] [--peer-python python3.11]

DATA is a folder with Fashion-MNIST as train.npz and test.npz (see models/fashion_mnist). The three
run one after another on the same shards, on loopback without TLS, and each scores every round on
the test set. Time runs from the launch of the first process to the score of the last round.

The peers (see peers/) get an environment of their own under build/, and the logs stay in
build/side-by-side. torch's CUDA build costs a peer memory and start-up time, so name a Python for
which pip has a CPU build. Both peers run with an allocator that keeps freed memory, as in step.py.
The machine must be quiet: a starved Flower client loses its round, and Fedling shortens its rounds.
The count of training steps shows both.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import click
import psutil
from process_trees import Meter, Usage, running
from step import KEEP_FREED_MEMORY, print_row

from coordinator.figures import Summary
from fedling.shipped import MODELS
from fedling.transport.access import Address
from fleet_lab.fleet_file import Link
from fleet_lab.processes import ProcessFleet
from fleet_lab.proxy import Network, Proxy, free_port, listens
from fleet_lab.scenario import Scenario, arrange

HERE = Path(__file__).resolve().parent
BUILD, JOB = HERE.parent / "build", MODELS / "fashion_mnist/job.yaml"
DEVICES, SPLIT, MARGIN = 10, "dirichlet:0.5", 0.005
LOOPBACK, SAMPLE_S, SILENT_S = "127.0.0.1", 0.5, 900.0
PEER_VARIABLES = KEEP_FREED_MEMORY | {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "no_proxy": LOOPBACK,
}


class Score(NamedTuple):
    time_s: float
    accuracy: float


@dataclass(frozen=True)
class Result:
    scores: list[Score]
    steps: int
    server: Usage
    clients: Sequence[Usage] = ()
    client_bytes: Sequence[int] = ()


def run_fedling(scenario: Scenario) -> Result:
    scores: list[Score] = []
    started_s = sampled_s = time.monotonic()

    def watch(summary: Summary) -> None:
        nonlocal sampled_s
        accuracy = summary.metrics.get("accuracy") if summary.metrics_source == "test" else None
        if accuracy is not None and summary.metrics != seen:
            seen.update(summary.metrics)
            scores.append(Score(time.monotonic() - started_s, accuracy))
        if time.monotonic() >= sampled_s + SAMPLE_S:
            meter.sample()
            sampled_s = time.monotonic()

    with closing(ProcessFleet(scenario)) as fleet:
        seen: dict[str, float] = {}
        meter = Meter([fleet.children[name].pid for name in (fleet.coordinator, *fleet.names)])
        watch(summary := fleet.finish(watch))
        meter.sample()
    steps = sum(device.steps for entry in summary.history for device in entry.devices.values())
    server, *clients = meter.peaks.values()
    return Result(scores, steps, server, clients, carried_bytes(fleet.proxies.values()))


def carried_bytes(proxies: Iterable[Proxy]) -> list[int]:
    return [proxy.up.carried_bytes + proxy.down.carried_bytes for proxy in proxies]


def install_peers(python: str) -> Path:
    """Returns the folder of the environment's programs."""
    release = output_of(python, "-c", "import sys; print(*sys.version_info[:2], sep='.')")
    programs = BUILD / f"peers-py{release}" / "bin"
    if not (installed := programs.with_name(".installed")).exists():
        print(f"Installing Flower and torch in {programs.parent}", flush=True)
        output_of(python, "-m", "venv", programs.parent)
        offered = output_of(programs / "pip", "index", "versions", "torch")
        cpu_builds = re.findall(r"[\d.]+\+cpu", offered)
        torch = f"torch=={cpu_builds[0]}" if cpu_builds else "torch"
        output_of(programs / "pip", "install", "flwr", torch)
        installed.touch()
    return programs


def output_of(*command: str | Path) -> str:
    try:
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError) as error:
        raise click.ClickException(f"{error}\n{getattr(error, 'stderr', '')}") from None


def describe(programs: Path) -> str:
    script = "import flwr, sys, torch; print(sys.version.split()[0], flwr.__version__, end=' '); "
    script += "print(torch.__version__, torch.version.cuda)"
    python, flower, torch, cuda = output_of(programs / "python", "-c", script).split()
    return (
        f"Fedling {version('fedling')} with onnxruntime {version('onnxruntime')} on Python "
        f"{sys.version.split()[0]}; Flower {flower} and torch {torch} on Python {python}; "
        f"{len(os.sched_getaffinity(0))} cores at a load of {os.getloadavg()[0]:.1f}."
    ) + "\nThis torch is a CUDA build, which costs the peers memory and time." * (cuda != "None")


class Peer(ExitStack):
    """One run of Flower or of the bare loop: its folder, its settings and its processes."""

    def __init__(self, scenario: Scenario, programs: Path, name: str) -> None:
        super().__init__()
        job, self.programs = scenario.job_file().job, programs
        self.shards, self.folder = list(scenario.data.values()), scenario.folder / name
        self.app, self._scores = self.folder / "app", self.folder / "scores.txt"
        shutil.copytree(HERE / "peers", self.app)
        shutil.copy(JOB.with_name("model.py"), self.app)
        self._scores.touch()
        self.config = {
            "devices": len(self.shards),
            "rounds": job.rounds,
            "steps": job.training.local_steps,
            "batch_size": job.training.batch_size,
            "learning_rate": job.training.learning_rate,
            "test": job.data.test,
            "scores": str(self._scores),
        }
        self._processes: dict[Path, psutil.Popen] = {}
        self._started_s = time.monotonic()

    def start(self, name: str, program: str, *arguments: object) -> psutil.Popen:
        """Each has a home of its own, as on a machine of its own."""
        path, log = f"{self.programs}{os.pathsep}{os.environ['PATH']}", self.folder / f"{name}.log"
        variables = os.environ | PEER_VARIABLES | {"PATH": path, "FLWR_HOME": str(self.home(name))}
        command = self.programs / program, *arguments
        self._processes[log] = self.enter_context(running(command, log, variables))
        return self._processes[log]

    def home(self, name: str) -> Path:
        (home := self.folder / name).mkdir(exist_ok=True)
        return home

    def wait_until(self, condition: Callable[[], bool], meter: Meter) -> None:
        while not condition():
            for log, process in self._processes.items():
                if process.poll() is not None and not condition():
                    raise click.ClickException(f"a process ended early; see {log}")
            if time.time() > self._scores.stat().st_mtime + SILENT_S:
                raise click.ClickException(f"no round in {SILENT_S:.0f} s; see {self.folder}")
            meter.sample()
            time.sleep(SAMPLE_S)
        meter.sample()

    def finish(self, roots: Sequence[psutil.Popen], proxies: Sequence[Proxy] = ()) -> Result:
        """The first root is the server, and the others are clients."""
        meter, rounds = Meter([root.pid for root in roots]), self.config["rounds"]
        self.wait_until(lambda: self._scores.read_text().count("\n") == rounds, meter)
        rows = [line.split() for line in self._scores.read_text().splitlines()]
        scores = [Score(float(at_s) - self._started_s, float(score)) for at_s, _, score in rows]
        server, *clients = meter.peaks.values()
        return Result(scores, int(rows[-1][1]), server, clients, carried_bytes(proxies))


def run_flower(scenario: Scenario, programs: Path) -> Result:
    with closing(Network()) as network, Peer(scenario, programs, "flower") as peer:
        port, plain = free_port(), ("--insecure", "--host", LOOPBACK, "--port")
        roots = [peer.start("superlink", "flower-superlink", *plain, port)]
        peer.wait_until(lambda: listens(port), Meter([]))
        proxies = [Proxy(network, Link()) for _ in peer.shards]
        for index, (proxy, shard) in enumerate(zip(proxies, peer.shards, strict=True)):
            front = proxy.front(Address(LOOPBACK, port, False))
            own = f"--superlink={LOOPBACK}:{front.port}", f'--node-config=shard="{shard}"'
            roots.append(peer.start(f"node{index}", "flower-supernode", *plain, free_port(), *own))
        connection = f'[superlink.bench]\naddress = "{LOOPBACK}:{port}"\ninsecure = true\n'
        (peer.home("run") / "config.toml").write_text(connection)
        config = " ".join(f"{key}={json.dumps(value)}" for key, value in peer.config.items())
        peer.start("run", "flwr", "run", peer.app, "bench", "--stream", "--run-config", config)
        return peer.finish(roots, proxies)


def run_bare_loop(scenario: Scenario, programs: Path) -> Result:
    with Peer(scenario, programs, "bare") as peer:
        arguments = peer.app / "bare_loop.py", json.dumps(peer.config), *peer.shards
        return peer.finish([peer.start("loop", "python", *arguments)])


def costs_of(result: Result, target: float | None = None) -> dict[str, float | None]:
    """Less is better in each. None stands for a target that was missed."""
    scores, clients = result.scores, result.clients
    costs: dict[str, float | None] = {"Wall time, s": scores[-1].time_s}
    if target is not None:
        times = (score.time_s for score in scores if round(score.accuracy - target, 6) >= 0)
        costs[f"Time to {target:.2%}, s"] = next(times, None)
    costs["CPU time of all processes, s"] = sum(each.cpu_s for each in (result.server, *clients))
    if clients:
        costs["Client CPU time, mean, s"] = fmean(each.cpu_s for each in clients)
        costs["Client bytes, most"] = max(result.client_bytes)
        costs["Client peak resident memory, most, MiB"] = max(c.resident_mib for c in clients)
        costs["Client peak anonymous memory, most, MiB"] = max(c.anonymous_mib for c in clients)
    return costs


def cell(cost: float | None) -> str:
    return "never" if cost is None else f"{cost:,.{int(cost < 100)}f}"


def announce(name: str, result: Result) -> Result:
    print(f"\n{name}: {result.scores[-1].accuracy:.2%} after {result.steps:,} steps")
    for label, cost in costs_of(result).items():
        print(f"  {label:<40}{cell(cost):>12}")
    curve = ", ".join(f"{score.time_s:.0f} s {score.accuracy:.2%}" for score in result.scores)
    print(f"  Scores: {curve}", flush=True)
    return result


def print_table(fedling: Result, flower: Result, bare: Result) -> None:
    results, target = (fedling, flower, bare), flower.scores[-1].accuracy - MARGIN
    ours, *peers = columns = [costs_of(result, target) for result in results]
    print()
    print_row("", "Fedling", "Flower", "Bare torch loop", "Flower / Fedling", "Bare / Fedling")
    print_row(*["---"] * 6)
    print_row("Test accuracy", *(f"{each.scores[-1].accuracy:.2%}" for each in results), "", "")
    print_row("Training steps", *(f"{each.steps:,}" for each in results), "", "")
    for label, own in ours.items():
        cells = (cell(costs[label]) if label in costs else "" for costs in columns)
        others = (costs.get(label) for costs in peers)
        print_row(label, *cells, *(f"{cost / own:.2f}x" if cost and own else "" for cost in others))


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, path_type=Path, resolve_path=True))
@click.option("--rounds", type=click.IntRange(1), default=40)
@click.option("--peer-python", envvar="PEER_PYTHON", default=sys.executable, show_envvar=True)
def main(data: Path, rounds: int, peer_python: str) -> None:
    settings = f"data.test={data}/test.npz", f"rounds={rounds}"
    scenario = arrange(JOB, data, BUILD / "side-by-side", DEVICES, SPLIT, settings=settings)
    programs = install_peers(peer_python)
    print(describe(programs), flush=True)
    fedling = announce("Fedling", run_fedling(scenario))
    bare = announce("Bare torch loop", run_bare_loop(scenario, programs))
    flower = announce("Flower", run_flower(scenario, programs))
    print_table(fedling, flower, bare)


if __name__ == "__main__":
    main()
