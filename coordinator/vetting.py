"""Tries updates on the gateway's trusted samples, as Zeno does (Xie et al., 2019).

A loss there would condemn any skewed device, whose update favours its own classes. So an update is
judged by how well the model then tells apart the very classes that it favours.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from coordinator.defence import Vet, Vetted
from coordinator.evidence import CHANCE, Fit
from fedling.codec.decode import added, decode
from fedling.data.blocks import DataError
from fedling.data.dataset import Samples
from fedling.plan.format import Array, Weights
from fedling.plan.predictor import Predictor
from fedling.scoring import log_chances

MIN_TRUSTED, MAX_TRUSTED = 20, 1000
LEAST_MIXTURE = 0.25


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


def _ranking(y: Array, before: Array, after: Array) -> Fit:
    """The share of pairs of samples that are put the right way round between their two classes.
    A pair counts by how often the updated model says both. What is left gives no evidence: classes
    without trusted samples, and most of an update that favours only one."""
    shares = np.exp(log_chances(after)).mean(0) ** 2
    shares /= shares.sum()
    each = shares[y] / np.bincount(y)[y]
    weights = np.outer(each, each) * (y[:, None] != y) / max(1 - shares @ shares, LEAST_MIXTURE)
    leads = [logits[np.arange(len(y)), y][:, None] - logits[:, y] for logits in (before, after)]
    margins = [lead + lead.T for lead in leads]
    old, new = (1 - float(np.sum(weights * (1 - np.sign(m)))) / 2 for m in margins)
    old_margin, new_margin = (float(np.sum(weights * m)) for m in margins)
    telling = old_margin > 0 and new <= old and weights.sum() > 0.5
    return Fit(old, new, new_margin / old_margin if telling else 1.0)


def _correlation(y: Array, *outputs: Array) -> Fit:
    """From 0 to 1, like a share of pairs. It ignores a shift, which skewed targets cause."""
    true, *said = ((each - each.mean(0)).ravel() for each in (y, *outputs))
    scales = (float(np.linalg.norm(true) * np.linalg.norm(each)) or 1 for each in said)
    old, new = (CHANCE + float(true @ e) / s / 2 for e, s in zip(said, scales, strict=True))
    return Fit(old, new, (new - CHANCE) / (old - CHANCE) if CHANCE < old > new else 1.0)
