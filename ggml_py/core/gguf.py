"""Reading and writing GGUF files. numpy maps and writes the data."""

import mmap
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ggml_py.core import transfer
from ggml_py.core.backend import Backend
from ggml_py.core.context import Context, Tensor, natural_type
from ggml_py.core.enums import Type
from ggml_py.core.gguf_header import ALIGNMENT, TensorInfo, packed_header, read_header
from ggml_py.core.quantize import QUANTIZED_TYPES, Quantized, as_numbers
from ggml_py.errors import FileNotFound, InvalidModel
from ggml_py.files import replacing
from ggml_py.raw import checked, ffi, lib

_CPU_ALIGNMENT = 32
_SPLIT_KEYS = _NUMBER, _COUNT, _TENSOR_COUNT = "split.no", "split.count", "split.tensors.count"


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise FileNotFound(f"there is no file {path}") from None
    except (OSError, ValueError) as error:
        raise InvalidModel(f"cannot read {path}: {error}") from None


class _Part:
    """One file on the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _reading(path):
            self._file = path.open("rb")  # It stays open, since the path may come to name another file.
        weakref.finalize(self, self._file.close)
        mapped = self._map(mmap.ACCESS_READ)
        self.metadata, infos, header_size = read_header(mapped, str(path))
        self.tensors: dict[str, np.ndarray | Quantized] = {}
        self.offsets = {name: header_size + info.offset for name, info in infos.items()}
        self._size, described = len(mapped), Context()
        for name, (kind, shape, _) in infos.items():
            tensor, start = described.new_tensor(kind, *shape[::-1]), self.offsets[name]
            if start + tensor.nbytes > len(mapped):
                raise InvalidModel(f"{path} is cut short: it ends before tensor {name!r} does")
            data = transfer.strided(tensor.handle, memoryview(mapped)[start : start + tensor.nbytes])
            is_quantized = kind in QUANTIZED_TYPES
            self.tensors[name] = (
                Quantized(kind, data.reshape(*shape[:-1], data.shape[-1])) if is_quantized else data.reshape(shape)
            )

    def _map(self, access: int) -> mmap.mmap:
        with _reading(self.path):
            return mmap.mmap(self._file.fileno(), 0, access=access)

    def integer(self, key: str, default: int) -> int:
        if not isinstance(value := self.metadata.get(key, default), int | np.integer):
            raise InvalidModel(f"{self.path} has a {key} that is not an integer")
        return int(value)

    def back(self, tensors: Mapping[str, Tensor]) -> list[object]:
        """Make a private mapping the memory of those tensors that it holds aligned. Returns what keeps it alive."""
        mapped = ffi.from_buffer(self._map(mmap.ACCESS_COPY))
        if len(mapped) != self._size:
            raise InvalidModel(f"{self.path} has changed since it was opened")
        buffer = ffi.gc(checked.ggml_backend_cpu_buffer_from_ptr(mapped, len(mapped)), lib.ggml_backend_buffer_free)
        for name, offset in self.offsets.items():
            if name in tensors and offset % _CPU_ALIGNMENT == 0:
                checked.ggml_backend_tensor_alloc(buffer, tensors[name].handle, mapped + offset)
        return [mapped, buffer]


def _all_parts(given: _Part) -> list[_Part]:
    """The parts of a split file lie side by side, and are named as llama.cpp names them."""
    count, own_number = given.integer(_COUNT, 1), given.integer(_NUMBER, 0)
    ending = f"-{own_number + 1:05}-of-{count:05}.gguf"
    is_named_as_part = given.path.name.endswith(ending) and 0 <= own_number < count
    # Parts that were merged may have kept their keys. But a later part with all the tensors needs the first's metadata.
    has_all_tensors = len(given.tensors) >= given.integer(_TENSOR_COUNT, sys.maxsize if is_named_as_part else 0)
    if count <= 1 or (has_all_tensors and not (is_named_as_part and own_number)):
        return [given]
    if not is_named_as_part:
        raise InvalidModel(f"{given.path} is part {own_number + 1} of {count}, so its name must end in {ending}")
    parts = []
    for number in range(count):
        path = given.path.with_name(f"{given.path.name.removesuffix(ending)}-{number + 1:05}-of-{count:05}.gguf")
        if not path.exists():
            raise FileNotFound(f"{given.path} is split, and part {number + 1} of {count} is missing: {path}")
        parts.append(part := given if number == own_number else _Part(path))
        if (part.integer(_NUMBER, 0), part.integer(_COUNT, 1)) != (number, count):
            raise InvalidModel(f"{path} is not part {number + 1} of {count}, as its name says")
    names = [name for part in parts for name in part.tensors]
    if len(set(names)) < len(names) or any(part.integer(_TENSOR_COUNT, len(names)) != len(names) for part in parts):
        raise InvalidModel(f"the parts of {given.path} do not belong together: tensors are missing or repeated")
    return parts


class GGUF:
    """A GGUF file, mapped into memory. Any part of a split file opens the whole.

    `metadata` holds strings, lists of strings, and numpy scalars and arrays of the types in the file. `tensors` holds
    read-only arrays, or `Quantized` values, that are read from the disk as they are touched.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._parts = _all_parts(_Part(self.path))
        self.tensors = {name: values for part in self._parts for name, values in part.tensors.items()}
        self.metadata: dict[str, Any] = self._parts[0].metadata
        if self._parts[0].integer(_COUNT, 1) > 1:  # or a copy in one file would claim to be a part
            self.metadata = {key: value for key, value in self.metadata.items() if key not in _SPLIT_KEYS}

    def load(self, backend: Backend) -> dict[str, Tensor]:
        """The file's tensors on a device, in a new context. The CPU uses the mapped file, which it never changes."""
        context, tensors = Context(), {}
        for name, values in self.tensors.items():
            tensors[name] = context.new_tensor(natural_type(values), *values.shape[::-1])
            lib.ggml_set_name(tensors[name].handle, name.encode(errors="surrogateescape"))
        if not backend.device.is_gpu:
            context.memory += [part.back(tensors) for part in self._parts]
        copied = [name for name, tensor in tensors.items() if not tensor.is_allocated]
        backend.alloc(context)
        for name in copied:
            tensors[name].set(self.tensors[name])
        return tensors


def write_gguf(
    path: str | os.PathLike[str],
    tensors: Mapping[str, transfer.Values | Tensor],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Write a new file in place of `path`, so that a reader of the old one is not disturbed."""
    with replacing(path) as file:
        dump_gguf(file, tensors, metadata)


def dump_gguf(
    file: BinaryIO, tensors: Mapping[str, transfer.Values | Tensor], metadata: Mapping[str, Any] | None
) -> None:
    described, layouts, infos, offset = Context(), {}, {}, 0
    for name, values in tensors.items():
        kind = values.type if isinstance(values, Tensor) else natural_type(values)
        shape = values.shape if isinstance(values, Tensor | Quantized) else as_numbers(values).shape
        if kind == Type.BF16 and not shape:  # The gguf package would fail to open the whole file.
            shape = (1,)
        layouts[name], infos[name] = described.new_tensor(kind, *shape[::-1]), TensorInfo(kind, shape, offset)
        offset += layouts[name].nbytes + -layouts[name].nbytes % ALIGNMENT
    header = packed_header(metadata or {}, infos)
    file.write(header)
    for name, values in tensors.items():
        stored = transfer.encode(layouts[name].handle, values.stored() if isinstance(values, Tensor) else values)
        written = file.write(np.ascontiguousarray(stored).reshape(-1).view(np.uint8).data)
        file.write(bytes(-written % ALIGNMENT))
