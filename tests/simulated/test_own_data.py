"""Jobs on users' own files, with nothing on the gateway."""

import json

import numpy as np
import onnx
import pytest
from support.data import write_log, write_photos, write_tones
from support.jobs import points

from coordinator.export import plan_and_model
from fedling.errors import FedlingError
from fedling.plan.runtime import Session
from fedling.plan.trainer import Trainer

LINEAR = """\
import math
from torch import nn

def build(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), {outputs}))
"""
AUTOENCODER = """\
from torch import nn

def build(shape):
    return nn.Sequential(nn.Linear(shape[-1], 1), nn.Linear(1, shape[-1]))
"""


@pytest.fixture
def start(start_fleet, tmp_path):
    def run(job, model=LINEAR, outputs="outputs", rate=0.02, **options):
        (tmp_path / "model.py").write_text(model.format(outputs=outputs))
        training = f"{{batch_size: 8, local_steps: 20, learning_rate: {rate}}}"
        (tmp_path / "job.yaml").write_text(f"model: model.py\ntraining: {training}\n{job}")
        options = {"split": "folders", "simulate": True} | options
        return start_fleet(tmp_path / "job.yaml", tmp_path / "sites", **options)

    return run


def metadata(model):
    return {entry.key: entry.value for entry in onnx.load_from_string(model).metadata_props}


def saved_rows(fleet):
    return fleet.nodes[fleet.coordinator].disk.rows


def test_labels_agree_when_a_device_lacks_a_class_and_the_model_sets_the_size(start, tmp_path):
    write_photos(tmp_path / "sites/barn", ["red", "green"], 30)
    write_photos(tmp_path / "sites/shed", ["Green", "blue", "red"], 30, seed=1)
    (tmp_path / "sites/shed/red/broken.jpg").write_bytes(b"\xff\xd8\xff")
    model = LINEAR.replace("math.prod(shape)", "3 * 32 * 32")
    summary = (fleet := start("rounds: 4\ndata: {format: images}", model, rate=0.002)).finish()
    assert (summary.metrics["accuracy"], summary.metrics_source) == (1, "held_out")
    assert summary.devices["shed"].skipped == {"corrupt images": 1}
    assert all(entry.metrics for entry in summary.history)
    told = metadata(fleet.model())
    assert json.loads(told["classes"]) == ["blue", "Green", "red"]
    assert json.loads(told["preprocessing"]) == {
        "format": "images",
        "size": [32, 32],
        "colour": "rgb",
    }


@pytest.mark.parametrize(
    ("outputs", "classes"), [(3, ["green", "red", "blue"]), (2, ["green", "red"])]
)
def test_a_class_that_turns_up_late_takes_a_spare_output_or_is_counted(
    start, tmp_path, outputs, classes
):
    write_photos(tmp_path / "sites/barn", ["red", "green"])
    fleet = start("rounds: endless\ndata: {format: images, size: 4}", outputs=outputs)
    before = fleet.wait_for_round(2)
    write_photos(tmp_path / "sites/barn", ["blue"])
    after = fleet.wait_for_round(before.rounds + 12)
    assert json.loads(metadata(fleet.model())["classes"]) == classes
    barn, known = after.devices["barn"], 20 * len(classes)
    assert (barn.samples + after.held_out_samples, sum(barn.skipped.values())) == (
        known,
        60 - known,
    )
    assert after.metrics["accuracy"] == 1


def test_too_few_outputs_are_refused_with_the_classes(start, tmp_path):
    write_photos(tmp_path / "sites/barn", ["red", "green", "blue"], 3)
    with pytest.raises(FedlingError, match=r"2 outputs for 3 classes \(blue, green, red\)"):
        start("rounds: 1\ndata: {format: images, size: 4}", outputs=2).finish()


