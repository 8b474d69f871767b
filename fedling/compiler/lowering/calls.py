"""Lowers a trace's calls, one rule at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fedling.compiler.errors import Unsupported, one_line, refusal
from fedling.compiler.lowering.graph import Graph
from fedling.compiler.lowering.rules import RULES
from fedling.compiler.lowering.rules.registry import Site
from fedling.compiler.lowering.value import Value, value
from fedling.compiler.trace import Call, Ref, Trace
from fedling.plan import ports
from fedling.plan.binding import ONNX_TYPES


def lower_calls(trace: Trace, graph: Graph) -> dict[Ref, Any]:
    """What stands for each needed value of the trace: a `Value`, or a rule's private record."""
    tensors = set(map(ports.tensor, range(len(trace.inputs))))
    values: dict[Ref, Any] = {
        ref: replace(value(graph, port, ref.shape, ref.dtype), is_weight=port in tensors)
        for port, ref in trace.inputs.items()
    }
    gradients = {trace.seed}
    activations = {ref for ref, given in values.items() if not given.is_weight}
    for call in needed_calls(trace):
        for family in (gradients, activations):
            if not family.isdisjoint(call.operands):
                family.update(ref for ref in call.results if ref)
        for ref, result in zip(call.results, _lower(call, graph, values), strict=True):
            if ref and isinstance(result, Value):
                values[ref] = replace(
                    _checked(call, ref, result),
                    is_gradient=ref in gradients,
                    is_weight=ref not in activations,
                )
            elif ref:
                values[ref] = result
    return values


def needed_calls(trace: Trace) -> list[Call]:
    wanted = {*trace.outputs.values(), *trace.gradients.values()}
    calls = []
    for call in reversed(trace.calls):
        if not wanted.isdisjoint(call.results):
            wanted.update(call.operands)
            calls.append(call)
    return calls[::-1]


def _lower(call: Call, graph: Graph, values: dict[Ref, Any]) -> list[Any]:
    args, kwargs = _replaced((call.args, call.kwargs), values.__getitem__)
    first = next(ref for ref in call.results if ref)
    if first.dtype not in ONNX_TYPES:
        raise refusal(call.layer, f"computes in {first.dtype}; use float32")
    try:
        results = RULES[call.operator](Site(graph, first.shape, first.dtype), *args, **kwargs)
    except Unsupported as error:
        raise refusal(call.layer, error) from error
    except Exception as error:
        reason = f"uses {call.operator} in a way that the compiler lacks ({one_line(error)})"
        raise refusal(call.layer, reason) from error
    return list(results) if isinstance(results, tuple | list) else [results]


def _checked(call: Call, ref: Ref, result: Value) -> Value:
    if result.shape != ref.shape:
        raise refusal(call.layer, f"uses {call.operator} with shapes that the compiler lacks")
    return result.cast(ref.dtype)


def _replaced(arguments: Any, lookup: Callable[[Ref], Any]) -> Any:
    if isinstance(arguments, dict):
        return {key: _replaced(item, lookup) for key, item in arguments.items()}
    if isinstance(arguments, list | tuple):
        return [_replaced(item, lookup) for item in arguments]
    return lookup(arguments) if isinstance(arguments, Ref) else arguments
