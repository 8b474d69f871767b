import json
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.jobs import points
from support.programs import onnx_accuracy, wait_for

from fleet_lab.proxy import free_port

pytestmark = pytest.mark.slow


def lab(job, *more):
    return "fedling-lab", "run", job, "--data", job.with_name("train.npz"), "--out", "out", *more


def summary_in(folder):
    return json.loads((folder / "summary.json").read_text())


def test_the_demo(programs):
    output = programs.run("fedling-lab", "demo")
    summary = summary_in(programs.folder / "out/demo")
    assert summary["metrics"]["accuracy"] > 0.93
    assert f"accuracy {summary['metrics']['accuracy']:.1%}" in output
    assert "joules" in output
    rounds = [entry["round"] for entry in summary["history"] if "garage" in entry["devices"]]
    assert max(np.diff(rounds)) > 2
    steps = {name: part["steps"] for name, part in summary["history"][1]["devices"].items()}
    assert max(steps.values()) > 2 * min(steps.values())


def test_a_run_on_folders_writes_its_results(job, programs):
    for seed, name in enumerate(["north", "south"]):
        (folder := programs.folder / "sites" / name).mkdir(parents=True)
        np.savez(folder / "data.npz", **points(40 + seed, seed))
    (held_out := programs.folder / "sites/test").mkdir()
    np.savez(held_out / "test.npz", **points(50, seed=9))
    command = "fedling-lab", "run", job, "--data", "sites", "--split", "folders", "--out", "out"
    command += "--set", f"data.test={held_out}"
    programs.run(*command, "--set", "rounds=4", "--set", "schedule=sync")
    summary = summary_in(programs.folder / "out")
    assert {n: d["samples"] for n, d in summary["devices"].items()} == pytest.approx(
        {"north": 36, "south": 37}, abs=1
    )
    assert [device["updates_applied"] for device in summary["devices"].values()] == [4, 4]
    assert onnx_accuracy(programs.folder / "out/model.onnx", job.with_name("test.npz")) > 0.9
    assert not job.with_name("state").exists()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_behind(job, programs, ending):
    stalled = "devices: [{faults: [{kind: stall, at_round: 1}]}, {}]"
    (programs.folder / "fleet.yaml").write_text(stalled)
    run = programs.start(*lab(job, "--fleet", "fleet.yaml", "--set", "rounds=endless"))
    wait_for(lambda: "d0 overdue" in run.log.read_text())
    children = psutil.Process(run.pid).children(recursive=True)
    assert len(children) == 3
    run.send_signal(ending)
    assert run.wait(30) != 0

    def running(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_for(
        lambda: not any(map(running, children)), timeout_s=0 if ending == signal.SIGINT else 20
    )
    assert "Traceback" not in run.log.read_text()
    assert (programs.folder / "out/model.onnx").exists() == (ending == signal.SIGINT)


def test_a_run_that_cannot_succeed_ends_with_the_reason(job, programs):
    data = points(50, seed=0)
    np.savez(job.with_name("train.npz"), x=data["x"], y=data["y"] + 5)
    assert "labels outside 0 to 2" in programs.run(
        *lab(job, "--simulate", "--fleet", "field"), code=1
    )
    closed = f"broker={{listen: , url: 'mqtt://127.0.0.1:{free_port()}'}}"
    assert "nothing listens" in programs.run(*lab(job, "--devices", 1, "--set", closed), code=1)
    job.with_name("model.py").write_text("import missing_package")
    assert "missing_package" in programs.run(*lab(job, "--devices", 1), code=1)


def test_a_simulated_run_repeats_exactly_and_says_that_time_is_modelled(job, programs):
    results = []
    for _ in range(2):
        assert "(modelled)" in programs.run(
            *lab(job, "--simulate", "--fleet", "field", "--seed", 3)
        )
        results.append(
            [(programs.folder / "out" / n).read_bytes() for n in ("summary.json", "model.onnx")]
        )
    assert results[0] == results[1]
    assert summary_in(programs.folder / "out")["time_source"] == "modelled"


def test_a_folder_that_is_not_the_labs_is_never_erased(job, programs):
    (notes := programs.folder / "out/lab/notes.txt").parent.mkdir(parents=True)
    notes.write_text("mine")
    assert "would erase" in programs.run(*lab(job), code=1)
    assert notes.read_text() == "mine"


def test_the_manuals_example_test_passes(job, programs):
    manual = (Path(__file__).parents[2] / "docs/lab.md").read_text()
    job.with_name("test_example.py").write_text(manual.split("```python")[1].split("```")[0])
    programs.folder = job.parent
    assert "1 passed" in programs.run("pytest", "test_example.py")
