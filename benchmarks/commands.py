"""Times every command and Python entry point, on a usual job and on one ten times its size.

    python benchmarks/commands.py DATA

The usual job has 10 devices and 40 rounds, and a device has 6,000 images of DATA's Fashion-MNIST
and predicts 1,000. The model is a small MLP with one step a round, so that training hides nothing.
Times are wall seconds with Python's start; a command that changes nothing counts its best of three.
"""

import compileall
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from step import print_row

from edge_agent.model import Model
from fleet_lab.proxy import free_port

CHECKOUT, BIN = Path(__file__).parents[1], Path(sys.executable).parent
MODEL = """\
from torch import nn
def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))
"""
JOB = """\
model: model.py
rounds: {rounds}
devices_per_round: 10
data: {{test: inputs.npz}}
training: {{local_steps: 1}}
broker: {{listen: "127.0.0.1:{port}"}}
"""
STUDY = (
    "job: job.yaml\ndata: train.npz\nset: [rounds=4]\ncases: [{{name: a, devices: {devices}}}]\n"
)
TLS_BROKER = "--set broker.url=mqtts://127.0.0.1:8883 --set broker.ca=fleet"
LAB = "job.yaml --state out/lab/state"


def seconds_of(act: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        started_s = time.perf_counter()
        act()
        times.append(time.perf_counter() - started_s)
    return min(times)


def command(folder: Path, line: str) -> None:
    program, *arguments = line.split()
    result = subprocess.run([BIN / program, *arguments], cwd=folder, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{line} failed:\n{result.stdout}{result.stderr}")


def write_job(folder: Path, data: Path, scale: int) -> None:
    for name, source, count in (("train", "train", 6000), ("inputs", "test", 1000)):
        with np.load(data / f"{source}.npz") as arrays:
            np.savez(folder / name, **{key: arrays[key][: count * scale] for key in "xy"})
    (folder / "model.py").write_text(MODEL)
    (folder / "job.yaml").write_text(JOB.format(rounds=40 * scale, port=free_port()))
    (folder / "study.yaml").write_text(STUDY.format(devices=10 * scale))


def timings(folder: Path, scale: int) -> Iterator[tuple[str, float]]:
    def timed(line: str, repeats: int = 1, note: str = "") -> tuple[str, float]:
        flags = [word for word in line.split() if word in ("--json", "--int8", "--simulate")]
        name = " ".join([*line.split()[:2], *flags])
        return f"`{name}`{note}", seconds_of(partial(command, folder, line), repeats)

    for program in ("fedling", "fedling-agent", "fedling-lab"):
        yield timed(f"{program} --help", 3)
    yield timed("fedling init new")
    yield timed("fedling check job.yaml --data train.npz")
    yield timed(
        f"fedling-lab run job.yaml --data train.npz --out out --devices {10 * scale} --simulate"
    )
    yield timed("fedling-lab study study.yaml --out study")
    yield timed(f"fedling status {LAB}", 3)
    yield timed(f"fedling status {LAB} --json", 3)
    yield timed(f"fedling report {LAB}", 3)
    yield timed(f"fedling export {LAB} --out model.onnx", 3)
    yield timed(f"fedling export {LAB} --out model.onnx --int8")
    yield timed(f"fedling enroll {LAB} late --out late.bundle", 3)
    yield timed(f"fedling revoke {LAB} late")
    yield timed(f"fedling mosquitto-config {LAB} --out broker --set broker.listen= {TLS_BROKER}")
    yield timed(f"fedling backup {LAB} --out backup")
    yield timed("fedling restore job.yaml backup --state restored")
    yield timed(f"fedling rollback {LAB} {20 * scale}")
    yield timed(f"fedling install-service {LAB} --root image")
    command(folder, "fedling enroll job.yaml a --out a.bundle")
    yield timed("fedling-agent join a.bundle --data train.npz --state a")
    run = BIN / "fedling-agent", "run", "--state", "a"
    with subprocess.Popen(run, cwd=folder, stderr=subprocess.DEVNULL) as agent:
        try:
            yield timed("fedling serve job.yaml --exit-when-done", note=", with one agent")
        finally:
            agent.terminate()
    serve = BIN / "fedling", "serve", "job.yaml"
    with subprocess.Popen(serve, cwd=folder, stderr=subprocess.DEVNULL) as coordinator:
        try:
            time.sleep(4)
            yield timed("fedling-agent doctor --state a")
        finally:
            coordinator.terminate()
    yield timed("fedling-agent status --state a", 3)
    yield timed("fedling-agent predict inputs.npz --state a", 3)
    yield "`Model()`", seconds_of(partial(Model, folder / "a"), 3)
    model, x = Model(folder / "a"), np.load(folder / "inputs.npz")["x"]
    yield "`Model.predict`, on each input", seconds_of(lambda: list(map(model.predict, x)), 3)
    yield (
        "`Model.predict_files`",
        seconds_of(lambda: list(model.predict_files(folder / "inputs.npz")), 3),
    )
    yield timed("fedling-agent install-service --state a --root image")


def main(data: Path) -> None:
    for package in ("fedling", "edge_agent", "coordinator", "fleet_lab"):
        compileall.compile_dir(CHECKOUT / package, quiet=1)  # As pip does when it installs.
    columns = []
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            write_job(Path(folder), data, scale)
            columns.append(dict(timings(Path(folder), scale)))
    print_row("Seconds", "Usual", "Ten times")
    print_row(*["---"] * 3)
    for name in columns[0]:
        print_row(name, *(f"{column[name]:.2f}" for column in columns))


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
