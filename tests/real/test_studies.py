"""`fedling-lab study` and `fedling rollback`, from the command line."""

import csv
import json

import joblib
import numpy as np
import onnx
import pytest
from support.browser import Browser
from support.jobs import edit, points
from support.programs import onnx_accuracy, wait_for

from fedling.errors import FedlingError
from fedling.shipped import MODELS
from fleet_lab.study.cells import read_cells
from fleet_lab.study.run import run_study

pytestmark = pytest.mark.slow

STUDY = """\
job: job.yaml
data: train.npz
cases:
  - {name: "=<b>apart</b>", devices: 3, split: disjoint}
  - {name: wrong, devices: 2, mislabel: 2, methods: [pooled]}
"""


@pytest.fixture
def study(job):
    (file := job.with_name("study.yaml")).write_text(STUDY)
    return file


def test_a_study_compares_every_method_and_resumes(study, job, programs):
    command = "fedling-lab", "study", study, "--out", "out", "--jobs=2"
    assert "4 of 4 cells to run" in programs.run(*command)
    with (programs.folder / "out/report/study.csv").open() as file:
        *apart, wrong = csv.DictReader(file)
    rows = {row["method"]: row for row in apart}
    scores = {method: float(row["accuracy"]) for method, row in rows.items()}
    assert list(scores) == ["pooled", "local", "merged", "ensemble", "federated"]
    assert min(scores["pooled"], scores["federated"]) > 0.95
    assert scores["local"] == pytest.approx(1 / 3, abs=0.05)
    assert float(wrong["accuracy"]) < 0.05
    model_bytes = 4 * (25 * 400 + 401 * 3)
    sizes = [int(rows[method]["bytes"]) for method in ("local", "merged", "ensemble")]
    assert sizes == [0, 3 * 2 * model_bytes, 3 * 3 * model_bytes]
    times_s = [float(rows[method]["modelled_time_s"]) for method in ("pooled", "local")]
    assert times_s[0] == pytest.approx(3 * times_s[1], rel=0.02)
    assert all(float(row["estimated_energy_j"]) > 0 for row in apart)
    assert rows["local"]["case"].startswith("'=")
    with Browser() as browser:
        browser.get((programs.folder / "out/report/study.html").as_uri())
        wait_for(lambda: "=<b>apart</b>" in browser.texts(".xtick"))

    cut_short = min((programs.folder / "out/cells").glob("*.json"))
    cut_short.write_text(cut_short.read_text()[:20])
    assert "1 of 4 cells to run" in programs.run(*command)


def test_cells_run_again_when_what_they_depend_on_changes(study, job, tmp_path):
    def due():
        said = []
        with joblib.parallel_config(backend="sequential"):
            run_study(study, tmp_path / "out", tell=said.append)
        return int(said[0].split()[0])

    study.write_text("{job: job.yaml, data: train.npz, methods: [pooled]}")
    assert (due(), due()) == (1, 0)
    edit(job.with_name("model.py"), "400", "40")
    assert due() == 1
    np.savez(job.with_name("train.npz"), **points(200, seed=7))
    assert due() == 1
    edit(study, "methods", "seeds: 2, methods")
    assert (due(), due()) == (1, 0)


def test_a_cell_that_fails_leaves_the_others(study, tmp_path):
    edit(study, "devices: 3", "devices: 4")
    with pytest.raises(FedlingError, match=r"3 of 4 cells failed.*too few for 4"):
        run_study(study, tmp_path / "out", jobs=1)
    assert "wrong,pooled" in (tmp_path / "out/report/study.csv").read_text()


def test_the_shipped_study_does_the_same_work_in_every_case():
    cells = read_cells(MODELS / "scsk/study.yaml", None, ())
    jobs = [(cell.job_file.job, cell.case.devices) for cell in cells]
    steps = {j.rounds * j.training.local_steps * min(n, j.devices_per_round) for j, n in jobs}
    assert len(steps) == 1


def weights_of(file):
    tensors = onnx.load(file).graph.initializer
    return np.concatenate(
        [onnx.numpy_helper.to_array(t) for t in tensors if t.name.startswith("model.")], None
    )


def test_an_operator_rolls_back_what_wrong_labels_did(job, programs):
    data = job.with_name("train.npz")
    programs.join(job, "a")
    programs.agent("a")
    assert "no version" in programs.run("fedling", "rollback", job, 1, code=1)
    programs.run("fedling", "serve", job, "--exit-when-done")
    programs.run("fedling", "export", job, "--out", "good.onnx")
    good = points(300, seed=1)
    np.savez(data, x=good["x"], y=(good["y"] + 1) % 3)
    serving = programs.start("fedling", "serve", job, "--set=rounds=40")
    wait_for(
        lambda: programs.status(job)["state"] == "finished" and programs.status(job)["rounds"] == 40
    )
    assert programs.status(job)["metrics"]["accuracy"] < 0.1
    assert "stop the coordinator" in programs.run("fedling", "rollback", job, 6, code=1)
    serving.terminate()
    serving.wait()
    assert "kept are 0 to 39" in programs.run("fedling", "rollback", job, 40, code=1)

    assert "Round 41 now has" in programs.run("fedling", "rollback", job, 6)
    programs.run("fedling", "export", job, "--out", "back.onnx")
    back, good_model = (weights_of(programs.folder / f"{n}.onnx") for n in ("back", "good"))
    np.testing.assert_array_equal(back, good_model)
    np.savez(data, **good)
    serving = programs.start("fedling", "serve", job)
    wait_for(lambda: programs.status(job)["devices"]["a"]["version"] == 41)
    serving.terminate()
    serving.wait()
    lines = programs.run("fedling-agent", "predict", data, "--state", "a", "--json").splitlines()
    said = [json.loads(line) for line in lines]
    assert {each["version"] for each in said} == {41}
    assert np.mean([int(each["label"]) for each in said] == good["y"]) > 0.95
    programs.run("fedling", "serve", job, "--exit-when-done", "--set=rounds=43")
    programs.run("fedling", "export", job, "--best", "--out", "best.onnx")
    assert onnx_accuracy(programs.folder / "best.onnx", job.with_name("test.npz")) > 0.95
    assert all(e["metrics"]["accuracy"] > 0.95 for e in programs.status(job)["history"][40:])
    programs.run("fedling", "report", job)
