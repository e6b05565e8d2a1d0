"""Reading and writing GGUF files. ggml parses and writes the header; numpy maps and writes the data."""

import logging
import mmap
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ggml_py.core import transfer
from ggml_py.core.backend import Backend
from ggml_py.core.context import Context, natural_type
from ggml_py.core.enums import Type
from ggml_py.core.quantize import QUANTIZED_TYPES, Quantized, as_numbers
from ggml_py.core.tensor import Tensor
from ggml_py.errors import FileNotFound, InvalidArgument, InvalidModel, InvalidType, printable
from ggml_py.files import replacing
from ggml_py.raw import checked, ffi, lib

# By `gguf_type`: the dtype, and the suffix of the function that sets one value.
_NUMBERS = {
    "GGUF_TYPE_BOOL": ("bool", "bool"),
    "GGUF_TYPE_FLOAT32": ("float32", "f32"),
    "GGUF_TYPE_FLOAT64": ("float64", "f64"),
    **{f"GGUF_TYPE_INT{bits}": (f"int{bits}", f"i{bits}") for bits in (8, 16, 32, 64)},
    **{f"GGUF_TYPE_UINT{bits}": (f"uint{bits}", f"u{bits}") for bits in (8, 16, 32, 64)},
}
_CPU_ALIGNMENT = 32


def _text(pointer: Any) -> str:
    return str(ffi.string(pointer).decode(errors="surrogateescape"))


def _c_string(text: str) -> bytes:
    if not isinstance(text, str) or "\0" in text:
        raise InvalidArgument(f"expected a string without NUL, not {text!r}")
    return text.encode(errors="surrogateescape")


def _type_name(code: int) -> str:
    return str(ffi.string(ffi.cast("enum gguf_type", code)))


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


def _read_value(header: Any, index: int) -> Any:
    kind = _type_name(lib.gguf_get_kv_type(header, index))
    if kind == "GGUF_TYPE_STRING":
        return _text(checked.gguf_get_val_str(header, index))
    if kind != "GGUF_TYPE_ARRAY":
        return _numbers_at(checked.gguf_get_val_data(header, index), kind, 1)[0]
    kind, count = _type_name(checked.gguf_get_arr_type(header, index)), checked.gguf_get_arr_n(header, index)
    if kind == "GGUF_TYPE_STRING":
        return [_text(lib.gguf_get_arr_str(header, index, item)) for item in range(count)]
    return _numbers_at(checked.gguf_get_arr_data(header, index), kind, count)


def _numbers_at(pointer: Any, kind: str, count: int) -> np.ndarray:
    dtype = np.dtype(_NUMBERS[kind][0])
    return np.frombuffer(ffi.buffer(pointer, count * dtype.itemsize)[:], dtype)


class GGUF:
    """A GGUF file, mapped into memory.

    `metadata` holds strings, lists of strings, and numpy scalars and arrays of the types in the file. `tensors` holds
    read-only arrays, or `Quantized` values, that are read from the disk as they are touched.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        mapped = self._map(mmap.ACCESS_READ)
        with _logged_errors() as reasons:
            header = checked.gguf_init_from_buffer(ffi.from_buffer(mapped), len(mapped), (True, ffi.NULL))
        if not header:
            raise InvalidModel(f"{str(self.path)!r} is not a valid GGUF file: {'; '.join(reasons[:1])}")
        header = ffi.gc(header, lib.gguf_free)
        keys = range(lib.gguf_get_n_kv(header))
        self.metadata: dict[str, Any] = {_text(lib.gguf_get_key(header, key)): _read_value(header, key) for key in keys}
        self.tensors: dict[str, np.ndarray | Quantized] = {}
        self._offsets: dict[str, int] = {}
        described = Context()
        for index in range(lib.gguf_get_n_tensors(header)):
            name, kind = _text(lib.gguf_get_tensor_name(header, index)), Type(lib.gguf_get_tensor_type(header, index))
            tensor = described.new_tensor(kind, *lib.gguf_get_tensor_ne(header, index)[0:4])
            start = self._offsets[name] = lib.gguf_get_data_offset(header) + lib.gguf_get_tensor_offset(header, index)
            if start + tensor.nbytes > len(mapped):
                raise InvalidModel(f"{self.path} is cut short: it ends before tensor {name!r} does")
            data = transfer.strided(tensor.handle, memoryview(mapped)[start : start + tensor.nbytes])
            self.tensors[name] = Quantized(kind, data) if kind in QUANTIZED_TYPES else data
        self._size = len(mapped)

    def _map(self, access: int) -> mmap.mmap:
        try:
            with self.path.open("rb") as file:
                return mmap.mmap(file.fileno(), 0, access=access)
        except FileNotFoundError:
            raise FileNotFound(f"there is no file {self.path}") from None
        except (OSError, ValueError) as error:
            raise InvalidModel(f"cannot read {self.path}: {error}") from None

    def load(self, backend: Backend) -> dict[str, Tensor]:
        """The file's tensors on a device, in a new context. The CPU uses the mapped file, which it never changes."""
        context, tensors = Context(), {}
        for name, values in self.tensors.items():
            tensors[name] = context.new_tensor(natural_type(values), *values.shape[::-1])
            lib.ggml_set_name(tensors[name].handle, _c_string(name))
        if backend.device.is_gpu or any(offset % _CPU_ALIGNMENT for offset in self._offsets.values()):
            backend.alloc(context)
            for name, tensor in tensors.items():
                tensor.set(self.tensors[name])
            return tensors
        mapped = ffi.from_buffer(self._map(mmap.ACCESS_COPY))
        if len(mapped) != self._size:
            raise InvalidModel(f"{self.path} has changed since it was opened")
        buffer = checked.ggml_backend_cpu_buffer_from_ptr(mapped, len(mapped))
        context.memory += [mapped, ffi.gc(buffer, lib.ggml_backend_buffer_free)]
        for name, tensor in tensors.items():
            checked.ggml_backend_tensor_alloc(buffer, tensor.handle, mapped + self._offsets[name])
        return tensors


