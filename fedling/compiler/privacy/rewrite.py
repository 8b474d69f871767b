"""Rewrites a trace so that it returns clipped sums in place of gradients.

A weight's gradient is born in a call that sums over the batch. Those calls are done again for each
sample apart, and so is whatever follows them. That holds for any use of any weight.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fedling.compiler.errors import CompileError, one_line, refusal
from fedling.compiler.lowering.calls import needed_calls
from fedling.compiler.lowering.rules import RULES
from fedling.compiler.privacy import forms
from fedling.compiler.privacy.batch_axes import MIXES, BatchAxis
from fedling.compiler.privacy.clipping import clipped_sums
from fedling.compiler.privacy.forms import Form, Outer, Rows, Stored
from fedling.compiler.trace import Call, Ref, Trace
from fedling.compiler.tracing.layers import Layers
from fedling.compiler.tracing.recorder import Recorder
from fedling.plan import ports
from fedling.plan.format import Plan
from fedling.privacy.projection import released_shapes


def with_safe_lookups(trace: Trace) -> Trace:
    """An index outside an embedding table takes the nearest row. A failure would betray it."""
    calls = []
    for call in trace.calls:
        if call.operator in ("embedding", "embedding_dense_backward"):
            first, index, *rest = call.args
            rows = first.shape[0] if call.operator == "embedding" else rest[0]
            safe = replace(index)
            calls.append(Call("clamp", (index, 0, rows - 1), {}, (safe,), call.layer))
            call = replace(call, args=(first, safe, *rest))
        calls.append(call)
    return replace(trace, calls=tuple(calls))


def clipped_trace(trace: Trace, axes: Mapping[Ref, BatchAxis], plan: Plan) -> Trace:
    assert plan.recipe.privacy
    recorder = Recorder(Layers(nn.Module()), RULES, training=True)
    given = _carriers_and_masks(plan)
    for port, tensor in given.items():
        recorder.declare(port, tensor)
    rewriter = _Rewriter(recorder, axes, plan.part_size)
    with torch.no_grad(), torch.device("meta"), recorder:
        known = rewriter.forms_in(replace(trace, outputs={}))
        given[ports.SHARES] = rewriter.tensor(trace.inputs[ports.SHARES])
        by_weight = {position: known[ref] for position, ref in trace.gradients.items()}
        sums = clipped_sums(by_weight, plan.projections, given, plan.recipe.privacy.clip_norm)
    outputs = {port: recorder.memory.read(total) for port, total in sums.items()}
    calls, inputs = (*trace.calls, *recorder.calls), trace.inputs | recorder.inputs
    return replace(trace, calls=calls, inputs=inputs, outputs=outputs, gradients={})


def _carriers_and_masks(plan: Plan) -> dict[str, Tensor]:
    shapes: dict[str, tuple[int, ...]] = {}
    for projection in plan.projections:
        released = released_shapes(plan, projection)
        if projection.rank:
            shapes.update(zip(ports.carriers(projection.position), released.values(), strict=True))
        if projection.drops != "nothing":
            shapes |= {ports.mask(port): shape for port, shape in released.items()}
    return {port: torch.empty(shape, device="meta") for port, shape in shapes.items()}


def _reads_values(call: Call) -> bool:
    return not (call.operator.startswith("new_") or call.operator.endswith("_like"))


class _Rewriter:
    def __init__(self, recorder: Recorder, axes: Mapping[Ref, BatchAxis], samples: int) -> None:
        self._recorder, self._axes, self._samples = recorder, axes, samples
        self._known: dict[Ref, Form] = {}

    def tensor(self, ref: Ref) -> Tensor:
        """It stands for the value, so that torch's functions extend the trace."""
        with torch._C._DisableTorchDispatch():
            tensor = torch.empty(ref.shape, dtype=getattr(torch, ref.dtype), device="meta")
        self._recorder.memory.bind(tensor, ref)
        return tensor

    def forms_in(self, trace: Trace) -> dict[Ref, Form]:
        """Of each value that is a sum over the batch."""
        gradients, calls = {trace.seed}, [c for c in needed_calls(trace) if _reads_values(c)]
        used = {ref for call in calls for ref in call.operands} | {*trace.gradients.values()}
        for call in calls:
            backward = not gradients.isdisjoint(call.operands)
            gradients.update(call.results if backward else ())
            for which, ref in enumerate(call.results):
                if ref is None or ref in self._axes or ref not in used:
                    continue
                if any(each in self._axes for each in call.operands) and not backward:
                    raise refusal(call.layer, MIXES)
                if any(each in self._axes or each in self._known for each in call.operands):
                    self._known[ref] = self._form(call, which, gradients)
        return self._known

    def _form(self, call: Call, which: int, gradients: set[Ref | None]) -> Form:
        try:
            if any(ref in self._known for ref in call.operands):
                return self._carried(call, which)
            # The gradient is known to be by sample, where its partner may be a plain constant.
            leader = next(ref for ref in call.operands if ref in gradients and ref in self._axes)
            return self._born(call, which, leader)
        except CompileError:
            raise
        except Exception as error:
            reason = f"uses a weight in a way that privacy cannot follow ({one_line(error)})"
            raise refusal(call.layer, reason) from error

    def _born(self, call: Call, which: int, leader: Ref) -> Form:
        def split(ref: Ref) -> Tensor:
            axis = self._axes[ref]._replace(inner=self._axes[leader].inner)
            return axis.by_sample(self.tensor(ref), self._samples)

        args, shape = call.args, (call.results[which] or leader).shape
        if call.operator == "mm":
            return Outer((split(args[0]).mT,), (split(args[1]),), shape)
        if call.operator == "embedding_dense_backward" and args[1] in self._axes:
            index = split(args[1]).reshape(self._samples, -1)
            entries = split(args[0]).reshape(*index.shape, -1)
            return Rows(index, entries * (index != args[3])[..., None], args[2])
        if call.operator == "convolution_backward":
            *_, transposed, _, groups, _ = args
            if groups == 1 and not transposed and leader.shape[0] == self._samples:
                return self._of_convolution(call, which)
            if which == 2:
                return Stored(split(leader).sum([1, *range(3, len(leader.shape) + 1)]))
            call = replace(call, args=(*args[:-1], [False, True, False]))
        return self._for_each(call, which, {r: split(r) for r in call.operands if r in self._axes})

    def _of_convolution(self, call: Call, which: int) -> Form:
        errors, x, weight, _, *settings = call.args[:7]
        uses, outputs, inputs = prod(errors.shape[2:]), weight.shape[0], prod(weight.shape[1:])
        if which == 1 and forms.pairs_are_fewer(uses, outputs, inputs):
            return forms.of_convolution(
                self.tensor(errors), self.tensor(x), weight.shape, *settings
            )
        results = [Ref((self._samples, *s), "float32", True) for s in (weight.shape, (outputs,))]
        arguments = errors, x, weight, *settings
        self._recorder.calls.append(
            Call("convolution_by_sample", arguments, {}, tuple(results), call.layer)
        )
        return Stored(self.tensor(results[which - 1]))

    def _carried(self, call: Call, which: int) -> Form:
        """The call is linear in its gradients, and so takes each sample's as it took their sum."""
        first, *others = (self._known.get(ref) for ref in call.operands)
        shape = call.operands[0].shape
        if call.operator == "t" and isinstance(first, Outer):
            return Outer(first.rights, first.lefts, shape[::-1])
        if call.operator == "add" and first and others and others[0] and not call.kwargs:
            return forms.added(first, others[0])
        keeps_shape = all(result and result.shape == shape for result in call.results)
        if first and keeps_shape and call.operator in ("view", "detach", "alias", "clone"):
            return first
        stored = {r: self._known[r].stored().values for r in call.operands if r in self._known}
        return self._for_each(call, which, stored)

    def _for_each(self, call: Call, which: int, by_sample: dict[Ref, Tensor]) -> Stored:
        def for_one(*tensors: Tensor) -> Any:
            own = dict(zip(by_sample, tensors, strict=True))
            args, kwargs = tree_map_only(
                Ref,
                lambda ref: own[ref] if ref in own else self.tensor(ref),
                (call.args, call.kwargs),
            )
            results = getattr(torch.ops.aten, call.operator)(*args, **kwargs)
            return results if isinstance(results, Tensor) else results[which]

        return Stored(torch.vmap(for_one)(*by_sample.values()))
