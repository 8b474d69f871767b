"""Devices with valid keys whose updates are sound in form, and wrong in substance."""

from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support.jobs import points, write_model

from coordinator import lineage
from coordinator.defence import MAX_SHARE, MAX_SHARES, most_samples
from coordinator.evidence import contradiction, usual_recalls
from coordinator.intake import Intake
from coordinator.rollback import rolled_back
from fedling.codec.decode import decode
from fedling.codec.encode import encode_exactly
from fedling.errors import FedlingError
from fedling.protocol.messages import Score

TRUSTED = "data.trusted=trusted.npz"


@pytest.fixture
def fleet_of(start_fleet, job):
    np.savez(job.with_name("train.npz"), **points(3000, seed=1))
    np.savez(job.with_name("trusted.npz"), **points(100, seed=3))

    def start(devices, *settings, data=None, **options):
        data, settings = data or job.with_name("train.npz"), ("rounds=16", *settings)
        return start_fleet(job, data, True, devices=devices, settings=settings, **options)

    return start


@pytest.fixture
def tamper(monkeypatch):
    """Changes what d0 sends."""

    def install(scale, patcher=monkeypatch, **claims):
        def accept(self, device, update, now_s):
            if device.name == "d0":
                specs = self._model.lineage.specs
                delta = {
                    n: scale(n, t).astype(t.dtype) for n, t in decode(update.delta, specs).items()
                }
                update = replace(update, delta=encode_exactly(delta, specs), **claims)
            honestly(self, device, update, now_s)

        honestly = Intake._accept
        patcher.setattr(Intake, "_accept", accept)

    return install


def suspects(summary):
    return {name for name, device in summary.devices.items() if device.suspect}


@pytest.mark.parametrize("devices", [3, 6])
@pytest.mark.parametrize(
    "claims", [{"samples": 10**9, "steps": 1, "loss": 99.0}, {"steps": 10**9}], ids=str
)
def test_one_device_cannot_wreck_the_model(fleet_of, tamper, devices, claims):
    tamper(lambda _, change: (-300 * change).clip(-100, 100), **claims)
    summary = fleet_of(devices).finish()
    assert summary.metrics["accuracy"] > 0.95
    assert suspects(summary) == {"d0"}


def test_nor_by_going_back_ten_times_as_far(fleet_of, tamper):
    tamper(lambda _, change: -10 * change)
    assert fleet_of(6).finish().metrics["accuracy"] > 0.95


def test_without_defences_it_can(fleet_of, tamper):
    tamper(lambda _, change: (-300 * change).clip(-100, 100))
    assert fleet_of(6, "defences=none", "rounds=2").finish().metrics["accuracy"] < 0.5


def test_nor_through_its_statistics(fleet_of, tamper, job):
    write_model(job.parent, "nn.Linear(24, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3)")
    tamper(lambda name, change: change + 1e6 * name.endswith("running_mean"))
    assert fleet_of(5).finish().metrics["accuracy"] > 0.95


def test_a_false_count_does_not_spread_wrong_labels(fleet_of, tamper):
    tamper(lambda _, change: change, samples=10**9)
    summary = fleet_of(5, mislabel=["d0"]).finish()
    assert summary.metrics["accuracy"] > 0.95
    assert summary.devices["d0"].counted_samples < 1000


@given(st.lists(st.integers(1, 2**40), min_size=1, max_size=30))
def test_counts_are_capped_no_more_than_their_share_needs(counts):
    limit, cap = MAX_SHARES.get(len(counts), MAX_SHARE), most_samples(dict(enumerate(counts)))
    capped = np.minimum(counts, cap)
    assert capped.max() / capped.sum() == pytest.approx(min(limit, max(counts) / sum(counts)))


def test_a_wrong_minority_is_named_by_its_peers(fleet_of):
    summary = fleet_of(7, mislabel=["d1", "d4"]).finish()
    assert suspects(summary) == {"d1", "d4"}
    assert "of its labels" in summary.devices["d1"].suspect
    assert summary.history[-1].devices["d1"].share < 0.02
    assert summary.held_out["accuracy"] > 0.95


def test_rare_classes_are_no_contradiction():
    def score(**rights):
        counts = {int(key[1]): (20, 20, right) for key, right in rights.items()}
        return Score(1, 20 * len(counts), counts=counts)

    rare, wrong = score(c0=19, c8=0, c9=0), score(c0=0, c1=1)
    usual = usual_recalls([score(c0=19, c1=18)] * 3 + [rare, wrong])
    assert contradiction(rare, usual) is contradiction(score(c8=0), usual) is None
    assert contradiction(wrong, usual) == pytest.approx((0.025, 0.925))


@pytest.mark.parametrize("mapping", ["shared", "own"])
def test_trusted_samples_outvote_a_wrong_majority_through_a_restart(fleet_of, mapping):
    wrong = ["d0", "d1", "d2", "d3"]
    fleet = fleet_of(5, TRUSTED, mislabel=wrong, mapping=mapping)
    fleet.wait_for_round(3)
    fleet.kill(fleet.coordinator)
    fleet.start(fleet.coordinator)
    summary = fleet.finish()
    assert summary.metrics["accuracy"] > 0.95
    assert suspects(summary) == set(wrong)
    assert "data.trusted" in summary.devices["d0"].suspect
    assert summary.devices["d0"].updates_left_out > 12
    assert summary.devices["d4"].updates_applied == 16


