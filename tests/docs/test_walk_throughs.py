"""Follows the pages as a new user would, with tiny data and short jobs."""

import gzip
import json
import logging
import os
import re
import runpy
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from click.testing import CliRunner
from docs.pages import PROGRAMS, blocks, fedling_words, on_every_page, shell_lines, spans
from PIL import Image
from support.data import COLOURS, tone
from support.jobs import write_model

import edge_agent.model
from edge_agent.home import Home
from fedling.plan import runtime
from fleet_lab.proxy import free_port
from fleet_lab.run import ENDING_SIGNALS

ROUNDS = 2
SHORT = f"rounds={ROUNDS}", "dashboard.listen=off"
# What sets a machine up, which the tests find done.
SETUP = "make", "pip", "git", ".", "source", "export"


class Terminal:
    """Runs commands in this process, so that torch is loaded once."""

    def __init__(self, folder, monkeypatch):
        self._monkeypatch = monkeypatch
        self.places = {"~": str(folder)}
        self.agent_state, self.local_steps = folder / "agent", 2

    def arguments(self, line):
        for place, here in self.places.items():
            line = line.replace(place, here)
        if not (words := fedling_words(line)):
            return shlex.split(line, comments=True)
        # Without a state of its own, an agent would take that of this machine's service.
        more = ["--state", str(self.agent_state)] * (words[0] == "fedling-agent")
        if any(p.name == "settings" for p in PROGRAMS[words[0]].commands[words[1]].params):
            more += [f"--set={setting}" for setting in SHORT]
            more += [f"--set=training.local_steps={self.local_steps}"]
        return words + more

    def run(self, line):
        program, *arguments = self.arguments(line)
        if program in PROGRAMS:
            assert arguments[0] != "install-service"
            result = CliRunner().invoke(PROGRAMS[program], arguments, catch_exceptions=False)
            assert result.exit_code == 0, f"{line}\n{result.output}"
            return result.stdout
        if program == "cd":
            os.chdir(*arguments)
        elif program == "python":
            self._monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
        elif program not in SETUP:
            subprocess.run([program, *arguments], check=True)
        return ""


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    """Undoes what a command sets up for its whole process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    handlers = {number: signal.getsignal(number) for number in ENDING_SIGNALS}
    yield Terminal(tmp_path, monkeypatch)
    for number, handler in handlers.items():
        signal.signal(number, handler)
    for package in ("fedling", "edge_agent", "coordinator"):
        logging.getLogger(package).setLevel(logging.NOTSET)


def snippet(page, index=0, **names):
    exec(compile(blocks(page, "python")[index], page, "exec"), names)
    return names


def photo(colour, seed=0):
    noise = np.random.default_rng(seed).normal(0, 20, (8, 8, 3))
    return Image.fromarray((COLOURS[colour] + noise).clip(0, 255).astype(np.uint8))


def listen_on_loopback(job):
    (line,) = (span for span in spans("README.md") if span.startswith("broker:"))
    line, count = re.subn(r"0\.0\.0\.0:\d+", f"127.0.0.1:{free_port()}", line)
    assert count == 1
    job.write_text(f"{job.read_text()}{line}\n")


def test_the_readme_from_photos_to_predictions(terminal, programs, tmp_path, monkeypatch, capsys):
    for colour in COLOURS:
        (folder := tmp_path / "photos" / colour).mkdir(parents=True)
        for seed in range(50):
            photo(colour, seed).save(folder / f"{seed}.png")
    photo("green").save(tmp_path / "new.jpg")
    terminal.places |= {"/srv/data": f"{tmp_path}/photos", "new.jpg": f"{tmp_path}/new.jpg"}
    terminal.local_steps = 30

    said = {}
    for line in shell_lines("README.md"):
        command = " ".join((fedling_words(line) or [])[:2])
        programs.folder = Path.cwd()
        if command == "fedling enroll":
            listen_on_loopback(Path("job.yaml"))
        if command == "fedling serve":
            server = programs.start(*terminal.arguments(line), "--exit-when-done")
        elif command == "fedling-agent install-service":
            programs.agent(terminal.agent_state)
            assert server.wait(200) == 0
        else:
            said[command] = terminal.run(line)

    assert "3: blue, green, red" in said["fedling check"]
    assert json.loads(Path("out/summary.json").read_text())["rounds"] == ROUNDS
    assert "new.jpg,green," in said["fedling-agent predict"]
    assert f"finished: round {ROUNDS} of {ROUNDS}" in said["fedling status"]
    metadata = runtime.onnxruntime.InferenceSession("model.onnx").get_modelmeta()
    assert metadata.custom_metadata_map["round"] == str(ROUNDS)

    # Other pages go on from here.
    after_a_run = [line for line in shell_lines("docs/lab.md") if "--state" in line]
    assert "tractor" in "".join(map(terminal.run, after_a_run))
    assert Path("best.onnx").exists()
    monkeypatch.setattr(Home, "default", lambda: Home(terminal.agent_state))
    monkeypatch.setattr(edge_agent.model, "SERVICE_COPY", tmp_path / "no service")
    Path("today").mkdir()
    photo("blue").save("today/a.png")
    snippet("docs/tasks.md", frame=photo("red"))
    assert re.search(r"^red\n.*a\.png blue ", capsys.readouterr().out, re.MULTILINE)


def write_idx_files(folder):
    rng = np.random.default_rng(0)
    for part in ("train", "t10k"):
        for kind, header, values in (
            ("images-idx3", [2051, 40, 28, 28], rng.bytes(40 * 28 * 28)),
            ("labels-idx1", [2049, 40], bytes(range(10)) * 4),
        ):
            content = np.array(header, ">i4").tobytes() + values
            (folder / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))


def write_engine_logs(folder):
    rng = np.random.default_rng(0)
    for part, engines in (("train", range(1, 100, 6)), ("test", range(1, 4))):
        rows = [[e, cycle, *rng.normal(size=24)] for e in engines for cycle in range(1, 150)]
        np.savetxt(folder / f"{part}_FD001.txt", rows, "%.4g")
    np.savetxt(folder / "RUL_FD001.txt", np.arange(100))


def write_recordings(folder):
    for name in (f"{d}_{who}_{take}" for d in range(3) for who in "ab" for take in range(4, 10)):
        soundfile.write(folder / f"{name}.wav", tone(300 + 400 * int(name[0]), 8000), 8000)


@pytest.mark.parametrize(
    ("template", "place", "write"),
    [
        ("digits", None, None),
        ("private", "/usr/share/datasets/fashion-mnist", write_idx_files),
        ("sensor_anomaly", "FOLDER_OF_FD001_FILES", write_engine_logs),
        ("spoken_digits", "FOLDER_OF_RECORDINGS", write_recordings),
        ("turbofan", "FOLDER_OF_FD001_FILES", write_engine_logs),
    ],
)
def test_a_templates_readme(template, place, write, terminal, tmp_path):
    if place:
        (source := tmp_path / "source").mkdir()
        write(source)
        terminal.places[place] = str(source)
    terminal.run(f"fedling init job --template {template}")
    terminal.run("cd job")
    for line in shell_lines(f"models/{template}/README.md"):
        terminal.run(line + " --simulate" * line.startswith("fedling-lab run"))
    summary = json.loads(Path("out/summary.json").read_text())
    assert (summary["rounds"], summary["metrics_source"]) == (ROUNDS, "test")


def test_joining_again_names_the_options_that_it_drops(terminal, job):
    terminal.places["/srv/data"] = str(job.with_name("train.npz"))
    terminal.run(f"fedling enroll {job} barn --out barn.bundle")
    (capped,), (limited,) = (shell_lines(f"docs/{page}.md") for page in ("traffic", "privacy"))
    assert "No longer" not in terminal.run(capped)
    assert "them: --daily-mb.\n" in terminal.run(limited.replace("--", "--monthly-mb 9 --", 1))
    said = terminal.run(capped)
    assert "No longer" not in said and "only in private jobs" in said


@pytest.mark.parametrize(("level", "adder"), [("sample", "300 samples"), ("device", "gateway")])
def test_check_shows_the_noise(level, adder, terminal, job):
    write_model(job.parent, "nn.Linear(24, 3)")
    data, privacy = job.with_name("train.npz"), f"'privacy={{epsilon: 3, level: {level}}}'"
    said = terminal.run(f"fedling check {job} --data {data} --set {privacy}")
    assert re.search(rf"^privacy +for epsilon 3 .* {adder} adds noise of \d", said, re.MULTILINE)


def test_the_compilers_example(terminal):
    write_model(Path(), "nn.Flatten(), nn.Linear(28 * 28, 10)")
    names = snippet("docs/compiler.md")
    assert names["logits"].shape == (32, 10)
    assert names["loss"] > 0


def test_the_owners_loader(tmp_path):
    np.arange(50, dtype="float32").tofile(tmp_path / "a.bin")
    ((x, y),) = snippet("docs/data.md")["load"](tmp_path)
    assert (x.shape, y.tolist()) == ((2, 24), [0, 25])


def test_the_model_that_is_told_its_shape(terminal, job):
    job.with_name("model.py").write_text(blocks("docs/data.md", "python")[1])
    assert "75 parameters" in terminal.run(f"fedling check {job} --set data.classes=[0,1,2]")


def test_the_loss_for_several_labels():
    loss = snippet("docs/training.md")["loss"]
    assert loss(torch.zeros(4, 3), torch.ones(4, 3)) == pytest.approx(np.log(2))


def test_the_study_from_python(terminal, job):
    os.chdir(job.parent)
    Path("study.yaml").write_text("{job: job.yaml, data: train.npz, methods: [pooled]}")
    snippet("docs/study.md")
    assert "pooled" in Path("out/report/study.csv").read_text()


def test_no_snippet_is_left_out():
    """The lab's needs real processes, and runs in tests/real/test_lab.py."""
    run = ["compiler", "data", "data", "lab", "study", "tasks", "training"]
    shown = on_every_page(lambda page: blocks(page, "python"))
    assert [page for page, _ in shown] == [f"docs/{name}.md" for name in run]
