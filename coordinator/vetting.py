"""Tries updates on the gateway's trusted samples, as Zeno does (Xie et al., 2019).

A loss there would condemn any skewed device, whose update favours its own classes. So an update is
judged by how the model then ranks the samples, in the classes that it favours.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from coordinator.defence import Vet, Vetted
from coordinator.evidence import CHANCE, Fit
from fedling.codec.decode import added, decode
from fedling.data.blocks import DataError
from fedling.data.dataset import Samples
from fedling.plan.format import Array, Weights
from fedling.plan.predictor import Predictor

MIN_TRUSTED, MAX_TRUSTED = 20, 1000


class Vetter:
    def __init__(self, samples: Samples) -> None:
        self.plan = samples.data.plan
        count = min(len(samples), MAX_TRUSTED)
        self._batch = samples[np.random.default_rng(0).choice(len(samples), count, replace=False)]
        if count < MIN_TRUSTED or len(np.unique(self._batch.y)) < 2:
            raise DataError(
                f"data.trusted has {count} usable samples; it needs {MIN_TRUSTED} or more, "
                "with more than one label"
            )

    def vet(self, work: Vet) -> Vetted:
        by_rank = self.plan.recipe.task == "classification"
        fit: Callable[[Array], Fit] = partial(
            _ranking if by_rank else _correlation, self._batch.y, self._outputs(work.weights)
        )
        fits, specs = {}, self.plan.tensors
        for name, (payload, reach) in work.deltas.items():
            delta = decode(payload, specs)
            delta |= {
                s.name: delta[s.name] * reach
                for s in specs
                if s.role == "weight" and s.name in delta
            }
            fits[name] = fit(self._outputs(added(work.weights, delta)))
        return Vetted(fits)

    def _outputs(self, weights: Weights) -> Array:
        outputs = Predictor(self.plan).outputs(weights, self._batch.x).astype(np.float64)
        return np.nan_to_num(outputs.reshape(len(outputs), -1), posinf=0, neginf=0)


def _ranking(y: Array, *logits: Array) -> Fit:
    """The area under each class's ROC curve, weighed by how often the updated model says it.
    A class without trusted samples gives no evidence."""
    before, after = (each - np.logaddexp.reduce(each, 1, keepdims=True) for each in logits)
    classes = np.unique(y)
    shares = np.exp(after).mean(0)[classes]

    def weighed(measure: Callable[[Array, Array], float]) -> Iterator[float]:
        for each in (before, after):
            yield float(shares @ [measure(each[y == k, k], each[y != k, k]) for k in classes])

    (old, new), unknown = weighed(_area), 1 - float(shares.sum())
    old_margin, new_margin = weighed(lambda own, others: own.mean() - others.mean())
    return Fit(old + unknown, new + unknown, new <= old and new_margin < 0.9 * old_margin)


def _area(own: Array, others: Array) -> float:
    return float(np.sign(own[:, None] - others).mean() + 1) / 2


def _correlation(y: Array, *outputs: Array) -> Fit:
    """From 0 to 1, like an area. It ignores a shift, which skewed targets cause."""
    true, *said = ((each - each.mean(0)).ravel() for each in (y, *outputs))
    scales = (float(np.linalg.norm(true) * np.linalg.norm(each)) or 1 for each in said)
    old, new = (CHANCE + float(true @ e) / s / 2 for e, s in zip(said, scales, strict=True))
    return Fit(old, new, new < old - 0.002)
