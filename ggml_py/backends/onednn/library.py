"""oneDNN 3's C API: finding the library, our names for its constants, and objects that free themselves."""

import ctypes
import functools
import math
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ggml_py import system
from ggml_py.backends.onednn import constants
from ggml_py.backends.onednn.openmp import OpenMp, function_address
from ggml_py.errors import DeviceError, OutOfMemory
from ggml_py.raw import libraries

PACKAGED = libraries.library_path("dnnlpy")
TYPES = {
    "bfloat16": constants.dnnl_bf16,
    "float32": constants.dnnl_f32,
    "int32": constants.dnnl_s32,
    "int8": constants.dnnl_s8,
    "uint8": constants.dnnl_u8,
}
DESCRIBED_TYPES = TYPES | {"uint4": constants.dnnl_u4, "float16": constants.dnnl_f16}  # only as a matmul's weights
ELTWISE = {
    "relu": constants.dnnl_eltwise_relu,
    "tanh": constants.dnnl_eltwise_tanh,
    "elu": constants.dnnl_eltwise_elu,
    "square": constants.dnnl_eltwise_square,
    "abs": constants.dnnl_eltwise_abs,
    "sqrt": constants.dnnl_eltwise_sqrt,
    "linear": constants.dnnl_eltwise_linear,
    "sigmoid": constants.dnnl_eltwise_logistic,
    "gelu_tanh": constants.dnnl_eltwise_gelu_tanh,
    "swish": constants.dnnl_eltwise_swish,
    "clip": constants.dnnl_eltwise_clip,
    "gelu": constants.dnnl_eltwise_gelu_erf,
    "round": constants.dnnl_eltwise_round,
    "hardswish": constants.dnnl_eltwise_hardswish,
}
BINARY = {
    "add": constants.dnnl_binary_add,
    "multiply": constants.dnnl_binary_mul,
    "divide": constants.dnnl_binary_div,
    "subtract": constants.dnnl_binary_sub,
}

SRC = constants.DNNL_ARG_SRC
SRC_1 = constants.DNNL_ARG_SRC_1
DST = constants.DNNL_ARG_DST
WEIGHTS = constants.DNNL_ARG_WEIGHTS
BIAS = constants.DNNL_ARG_BIAS
SCALE = constants.DNNL_ARG_SCALE
SHIFT = constants.DNNL_ARG_SHIFT
SCRATCHPAD = constants.DNNL_ARG_SCRATCHPAD
WEIGHT_SCALES = constants.DNNL_ARG_ATTR_SCALES | WEIGHTS
WEIGHT_ZERO_POINTS = constants.DNNL_ARG_ATTR_ZERO_POINTS | WEIGHTS

INFERENCE = constants.dnnl_forward_inference
DIRECT = constants.dnnl_convolution_direct
ACCURATE = constants.dnnl_softmax_accurate
SCALE_AND_SHIFT = constants.dnnl_use_scale | constants.dnnl_use_shift
ANY_LAYOUT = constants.dnnl_format_tag_any
OWN_SCRATCHPAD = constants.dnnl_scratchpad_mode_user
MATH_MODES = {"float32": constants.dnnl_fpmath_mode_strict, "bfloat16": constants.dnnl_fpmath_mode_bf16}
MAX_POOL = constants.dnnl_pooling_max
MEAN_POOL = constants.dnnl_pooling_avg_include_padding
QUERY_IMPLEMENTATION = constants.dnnl_query_impl_info_str
QUERY_ARGUMENT = constants.dnnl_query_exec_arg_md


class Unimplemented(DeviceError):
    """oneDNN has no code for this."""


@functools.cache
def type_code(dtype: np.dtype) -> int:
    """numpy works a dtype's name out in Python, each time."""
    return DESCRIBED_TYPES[dtype.name]


def post_op_argument(position: int) -> int:
    return (position + 1) * constants.DNNL_ARG_ATTR_MULTIPLE_POST_OP_BASE | SRC_1


def dims(sizes: Iterable[int]) -> Any:
    return (ctypes.c_int64 * constants.DNNL_MAX_NDIMS)(*sizes)


def check(status: int, what: str) -> None:
    if status:
        kinds = {
            constants.dnnl_out_of_memory: OutOfMemory,
            constants.dnnl_unimplemented: Unimplemented,
            constants.dnnl_last_impl_reached: Unimplemented,
        }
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
    sgemm: int


