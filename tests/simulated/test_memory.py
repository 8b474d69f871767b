"""Fleets whose devices cannot all hold the same plan."""

import os

import numpy as np
import pytest
from support.jobs import MLP, edit, write_model

from coordinator.aggregate import Voice, combine, mix_of
from coordinator.device import Device
from coordinator.editions import Editions, Setup
from coordinator.job import Job
from coordinator.job_file import JobFile
from coordinator.records import SETUP_KEY, DeviceRecord
from coordinator.workshop import Workshop
from edge_agent.engine import Engine
from fedling.codec.decode import decode
from fedling.codec.encode import encode
from fedling.errors import OUT_OF_MEMORY
from fedling.machine import Effects
from fedling.packing import unpack
from fedling.plan.format import TensorSpec
from fedling.plan.memory import need_mib
from fedling.plan.runtime import PlanError
from fedling.protocol.messages import Profile
from fedling.protocol.signed_plan import open_plan, verifying_key

HEAVY = "nn.Linear(24, 1500), nn.ReLU(), nn.Linear(1500, 1500), nn.ReLU(), nn.Linear(1500, 3)"
LONG = "nn.Unflatten(1, (1, 24)), nn.Conv1d(1, 300, 3), nn.Tanh(), nn.Flatten(), nn.Linear(6600, 3)"
CONVOLUTIONS = LONG.replace(
    "nn.Flatten(), nn.Linear(6600", "nn.Conv1d(300, 50, 9), nn.Flatten(), nn.Linear(700"
)
KEY = bytes(32)


@pytest.fixture
def start(start_fleet, job):
    def run(layers, devices, *settings):
        write_model(job.parent, layers)
        (fleet := job.with_name("fleet.yaml")).write_text(f"devices: {devices}")
        data = job.with_name("train.npz")
        return start_fleet(job, data, fleet=fleet, simulate=True, settings=settings)

    return run


def test_a_small_device_trains_the_last_layers_beside_one_that_trains_all(start):
    fleet = start(HEAVY, "[{name: large}, {name: small, memory_mib: 230}]", "rounds=3")
    fleet.wait_for_round(1)
    fleet.kill(fleet.coordinator)
    fleet.start(fleet.coordinator)
    summary = fleet.finish()
    large, small = summary.devices["large"], summary.devices["small"]
    assert (large.frozen_layers, small.frozen_layers) == (0, 2)
    assert (large.updates_applied, small.updates_applied) == (3, 3)
    assert small.bytes_up < large.bytes_up / 3
    assert summary.metrics["accuracy"] > 0.95
    assert sum("first 2 layers" in note for note in fleet.nodes["small"].notes) == 1


def test_a_split_batch_learns_what_a_whole_one_does(start):
    settings = "training.batch_size=900", "training.precision=float32", "compression=none"
    split, whole = (
        start(LONG, f"[{{memory_mib: {mib}}}]", *settings, "rounds=1").finish()
        for mib in (200, 2000)
    )
    assert (split.devices["d0"].part_size < 300, whole.devices["d0"].part_size) == (True, None)
    assert split.metrics == pytest.approx(whole.metrics, rel=1e-3)


def test_a_device_gets_only_the_variants_that_it_has_room_for(job):
    write_model(job.parent, CONVOLUTIONS)
    workshop = Workshop(JobFile.read(job, settings=["training.batch_size=200"]), KEY, os.urandom)
    setup = unpack(workshop.prepare(workshop.test_sample)[SETUP_KEY], Setup)
    editions, needs = Editions(setup, {}, effects := Effects()), {}
    for precision in setup.plan.steps:
        needs[precision] = need_mib(setup.plan, precision)

    def variants(room_mib):
        device = Device("d", DeviceRecord(Profile("", True, room_mib=room_mib)), effects)
        editions.for_device(device)
        for work in effects.take().work:
            editions.on_economized(workshop.perform(work))
        return set(open_plan(editions.for_device(device).signed_plan, verifying_key(KEY)).steps)

    assert variants(max(needs.values())) == {"int8", "float32"}
    assert variants(max(needs.values()) - 1) == {min(needs, key=needs.get)}


def test_a_device_that_cannot_fit_declines_before_it_fetches_the_model(start):
    wide = HEAVY.replace("1500", "2500")
    summary = start(wide, "[{name: large}, {name: small, memory_mib: 200}]", "rounds=2").finish()
    small = summary.devices["small"]
    assert "too little memory: the plan needs" in small.last_error
    assert (small.updates_applied, summary.rounds) == (0, 2)
    assert small.bytes_down < 20_000


def test_a_plan_that_proves_too_large_is_exchanged_for_a_smaller_one(start, monkeypatch):
    def trainer(engine, plan, *rest, real=Engine.trainer):
        if plan.part_size > 100:
            raise PlanError(OUT_OF_MEMORY)
        return real(engine, plan, *rest)

    monkeypatch.setattr(Engine, "trainer", trainer)
    device = start(LONG, "[{}]", "training.batch_size=300", "rounds=2").finish().devices["d0"]
    assert (device.part_size <= 100, device.updates_applied, device.last_error) == (True, 2, "")


def test_an_edited_model_is_not_compiled_into_the_running_job(start, job):
    fleet = start(HEAVY, "[{name: large}, {name: small, memory_mib: 230}]", "rounds=1")
    edit(job.with_name("model.py"), "ReLU", "Tanh")
    small = fleet.finish().devices["small"]
    assert (small.updates_applied, "files have changed" in small.last_error) == (0, True)


def test_a_passing_shortage_of_memory_is_forgotten(start, monkeypatch):
    def trainer(*_):
        raise MemoryError

    with monkeypatch.context() as shortage:
        shortage.setattr(Engine, "trainer", trainer)
        fleet = start(MLP, "[{steps_per_s: 0.1}]", "rounds=endless")
        fleet.wait_until(lambda now: now.devices["d0"].room_mib == 0)
    fleet.tick_s = 30
    device = fleet.wait_for_round(1, timeout_s=4000).devices["d0"]
    assert (device.part_size, device.frozen_layers) == (None, 0)


def test_status_says_when_no_device_trains_a_layer_of_a_lazy_model(start):
    summary = start(HEAVY.replace("Linear(1500,", "LazyLinear("), "[{memory_mib: 230}]").finish()
    assert summary.reason == "no device has the memory to train the first 2 of the layers"


def test_a_tensors_step_is_the_mean_over_those_who_trained_it():
    specs = [TensorSpec(name, (2,), "float32", "weight") for name in ("early", "still", "late")]
    changes = {
        "whole": {"early": 4, "still": 4, "late": 4},
        "partial": {"still": 0, "late": 8},
    }
    samples = {"whole": 100, "partial": 300}
    updates = {n: Voice(count, 5, 0) for n, count in samples.items()}
    mix, deltas = mix_of(updates, 1, Job("m", 1, schedule="sync")), []
    for name, factor in mix.factors.items():
        delta = {key: np.full(2, value, np.float32) for key, value in changes[name].items()}
        deltas.append((decode(encode(delta, specs, 1000)[0], specs), factor))
    step = {name: tensor[0] for name, tensor in combine(deltas, specs).weights.items()}
    assert step == pytest.approx({"early": 4, "still": 1, "late": 7})
