"""An ONNX graph under construction.

Asking twice for the same node gives the same node, and nodes that no output needs are never
written. So a rule may emit the obvious form, and a later rule may bypass it for a faster one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from fedling.compiler.errors import Unsupported
from fedling.plan.binding import ONNX_TYPES
from fedling.plan.format import Array, Precision
from fedling.plan.operators import ALLOWED_OPERATORS, IR_VERSION, OPSET

Target = Precision | Literal["evaluation"]

_DOMAINS = {operator: domain for domain, operator in ALLOWED_OPERATORS}


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: tuple[str, ...]
    attributes: tuple[tuple[str, Any], ...]


class Port(NamedTuple):
    """An input or output: the value behind it, and its type. A named size is free."""

    source: str
    dtype: str
    shape: Sequence[int | str]


class Graph:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.entries: dict[str, Node | Array] = {}
        self._names: dict[object, str] = {}

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Returns the result's name. An input that is not a name becomes a constant."""
        if operator not in _DOMAINS:
            raise Unsupported(f"needs the ONNX operator {operator}, which devices do not accept")
        names = tuple(i if isinstance(i, str) else self.constant(i) for i in inputs)
        frozen = {key: tuple(v) if isinstance(v, list) else v for key, v in attributes.items()}
        node = Node(operator, names, tuple(sorted(frozen.items())))
        return self._intern(node, node)

    def constant(self, value: Any) -> str:
        array = np.asarray(value, np.int64 if isinstance(value, list | tuple) else None)
        return self._intern((array.dtype.str, array.shape, array.tobytes()), array)

    def _intern(self, key: object, entry: Node | Array) -> str:
        # In an evaluation graph, sizes that are equal at one batch size may differ at another.
        if key not in self._names or self.target == "evaluation":
            self._names[key] = f"%{len(self.entries)}"
            self.entries[self._names[key]] = entry
        return self._names[key]

    def operator_behind(self, name: str) -> str | None:
        """What computed a value, apart from reshaping it."""
        entry = self.entries.get(name)
        if not isinstance(entry, Node):
            return None
        return (
            self.operator_behind(entry.inputs[0]) if entry.operator == "Reshape" else entry.operator
        )

    def needed(self, results: Sequence[str]) -> list[str]:
        """The entries that `results` depend on, each after its own inputs."""
        wanted = set(results)
        for name, entry in reversed(self.entries.items()):
            if name in wanted and isinstance(entry, Node):
                wanted.update(entry.inputs)
        return [name for name in self.entries if name in wanted]

    def serialize(self, inputs: Mapping[str, Port], outputs: Mapping[str, Port]) -> bytes:
        results: dict[str, str] = {}
        for output, port in outputs.items():
            source = port.source
            while (source := self.add("Identity", source)) in results:  # Two may share a value.
                pass
            results[source] = output
        needed = self.needed(list(results))
        names = {name: np.base_repr(i, 36) for i, name in enumerate(needed)} | results
        nodes, constants = [], []
        for name in needed:
            entry = self.entries[name]
            if isinstance(entry, Node):
                nodes.append(_node_message(entry, names[name], names))
            else:
                constants.append(numpy_helper.from_array(entry, names[name]))
        graph = helper.make_graph(nodes, self.target, _typed(inputs), _typed(outputs), constants)
        domains = sorted({""} | {node.domain for node in nodes})
        opsets = [helper.make_opsetid(domain, 1 if domain else OPSET) for domain in domains]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        serialized: bytes = model.SerializeToString()
        return serialized


def _node_message(node: Node, result: str, names: Mapping[str, str]) -> Any:
    inputs = [names.get(name, name) for name in node.inputs]
    domain = _DOMAINS[node.operator] or None
    return helper.make_node(node.operator, inputs, [result], domain=domain, **dict(node.attributes))


def _typed(named: Mapping[str, Port]) -> list[Any]:
    return [
        helper.make_tensor_value_info(name, ONNX_TYPES[port.dtype], port.shape)
        for name, port in named.items()
    ]
