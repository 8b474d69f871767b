"""What a plan must satisfy before a device loads it.

A graph is parsed as a subset of ONNX, and refused if it holds anything more. The subset has no
place for external data, subgraphs, functions or sparse tensors, so none can hide anywhere.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from fedling.errors import FormatError
from fedling.plan.format import ITEM_BYTES, Plan
from fedling.plan.operators import ALLOWED_OPERATORS

MAX_MODEL_BYTES = 2**30
MAX_NODES = 200_000
MAX_AXES = 16

# Fields of onnx.proto, as name: (number, type). All are read as repeated, which parses any.
_SUBSET = {
    "Model": {
        "ir_version": (1, "int64"),
        "producer": (2, "bytes"),
        "graph": (7, "Graph"),
        "opset": (8, "bytes"),
    },
    "Graph": {
        "node": (1, "Node"),
        "name": (2, "bytes"),
        "initializer": (5, "Tensor"),
        "input": (11, "bytes"),
        "output": (12, "bytes"),
    },
    "Node": {
        "input": (1, "bytes"),
        "output": (2, "bytes"),
        "op_type": (4, "bytes"),
        "attribute": (5, "Attribute"),
        "domain": (7, "bytes"),
    },
    "Attribute": {
        "name": (1, "bytes"),
        "f": (2, "float"),
        "i": (3, "int64"),
        "s": (4, "bytes"),
        "ints": (8, "int64"),
        "type": (20, "int64"),
    },
    "Tensor": {
        "dims": (1, "int64"),
        "data_type": (2, "int64"),
        "name": (8, "bytes"),
        "raw_data": (9, "bytes"),
    },
}


def screen(plan: Plan) -> None:
    shapes = [spec.shape for spec in plan.tensors] + [noise.shape for noise in plan.noise]
    if any(len(shape) > MAX_AXES or min(shape, default=0) < 0 for shape in shapes):
        raise FormatError("the plan is refused: a tensor has an impossible shape")
    if strange := {spec.dtype for spec in plan.tensors} - ITEM_BYTES.keys():
        raise FormatError(f"the plan is refused: it has a tensor of type {min(strange)!r}")
    size_bytes = sum(spec.size_bytes for spec in plan.tensors)
    if size_bytes > MAX_MODEL_BYTES:
        raise FormatError(f"the plan is refused: its model is over {MAX_MODEL_BYTES:,} bytes")
    if not plan.steps:
        raise FormatError("the plan is refused: it has no step")
    for graph in (*plan.steps.values(), *plan.features.values(), plan.update, plan.evaluation):
        screen_graph(graph)
    if generator := plan.remedies.generator:
        screen_graph(generator.graph)


def screen_graph(data: bytes) -> None:
    try:
        model = _model_class().FromString(data)
    except DecodeError:
        raise FormatError("the plan is refused: a graph is not ONNX") from None
    size_bytes = model.ByteSize()
    model.DiscardUnknownFields()
    if model.ByteSize() != size_bytes:
        raise FormatError(
            "the plan is refused: a graph has external data, subgraphs or other extras"
        )
    if sum(len(graph.node) for graph in model.graph) > MAX_NODES:
        raise FormatError(f"the plan is refused: a graph has more than {MAX_NODES:,} operators")
    for node in (node for graph in model.graph for node in graph.node):
        # Joined, a field that is given twice names no allowed operator.
        domain, operator = (
            b",".join(f).decode(errors="replace") for f in (node.domain, node.op_type)
        )
        if (domain, operator) not in ALLOWED_OPERATORS:
            raise FormatError(f"the plan is refused: the operator {operator[:40]!r} is not allowed")


@cache
def _model_class() -> Any:
    field_kind = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="subset.proto")
    for name, fields in _SUBSET.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind) in fields.items():
            field = message.field.add(
                name=field_name, number=number, label=field_kind.LABEL_REPEATED
            )
            if kind in _SUBSET:
                field.type, field.type_name = field_kind.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field_kind, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))
