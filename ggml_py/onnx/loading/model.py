"""Loading a whole model.

A file that was loaded before has a summary in the disk cache. Its graph is then built only if a trace needs it.
"""

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from ggml_py.array import Array
from ggml_py.busy import Helpers, busy
from ggml_py.collector import paused_collector
from ggml_py.core.device import default_threads
from ggml_py.core.enums import Type
from ggml_py.errors import InvalidType
from ggml_py.ir import ops
from ggml_py.onnx.graph import Body, Model, ModelMetadata, Port, Ports, number_nodes
from ggml_py.onnx.loading import wire
from ggml_py.onnx.loading.builder import Builder
from ggml_py.onnx.loading.constants import ConstantReader
from ggml_py.onnx.loading.converted import MAGIC, read_converted, write_converted
from ggml_py.onnx.loading.files import not_a_model, open_model
from ggml_py.onnx.loading.functions import LocalFunctions, opsets_of
from ggml_py.onnx.loading.history import History, Summary
from ggml_py.onnx.loading.protos import messages_in, pb
from ggml_py.onnx.loading.quantizing import Progress, quantize_weights, weight_type
from ggml_py.onnx.loading.scope import NameScope
from ggml_py.onnx.loading.tensors import TensorReader, text
from ggml_py.onnx.loading.tying import tie_weights
from ggml_py.onnx.loading.weight_scales import operands_of, scaled_inputs
from ggml_py.onnx.operators.microsoft_blocks import INT8_ACTIVATIONS

_MOST_READERS = 8  # threads


def load(source: Any, weights: Any = None, external_data: Path | None = None, *, coarse: bool = True) -> Model:
    """From a path, bytes or a ModelProto. Unless `coarse`, no `accuracy_level` permits a coarser matmul."""
    kind, threads = weight_type(weights), min(default_threads(), _MOST_READERS)
    with open_model(source) as (file, path), closing(Helpers(threads, "reader")) as helpers, paused_collector():
        history = History(file, path, (kind, coarse), helpers, threads)
        if path and _is_converted(file):
            stripped, (proto, tensors) = None, read_converted(file, path)
            summary = history.recall(proto.ByteSize())
        else:
            summary = history.recall()
            stripped, proto, tensors = _read_onnx(file, path, external_data, summary.stripped if summary else None)
        _prepare(file, path, proto, tensors, kind, iter, coarse)
        constants = ConstantReader(tensors)
        if summary:
            with tensors.reading_ahead(helpers, history.contents, summary.spans()):
                constants.read_listed(summary.weights)
            body = _Later(lambda: _build(proto, constants)[1])
        else:
            with tensors.reading_ahead(helpers, history.contents):
                ports, built = _build(proto, constants)
            body, summary = _Later(None, built), Summary(stripped, ports, _metadata(proto), constants.listed)
            if constants.is_all_listed and not tensors.external_files:
                history.remember(summary)
        digest = history.digest(tensors, proto.ByteSize)
    inputs, outputs, defaults, denotations = summary.ports
    metadata, files = summary.metadata, tensors.mapped_files
    return Model(inputs, outputs, defaults, denotations, metadata, files, constants.weights, body, digest)


class _Later:
    """A body that is built on first use, by whichever thread comes first."""

    def __init__(self, build: Callable[[], Body] | None, built: Body | None = None) -> None:
        self._build, self._built, self._lock = build, built, threading.Lock()

    def __call__(self) -> Body:
        if self._built is None:
            with busy(), self._lock, paused_collector():
                if self._build:
                    self._built, self._build = self._build(), None
        assert self._built
        return self._built


