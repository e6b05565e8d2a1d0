"""From protobuf graphs to `Graph`s: names become numbers, operators become functions, and calls are expanded."""

from __future__ import annotations

import sys
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ggml_py.array import Array
from ggml_py.deferred import onnx
from ggml_py.errors import InvalidModel, Unsupported, printable
from ggml_py.ir.node import constant
from ggml_py.onnx import operators  # noqa: F401  (registers them)
from ggml_py.onnx.graph import Constants, Graph, OnnxNode, forwarding, new_value
from ggml_py.onnx.loading import functions
from ggml_py.onnx.loading.constants import ConstantReader
from ggml_py.onnx.loading.functions import LocalFunctions, domain_of, find_schema
from ggml_py.onnx.loading.order import in_order
from ggml_py.onnx.loading.problems import Problems
from ggml_py.onnx.loading.protos import pb
from ggml_py.onnx.loading.scope import Attributes, NameScope
from ggml_py.onnx.loading.signatures import signature_of
from ggml_py.onnx.loading.tensors import TensorReader, read_type, text
from ggml_py.onnx.registry import NEWEST_OPSETS, OLDEST_OPSET, Operator, find_operator
from ggml_py.onnx.site import Inline, Site
from ggml_py.onnx.value_types import TensorType

_LONGEST_NAME = 200
_ATTRIBUTE_FIELDS = {"float": "f", "int": "i", "string": "s", "tensor": "t", "graph": "g", "type_proto": "tp"}
_CONSTANT_FORMS = {
    "value": pb.AttributeProto.TENSOR,
    "sparse_value": pb.AttributeProto.SPARSE_TENSOR,
    "value_float": pb.AttributeProto.FLOAT,
    "value_floats": pb.AttributeProto.FLOATS,
    "value_int": pb.AttributeProto.INT,
    "value_ints": pb.AttributeProto.INTS,
    "value_string": pb.AttributeProto.STRING,
    "value_strings": pb.AttributeProto.STRINGS,
}
_KINDS = {number: name.lower() for name, number in pb.AttributeProto.AttributeType.items()}
_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


