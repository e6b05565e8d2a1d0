"""Loading a whole model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from ggml_py.array import Array
from ggml_py.errors import InvalidType
from ggml_py.ir import ops
from ggml_py.onnx.graph import Model, ModelMetadata, Port
from ggml_py.onnx.loading import wire
from ggml_py.onnx.loading.builder import Builder
from ggml_py.onnx.loading.converted import MAGIC, read_converted, write_converted
from ggml_py.onnx.loading.files import not_a_model, open_model
from ggml_py.onnx.loading.functions import LocalFunctions, opsets_of
from ggml_py.onnx.loading.protos import messages_in, pb
from ggml_py.onnx.loading.quantizing import Progress, quantize_weights, weight_type
from ggml_py.onnx.loading.scope import NameScope
from ggml_py.onnx.loading.tensors import TensorReader, text
from ggml_py.onnx.loading.tying import tie_weights
from ggml_py.onnx.loading.weight_scales import operands_of, scaled_inputs


def load(source: Any, weights: Any = None, external_data: Path | None = None, *, coarse: bool = True) -> Model:
    """From a path, bytes or a ModelProto. Unless `coarse`, no `accuracy_level` permits a coarser product."""
    with parsed(source, weights, external_data=external_data, coarse=coarse) as (proto, tensors):
        return _built(proto, tensors)


def convert(source: Any, target: str | os.PathLike[str], weights: Any = None, *, progress: Progress = iter) -> None:
    """Write a model and its weights as one GGUF file, which `InferenceSession` opens memory-mapped.

    `weights` is as for the session. The file replaces `target` only once it is whole. `progress`, such as `tqdm`,
    wraps the list of matrices that are made narrow.
    """
    if not isinstance(target, (str, os.PathLike)):
        raise InvalidType(f"the target must be a path, not {type(target).__name__}")
    with parsed(source, weights, progress) as (proto, tensors):
        _built(proto, tensors)  # what cannot be run is refused now
        tie_weights(proto.graph, tensors)
        write_converted(target, proto, tensors)


@contextmanager
def parsed(
    source: Any, weights: Any, progress: Progress = iter, external_data: Path | None = None, *, coarse: bool = True
) -> Iterator[tuple[pb.ModelProto, TensorReader]]:
    kind = weight_type(weights)
    with open_model(source) as (file, path):
        if path and file.read(len(MAGIC)) == MAGIC:
            proto, tensors = read_converted(file, path)
        else:
            try:
                proto, spans = wire.parse(file)
            except DecodeError as error:
                raise not_a_model(file, path, error) from None
            tensors = TensorReader(file, spans, external_data or (path.parent if path else None))
            if path:
                tensors.originals.add(path)
        if not proto.HasField("graph"):
            raise not_a_model(file, path, "it has no graph")
        if not proto.opset_import and proto.ir_version >= 3:
            raise not_a_model(file, path, "it imports no opset")
        if not coarse:
            _clear_accuracy_levels(proto)
        quantize_weights(proto, tensors, kind, progress)
        yield proto, tensors


def _clear_accuracy_levels(proto: pb.ModelProto) -> None:
    for node in messages_in(proto, pb.NodeProto):
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                attribute.i = 0


def _built(proto: pb.ModelProto, tensors: TensorReader) -> Model:
    local_functions = LocalFunctions(proto.functions)
    local_functions.check_expansion(proto.graph.node)
    builder = Builder({}, tensors, local_functions)
    scope = NameScope(opsets_of(proto) or {"": 1})
    graph = builder.graph(proto.graph, scope)
    builder.problems.raise_any()
    for name in scaled_inputs(proto.graph):
        matrix, factors = (builder.constants[scope.names[each]].node for each in operands_of(name))  # type: ignore[index]
        builder.constants[scope.names[name]] = Array(ops.elementwise("multiply", matrix, factors))  # type: ignore[index]
    ports = {name: Port(value, graph.types[value]) for name, value in scope.names.items() if value in graph.types}
    inputs = {text(each.name): ports[each.name] for each in proto.graph.input}
    outputs = [(text(each.name), ports[each.name]) for each in proto.graph.output]
    denotations = {
        text(each.name): [text(axis.denotation) for axis in each.type.tensor_type.shape.dim]
        for each in proto.graph.input
    }
    return Model(graph.nodes, builder.constants, inputs, outputs, denotations, _metadata(proto), tensors.mapped_files)


def _metadata(proto: pb.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        text(proto.producer_name),
        text(proto.graph.name),
        text(proto.domain),
        text(proto.doc_string),
        text(proto.graph.doc_string),
        proto.model_version,
        {text(each.key): text(each.value) for each in proto.metadata_props},
    )
