"""Gives a plan its training graphs, for the plan's economy."""

from math import prod

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from fedling.compiler import eager
from fedling.compiler.freezing import holding
from fedling.compiler.front import split_front
from fedling.compiler.lowering.flops import count_flops
from fedling.compiler.lowering.footprint import footprint_bytes
from fedling.compiler.lowering.rules import RULES
from fedling.compiler.lowering.step import lower_step, lower_update
from fedling.compiler.objective import Loss
from fedling.compiler.privacy.batch_axes import BatchAxis, find_batch_axes
from fedling.compiler.privacy.layers import projections_of
from fedling.compiler.privacy.rewrite import clipped_trace, with_safe_lookups
from fedling.compiler.trace import Ref, Trace
from fedling.compiler.tracing.passes import trace_training
from fedling.compiler.verify import current_weights
from fedling.plan import ports
from fedling.plan.format import Plan, Precision, Weights
from fedling.plan.trainer import Trainer

_PRECISIONS: tuple[Precision, ...] = ("int8", "float32")


def trace_step(module: nn.Module, plan: Plan, loss: Loss | None) -> Trace:
    x = eager.random_samples(plan.recipe.sample, plan.part_size)
    y = eager.random_targets(plan.recipe, plan.output_shape, plan.part_size)
    offsets = torch.zeros(plan.output_shape) if plan.recipe.label_aware else None
    with eager.restoring(module), holding(module, plan.economy.held):
        trace = trace_training(module, x, y, plan.recipe.task, loss, RULES, offsets)
    return with_safe_lookups(trace) if plan.recipe.privacy else trace


def with_steps(module: nn.Module, plan: Plan, loss: Loss | None, trace: Trace) -> Plan:
    """`trace` is the plan's `trace_step`. A frozen front is traced again, at its own size."""
    frozen = {ports.tensor(i) for i, spec in enumerate(plan.tensors) if spec.role == "frozen"}
    axes: dict[Ref, BatchAxis] = {}
    if privacy := plan.recipe.privacy:
        plan = replace(plan, projections=projections_of(module, privacy, trace.gradients))
        axes = find_batch_axes(trace, trace_step(module, _sized(plan, plan.part_size + 1), loss))
    if halves := split_front(trace, frozen):
        small = trace_step(module, _sized(plan, plan.front_size), loss)
        front, _ = split_front(small, frozen) or (None, None)
        if front and _row_shapes(front) == _row_shapes(halves[0]):
            split = _lowered(plan, front, halves[1], axes)
            if _front_keeps_rows(split, current_weights(module)):
                return split
    return _lowered(plan, None, trace, axes)


def _sized(plan: Plan, part_size: int) -> Plan:
    return replace(plan, economy=replace(plan.economy, part_size=part_size))


def _row_shapes(front: Trace) -> list[tuple[int, ...]]:
    return [ref.shape[1:] for ref in front.outputs.values()]


def _lowered(plan: Plan, front: Trace | None, rest: Trace, axes: dict[Ref, BatchAxis]) -> Plan:
    in_parts, precisions = bool(plan.economy.part_size or plan.recipe.privacy), _PRECISIONS
    update = lower_update(rest, plan.recipe) if in_parts else b""
    if plan.recipe.privacy:
        # An int8 scale is shared by the batch, and would let one sample change the others.
        rest, precisions = clipped_trace(rest, axes, plan), ("float32",)
    steps = {p: lower_step(rest, p, None if in_parts else plan.recipe) for p in precisions}
    features = {p: lower_step(front, p, None) for p in precisions} if front else {}
    size = plan.recipe.batch_size
    # A batch's features are held while the step runs, and may be joined from several runs.
    row_bytes = sum(8 * prod(ref.shape[1:]) for ref in front.outputs.values()) if front else 0
    return replace(
        plan,
        steps=steps,
        features=features,
        update=update,
        noise=rest.noise,
        step_flops=-(-size // plan.part_size) * count_flops(rest),
        feature_flops=size * count_flops(front) // plan.front_size if front else 0,
        graph_bytes={
            p: footprint_bytes(steps[p], features.get(p, b""), update) + size * row_bytes
            for p in precisions
        },
    )


def _front_keeps_rows(plan: Plan, weights: Weights) -> bool:
    """An axis may have the batch's length by chance. Then reordering the samples shows it."""
    trainer = Trainer(plan, "float32")
    trainer.load(weights)
    x = eager.random_samples(plan.recipe.sample, plan.front_size + 1).numpy()
    pairs = zip(trainer.features(x[:-1]), trainer.features(x[1:]), strict=True)
    return plan.front_size > 1 and all(np.allclose(a[1:], b[:-1], 1e-3, 1e-4) for a, b in pairs)
