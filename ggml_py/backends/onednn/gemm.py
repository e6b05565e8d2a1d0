"""oneDNN's plain sgemm. It is a little slower than a matmul primitive, but takes new sizes at no cost."""

import ctypes
import struct

import numpy as np

from ggml_py.backends.calls import RETURNS_STATUS, UNCHECKED, Calls, row, shim_function
from ggml_py.backends.memory import address_of
from ggml_py.backends.onednn.layouts import Layout
from ggml_py.backends.onednn.library import Library
from ggml_py.backends.onednn.openmp import function_address
from ggml_py.backends.onednn.primitives import Descriptor, Lane
from ggml_py.raw import ffi

KIND = "sgemm"
_ARGUMENTS = struct.Struct("9q2f")  # ggml_py_gemm in shim.h
_MEMMOVE = function_address(ctypes.memmove)
MOST_SPARE_COLUMNS = 8
_SPARE = np.full(MOST_SPARE_COLUMNS, -np.inf, np.float32)
_SPARE_ADDRESS = _SPARE.ctypes.data
Concrete = tuple[np.dtype, tuple[int, int], tuple[int, int]]  # a Layout with today's sizes


def descriptor(
    a: Layout, b: Layout, out: Layout, alpha: float = 1.0, mask: Layout | None = None, *, adds: bool = False
) -> Descriptor:
    """For alpha * a @ b + mask, on one thread. If it `adds`, what `out` holds stands for the mask.

    A mask is dense, as `out` then is. Or it is one row; `out` may then be larger, and its spare columns get -inf.
    """
    return Descriptor(KIND, (a, b, out, alpha, mask, adds or mask is not None), ())


class Gemm:
    threads, kilobytes, is_fast = 1, 2, True

    def __init__(self, library: Library, descriptor: Descriptor) -> None:
        a, b, out, alpha, mask, adds = descriptor.arguments
        (a_form, a_stride), (b_form, b_stride), (_, out_stride) = map(_in_blas_terms, (a, b, out))
        (_, (rows, inner), _), (_, (_, columns), _) = a, b
        sizes = rows, columns, inner, a_stride, b_stride, out_stride
        packed = _ARGUMENTS.pack(library.entries.sgemm, a_form, b_form, *sizes, alpha, adds)
        self._arguments = ffi.from_buffer(packed)
        self._multiply = shim_function("ggml_py_sgemm"), RETURNS_STATUS, address_of(self._arguments)
        self._one_thread = row(library.entries.set_threads, UNCHECKED, 1, 0, 0, 0)
        self._out_bytes, self._mask_bytes = _nbytes(out), _nbytes(mask) if mask else 0
        self._spare_bytes = (out_stride - columns) * _SPARE.itemsize

    def at(self, lane: Lane, *addresses: int) -> Calls:
        out, a, b, *mask = addresses
        start = self._filling(out, *mask) if self._mask_bytes else []
        return Calls(b"".join([self._one_thread, *start, row(*self._multiply, a, b, out)]), self)

    def _filling(self, out: int, mask: int) -> list[bytes]:
        """Copies the mask once, then doubles what has been filled."""
        rows = [
            row(_MEMMOVE, UNCHECKED, out, mask, self._mask_bytes, 0),
            row(_MEMMOVE, UNCHECKED, out + self._mask_bytes, _SPARE_ADDRESS, self._spare_bytes, 0),
        ]
        filled = self._mask_bytes + self._spare_bytes
        while filled < self._out_bytes:
            rows.append(row(_MEMMOVE, UNCHECKED, out + filled, out, min(filled, self._out_bytes - filled), 0))
            filled *= 2
        return rows


def _in_blas_terms(matrix: Concrete) -> tuple[int, int]:
    """Whether it is transposed, and its leading dimension."""
    _, (rows, columns), (row_stride, column_stride) = matrix
    if columns == 1 or column_stride == 1:
        return ord("N"), row_stride if rows > 1 else columns
    return ord("T"), column_stride


def _nbytes(matrix: Concrete) -> int:
    dtype, (rows, columns), _ = matrix
    return rows * columns * dtype.itemsize
