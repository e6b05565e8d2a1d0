"""Reading tensors and types. Each tensor becomes a read-only array that nothing here holds on to."""

import functools
import io
import itertools
import math
import mmap
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np

from ggml_py import system
from ggml_py.busy import Helpers, Job
from ggml_py.core.context import natural_type
from ggml_py.core.quantize import Quantized
from ggml_py.core.weight_memory import Slabs, let_go_of_pages
from ggml_py.deferred import onnx
from ggml_py.errors import InvalidModel, Unsupported
from ggml_py.ir import ops
from ggml_py.ir.blocks import unpack
from ggml_py.ir.constants import derived
from ggml_py.ir.node import Node, constant
from ggml_py.onnx.dtypes import to_dtype
from ggml_py.onnx.loading.digests import Contents, Stamp, stamp
from ggml_py.onnx.loading.files import external_path, open_file, refuse_stand_in
from ggml_py.onnx.loading.protos import pb
from ggml_py.onnx.loading.wire import LARGE, Span, Spans
from ggml_py.onnx.mapped import MappedFile
from ggml_py.onnx.value_types import Axis, MapType, OptionalType, SequenceType, TensorType, ValueType

Held: TypeAlias = np.ndarray | Quantized

WEIGHT_TYPES = ("f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl", "q6_k", "q5_k", "q4_k", "q3_k", "q2_k")
SMALLEST_QUANTIZED = 1 << 12  # elements
QUANTIZABLE = (pb.TensorProto.FLOAT, pb.TensorProto.FLOAT16)
_READ = 1 << 22  # bytes that one thread reads at a time
_SHRANK = "its file shrank while it was being read"
MAX_RANK = 32
MAX_SPARSE_BYTES = 1 << 31  # of a model's sparse tensors together, once dense
MAX_MAPPED_FILES = 64  # each holds two descriptors, and some models have a file for every tensor
_LISTED_IN = {  # the usual ones need no onnx
    "float32": "float_data",
    "float64": "double_data",
    "int64": "int64_data",
    **dict.fromkeys(["int32", "int16", "uint16", "int8", "uint8", "bool"], "int32_data"),
}
_PACKED_BITS: dict[int, int] = {
    pb.TensorProto.INT2: 2,
    pb.TensorProto.UINT2: 2,
    pb.TensorProto.INT4: 4,
    pb.TensorProto.UINT4: 4,
    pb.TensorProto.FLOAT4E2M1: 4,
    pb.TensorProto.FLOAT6E2M3: 6,
    pb.TensorProto.FLOAT6E3M2: 6,
}


