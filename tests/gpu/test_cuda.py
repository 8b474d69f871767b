"""The torch engine on a real GPU. Without one, these skip."""

import copy

import numpy as np
import pytest
import torch
from compiler.oracle import batch_for, compiled, started
from compiler.test_clipping import METHODS, assert_sums, private
from compiler.test_clipping import started as started_privately
from compiler.test_layers import IMAGE_MODELS, SEQUENCE_MODELS
from support.jobs import edit

from fedling.compiler.torch_trainer import TorchTrainer
from fedling.privacy.projection import carriers_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU with CUDA")

MODELS = {
    "batch norm": (IMAGE_MODELS, (2, 8, 9)),
    "residual": (IMAGE_MODELS, (2, 8, 9)),
    "gru": (SEQUENCE_MODELS, (5, 8)),
    "lstm": (SEQUENCE_MODELS, (5, 8)),
    "transformer": (SEQUENCE_MODELS, (5, 8)),
}


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
@pytest.mark.parametrize("name", MODELS)
def test_steps_on_the_gpu_are_the_plans(name, optimizer):
    models, shape = MODELS[name]
    plan, weights = compiled(module := models[name](), shape, optimizer=optimizer)
    (engine := TorchTrainer(plan, module.cuda(), None)).load(weights)
    ours, rng = started(plan, weights), np.random.default_rng(0)
    for seed in range(3):
        batch = *batch_for(plan, 4, seed), 0.01, rng
        assert engine.step(*batch) == pytest.approx(ours.step(*batch), rel=5e-3)
        engine.load(weights | engine.weights(), engine.optimizer_state())


@pytest.mark.parametrize("name", METHODS)
def test_clipped_sums_on_the_gpu_are_the_plans(name):
    build, options = METHODS[name]
    plan, weights = private(module := build(), (1, 8, 8), method=options)
    batch = *batch_for(plan, 11), carriers_of(plan, weights, np.random.default_rng(0))
    engines = None, TorchTrainer(plan, copy.deepcopy(module).cuda(), None)
    ours, theirs = (started_privately(plan, weights, 0, e).clipped_sums(*batch) for e in engines)
    assert_sums(ours, [theirs])


@pytest.mark.parametrize("privacy", ["", "privacy: {epsilon: 8}"])
@pytest.mark.parametrize("limit", [[], ["--memory-mib", "6000"]])
def test_an_agent_trains_a_job_on_the_gpu(job, programs, privacy, limit):
    edit(job, "rounds: 6", f"rounds: 6\ndashboard: {{listen: 'off'}}\n{privacy}")
    programs.run("fedling", "enroll", job, "a", "--out", "a.bundle")
    own = "--data", job.with_name("train.npz"), "--torch-model", job.with_name("model.py"), *limit
    programs.run("fedling-agent", "join", "a.bundle", *own, "--state", "a")
    agent = programs.agent("a")
    programs.run("fedling", "serve", job, "--exit-when-done")
    status = programs.status(job)
    assert status["devices"]["a"]["engine"] == "torch"
    assert "training on cuda" in agent.log.read_text()
    assert status["metrics"]["accuracy"] > 0.9
