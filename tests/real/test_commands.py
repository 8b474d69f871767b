"""The operator's path, one command at a time."""

import signal
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest
from support.jobs import edit, points, use_broker, write_model
from support.programs import onnx_accuracy, wait_for


@pytest.mark.parametrize("broker", ["embedded", "mosquitto"])
def test_a_job_from_enrolment_to_export(job, programs, broker, request):
    if broker == "mosquitto":
        use_broker(job, f"{{url: '{request.getfixturevalue('mosquitto').start().url}'}}")
    for name in ("a", "b"):
        programs.join(job, name)
    agents = [programs.agent(name) for name in ("a", "b")]
    programs.run("fedling", "serve", job, "--exit-when-done")
    status = programs.status(job)
    programs.run("fedling", "export", job, "--out", "model.onnx")

    assert status["rounds"] == 6
    assert [entry["round"] for entry in status["history"]] == [1, 2, 3, 4, 5, 6]
    assert status["metrics"]["accuracy"] > 0.95
    exported = onnx_accuracy(programs.folder / "model.onnx", job.with_name("test.npz"))
    assert exported == status["metrics"]["accuracy"]
    for name, device in status["devices"].items():
        logged = [entry["devices"][name] for entry in status["history"] if name in entry["devices"]]
        assert device["updates_applied"] == len(logged) >= 3
        assert (device["energy_source"], device["epsilon"], device["state"]) == (
            "estimated",
            None,
            "done",
        )
        for cost in ("bytes_up", "bytes_down", "cpu_s", "energy_j"):
            assert 0 < sum(entry[cost] for entry in logged) <= device[cost] + 1e-9
    for agent in agents:
        libraries = Path(f"/proc/{agent.pid}/maps").read_text()
        assert "onnxruntime" in libraries
        assert "torch" not in libraries
        agent.send_signal(signal.SIGINT)
        assert agent.wait(20) == 0
    assert "finished" in programs.run("fedling", "serve", job, "--exit-when-done")
    assert "accuracy" in programs.run("fedling", "status", job)


@pytest.mark.slow
def test_a_job_is_stopped_extended_and_followed_by_another(job, programs):
    edit(job, "  test: test.npz\n", "")
    edit(job, "rounds: 6", "rounds: endless")
    (data := programs.folder / "data").mkdir()
    np.savez(data / "monday.npz", **points(50, seed=3))
    programs.join(job, "a", data)
    programs.agent("a")
    serve = programs.start("fedling", "serve", job)
    wait_for(lambda: programs.status(job)["devices"]["a"]["samples"] == pytest.approx(45, abs=2))
    listeners = [
        c.laddr.ip for c in psutil.Process(serve.pid).net_connections() if c.status == "LISTEN"
    ]
    assert set(listeners) == {"127.0.0.1"}
    assert "already serving" in programs.run("fedling", "serve", job, code=1)
    np.savez(data / "tuesday.npz", **points(70, seed=4))
    wait_for(lambda: programs.status(job)["devices"]["a"]["samples"] == pytest.approx(108, abs=2))
    serve.terminate()
    assert serve.wait(20) == 0
    stopped = programs.status(job)
    assert stopped["state"] == "stopped"

    edit(job, "endless", str(stopped["rounds"] + 3))
    edit(job, "batch_size: 16", "batch_size: 8")
    programs.run("fedling", "serve", job, "--exit-when-done")
    extended = programs.status(job)
    assert extended["history"][:-4] == stopped["history"][:-1]  # That one is scored only now.
    assert extended["devices"]["a"]["updates_applied"] == stopped["rounds"] + 3

    write_model(job.parent, "nn.Linear(30, 3)")
    (data / "tuesday.npz").unlink()
    np.savez(data / "monday.npz", x=np.eye(30), y=np.arange(30) % 3)
    edit(job, f"rounds: {extended['rounds']}", "rounds: 2")
    assert "a new job begins" in programs.run("fedling", "serve", job, "--exit-when-done")
    device = programs.status(job)["devices"]["a"]
    assert (device["updates_applied"], device["state"]) == (2, "done")
    assert device["bytes_up"] < 5000 < extended["devices"]["a"]["bytes_up"]
    job.with_name("job.1.yaml").write_text(job.read_text())
    assert programs.status(job.with_name("job.1.yaml"))["rounds"] == extended["rounds"]


def test_mistakes_get_a_message_and_no_traceback(job, programs):
    def refusal(*command):
        return programs.run(*command, code=1)

    assert "no model to export" in refusal("fedling", "export", job, "--out", "m.onnx")
    assert "cannot name a device" in refusal("fedling", "enroll", job, "a/#", "--out", "a.bundle")
    assert "is not a bundle" in refusal("fedling", "enroll", job, "a", "--out", job)
    assert "not a whole bundle" in refusal(
        "fedling-agent", "join", job, "--data", job, "--state", "s"
    )
    assert "not an .onnx file" in refusal("fedling", "export", job, "--out", job)
    assert "does not exist" in refusal("fedling", "serve", job, "--set", "data.test=~nobody-here/t")
    assert "has not joined" in refusal("fedling-agent", "run", "--state", "s")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"--set=broker.listen=127.0.0.1:{taken.getsockname()[1]}"
        assert "Address already in use" in refusal("fedling", "serve", job, listen)
    write_model(job.parent, "nn.Linear(24, 8), nn.Linear(9, 3)")
    assert "Linear" in refusal("fedling", "serve", job)
    edit(job, "rounds", "round")
    assert "line 3: unknown key 'round'; did you mean 'rounds'?" in refusal("fedling", "serve", job)


def test_init_writes_a_job_and_overwrites_nothing(programs):
    programs.run("fedling", "init", "mine")
    assert programs.status(programs.folder / "mine/job.yaml")["rounds"] == 0
    assert "already holds" in programs.run("fedling", "init", "mine", code=1)
