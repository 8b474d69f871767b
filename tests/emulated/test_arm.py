"""A real aarch64 agent trains with a native coordinator, and ends with the very same model."""

from functools import partial
from pathlib import Path

import onnx
import pytest
from support.emulation import ARM_CORES, start_arm_agent
from support.jobs import FEATURES, edit, points, write_model
from support.kernels import assert_uses_integers
from support.programs import wait_for

from fedling.compiler.compile import compile_module
from fedling.compiler.loading import load_module
from fedling.plan.format import Recipe, Sample

pytestmark = pytest.mark.slow

CNN = """
    nn.Unflatten(1, (1, 4, 6)), nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(),
    nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2),
    nn.Flatten(), nn.Linear(192, 256), nn.ReLU(), nn.Linear(256, 3)
"""
# The model has 60,000 weights, which take about four bits each unless they are factorized.
LOW_RANK_UPDATE_BYTES = 10_000
ROUNDS = 3
# It has the fewest instructions, so what runs on it runs on the others.
USUAL_CORE = "cortex-a53"


def test_the_model_is_large_enough_for_integer_kernels(job):
    write_model(job.parent, CNN)
    module = load_module(job.with_name("model.py"), "build", seed=0)
    recipe = Recipe(Sample((FEATURES,), "float32"), "classification", 16, "sgd")
    assert_uses_integers(*compile_module(module, recipe), **points(16, seed=0))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("core", ARM_CORES)
def test_an_arm_agent_trains_and_holds_the_coordinators_model(job, programs, core, request):
    if core != USUAL_CORE and not request.config.getoption("--all-cores", default=False):
        pytest.skip("runs in `make test-long`")
    write_model(job.parent, CNN)
    edit(job, "rounds: 6", f"rounds: {ROUNDS}")
    programs.join(job, "pi")
    agent = start_arm_agent(programs, core, "pi")

    def settled(serve):
        assert (agent.poll(), serve.poll()) == (None, None)
        assert "cannot train" not in agent.log.read_text()
        status = f"round {ROUNDS}:" in serve.log.read_text() and programs.status(job)
        return status and status["devices"]["pi"]["state"] == "done" and status

    # Another seed makes another job, so each step has to learn from the start.
    for seed, precision in enumerate(["int8", "float32"]):
        settings = f"--set=training.precision={precision}", f"--set=seed={seed}"
        serve = programs.start("fedling", "serve", job, *settings)
        status = wait_for(partial(settled, serve), timeout_s=400)
        serve.terminate()
        serve.wait(60)
        device = status["devices"]["pi"]
        assert (device["precision"], device["updates_applied"]) == (precision, ROUNDS)
        assert status["metrics"]["accuracy"] > 0.9
        sent = [entry["devices"]["pi"]["bytes_up"] for entry in status["history"]]
        assert min(sent) < LOW_RANK_UPDATE_BYTES

        programs.run("fedling", "export", job, "--out", "model.onnx")
        metadata = onnx.load(programs.folder / "model.onnx").metadata_props
        (digest,) = (entry.value for entry in metadata if entry.key == "digest")
        held = programs.run("fedling-agent", "status", "--state", "pi")
        assert f"version {ROUNDS}, digest {digest}" in held
    assert "aarch64-linux-gnu" in Path(f"/proc/{agent.pid}/maps").read_text()
