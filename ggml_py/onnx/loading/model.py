"""Loading a whole model.

A file that was loaded before has a summary in the disk cache. Its graph is then built only if a trace needs it.
"""

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from google.protobuf.message import DecodeError

from ggml_py import disk_cache
from ggml_py.array import Array
from ggml_py.busy import Helpers, busy
from ggml_py.collector import paused_collector
from ggml_py.core.device import default_threads
from ggml_py.errors import InvalidType
from ggml_py.ir import ops
from ggml_py.onnx.graph import Body, Model, ModelMetadata, Port, Ports, number_nodes
from ggml_py.onnx.loading import wire
from ggml_py.onnx.loading.builder import Builder
from ggml_py.onnx.loading.constants import ConstantReader, Listed
from ggml_py.onnx.loading.converted import MAGIC, read_converted, write_converted
from ggml_py.onnx.loading.digests import file_digest, files_digest, stamp
from ggml_py.onnx.loading.files import not_a_model, open_model
from ggml_py.onnx.loading.functions import LocalFunctions, opsets_of
from ggml_py.onnx.loading.protos import ONNX_VERSION, messages_in, pb
from ggml_py.onnx.loading.quantizing import Progress, quantize_weights, weight_type
from ggml_py.onnx.loading.scope import NameScope
from ggml_py.onnx.loading.tensors import TensorReader, text
from ggml_py.onnx.loading.tying import tie_weights
from ggml_py.onnx.loading.weight_scales import operands_of, scaled_inputs
from ggml_py.runtime.serialization import NotData, dumps, loads

_MOST_READERS = 8  # threads
_HASHED_PER_GRAPH_BYTE = 10_000  # bytes that a thread hashes in the time that a byte of the graph takes to compile


class _Summary(NamedTuple):
    ports: Ports
    metadata: ModelMetadata
    weights: list[Listed]


def load(source: Any, weights: Any = None, external_data: Path | None = None, *, coarse: bool = True) -> Model:
    """From a path, bytes or a ModelProto. Unless `coarse`, no `accuracy_level` permits a coarser product."""
    kind, threads = weight_type(weights), min(default_threads(), _MOST_READERS)
    with (
        open_model(source) as (file, path),
        closing(Helpers(threads, "reader")) as helpers,
        paused_collector(),
    ):
        stamp_before = path and stamp(file)
        proto, tensors = _parse(file, path, weights, iter, external_data, coarse)
        # Nothing of a model that comes as bytes goes to disk: its owner may keep it encrypted.
        most_hashed = _HASHED_PER_GRAPH_BYTE * proto.ByteSize() * threads if path and disk_cache.is_on() else 0
        own_digest = file_digest(file, helpers, most_hashed) if most_hashed else None
        constants = ConstantReader(tensors)
        key = own_digest and dumps((own_digest, kind, coarse, ONNX_VERSION))
        others: bytes | None  # the digest of the files that it refers to
        if key and (content := disk_cache.read(key)):
            ports, metadata, listed = loads(content)
            with tensors.reading_ahead(helpers, [each.stub.span for each in listed if each.twin is None]):
                constants.read_listed(listed)
            body, others = _Later(lambda: _build(proto, constants)[1]), b""
        else:
            with tensors.reading_ahead(helpers):
                ports, built = _build(proto, constants)
            body, metadata = _Later(None, built), _metadata(proto)
            others = files_digest(tensors.external_files, helpers, most_hashed) if key else None
        digest = None
        if key and path and others is not None and stamp(file) == stamp(path) == stamp_before:
            digest = disk_cache.digest(key + others)
            if not content and not others and constants.is_all_listed:
                with suppress(NotData):
                    disk_cache.write(key, dumps(_Summary(ports, metadata, constants.listed)))
    inputs, outputs, defaults, denotations = ports
    return Model(
        inputs, outputs, defaults, denotations, metadata, tensors.mapped_files, constants.weights, body, digest
    )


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
    weight_type(weights)
    with open_model(source) as (file, path):
        yield _parse(file, path, weights, progress, None, True)


def _parse(
    file: BinaryIO, path: Path | None, weights: Any, progress: Progress, external_data: Path | None, coarse: bool
) -> tuple[pb.ModelProto, TensorReader]:
    if path and file.read(len(MAGIC)) == MAGIC:
        proto, tensors = read_converted(file, path)
    else:
        try:
            proto, spans = wire.parse(file)
        except DecodeError as error:
            raise not_a_model(file, path, error) from None
        tensors = TensorReader(file, spans, external_data or (path.parent if path else None))
        tensors.onnx_file = path
    if not proto.HasField("graph"):
        raise not_a_model(file, path, "it has no graph")
    if not proto.opset_import and proto.ir_version >= 3:
        raise not_a_model(file, path, "it imports no opset")
    if not coarse:
        _clear_accuracy_levels(proto)
    quantize_weights(proto, tensors, weight_type(weights), progress)
    return proto, tensors


def _clear_accuracy_levels(proto: pb.ModelProto) -> None:
    for node in messages_in(proto, pb.NodeProto):
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("MatMulNBits", "accuracy_level"):
                attribute.i = 0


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