class Library:
    def __init__(self, path: str) -> None:
        self.c = c = ctypes.CDLL(path)
        c.dnnl_primitive_desc_query_md.restype = ctypes.c_void_p
        c.dnnl_memory_desc_get_size.restype = ctypes.c_size_t
        self.openmp = OpenMp(c)
        threading = self.openmp.c.omp_set_num_threads, self.openmp.c.GOMP_parallel
        own = c.dnnl_memory_set_data_handle, c.dnnl_primitive_execute, c.dnnl_sgemm
        self.entries = Entries(*map(function_address, (*threading, *own)))
        self.engine = self.new("engine", "engine_create", constants.dnnl_cpu, ctypes.c_size_t(0))
        self.engine.destroy = None  # everything else refers to it, until the process ends
        # Its cache would hold 1,024 primitives, of up to 340 kB, beyond their sessions. Those keep their own.
        self.call("set_primitive_cache_capacity", 0)
        isa = c.dnnl_get_effective_cpu_isa()

        def has(bits: int) -> bool:
            return isa & bits == bits

        status = os.stat(path) if os.path.exists(path) else None
        self.identity = path, status and (status.st_size, status.st_mtime_ns), isa
        self.has_vnni = has(constants.dnnl_cpu_isa_avx2_vnni) or has(constants.dnnl_cpu_isa_avx512_core_vnni)
        self.has_avx512 = has(constants.dnnl_cpu_isa_avx512_core)
        self.has_bfloat16 = has(constants.dnnl_cpu_isa_avx512_core_bf16)
        self.has_amx = has(constants.dnnl_cpu_isa_avx512_core_amx)

    def call(self, name: str, *arguments: Any) -> None:
        check(getattr(self.c, f"dnnl_{name}")(*arguments), name)

    def new(self, kind: str, constructor: str, *arguments: Any) -> Handle:
        handle = Handle()
        self.call(constructor, ctypes.byref(handle), *arguments)
        handle.destroy = getattr(self.c, f"dnnl_{kind}_destroy")
        return handle

    def holds(self, layout: Handle, dtype: np.dtype) -> bool:
        self.call("memory_desc_query", layout, constants.dnnl_query_data_type, ctypes.byref(code := ctypes.c_int()))
        return code.value == type_code(dtype)

    def blocking(self, layout: Handle, ndim: int) -> tuple[list[int], list[tuple[int, int]]]:
        """Each axis's stride from block to block; and the axes and sizes within a block, the outermost first."""

        def query(what: int, count: int) -> list[int]:
            self.call("memory_desc_query", layout, what, ctypes.byref(found := ctypes.POINTER(ctypes.c_int64)()))
            return found[:count]

        count = ctypes.c_int()
        self.call("memory_desc_query", layout, constants.dnnl_query_inner_nblks_s32, ctypes.byref(count))
        axes = query(constants.dnnl_query_inner_idxs, count.value)
        blocks = list(zip(axes, query(constants.dnnl_query_inner_blks, count.value)))
        return query(constants.dnnl_query_strides, ndim), blocks

    def arrangement(self, matrix: Handle) -> object:
        """Equal for layouts that put each element in the same place, however they are described."""
        (row_stride, column_stride), blocks = self.blocking(matrix, 2)
        if blocks and blocks[0][0] == 1 and column_stride == math.prod(size for _, size in blocks):
            column_stride //= blocks.pop(0)[1]  # blocks of columns that follow one another are just columns
        return blocks, row_stride, column_stride, self.c.dnnl_memory_desc_get_size(matrix)

    def new_stream(self) -> Handle:
        return self.new("stream", "stream_create", self.engine, constants.dnnl_stream_in_order)


def find_library() -> Library | None:
    """The package's own, unless $GGML_PY_ONEDNN names another or is "off". On Windows and Arm it has none."""
    path = os.environ.get("GGML_PY_ONEDNN") or ("off" if system.IS_WINDOWS or system.IS_ARM else str(PACKAGED))
    return None if path == "off" else _load(path)


@functools.cache
def _load(path: str) -> Library:
    libraries.cpu()  # which sets OpenMP up
    try:
        return Library(path)
    except (OSError, AttributeError) as error:
        raise DeviceError(f"{path} is not oneDNN 3 with OpenMP ({error}); GGML_PY_ONEDNN=off does without") from None