def _as_stored(value: Any) -> np.ndarray:
    """Python's own numbers take the types that llama.cpp expects, if they fit."""
    array = as_numbers(value)
    if isinstance(value, np.ndarray | np.generic) or array.dtype.kind == "b":
        return array
    narrow = np.dtype("float32" if array.dtype.kind == "f" else "int32" if array.ndim or array < 0 else "uint32")
    return array.astype(narrow) if array.dtype.kind == "f" or (array.astype(narrow) == array).all() else array


def _write_value(header: Any, key: str, value: Any) -> None:
    if not key:
        raise InvalidArgument("a metadata key cannot be empty")
    if isinstance(value, str):
        checked.gguf_set_val_str(header, _c_string(key), _c_string(value))
    elif isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        strings = [ffi.new("char[]", _c_string(item)) for item in value]
        checked.gguf_set_arr_str(header, _c_string(key), strings, len(strings))
    else:
        array = _as_stored(value)
        kind = next((kind for kind, (name, _) in _NUMBERS.items() if array.dtype == name), None)
        if kind is None or array.ndim > 1:
            raise InvalidType(f"GGUF cannot hold {array.dtype} of shape {array.shape}, the value of {key!r}")
        if array.ndim:
            data = ffi.from_buffer(np.ascontiguousarray(array))
            checked.gguf_set_arr_data(header, _c_string(key), getattr(lib, kind), data, len(array))
        else:
            getattr(checked, f"gguf_set_val_{_NUMBERS[kind][1]}")(header, _c_string(key), array.item())


def write_gguf(
    path: str | os.PathLike[str],
    tensors: Mapping[str, transfer.Values | Tensor],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write a new file in place of `path`, so that a reader of the old one is not disturbed."""
    header, described = ffi.gc(checked.gguf_init_empty(), lib.gguf_free), Context()
    for key, value in (metadata or {}).items():
        # ggml lays tensors out at its default alignment, whatever this says.
        _write_value(header, key, lib.GGUF_DEFAULT_ALIGNMENT if key == "general.alignment" else value)
    layouts = {}
    for name, values in tensors.items():
        kind = values.type if isinstance(values, Tensor) else natural_type(values)
        shape = values.shape if isinstance(values, Tensor | Quantized) else as_numbers(values).shape
        layouts[name] = described.new_tensor(kind, *shape[::-1])
        layouts[name].name = name
        checked.gguf_add_tensor(header, layouts[name].handle)
    start = bytearray(checked.gguf_get_meta_size(header))
    checked.gguf_get_meta_data(header, ffi.from_buffer(start))
    with replacing(path) as file:
        file.write(start)
        for name, values in tensors.items():
            stored = transfer.encode(layouts[name].handle, values.stored() if isinstance(values, Tensor) else values)
            written = file.write(np.ascontiguousarray(stored).reshape(-1).view(np.uint8).data)
            file.write(bytes(-written % lib.GGUF_DEFAULT_ALIGNMENT))
