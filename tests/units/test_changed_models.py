"""When `fedling serve` carries a saved job on, and when it begins a new one."""

import os
from contextlib import closing

import numpy as np
import pytest
from support.jobs import edit

from coordinator.editions import Setup
from coordinator.job_file import JobFile
from coordinator.records import PROGRESS_KEY, Progress
from coordinator.serve import open_job
from coordinator.workshop import Workshop
from fedling.compiler.errors import CompileError
from fedling.packing import pack, unpack
from fedling.store import Store

MODEL = """\
from pathlib import Path
import numpy as np, torch
from nets.layers import WIDTH

def build():
    model = torch.nn.Sequential(torch.nn.Linear(24, WIDTH), torch.nn.Linear(WIDTH, 3))
    model[0].bias.data = torch.tensor(np.random.rand(WIDTH)).float()
    model[1].bias.data = torch.tensor(np.load(Path(__file__).with_name("bias.npy"))).float()
    return model
"""


def served(job, *settings):
    job_file = JobFile.read(job, settings=settings)
    with closing(open_job(job_file, Workshop(job_file, bytes(32), os.urandom))) as store:
        return unpack(store.load()["setup"], Setup)


def test_only_a_change_of_the_model_itself_begins_a_new_job(job):
    job.with_name("model.py").write_text(MODEL)
    (layers := job.parent / "nets/layers.py").parent.mkdir()
    layers.write_text("WIDTH = 8")
    np.save(job.with_name("bias.npy"), np.zeros(3))
    first = served(job)
    assert first.files == ["bias.npy", "model.py", "nets/layers.py"]

    job.with_name("plot.py").write_text("print('unrelated')")
    layers.write_text("WIDTH = 8  # a comment")
    carried_on = served(job, "training.batch_size=4")
    assert (carried_on.job, carried_on.plan.recipe.batch_size) == (first.job, 4)
    layers.write_text("WIDTH = ")
    with pytest.raises(CompileError):
        served(job)
    assert [folder.name for folder in job.parent.glob("state/jobs/*")] == ["job"]

    layers.write_text("WIDTH = 9")
    wider = served(job)
    np.save(job.with_name("bias.npy"), np.ones(3))
    assert len({first.job, wider.job, served(job).job}) == 3


def test_a_mistake_that_is_undone_brings_the_trained_job_back(job):
    first = served(job)
    with closing(Store(JobFile.read(job).store)) as store:
        store.commit({PROGRESS_KEY: pack(Progress(version=3))})
    edit(job.with_name("model.py"), "Linear(24,", "Linear(25,")
    job_file = JobFile.read(job, settings=["data.test="])
    with closing(open_job(job_file, Workshop(job_file, bytes(32), os.urandom))) as store:
        assert not store.load()
    edit(job.with_name("model.py"), "Linear(25,", "Linear(24,")
    assert served(job, "data.test=").job == first.job
    assert [folder.name for folder in job.parent.glob("state/jobs/*")] == ["job"]
