"""From an ONNX file to a checked graph."""

import itertools
from typing import Any

import numpy as np
import onnx

from ggml_py.array import Array
from ggml_py.errors import Unsupported
from ggml_py.onnx import operators  # noqa: F401
from ggml_py.onnx.graph import Constants, Graph, Node
from ggml_py.onnx.registry import find_operator
from ggml_py.trace.node import constant


def load(source: Any) -> tuple[onnx.ModelProto, Graph, Constants]:
    model = onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)
    opsets = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import}
    numbers, constants = itertools.count(), {}

    def decode(value: Any, names: dict[str, int]) -> Any:
        if isinstance(value, list):
            return [decode(part, names) for part in value]
        if isinstance(value, onnx.GraphProto):
            return convert(value, dict(names))
        if isinstance(value, onnx.TensorProto):
            return np.asarray(onnx.numpy_helper.to_array(value))
        return value.decode() if isinstance(value, bytes) else value

    def convert(proto: onnx.GraphProto, names: dict[str, int]) -> Graph:
        names.update((each.name, next(numbers)) for each in (*proto.input, *proto.initializer))
        constants.update((names[t.name], Array(constant(decode(t, names)))) for t in proto.initializer)
        nodes = []
        for node in proto.node:
            found = find_operator(node.domain, node.op_type, opsets[node.domain])
            if found is None:
                raise Unsupported(node.op_type)
            attributes = {a.name: decode(onnx.helper.get_attribute_value(a), names) for a in node.attribute}
            inner = {value for g in attributes.values() if isinstance(g, Graph)
                     for value in (*g.outputs, *(v for n in g.nodes for v in n.reads))}
            captures = sorted(inner & set(names.values())) if inner else []
            inputs = [names[name] if name else None for name in node.input]
            names.update((name, next(numbers)) for name in node.output if name)
            nodes.append(Node(f"node {node.name!r} ({node.op_type})", found.function, inputs,
                              [names.get(name) for name in node.output], attributes, opsets[node.domain], found.eager,
                              "site" in found.signature.parameters, captures))
        return Graph(nodes, [names[i.name] for i in proto.input], [names[o.name] for o in proto.output])

    return model, convert(model.graph, {}), constants
