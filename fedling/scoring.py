"""Scores a model on samples: a device's held-out ones, or the gateway's test set."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace

from fedling.data.dataset import Batch, Samples
from fedling.data.scaling import unscaled
from fedling.metrics import BINS_PER_OCTAVE, joined
from fedling.plan.format import Array, Plan
from fedling.protocol.messages import COUNTED_CLASSES, MAX_SUM, Score

VALUES_AT_ONCE = 2**16


def score_of(
    model: Callable[[Array], Array], plan: Plan, samples: Samples, positions: Array
) -> Score:
    """It is empty if an output is not finite."""
    total, mark = Score(), 0
    for batch in batches_of(plan, samples, positions):
        mark = zlib.crc32(batch.y.tobytes(), zlib.crc32(batch.x.tobytes(), mark))
        with np.errstate(all="ignore"):
            sums, counts = _MEASURES[plan.recipe.task](model(batch.x), batch, plan)
        if not (np.abs(np.add(total.sums, sums)) < MAX_SUM).all():
            return Score()
        a, b, c, d = map(float, sums)
        total = joined([total, Score(0, len(batch.x), (a, b, c, d), counts)])
    return replace(total, mark=mark % 2**16)  # Too short to tell anything of them.


def batches_of(plan: Plan, samples: Samples, positions: Array) -> Iterator[Batch]:
    values = int(np.prod(plan.recipe.sample.shape) + np.prod(plan.output_shape))
    step = plan.part_size * max(VALUES_AT_ONCE // (values * plan.part_size), 1)
    return (samples[positions[first : first + step]] for first in range(0, len(positions), step))


def log_chances(logits: Array) -> Array:
    wide = logits.astype(np.float64)
    return np.asarray(wide - np.logaddexp.reduce(wide, 1, keepdims=True))


def anomaly_scores(outputs: Array, x: Array) -> Array:
    """Each sample's mean squared error of reconstruction."""
    errors = outputs.reshape(len(x), -1).astype(np.float64) - x.reshape(len(x), -1)
    scores: Array = np.square(errors).mean(1)
    return scores


_Measure = tuple[tuple[float, ...], dict[int, tuple[int, int, int]]]


def _classification(logits: Array, batch: Batch, _plan: Plan) -> _Measure:
    losses, said = -log_chances(logits)[np.arange(len(logits)), batch.y], logits.argmax(1)
    kinds = (np.minimum(each, COUNTED_CLASSES) for each in (batch.y, said, said[said == batch.y]))
    return (losses.sum(), 0, 0, 0), _counts(*kinds)


def _regression(outputs: Array, batch: Batch, plan: Plan) -> _Measure:
    """In the targets' own units. The spread of several targets has no one figure."""
    said, true = (unscaled(each, plan.schema.targets) for each in (outputs, batch.y))
    errors, single = said - true, true * (true.shape[1] == 1)
    parts = np.square(errors), np.abs(errors), single, np.square(single)
    return tuple(part.mean(1).sum() for part in parts), {}


def _anomaly(outputs: Array, batch: Batch, _plan: Plan) -> _Measure:
    errors = anomaly_scores(outputs, batch.x)
    bins = np.nan_to_num(np.floor(BINS_PER_OCTAVE * np.log2(errors)))
    bins = bins.clip(-COUNTED_CLASSES // 2, COUNTED_CLASSES // 2).astype(int)
    return (errors[~batch.faulty].sum(), 0, 0, 0), _counts(
        bins[~batch.faulty], bins[batch.faulty], bins[:0]
    )


def _counts(*kinds: Array) -> dict[int, tuple[int, int, int]]:
    a, b, c = (Counter(kind.tolist()) for kind in kinds)
    return {key: (a[key], b[key], c[key]) for key in sorted(a | b | c)}


_MEASURES = {
    "classification": _classification,
    "regression": _regression,
    "anomaly": _anomaly,
    "generation": _regression,
}
