"""Each remedy for skew, from the job file to what devices learn."""

import numpy as np
import onnx
import pytest
from support.data import write_log
from support.jobs import CLASSES, FEATURES, points, write_model

from coordinator.templates import copy_template
from edge_agent.model import Model
from edge_agent.own_model import OWN_KEY
from edge_agent.published import FLEET_KEY
from fedling.errors import FedlingError
from fedling.packing import pack
from fedling.plan.trainer import Trainer

NORMED = "nn.Linear(24, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3)"
UNEVEN = """devices:
  - {count: 2, steps_per_s: 10}
  - {steps_per_s: 1, link: {kind: lte, outages: {up_s: 5, down_s: 3}}}"""


@pytest.fixture
def run(start_fleet, job):
    def start(*settings, data="train.npz", **options):
        return start_fleet(job, job.with_name(data), True, settings=settings, **options)

    return start


def write_sites(folder, change):
    for index in range(3):
        (site := folder / f"sites/d{index}").mkdir(parents=True)
        np.savez(site / "data.npz", **change(index, **points(400, seed=index)))


def model_on(fleet, name, folder):
    rows = fleet.nodes[name].disk.rows | {
        FLEET_KEY: fleet.nodes[name].driver.machine.holdings._fleet_key
    }
    (copy := folder / name).write_bytes(pack(rows))
    return Model(copy)


def accuracy(model, x, y):
    return np.mean([model.predict(row).label == str(k) for row, k in zip(x, y, strict=True)])


@pytest.mark.parametrize(
    "settings",
    [
        ("schedule=sync", "training.local_steps=1", "training.learning_rate=0.3"),
        ("server.optimizer=average", "training.proximal=1"),
        ("server={optimizer: momentum, momentum: 0.3}", "training.label_aware=true"),
        ("server.optimizer=adam", "training.augment.noise=0.1", "data.anchor=test.npz"),
        ("training.local_norms=true", "training.personal_pull=1", "training.momentum=0.5"),
    ],
    ids=" ".join,
)
def test_it_learns_through_late_updates_and_restarts(run, job, tmp_path, settings):
    write_model(job.parent, NORMED)
    (file := tmp_path / "fleet.yaml").write_text(UNEVEN)
    fleet = run("rounds=30", *settings, fleet=file, split="dirichlet:1")
    for number, name in ((3, "d0"), (6, fleet.coordinator), (9, "d2")):
        fleet.wait_for_round(number)
        fleet.kill(name)
        fleet.start(name)
    summary = fleet.finish()
    assert summary.metrics["accuracy"] > 0.95
    assert all(d.updates_applied and not d.updates_refused for d in summary.devices.values())


@pytest.mark.parametrize("optimizer", ["momentum", "adam", "spectral"])
def test_a_restart_keeps_the_servers_optimizer(simulate, optimizer):
    fleet = simulate("[{count: 3, steps_per_s: 10}]", f"server.optimizer={optimizer}", "rounds=40")
    for number in (2, 25):  # Before its first checkpoint, and after.
        fleet.wait_for_round(number)
        node = fleet.nodes[fleet.coordinator]
        before = node.driver.machine.campaign.model
        fleet.kill(fleet.coordinator)
        fleet.start(fleet.coordinator)
        after = node.driver.machine.campaign.model
        assert before._optimizer.velocity
        np.testing.assert_equal(vars(after._optimizer), vars(before._optimizer))
        np.testing.assert_equal(after._residual, before._residual)


def test_a_pull_keeps_updates_short(run):
    def length(pull):
        fleet = run("rounds=1", f"training.proximal={pull}")
        fleet.finish()
        return (
            fleet.nodes[fleet.coordinator]
            .driver.machine.devices["d0"]
            .record.conduct.measure.weights
        )

    assert length(0) > 1.5 * length(5) > 2 * length(1e6) > 0


def test_predict_uses_the_personal_model_where_it_is_better(run, job, tmp_path):
    write_sites(job.parent, lambda i, x, y: {"x": x, "y": (y + (i == 2)) % CLASSES})
    fleet = run("rounds=10", "training.personal_pull=0.1", data="sites", split="folders")
    fleet.wait_for_round(5)
    fleet.kill("d2")
    fleet.start("d2")
    summary, test = fleet.finish(), points(50, seed=9)
    odd = summary.devices["d2"]
    assert odd.personal["accuracy"] > 0.9 > 0.5 > odd.held_out["accuracy"]
    assert summary.worst_device == "d2"
    assert model_on(fleet, "d2", tmp_path).is_personal
    assert accuracy(model_on(fleet, "d2", tmp_path), test["x"], (test["y"] + 1) % CLASSES) > 0.9

    del fleet.nodes["d2"].disk.rows[OWN_KEY]
    assert accuracy(model_on(fleet, "d2", tmp_path), **test) > 0.7


