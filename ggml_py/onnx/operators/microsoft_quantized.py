"""What ONNX Runtime's quantiser writes where the standard has no operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import normalize_axis
from ggml_py.errors import InvalidModel
from ggml_py.ir.ops import require
from ggml_py.onnx.operators.activations import leaky_relu
from ggml_py.onnx.operators.common import require_broadcast, require_lists, require_shape, scalar, widen
from ggml_py.onnx.operators.convolution import AutoPad, Ints
from ggml_py.onnx.operators.microsoft_attention import MASK_FILTER, packed_attention, require_projection
from ggml_py.onnx.operators.microsoft_fused import MICROSOFT, embed_layer_normalization, plus
from ggml_py.onnx.operators.pooling import average_pool_7, global_average_pool
from ggml_py.onnx.operators.products import scaled
from ggml_py.onnx.operators.quantized import (
    by_columns,
    by_rows,
    centred,
    dequantize,
    dynamic_quantize,
    matmul_integer,
    quantize,
    quantize_to_range,
    requantize,
    require_pair,
)
from ggml_py.onnx.operators.recurrent import Direction, Floats, Recurrence, State, run_lstm, with_biases
from ggml_py.onnx.registry import operator

Zero = Array | None


def _dequantize_whole(levels: Array, scale: Array, zero: Zero) -> Array:
    """With one scale and one zero point for all the levels."""
    return dequantize(levels, scalar(scale), None if zero is None else scalar(zero))


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero: Zero = None,
    b_zero: Zero = None,
    bias: Array | None = None,
) -> Array:
    scale = widen(by_rows(a_scale, a)) * widen(by_columns(b_scale, b))
    require_shape("bias", bias, b.shape[-1:], (1, *b.shape[-1:]), B=b)
    return plus(matmul_integer(a, b, a_zero, b_zero) * scale, bias).astype(a_scale.dtype)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero: Zero = None, bias: Array | None = None
) -> Array:
    levels, a_scale, a_zero = dynamic_quantize(a)
    return matmul_integer_to_float(levels, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("QGemm", domain=MICROSOFT)
def quantized_gemm(
    a: Array,
    a_scale: Array,
    a_zero: Zero,
    b: Array,
    b_scale: Array,
    b_zero: Zero,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero: Zero = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    require(a.ndim == b.ndim == 2, f"needs two matrices, not {list(a.shape)} and {list(b.shape)}")
    require((y_scale is None) == (y_zero is None), "y_scale and y_zero_point must be given together")
    a, b = a.T if transA else a, b.T if transB else b
    require_lists(b_scale=b_scale, b_zero_point=b_zero)
    require_pair(b_scale, b_zero)
    sums = matmul_integer(a, b, None if a_zero is None else scalar(a_zero), b_zero)
    require_broadcast("C", c, sums)
    sums, scale = plus(sums, c), scaled(scalar(a_scale), alpha) * by_columns(b_scale, b)
    return sums * scale if y_scale is None or y_zero is None else requantize(sums, scale, y_scale, y_zero)


@operator("QAttention", domain=MICROSOFT)
def quantized_attention(
    x: Array,
    w: Array,
    bias: Array,
    x_scale: Array,
    w_scale: Array,
    mask: Array | None = None,
    x_zero: Zero = None,
    w_zero: Zero = None,
    past: Array | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = MASK_FILTER,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> Array | tuple[Array, Array]:
    require_projection(x, w, bias)
    require_lists(weight_scale=w_scale, weight_zero_point=w_zero)
    x_scale, x_zero = scalar(x_scale), None if x_zero is None else scalar(x_zero)
    projected = matmul_integer_to_float(x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return packed_attention(projected, None, num_heads, mask, past, None, unidirectional, mask_filter_value, scale)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    ids: Array, segment_ids: Array | None, *inputs: Array | None, epsilon: float = 1e-12
) -> tuple[Array, Array]:
    """`inputs` are the three tables, the scale and the shift; the mask; their five scales; their five zero points."""
    require(len(inputs) == 16, f"needs 18 inputs, not {len(inputs) + 2}")
    words, positions, segments, scale, shift = (
        None if levels is None or step is None else _dequantize_whole(levels, step, zero)
        for levels, step, zero in zip(inputs[:5], inputs[6:11], inputs[11:])
    )
    if words is None or positions is None or scale is None or shift is None:
        raise InvalidModel("only the segments' table may be absent")
    return embed_layer_normalization(
        ids, segment_ids, words, positions, segments, scale, shift, inputs[5], epsilon=epsilon
    )[:2]


@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None,
    lengths: Array | None,
    h0: Array | None,
    c0: Array | None,
    peepholes: Array | None,
    w_scale: Array,
    w_zero: Array,
    r_scale: Array,
    r_zero: Array,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> State:
    """The whole input has one range. Each direction's state has its own, anew at every step."""
    net = Recurrence(direction, 0, activations, activation_alpha, activation_beta, clip)
    require_shape("R", r, (None, None, None))
    hidden = r.shape[1] if hidden_size is None else hidden_size
    require(
        x.ndim == 3
        and (w.shape, r.shape) == tuple((net.directions, depth, 4 * hidden) for depth in (x.shape[2], hidden)),
        f"weights {list(w.shape)} and {list(r.shape)} do not fit input {list(x.shape)} and hidden size {hidden}",
    )
    for name, each in {"W_scale": w_scale, "W_zero_point": w_zero, "R_scale": r_scale, "R_zero_point": r_zero}.items():
        require_shape(name, each, (net.directions,), (net.directions, 4 * hidden), W=w)
    w_scale, w_zero, r_scale, r_zero = (
        xp.reshape(each, (net.directions, 1, -1)) for each in (w_scale, w_zero, r_scale, r_zero)
    )

    def product(rows: Array, weights: Array, weights_scale: Array) -> Array:
        levels, scale, zero_point = quantize_to_range(rows, (-2, -1))
        return (centred(levels, zero_point).astype(weights.dtype) @ weights) * (scale * weights_scale)

    projected = product(xp.flatten(x, 0, 2), centred(w, w_zero), w_scale)
    inputs = with_biases(xp.moveaxis(xp.reshape(projected, (net.directions, *x.shape[:2], 4 * hidden)), 0, 1), bias)
    # The steps may run in numpy, whose integer matmuls are slow. Float32 holds short sums exactly.
    recurrent = centred(r, r_zero).astype(np.float32 if hidden * 255 * 255 <= 1 << 24 else np.int32)
    return run_lstm(net, inputs, product, [recurrent, r_scale], lengths, h0, c0, peepholes, input_forget, x.dtype)


