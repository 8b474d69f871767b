import numpy as np
import pytest
from support.jobs import edit, write_model

from coordinator.aggregate import Voice, mix_of
from coordinator.device import Device
from coordinator.job import Job
from coordinator.records import DeviceRecord
from coordinator.schedule import round_length_s, share_of
from fedling.machine import Effects

MIXED = "[{steps_per_s: 12}, {steps_per_s: 4}, {steps_per_s: 1}]"
STEPS = "training.local_steps=60"


def steps_in(entry):
    return [device.steps for device in entry.devices.values()]


def test_auto_sizes_the_work_so_that_all_finish_together(simulate):
    summary = simulate(MIXED, STEPS, "data.holdout=0").finish()
    assert [steps_in(entry) for entry in summary.history] == [[60, 20, 5]] * 6
    assert summary.time_s == pytest.approx(6 * 5, rel=0.02)


def test_sync_waits_for_the_slowest(simulate):
    summary = simulate(MIXED, STEPS, "schedule=sync").finish()
    assert [steps_in(entry) for entry in summary.history] == [[60, 60, 60]] * 6
    assert summary.time_s == pytest.approx(6 * 60, rel=0.02)


def test_fedbuff_closes_on_a_full_buffer_and_takes_late_updates(simulate):
    summary = simulate(MIXED, STEPS, "schedule=fedbuff").finish()
    assert [steps_in(entry) for entry in summary.history] == [[60, 60]] * 6
    assert max(d.staleness for entry in summary.history for d in entry.devices.values()) >= 3


def test_a_slow_link_leaves_less_time_for_training(simulate):
    slow = "{steps_per_s: 10, link: {up_kbit_s: 10, down_kbit_s: 10}}"
    summary = simulate(
        f"[{{steps_per_s: 10}}, {slow}]", "training.local_steps=100", "rounds=12"
    ).finish()
    fast_part, slow_part = summary.history[-1].devices.values()
    assert fast_part.steps == 100
    assert 40 < slow_part.steps < 80
    assert slow_part.staleness == 0


def test_a_device_too_slow_for_one_round_delivers_into_a_later_one(simulate):
    summary = simulate("[{steps_per_s: 10, count: 2}, {steps_per_s: 0.3}]", "rounds=20").finish()
    late = [entry.devices["d2"].staleness for entry in summary.history if "d2" in entry.devices]
    assert len(late) >= 3
    assert min(late) >= 2
    assert summary.time_s < 21


def test_a_large_fleet_is_sampled_fairly(simulate):
    fleet = simulate(
        "[{count: 20, steps_per_s: 10}, {count: 10, steps_per_s: 2}]",
        "devices_per_round=6",
        "rounds=40",
    )
    summary = fleet.finish()
    assert {len(entry.devices) for entry in summary.history} == {6}
    for name in fleet.names:
        turns = [0] + [entry.round for entry in summary.history if name in entry.devices] + [41]
        assert max(np.diff(turns)) < 2 * 30 / 6
    slow = sum(summary.devices[name].updates_applied for name in fleet.names[20:])
    assert slow == pytest.approx(40 * 6 / 3, rel=0.1)
    assert len({tuple(entry.devices) for entry in summary.history}) > 30


def test_dead_devices_give_up_their_seats(simulate):
    fleet = simulate("[{count: 12, steps_per_s: 10}]", "devices_per_round=2", "rounds=12")
    fleet.wait_for_round(1)
    for name in fleet.names[2:]:
        fleet.kill(name)
    assert fleet.finish().rounds == 12


def test_a_device_joins_mid_job_and_another_leaves(simulate):
    joiner = "{steps_per_s: 10, faults: [{kind: power_cut, at_s: 0, for_s: 15}]}"
    leaver = "{steps_per_s: 10, faults: [{kind: power_cut, at_round: 12}]}"
    summary = simulate(f"[{{steps_per_s: 10}}, {joiner}, {leaver}]", "rounds=20").finish()
    assert list(summary.history[0].devices) == ["d0", "d2"]
    assert list(summary.history[-1].devices) == ["d0", "d1"]