def test_a_personal_model_changes_nothing_that_the_fleet_learns(run):
    def model(*settings):
        fleet = run("schedule=sync", "compression=none", "training.proximal=0.01", *settings)
        fleet.finish()
        return onnx.load_model_from_string(fleet.model()).graph

    assert model() == model("training.personal_pull=1")


def test_local_norms_undo_each_sites_offset(run, job, tmp_path):
    write_model(job.parent, f"nn.BatchNorm1d({FEATURES}), nn.Linear({FEATURES}, 3)")
    centres = np.stack([(test := points(600, seed=9))["x"][test["y"] == k].mean(0) for k in (0, 1)])
    offset = 3 * (centres[1] - centres[0])
    write_sites(job.parent, lambda i, x, y: {"x": x + (i - 1) * offset, "y": y})
    fleet = run("rounds=12", "training.local_norms=true", data="sites", split="folders")
    device = fleet.finish().devices["d2"]
    assert device.personal["accuracy"] > 0.95 > 0.8 > device.held_out["accuracy"]
    assert accuracy(model_on(fleet, "d2", tmp_path), test["x"][:50] + offset, test["y"][:50]) > 0.9


@pytest.fixture
def one_class(job):
    data = points(900, seed=1)
    np.savez(job.with_name("one.npz"), x=data["x"][data["y"] == 0], y=data["y"][data["y"] == 0])
    return {"data": "one.npz", "devices": 2}


def test_anchors_teach_the_classes_that_devices_lack(run, job, one_class):
    np.savez(job.with_name("anchor.npz"), **points(30, seed=5))
    assert run(**one_class).finish().metrics["accuracy"] < 0.5
    assert run("data.anchor=anchor.npz", **one_class).finish().metrics["accuracy"] > 0.9


def test_so_does_a_generator_that_the_fleet_trained(run, start_fleet, job, one_class, tmp_path):
    copy_template("generator", tmp_path / "generator")
    settings = "data.classes=[0, 1, 2]", "rounds=15"
    given = tmp_path / "generator/job.yaml", job.with_name("train.npz"), True
    teachers = start_fleet(*given, devices=3, split="classes:1", settings=settings)
    history = teachers.finish().history
    assert history[-1].metrics["rmse"] < 0.8 * history[0].metrics["rmse"]
    job.with_name("g.onnx").write_bytes(teachers.model())
    assert run("data.generator=g.onnx", **one_class).finish().metrics["accuracy"] > 0.9

    np.savez(job.with_name("wide.npz"), x=np.ones((50, 2, 12), np.float32), y=np.arange(50) % 3)
    write_model(job.parent, "nn.Flatten(), nn.Linear(24, 3)")
    with pytest.raises(FedlingError, match=r"makes float32 samples of shape \(24,\)"):
        run("data.generator=g.onnx", "data.test=wide.npz", data="wide.npz")


def test_a_label_aware_loss_takes_the_devices_own_shares(run, one_class, monkeypatch):
    seen, load = [], Trainer.load

    def watched(self, weights, state=None, guidance=None):
        seen.extend([guidance.offsets] if guidance else [])
        load(self, weights, state, guidance)

    monkeypatch.setattr(Trainer, "load", watched)
    run("training.label_aware=true", "rounds=1", **one_class).finish()
    np.testing.assert_allclose(np.exp(seen), [[3.1, 0.1, 0.1]] * 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("training.local_norms=true", "no normalization layer"),
        ("training.augment.flip=true", "are for images"),
        ("training.augment.shift=24", "under a sample's length of 24"),
        ("data.generator=test.npz", "is no generator"),
        ("data.anchor=nowhere.npz", "does not exist"),
        ("task=generation", "needs the list of data.classes"),
    ],
)
def test_a_remedy_that_does_not_suit_is_refused(run, setting, reason):
    with pytest.raises(FedlingError, match=reason):
        run(setting)


def test_a_generator_of_table_rows_must_have_the_jobs_columns(start_fleet, job, tmp_path):
    def log(name, classes):
        rng, y = np.random.default_rng(0), np.resize(classes, 400)
        columns = {"a": 100 + 10 * y + rng.normal(size=400), "b": rng.normal(size=400)}
        return write_log(tmp_path / name, columns | {"kind": np.array(["on", "off"])[y]})

    copy_template("generator", tmp_path / "g")
    table = "data={format: table, label: kind, classes: [on, off]}", "rounds=15"
    teachers = start_fleet(tmp_path / "g/job.yaml", log("all.csv", [0, 1]), True, settings=table)
    teachers.finish()
    job.with_name("g.onnx").write_bytes(teachers.model())
    write_model(job.parent, "nn.Linear(2, 2)")
    settings = *table, "data.generator=g.onnx", f"data.test={tmp_path}/all.csv"
    fleet = start_fleet(job, log("on.csv", [0]), True, settings=settings)
    assert fleet.finish().metrics["accuracy"] > 0.95
    with pytest.raises(FedlingError, match=r"trained with data\.features"):
        start_fleet(
            job, log("on.csv", [0]), True, settings=(*settings, "data.features=[b, a]")
        ).finish()
