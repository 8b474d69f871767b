"""Faults that users of other runtimes reported, on the simulated clock."""

import itertools

import numpy as np
import pytest
from support.jobs import points, write_model

from coordinator import lineage
from edge_agent import assignment
from fedling.machine import LinkChanged


def agent(fleet, name):
    return fleet.nodes[name].driver.machine


def coordinator_model(fleet):
    return fleet.nodes[fleet.coordinator].driver.machine.campaign.model


def task_rounds(summary, name):
    return [e.round - e.devices[name].staleness for e in summary.history if name in e.devices]


def test_a_link_that_drops_between_every_task_and_result(simulate):
    fleet = simulate("[{steps_per_s: 2}]", "rounds=8")
    for number in range(1, 9):
        fleet.wait_until(lambda _, n=number: agent(fleet, "d0").assignment.round == n)
        fleet.cut_link("d0")
        fleet.run_for(20)
        assert "outbox" in fleet.nodes["d0"].disk.rows
        fleet.restore_link("d0")
    assert task_rounds(fleet.finish(), "d0") == list(range(1, 9))


@pytest.mark.parametrize("schedule", ["auto", "sync"])
def test_a_round_closes_at_its_deadline_when_no_further_message_comes(simulate, schedule):
    fleet = simulate("[{count: 2, steps_per_s: 5}]", "deadline_s=30", f"schedule={schedule}")
    fleet.wait_for_round(1)
    fleet.kill("d1")
    first, second, third = fleet.wait_for_round(3).history
    assert second.time_s - first.time_s == pytest.approx(30, abs=0.01)
    assert list(second.devices) == ["d0"]
    assert third.time_s - second.time_s < 3


@pytest.mark.slow
def test_the_coordinator_is_killed_at_each_of_its_writes(simulate):
    def run(write, moment):
        fleet = simulate("[{count: 2, steps_per_s: 10}]", "rounds=3", "schedule=sync", "quorum=2")
        node, writes = fleet.nodes[fleet.coordinator], itertools.count()
        commit = node.disk.commit

        def doomed(changes):
            node.disk.cut_power = moment if next(writes) == write else None
            commit(changes)

        node.disk.commit = doomed
        summary = fleet.finish(lambda _: fleet.start(fleet.coordinator))
        assert [len(entry.metrics) for entry in summary.history] == [3, 3, 3]
        assert all(entry.held_out for entry in summary.history[:-1])
        return coordinator_model(fleet).lineage.digest, next(writes)

    undisturbed, writes = run(None, None)
    assert writes > 10
    for write, moment in itertools.product(range(writes), ["before", "after"]):
        assert run(write, moment)[0] == undisturbed, (write, moment)


@pytest.mark.slow
def test_a_device_whose_version_was_discarded_catches_up(simulate, monkeypatch):
    monkeypatch.setattr(lineage, "KEPT_VERSIONS", 5)
    fleet = simulate("[{count: 3, steps_per_s: 10}]", "rounds=110")
    fleet.wait_for_round(2)
    fleet.cut_link("d2")
    fleet.wait_for_round(60)
    assert (
        coordinator_model(fleet).lineage.number_of(agent(fleet, "d2").holdings.replica.digest)
        is None
    )
    fleet.restore_link("d2")
    summary = fleet.finish()
    assert 110 in task_rounds(summary, "d2")
    assert agent(fleet, "d2").holdings.replica.digest == coordinator_model(fleet).lineage.digest


def test_a_short_absence_costs_the_missed_deltas_and_no_snapshot(simulate):
    fleet = simulate("[{count: 3, steps_per_s: 10}]", "rounds=7")
    fleet.wait_for_round(2)
    fleet.kill("d2")
    fleet.wait_for_round(6)
    fleet.start("d2")
    devices = fleet.finish().devices
    assert devices["d2"].state == "done"
    assert devices["d2"].bytes_down < 1.1 * devices["d0"].bytes_down


def test_when_every_device_fails_status_says_why_and_training_resumes(simulate):
    fleet = simulate("[{count: 2, steps_per_s: 10}]", "rounds=10")
    fleet.wait_for_round(2)
    fleet.kill("d0")
    fleet.scenario.data["d1"].write_bytes(b"")
    stalled = fleet.wait_until(lambda now: now.state == "stalled" and "d0: overdue" in now.reason)
    assert "d1: " in stalled.reason
    assert "not a readable .npz file" in stalled.reason
    fleet.run_for(600)
    assert fleet.summary().rounds == stalled.rounds
    np.savez(fleet.scenario.data["d1"], **points(50, seed=5))
    fleet.start("d0")
    assert fleet.finish().rounds == 10


def test_training_that_diverges_changes_nothing_and_says_so(simulate):
    fleet = simulate("[{count: 2, steps_per_s: 10}]", "training.learning_rate=1e5")
    summary = fleet.wait_until(lambda now: now.state == "stalled")
    assert summary.rounds == 0
    assert "lower training.learning_rate" in summary.reason


