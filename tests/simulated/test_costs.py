"""What the coordinator shows of each device's costs and doings."""

import pytest

from coordinator.summary import read_timeline
from fedling.packing import unpack
from fleet_lab.simulation.radio import Chaos


def spans(fleet, name, activity):
    timeline = read_timeline(fleet.nodes[fleet.coordinator].disk.rows)
    return [(s.start_s, s.end_s) for s in timeline if (s.device, s.activity) == (name, activity)]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("overheat", "hot"), ("under_voltage", "under-volted"), ("low_battery", "battery")],
)
def test_rounds_go_on_without_waiting_for_a_paused_device(simulate, fault, reason):
    faults = f"[{{kind: {fault}, at_round: 2, for_s: 20}}]"
    devices = f"[{{count: 2, steps_per_s: 10}}, {{name: poor, steps_per_s: 10, faults: {faults}}}]"
    fleet = simulate(devices, "rounds=45", "schedule=sync")
    state = fleet.wait_for_round(10).devices["poor"].state
    assert (state.startswith("paused"), reason in state) == (True, True)
    summary = fleet.finish()
    assert summary.time_s < 45 * 1.1
    assert 12 <= summary.devices["poor"].updates_applied <= 17
    ((start_s, end_s),) = spans(fleet, "poor", "paused")
    assert end_s - start_s == pytest.approx(31, abs=1.5)


def test_time_offline_is_shown_and_billed_once(simulate):
    devices = "[{name: a, board: pi4, steps_per_s: 2}, {name: b, board: pi4, steps_per_s: 2}]"
    fleet = simulate(devices, "rounds=30")
    fleet.wait_for_round(2)
    fleet.run_for(1)
    fleet.cut_link("b")
    fleet.run_for(60)
    assert fleet.summary().devices["b"].state in ("offline", "overdue")
    fleet.restore_link("b")
    summary = fleet.finish()
    ((start_s, end_s),) = spans(fleet, "b", "offline")
    assert (start_s, end_s > 71) == (pytest.approx(15, abs=1), True)
    a, b = summary.devices.values()
    assert b.energy_by_kind_j["idle"] == pytest.approx(a.energy_by_kind_j["idle"], rel=0.01)
    share = b.energy_by_kind_j["training"] / a.energy_by_kind_j["training"]
    assert share == pytest.approx(b.updates_applied / a.updates_applied, rel=0.06)
    logged = sum(entry.devices["b"].energy_j for entry in summary.history if "b" in entry.devices)
    assert logged == pytest.approx(b.energy_j, rel=0.01)


def test_lost_messages_count_as_resent_and_not_as_updates(simulate):
    kinds = []
    for loss in (0, 0.2):
        fleet = simulate("[{}]", "compression=none")
        fleet.chaos = Chaos(loss)
        kinds.append(fleet.finish().devices["d0"].bytes_by_kind)
    clean, lossy = kinds
    assert (clean["resent"], lossy["resent"] > 10_000) == (0, True)
    for kind, copies in (("update", 6), ("model", 7)):
        assert clean[kind] == pytest.approx(lossy[kind], rel=0.01)
        assert 0.7 < clean[kind] / (copies * 4 * 11_203) < 1
    assert 0 < clean["control"] < 0.02 * clean["model"]


@pytest.mark.parametrize(
    ("laggard", "why"),
    [
        ("steps_per_s: 2", "it does 2.0 steps a second"),
        ("steps_per_s: 10, link: {up_kbit_s: 10}", "its link"),
    ],
)
def test_the_device_that_holds_the_job_back_is_named_with_the_cause(simulate, laggard, why):
    summary = simulate(
        f"[{{count: 3, steps_per_s: 10}}, {{name: last, {laggard}}}]", "schedule=sync"
    ).finish()
    ((name, reason),) = summary.held_back_by.items()
    assert (name, why in reason) == ("last", True)
    assert 0.5 * summary.time_s < summary.devices["last"].delay_s < summary.time_s


def test_a_stall_is_blamed_on_the_device_that_was_off(simulate):
    off = "{name: off, steps_per_s: 5, faults: [{kind: power_cut, at_round: 2, for_s: 30}]}"
    summary = simulate(f"[{{steps_per_s: 10}}, {off}]", "quorum=2").finish()
    assert list(summary.held_back_by) == ["off"]
    assert "it was offline for" in summary.held_back_by["off"]
    assert summary.devices["off"].delay_s == pytest.approx(30, abs=3)


def test_a_long_pause_is_saved_on_both_ends_as_it_goes_on(simulate):
    hot = "{name: hot, steps_per_s: 10, faults: [{kind: overheat, at_round: 1}]}"
    fleet = simulate(f"[{{steps_per_s: 10}}, {hot}]", "quorum=2")
    fleet.tick_s = 5
    fleet.run_for(4000)
    device = fleet.summary().devices["hot"]
    assert (device.delay_s, spans(fleet, "hot", "paused")[-1][1]) == pytest.approx(
        (4000, 4000), abs=80
    )
    assert device.energy_j == pytest.approx(
        4000 * fleet.scenario.devices[1].profile.idle_w, rel=0.06
    )
    assert unpack(fleet.nodes["hot"].disk.rows["spending"], dict)["clock_s"] > 3600
