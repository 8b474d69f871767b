"""Real agents under a memory limit, on several threads, and in torch."""

import os
import threading
import time

import numpy as np
import pytest
import torch
from support.jobs import MLP, edit, write_model
from support.programs import onnx_accuracy, wait_for
from torch import nn

from edge_agent.discretion import Discretion
from edge_agent.engine import Engine
from edge_agent.pace import Pace
from edge_agent.work import Survey
from edge_agent.workshop import Workshop
from fedling.codec.decode import zeros
from fedling.compiler.compile import compile_module
from fedling.data.shelf import Shelf
from fedling.data.sources import Source
from fedling.plan.format import Recipe, Sample
from fedling.privacy.ledger import Ledger

pytestmark = pytest.mark.slow


def train(programs, job, *join_options):
    """Runs the job on one device, and returns that device's summary and log."""
    programs.run("fedling", "enroll", job, "a", "--out", "a.bundle")
    data = job.with_name("train.npz")
    programs.run("fedling-agent", "join", "a.bundle", "--data", data, "--state", "a", *join_options)
    agent = programs.agent("a")
    programs.run("fedling", "serve", job, "--exit-when-done")
    assert agent.poll() is None
    summary = programs.status(job)
    assert summary["metrics"]["accuracy"] > 0.9
    return summary["devices"]["a"], agent.log.read_text()


def test_a_batch_past_the_memory_limit_is_split_and_both_programs_say_so(job, programs):
    write_model(job.parent, "nn.Linear(24, 8000), nn.Tanh(), nn.Linear(8000, 3)")
    edit(job, "batch_size: 16", "batch_size: 1000")
    edit(job, "rounds: 6", "rounds: 2")
    edit(job, "local_steps: 10", "local_steps: 3")
    device, log = train(programs, job, "--memory-mib", 250)
    assert "cannot train" not in log
    said = f"takes each batch in parts of {device['part_size']}"
    assert said in programs.run("fedling-agent", "status", "--state", "a")
    assert said in programs.run("fedling", "status", job, env=os.environ | {"COLUMNS": "200"})


def test_an_agent_that_restarts_with_too_little_memory_for_its_state_declines(job, programs):
    write_model(job.parent, "nn.Linear(24, 3000), nn.Linear(3000, 3000), nn.Linear(3000, 3)")
    programs.join(job, "a")
    programs.start("fedling", "serve", job, "--set=training.local_steps=1", "--set=rounds=1")
    agent = programs.agent("a")
    wait_for(lambda: programs.status(job)["devices"]["a"]["state"] == "done", 200)
    agent.terminate()
    agent.wait()
    join = "fedling-agent", "join", "a.bundle", "--data", "job/train.npz", "--state", "a"
    tight = "--memory-mib", 200
    assert "1024 MiB" in programs.run(*join, *tight, "--torch-model", "job/model.py", code=1)
    programs.run(*join, *tight)
    agent = programs.agent("a")
    wait_for(lambda: "too little memory" in programs.status(job)["devices"]["a"]["last_error"])
    assert agent.poll() is None


FINE_TUNING = """\
  optimizer: adam
  loss: model.py
fine_tune: {weights: old.pt, train: '4', lora: '2'}
broker:"""


def test_the_torch_engine_fine_tunes_with_the_owners_files(job, programs):
    write_model(job.parent, f"{MLP.replace('3)', '50)')}, nn.ReLU(), nn.Linear(50, 3)")
    model = job.with_name("model.py")
    model.write_text(f"{model.read_text()}\nloss = nn.CrossEntropyLoss(label_smoothing=0.1)\n")
    old = nn.Sequential(nn.Linear(24, 400), nn.ReLU(), nn.Linear(400, 50))
    torch.save(old.state_dict(), job.with_name("old.pt"))
    edit(job, "broker:", FINE_TUNING)
    edit(job, "0.05", "0.01")
    device, _ = train(programs, job, "--torch-model", model, "--torch-loss", f"{model}:loss")
    assert (device["engine"], device["updates_applied"]) == ("torch", 6)
    programs.run("fedling", "export", job, "--out", "model.onnx")
    assert onnx_accuracy(programs.folder / "model.onnx", job.with_name("test.npz")) > 0.9


def test_an_owners_model_that_differs_from_the_jobs_is_not_used(job, programs):
    (folder := programs.folder / "owner").mkdir()
    write_model(folder, MLP.replace("ReLU", "Tanh"))
    device, log = train(programs, job, "--torch-model", "owner/model.py:build")
    assert device["engine"] == "cpu"
    assert "not using torch" in log


class Timed(Engine):
    """Its steps take the given times on a clock of its own."""

    def __init__(self, step_s, losses):
        super().__init__(threads=6)
        self.cuda, self.step_s, self.losses, self.now_s, self.steps = True, step_s, losses, 0.0, 0

    def trainer(self, plan, precision, choice, room_mib):
        self.way = choice.threads if choice.engine == "cpu" else choice.engine
        return self

    def load(self, weights):
        pass

    def step(self, *_):
        self.now_s, self.steps = self.now_s + self.step_s[self.way], self.steps + 1
        return self.losses.get(self.way, 1.0)


@pytest.fixture
def plan():
    recipe = Recipe(Sample((24,), "float32"), "classification", 4, "sgd")
    return compile_module(nn.Linear(24, 3), recipe)[0]


def survey(job, plan, engine, calibration=None):
    shop = Workshop(
        Shelf(job.with_name("cache"), Source(job.with_name("train.npz"))),
        lambda: 999,
        Pace(),
        engine,
        Discretion(Ledger(job.parent)),
        threading.Event(),
    )
    return shop.perform(Survey(plan, zeros(plan.tensors), calibration)).calibration


@pytest.mark.parametrize(
    ("step_s", "losses", "expected"),
    [
        ({1: 10, 2: 9.5, 4: 9, 6: 9, "cuda": 20}, {}, ("cpu", 1)),
        ({1: 10, 2: 6, 4: 4, 6: 3.9, "cuda": 20}, {}, ("cpu", 4)),
        ({1: 10, 2: 6, 4: 4, 6: 2, "cuda": 1}, {}, ("cuda", 1)),
        ({1: 10, 2: 6, 4: 4, 6: 2, "cuda": 1}, {"cuda": np.nan}, ("cpu", 6)),
    ],
)
def test_the_fastest_way_that_gives_the_right_loss_is_kept(
    job, plan, monkeypatch, step_s, losses, expected
):
    engine = Timed(step_s, losses)
    monkeypatch.setattr(time, "monotonic", lambda: engine.now_s)
    found = survey(job, plan, engine)
    assert (found.choice.engine, found.choice.threads) == expected
    assert found.steps_per_s == pytest.approx(1 / step_s[engine.way])
    steps = engine.steps
    assert (survey(job, plan, engine, found), engine.steps) == (found, steps)
    engine.equipment = "another board"
    survey(job, plan, engine, found)
    assert engine.steps > steps


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_cuda_provider_that_does_not_start_leaves_the_processor(job, plan, caplog):
    engine = Engine()
    if engine.cuda:
        pytest.skip("this build of onnxruntime has the provider")
    engine.cuda = True
    assert survey(job, plan, engine).choice.engine == "cpu"
    assert "not using cuda" in caplog.text