class Builder:
    def __init__(
        self,
        constants: Constants,
        reader: ConstantReader,
        local_functions: LocalFunctions,
        new_value: Callable[[], int],
    ) -> None:
        self.constants, self.reader, self.local_functions = constants, reader, local_functions
        self._new_value = new_value
        self.problems = Problems()
        self._shared: dict[int, tuple[Any, Any]] = {}
        self._by_content: dict[bytes, Array] = {}  # exporters write the same few constants thousands of times

    def graph(self, proto: pb.GraphProto, scope: NameScope) -> Graph:
        """`scope` is the graph's own. Inputs that have an initializer are left out of the result's."""
        inputs = {each.name: scope.define(each.name, self._new_value()) for each in proto.input}
        sparse = ((each.values.name, each) for each in proto.sparse_initializer)
        for name, tensor in (*((each.name, each) for each in proto.initializer), *sparse):
            value = inputs.pop(name) if name in inputs else scope.define(name, self._new_value())
            with self.problems.at(f"initializer {name!r}"):
                self.constants[value] = Array(self._once(tensor, self.reader.constant))
        nodes = in_order(self.nodes(proto.node, scope))
        outputs = [scope.find(each.name, f"an output of graph {proto.name!r}") for each in proto.output]
        if None in outputs:
            raise InvalidModel(f"an output of graph {proto.name!r} has no name")
        graph = Graph(nodes, list(inputs.values()), [value for value in outputs if value is not None])
        for role, infos in ("output", proto.output), ("input", proto.input):
            for info in infos:
                with self.problems.at(f"{role} {info.name!r}"):
                    graph.types[scope.names[info.name]] = read_type(info.type)  # type: ignore[index]
        return graph

    def nodes(self, protos: Sequence[pb.NodeProto], scope: NameScope) -> list[OnnxNode]:
        functions.check_depth(scope.depth)
        # All names first, since the nodes may come in any order.
        outputs = [
            [scope.define(name, self._new_value()) if name else None for name in proto.output] for proto in protos
        ]
        nodes = []
        for proto, values in zip(protos, outputs):
            label = _label(proto) + scope.caller
            inputs = [scope.find(name, label) for name in proto.input]
            nodes += self._node(proto, OnnxNode(label, _unresolved, inputs, values), scope)
        return nodes

    def _node(self, proto: pb.NodeProto, node: OnnxNode, scope: NameScope) -> list[OnnxNode]:
        """What runs for `proto`: `node` once it has been filled in, a function's body, or nothing."""
        domain, name, attributes = domain_of(proto), proto.op_type, scope.attributes_of(proto)
        if function := self.local_functions.called_by(proto):
            defaults = {each.name: (each, NameScope(scope.opsets)) for each in function.attribute_proto}
            return self.expand(function, node, defaults | attributes, scope)
        if (domain, name) == ("", "Constant"):
            return self._constant(node, attributes)
        operator = None
        with self.problems.at(node.label):
            node.opset = _opset(domain, name, scope.opsets)
            if not (operator := find_operator(domain, name, node.opset)) and not _schema_with_body(
                domain, name, node.opset
            ):
                raise Unsupported(
                    f"operator {printable(domain) + '.' * bool(domain)}{printable(name)} of opset {node.opset}"
                )
        if operator:
            return [self._bound(node, operator, attributes, scope)]
        if node.opset and (schema := _schema_with_body(domain, name, node.opset)):
            return self._by_definition(node, schema, attributes, scope)
        for attribute, home in attributes.values():  # what its subgraphs need belongs in the list too
            if attribute.type == pb.AttributeProto.GRAPH:
                self._subgraph(attribute.g, node, home, scope)
        return [node]

    def _bound(self, node: OnnxNode, operator: Operator, attributes: Attributes, scope: NameScope) -> OnnxNode:
        signature = signature_of(operator)
        with self.problems.at(node.label):
            node.inputs = signature.inputs(node.inputs)
            signature.require(attributes)
        for name, (attribute, home) in attributes.items():
            graph = (
                self._subgraph(attribute.g, node, home, scope) if attribute.type == pb.AttributeProto.GRAPH else None
            )
            with self.problems.at(node.label):
                node.attributes[name] = signature.attribute(name, graph or self._value(attribute))
        if operator.name == "Gradient":  # the one operator whose attributes name values
            named = [node.attributes.get("y", ""), *node.attributes.get("xs", ()), *node.attributes.get("zs", ())]
            node.inputs[:0] = [scope.find(name, node.label) for name in named]
        node.function, node.eager, node.structural = operator.function, operator.eager, operator.structural
        node.wants_site, node.accepts = signature.wants_site, signature.accepts
        return node

    def _subgraph(self, proto: pb.GraphProto, node: OnnxNode, home: NameScope, scope: NameScope) -> Graph:
        first_inner = self._new_value()
        graph = self.graph(proto, replace(home, names=home.names.new_child(), depth=scope.depth + 1))
        reads = (*graph.outputs, *(value for inner in graph.nodes for value in inner.reads))
        node.captures = sorted({*node.captures, *(value for value in reads if value < first_inner)})
        return graph

    def _value(self, attribute: pb.AttributeProto) -> Any:
        def decoded(value: Any) -> Any:
            if isinstance(value, (pb.TensorProto, pb.SparseTensorProto)):
                return self._once(value, self.reader.read)
            if isinstance(value, pb.TypeProto):
                return read_type(value)
            return sys.intern(text(value)) if isinstance(value, bytes) else value

        if attribute.type == pb.AttributeProto.UNDEFINED:
            raise InvalidModel(f"its attribute {attribute.name!r} has no type")
        kind = _KINDS[attribute.type]
        value = getattr(attribute, _ATTRIBUTE_FIELDS.get(kind, kind))
        return list(map(decoded, value)) if kind.endswith("s") else decoded(value)

    def _constant(self, node: OnnxNode, attributes: Attributes) -> list[OnnxNode]:
        """As an initializer, so that no attribute keeps the array alive once a device has its own copy."""
        with self.problems.at(node.label):
            if len(attributes) != 1 or not attributes.keys() <= _CONSTANT_FORMS.keys():
                raise InvalidModel(f"it must have one attribute, its value, and has {list(attributes)}")
            if len(node.outputs) != 1:
                raise InvalidModel("it must have one output")
            ((form, (attribute, _)),) = attributes.items()
            if node.inputs or attribute.type != _CONSTANT_FORMS[form]:
                kind = _KINDS[_CONSTANT_FORMS[form]]
                raise InvalidModel(f"it must have no inputs, and its attribute {form!r} must be {kind}")
            if node.outputs[0] is not None:
                self.constants[node.outputs[0]] = self._once(attribute, self._constant_value)
        return []

    def _constant_value(self, attribute: pb.AttributeProto) -> Array:
        if (content := attribute.SerializeToString()) not in self._by_content:
            if attribute.type == pb.AttributeProto.TENSOR:
                node = self.reader.constant(attribute.t)
            else:
                node = constant(
                    np.asarray(self._value(attribute), _DTYPES.get(_KINDS[attribute.type].removesuffix("s")))
                )
            self._by_content[content] = Array(node)
        return self._by_content[content]

    def _once(self, proto: Any, read: Callable[[Any], Any]) -> Any:
        """Read once, however often its function is called. Holding the proto keeps its id its own."""
        if id(proto) not in self._shared:
            self._shared[id(proto)] = proto, read(proto)
        return self._shared[id(proto)][1]

    def _by_definition(
        self, node: OnnxNode, schema: onnx.defs.OpSchema, attributes: Attributes, scope: NameScope
    ) -> list[OnnxNode]:
        """An operator that we lack, through the function body that defines it."""
        for name in attributes.keys() - schema.attributes.keys():
            self.problems.add(f"attribute {name!r} of {schema.name}", node.label)
        with self.problems.at(node.label):
            _check_against(schema, node, attributes)
        home = NameScope(scope.opsets)
        defaults = {
            name: (each.default_value, home) for name, each in schema.attributes.items() if each.default_value.type
        }
        if body := functions.fixed_body(schema, node.opset):
            return self.expand(body, node, defaults | attributes, scope)
        call = onnx.helper.make_node(schema.name, _names(node.inputs), _names(node.outputs), domain=schema.domain)
        for name in attributes.keys() & schema.attributes.keys():
            call.attribute.append(attributes[name][0])
            call.attribute[-1].name = name
        if any(each.type == pb.AttributeProto.GRAPH for each in call.attribute):
            self.problems.add(f"operator {schema.name} of opset {node.opset}", node.label)
        node.function, node.wants_site = _LateExpansion(schema, call, defaults, scope.opsets, self.constants), True
        return [node]

    def expand(
        self, function: pb.FunctionProto, call: OnnxNode, arguments: Attributes, scope: NameScope
    ) -> list[OnnxNode]:
        if any(
            value is not None for value in call.inputs[len(function.input) :] + call.outputs[len(function.output) :]
        ):
            raise InvalidModel(f"{call.label} has more inputs or outputs than its function")
        names = dict.fromkeys(function.input) | dict(zip(function.input, call.inputs))
        inner = NameScope(
            scope.opsets | functions.opsets_of(function),
            ChainMap(names),
            arguments,
            scope.caller or f" in {call.label}",
            scope.depth + 1,
        )
        nodes = self.nodes(function.node, inner)
        results = {
            value: inner.find(name, call.label)
            for name, value in zip(function.output, call.outputs)
            if value is not None
        }
        return nodes + [forwarding(call.label, [result], [value]) for value, result in results.items()]


