"""What a job puts on the link."""

import pytest
from support.jobs import write_model

from fedling.errors import FedlingError

WIDE = "nn.Linear(24, 600), nn.BatchNorm1d(600), nn.ReLU(), nn.Linear(600, 600), nn.Linear(600, 3)"


@pytest.fixture
def start(start_fleet, job):
    def run(devices, *settings):
        write_model(job.parent, WIDE)
        (fleet := job.with_name("fleet.yaml")).write_text(f"devices: {devices}")
        data = job.with_name("train.npz")
        return start_fleet(job, data, fleet=fleet, simulate=True, settings=settings)

    return run


def round_costs(summary, name):
    """Without the first, which also carries the plan and the first model."""
    return [entry.devices[name] for entry in summary.history if name in entry.devices][2:]


def test_a_whole_job_takes_a_small_part_of_one_model(start):
    summary = start("[{count: 2}]").finish()
    device = summary.devices["d0"]
    assert device.bytes_up + device.bytes_down < 4 * 600 * 600 / 15
    assert summary.metrics["accuracy"] > 0.95


@pytest.mark.parametrize("budget", [5000, 20_000])
def test_a_round_keeps_to_its_budget_and_uses_it(start, budget):
    summary = start("[{count: 2}]", f"bytes_per_round={budget}").finish()
    sizes = [cost.bytes_up + cost.bytes_down for cost in round_costs(summary, "d0")]
    assert 0.7 * budget < min(sizes) <= max(sizes) <= budget
    assert summary.metrics["accuracy"] > 0.95


def test_a_budget_too_small_for_the_model_is_refused(start):
    with pytest.raises(FedlingError, match=r"bytes_per_round is 900.*needs at least 3,"):
        start("[{}]", "bytes_per_round=900")


def test_a_slow_link_sends_less_and_is_on_time(start):
    devices = "[{name: fast, steps_per_s: 4}, {name: slow, steps_per_s: 4, link: {up_kbit_s: 10}}]"
    summary = start(devices, "schedule=sync", "deadline_s=7", "rounds=16").finish()
    fast, slow = (round_costs(summary, name)[-3:] for name in ("fast", "slow"))
    assert [(cost.staleness, cost.bytes_by_kind["resent"]) for cost in slow] == [(0, 0)] * 3
    assert max(cost.bytes_up for cost in slow) < 0.6 * min(cost.bytes_up for cost in fast)


def test_an_idle_agent_is_quiet(simulate):
    fleet = simulate("[{}]", "rounds=1")
    fleet.wait_for_round(1)
    fleet.exit_when_done, radio = False, fleet.radios["d0"]
    fleet.kill(fleet.coordinator)
    fleet.start(fleet.coordinator)
    fleet.run_for(60)
    before = radio.up.carried_bytes + radio.down.carried_bytes
    fleet.run_for(1200)
    assert 0 < (radio.up.carried_bytes + radio.down.carried_bytes - before) / 20 < 100
