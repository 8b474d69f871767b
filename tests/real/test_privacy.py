"""Privacy from the command line: budgets through restarts and jobs, and the owner's limit."""

import csv

import pytest
from support.jobs import edit, write_model
from support.programs import wait_for


def device_of(programs, job):
    return programs.status(job)["devices"]["a"]


def serve_until(programs, job, error):
    serve = programs.start("fedling", "serve", job)
    wait_for(lambda: error in device_of(programs, job)["last_error"])
    serve.terminate()
    assert serve.wait(20) == 0


@pytest.mark.slow
def test_a_device_keeps_its_accounts_and_its_owners_limit(job, programs):
    programs.join(job, "a")
    join = "fedling-agent", "join", "a.bundle", "--data", job.with_name("train.npz"), "--state", "a"
    programs.run(*join, "--max-epsilon", "3.2")
    assert "only in private jobs, up to epsilon 3.2" in programs.run(*join)
    agent = programs.agent("a")
    serve_until(programs, job, "owner allows only jobs")
    assert device_of(programs, job)["samples"] == 0

    edit(job, "rounds: 6", "rounds: 3\nprivacy: {epsilon: 3, delta: 1.0e-5}")
    assert "adds noise of" in programs.run("fedling", "check", job)
    assert "a new job begins" in programs.run("fedling", "serve", job, "--exit-when-done")
    first = device_of(programs, job)["epsilon"]
    assert 2.98 < first <= 3
    assert f"{first:.3f}" in programs.run("fedling", "status", job)
    programs.run("fedling", "report", job, "--out", "report")
    (row,) = csv.DictReader((programs.folder / "report/devices.csv").open(encoding="utf-8-sig"))
    assert float(row["epsilon"]) == pytest.approx(first)

    agent.kill()
    agent.wait()
    programs.agent("a")
    edit(job, "rounds: 3", "rounds: 4")
    serve_until(programs, job, "budget for this job is spent")

    write_model(job.parent, "nn.Linear(24, 3)")
    programs.run("fedling", "serve", job, "--exit-when-done")
    device = device_of(programs, job)
    assert device["epsilon"] < 2.9
    assert 3.18 < device["epsilon_total"] <= 3.2
    status = programs.run("fedling-agent", "status", "--state", "a")
    assert f"epsilon {device['epsilon_total']:.3f} spent in 2 private jobs" in status

    for file in (programs.folder / "a").glob("privacy.ledger*"):
        file.write_text("damaged")
    assert "ledger is damaged" in programs.run("fedling-agent", "status", "--state", "a")


def test_a_gateway_with_no_budget_left_does_not_start(job, programs):
    edit(job, "rounds: 6", "rounds: 2\nprivacy: {epsilon: 3, level: device}")
    programs.join(job, "a")
    programs.agent("a")
    programs.run("fedling", "serve", job, "--exit-when-done")
    more = "fedling", "serve", job, "--exit-when-done", "--set", "rounds=3"
    assert "budget is spent; raise privacy.epsilon" in programs.run(*more, code=1)
    serve = programs.start("fedling", "serve", job, "--set=rounds=3", "--set=privacy.epsilon=4")
    wait_for(lambda: "round 3: accuracy" in serve.log.read_text())
    serve.kill()
    serve.wait()
    for file in job.parent.glob("state/jobs/job/job.db*"):
        if file.suffix != ".spare":
            file.unlink()
    assert "the job is finished" in programs.run(*more, "--set=privacy.epsilon=4")
    assert 3.98 < device_of(programs, job)["epsilon"] <= 4
