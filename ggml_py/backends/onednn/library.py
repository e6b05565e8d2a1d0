"""oneDNN 3's C API: finding the library, its constants, and objects that free themselves."""

import ctypes
import functools
import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ggml_py.backends.onednn.openmp import OpenMp, function_address
from ggml_py.errors import DeviceError, OutOfMemory
from ggml_py.raw import libraries

PACKAGED = libraries.LIBRARIES / "libdnnlpy.so"
TYPES = {"bfloat16": 2, "float32": 3, "int32": 4, "int8": 5, "uint8": 6}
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
MAX_POOL, MEAN_POOL = 0x1FF, 0x2FF
QUERY_IMPLEMENTATION, QUERY_ARGUMENT = 8, 255

_CPU, _IN_ORDER, _OUT_OF_MEMORY, _UNIMPLEMENTED, _NO_OTHER = 1, 1, 1, 3, 4
_QUERY_STRIDES, _QUERY_BLOCK_COUNT, _QUERY_BLOCKS, _QUERY_BLOCK_AXES = 14, 263, 264, 265
_QUERY_TYPE = 258
_AVX512, _BFLOAT16, _AMX = 0x27, 0xE7, 0xFEF
_AVX2_VNNI, _AVX512_VNNI = 0xF, 0x67


class Unimplemented(DeviceError):
    """oneDNN has no code for this."""


def post_op_argument(position: int) -> int:
    return (position + 1) << 15 | SRC_1


def dims(sizes: Iterable[int]) -> Any:
    return (ctypes.c_int64 * 12)(*sizes)


def check(status: int, what: str) -> None:
    if status:
        kinds = {_OUT_OF_MEMORY: OutOfMemory, _UNIMPLEMENTED: Unimplemented, _NO_OTHER: Unimplemented}
        raise kinds.get(status, DeviceError)(f"oneDNN's {what} failed with status {status}")


class Handle(ctypes.c_void_p):
    destroy: Any = None
    family: object = None  # kept alive with it

    def __del__(self) -> None:
        if self.destroy:
            self.destroy(self)


class Entries(NamedTuple):
    """The addresses of what a table of calls needs."""

    set_threads: int
    on_each_thread: int
    point: int
    execute: int


class Library:
    def __init__(self, path: str) -> None:
        self.c = c = ctypes.CDLL(path)
        c.dnnl_primitive_desc_query_md.restype = ctypes.c_void_p
        c.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
        self.openmp = OpenMp(c)
        threading = self.openmp.c.omp_set_num_threads, self.openmp.c.GOMP_parallel
        self.entries = Entries(
            *map(function_address, (*threading, c.dnnl_memory_set_data_handle, c.dnnl_primitive_execute))
        )
        self.engine = self.new("engine", "engine_create", _CPU, ctypes.c_size_t(0))
        self.engine.destroy = None  # everything else refers to it, until the process ends
        # Its cache would hold 1,024 primitives, of up to 340 kB, beyond their sessions. Those keep their own.
        self.call("set_primitive_cache_capacity", 0)
        isa = c.dnnl_get_effective_cpu_isa()
        self.has_vnni = any(isa & bits == bits for bits in (_AVX2_VNNI, _AVX512_VNNI))
        self.has_avx512, self.has_bfloat16, self.has_amx = (isa & bits == bits for bits in (_AVX512, _BFLOAT16, _AMX))

    def call(self, name: str, *arguments: Any) -> None:
        check(getattr(self.c, f"dnnl_{name}")(*arguments), name)

    def new(self, kind: str, constructor: str, *arguments: Any) -> Handle:
        handle = Handle()
        self.call(constructor, ctypes.byref(handle), *arguments)
        handle.destroy = getattr(self.c, f"dnnl_{kind}_destroy")
        return handle

    def holds(self, layout: Handle, dtype: np.dtype) -> bool:
        self.call("memory_desc_query", layout, _QUERY_TYPE, ctypes.byref(code := ctypes.c_int()))
        return code.value == TYPES[dtype.name]

    def arrangement(self, matrix: Handle) -> object:
        """Equal for layouts that put each element in the same place, however they are described."""

        def query(what: int, count: int) -> list[int]:
            self.call("memory_desc_query", matrix, what, ctypes.byref(found := ctypes.POINTER(ctypes.c_int64)()))
            return found[:count]

        self.call("memory_desc_query", matrix, _QUERY_BLOCK_COUNT, ctypes.byref(count := ctypes.c_int()))
        blocks = list(zip(query(_QUERY_BLOCK_AXES, count.value), query(_QUERY_BLOCKS, count.value)))
        row_stride, column_stride = query(_QUERY_STRIDES, 2)
        if blocks and blocks[0][0] == 1 and column_stride == math.prod(size for _, size in blocks):
            column_stride //= blocks.pop(0)[1]  # blocks of columns that follow one another are just columns
        return blocks, row_stride, column_stride, self.c.dnnl_memory_desc_get_size(matrix)

    def new_stream(self) -> Handle:
        return self.new("stream", "stream_create", self.engine, _IN_ORDER)


def find_library() -> Library | None:
    """The package's own, unless $GGML_PY_ONEDNN names another or is "off"."""
    path = os.environ.get("GGML_PY_ONEDNN") or str(PACKAGED)
    return None if path == "off" else _load(path)


@functools.cache
def _load(path: str) -> Library:
    libraries.cpu()  # which sets OpenMP up
    try:
        return Library(path)
    except (OSError, AttributeError) as error:
        raise DeviceError(f"{path} is not oneDNN 3 with OpenMP ({error}); GGML_PY_ONEDNN=off does without") from None
