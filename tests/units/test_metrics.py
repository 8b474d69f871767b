"""Scores that are added up over devices give what scikit-learn gives for the pooled samples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle
from support.data import dataset, everything

from fedling.metrics import joined, metrics_of, threshold_of
from fedling.scoring import anomaly_scores, score_of


def pooled(tmp_path_factory, task, x, y, model):
    np.savez(file := tmp_path_factory.mktemp("scores") / "a.npz", x=x, y=y)
    data = dataset(
        file,
        "classification" if task == "classification" else task,
        3 if task == "classification" else 1,
    )
    samples = type(data)(data.stock, data.plan, all_held=True).held
    parts = np.array_split(np.arange(len(samples)), 3)
    return joined([score_of(model, data.plan, samples, part) for part in parts]), everything(
        samples
    )


@given(st.integers(0, 100))
def test_classification(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    y = np.append([0, 1, 2], rng.choice(3, 60, p=[0.7, 0.2, 0.1]))
    logits = (np.eye(3)[y] + rng.normal(size=(63, 3))).astype(np.float32)
    score, _ = pooled(tmp_path_factory, "classification", logits, y, lambda x: x)
    said, chances = logits.argmax(1), np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    expected = (
        oracle.accuracy_score(y, said),
        oracle.log_loss(y, chances),
        oracle.f1_score(y, said, average="macro"),
    )
    assert tuple(metrics_of("classification", score).values()) == pytest.approx(expected, rel=1e-5)


def test_regression(tmp_path_factory):
    said, y = np.random.default_rng(0).normal(50, [[4], [9]], (2, 70)).astype(np.float32)
    score, _ = pooled(tmp_path_factory, "regression", said[:, None], y, lambda x: x)
    expected = oracle.root_mean_squared_error, oracle.mean_absolute_error, oracle.r2_score
    assert list(metrics_of("regression", score).values()) == pytest.approx(
        [f(y, said) for f in expected], rel=1e-5
    )


def test_anomalies(tmp_path_factory):
    y = np.arange(3000) % 10 == 0
    x = np.random.default_rng(0).normal(size=(3000, 6)) * (1 + y[:, None])
    score, batch = pooled(tmp_path_factory, "anomaly", x, y, np.zeros_like)
    errors, threshold = anomaly_scores(0 * batch.x, batch.x), threshold_of(score, 0.05)
    found, alarms = metrics_of("anomaly", score, threshold), errors >= threshold
    assert 0.035 < found["false_alarms"] == alarms[~y].mean() <= 0.05
    assert found["auc"] == pytest.approx(oracle.roc_auc_score(y, errors), abs=2e-3)
    expected = oracle.precision_recall_fscore_support(y, alarms, average="binary")[:3]
    assert (found["precision"], found["recall"], found["f1"]) == pytest.approx(expected)
