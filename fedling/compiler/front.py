"""Cuts a training trace after the model's frozen front, whose results never change for a sample."""

from collections.abc import Container
from dataclasses import replace

from fedling.compiler.lowering.calls import needed_calls
from fedling.compiler.lowering.flops import count_flops
from fedling.compiler.trace import Call, Ref, Trace
from fedling.plan import ports

MIN_FRONT_SHARE = 0.2
"""Of a step's arithmetic. A smaller front is not worth the memory that its results take."""


def split_front(trace: Trace, frozen: Container[str]) -> tuple[Trace, Trace] | None:
    """The front and the rest. `frozen` are the ports of the tensors that never change."""
    x, calls = trace.inputs[ports.SAMPLES], needed_calls(trace)
    fixed = {port: ref for port, ref in trace.inputs.items() if port in frozen}
    moving = set(trace.inputs.values()) - {x, *fixed.values()}
    makers: dict[Ref, Call] = {}  # of the values that depend on x and on nothing that moves
    wanted: list[Ref] = []
    for call in calls:
        results, operands = [ref for ref in call.results if ref], call.operands
        if not moving.isdisjoint(operands):
            moving.update(results)
            wanted += operands
        elif any(ref is x or ref in makers for ref in operands):
            makers.update(dict.fromkeys(results, call))
    features = _row_values(wanted, makers, x.shape[0])
    named = {ports.feature(i): ref for i, ref in enumerate(features)}
    front = Trace(trace.calls, {ports.SAMPLES: x} | fixed, named, {}, None, ())
    if not features or count_flops(front) < MIN_FRONT_SHARE * count_flops(trace):
        return None
    rest = tuple(call for call in calls if call.results[0] not in features)
    return front, replace(trace, calls=rest, inputs=trace.inputs | named)


def _row_values(wanted: list[Ref], makers: dict[Ref, Call], rows: int) -> list[Ref]:
    """Steps back from each wanted value to ones that have a row for each sample, and that are
    not a mere view of another."""
    features, seen = [], set()
    while wanted:
        if (ref := wanted.pop()) in seen or ref not in makers:
            continue
        seen.add(ref)
        call = makers[ref]
        plain = len(call.results) == 1 and call.operator not in _VIEWS
        if plain and ref.shape[:1] == (rows,):
            features.append(ref)
        else:
            wanted += call.operands
    return features


_VIEWS = frozenset({"t", "transpose", "permute", "expand", "detach", "unsqueeze", "alias"})
