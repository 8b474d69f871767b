"""Which keys of a job go together. A `ValueError` here is shown with its place in the file."""

from typing import TYPE_CHECKING

from fedling.data.spec import listed
from fedling.plan.remedies import Augment

if TYPE_CHECKING:
    from coordinator.job import Job, JobPrivacy


def check_rules(job: "Job") -> None:
    if (job.quorum or 0) > job.devices_per_round:
        raise ValueError("quorum is above devices_per_round, so no round could close")
    if job.bytes_per_round and job.compression == "none":
        raise ValueError("bytes_per_round needs compression: auto")
    if job.rounds == "endless" and job.training.learning_rate_schedule != "constant":
        raise ValueError("a schedule needs a last round; use learning_rate_decay")
    if job.privacy:
        _check_privacy(job, job.privacy)
    _check_tasks(job)
    _check_data(job)


def _check_privacy(job: "Job", privacy: "JobPrivacy") -> None:
    training, data, by_sample = job.training, job.data, privacy.level == "sample"
    scores, shares = "held-out scores", "the shares of a device's classes"
    for key, given, need in (
        ("task: anomaly", job.task == "anomaly", f"{scores} for its threshold"),
        ("patience", job.patience, scores),
        ("training.personal_pull", training.personal_pull is not None, scores),
        ("training.local_norms", training.local_norms, scores),
        ("training.label_aware", by_sample and training.label_aware, shares),
        ("data.generator", by_sample and data.generator, shares),
        ("precision: int8", by_sample and training.precision == "int8", "a batch's ranges"),
        ("data.trusted", not by_sample and data.trusted, "each update by itself"),
    ):
        if given:
            raise ValueError(f"{key} cannot go with privacy, since it uses {need}")
    if job.rounds == "endless":
        raise ValueError("privacy spreads its budget over the rounds, so give their number")
    if data.format != "arrays" and not privacy.examples:
        lacking = "classes" if data.format == "images" else "columns, classes and ranges"
        if not (data.format == "images" and data.classes):
            raise ValueError(
                f"under privacy no device tells its {lacking}; name data that is not private "
                f"in privacy.examples{', or list data.classes' * (data.format == 'images')}"
            )


def _check_tasks(job: "Job") -> None:
    training, data = job.training, job.data
    for key, given, tasks in (
        ("training.class_weights", training.class_weights, ["classification"]),
        ("training.label_aware", training.label_aware, ["classification"]),
        (
            "training.augment",
            training.augment != Augment(),
            ["classification", "regression", "anomaly"],
        ),
        (
            "training.personal_pull",
            training.personal_pull is not None,
            ["classification", "regression"],
        ),
        ("training.local_norms", training.local_norms, ["classification", "regression"]),
        ("data.generator", data.generator, ["classification"]),
        ("data.trusted", data.trusted, ["classification", "regression"]),
        ("data.anchor", data.anchor, ["classification", "regression", "anomaly"]),
        ("data.classes", data.classes, ["classification", "generation"]),
        ("data.normal", data.normal, ["anomaly"]),
    ):
        if given and job.task not in tasks:
            raise ValueError(f"{key} needs task: {' or '.join(tasks)}")
    if data.trusted and job.defences == "none":
        raise ValueError("data.trusted needs defences: auto")
    if (training.personal_pull is not None or training.local_norms) and not data.holdout:
        raise ValueError("a device judges its own model on held-out data; raise data.holdout")
    if job.task == "generation" and not data.classes:
        raise ValueError("task: generation needs the list of data.classes")


def _check_data(job: "Job") -> None:
    data, labels = job.data, listed(job.data.label)
    if not data.holdout and (job.patience or job.task == "anomaly"):
        raise ValueError("`patience` and an anomaly's threshold need a data.holdout above 0")
    if data.format == "table" and job.task != "anomaly" and not labels:
        raise ValueError("give data.label: the name of the column to learn, or its position from 0")
    if data.format in ("images", "audio") and job.task == "regression":
        raise ValueError(
            f"{data.format} have classes for labels; regression needs a table or arrays"
        )
    if data.pattern and job.spec.task == "classification" and "{label}" not in data.pattern:
        raise ValueError("data.pattern needs a {label}, as in '{label}_*.wav'")
    if len(labels) > 1 and job.task != "regression":
        raise ValueError("several columns in data.label need task: regression")
    if data.horizon and job.task == "anomaly":
        raise ValueError("data.horizon is for forecasts, and an anomaly is found in its window")
