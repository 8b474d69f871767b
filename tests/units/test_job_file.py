import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.jobs import edit

from coordinator.job import Job, Training
from coordinator.job_file import JobFile
from fedling.config import ConfigError


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "learning_rate",
            "learning_rat",
            "line 9: unknown key 'learning_rat'; did you mean 'learning_rate'",
        ),
        ("rounds:", "Rounds:", "line 3: unknown key 'Rounds'; did you mean 'rounds'"),
        (
            "  local_steps",
            "local_steps",
            "line 10: unknown key 'local_steps'; it belongs under 'training'",
        ),
        ("classification", "clasification", "line 2: task cannot be 'clasification'; did you mean"),
        ("0.05", "0,05", "line 9: training.learning_rate must be a number such as 0.5, not '0,05'"),
        ("0.05", ".nan", "line 9: training.learning_rate must be a number"),
        ("size: 16", "size: 0", "line 8: training.batch_size: expected 'int' >= 1"),
        ("size: 16", "size: yes", "line 8: training.batch_size must be a whole number"),
        ("rounds: 6", "rounds: 6\nrounds: 7", "line 4: 'rounds' is given twice"),
        ("rounds: 6\n", "", "missing key 'rounds'"),
        ("rounds: 6", "rounds: 6\nprivasy: {epsilon: 3}", "line 4: unknown key 'privasy'"),
        ("  batch_size", "\tbatch_size", "line 8: found character '\\t'"),
        ("rounds: ", "rounds:\N{NO-BREAK SPACE}", "no-break spaces with plain ones"),
        ("127.0.0.1:", "127.0.0.1:9", "line 12: broker: port out of range"),
    ],
)
def test_an_error_gives_the_line_and_the_cure(job, old, new, message):
    edit(job, old, new)
    with pytest.raises(ConfigError) as caught:
        JobFile.read(job)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("classification", "Classification").encode("utf-16"),
        lambda text: text.replace("0.05", "5e-2").replace("steps: 10", "steps: 010").encode(),
        lambda text: text.replace("16", "'16'").replace("rounds: 6", "rounds: 6\nquorum:").encode(),
    ],
)
def test_a_file_as_people_save_it_means_the_same(job, save):
    edit(job, job.read_text().partition("broker:")[2], "\n")
    clean = JobFile.read(job).job
    job.write_bytes(save(job.read_text()))
    assert JobFile.read(job).job == clean


def test_settings_override_single_keys(job):
    read = JobFile.read(job, settings=["training.batch_size=4", "rounds=endless"]).job
    assert (read.training.batch_size, read.training.local_steps, read.rounds) == (4, 10, "endless")
    with pytest.raises(
        ConfigError, match=r"--set training\.batchsize=4: .*did you mean 'batch_size'"
    ):
        JobFile.read(job, settings=["training.batchsize=4"])


def test_aliases_and_nesting_cannot_blow_up(job):
    levels = [f"&a{i + 1} [{', '.join([f'*a{i}'] * 9)}]" for i in range(12)]
    for text in (f"model: [&a0 x, {', '.join(levels)}]", "model: " + "[" * 5000, "model: &a [*a]"):
        job.write_text(text)
        with pytest.raises(ConfigError, match=r"more than|nested too deeply"):
            JobFile.read(job)


@given(st.text(alphabet="modelrunds: \n\t-[]{}&*!|>'\"0.,#?", max_size=40))
def test_any_text_is_a_job_or_a_config_error(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "any.yaml").write_text(
        f"model: m.py\nrounds: 1\n{text}"
    )
    try:
        assert JobFile.read(path).job.rounds >= 1
    except ConfigError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize(
    ("training", "rates"),
    [
        ({"learning_rate_schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"learning_rate_schedule": "cosine", "warmup_rounds": 1}, [0.5, 1, 0.75, 0.25]),
        ({"learning_rate_decay": 0.5}, [1, 0.5, 0.25, 0.125]),
        ({"learning_rate_schedule": "cosine", "warmup_rounds": 4}, [0.2, 0.4, 0.6, 0.8]),
    ],
)
def test_learning_rate_schedules(training, rates):
    job = Job("model.py", 4, training=Training(learning_rate=1, **training))
    assert [job.learning_rate(number) for number in range(1, 5)] == pytest.approx(rates)