def test_without_them_the_majority_wins(fleet_of):
    assert fleet_of(5, mislabel=["d0", "d1", "d2", "d3"]).finish().metrics["accuracy"] < 0.1


@pytest.mark.slow
def test_a_device_whose_labels_are_mended_counts_again(fleet_of):
    fleet = fleet_of(3, TRUSTED, "rounds=endless", mislabel=["d0"])
    fleet.wait_until(suspects)
    np.savez(fleet.scenario.data["d0"], **points(500, seed=4))
    fleet.wait_until(lambda now: not suspects(now))
    assert fleet.wait_for_round(fleet.summary().rounds + 2).history[-1].devices["d0"].share


@pytest.mark.parametrize("settings", [(), (TRUSTED,)], ids=str)
@pytest.mark.slow
def test_a_slow_late_device_with_a_rare_class_is_heard(fleet_of, tmp_path, settings):
    for index in range(5):
        data = points(600, seed=10 + index)
        own = (data["y"] == 2) == (index == 4)
        (folder := tmp_path / f"sites/d{index}").mkdir(parents=True)
        np.savez(folder / "data.npz", x=data["x"][own], y=data["y"][own])
    slow = "{steps_per_s: 1, faults: [{kind: power_cut, at_s: 0, for_s: 20}]}"
    (file := tmp_path / "fleet.yaml").write_text(
        f"devices: [{{count: 4, steps_per_s: 10}}, {slow}]"
    )
    options = {"data": tmp_path / "sites", "split": "folders", "fleet": file}
    summary = fleet_of(None, "rounds=50", *settings, **options).finish()
    assert summary.devices["d4"].updates_left_out == 0
    assert summary.metrics["accuracy"] > 0.95


def test_trusted_samples_serve_a_regression(start_fleet, job, tmp_path):
    write_model(job.parent, "nn.Linear(24, 1)")
    for seed, name in enumerate(["job/test", "job/trusted", "in/a/0", "in/b/0", "in/c/0"]):
        x = np.random.default_rng(seed).normal(size=(200, 24))
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        np.savez(tmp_path / name, x=x, y=x[:, 0] * (-1 if seed > 2 else 1))
    settings = "task=regression", "rounds=20", TRUSTED
    summary = start_fleet(job, tmp_path / "in", True, split="folders", settings=settings).finish()
    assert summary.metrics["rmse"] < 0.1
    assert suspects(summary) == {"b", "c"}


def test_too_few_trusted_samples_are_refused(fleet_of, job):
    np.savez(job.with_name("trusted.npz"), **points(5, seed=3))
    with pytest.raises(FedlingError, match="has 5 usable samples"):
        fleet_of(2, TRUSTED)


def test_slow_wrong_devices_are_judged_as_if_they_had_gone_on(fleet_of, tmp_path):
    (file := tmp_path / "fleet.yaml").write_text(
        "devices: [{count: 4, steps_per_s: 5}, {count: 2, steps_per_s: 40}]"
    )
    wrong, settings = (
        ["d0", "d1", "d2", "d3"],
        ("training.learning_rate=0.01", "training.local_steps=16"),
    )
    summary = fleet_of(None, TRUSTED, "rounds=24", *settings, fleet=file, mislabel=wrong).finish()
    assert min(entry.metrics["accuracy"] for entry in summary.history[5:]) > 0.9
    assert suspects(summary) == set(wrong)


@pytest.mark.parametrize("factor", [1e-3, -300])
def test_one_of_two_devices_neither_freezes_nor_swamps_the_other(fleet_of, tamper, factor):
    tamper(lambda _, change: (factor * change).clip(-100, 100))
    summary = fleet_of(2).finish()
    assert summary.metrics["accuracy"] > 0.95
    assert "d1" not in suspects(summary)


def test_rounds_that_change_nothing_are_still_scored(fleet_of):
    summary = fleet_of(1, "compression=none", "training.learning_rate=1e-30").finish()
    assert summary.history[-1].held_out


@pytest.mark.parametrize("kept_bytes", [10**9, 60_000])
@pytest.mark.slow
def test_a_rollback_is_exact_and_reaches_the_devices(fleet_of, tamper, monkeypatch, kept_bytes):
    monkeypatch.setattr(lineage, "KEPT_BYTES", kept_bytes)
    fleet = fleet_of(3, "rounds=endless", "defences=none", "training.personal_pull=1")
    gateway = fleet.nodes[fleet.coordinator]

    def published():
        return gateway.driver.machine.campaign.model.lineage

    def roll_back(version):
        fleet.kill(fleet.coordinator)
        try:
            gateway.disk.commit(rolled_back(fleet.job_file, gateway.disk.load(), version)[1])
        finally:
            fleet.start(fleet.coordinator)

    fleet.wait_for_round(20)
    good, digest = published().version, published().digest
    with monkeypatch.context() as spoiled:
        tamper(lambda _, t: np.random.default_rng(0).normal(0, 30, t.shape), patcher=spoiled)
        assert fleet.wait_for_round(good + 2).metrics["loss"] > 1
    for _ in range(1 + (kept_bytes > 10**6)):
        roll_back(good)
        assert published().digest == digest
        summary = fleet.wait_for_round(published().version + 4)
        assert min(entry.metrics["accuracy"] for entry in summary.history[-4:-1]) > 0.95
        assert all(device.personal["accuracy"] > 0.9 for device in summary.devices.values())
    with pytest.raises(FedlingError, match="kept are") if kept_bytes < 10**6 else nullcontext():
        roll_back(0)
