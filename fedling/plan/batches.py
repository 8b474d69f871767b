"""Checks a batch, and cuts it into the parts that a plan's step takes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedling.errors import FedlingError
from fedling.plan.binding import check_samples
from fedling.plan.format import Array, Plan


@dataclass(frozen=True)
class Part:
    """Some rows of a batch, and each one's share of the whole batch's loss."""

    rows: Array
    targets: Array
    shares: Array

    def only(self, kept: Array) -> "Part":
        return Part(self.rows[kept], self.targets[kept], self.shares[kept])

    def padded(self, size: int) -> "Part":
        """Repeats have no share. Unlike zeros, they cannot upset a logarithm or a scale."""
        count = len(self.rows)
        if count == size:
            return self
        index = np.arange(size)
        shares = self.shares[index % count] * (index < count)
        return Part(self.rows[index % count], self.targets[index % count], shares)


def parts(plan: Plan, x: Array, y: Array) -> Iterator[Part]:
    """As few as will do, and of even size, so that BatchNorm sees no lone straggler. A private
    batch has any size, and no sample's share depends on another."""
    size, count, private = plan.recipe.batch_size, len(x), plan.recipe.privacy
    if not (private or 1 <= count <= size):
        raise FedlingError(f"a step takes 1 to {size} samples, not {count}")
    check_samples(plan.recipe.sample, x)
    targets, weights = _checked_targets(plan, y, count), plan.recipe.class_weights
    shares = np.array(weights, np.float32)[targets] if weights else np.ones(count, np.float32)
    shares /= max(weights, default=1) if private else shares.sum()
    stride = -(-count // plan.part_size)
    for first in range(stride):
        rows = np.arange(first, count, stride)
        yield Part(rows, targets[rows], shares[rows])


def blank_batch(plan: Plan, count: int) -> tuple[Array, Array]:
    x = np.zeros((count, *plan.recipe.sample.shape), plan.recipe.sample.dtype)
    if plan.recipe.task == "classification":
        return x, np.zeros(count, np.int64)
    return x, np.zeros((count, *plan.output_shape), np.float32)


def _checked_targets(plan: Plan, y: Array, count: int) -> Array:
    regression = plan.recipe.task != "classification"
    shape = (count, *plan.output_shape) if regression else (count,)
    if y.shape != shape:
        raise FedlingError(f"the targets have shape {y.shape}, and the step needs {shape}")
    if regression:
        return y.astype(np.float32, copy=False)
    (classes,) = plan.output_shape
    if y.dtype.kind not in "biu" or y.min(initial=0) < 0 or y.max(initial=0) >= classes:
        raise FedlingError(f"labels must be whole numbers from 0 to {classes - 1}")
    return y.astype(np.int64, copy=False)
