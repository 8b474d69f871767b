"""How a round's updates become one step of the model.

Updates are weighed by samples (FedAvg; McMahan et al., 2017) and discounted when late (FedBuff;
Nguyen et al., 2022). Under `schedule: auto` each is also scaled to the same number of steps
(FedNova; Wang et al., 2020), and the mean gains momentum (FedAvgM; Hsu et al., 2019).
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec import Struct

from coordinator.job import Job
from fedling.plan.format import TensorSpec, Weights
from fedling.protocol.messages import Update

MOMENTUM = 0.6
MAX_COASTING = 3.0
"""In lengths of the round's own step. A steady course reaches half of that."""

MAX_STEP_GAIN = 8.0
TAPERED_SHARE = 0.25


class Factor(Struct, frozen=True, array_like=True):
    """What an update is multiplied by: its buffers by `share`, its weights by `share * gain`.

    `samples` is its part of the round's samples, before any discount.
    """

    share: float
    gain: float
    samples: float = 1.0


class Mix(Struct, frozen=True):
    """With the updates, all that it takes to repeat a round. The model also moves back to the
    mean of its last `averaged` versions."""

    factors: dict[str, Factor]
    momentum: float
    averaged: int = 0
    taper: float = 1.0


def mix_of(
    updates: Mapping[str, Update],
    round_number: int,
    job: Job,
    averaged: int = 0,
    tapered: bool = False,
) -> Mix:
    """`tapered` says that the devices have applied the taper themselves."""
    taper = taper_of(round_number, job)
    auto, samples = job.schedule == "auto", sum(update.samples for update in updates.values())
    mean_steps = sum(update.samples * update.steps for update in updates.values()) / samples
    factors = {}
    for name, update in sorted(updates.items()):
        share = update.samples / samples / math.sqrt(1 + round_number - update.round)
        gain = min(mean_steps / update.steps, MAX_STEP_GAIN) * (1 if tapered else taper)
        factors[name] = Factor(share, gain if auto else 1.0, update.samples / samples)
    # A late update already pushes along an old direction, so it earns no momentum on top.
    on_time = sum(update.samples for update in updates.values() if update.round == round_number)
    momentum = MOMENTUM * (on_time / samples) if auto else 0.0
    return Mix(factors, momentum, averaged, taper)


def taper_of(round_number: int, job: Job) -> float:
    """Steps shrink through a job's last rounds, so that the final model does not lean toward
    whichever devices happened to be online at the end."""
    if job.rounds == "endless" or job.schedule != "auto":
        return 1.0
    return min((job.rounds - round_number + 1) / (int(job.rounds * TAPERED_SHARE) + 1), 1.0)


def braked_momentum(mix: Mix, step: Weights, velocity: Weights) -> float:
    """Devices that have all but converged send little, and the old velocity would then carry the
    model far past their optimum."""

    def length(tensors: Weights) -> float:
        flat = (tensors[name].ravel() for name in velocity)
        return math.sqrt(sum(np.einsum("i,i->", each, each, dtype=np.float64) for each in flat))

    return (
        min(mix.momentum, MAX_COASTING * length(step) / mix.taper / (length(velocity) or 1e-30))
        if velocity
        else mix.momentum
    )


def combine(deltas: Iterable[tuple[Weights, Factor]], specs: Sequence[TensorSpec]) -> Weights:
    """Folds the deltas in one at a time, so memory does not grow with the fleet.

    A tensor's step is the mean over the devices that trained it, so one that left it frozen does
    not slow it down.
    """
    roles = {spec.name: spec.role for spec in specs}
    total = {s.name: np.zeros(s.shape, s.dtype) for s in specs if s.role != "frozen"}
    samples, covered = 0.0, dict.fromkeys(total, 0.0)
    for delta, factor in deltas:
        samples += factor.samples
        for name, change in delta.items():
            covered[name] += factor.samples
            if roles[name] == "counter":
                np.maximum(total[name], change, out=total[name])
            else:
                gain = factor.gain if roles[name] == "weight" else 1.0
                total[name] += np.float32(factor.share * gain) * change
    for name in total:
        if roles[name] != "counter" and 0 < covered[name] < samples:
            total[name] *= np.float32(samples / covered[name])
    return total


def keep_variances_positive(step: Weights, model: Weights, specs: Sequence[TensorSpec]) -> Weights:
    """A late update's change of a variance may exceed what is left of it."""
    variances = (spec.name for spec in specs if spec.role == "variance")
    return step | {name: np.maximum(step[name], -0.999 * model[name]) for name in variances}
