"""Private jobs: what they spend, and that nothing else tells of a sample."""

import math
from functools import partial

import numpy as np
import pytest
from msgspec import to_builtins
from msgspec.structs import replace
from scipy.stats import beta
from support.data import write_log, write_photos
from support.jobs import points, write_model

from coordinator.gate import Gate
from coordinator.global_model import GlobalModel
from coordinator.job_file import JobFile
from coordinator.summary import summarize
from edge_agent.discretion import WITHHELD
from fedling.codec.decode import decode
from fedling.codec.tensors import length_of
from fedling.config import ConfigError
from fedling.errors import FedlingError
from fedling.privacy.accountant import cost_of, epsilon_of
from fedling.privacy.ledger import total_cost
from fedling.protocol.messages import Status, Usage

PRIVATE = "privacy.epsilon=3"
BY_DEVICE = "privacy.epsilon=30", "privacy.level=device", "privacy.clip_norm=0.5"


@pytest.fixture
def start(start_fleet, job, tmp_path):
    np.savez(job.with_name("train.npz"), **points(3000, seed=1))

    def run(*settings, fleet="[{count: 3, steps_per_s: 10}]", data=None, **options):
        (file := tmp_path / "fleet.yaml").write_text(f"devices: {fleet}")
        data = data or job.with_name("train.npz")
        return start_fleet(job, data, fleet=file, simulate=True, settings=settings, **options)

    return run


@pytest.fixture
def heard(monkeypatch):
    """Every status and update, as the coordinator reads it."""
    messages, receive, accept = [], Gate.receive, GlobalModel.accept

    def on_request(self, *arguments):
        if isinstance(request := receive(self, *arguments), Status):
            messages.append(request)
        return request

    def on_update(self, name, update, delta):
        messages.append(update)
        accept(self, name, update, delta)

    monkeypatch.setattr(Gate, "receive", on_request)
    monkeypatch.setattr(GlobalModel, "accept", on_update)
    return messages


def in_ledger(fleet, name):
    return epsilon_of(total_cost(fleet.ledger(name).accounts()), 1e-5)


def machine_of(fleet):
    return fleet.nodes[fleet.coordinator].driver.machine


@pytest.mark.parametrize("more", [(), ("privacy.rank=4", "privacy.sparsity=0.3")])
def test_uneven_devices_learn_and_use_nearly_all_of_their_budgets(start, more):
    devices = "[{count: 2, steps_per_s: 10}, {name: slow, steps_per_s: 3}]"
    summary = (fleet := start(PRIVATE, *more, fleet=devices)).finish()
    assert summary.metrics["accuracy"] > 0.9
    assert len({part.steps for entry in summary.history for part in entry.devices.values()}) > 1
    for name, device in summary.devices.items():
        assert 2.9 < device.epsilon == in_ledger(fleet, name) <= 3
        assert not device.last_error


def test_every_update_is_paid_for_through_outages_and_power_cuts(start, heard, monkeypatch):
    monkeypatch.setattr("edge_agent.training.SLICE_S", 0.25)
    fleet, rng = start(PRIVATE, "rounds=12"), np.random.default_rng(0)
    while not fleet.done:
        name, kind = rng.choice(fleet.names), rng.choice(["power_cut", "link_down", "full_disk"])
        fleet.set_fault(name, kind, True)
        fleet.run_for(rng.uniform(0, 2))
        fleet.set_fault(name, kind, False)
        fleet.run_for(rng.uniform(0, 2))
        for name, device in fleet.summary(history=False).devices.items():
            paid = sum(account.tasks for account in fleet.ledger(name).accounts().values())
            assert device.updates_applied <= paid
            assert device.epsilon <= in_ledger(fleet, name) <= 3
    assert fleet.summary().metrics["accuracy"] > 0.9


def test_a_device_whose_ledger_is_damaged_stops_and_the_rest_go_on(start):
    (fleet := start(PRIVATE)).wait_for_round(2)
    before = fleet.summary().devices["d0"].updates_applied
    for file in (fleet.scenario.folder / "devices/d0").glob("privacy.ledger*"):
        file.write_bytes(b"\0" * 100)
    device = fleet.finish().devices["d0"]
    assert "ledger is damaged" in device.last_error
    assert device.updates_applied <= before + 1


def told(messages):
    """Less what is noisy and paid for, and the clock and meter readings."""
    profiles = [m.profile for m in messages if isinstance(m, Status) and m.profile]
    updates = [m for m in messages if not isinstance(m, Status)]
    blank = partial(replace, model=b"", samples=1, delta=b"", usage=Usage())
    records = [*(replace(each, spending=None) for each in profiles), *map(blank, updates)]
    return {repr(to_builtins(record)) for record in records}


def arrays(folder, secret):
    data = points(200 + 17 * secret, seed=secret)
    if secret:
        data["x"][0], data["x"][1], data["y"][2] = np.nan, 1e30, 7
    folder.mkdir(parents=True)
    np.savez(folder / "a.npz", **data)
    if secret:
        (folder / "secret.npz").write_text("damaged")
    return ("data.test=",)


