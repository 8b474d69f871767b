"""Between the values in users' files and those that the model takes and gives."""

import numpy as np

from fedling.data.spec import MAX_INPUT, Scaling
from fedling.plan.format import Array, Plan


def model_inputs(x: Array, plan: Plan) -> Array:
    if x.dtype == np.uint8:
        return x / np.float32(255)
    x = x.astype(plan.recipe.sample.dtype, copy=False)
    if plan.schema.inputs is None:
        return x
    return scaled(x, plan.schema.inputs, _shape_of(plan)).clip(-MAX_INPUT, MAX_INPUT)


def raw_inputs(x: Array, scaling: Scaling | None, plan: Plan) -> Array:
    """Undoes another job's scaling."""
    if scaling is None:
        return x
    mean, std = _moments(scaling, _shape_of(plan))
    raw: Array = x * std + mean
    return raw


def _moments(scaling: Scaling, shape: tuple[int, ...]) -> Array:
    return np.array([scaling.mean, scaling.std], np.float32).reshape(2, *shape)


def _shape_of(plan: Plan) -> tuple[int, ...]:
    """A recording's statistics are for each band, and a table's for each column."""
    return (-1, 1) if plan.schema.spec.format == "audio" else (-1,)


def scaled(values: Array, scaling: Scaling | None, shape: tuple[int, ...] = (-1,)) -> Array:
    if scaling is None:
        return values
    mean, std = _moments(scaling, shape)
    with np.errstate(over="ignore"):
        result: Array = (values - mean) / std
    return result


def unscaled(outputs: Array, scaling: Scaling | None) -> Array:
    """A row for each sample."""
    rows = outputs.reshape(len(outputs), -1).astype(np.float64)
    return rows if scaling is None else rows * scaling.std + scaling.mean
