"""What keeps a large fleet and a long job cheap, counted and not timed."""

import numpy as np
import pytest

from coordinator import changes, global_model, history, lineage
from coordinator.aggregate import Factor, combine
from coordinator.changes import Factored, length_in, read_changes
from coordinator.device import Device
from fedling.codec.decode import decode
from fedling.codec.encode import payload_of
from fedling.codec.format import Numbers, code_of
from fedling.codec.tensors import length_of
from fedling.plan.format import TensorSpec

SPECS = [TensorSpec("w", (12, 5, 4), "float32", "weight")]
FEW_BYTES = "bytes_per_round=3000"
"""So few that the small job's matrices travel as singular vectors."""


def factored(left, right, step=0.01):
    head = np.array([code_of(step), *[1] * len(left)])
    return payload_of({"w": Numbers(len(left), head, np.concatenate([left, right], None))}, SPECS)


def drawn(rng, rank, most=200):
    return (rng.integers(-most, most, (rank, side)) for side in (12, 20))


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)

    def counting(*arguments):
        calls.append(None)
        return original.fget(*arguments) if is_property else original(*arguments)

    is_property = isinstance(original, property)
    monkeypatch.setattr(owner, name, property(counting) if is_property else counting)
    return calls


def campaign_of(fleet):
    return fleet.nodes[fleet.coordinator].driver.machine.campaign


def test_factored_updates_have_the_mean_and_lengths_of_decoded_ones():
    rng = np.random.default_rng(0)
    payloads = [factored(*drawn(rng, rng.integers(1, 12)), step=1e-4) for _ in range(100)]
    factors = [Factor(rng.random(), rng.random()) for _ in payloads]
    held = [read_changes(payload, SPECS, ["w"]) for payload in payloads]
    assert all(isinstance(each["w"], Factored) for each in held)
    ours = combine(zip(held, factors, strict=True), SPECS)
    exact = combine(zip((decode(p, SPECS) for p in payloads), factors, strict=True), SPECS)
    assert length_of(ours.weights["w"] - exact.weights["w"]) < 1e-6 * length_of(exact.weights["w"])
    assert ours.lengths == pytest.approx(exact.lengths)


def test_vectors_that_cancel_hide_no_length():
    left, right = drawn(np.random.default_rng(0), 1, most=2**23)
    payload = factored([left[0], left[0]], [right[0], 1 - right[0]], step=1e-6)
    change = read_changes(payload, SPECS, ["w"])["w"]
    assert np.array_equal(change, decode(payload, SPECS)["w"])
    assert length_in(change) > 0


@pytest.mark.parametrize("step", [10, 1e38, 1e60])
def test_vectors_beyond_the_limits_are_left_to_the_check_on_values(step):
    payload = factored(*drawn(np.random.default_rng(0), 2), step)
    assert isinstance(read_changes(payload, SPECS, ["w"])["w"], np.ndarray)


def test_an_update_is_decoded_once_and_holding_it_changes_no_bit(simulate, monkeypatch):
    parsed = counted(monkeypatch, changes, "parse")
    multiplied = counted(monkeypatch, changes.Sum, "_multiply_out")
    fleet = simulate("[{count: 3, steps_per_s: 10}]", FEW_BYTES)
    applied = sum(device.updates_applied for device in fleet.finish().devices.values())
    assert len(parsed) == applied
    assert multiplied

    monkeypatch.setattr(global_model, "MAX_HELD_BYTES", 0)
    again = simulate("[{count: 3, steps_per_s: 10}]", FEW_BYTES)
    again.finish()
    assert len(parsed) == 3 * applied
    assert campaign_of(again).model.lineage.digest == campaign_of(fleet).model.lineage.digest


def test_a_restart_repeats_factored_rounds_to_the_bit(simulate):
    fleet = simulate("[{count: 3, steps_per_s: 10}]", FEW_BYTES)
    fleet.wait_for_round(4)
    before = campaign_of(fleet).model._residual
    fleet.kill(fleet.coordinator)
    fleet.start(fleet.coordinator)
    after = campaign_of(fleet).model._residual
    assert before
    assert all(np.array_equal(before[name], after[name]) for name in before)


def test_the_work_for_a_device_does_not_grow_with_the_fleet(simulate, monkeypatch):
    looks, each = counted(monkeypatch, Device, "problem"), []
    for count in (10, 50):
        looks.clear()
        simulate(f"[{{count: {count}, steps_per_s: 10}}]", "rounds=2").finish()
        each.append(len(looks) / count)
    assert each[1] < 1.25 * each[0]


def test_old_rounds_leave_the_store(simulate, monkeypatch):
    monkeypatch.setattr(history, "KEPT_ROUNDS", 10)
    monkeypatch.setattr(lineage, "KEPT_VERSIONS", 10)
    fleet = simulate("[{count: 2, steps_per_s: 10}]", "rounds=endless", "training.local_steps=2")
    most_rows = []
    for first in (20, 60):
        rows = []
        for number in range(first, first + 20):
            fleet.wait_for_round(number)
            rows.append(len(fleet.nodes[fleet.coordinator].disk.rows))
        most_rows.append(max(rows))
    assert most_rows[1] <= most_rows[0] + 5