def table(folder, secret):
    def log(file, seed, names):
        level = np.random.default_rng(seed).normal(100 * seed, 5, 200).round(1).tolist()
        return write_log(file, {"level": [*level, "n/a"], "state": np.resize(names, 201)})

    log(folder / "a.csv", secret, ["on", "off", *["secret"] * secret])
    examples = log(folder.parent.parent / "examples.csv", 0, ["on", "off"])
    return "data={format: table, label: state, test: }", f"privacy.examples={examples}"


def photos(folder, secret):
    write_photos(folder, ["red", "green", *["blue"] * secret], 6 + secret, seed=secret)
    if secret:
        (folder / "red/secret.jpg").write_bytes(b"\xff\xd8\xff")
    return ("data={format: images, classes: [red, green], test: }",)


@pytest.mark.parametrize("write", [arrays, table, photos])
def test_nothing_but_the_noisy_parts_depends_on_the_data(start, job, heard, tmp_path, write):
    write_model(job.parent, "nn.Flatten(), nn.LazyLinear(3)")
    outcomes = []
    for secret in (0, 1):
        settings = write((data := tmp_path / f"data{secret}") / "a", secret)
        fleet = start(PRIVATE, "rounds=2", *settings, fleet="[{}]", data=data, split="folders")
        assert fleet.finish().devices["a"].updates_applied == 2
        outcomes.append(told(heard))
        assert "secret" not in repr(heard)
        heard.clear()
    assert outcomes[0] == outcomes[1]


def test_the_same_comparison_sees_the_leaks_of_a_plain_job(start, heard, tmp_path):
    outcomes = []
    for seed in (0, 1):
        np.savez(data := tmp_path / f"{seed}.npz", **points(200, seed))
        start("rounds=2", fleet="[{}]", data=data).finish()
        outcomes.append(told(heard))
        heard.clear()
    assert outcomes[0] != outcomes[1]


def test_the_count_of_samples_is_noisy(start):
    summary = start(PRIVATE, "rounds=1", fleet="[{count: 6}]").finish()
    counts = [device.samples for device in summary.devices.values()]
    assert len(set(counts)) > 2
    assert counts == pytest.approx([500] * 6, abs=150)


def test_an_error_in_the_data_is_told_only_on_the_device(start, heard, tmp_path, caplog):
    (folder := tmp_path / "sites/a").mkdir(parents=True)
    np.savez(folder / "secret.npz", x=np.zeros((9, 24)), y=np.full(9, 0.5))
    with pytest.raises(FedlingError, match="only the device is told why"):
        start(PRIVATE, fleet="[{}]", data=folder.parent, split="folders").finish()
    assert {m.profile.problem for m in heard if m.profile} == {"", WITHHELD}
    assert "secret.npz: y holds fractions" in caplog.text


def test_a_device_with_no_usable_sample_looks_like_any_other(start, tmp_path):
    np.savez(data := tmp_path / "unknown.npz", x=np.ones((5, 24)), y=np.full(5, 7))
    device = start(PRIVATE, "rounds=2", fleet="[{}]", data=data).finish().devices["d0"]
    assert (device.updates_applied, device.last_error) == (2, "")


def test_a_job_stops_when_no_device_has_budget_left(start):
    (fleet := start(PRIVATE, "rounds=3", fleet="[{steps_per_s: 10}]")).wait_for_round(2)
    fleet.run_for(0.25)
    fleet.kill("d0")
    fleet.start("d0")
    summary = fleet.finish()
    assert (summary.rounds, summary.state) == (2, "stopped")
    assert "budget for this job is spent" in summary.devices["d0"].last_error


def test_a_model_is_never_called_private_because_the_job_file_now_is(start, job):
    (fleet := start("rounds=1")).finish()
    edited = JobFile.read(job, settings=[PRIVATE]).job
    summary = summarize(fleet.nodes[fleet.coordinator].disk.rows, fleet.names, False, edited)
    assert (summary.privacy, summary.devices["d0"].epsilon) == (None, None)


@pytest.mark.parametrize(
    ("lines", "cause"), [("privacy:", "`privacy` is empty"), ("epsilon: 3", "under 'privacy'")]
)
def test_a_slip_in_the_job_file_does_not_turn_privacy_off(job, lines, cause):
    job.write_text(f"{job.read_text()}{lines}\n")
    with pytest.raises(ConfigError, match=cause):
        JobFile.read(job)


