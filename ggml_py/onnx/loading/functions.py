"""Function bodies: a model's own, and those by which ONNX defines some operators in terms of others."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence

from ggml_py.deferred import onnx
from ggml_py.errors import InvalidModel, Unsupported, printable
from ggml_py.onnx.dtypes import type_number
from ggml_py.onnx.loading.protos import pb
from ggml_py.onnx.value_types import TensorType

MAX_DEPTH = 64  # of function calls and subgraphs within one another
MAX_EXPANDED_NODES = 1_000_000
_ENTRIES_PER_NODE = 16  # a long list of inputs or numbers costs as much as several nodes

# How many nodes some nodes expand to, under None; and under its name, how often they use an attribute of their caller.
_Size = Counter[str | None]


def domain_of(proto: pb.NodeProto | pb.FunctionProto | pb.OperatorSetIdProto) -> str:
    return "" if proto.domain == "ai.onnx" else proto.domain


def opsets_of(proto: pb.ModelProto | pb.FunctionProto) -> dict[str, int]:
    return {domain_of(each): each.version for each in proto.opset_import}


class LocalFunctions:
    def __init__(self, functions: Sequence[pb.FunctionProto] = ()) -> None:
        self._functions = {(domain_of(each), each.name, each.overload): each for each in functions}
        self._sizes: dict[int, _Size | None] = {}  # None while it is being measured
        if len(self._functions) < len(functions):
            raise InvalidModel("the model defines a function twice")

    def called_by(self, node: pb.NodeProto) -> pb.FunctionProto | None:
        return self._functions.get((domain_of(node), node.op_type, node.overload)) if self._functions else None

    def check_expansion(self, nodes: Iterable[pb.NodeProto]) -> None:
        """Refuse a model that would grow too large, before spending any time on it."""
        if self._functions and self._size(nodes, 0)[None] > MAX_EXPANDED_NODES:
            raise InvalidModel(f"the model's functions expand to more than {MAX_EXPANDED_NODES:,} nodes")

    def _size(self, nodes: Iterable[pb.NodeProto], depth: int) -> _Size:
        check_depth(depth)
        size: _Size = Counter()
        for node in nodes:
            size[None] += 1 + (len(node.input) + len(node.output)) // _ENTRIES_PER_NODE
            function = self.called_by(node)
            uses = self._body_size(function, depth + 1) if function else None
            size[None] += uses[None] if uses else 0
            for attribute in node.attribute:
                for key, count in self._attribute_size(attribute, depth + 1).items():
                    size[key] += count * (1 if uses is None else uses[attribute.name])
        return size

    def _attribute_size(self, attribute: pb.AttributeProto, depth: int) -> _Size:
        if attribute.ref_attr_name:
            return Counter([attribute.ref_attr_name])
        graph = attribute.g
        lists = attribute.ints, attribute.floats, attribute.strings, attribute.tensors, attribute.sparse_tensors
        entries = sum(map(len, (*lists, graph.input, graph.output, graph.initializer, graph.sparse_initializer)))
        size = self._size(graph.node, depth) if graph.node else Counter()
        size[None] += entries // _ENTRIES_PER_NODE
        return size

    def _body_size(self, function: pb.FunctionProto, depth: int) -> _Size:
        if id(function) not in self._sizes:
            self._sizes[id(function)] = None
            size = self._size(function.node, depth)
            for default in function.attribute_proto:
                size[None] += size[default.name] * self._attribute_size(default, depth)[None]
            size[None] += (len(function.input) + len(function.attribute_proto)) // _ENTRIES_PER_NODE
            self._sizes[id(function)] = size
        if (known := self._sizes[id(function)]) is None:
            raise InvalidModel(f"the function {printable(function.name)} calls itself")
        return known


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidModel(f"functions and subgraphs nest more than {MAX_DEPTH} deep")


@functools.lru_cache(1024)
def find_schema(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    if bytes in (type(domain), type(name)) or not 0 < opset < 2**31:  # protobuf gives bytes for what is not UTF-8
        return None
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except onnx.defs.SchemaError:
        return None


def has_body(schema: onnx.defs.OpSchema) -> bool:
    return schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]


def fixed_body(schema: onnx.defs.OpSchema, opset: int) -> pb.FunctionProto | None:
    """The body, if it is the same for all inputs."""
    versions = schema.function_opset_versions  # type: ignore[attr-defined]
    if not versions:
        return None
    serialized = schema.get_function_with_opset_version(_nearest(versions, opset))  # type: ignore[attr-defined]
    return pb.FunctionProto.FromString(serialized)


def body_for(
    schema: onnx.defs.OpSchema, opset: int, node: pb.NodeProto, inputs: Sequence[TensorType | None]
) -> pb.FunctionProto:
    """The body for inputs of these types."""
    types = [
        pb.TypeProto() if each is None else onnx.helper.make_tensor_type_proto(type_number(each.dtype), each.shape)
        for each in inputs
    ]
    version = _nearest(schema.context_dependent_function_opset_versions, opset)  # type: ignore[attr-defined]
    try:
        serialized = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    except RuntimeError as error:
        raise InvalidModel(printable(str(error))) from error
    if not serialized:
        raise Unsupported(f"ONNX defines no body for {schema.name} with these inputs and attributes")
    return pb.FunctionProto.FromString(serialized)


def _nearest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))
