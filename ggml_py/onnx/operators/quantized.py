"""Quantising, dequantising, and matmuls of quantised values, which are exact in int32."""

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import normalize_axis
from ggml_py.ir.node import Node, shared_constant
from ggml_py.ir.ops import require
from ggml_py.ir.reference import integer_limits, is_float
from ggml_py.ir.sizes import ceil_div
from ggml_py.onnx.operators.blocks import in_blocks
from ggml_py.onnx.operators.casts import convert
from ggml_py.onnx.operators.common import along, require_shape, scalar, widen
from ggml_py.onnx.operators.convolution import AutoPad, Ints, add_bias, conv
from ggml_py.onnx.registry import operator

FLOAT32, INT32, UINT8 = map(np.dtype, (np.float32, np.int32, np.uint8))


def spread(parameter: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or zero point for the whole of `x`, for each index of `axis`, or for each block, shaped to broadcast."""
    if parameter.ndim <= 1 and parameter.size == 1:
        return scalar(parameter)
    axis = normalize_axis(axis, x.ndim)
    length = x.shape[axis]
    if block_size <= 0:
        require(parameter.shape == (length,), f"{_describe(parameter)} does not fit axis {axis} of {list(x.shape)}")
        return along(parameter, axis, x.ndim)
    require(
        parameter.shape == (*x.shape[:axis], ceil_div(length, block_size), *x.shape[axis + 1 :]),
        f"{_describe(parameter)} does not fit blocks of {block_size} along axis {axis} of {list(x.shape)}",
    )
    return xp.slice_axis(xp.repeat(parameter, block_size, axis=axis), axis, 0, length)


def _describe(parameter: Array) -> str:
    return f"a scale or zero point of shape {list(parameter.shape)}"


def require_pair(scale: Array, zero_point: Array | None) -> None:
    """A scale and its zero point have one shape, though either of two scalars may be a vector."""
    if zero_point is not None and not (scale.size == zero_point.size == 1):
        require_shape("the zero point", zero_point, scale.shape, scale=scale)


def centred(x: Array, zero_point: Array | None, axis: int | None = None, block_size: int = 0) -> Array:
    """`x - zero_point`, in a type that holds it exactly. Without an axis, they broadcast as they are."""
    wide = FLOAT32 if is_float(x.dtype) else INT32
    if zero_point is None:
        return convert(x, wide)
    require(zero_point.dtype == x.dtype, f"a zero point of {zero_point.dtype} does not fit values of {x.dtype}")
    zero_point = convert(zero_point, wide)
    return convert(x, wide) - (zero_point if axis is None else spread(zero_point, x, axis, block_size))


def to_levels(steps: Array, zero_point: Array | None, dtype: np.dtype, saturate: int = 1) -> Array:
    """A real number of steps as `dtype`. Ties go to even before the zero point is added."""
    steps = steps if is_float(dtype) else xp.round(steps)
    levels = steps if zero_point is None else steps + convert(zero_point, FLOAT32)
    if is_float(dtype):
        return convert(levels, dtype, saturate)
    limits = integer_limits(dtype)
    require(limits.bits <= 16, f"cannot quantise to {dtype}")
    # NaN becomes the lowest level, as in ONNX Runtime.
    levels = xp.where(levels > int(limits.min), xp.minimum(levels, int(limits.max)), int(limits.min))
    return convert(levels.astype(np.int8) if limits.bits < 8 else levels, dtype)


@operator("QuantizeLinear", since=10)
@operator("QuantizeLinear", domain="com.microsoft")
def quantize_10(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: np.dtype | None = None,
    saturate: int = 1,
) -> Array:
    """These opsets leave the division's type open. ONNX Runtime takes float32."""
    return quantize(
        x, widen(scale), zero_point, axis=axis, block_size=block_size, output_dtype=output_dtype, saturate=saturate
    )


@operator("QuantizeLinear", since=23)
def quantize(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: np.dtype | None = None,
    precision: np.dtype | None = None,
    saturate: int = 1,
) -> Array:
    dtype = zero_point.dtype if zero_point is not None else UINT8 if output_dtype is None else output_dtype
    require(output_dtype is None or output_dtype == dtype, f"output_dtype is {output_dtype}, the zero point {dtype}")
    require_pair(scale, zero_point)
    if precision is None:
        precision = scale.dtype if is_float(scale.dtype) and scale.dtype.itemsize == 2 else FLOAT32
    x, scale = (widen(convert(each, precision)) for each in (x, scale))
    steps = widen(convert(x / spread(scale, x, axis, block_size), precision))
    zero_point = None if zero_point is None else spread(convert(zero_point, FLOAT32), x, axis, block_size)
    return to_levels(steps, zero_point, dtype, saturate)


@operator("DequantizeLinear", since=10)
@operator("DequantizeLinear", domain="com.microsoft")
def dequantize(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: np.dtype | None = None,
) -> Array:
    require_pair(scale, zero_point)
    dtype = scale.dtype if output_dtype is None else output_dtype
    levels, steps = centred(x, zero_point, axis, block_size), spread(convert(scale, FLOAT32), x, axis, block_size)
    y = levels * steps
    if y.ndim > 2 and y.node.value is not None:  # a small convolution's weights must not fold, or no pass knows them
        y = Array(shared_constant(Node("multiply", (levels.astype(FLOAT32).node, steps.node), y.shape, y.dtype, {})))
    matrix = in_blocks(x, scale, zero_point, axis, block_size, dtype)
    return y.astype(dtype) if matrix is None else matrix


def quantize_to_range(x: Array, axes: tuple[int, ...] | None = None) -> tuple[Array, Array, Array]:
    """uint8 levels, their scale and their zero point, for the range that `x` and 0 span over these axes."""
    low = xp.minimum(xp.min(x, axis=axes, keepdims=axes is not None), 0)
    high = xp.maximum(xp.max(x, axis=axes, keepdims=axes is not None), 0)
    scale = xp.where(high == low, 1, (high - low) / 255)
    zero_point = to_levels(-low / scale, None, UINT8)
    return to_levels(x / scale, zero_point, UINT8), scale, zero_point


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize(x: Array) -> tuple[Array, Array, Array]:
    return quantize_to_range(x)


def by_rows(parameter: Array, a: Array) -> Array:
    """A scale or zero point of a matmul's left operand, shaped to broadcast with it and with the result."""
    if parameter.ndim <= 1:
        return spread(parameter, a, -2)
    require_shape("a scale or zero point of A", parameter, (*a.shape[:-1], 1), (1,) * a.ndim, A=a)
    return parameter


def by_columns(parameter: Array, b: Array) -> Array:
    """Likewise, of the right operand."""
    if parameter.ndim <= 1:
        return spread(parameter, b, -1)
    require_shape("a scale or zero point of B", parameter, (*b.shape[:-2], 1, *b.shape[-1:]), B=b)
    return parameter


@operator("MatMulInteger", since=10)
def matmul_integer(a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None) -> Array:
    left = centred(a, None if a_zero is None else by_rows(a_zero, a))
    return left @ centred(b, None if b_zero is None else by_columns(b_zero, b))


def requantize(sums: Array, sums_scale: Array, scale: Array, zero_point: Array) -> Array:
    """The scales are combined first, so that ties fall where they do in ONNX Runtime."""
    return to_levels(sums * (sums_scale / widen(scalar(scale))), scalar(zero_point), zero_point.dtype)


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Array, a_scale: Array, a_zero: Array, b: Array, b_scale: Array, b_zero: Array, y_scale: Array, y_zero: Array
) -> Array:
    scale = widen(by_rows(a_scale, a)) * widen(by_columns(b_scale, b))
    return requantize(matmul_integer(a, b, a_zero, b_zero), scale, y_scale, y_zero)


@operator("ConvInteger", since=10)
def conv_integer(
    x: Array,
    w: Array,
    x_zero: Array | None = None,
    w_zero: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    x, w = centred(x, None if x_zero is None else scalar(x_zero)), centred(w, w_zero, 0)
    return conv(
        x, w, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides
    )


@operator("QLinearConv", since=10)
@operator("QLinearConv", domain="com.microsoft")
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    channels_last: int = 0,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    channels = -1 if channels_last else 1
    sums = conv_integer(
        xp.moveaxis(x, channels, 1), w, x_zero, w_zero,
        auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip
    y = requantize(add_bias(sums, bias), scalar(x_scale) * spread(w_scale, sums, 1), y_scale, y_zero)
    return xp.moveaxis(y, 1, channels)
