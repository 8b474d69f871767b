"""From scores, which add up across devices, to the figures that people read."""

import math
from collections.abc import Collection

from fedling.data.spec import Task
from fedling.protocol.messages import COUNTED_CLASSES, Score

BINS_PER_OCTAVE = 16


def joined(scores: Collection[Score]) -> Score:
    counts: dict[int, tuple[int, int, int]] = {}
    for key, (a, b, c) in (item for score in scores for item in score.counts.items()):
        before = counts.get(key, (0, 0, 0))
        counts[key] = before[0] + a, before[1] + b, before[2] + c
    loss, absolute, total, squares = (math.fsum(s.sums[i] for s in scores) for i in range(4))
    return Score(0, sum(s.samples for s in scores), (loss, absolute, total, squares), counts)


def metrics_of(task: Task, score: Score, threshold: float | None = None) -> dict[str, float]:
    """The first is the one by which versions are compared."""
    if not score.samples:
        return {}
    if task == "anomaly":
        return _anomaly(score, threshold)
    return _classification(score) if task == "classification" else _regression(score)


def badness(task: Task, score: Score) -> tuple[float, ...]:
    metrics = metrics_of(task, score)
    if task == "classification":
        return -metrics["accuracy"], metrics["loss"]
    return (next(iter(metrics.values()), math.inf),)


def threshold_of(score: Score, false_alarms: float) -> float | None:
    """The lowest edge of a bin that at most this share of the normal samples reach."""
    allowed = false_alarms * sum(normal for normal, _, _ in score.counts.values())
    for key, (normal, _, _) in sorted(score.counts.items(), reverse=True):
        if (allowed := allowed - normal) < 0:
            return math.pow(2, (key + 1) / BINS_PER_OCTAVE)
    return None


def _classification(score: Score) -> dict[str, float]:
    rows = score.counts.values()
    metrics = {
        "accuracy": sum(r[2] for r in rows) / score.samples,
        "loss": score.sums[0] / score.samples,
    }
    present = [2 * right / (true + said) for true, said, right in rows if true]
    return metrics | (
        {"f1": sum(present) / len(present)}
        if present and COUNTED_CLASSES not in score.counts
        else {}
    )


def _regression(score: Score) -> dict[str, float]:
    error, absolute, mean, square = (each / score.samples for each in score.sums)
    metrics, variance = {"rmse": math.sqrt(abs(error)), "mae": absolute}, square - mean * mean
    return metrics | ({"r2": 1 - error / variance} if variance > 1e-12 * square else {})


def _anomaly(score: Score, threshold: float | None) -> dict[str, float]:
    bins = sorted(score.counts.items())
    normal, faulty = (sum(row[i] for _, row in bins) for i in (0, 1))
    metrics = {"error": score.sums[0] / normal} if normal else {}
    if normal and faulty:
        below = ordered = 0.0
        for _, (normals, faults, _) in bins:
            ordered, below = ordered + faults * (below + normals / 2), below + normals
        metrics["auc"] = ordered / normal / faulty
    if threshold:
        first = round(BINS_PER_OCTAVE * math.log2(threshold))
        false, true = (sum(row[i] for key, row in bins if key >= first) for i in (0, 1))
        metrics |= {"threshold": threshold} | ({"false_alarms": false / normal} if normal else {})
        if faulty:
            metrics |= {"precision": true / max(true + false, 1), "recall": true / faulty}
            metrics["f1"] = 2 * true / (true + false + faulty)
    return metrics
