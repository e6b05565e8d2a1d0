"""A model as one GGUF file: ONNX's protobuf without its weights, and each weight as a tensor to map.

In the protobuf, such a weight is external data with the key "gguf", which names its tensor. One in a narrow type also
has the key "narrow": whether the tensor's rows are the matrix's "rows" or "columns".
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from ggml_py.core.gguf import GGUF, dump_gguf
from ggml_py.core.quantize import type_of
from ggml_py.errors import InvalidArgument, InvalidModel, InvalidType, Unsupported
from ggml_py.files import replacing
from ggml_py.onnx.dtypes import to_dtype
from ggml_py.onnx.loading.files import LLAMA_CPP_ADVICE
from ggml_py.onnx.loading.protos import messages_in, pb
from ggml_py.onnx.loading.tensors import Held, TensorReader
from ggml_py.onnx.mapped import MappedFile

MAGIC = b"GGUF"
FORMAT_VERSION = 1
_VERSION_KEY, _GRAPH = "onnx.format_version", "onnx.model"


def read_converted(opened: BinaryIO, path: Path) -> tuple[pb.ModelProto, TensorReader]:
    mapped, file = MappedFile(opened, path), GGUF(path)
    version, graph = file.metadata.get(_VERSION_KEY), file.tensors.get(_GRAPH)
    if isinstance(family := file.metadata.get("general.architecture"), str) and family != "onnx":
        raise InvalidModel(f"{str(path)!r} is a model of llama.cpp's architecture {family!r}. {LLAMA_CPP_ADVICE}")
    if not isinstance(version, np.integer) or not isinstance(graph, np.ndarray):
        raise InvalidModel(
            f"{str(path)!r} is a GGUF file with weights and no graph; gg.convert makes one with both, from ONNX"
        )
    if version != FORMAT_VERSION:
        raise Unsupported(f"{str(path)!r} is of format version {version}, and this release reads {FORMAT_VERSION}")
    tensors = TensorReader(folder=path.parent, held=file.tensors)
    tensors.mapped_files.append(mapped)
    try:
        return pb.ModelProto.FromString(graph.tobytes()), tensors
    except DecodeError as error:
        raise InvalidModel(f"{str(path)!r} is damaged: {error}") from None


def write_converted(path: str | os.PathLike[str], model: pb.ModelProto, tensors: TensorReader) -> None:
    """Changes `model` into what the file holds."""
    if os.path.exists(path) and any(
        each.samefile(path) for each in (tensors.onnx_file, *tensors.external_files) if each
    ):
        raise InvalidArgument(f"the target {os.fspath(path)!r} is a file of the model that is being converted")
    stored: dict[str, Held] = {}
    for tensor in messages_in(model, pb.TensorProto):
        if not tensors.quantized_along(tensor) and tensors.lies_outside(tensor):
            tensors.hold(tensor, _natural(tensor, tensors.bytes_of(tensor)))
        if (name := tensors.name_of(tensor)) is not None:
            stored[name] = tensors.held[name]
    graph = np.frombuffer(model.SerializeToString(), np.int8)
    with replacing(path) as file:
        dump_gguf(file, {_GRAPH: graph, **stored}, {"general.architecture": "onnx", _VERSION_KEY: FORMAT_VERSION})
        for mapped in tensors.mapped_files:
            mapped.check()


def _natural(tensor: pb.TensorProto, data: np.ndarray) -> np.ndarray:
    """With its own type and shape where ggml has them, so that other tools can show it."""
    with suppress(InvalidType):
        type_of(dtype := to_dtype(tensor.data_type))
        return data.view(dtype).reshape(tensor.dims if len(tensor.dims) <= 4 else -1)
    return data.view(np.int8)
