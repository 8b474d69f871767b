"""Varies each sample of a batch at random. What moves in from beyond an edge repeats the edge."""

import numpy as np

from fedling.data.spec import DataSpec
from fedling.plan.format import Array, Plan
from fedling.plan.remedies import Augment


def time_axis(spec: DataSpec) -> int:
    """Of a batch. A table's window comes first, and all else has time last, as torch's Conv1d."""
    return 1 if spec.window else -1


def varied(x: Array, y: Array, plan: Plan, rng: np.random.Generator) -> tuple[Array, Array]:
    """An autoencoder's targets are its inputs, and vary with them."""
    x = augmented(x, plan.remedies.augment, plan.schema.spec, rng)
    return x, x.reshape(y.shape) if plan.recipe.task == "anomaly" else y


def augmented(x: Array, augment: Augment, spec: DataSpec, rng: np.random.Generator) -> Array:
    if augment.crop:
        x = _shifted(_shifted(x, -2, augment.crop, rng), -1, augment.crop, rng)
    if augment.shift:
        x = _shifted(x, time_axis(spec), augment.shift, rng)
    if augment.flip:
        x = np.where(rng.random((len(x), *[1] * (x.ndim - 1))) < 0.5, x[..., ::-1], x)
    if augment.noise:
        x = x + np.float32(augment.noise) * rng.standard_normal(x.shape, np.float32)
    return x


def _shifted(x: Array, axis: int, most: int, rng: np.random.Generator) -> Array:
    x = np.moveaxis(x, axis, 1)
    places = np.arange(x.shape[1]) + rng.integers(-most, most + 1, (len(x), 1))
    moved: Array = x[np.arange(len(x))[:, None], places.clip(0, x.shape[1] - 1)]
    return np.moveaxis(moved, 1, axis)
