"""Real agents with sensors, and with an owner's wishes."""

import time

import pytest
from support.programs import wait_for

pytestmark = pytest.mark.slow


def test_an_outside_meter_is_used_and_a_spent_budget_holds_through_a_restart(programs, job):
    programs.run("fedling", "enroll", job, "a", "--out", "a.bundle")
    join = "fedling-agent", "join", "a.bundle", "--data", "job/train.npz", "--state", "a"
    assert "must print watts" in programs.run(*join, "--power-command", "date", code=1)
    (meter := programs.folder / "watts").write_text("5")
    programs.run(*join, "--power-command", f"cat {meter}", "--daily-wh", 0.04)
    programs.start(
        "fedling", "serve", job, "--set=rounds=endless", "--set=training.local_steps=500"
    )
    began_s, agent = time.monotonic(), programs.agent("a")
    wait_for(lambda: "round 1:" in agent.log.read_text())
    meter.write_text("50")

    def device():
        return programs.status(job)["devices"]["a"]

    wait_for(lambda: "budget is spent" in device()["state"])
    assert device()["energy_source"] != "estimated"
    assert (
        144
        <= device()["energy_above_idle_j"]
        < device()["energy_j"]
        < 50 * (time.monotonic() - began_s)
    )
    agent.kill()
    agent.wait()
    agent = programs.agent("a")
    wait_for(lambda: "connected" in agent.log.read_text())
    assert "paused: its daily energy budget" in programs.run(
        "fedling-agent", "status", "--state", "a"
    )
    assert "steps" not in agent.log.read_text()


def test_an_emulated_board_feeds_the_readers_and_pauses_when_hot(start_fleet, job):
    (boards := job.with_name("fleet.yaml")).write_text("devices: [{board: pi4, steps_per_s: 20}]")
    fleet = start_fleet(job, job.with_name("train.npz"), fleet=boards, settings=["rounds=endless"])
    first, last = fleet.wait_for_round(14).history[3::10][:2]
    spent = [entry.devices["d0"] for entry in fleet.summary().history[first.round : last.round]]
    watts = sum(each.energy_j for each in spent) / (last.time_s - first.time_s)
    pi = fleet.scenario.devices[0].board
    assert watts == pytest.approx(pi.idle_w + pi.core_w, rel=0.3)
    fleet.set_fault("d0", "overheat", True)
    device = fleet.wait_until(lambda now: now.devices["d0"].state == "paused: it is hot").devices[
        "d0"
    ]
    assert (device.temperature_c, device.energy_source) == (100, "estimated")
    assert device.energy_by_kind_j["training"] > device.energy_by_kind_j["coding"] > 0