def test_updates_are_weighed_by_samples_staleness_and_steps():
    updates = {"fresh": Voice(300, 60, 0), "late": Voice(100, 20, 3)}
    sync, auto = (
        mix_of(updates, 5, Job("m.py", 40, schedule=schedule)) for schedule in ("sync", "auto")
    )
    assert [(f.share, f.gain) for f in sync.factors.values()] == [(0.75, 1), (0.125, 1)]
    assert [f.gain for f in auto.factors.values()] == pytest.approx([50 / 60, 50 / 20])
    assert (sync.momentum, auto.momentum) == pytest.approx((0, 0.6 * 0.75))


def test_only_auto_shrinks_its_last_steps():
    def gains(job):
        return [mix_of({"a": Voice(100, 60, 0)}, n, job).factors["a"].gain for n in range(1, 13)]

    assert gains(Job("m.py", 12)) == [1] * 5 + [n / 8 for n in range(7, 0, -1)]
    assert gains(Job("m.py", "endless")) == gains(Job("m.py", 12, schedule="sync")) == [1] * 12


def test_regression_with_adam(start_fleet, job):
    write_model(job.parent, "nn.Linear(24, 1)")
    edit(job, "classification", "regression")
    edit(job, "rounds: 6", "rounds: 30")
    for seed, name in enumerate(["train.npz", "test.npz"]):
        x = np.random.default_rng(seed).normal(size=(400, 24))
        np.savez(job.with_name(name), x=x, y=3 * x[:, 0] - x[:, 1])
    settings = ["training.optimizer=adam", "training.learning_rate=0.02"]
    fleet = start_fleet(job, job.with_name("train.npz"), simulate=True, settings=settings)
    assert fleet.finish().metrics["rmse"] < 0.1


def test_only_a_steadily_slower_device_does_fewer_steps():
    job, speeds = (
        Job("m.py", 40),
        {"lucky": [90, 20, 80], "unlucky": [15, 22, 16], "slow": [5, 4, 5]},
    )
    devices = [Device(name, DeviceRecord(speeds=own), Effects()) for name, own in speeds.items()]
    length_s = round_length_s(job, devices, quorum=2)
    assert [share_of(job, device, length_s).steps for device in devices] == [60, 60, 15]


def test_with_batchnorm_the_last_steps_shrink_on_the_devices(start_fleet, job):
    write_model(job.parent, "nn.Linear(24, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3)")
    (boards := job.with_name("fleet.yaml")).write_text("devices: [{steps_per_s: 5}]")
    options = {"fleet": boards, "settings": ["rounds=16", "training.learning_rate=0.5"]}
    fleet = start_fleet(job, job.with_name("train.npz"), simulate=True, **options)
    rates, gateway = {}, fleet.nodes[fleet.coordinator].driver.machine

    def watch(_):
        tasks = (device.offer.task for device in gateway.devices.values() if device.offer)
        rates.update((task.round, task.learning_rate) for task in tasks)

    fleet.finish(watch)
    assert [rates[n] for n in range(12, 17)] == pytest.approx([0.25, 0.2, 0.15, 0.1, 0.05])


@pytest.mark.parametrize("seats", [2, 4])
def test_a_job_with_a_low_turnout_ends_on_the_mean_of_its_last_models(simulate, seats):
    fleet = simulate("[{count: 4, steps_per_s: 10}]", "rounds=20", f"devices_per_round={seats}")
    fleet.finish()
    lineage = fleet.nodes[fleet.coordinator].driver.machine.campaign.model.lineage
    versions = np.cumsum([lineage.delta(number)["0.weight"] for number in range(21)], 0)
    to_mean, to_last = (np.linalg.norm(versions[20] - versions[n:20].mean(0)) for n in (13, 19))
    assert (to_mean < to_last) == (seats == 2)