def _through_floats(function: Callable[..., Array], operands: Sequence[Any], scale: Array, zero: Zero) -> Array:
    """`function` of the operands, each given as levels, scale and zero point, quantised to their type."""
    y = function(*(_dequantize_whole(*operands[at : at + 3]) for at in range(0, len(operands), 3)))
    return quantize(y, scalar(scale), None if zero is None else scalar(zero), output_dtype=operands[0].dtype)


def _binary(name: str, function: Callable[[Array, Array], Array]) -> None:
    @operator(name, domain=MICROSOFT)
    def binary(
        a: Array,
        a_scale: Array,
        a_zero: Zero,
        b: Array,
        b_scale: Array,
        b_zero: Zero,
        y_scale: Array,
        y_zero: Zero = None,
    ) -> Array:
        return _through_floats(function, [a, a_scale, a_zero, b, b_scale, b_zero], y_scale, y_zero)


_binary("QLinearAdd", xp.add)
_binary("QLinearMul", xp.multiply)


@operator("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(x: Array, scale: Array, zero: Zero, y_scale: Array, y_zero: Zero = None) -> Array:
    return _through_floats(xp.sigmoid, [x, scale, zero], y_scale, y_zero)


@operator("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(
    x: Array, scale: Array, zero: Zero, y_scale: Array, y_zero: Zero = None, *, alpha: float = 0.01
) -> Array:
    return _through_floats(lambda x: leaky_relu(x, alpha=alpha), [x, scale, zero], y_scale, y_zero)


@operator("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    x: Array, scale: Array, zero: Zero, y_scale: Array, y_zero: Zero, *, opset: int, axis: int = -1
) -> Array:
    """Before opset 13, Softmax is over all the axes from `axis` on."""
    rows = x if opset >= 13 else xp.flatten(x, normalize_axis(axis, x.ndim))
    softmax = functools.partial(xp.softmax, axis=axis if opset >= 13 else -1)
    return xp.reshape(_through_floats(softmax, [rows, scale, zero], y_scale, y_zero), x.shape)


@operator("QLinearWhere", domain=MICROSOFT)
def qlinear_where(
    condition: Array, a: Array, a_scale: Array, a_zero: Zero, b: Array, b_scale: Array, b_zero: Zero,
    y_scale: Array, y_zero: Zero,
) -> Array:  # fmt: skip
    operands = [a, a_scale, a_zero, b, b_scale, b_zero]
    return _through_floats(lambda a, b: xp.where(condition, a, b), operands, y_scale, y_zero)


@operator("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(y_scale: Array, y_zero: Array, *operands: Array, axis: int) -> Array:
    require(len(operands) > 0 and len(operands) % 3 == 0, "each input needs a scale and a zero point")
    return _through_floats(lambda *parts: xp.concat(parts, axis=axis), operands, y_scale, y_zero)


@operator("QLinearReduceMean", domain=MICROSOFT)
def qlinear_reduce_mean(
    x: Array, scale: Array, zero: Zero, y_scale: Array, y_zero: Zero = None, *, axes: Sequence[int], keepdims: bool
) -> Array:
    return _through_floats(lambda x: xp.mean(x, axis=axes, keepdims=keepdims), [x, scale, zero], y_scale, y_zero)


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(
    x: Array, scale: Array, zero: Zero, y_scale: Array, y_zero: Zero, *, channels_last: int = 0
) -> Array:
    channels = -1 if channels_last else 1
    y = _through_floats(global_average_pool, [xp.moveaxis(x, channels, 1), scale, zero], y_scale, y_zero)
    return xp.moveaxis(y, 1, channels)


@operator("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(
    x: Array,
    scale: Array,
    zero: Zero,
    y_scale: Array,
    y_zero: Zero = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    def pool(x: Array) -> Array:
        return average_pool_7(
            x, kernel_shape=kernel_shape, auto_pad=auto_pad, ceil_mode=ceil_mode, count_include_pad=count_include_pad,
            pads=pads, strides=strides,
        )  # fmt: skip

    channels = -1 if channels_last else 1
    return xp.moveaxis(_through_floats(pool, [xp.moveaxis(x, channels, 1), scale, zero], y_scale, y_zero), 1, channels)
