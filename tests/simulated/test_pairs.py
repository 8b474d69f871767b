"""Any two features work together under outages, or the job is refused when it is checked."""

import itertools
import math

import numpy as np
import pytest
import yaml
from support.data import write_log, write_photos, write_tones
from support.jobs import points

from coordinator.check import check_job
from coordinator.job_file import JobFile
from fedling.compiler.economies import Economies
from fedling.errors import FedlingError
from fedling.plan.format import Economy

MODEL = """\
import math
from torch import nn

def build(shape, outputs=3):
    size, task = math.prod(shape), {task!r}
    inputs = size + 1 + outputs if task == "generation" else size
    outputs = {{"classification": outputs, "regression": 1}}.get(task, size)
    middle = nn.Linear(inputs, 32), nn.LayerNorm(32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *middle, nn.Linear(32, outputs))
"""
FLEET = """\
devices:
  - {count: 2, steps_per_s: 10, link: {outages: {up_s: 4, down_s: 2}}}
  - {name: small, steps_per_s: 5, faults: [{kind: power_cut, at_round: 2, for_s: 1}]}
"""
PRIVATE = "privacy.examples=sample", "training.batch_size=32"
FEATURES = {
    "sample privacy": ("privacy.epsilon=30", *PRIVATE),
    "device privacy": ("privacy={epsilon: 100, level: device, clip_norm: 0.3}", *PRIVATE),
    "little memory": (),
    "adapters": ("fine_tune={train: ['2', '6'], lora: ['1', '4']}",),
    "personal models": ("training.personal_pull=0.5",),
    "local norms": ("training.local_norms=true",),
    "trusted samples": ("data.trusted=sample",),
    "byte cap": ("bytes_per_round=2400",),
}
TASKS, FORMATS = ("regression", "anomaly", "generation"), ("table", "images", "audio")
PERSONAL = "personal models", "local norms"
REFUSED = {
    **{
        (a, b): "held-out scores"
        for a in FEATURES
        if "privacy" in a
        for b in (*PERSONAL, "anomaly")
    },
    ("device privacy", "trusted samples"): "each update by itself",
    **{(a, b): "needs task" for a in (*PERSONAL, "trusted samples") for b in TASKS[1:]},
    **{("regression", b): "regression needs a table or arrays" for b in FORMATS[1:]},
}
PAIRS = [
    pair
    for pair in itertools.combinations([*FEATURES, *TASKS, *FORMATS], 2)
    if not any({*pair} <= {*group} for group in (TASKS, FORMATS, list(FEATURES)[:2]))
]


def write_data(folder, format, task, seed):
    """Returns its keys under `data`."""
    data, named = points(300, seed), task in ("classification", "generation")
    y = data["y"] if named else data["x"][:, :3].sum(1) * (task == "regression")
    if format == "images":
        write_photos(folder, classes := ["red", "green", "blue"], 30, seed)
        keys = {"size": 6}
    elif format == "audio":
        write_tones(folder, 8000 + seed, 30)
        keys, classes = (
            {"pattern": "{label}_*.wav", "seconds": 0.2, "mels": 6},
            ["low", "mid", "high"],
        )
    elif format == "table":
        write_log(folder / "log.csv", {f"c{i}": data["x"][:, i] for i in range(8)} | {"y": y})
        keys, classes = {"label": "y"}, ["0", "1", "2"]
    else:
        folder.mkdir()
        np.savez(folder / "data.npz", x=data["x"], y=y)
        keys, classes = {}, ["0", "1", "2"]
    if task == "anomaly" and format in FORMATS[1:]:
        keys["normal"] = classes
    return keys | {"format": format} | ({"classes": classes} if task == "generation" else {})


def write_job(folder, parts):
    task = next((part for part in parts if part in TASKS), "classification")
    format = next((part for part in parts if part in FORMATS), "arrays")
    write_data(folder / "sample", format, task, seed=2)
    data = write_data(folder / "train", format, task, seed=1) | {"test": "sample"}
    rate = 0.02 if task == "regression" else 0.1
    training = {"batch_size": 8, "local_steps": 10, "learning_rate": rate}
    job = {"model": "model.py", "task": task, "rounds": 6, "data": data, "training": training}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    (folder / "model.py").write_text(MODEL.format(task=task))
    return folder / "job.yaml", [setting for part in parts for setting in FEATURES.get(part, ())]


def leave_first_layer_to_others(monkeypatch):
    """A model that is too large for a board would make these tests slow."""

    def need_mib(plan, *_):
        return 1 if plan.economy.held else 100

    def search(self, _room_mib):
        return self._build(Economy(4, next(filter(None, self._cuts))))

    for module in ("coordinator.editions", "coordinator.workshop"):
        monkeypatch.setattr(f"{module}.need_mib", need_mib)
    monkeypatch.setattr(Economies, "_search", search)


def run(parts, start_fleet, folder, monkeypatch):
    job, settings = write_job(folder, parts)
    little = "little memory" in parts
    (folder / "fleet.yaml").write_text(
        FLEET.replace("small,", "small," + " memory_mib: 260," * little)
    )
    if little:
        leave_first_layer_to_others(monkeypatch)
    options = {"fleet": folder / "fleet.yaml", "settings": settings, "simulate": True}
    fleet = start_fleet(job, folder / "train", **options)
    summary, small = (summary := fleet.finish()), summary.devices["small"]
    assert (summary.state, summary.rounds) == ("finished", 6)
    for device in summary.devices.values():
        assert (device.last_error, device.updates_refused, device.suspect) == ("", 0, "")
    assert (small.updates_applied > 0, small.frozen_layers > 0) == (True, little)
    assert (small.epsilon is not None) == any("privacy" in part for part in parts)
    assert bool(small.personal) == any(part in PERSONAL for part in parts)
    first, last = (entry.metrics for entry in (summary.history[0], summary.history[-1]))
    error = next(name for name in ("loss", "rmse", "error") if name in last)
    assert math.isfinite(last[error])
    assert last[error] < first[error]
    assert fleet.model()


@pytest.mark.slow
@pytest.mark.parametrize("pair", [p for p in PAIRS if p not in REFUSED], ids=" + ".join)
def test_a_pair_works(pair, start_fleet, tmp_path, monkeypatch):
    run(pair, start_fleet, tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "parts",
    [
        ("sample privacy", "little memory", "adapters", "trusted samples", "byte cap", "table"),
        ("little memory", *PERSONAL, "trusted samples", "byte cap", "regression"),
        ("device privacy", "adapters", "byte cap", "generation", "images"),
    ],
    ids=" + ".join,
)
def test_many_work_at_once(parts, start_fleet, tmp_path, monkeypatch):
    run(parts, start_fleet, tmp_path, monkeypatch)


@pytest.mark.parametrize("pair", REFUSED, ids=" + ".join)
def test_a_pair_is_refused_with_the_reason(pair, tmp_path):
    job, settings = write_job(tmp_path, pair)
    with pytest.raises(FedlingError, match=REFUSED[pair]):
        list(check_job(JobFile.read(job, settings=settings), tmp_path / "train"))