@dataclass
class _LateExpansion:
    """An operator whose body depends on the types of its inputs, which are known only while tracing."""

    schema: onnx.defs.OpSchema
    call: pb.NodeProto
    defaults: Attributes
    opsets: dict[str, int]
    constants: Constants

    def __call__(self, *inputs: Array | None, site: Site) -> Inline:
        node, kinds = site.node, tuple(None if each is None else _type_of(each) for each in inputs)
        if kinds not in node.state:
            builder, scope = (
                Builder(self.constants, ConstantReader(TensorReader()), LocalFunctions(), new_value),
                NameScope(self.opsets),
            )
            body = functions.body_for(self.schema, node.opset, self.call, kinds)
            outputs = [new_value() for _ in node.outputs]
            wanted = [None if value is None else output for value, output in zip(node.outputs, outputs)]
            arguments = self.defaults | scope.attributes_of(self.call)
            nodes = builder.expand(body, replace(node, outputs=wanted), arguments, scope)
            builder.problems.raise_any()
            node.state[kinds] = Graph(in_order(nodes), [], outputs)
        return Inline(node.state[kinds])


def _names(values: list[int | None]) -> list[str]:
    return ["" if value is None else f"value{value}" for value in values]


def _type_of(array: Array) -> TensorType:
    return TensorType(array.dtype, tuple(size if isinstance(size, int) else None for size in array.shape))


def _label(proto: pb.NodeProto) -> str:
    operator = printable(proto.op_type[:_LONGEST_NAME])
    if proto.name or not proto.output:
        return f"node {proto.name[-_LONGEST_NAME:]!r} ({operator})"
    return f"the node that gives {proto.output[0][-_LONGEST_NAME:]!r} ({operator})"


def _unresolved(*_: Any) -> None:
    raise Unsupported("its operator is missing")


def _opset(domain: str, name: str, opsets: dict[str, int]) -> int:
    if not domain and domain not in opsets:
        raise InvalidModel("the model imports no version of ONNX's operators")
    opset = opsets.get(domain, NEWEST_OPSETS.get(domain, 1))
    if opset > NEWEST_OPSETS.get(domain, opset):
        raise Unsupported(f"opset {opset} of {domain or 'ai.onnx'} (the newest is {NEWEST_OPSETS[domain]})")
    if opset < 1:
        raise InvalidModel(f"there is no opset {opset}")
    if domain or opset >= OLDEST_OPSET:
        return opset
    # An older opset will do for an operator that did not change up to the oldest that we have.
    if not (schema := find_schema(domain, name, OLDEST_OPSET)) or schema.since_version > opset:
        raise Unsupported(f"{printable(name)} of opset {opset} (onnx.version_converter can bring it to {OLDEST_OPSET})")
    return OLDEST_OPSET


def _schema_with_body(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    schema = find_schema(domain, name, opset)
    return schema if schema and functions.has_body(schema) else None


def _check_against(schema: Any, node: OnnxNode, attributes: Attributes) -> None:
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        raise InvalidModel(
            f"it has {len(node.inputs)} inputs, and {schema.name} takes {schema.min_input} to {schema.max_input}"
        )
    for name, declared in schema.attributes.items():
        if declared.required and name not in attributes:
            raise InvalidModel(f"it lacks the attribute {name!r}")
        if name in attributes and attributes[name][0].type != int(declared.type):
            raise InvalidModel(f"its attribute {name!r} must be {declared.type.name.lower()}")