def test_a_device_that_is_paused_at_the_start_still_brings_its_classes(start, tmp_path):
    write_photos(tmp_path / "sites/a", ["red", "green"], 8)
    write_photos(tmp_path / "sites/b", ["blue"], 8)
    (boards := tmp_path / "fleet.yaml").write_text(
        "devices: [{}, {faults: [{kind: overheat, at_s: 0}]}]"
    )
    (fleet := start("rounds: 1\ndata: {format: images, size: 4}", fleet=boards)).finish()
    assert json.loads(metadata(fleet.model())["classes"]) == ["blue", "green", "red"]


def test_a_stray_label_does_not_stop_the_job(start, tmp_path):
    write_photos(tmp_path / "sites/barn", ["red", "green"])
    write_photos(tmp_path / "sites/barn", ["blue"], 1)
    summary = (fleet := start("rounds: 1\ndata: {format: images, size: 4}", outputs=2)).finish()
    assert json.loads(metadata(fleet.model())["classes"]) == ["green", "red"]
    assert summary.devices["barn"].skipped == {"samples of a class that the model lacks": 1}


def test_numbered_and_named_labels_are_never_mixed(start, tmp_path):
    x, y = points(90, seed=0).values()
    for name, labels in {
        "a": y,
        "b": y.astype(str),
        "c": np.array(["cat", "dog", "fox"])[y],
    }.items():
        (folder := tmp_path / "sites" / name).mkdir(parents=True)
        np.savez(folder / "data.npz", x=x[y > 0], y=labels[y > 0])
    summary = (fleet := start("rounds: 2", LINEAR.replace(", outputs", ""), outputs=3)).finish()
    assert [device.updates_applied for device in summary.devices.values()] == [2, 2, 0]
    assert "y holds names" in summary.devices["c"].last_error
    assert "classes" not in metadata(fleet.model())


def test_a_version_is_not_compared_with_one_scored_on_other_samples(simulate):
    fleet = simulate("[{steps_per_s: 10}]", "rounds=8")
    fleet.wait_for_round(4)
    np.savez(fleet.scenario.data["d0"], x=points(300, 1)["x"], y=points(300, 9)["y"])
    assert fleet.finish().best_round >= 4


def test_status_says_when_nothing_can_be_scored(start, tmp_path):
    write_photos(tmp_path / "sites/barn", ["red", "green"], 3)
    summary = start("rounds: 2\ndata: {format: images, size: 4}").finish()
    assert (summary.metrics, "enough held-out data" in summary.reason) == ({}, True)


def test_a_model_learned_at_one_sample_rate_serves_another(start, tmp_path):
    write_tones(tmp_path / "sites/a", 8000)
    write_tones(tmp_path / "sites/b", 44_100)
    write_tones(tmp_path / "test", 16_000)
    data = "{format: audio, pattern: '{label}_*', seconds: 0.5, mels: 12, test: test}"
    assert start(f"rounds: 3\ndata: {data}").finish().metrics["accuracy"] == 1


def test_a_forecast_is_scored_in_its_own_units_whatever_the_column_order(start, tmp_path):
    time = np.arange(600)
    columns = {"Time": time, "Level": (5000 + 300 * np.sin(time / 5)).round(2), "Noise": time % 7}
    write_log(tmp_path / "sites/a/log.csv", columns)
    write_log(
        tmp_path / "sites/b/2026/log.tsv", {k.upper(): columns[k] for k in reversed(columns)}, "\t"
    )
    write_log(tmp_path / "sites/c/log.csv", columns | {"Extra": time}, ";")
    data = "{format: table, label: level, time: time, window: 6, horizon: 4}"
    summary = (fleet := start(f"rounds: 12\ntask: regression\ndata: {data}")).finish()
    assert [device.updates_applied for device in summary.devices.values()] == [12] * 3
    assert 0.001 < summary.metrics["rmse"] < 25  # Repeating the last value errs by 165.

    steps = json.loads(metadata(fleet.model())["preprocessing"])
    window = np.column_stack([columns["Level"], columns["Noise"]])[None, 100:106]
    x = ((window - steps["inputs"]["mean"]) / steps["inputs"]["std"]).astype(np.float32)
    (output,) = Session(fleet.model()).run({"x": x}).values()
    said = output * steps["targets"]["std"] + steps["targets"]["mean"]
    assert said == pytest.approx(columns["Level"][109], abs=30)


