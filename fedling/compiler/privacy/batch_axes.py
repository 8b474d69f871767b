"""Finds where each value of a trace keeps its samples, by a second trace with one sample more."""

from math import prod
from typing import NamedTuple

from torch import Tensor

from fedling.compiler.errors import Unsupported, refusal
from fedling.compiler.lowering.calls import needed_calls
from fedling.compiler.trace import Call, Ref, Trace
from fedling.plan import ports

MIXES = "mixes the samples of a batch, so privacy could not bound what one of them adds"

_RESHAPES = frozenset({"view", "_unsafe_view", "_reshape_alias"})


class BatchAxis(NamedTuple):
    """The axis may be merged from several. Then each sample has runs of `inner` entries in it."""

    axis: int
    inner: int

    def by_sample(self, tensor: Tensor, samples: int) -> Tensor:
        """With a new first axis for the samples. The old one keeps one sample's entries."""
        before, after = tensor.shape[: self.axis], tensor.shape[self.axis + 1 :]
        split = tensor.reshape(*before, -1, samples, self.inner, *after)
        return split.movedim(self.axis + 1, 0).reshape(samples, *before, -1, *after)


def find_batch_axes(trace: Trace, larger: Trace) -> dict[Ref, BatchAxis]:
    """Values without one are left out. A wrong guess of `inner` fails the compiler's check."""
    calls, others = needed_calls(trace), needed_calls(larger)
    if [call.operator for call in calls] != [call.operator for call in others]:
        raise Unsupported(MIXES)
    samples, axes = trace.inputs[ports.SAMPLES].shape[0], dict[Ref, BatchAxis]()
    for port, given in trace.inputs.items():
        axes.update((given, BatchAxis(axis, 1)) for axis in _grown(given, larger.inputs[port]))
    for call, other in zip(calls, others, strict=True):
        for ref, twin in zip(call.results, other.results, strict=False):
            if not (ref and twin and (grown := _grown(ref, twin))):
                continue
            if len(grown) > 1 or ref.shape[grown[0]] % samples:
                raise refusal(call.layer, MIXES)
            lone = ref.shape[grown[0]] == samples
            axes[ref] = BatchAxis(grown[0], 1 if lone else _inner(call, ref, grown[0], axes))
    return axes


def _grown(ref: Ref, twin: Ref) -> list[int]:
    return [axis for axis, size in enumerate(ref.shape) if (size,) != twin.shape[axis : axis + 1]]


def _inner(call: Call, result: Ref, axis: int, axes: dict[Ref, BatchAxis]) -> int:
    """A reshape keeps the distance between two samples. Anything else keeps an operand's runs."""
    sources = [ref for ref in call.operands if ref in axes]
    if call.operator in _RESHAPES and sources:
        old_axis, inner = axes[sources[0]]
        distance = inner * prod(sources[0].shape[old_axis + 1 :])
        return max(distance // prod(result.shape[axis + 1 :]), 1)
    alike = [ref for ref in sources if ref.shape[axes[ref].axis] == result.shape[axis]]
    return max((axes[ref].inner for ref in alike), default=1)
