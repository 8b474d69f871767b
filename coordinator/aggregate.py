"""How a round's updates are weighed, and their mean.

Updates are weighed by samples (FedAvg; McMahan et al., 2017) and discounted when late (FedBuff;
Nguyen et al., 2022). Under `schedule: auto` each is also scaled to the same number of steps
(FedNova; Wang et al., 2020).
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from coordinator.changes import Change, Sum, length_in
from coordinator.job import Job, ServerOptimizer
from fedling.codec.tensors import length_of
from fedling.plan.format import TensorSpec, Weights
from fedling.privacy.gaussian import Gaussian

MOMENTUM = 0.6
RATES: dict[ServerOptimizer, float] = {"adam": 0.01, "spectral": 1.5}
MAX_STEP_GAIN = 8.0
TAPERED_SHARE = 0.6


class Voice(Struct, frozen=True):
    """What an update counts for. `weights` and `buffers` are the shares of their length that the
    defences leave them."""

    samples: float
    steps: int
    late: int
    weights: float = 1.0
    buffers: float = 1.0


class Factor(Struct, frozen=True, array_like=True):
    """What an update is multiplied by: its buffers by `share`, its weights by `share * gain`.

    `samples` is its part of the round's samples, before any discount.
    """

    share: float
    gain: float
    samples: float = 1.0


class Noising(Struct, frozen=True):
    """Its key is as secret as the updates. A restart needs it to repeat the round."""

    key: bytes
    deviation: float


class Mix(Struct, frozen=True):
    """With the updates, all that it takes to repeat a round. The model also moves back to the
    mean of its last `averaged` versions."""

    factors: dict[str, Factor]
    momentum: float
    averaged: int = 0
    taper: float = 1.0
    optimizer: ServerOptimizer = "momentum"
    rate: float = 1.0
    noising: Noising | None = None


@dataclass(frozen=True)
class Mean:
    """`lengths` are what each weight's mean would measure if all devices had agreed."""

    weights: Weights
    buffers: Weights
    lengths: dict[str, float]


def mix_of(
    voices: Mapping[str, Voice],
    round_number: int,
    job: Job,
    averaged: int = 0,
    tapered: bool = False,
) -> Mix:
    """`tapered` says that the devices have applied the taper themselves."""
    taper, auto = taper_of(round_number, job), job.schedule == "auto"
    samples = sum(voice.samples for voice in voices.values()) or 1
    mean_steps = sum(voice.samples * voice.steps for voice in voices.values()) / samples
    factors = {}
    for name, voice in sorted(voices.items()):
        share = voice.buffers * voice.samples / samples / math.sqrt(1 + voice.late)
        gain = min(mean_steps / voice.steps, MAX_STEP_GAIN) * (1 if tapered else taper)
        gain = (gain if auto else 1.0) * voice.weights / voice.buffers
        factors[name] = Factor(share, gain, voice.samples / samples)
    server, optimizer = job.server, _optimizer_of(job, len(voices))
    momentum = MOMENTUM * (optimizer != "average") if server.momentum is None else server.momentum
    # A late update already pushes along an old direction, so it earns no momentum on top.
    momentum *= sum(voice.samples for voice in voices.values() if not voice.late) / samples
    rate = server.learning_rate or RATES.get(optimizer, 1.0)
    return Mix(factors, momentum, averaged, taper, optimizer, rate)


def _optimizer_of(job: Job, updates: int) -> ServerOptimizer:
    if job.server.optimizer != "auto":
        return job.server.optimizer
    if job.schedule != "auto":
        return "average"
    return "spectral" if updates > 1 and not job.privacy else "momentum"


def taper_of(round_number: int, job: Job) -> float:
    """Steps shrink through a job's later rounds, so that the model settles, and does not lean
    toward whichever devices happened to be online at the end."""
    if job.rounds == "endless" or job.schedule != "auto":
        return 1.0
    return min((job.rounds - round_number + 1) / (int(job.rounds * TAPERED_SHARE) + 1), 1.0)


def combine(
    deltas: Iterable[tuple[Mapping[str, Change], Factor]],
    specs: Sequence[TensorSpec],
    noising: Noising | None = None,
) -> Mean:
    """Folds the deltas in as they come, so memory does not grow with the fleet.

    A tensor's step is the mean over the devices that trained it, so one that left it frozen does
    not slow it down. With noise that would stretch the others past their bound, and is not done.
    """
    roles = {spec.name: spec.role for spec in specs}
    sums = {s.name: Sum(s) for s in specs if s.role not in ("frozen", "counter")}
    counters = {s.name: np.zeros(s.shape, s.dtype) for s in specs if s.role == "counter"}
    samples, covered = 0.0, dict.fromkeys(sums, 0.0)
    lengths = {name: 0.0 for name in sums if roles[name] == "weight"}
    for delta, factor in deltas:
        samples += factor.samples
        for name, change in delta.items():
            if name in counters:
                np.maximum(counters[name], np.asarray(change), out=counters[name])
                continue
            scale = factor.share * (factor.gain if name in lengths else 1)
            sums[name].add(change, scale)
            covered[name] += factor.samples
            if name in lengths:
                lengths[name] += scale * length_in(change)
    total = {name: each.total() for name, each in sums.items()}
    if noising:
        gaussian = Gaussian(noising.key)
        noisy = {n: total[n] + gaussian.draw(total[n].shape, noising.deviation) for n in lengths}
        return Mean(noisy, {}, {name: length_of(tensor) for name, tensor in noisy.items()})
    for name in total:
        if 0 < covered[name] < samples:
            total[name] *= np.float32(samples / covered[name])
            if name in lengths:
                lengths[name] *= samples / covered[name]
    return Mean({name: total.pop(name) for name in lengths}, total | counters, lengths)


def keep_variances_positive(step: Weights, model: Weights, specs: Sequence[TensorSpec]) -> Weights:
    """A late update's change of a variance may exceed what is left of it."""
    variances = (spec.name for spec in specs if spec.role == "variance")
    return step | {name: np.maximum(step[name], -0.999 * model[name]) for name in variances}
