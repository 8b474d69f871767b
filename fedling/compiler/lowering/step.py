"""Builds a plan's training graphs from traces."""

from fedling.compiler.lowering.calls import lower_calls
from fedling.compiler.lowering.graph import Graph, Port
from fedling.compiler.lowering.optimizers import Gradients, optimize
from fedling.compiler.lowering.value import value
from fedling.compiler.trace import Trace
from fedling.plan import ports
from fedling.plan.format import Precision, Recipe

Ports = dict[str, Port]


def lower_step(trace: Trace, precision: Precision, recipe: Recipe | None) -> bytes:
    """The traced passes, then the recipe's optimizer. Without one, it returns the gradients."""
    graph = Graph(precision)
    values = lower_calls(trace, graph)
    gradients = {position: values[ref] for position, ref in trace.gradients.items()}
    inputs = {port: Port(port, ref.dtype, ref.shape) for port, ref in trace.inputs.items()}
    outputs = {port: values[ref].port() for port, ref in trace.outputs.items()}
    if recipe:
        return _ending_in_update(graph, gradients, recipe, inputs, outputs)
    outputs |= {ports.gradient(i): gradient.port() for i, gradient in gradients.items()}
    return graph.serialize(inputs, outputs)


def lower_update(trace: Trace, recipe: Recipe) -> bytes:
    """The optimizer alone, for gradients that were added up outside."""
    graph = Graph("float32")
    gradients = {i: value(graph, ports.gradient(i), r.shape) for i, r in trace.gradients.items()}
    inputs = {gradient.name: gradient.port() for gradient in gradients.values()}
    return _ending_in_update(graph, gradients, recipe, inputs, {})


def _ending_in_update(
    graph: Graph, gradients: Gradients, recipe: Recipe, inputs: Ports, outputs: Ports
) -> bytes:
    rate = value(graph, ports.LEARNING_RATE, ())
    updated = optimize(gradients, rate, recipe)
    slots = {port: Port(port, new.dtype, new.shape) for port, new in updated.items()}
    if recipe.pulled:
        shapes = {ports.centre(i): each.shape for i, each in gradients.items()} | {ports.PULL: ()}
        slots |= {port: Port(port, "float32", shape) for port, shape in shapes.items()}
    results = {port + ports.NEXT: new.port() for port, new in updated.items()}
    return graph.serialize(inputs | {rate.name: rate.port()} | slots, outputs | results)
