"""The header of a GGUF file. ggml checks it, but its C API ends a string at NUL and forgets a tensor's rank."""

import logging
import mmap
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ggml_py.core.enums import Type
from ggml_py.core.quantize import as_numbers
from ggml_py.errors import InvalidArgument, InvalidModel, InvalidType, printable
from ggml_py.raw import checked, ffi, lib

ALIGNMENT = 32
_VERSION = 3
# The codes of `gguf_type`.
_STRING, _ARRAY = 8, 9
_DTYPES = {0: "u1", 1: "i1", 2: "u2", 3: "i2", 4: "u4", 5: "i4", 6: "f4", 7: "?", 10: "u8", 11: "i8", 12: "f8"}
_CODES = {np.dtype(dtype): code for code, dtype in _DTYPES.items()}


class TensorInfo(NamedTuple):
    type: Type
    shape: tuple[int, ...]
    offset: int
    """From the end of the header."""


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    size: int
    """With its padding."""


@contextmanager
def _logged_errors() -> Iterator[list[str]]:
    """ggml says why it rejects a file only in its log, where it quotes the file's names as they are."""
    messages: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        function, _, reason = record.getMessage().partition(": ")
        if is_ours := function.startswith("gguf"):
            messages.append(printable(reason))
        return not is_ours

    logging.getLogger("ggml_py").addFilter(note)
    try:
        yield messages
    finally:
        logging.getLogger("ggml_py").removeFilter(note)


class _Reader:
    """Goes through a header that ggml has accepted."""

    def __init__(self, file: mmap.mmap) -> None:
        self._read = file.read

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self._read(struct.calcsize(layout)))

    def string(self) -> str:
        return self._read(int.from_bytes(self._read(8), "little")).decode(errors="surrogateescape")

    def value(self) -> Any:
        (code,) = self.unpack("<I")
        if code != _ARRAY:
            return self._values(code, 1)[0]
        return self._values(*self.unpack("<IQ"))

    def _values(self, code: int, count: int) -> list[str] | np.ndarray:
        if code == _STRING:
            return [self.string() for _ in range(count)]
        dtype = np.dtype(_DTYPES[code])
        return np.frombuffer(self._read(count * dtype.itemsize), dtype)

    def tensor_info(self) -> TensorInfo:
        (rank,) = self.unpack("<I")
        *ne, kind, offset = self.unpack(f"<{rank}QIQ")
        return TensorInfo(Type(kind), tuple(ne[::-1]), offset)


def read_header(file: mmap.mmap, name: str) -> Header:
    with _logged_errors() as reasons:
        parsed = checked.gguf_init_from_buffer(ffi.from_buffer(file), len(file), (True, ffi.NULL))
    if not parsed:
        raise InvalidModel(f"{name!r} is not a valid GGUF file: {'; '.join(reasons[:1])}")
    size = lib.gguf_get_data_offset(parsed)
    lib.gguf_free(parsed)
    reader = _Reader(file)
    _, _, tensor_count, key_count = reader.unpack("<4sIQQ")
    metadata = {reader.string(): reader.value() for _ in range(key_count)}
    return Header(metadata, {reader.string(): reader.tensor_info() for _ in range(tensor_count)}, size)


def _encoded(text: str) -> bytes:
    if not isinstance(text, str):
        raise InvalidArgument(f"expected a string, not {text!r}")
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise InvalidArgument(f"UTF-8 cannot hold {text!r}") from None


def _packed_string(text: str) -> bytes:
    data = _encoded(text)
    return struct.pack("<Q", len(data)) + data


def _as_stored(value: Any) -> np.ndarray:
    """Python's own numbers take the types that llama.cpp expects, if they fit."""
    array = as_numbers(value)
    if isinstance(value, np.ndarray | np.generic) or array.dtype.kind == "b":
        return array
    narrow = np.dtype("float32" if array.dtype.kind == "f" else "int32" if array.ndim or array < 0 else "uint32")
    with np.errstate(over="ignore"):
        narrowed = array.astype(narrow)
    fits = np.isinf(narrowed) == np.isinf(array) if array.dtype.kind == "f" else narrowed == array
    return narrowed if fits.all() else array


def _packed_value(key: str, value: Any) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _packed_string(value)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_packed_string, value))
    array = _as_stored(value)
    if array.dtype not in _CODES or array.ndim > 1:
        raise InvalidType(f"GGUF cannot hold {array.dtype} of shape {array.shape}, the value of {key!r}")
    code = _CODES[array.dtype]
    return (struct.pack("<IIQ", _ARRAY, code, len(array)) if array.ndim else struct.pack("<I", code)) + array.tobytes()


def packed_header(metadata: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> bytes:
    """For tensors that lie at multiples of `ALIGNMENT`, whatever the metadata say."""
    pieces = [struct.pack("<4sIQQ", b"GGUF", _VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        if not key:
            raise InvalidArgument("a metadata key cannot be empty")
        pieces += _packed_string(key), _packed_value(key, ALIGNMENT if key == "general.alignment" else value)
    for name, (kind, shape, offset) in tensors.items():
        if len(_encoded(name)) >= lib.GGML_MAX_NAME or "\0" in name:
            raise InvalidArgument(f"a tensor's name has under {lib.GGML_MAX_NAME} bytes and no NUL, unlike {name!r}")
        pieces += _packed_string(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, offset)
    header = b"".join(pieces)
    return header + bytes(-len(header) % ALIGNMENT)
