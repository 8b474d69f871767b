"""Estimates the arithmetic in a trace."""

from math import prod

from fedling.compiler.lowering.calls import needed_calls
from fedling.compiler.trace import Call, Trace

_MOVES = frozenset(
    {"view", "_unsafe_view", "t", "transpose", "permute", "expand", "detach", "select", "slice"}
    | {"squeeze", "unsqueeze", "unbind", "split", "unsafe_split", "storage_read", "storage_write"}
)


def count_flops(trace: Trace) -> int:
    """Two operations for each term of a product, and one for any other computed value."""
    updates = sum(2 * prod(ref.shape) for ref in trace.gradients.values())
    return updates + sum(_flops(call) for call in needed_calls(trace))


def _flops(call: Call) -> int:
    outputs = sum(prod(ref.shape) for ref in call.results if ref)
    if call.operator in ("mm", "bmm", "addmm"):
        return 2 * outputs * int(call.args[-1].shape[-2])
    if call.operator == "convolution":
        x, weight, transposed = call.args[0], call.args[1], call.args[6]
        return 2 * (prod(x.shape) if transposed else outputs) * int(prod(weight.shape[1:]))
    if call.operator == "convolution_backward":
        gradient, x, weight = call.args[:3]
        positions = prod((x if call.args[7] else gradient).shape)
        return int(2 * sum(call.args[-1][:2]) * positions * prod(weight.shape[1:]))
    if call.operator == "convolution_by_sample":
        return 2 * outputs * int(prod(call.args[0].shape[2:]))
    return 0 if call.operator in _MOVES else outputs