@pytest.mark.parametrize("split", ["iid", "dirichlet:1"])
def test_one_log_is_dealt_out_with_its_windows_whole(start, tmp_path, split):
    state = np.repeat(np.tile([0, 1], 10), 100)
    columns = {
        "t": np.arange(2000),
        "rpm": 900 * state + np.arange(2000) % 9,
        "state": np.array(["idle", "run"])[state],
    }
    write_log(tmp_path / "sites/log.csv", columns)
    data = "{format: table, label: state, time: t, window: 3, holdout: 0}"
    devices = start(f"rounds: 1\ndata: {data}", split=split).finish().devices.values()
    cuts = (2000 - sum(device.samples for device in devices)) / 2
    assert cuts == 4 if split == "iid" else 4 < cuts <= 40


def test_every_device_ends_with_the_fleets_threshold_for_anomalies(start, tmp_path):
    for index, name in enumerate(["sites/a/log.csv", "sites/b/log.csv", "test.csv"]):
        load, noise = np.random.default_rng(index).normal(size=(2, 2000))
        faulty = (np.arange(2000) % 20 == 0) & (name == "test.csv")
        columns = {"amps": load, "heat": 40 + 9 * load + 0.3 * noise + 12 * faulty}
        write_log(tmp_path / name, columns | {"state": np.where(faulty, "jam", "OK")})
    data = "{format: table, label: state, test: test.csv}"
    summary = (
        fleet := start(f"rounds: 8\ntask: anomaly\ndata: {data}", AUTOENCODER, rate=0.1)
    ).finish()
    # The first round all but solves this, and momentum must not undo that.
    assert max(entry.held_out["error"] for entry in summary.history) < 0.05
    assert (summary.metrics["recall"], summary.metrics["false_alarms"] < 0.04) == (1, True)
    held = [fleet.nodes[name].driver.machine.holdings.threshold for name in "ab"]
    assert (
        held
        == [summary.metrics["threshold"]] * 2
        == [float(metadata(fleet.model())["threshold"])] * 2
    )


@pytest.mark.parametrize("compression", ["auto", "none"])
def test_a_job_that_gets_worse_stops_early_and_keeps_its_best(simulate, monkeypatch, compression):
    fleet = simulate(
        "[{count: 2, steps_per_s: 10}]",
        "rounds=endless",
        "patience=4",
        f"compression={compression}",
    )
    digests, step = {}, Trainer.step

    def watch(now):
        if now.rounds:
            digests[now.rounds] = metadata(fleet.model())["digest"]

    watch(fleet.wait_for_round(1))
    monkeypatch.setattr(
        Trainer, "step", lambda self, x, y, _, *rest: step(self, x, y, -0.05, *rest)
    )
    fleet.wait_until(lambda now: watch(now) or now.rounds == 5)
    fleet.kill(fleet.coordinator)
    fleet.start(fleet.coordinator)
    summary = fleet.finish(watch)
    assert summary.rounds == summary.best_round + 5
    assert "stopped early, after 4 rounds" in summary.reason
    best = metadata(plan_and_model(saved_rows(fleet), best=True)[1])
    assert (best["round"], best["digest"]) == (str(summary.best_round), digests[summary.best_round])


def test_the_test_set_steers_nothing(simulate):
    fleets = [simulate("[{count: 2}]", *settings) for settings in ((), ("data.test=",))]
    with_test, without = (fleet.finish() for fleet in fleets)
    assert fleets[0].model() == fleets[1].model()
    assert with_test.held_out == without.metrics != with_test.metrics