def test_state_stays_bounded_through_aborted_transfers_and_a_full_disk(simulate, monkeypatch):
    monkeypatch.setattr(lineage, "KEPT_VERSIONS", 50)
    monkeypatch.setattr(lineage, "KEPT_BYTES", 0)
    settings = (
        "rounds=endless",
        "data.test=",
        "compression=none",
        "schedule=fedbuff",
        "training.local_steps=1",
    )
    devices = "[{steps_per_s: 2}, {steps_per_s: 2, link: {up_kbit_s: 200, down_kbit_s: 200}}]"
    fleet = simulate(devices, *settings)
    model_bytes, partial_rows = 4 * 11_203, 0
    while fleet.summary(history=False).rounds < 500:
        fleet.run_for(2.5)
        for node in fleet.nodes.values():
            rows = node.disk.load()
            assert sum(map(len, rows.values())) < 9 * model_bytes
            assert len(rows) < 110
            partial_rows += any(key.startswith(("upload/", "download/")) for key in rows)
        fleet.cut_link("d1")
        fleet.restore_link("d1")
    assert partial_rows > 10

    fleet.fill_disk("d0")
    fleet.wait_until(lambda now: "disk is full" in now.devices["d0"].last_error)
    fleet.fill_disk(fleet.coordinator)
    frozen = fleet.summary().rounds
    fleet.run_for(100)
    assert fleet.summary().rounds == frozen
    assert "disk is full" in fleet.nodes[fleet.coordinator].notes[-1]
    fleet.free_disk("d0")
    fleet.free_disk(fleet.coordinator)
    fleet.wait_until(lambda now: now.rounds > frozen + 5 and not now.devices["d0"].last_error)


@pytest.mark.parametrize("victim", ["d0", "_coordinator"])
@pytest.mark.parametrize("direction", ["up", "down"])
def test_a_transfer_resumes_after_a_restart(simulate, victim, direction):
    def bytes_moved(restart):
        fleet = simulate("[{steps_per_s: 10, link: radio}]", "rounds=1", "compression=none")
        wire, before = getattr(fleet.radios["d0"], direction), 0
        if restart:
            fleet.wait_until(lambda _: wire.carried_bytes > 30_000)
            fleet.kill(victim)
            before = wire.carried_bytes * (victim == "d0")
            fleet.start(victim)
        fleet.wait_for_round(1)
        return before + wire.carried_bytes

    assert bytes_moved(restart=True) < bytes_moved(restart=False) + 15_000


def test_a_power_cut_mid_round_costs_one_slice_and_changes_nothing(simulate):
    def run(cut):
        fleet = simulate("[{steps_per_s: 0.1}]", "rounds=1")
        if cut:
            fleet.run_for(85)
            fleet.cut_link("d0")
            fleet.kill("d0")
            fleet.start("d0")
            fleet.run_for(50)
            assert "outbox" in fleet.nodes["d0"].disk.rows
            fleet.restore_link("d0")
        fleet.finish()
        return coordinator_model(fleet).lineage.digest

    assert run(cut=True) == run(cut=False)


def test_an_agent_past_its_write_allowance_writes_little(simulate, monkeypatch):
    monkeypatch.setattr(assignment, "BULK_BURST_BYTES", 100_000)
    monkeypatch.setattr(assignment, "BULK_BYTES_PER_S", 1000)
    fleet = simulate("[{steps_per_s: 10}]", "rounds=100")
    fleet.finish()
    model_bytes = 4 * 11_203
    assert fleet.nodes["d0"].disk.written_bytes < 100 * model_bytes / 3


def test_batch_norm_keeps_its_counter_and_a_positive_variance(start_fleet, job):
    write_model(job.parent, "nn.Linear(24, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3)")
    data = job.with_name("train.npz")
    fleet = start_fleet(job, data, fleet="field", simulate=True, settings=["rounds=30"])
    assert fleet.finish().metrics["accuracy"] > 0.95
    weights = coordinator_model(fleet).lineage.weights
    counter = weights["1.num_batches_tracked"]
    assert (counter.shape, counter.dtype) == ((), np.int64)
    assert 30 <= counter <= 300
    assert weights["1.running_var"].min() > 0


def test_a_status_that_crosses_a_receipt_costs_no_time(simulate):
    fleet = simulate("[{steps_per_s: 10, link: {delay_ms: 1000}}]", "rounds=3")
    fleet.wait_for_round(1)
    fleet.wait_until(lambda _: "outbox" in fleet.nodes["d0"].disk.rows)
    fleet.nodes["d0"].feed(LinkChanged(up=True))
    assert fleet.finish().time_s < 30


@pytest.mark.slow
def test_a_slow_device_that_keeps_reconnecting_still_trains(simulate):
    link = "{up_kbit_s: 10, down_kbit_s: 10, outages: {up_s: 8, down_s: 1}}"
    fleet = simulate(
        f"[{{count: 2, steps_per_s: 10}}, {{steps_per_s: 10, link: {link}}}]",
        "rounds=endless",
        "data.test=",
    )
    fleet.run_for(300)
    assert fleet.summary().devices["d2"].updates_applied >= 3


def test_a_saved_plan_that_no_longer_opens_is_fetched_again(simulate):
    fleet = simulate("[{steps_per_s: 1}]", "rounds=3")
    fleet.wait_for_round(1)
    fleet.run_for(6)
    fleet.kill("d0")
    fleet.nodes["d0"].disk.rows["plan"] = b"of another version"
    fleet.start("d0")
    assert fleet.finish().devices["d0"].updates_applied == 3


def test_without_a_test_set_one_misshapen_device_stops_nobody(start_fleet, job):
    for name, width in (("a", 23), ("b", 24)):
        (folder := job.parent / "sites" / name).mkdir(parents=True)
        data = points(50, seed=1)
        np.savez(folder / "data.npz", x=data["x"][:, :width], y=data["y"])
    fleet = start_fleet(
        job, job.parent / "sites", split="folders", simulate=True, settings=["data.test="]
    )
    devices = fleet.finish().devices
    assert (devices["a"].updates_applied, devices["b"].updates_applied) == (0, 6)
    assert "(23,)" in devices["a"].last_error