def convert(source: Any, target: str | os.PathLike[str], weights: Any = None, *, progress: Progress = iter) -> None:
    """Write a model and its weights as one GGUF file, which `InferenceSession` opens memory-mapped.

    `weights` is as for the session. The file replaces `target` only once it is whole. `progress`, such as `tqdm`,
    wraps the list of matrices that are quantised.
    """
    if not isinstance(target, (str, os.PathLike)):
        raise InvalidType(f"the target must be a path, not {type(target).__name__}")
    with parsed(source, weights, progress) as (proto, tensors):
        _build(proto, ConstantReader(tensors))  # what cannot be run is refused now
        tie_weights(proto.graph, tensors)
        write_converted(target, proto, tensors)


@contextmanager
def parsed(source: Any, weights: Any, progress: Progress = iter) -> Iterator[tuple[pb.ModelProto, TensorReader]]:
    kind = weight_type(weights)
    with open_model(source) as (file, path):
        proto, tensors = read_converted(file, path) if path and _is_converted(file) else _read_onnx(file, path)[1:]
        _prepare(file, path, proto, tensors, kind, progress, coarse=True)
        yield proto, tensors


def _is_converted(file: BinaryIO) -> bool:
    return file.read(len(MAGIC)) == MAGIC


def _read_onnx(
    file: BinaryIO, path: Path | None, external_data: Path | None = None, stripped: wire.Stripped | None = None
) -> tuple[wire.Stripped, pb.ModelProto, TensorReader]:
    try:
        stripped = stripped or wire.strip(file)
        proto = pb.ModelProto.FromString(stripped.model)
    except DecodeError as error:
        raise not_a_model(file, path, error) from None
    tensors = TensorReader(file, stripped.spans, external_data or (path.parent if path else None))
    tensors.onnx_file = path
    return stripped, proto, tensors


def _prepare(
    file: BinaryIO,
    path: Path | None,
    proto: pb.ModelProto,
    tensors: TensorReader,
    kind: Type | None,
    progress: Progress,
    coarse: bool,
) -> None:
    if not proto.HasField("graph"):
        raise not_a_model(file, path, "it has no graph")
    if not proto.opset_import and proto.ir_version >= 3:
        raise not_a_model(file, path, "it imports no opset")
    if kind is not None or not coarse:
        _set_accuracy_levels(proto, 0 if kind is None else INT8_ACTIVATIONS)
    quantize_weights(proto, tensors, kind, progress)


def _set_accuracy_levels(proto: pb.ModelProto, level: int) -> None:
    for node in messages_in(proto, pb.NodeProto):
        if (node.op_type, node.domain) == ("MatMulNBits", "com.microsoft"):
            given = next((each for each in node.attribute if each.name == "accuracy_level"), None)
            (given or node.attribute.add()).CopyFrom(
                pb.AttributeProto(name="accuracy_level", type=pb.AttributeProto.INT, i=level)
            )


def _build(proto: pb.ModelProto, constants: ConstantReader) -> tuple[Ports, Body]:
    local_functions = LocalFunctions(proto.functions)
    local_functions.check_expansion(proto.graph.node)
    builder = Builder({}, constants, local_functions, itertools.count().__next__)
    scope = NameScope(opsets_of(proto) or {"": 1})
    graph = builder.graph(proto.graph, scope)
    builder.problems.raise_any()
    values: Any = scope.names
    for name in scaled_inputs(proto.graph):
        matrix, factors = (builder.constants[values[each]].node for each in operands_of(name))
        builder.constants[values[name]] = Array(ops.elementwise("multiply", matrix, factors))
    ports = {name: Port(value, graph.types[value]) for name, value in values.items() if value in graph.types}
    inputs = {text(each.name): ports[each.name] for each in proto.graph.input}
    outputs = [(text(each.name), ports[each.name]) for each in proto.graph.output]
    defaults = frozenset(port.value for port in inputs.values() if port.value in builder.constants)
    denotations = {
        text(each.name): [text(axis.denotation) for axis in each.type.tensor_type.shape.dim]
        for each in proto.graph.input
    }
    return Ports(inputs, outputs, defaults, denotations), Body(
        graph.nodes, builder.constants, number_nodes(graph.nodes)
    )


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
