"""From `fedling init` to predictions on the device, with the installed commands."""

import csv
import json
import os
import threading

import numpy as np
import pytest
from PIL import Image
from support.data import write_log, write_photos
from support.jobs import edit, points
from support.programs import wait_for

from edge_agent.model import Model
from fedling.errors import FedlingError
from fleet_lab.proxy import free_port


def from_template(programs, name):
    programs.run("fedling", "init", "job", "--template", name)
    with (job := programs.folder / "job/job.yaml").open("a") as file:
        file.write(f"broker: {{listen: '127.0.0.1:{free_port()}'}}\n")
    return job


@pytest.mark.slow
def test_own_photos(programs, tmp_path):
    job, photos = (
        from_template(programs, "cifar10"),
        write_photos(tmp_path / "photos", ["red", "blue"]),
    )
    (photos / "red/cut.png").write_bytes(b"\x89PNG")
    checked = programs.run(
        "fedling", "check", job, "--data", photos, "--set=training.local_steps=3"
    )
    assert all(text in checked for text in ("(3, 64, 64) in, (2,) out", "corrupt images: 1", "pi4"))
    assert not job.with_name("state").exists()
    programs.join(job, "a", photos)
    predict = "fedling-agent", "predict", "--state", "a"
    assert "no trained model yet" in programs.run(*predict, photos, code=1)
    agent = programs.agent("a")
    programs.run(
        "fedling",
        "serve",
        job,
        "--exit-when-done",
        "--set=rounds=3",
        "--set=training.local_steps=8",
    )
    assert "a: skipped corrupt images: 1" in programs.run("fedling", "status", job)
    assert "40 samples of shape (3, 64, 64)" in programs.run(
        "fedling-agent", "doctor", "--state", "a", code=1
    )
    agent.kill()
    (tmp_path / "new").mkdir()
    Image.new("RGB", (640, 480), "blue").save(tmp_path / "new/sky.jpg")
    Image.new("P", (9, 9), "red").save(tmp_path / "=rose.png")
    lines = [programs.run(*predict, path).splitlines() for path in ("new", "=rose.png")]
    rows = [row for each in lines for row in csv.DictReader(each)]
    assert [(row["file"], row["label"]) for row in rows] == [
        ("new/sky.jpg", "blue"),
        ("'=rose.png", "red"),
    ]
    assert (
        Model(tmp_path / "a").predict(np.full((30, 50, 3), (0, 0, 255), np.uint8)).label == "blue"
    )
    programs.run("fedling", "export", job, "--best", "--out", "best.onnx")
    assert "int8" in programs.run(
        "fedling", "export", job, "--int8", "--calibration", photos, "--out", "q.onnx"
    )


def test_an_application_gets_each_new_model_while_a_small_board_trains_on_logs(programs, tmp_path):
    job = from_template(programs, "turbofan")
    edit(job, "window: 30", "window: 4")
    cycle, engine = np.tile(np.arange(100), 8), np.repeat(np.arange(8), 100)
    columns = {"engine": engine, "cycle": cycle, "heat": 500 + cycle / 4, "remaining": 100 - cycle}
    logs = write_log(tmp_path / "logs/a.csv", columns).parent
    programs.run("fedling", "enroll", job, "a", "--out", "a.bundle")
    programs.run(
        "fedling-agent", "join", "a.bundle", "--data", logs, "--state", "a", "--board", "pi-zero-2w"
    )
    (public := tmp_path / "run/fedling-agent").mkdir(parents=True)
    programs.agent("a", env=os.environ | {"RUNTIME_DIRECTORY": str(public)})
    programs.start("fedling", "serve", job, "--set=rounds=100000")
    wait_for(lambda: programs.status(job)["rounds"] > 2)
    window, seen = [[510], [510.25], [510.5], [510.75]], []

    def watch(model):
        said = []
        wait_for(lambda: said.append(model.predict(window)) or len({p.version for p in said}) > 4)
        seen.extend(said)

    models = Model(tmp_path / "a"), Model(public / "model")
    threads = [threading.Thread(target=watch, args=[model]) for model in 2 * models]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(seen) >= 20
    assert len({(p.version, p.value) for p in seen}) == len({p.version for p in seen})
    assert seen[-1].value == pytest.approx(57, abs=12)
    for wrong in ([[1e39]] * 4, [[1], [2, 3]]):
        with pytest.raises(FedlingError, match="numbers"):
            models[0].predict(wrong)
    with pytest.raises(FedlingError, match=r"shape \(4, 1\)"):
        models[0].predict([1, 2])

    samples = programs.status(job)["devices"]["a"]["samples"]
    write_log(logs / "b.csv", columns)
    wait_for(lambda: programs.status(job)["devices"]["a"]["samples"] == 2 * samples)
    new = write_log(
        tmp_path / "new.csv",
        {"Heat": [510, 510.25, 510.5, 510.75, 511], "cycle": range(5), "engine": [9] * 5},
    )
    lines = programs.run("fedling-agent", "predict", new, "--state", "a", "--json").splitlines()
    assert [(p["line"], abs(p["value"] - 57) < 12) for p in map(json.loads, lines)] == [
        (5, True),
        (6, True),
    ]


LOADER = """\
import numpy as np

def load(folder):
    for file in sorted(folder.glob("*.bin")):
        rows = np.fromfile(file, np.float32).reshape(-1, 25)
        yield rows[:, 1:], rows[:, 0]
    if (folder / "trouble").exists():
        raise ValueError("a secret reading")
"""


@pytest.mark.slow
def test_an_owners_loader_whose_errors_stay_on_the_device(programs, job, tmp_path):
    (folder := tmp_path / "raw").mkdir()
    x, y = points(200, seed=1).values()
    np.column_stack([y, x]).astype(np.float32).tofile(folder / "a.bin")
    (tmp_path / "mine.py").write_text(LOADER)
    programs.run("fedling", "enroll", job, "a", "--out", "a.bundle")
    join = (
        "fedling-agent",
        "join",
        "a.bundle",
        "--data",
        folder,
        "--loader",
        "mine.py",
        "--state",
        "a",
    )
    assert "Found 200 samples" in programs.run(*join)
    (folder / "trouble").touch()
    programs.agent("a")
    server = programs.start("fedling", "serve", job, "--exit-when-done")
    wait_for(lambda: "failed with ValueError" in programs.status(job)["devices"]["a"]["last_error"])
    (folder / "trouble").unlink()
    assert server.wait(90) == 0
    assert "secret" not in server.log.read_text()
    assert programs.status(job)["metrics"]["accuracy"] > 0.9
