"""What a device trains on: its own samples, with anchor and generated ones mixed in, augmented.

Anchors are from Zhao et al. (2018), and the offsets of a label-aware loss from Menon et al. (2021).
"""

import math
from dataclasses import dataclass

import numpy as np

from fedling.data.augment import varied
from fedling.data.dataset import Dataset
from fedling.data.diffusion import generate
from fedling.data.names import key_of
from fedling.data.scaling import model_inputs, raw_inputs
from fedling.errors import FedlingError
from fedling.plan import ports
from fedling.plan.batches import blank_batch
from fedling.plan.format import Array, Plan
from fedling.plan.memory import GENERATED_BYTES
from fedling.plan.remedies import Anchor, Augment, Generator
from fedling.plan.runtime import Resources, Session

ANCHOR_SHARE, MAX_GENERATED_SHARE = 0.25, 0.25
"""Of a batch."""

LACKING = 0.1
"""A device lacks a class of which it has less than this part of an even share."""

GENERATED_PER_CLASS = 200
PRIOR_FLOOR = 0.1
"""In even shares. Without it a device would never learn that its samples are not the others'."""


@dataclass(frozen=True)
class _Pool:
    x: Array
    y: Array
    share: float


class Lessons:
    def __init__(self, data: Dataset) -> None:
        self.data, plan, self._pools = data, data.plan, list[_Pool]()
        anchor, generator = plan.remedies.anchor, plan.remedies.generator
        own = data.train.class_shares() if generator or plan.recipe.label_aware else np.ones(1)
        if anchor:
            self._pools.append(_anchors(anchor, plan))
        if generator:
            self._pools += _generated(generator, plan, own < LACKING / len(own))
        self.offsets = self._offsets(own) if plan.recipe.label_aware else None

    @property
    def repeat(self) -> bool:
        """Whether a row always gives the same sample."""
        plan = self.data.plan
        return plan.remedies.augment == Augment() and not (self._pools or plan.schema.generated)

    def batch(self, rows: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        plan, train = self.data.plan, self.data.train
        if not len(rows):
            return blank_batch(plan, 0)
        batch = self.data.batch(train.ends[rows], rng)
        x, y = batch.x, batch.y
        if self._pools:
            turns, start = rng.random(len(rows)), 0.0
            x, y = x.copy(), y.copy()
            for pool in self._pools:
                places = np.flatnonzero((start <= turns) & (turns < (start := start + pool.share)))
                picks = rng.integers(len(pool.y), size=len(places))
                x[places] = pool.x[picks] / (255 if pool.x.dtype == np.uint8 else 1)
                y[places] = pool.y[picks]
        return varied(x, y, plan, rng)

    def _offsets(self, own: Array) -> Array:
        shares = own * (1 - sum(pool.share for pool in self._pools))
        for pool in self._pools:
            shares += pool.share * np.bincount(pool.y, minlength=len(own)) / len(pool.y)
        offsets: Array = np.log(shares * len(own) + PRIOR_FLOOR, dtype=np.float32)
        return offsets


def _anchors(anchor: Anchor, plan: Plan) -> _Pool:
    sample, labelled = plan.recipe.sample, plan.recipe.task == "classification"
    x = np.frombuffer(anchor.x, np.uint8 if anchor.scaled else sample.dtype)
    y = np.frombuffer(anchor.y, np.int64 if labelled else np.float32)
    x = x.reshape(-1, *sample.shape)
    return _Pool(x, y if labelled else y.reshape(len(x), *plan.output_shape), ANCHOR_SHARE)


def outputs_of(generator: Generator, plan: Plan) -> list[int]:
    """The model's output for each of the generator's classes, or -1."""
    known = plan.schema.classes or map(str, range(plan.output_shape[0]))
    places = {key_of(name): output for output, name in enumerate(known)}
    return [places.get(key_of(name), -1) for name in generator.classes]


def _generated(generator: Generator, plan: Plan, lacking: Array) -> list[_Pool]:
    outputs = outputs_of(generator, plan)
    wanted = [i for i, output in enumerate(outputs) if output >= 0 and lacking[output]]
    if not wanted:
        return []
    shape, session = plan.recipe.sample.shape, Session(generator.graph, Resources(frugal=True))
    count = min(GENERATED_PER_CLASS * len(wanted), GENERATED_BYTES // (4 * math.prod(shape)))
    labels, rng = np.resize(wanted, max(count, len(wanted))), np.random.default_rng(list(wanted))
    x = np.empty((len(labels), math.prod(shape)), np.float32)
    for rows in np.array_split(np.arange(len(labels)), -(-len(labels) // plan.part_size)):
        x[rows] = generate(
            lambda noisy: session.run({ports.SAMPLES: noisy})[ports.OUTPUT],
            labels[rows],
            len(outputs),
            x.shape[1],
            rng,
        )
    if not np.isfinite(x).all():
        raise FedlingError("data.generator makes samples that are not finite")
    share = min(len(wanted) / len(lacking), MAX_GENERATED_SHARE)
    x = model_inputs(raw_inputs(x.reshape(-1, *shape), generator.inputs, plan), plan)
    return [_Pool(x, np.array(outputs)[labels], share)]