def test_batch_norm_becomes_group_norm(start, job):
    write_model(job.parent, "nn.Linear(24, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3)")
    assert (fleet := start(PRIVATE)).finish().metrics["accuracy"] > 0.9
    assert {spec.role for spec in machine_of(fleet).campaign.plan.tensors} == {"weight"}


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("task=anomaly", "held-out scores for its threshold"),
        ("patience=3", "held-out scores"),
        ("training.personal_pull=1", "held-out scores"),
        ("training.label_aware=true", "shares of a device's classes"),
        ("training.precision=int8", "a batch's ranges"),
        ("rounds=endless", "give their number"),
        ("data={format: table, label: a}", "privacy.examples"),
        ("data.format=images", "list data.classes"),
        ("privacy={level: device, rank: 2}", "go with level: sample"),
        ("privacy.delta=1", "privacy.delta"),
    ],
)
def test_what_would_leak_is_refused_with_the_reason(job, setting, reason):
    with pytest.raises(ConfigError, match=reason):
        JobFile.read(job, settings=[PRIVATE, setting])


@pytest.mark.parametrize(("keys", "stride"), [("window: 5, horizon: 2", 7), ("horizon: 1", 2)])
def test_no_row_of_a_table_is_in_two_samples(job, keys, stride):
    table = f"data={{format: table, label: a, {keys}}}"
    assert (
        JobFile.read(job, settings=[PRIVATE, table, "privacy.examples=e"]).job.spec.stride == stride
    )


CANARIES = 2000


def audited_epsilon(start, job, tmp_path):
    """Each planted sample has an input of its own, so one job holds many independent trials.
    The bound is from Clopper and Pearson's limits, at 99.9% each."""
    zeroed = "apply(lambda layer: nn.init.zeros_(layer.weight))"
    write_model(job.parent, f"nn.Linear({CANARIES}, 2, bias=False).{zeroed}")
    planted = np.arange(CANARIES) % 2 == 0
    x = 100 * np.eye(CANARIES, dtype=np.float32)[planted]
    np.savez(data := tmp_path / "planted.npz", x=x, y=np.zeros(len(x), int))
    training = "training={batch_size: 500, local_steps: 4, learning_rate: 0.001}"
    plain = "rounds=2", "compression=none", "schedule=sync", "data.test="
    (fleet := start(PRIVATE, training, *plain, fleet="[{}]", data=data)).finish()
    (weight,) = machine_of(fleet).campaign.model.lineage.weights.values()
    scores, bounds = weight[0] - weight[1], [0.0]
    for threshold in np.quantile(scores[~planted], [0.5, 0.9, 0.99, 1]):
        hits, false_hits = ((scores[rows] > threshold).sum() for rows in (planted, ~planted))
        least = beta.ppf(0.001, hits, len(x) - hits + 1) if hits else 0
        most = beta.ppf(0.999, false_hits + 1, len(x) - false_hits)
        bounds.append(math.log(max(least - 1e-5, 1e-9) / most))
    return max(bounds)


def test_an_audit_stays_under_the_claimed_epsilon(start, job, tmp_path):
    print(found := audited_epsilon(start, job, tmp_path))
    assert 0.05 < found < 3


def test_the_audit_catches_broken_clipping(start, job, tmp_path, monkeypatch):
    monkeypatch.setattr("fedling.compiler.privacy.clipping.MARGIN", 10)
    print(found := audited_epsilon(start, job, tmp_path))
    assert found > 3


def test_the_gateway_protects_whole_devices(start):
    summary = start(*BY_DEVICE, fleet="[{count: 30}]").finish()
    assert summary.metrics["accuracy"] > 0.9
    assert all(29.9 < device.epsilon <= 30 for device in summary.devices.values())


def test_the_gateway_bounds_each_update_and_adds_the_noise_that_it_accounts_for(start, monkeypatch):
    rounds, advance = [], GlobalModel.advance

    def watched(self, mix, limit):
        deltas = {n: decode(u.delta, self.lineage.specs) for n, u in self.updates.items()}
        before = self.lineage.weights["0.weight"]
        advance(self, mix, limit)
        rounds.append((mix, deltas, self.lineage.weights["0.weight"] - before))

    monkeypatch.setattr(GlobalModel, "advance", watched)
    plain = "compression=none", "server.optimizer=average", "privacy.clip_norm=0.01"
    start(*BY_DEVICE, *plain, fleet="[{count: 2, steps_per_s: 10}, {steps_per_s: 3}]").finish()
    spent = 0
    for mix, deltas, step in rounds:
        gains = {name: factor.share * factor.gain for name, factor in mix.factors.items()}
        reach = max(gains[n] * math.hypot(*map(length_of, d.values())) for n, d in deltas.items())
        noise = step - sum(gains[name] * delta["0.weight"] for name, delta in deltas.items())
        spent += (reach / noise.std()) ** 2
    assert epsilon_of(spent * cost_of(1), 1e-5) == pytest.approx(30, rel=0.03)


def test_a_restarted_gateway_repeats_its_noise(start):
    (fleet := start(*BY_DEVICE)).wait_for_round(3)
    before = machine_of(fleet).campaign.model._residual
    fleet.kill(fleet.coordinator)
    fleet.start(fleet.coordinator)
    for name, residual in machine_of(fleet).campaign.model._residual.items():
        np.testing.assert_array_equal(residual, before[name])
    assert 29.9 < fleet.finish().devices["d0"].epsilon <= 30
