"""Loading a user's model file."""

import sys

import pytest

from fedling.compiler.errors import CompileError
from fedling.compiler.loading import load_module

MODEL = """
from torch import nn
from sizes import WIDTH
def build():
    from parts.heads import OUTPUTS
    return nn.Linear(WIDTH, OUTPUTS)
"""


def write_job(folder, width):
    (folder / "parts").mkdir(parents=True)
    (folder / "parts/heads.py").write_text(f"OUTPUTS = {width + 1}")
    (folder / "sizes.py").write_text(f"WIDTH = {width}")
    (folder / "model.py").write_text(MODEL)
    return folder / "model.py"


def test_jobs_with_files_of_the_same_names_stay_apart(tmp_path):
    search_path = list(sys.path)
    for width in (3, 5):
        module = load_module(write_job(tmp_path / str(width), width), "build", seed=0)
        assert module.weight.shape == (width + 1, width)
    assert sys.path == search_path
    assert not list(tmp_path.rglob("__pycache__"))


def test_seed_decides_the_weights(tmp_path):
    path = write_job(tmp_path, 3)
    first, again, other = (load_module(path, "build", seed).weight for seed in (1, 1, 2))
    assert first.equal(again) and not first.equal(other)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def biuld(): pass", "no function named 'build'; did you mean 'biuld'"),
        ("\ndef build(:", "model.py, line 2: SyntaxError"),
        ("import no_such_package", "model.py, line 1: ModuleNotFoundError"),
        ("def build():\n    return 1 / 0", "model.py, line 2: ZeroDivisionError"),
        (
            "import torch\ndef build():\n    torch.nn.Conv2d(3, 4, 1, groups=2)",
            "line 3: ValueError",
        ),
        ("import sys\nsys.exit(3)", r"model.py, line 2: the code called sys.exit\(3\)"),
        ("\ndef build(width): pass", "model.py, line 2: TypeError"),
        ("\ndef build(): pass", r"model.py, line 2: build\(\) returned NoneType"),
    ],
)
def test_fault_is_located(tmp_path, source, message):
    (tmp_path / "model.py").write_text(source)
    with pytest.raises(CompileError, match=message):
        load_module(tmp_path / "model.py", "build", seed=0)


def test_missing_file_suggests_a_neighbour(tmp_path):
    (tmp_path / "model.py").touch()
    with pytest.raises(CompileError, match=r"no such model file; did you mean 'model\.py'"):
        load_module(tmp_path / "modle.py", "build", seed=0)


def test_a_folder_that_was_on_the_path_stays_on_it(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text("import torch\nbuild = torch.nn.Identity")
    monkeypatch.syspath_prepend(tmp_path)
    load_module(tmp_path / "model.py", "build", 0)
    assert sys.path.count(str(tmp_path)) == 1
