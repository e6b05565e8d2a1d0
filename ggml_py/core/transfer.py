"""Moves values between numpy and a `ggml_tensor` that has memory, whatever its device, type and strides.

An array in its *stored* form has the tensor's dtype and shape. For a quantised type it has bytes instead of elements
along the last axis.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ggml_py.busy import busy
from ggml_py.core.enums import Type
from ggml_py.core.quantize import QUANTIZED_TYPES, Quantized, as_numbers, dtype_of, quantize
from ggml_py.errors import InvalidArgument, InvalidType, Unsupported
from ggml_py.raw import checked, ffi, lib, libraries

Values = ArrayLike | Quantized
TYPES = {kind.value: kind for kind in Type}  # Far quicker than calling Type.


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    while shape and shape[0] == 1:
        shape = shape[1:]
    return shape


def shape_of(handle: Any) -> tuple[int, ...]:
    """ggml's `ne` reversed, without leading axes of size 1."""
    ne = handle.ne
    return (*_without_leading_ones((ne[3], ne[2], ne[1])), ne[0])


def _stored_layout(handle: Any) -> tuple[np.dtype, tuple[int, ...], tuple[int, ...]]:
    kind, shape = TYPES[handle.type], shape_of(handle)
    strides = tuple(handle.nb)[: len(shape)][::-1]
    if kind not in QUANTIZED_TYPES:
        return dtype_of(kind), shape, strides
    if strides[-1] != lib.ggml_type_size(kind) or shape[-1] % lib.ggml_blck_size(kind):
        raise Unsupported(f"this view cuts across {kind.name} blocks")
    return np.dtype(np.uint8), (*shape[:-1], lib.ggml_row_size(kind, shape[-1])), (*strides[:-1], 1)


def encode(handle: Any, values: Values) -> np.ndarray:
    """`values` in the tensor's stored form. A single number fills the tensor."""
    kind, shape = TYPES[handle.type], shape_of(handle)
    if type(values) is np.ndarray and values.shape == shape and kind not in QUANTIZED_TYPES:
        return values if values.dtype == dtype_of(kind) else _converted(as_numbers(values), dtype_of(kind))
    if not isinstance(values, Quantized):
        values = as_numbers(values)
        values = values if values.ndim else np.broadcast_to(values, shape)
    if _without_leading_ones(values.shape) != _without_leading_ones(shape):
        raise InvalidArgument(f"expected shape {shape}, which is ne reversed, not {values.shape}")
    if isinstance(values, Quantized):
        if values.type != kind:
            raise InvalidType(f"expected {kind.name}, not {values.type.name}")
        stored = values.data
    elif kind in QUANTIZED_TYPES:
        stored = quantize(values, kind).data
    else:
        stored = _converted(values, dtype_of(kind))
    return stored.reshape(_stored_layout(handle)[1])


def _converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        converted = values.astype(dtype)
    if dtype.kind == "i" and not np.array_equal(converted, values):
        raise InvalidArgument(f"{dtype} cannot hold the value {values[converted != values][0]}")
    return converted


def decode(handle: Any, stored: np.ndarray) -> np.ndarray:
    return Quantized(handle.type, stored).dequantize() if handle.type in QUANTIZED_TYPES else stored


def _copy(function: Any, handle: Any, dense: np.ndarray) -> None:
    # A view's own pointers are stale if it was made before its base had memory.
    base = handle.view_src or handle
    if libraries.vulkan_is_inherited and base.buffer and not lib.ggml_backend_buffer_is_host(base.buffer):
        libraries.check_vulkan_is_ours()
    with busy():
        function(base, ffi.from_buffer(dense), handle.view_offs, dense.nbytes)


def strided(handle: Any, span: Any) -> np.ndarray:
    """The tensor's stored form, inside a buffer that starts at its first element."""
    dtype, shape, strides = _stored_layout(handle)
    return np.ndarray(shape, dtype, span, strides=strides)


def _read_span(handle: Any) -> np.ndarray:
    span = np.empty(lib.ggml_nbytes(handle), np.uint8)
    _copy(checked.ggml_backend_tensor_get, handle, span)
    return span


def read(handle: Any, out: np.ndarray | None = None) -> np.ndarray:
    """A copy of the tensor in its stored form."""
    if out is None:
        dtype, shape, _ = _stored_layout(handle)
        out = np.empty(shape, dtype)
    if out.size and out.flags.c_contiguous and lib.ggml_is_contiguous(handle):
        _copy(checked.ggml_backend_tensor_get, handle, out)
    elif out.size:
        out[...] = strided(handle, _read_span(handle))
    return out


def write(handle: Any, stored: np.ndarray) -> None:
    if stored.size and lib.ggml_is_contiguous(handle):
        _copy(checked.ggml_backend_tensor_set, handle, np.ascontiguousarray(stored))
    elif stored.size:
        span = _read_span(handle)
        strided(handle, span)[...] = stored
        _copy(checked.ggml_backend_tensor_set, handle, span)
