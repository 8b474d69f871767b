"""Carriers and masks, which leave fewer numbers to add noise to. Both come from weights alone,
and those are private already.

The carriers are RGP's (Yu et al., 2021), and the masks of units LSG's (Ito et al., 2022).
"""

import math
from collections.abc import Mapping

import numpy as np

from fedling.plan import ports
from fedling.plan.format import Array, Plan, Weights
from fedling.plan.privacy import Projection


def released_shapes(plan: Plan, projection: Projection) -> dict[str, tuple[int, ...]]:
    """Of the sums that stand for a weight's gradient, by port."""
    shape, rank = plan.tensors[projection.position].shape, projection.rank
    if not rank:
        return {ports.gradient(projection.position): shape}
    left, right = ports.factors(projection.position)
    return {left: (shape[0], rank), right: (rank, math.prod(shape[1:]))}


def masks_of(plan: Plan, weights: Weights) -> dict[str, Array]:
    masks = {}
    for projection in (each for each in plan.projections if each.drops != "nothing"):
        shapes = released_shapes(plan, projection)
        for (port, shape), kept in zip(
            shapes.items(), _kept(plan, projection, weights), strict=True
        ):
            masks[ports.mask(port)] = np.broadcast_to(kept, shape).astype(np.float32, order="C")
    return masks


def _kept(plan: Plan, projection: Projection, weights: Weights) -> list[Array]:
    """A unit is as important as all its connections. A convolution's units are its channels."""
    assert plan.recipe.privacy
    first, *scales = (weights[plan.tensors[i].name] for i in projection.guides)
    # With the axes reversed, a scale for each output broadcasts.
    sizes = np.abs(math.prod(scales, start=first.T.astype(np.float32))).T
    if projection.drops == "entries":
        return [_largest(sizes, plan.recipe.privacy.sparsity)]
    outputs, inputs = (
        _largest(
            sizes.sum((axis, *range(2, sizes.ndim)), keepdims=True), plan.recipe.privacy.sparsity
        )
        for axis in (1, 0)
    )
    if projection.drops == "units":
        return [outputs.reshape(-1, 1), np.broadcast_to(inputs, sizes[:1].shape).reshape(1, -1)]
    return [outputs if projection.drops == "outputs" else inputs]


def _largest(sizes: Array, sparsity: float) -> Array:
    kept, dropped = np.ones(sizes.size, bool), int(sparsity * sizes.size)
    kept[np.argpartition(sizes.ravel(), dropped)[:dropped]] = False
    return kept.reshape(sizes.shape)


def carriers_of(plan: Plan, weights: Weights, rng: np.random.Generator) -> dict[str, Array]:
    """One power iteration on each weight, from a new random start."""
    carriers: dict[str, Array] = {}
    for projection in (each for each in plan.projections if each.rank):
        weight = weights[plan.tensors[projection.position].name]
        matrix = weight.reshape(len(weight), -1)
        start = rng.standard_normal((matrix.shape[1], projection.rank), np.float32)
        left = np.linalg.qr(matrix @ start)[0]
        right = np.linalg.qr(matrix.T @ left)[0].T
        pair = map(np.ascontiguousarray, (left, right))
        carriers.update(zip(ports.carriers(projection.position), pair, strict=True))
    return carriers


def rebuilt(
    plan: Plan, projection: Projection, sums: Mapping[str, Array], carriers: Mapping[str, Array]
) -> Array:
    """The weight's gradient, as far as the sums tell it."""
    position = projection.position
    if not projection.rank:
        return sums[ports.gradient(position)]
    left, right = (carriers[port] for port in ports.carriers(position))
    to_left, to_right = (sums[port] for port in ports.factors(position))
    beyond_left = to_left - left @ (left.T @ to_left)
    gradient: Array = np.hstack([beyond_left, left]) @ np.vstack([right, to_right])
    return gradient.reshape(plan.tensors[position].shape)