class TensorReader:
    """`held` are values that tensors refer to by name: those of a GGUF file, and those that were made narrow.

    External data lies in `folder`.
    """

    def __init__(
        self,
        file: BinaryIO | None = None,
        spans: Spans | None = None,
        folder: Path | None = None,
        held: Mapping[str, Held] | None = None,
    ) -> None:
        self.held = dict(held or {})
        self._names = {id(value): name for name, value in self.held.items()}
        self._matrices: dict[str | None, Node] = {}
        self._file, self._spans, self._folder = file or io.BytesIO(), spans or {}, folder
        self._maps: dict[Path, mmap.mmap] = {}
        self._sparse_bytes = 0
        self.mapped_files: list[MappedFile] = []
        self.onnx_file: Path | None = None
        self.external_files: dict[Path, Stamp] = {}
        self.external_reads: list[Path] = []  # one for each tensor: links may lead several names to one file
        self._slabs, self._keys = Slabs(), {span: key for key, span in self._spans.items()}
        self._unread = set(self._keys)
        self._ahead: dict[Span, tuple[np.ndarray, list[Job[bool]]]] = {}

    def read(self, tensor: pb.TensorProto | pb.SparseTensorProto) -> np.ndarray:
        array = self._dense(tensor) if isinstance(tensor, pb.TensorProto) else self._sparse(tensor)
        array.flags.writeable = False
        return array

    @contextmanager
    def reading_ahead(self, helpers: Helpers, known: Contents, spans: Iterable[Span] | None = None) -> Iterator[None]:
        """Inside, other threads read these spans of the model's file, or all that were not read yet.

        It takes over what is `known` of them already, and frees the rest of that.
        """
        wanted = set(self._unread if spans is None else spans)
        self._ahead = {span: (known[span], []) for span in wanted & known.keys()}
        known.clear()
        try:
            for span in sorted(wanted - self._ahead.keys()) if self.onnx_file else ():
                data, descriptor = self._slabs.take(span.length), self._file.fileno()
                parts = [(data[at : at + _READ], span.offset + at) for at in range(0, span.length, _READ)]
                self._ahead[span] = (
                    data,
                    [helpers.submit(functools.partial(_fill, descriptor, *part)) for part in parts],
                )
            yield
        finally:
            self._ahead = {}

    def span_of(self, tensor: pb.TensorProto) -> Span | None:
        return self._spans.get(tensor.raw_data)

    def key_of(self, span: Span) -> bytes:
        """What stands for it as a tensor's `raw_data`."""
        return self._keys[span]

    def stays_packed(self, tensor: pb.TensorProto) -> bool:
        """Whether the tensor, which lies outside the protobuf, is best read by `packed_constant`."""
        is_large = math.prod(tensor.dims) >= SMALLEST_QUANTIZED
        return bool(self.quantized_along(tensor)) or (is_large and _PACKED_BITS.get(tensor.data_type) in (2, 4))

    def packed_constant(self, tensor: pb.TensorProto) -> Node:
        """It is derived from the bytes as they are stored."""
        if self.quantized_along(tensor):
            return self._quantized_matrix(tensor)
        data, shape = constant(self.bytes_of(tensor)), tuple(tensor.dims)
        return derived(_unpacked, [data], shape, element_type(tensor.data_type), tensor.data_type, *shape)

    def _quantized_matrix(self, tensor: pb.TensorProto) -> Node:
        along = self.quantized_along(tensor)
        values, name, shape = self._held(tensor), self.name_of(tensor), tuple(tensor.dims)
        rows = shape if along == "rows" else shape[::-1]
        if tensor.data_type not in QUANTIZABLE or len(rows) != 2 or 0 in rows or values.shape not in _forms(rows):
            raise InvalidModel(f"its shape {list(shape)} is not that of the narrow matrix {name!r}")
        if (kind := natural_type(values)).name.lower() not in WEIGHT_TYPES:
            raise Unsupported(f"weights of type {kind.name}")
        if name not in self._matrices:
            self._matrices[name] = constant(_bytes(values).reshape(rows[0], -1))
        dtype, is_coarse = element_type(tensor.data_type), isinstance(values, Quantized)
        matrix = ops.dequantize([self._matrices[name]], kind, rows, dtype, is_coarse=is_coarse)
        return matrix if along == "rows" else ops.swap_last_axes(matrix)

    def hold(self, tensor: pb.TensorProto, values: Held, quantized_along: str = "") -> None:
        """Let the tensor refer to these values from now on."""
        label = re.sub(r"[^!-~]", "_", text(tensor.name)[-50:])  # GGUF's names have at most 63 bytes
        names = (f"{number}.{label}" for number in itertools.count(len(self.held)))
        name = self._names.setdefault(id(values), next(name for name in names if name not in self.held))
        self.held[name] = values
        for field in ("raw_data", "float_data", "int32_data", "external_data"):
            tensor.ClearField(field)  # type: ignore[arg-type]
        tensor.data_location = pb.TensorProto.EXTERNAL
        for key, value in ("gguf", name), ("narrow", quantized_along):
            tensor.external_data.add(key=key, value=value)

    @staticmethod
    def name_of(tensor: pb.TensorProto) -> str | None:
        return _entries(tensor).get("gguf")

    @staticmethod
    def quantized_along(tensor: pb.TensorProto) -> str | None:
        return _entries(tensor).get("narrow")

    def lies_outside(self, tensor: pb.TensorProto) -> bool:
        """Whether its bytes are in a file, and not in the message."""
        return tensor.data_location == pb.TensorProto.EXTERNAL or tensor.raw_data in self._spans

    def bytes_of(self, tensor: pb.TensorProto) -> np.ndarray:
        dtype, shape = element_type(tensor.data_type), _checked_shape(list(tensor.dims))
        length = (math.prod(shape) * _PACKED_BITS.get(tensor.data_type, 8 * dtype.itemsize) + 7) // 8
        if tensor.data_location != pb.TensorProto.EXTERNAL:
            data = self._inline(tensor)
        else:
            data = self._external(tensor, length) if self.name_of(tensor) is None else _bytes(self._held(tensor))
        if data.size != length:
            raise InvalidModel(f"{dtype}{shape} takes {length} bytes, and it has {data.size}")
        return data

    def _held(self, tensor: pb.TensorProto) -> Held:
        if (name := self.name_of(tensor)) not in self.held:
            raise InvalidModel(f"its data is the GGUF tensor {name!r}, which is not there")
        return self.held[name]

    def _dense(self, tensor: pb.TensorProto) -> np.ndarray:
        dtype = element_type(tensor.data_type)
        shape = _checked_shape(list(tensor.dims))
        if dtype.hasobject:
            return _filling(shape, np.array([text(each) for each in tensor.string_data], object))
        if tensor.data_location != pb.TensorProto.EXTERNAL and not tensor.HasField("raw_data"):
            listed = _LISTED_IN.get(dtype.name)
            return _filling(shape, _fitted(getattr(tensor, listed), dtype)) if listed else _decoded(tensor)
        data = self.bytes_of(tensor)
        if tensor.data_type in _PACKED_BITS:
            return _decoded(pb.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data.tobytes()))
        if dtype == np.bool_:
            return (data != 0).reshape(shape)
        return np.require(data.view(dtype), requirements=["ALIGNED"]).reshape(shape)

    def _inline(self, tensor: pb.TensorProto) -> np.ndarray:
        if not (span := self._spans.get(raw := tensor.raw_data)):
            return np.frombuffer(raw, np.uint8)
        self._unread.discard(span)
        if span not in self._ahead:
            return self._read_span(self._file, span)
        data, parts = self._ahead.pop(span)
        if not all(part.result() for part in parts):
            raise InvalidModel(_SHRANK)
        return data

    def _read_span(self, file: BinaryIO, span: Span) -> np.ndarray:
        data = self._slabs.take(span.length)
        file.seek(span.offset)
        if file.readinto(data) != span.length:  # type: ignore[attr-defined]
            raise InvalidModel(_SHRANK)
        return data

    def _external(self, tensor: pb.TensorProto, length: int) -> np.ndarray:
        entries = _entries(tensor)
        path = external_path(self._folder, entries.get("location", ""))
        span = Span(_number(entries, "offset"), _number(entries, "length") or length)
        with open_file(path, "its external data") as file:
            size = os.fstat(file.fileno()).st_size
            self.external_reads.append(path)
            if path not in self.external_files:
                refuse_stand_in(file, path)
                self.external_files[path] = stamp(file)
            if min(span) < 0 or sum(span) > size:
                raise InvalidModel(f"it lies at bytes {span.offset} to {sum(span)} of {str(path)!r}, which has {size}")
            if span.length < LARGE or (path not in self._maps and len(self._maps) >= MAX_MAPPED_FILES):
                return self._read_span(file, span)
            if path not in self._maps:
                self.mapped_files.append(MappedFile(file, path))
                self._maps[path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(self._maps[path], np.uint8, span.length, span.offset)

    def _sparse(self, tensor: pb.SparseTensorProto) -> np.ndarray:
        shape = _checked_shape(list(tensor.dims))
        values, indices = self._dense(tensor.values), self._dense(tensor.indices)
        self._sparse_bytes += math.prod(shape) * values.itemsize
        if self._sparse_bytes > MAX_SPARSE_BYTES:
            raise Unsupported(f"sparse tensors of more than {MAX_SPARSE_BYTES >> 30} GiB together, once dense")
        if values.ndim != 1 or indices.shape not in ((len(values),), (len(values), len(shape))):
            raise InvalidModel(f"it has values of shape {list(values.shape)} at indices of shape {list(indices.shape)}")
        bounds = np.array(shape if indices.ndim == 2 else math.prod(shape))
        if indices.dtype.kind != "i" or (indices < 0).any() or (indices >= bounds).any():
            raise InvalidModel(f"its indices do not lie within its shape {shape}")
        dense = np.full(shape, "", object) if values.dtype.hasobject else np.zeros(shape, values.dtype)
        dense.flat[np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices] = values
        return dense


def _entries(tensor: pb.TensorProto) -> dict[str, str]:
    return {entry.key: text(entry.value) for entry in tensor.external_data}


def _number(entries: Mapping[str, str], key: str) -> int:
    try:
        return int(entries.get(key) or 0)
    except ValueError:
        raise InvalidModel(f"the {key} of its external data is {entries[key][:40]!r}, not a number") from None


def _bytes(values: Held) -> np.ndarray:
    return (values.data if isinstance(values, Quantized) else values).reshape(-1).view(np.uint8)


def _forms(rows: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """Files from release 0.1.0 lack an outer axis of size 1."""
    return (rows, rows[1:]) if rows[0] == 1 else (rows,)


def _checked_shape(shape: list[int]) -> list[int]:
    if len(shape) > MAX_RANK:
        raise Unsupported(f"a tensor of more than {MAX_RANK} axes")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 1 << 59:
        raise InvalidModel(f"no tensor can have the shape {shape}")
    return shape


def _filling(shape: list[int], elements: np.ndarray) -> np.ndarray:
    if elements.size != math.prod(shape):
        raise InvalidModel(f"its {elements.size} elements do not fill its shape {shape}")
    return elements.reshape(shape)


def _fitted(numbers: Sequence[float], dtype: np.dtype) -> np.ndarray:
    """Types narrower than 32 bits are listed as int32."""
    array = np.array(numbers, dtype)
    if dtype.itemsize < 4 and not np.array_equal(array, numbers):
        raise InvalidModel(f"it lists a number that {dtype} cannot hold")
    return array


def _unpacked(data: np.ndarray, data_type: int, *shape: int) -> np.ndarray:
    fields = unpack(data, _PACKED_BITS[data_type])
    let_go_of_pages(data)
    return fields[: math.prod(shape)].view(to_dtype(data_type)).reshape(shape)


def _decoded(tensor: pb.TensorProto) -> np.ndarray:
    try:
        return onnx.numpy_helper.to_array(tensor)
    except ValueError as error:
        raise InvalidModel(f"its elements do not fill its shape {list(tensor.dims)}") from error


def _fill(descriptor: int, data: np.ndarray, offset: int) -> bool:
    while len(data) and (count := system.read_at(descriptor, [data.data], offset)):
        data, offset = data[count:], offset + count
    return not len(data)


def text(string: str | bytes) -> str:
    """protobuf gives bytes for some strings, and for any that is not UTF-8."""
    return string if isinstance(string, str) else string.decode(errors="surrogateescape")


def element_type(number: int) -> np.dtype:
    if number == pb.TensorProto.UNDEFINED:
        raise InvalidModel("it has no element type")
    return to_dtype(number)


def read_type(proto: pb.TypeProto) -> ValueType | None:
    """None where the model does not say."""
    match proto.WhichOneof("value"):
        case "tensor_type" if proto.tensor_type.elem_type:
            tensor = proto.tensor_type
            shape = tuple(map(_axis, tensor.shape.dim)) if tensor.HasField("shape") else None
            return TensorType(element_type(tensor.elem_type), shape)
        case "sequence_type":
            return SequenceType(read_type(proto.sequence_type.elem_type))
        case "optional_type":
            return OptionalType(read_type(proto.optional_type.elem_type))
        case "map_type":
            return MapType(element_type(proto.map_type.key_type), read_type(proto.map_type.value_type))
        case None | "tensor_type":
            return None
        case kind:
            raise Unsupported(f"a value of {kind}")


def _axis(proto: pb.TensorShapeProto.Dimension) -> Axis:
    return proto.dim_value if proto.HasField("dim_value") and proto.dim_value >= 0 else text(proto.dim_param) or None
