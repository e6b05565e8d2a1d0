"""oneDNN 3's C API: finding the library, its constants, and objects that free themselves."""

import ctypes
import functools
import importlib.metadata
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from ggml_py.errors import DeviceError, OutOfMemory
from ggml_py.raw import libraries

SONAME = "libdnnl.so.3"
TYPES = {np.dtype(name): code for name, code in {"float32": 3, "int32": 4, "int8": 5, "uint8": 6}.items()}
SRC, SRC_1, DST, WEIGHTS, BIAS, SCALE, SHIFT, SCRATCHPAD = 1, 2, 17, 33, 41, 51, 52, 80
ELTWISE = {
    "relu": 0x20,
    "tanh": 0x21,
    "elu": 0x22,
    "square": 0x23,
    "abs": 0x24,
    "sqrt": 0x25,
    "linear": 0x26,
    "sigmoid": 0x29,
    "gelu_tanh": 0x2B,
    "swish": 0x2C,
    "clip": 0x2E,
    "gelu": 0x31,
    "round": 0x32,
    "hardswish": 0x34,
}
BINARY = {"add": 0x1FFF0, "multiply": 0x1FFF1, "divide": 0x1FFF4, "subtract": 0x1FFF5}
INFERENCE, DIRECT, ACCURATE, SCALE_AND_SHIFT, ANY_LAYOUT, OWN_SCRATCHPAD = 96, 1, 0x30000, 6, 1, 1
QUERY_IMPLEMENTATION, QUERY_ARGUMENT = 8, 255

_CPU, _IN_ORDER, _OUT_OF_MEMORY, _UNIMPLEMENTED = 1, 1, 1, 3
_AVX512 = 0x27
_AVX2_VNNI, _AVX512_VNNI = 0xF, 0x67


class Unimplemented(DeviceError):
    """oneDNN has no code for this."""


def post_op_argument(position: int) -> int:
    return (position + 1) << 15 | SRC_1


def dims(sizes: Iterable[int]) -> Any:
    return (ctypes.c_int64 * 12)(*sizes)


def check(status: int, what: str) -> None:
    if status:
        kind = {_OUT_OF_MEMORY: OutOfMemory, _UNIMPLEMENTED: Unimplemented}.get(status, DeviceError)
        raise kind(f"oneDNN's {what} failed with status {status}")


class Handle(ctypes.c_void_p):
    destroy: Any = None

    def __del__(self) -> None:
        if self.destroy:
            self.destroy(self)


def _with_integers(function: Any, signature: str) -> Any:
    return libraries.ffi.cast(signature, ctypes.cast(function, ctypes.c_void_p).value)


class Library:
    def __init__(self, path: str) -> None:
        self.c = c = ctypes.CDLL(path)
        c.dnnl_primitive_desc_query_md.restype = ctypes.c_void_p
        c.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
        self._get_threads = c.omp_get_max_threads
        # These are called for every step of every run, and cffi calls three times as fast as ctypes.
        self.set_threads = _with_integers(c.omp_set_num_threads, "void(*)(int)")
        self.point = _with_integers(c.dnnl_memory_set_data_handle, "int(*)(intptr_t, intptr_t)")
        self.execute = _with_integers(c.dnnl_primitive_execute, "int(*)(intptr_t, intptr_t, int, intptr_t)")
        self.engine = self.new("engine", "engine_create", _CPU, ctypes.c_size_t(0))
        self.engine.destroy = None  # everything else refers to it, until the process ends
        isa = c.dnnl_get_effective_cpu_isa()
        self.has_vnni = any(isa & bits == bits for bits in (_AVX2_VNNI, _AVX512_VNNI))
        self.faulty_post_ops = {"gelu"} if isa & _AVX512 == _AVX512 else set()  # there it makes NaN of infinity

    def call(self, name: str, *arguments: Any) -> None:
        check(getattr(self.c, f"dnnl_{name}")(*arguments), name)

    def new(self, kind: str, constructor: str, *arguments: Any) -> Handle:
        handle = Handle()
        self.call(constructor, ctypes.byref(handle), *arguments)
        handle.destroy = getattr(self.c, f"dnnl_{kind}_destroy")
        return handle

    def new_stream(self) -> Handle:
        return self.new("stream", "stream_create", self.engine, _IN_ORDER)

    @contextmanager
    def keeping_threads(self) -> Iterator[None]:
        """OpenMP's count belongs to the calling thread, whose other libraries get theirs back."""
        before = self._get_threads()
        try:
            yield
        finally:
            self.set_threads(before)


def find_library() -> Library | None:
    """$GGML_PY_ONEDNN names a library, or is "off". Without it, the wheel's is used if that is installed."""
    path = os.environ.get("GGML_PY_ONEDNN") or _wheel_path()
    return None if path in (None, "off") else _load(path)


@functools.cache
def _wheel_path() -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        for file in importlib.metadata.files("onednn-cpu-gomp") or ():
            if file.name == SONAME:
                return str(file.locate())
    return None


@functools.cache
def _load(path: str) -> Library:
    libraries.cpu()  # which sets OpenMP up
    try:
        return Library(path)
    except (OSError, AttributeError) as error:
        raise DeviceError(f"{path} is not oneDNN 3 with OpenMP ({error}); GGML_PY_ONEDNN=off does without") from None
