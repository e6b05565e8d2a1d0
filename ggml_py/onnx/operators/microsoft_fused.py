"""The layers that ONNX Runtime's optimiser fuses, taken apart again for our own planner."""

import inspect
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import normalize_axis
from ggml_py.ir.ops import require
from ggml_py.onnx.operators.common import narrow, require_shape, rounds_once, rows_of, widen
from ggml_py.onnx.operators.convolution import AutoPad, Ints, conv
from ggml_py.onnx.operators.normalization import rms_normalization
from ggml_py.onnx.operators.products import gemm, scaled
from ggml_py.onnx.operators.quantized import FLOAT32
from ggml_py.onnx.registry import find_operator, operator

MICROSOFT = "com.microsoft"
Activation = Literal[
    "", "Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign",
    "Tanh", "ThresholdedRelu",
]  # fmt: skip


def plus(x: Array, addend: Array | None) -> Array:
    return x if addend is None else x + addend


def _require_rows(x: Array, **inputs: Array | None) -> None:
    """Each has a number for each element of the last axis of `x`."""
    for name, each in inputs.items():
        require_shape(name, each, x.shape[-1:], input=x)


def _with_bias(x: Array, bias: Array | None) -> Array:
    _require_rows(x, bias=bias)
    return plus(x, bias)


@operator("Gelu", domain=MICROSOFT)
@operator("BiasGelu", domain=MICROSOFT)
@rounds_once
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return xp.gelu(_with_bias(x, bias))


@operator("FastGelu", domain=MICROSOFT)
@rounds_once
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return xp.gelu(_with_bias(x, bias), tanh=True)


@operator("QuickGelu", domain=MICROSOFT)
@rounds_once
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return x * xp.sigmoid(scaled(x, alpha))


@operator("GemmFastGelu", domain=MICROSOFT)
def gemm_fast_gelu(x: Array, w: Array, bias: Array | None = None) -> Array:
    return fast_gelu(x @ w, bias)


@operator("BiasSplitGelu", domain=MICROSOFT)
@rounds_once
def bias_split_gelu(x: Array, bias: Array) -> Array:
    values, gates = xp.split(_with_bias(x, bias), 2, axis=-1)
    return values * xp.gelu(gates)


@operator("FusedMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    def arranged(x: Array, batch_second: int, transposed: int) -> Array:
        x = xp.moveaxis(x, 0, -2) if batch_second else x
        return x.mT if transposed and x.ndim > 1 else x

    require(
        not (transBatchA or transBatchB) or a.ndim == b.ndim > 2,
        f"transBatchA and transBatchB need one rank of at least 3, not A {list(a.shape)} and B {list(b.shape)}",
    )
    return scaled(arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB), alpha)


def _activate(x: Array, name: Activation, parameters: Sequence[float | None]) -> Array:
    """`parameters` are the attributes of the standard operator `name`, in order; None leaves the default."""
    found = find_operator("", name, 10 if name == "Clip" else 14)  # from opset 11, Clip's bounds are inputs
    if found is None:
        return x
    attributes = list(inspect.signature(found.function).parameters)[1:]
    return found.function(x, **{key: value for key, value in zip(attributes, parameters) if value is not None})


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    *,
    activation: Activation = "",
    activation_params: Sequence[float] = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    y = conv(
        x, w, bias,
        auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides,
    )  # fmt: skip
    require_shape("Z", residual, y.shape)
    return _activate(plus(y, residual), activation, activation_params)


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    activation: Activation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activate(y, activation, [activation_alpha, activation_gamma if activation == "Selu" else activation_beta])


def _inverse_rms(x: Array, epsilon: float, axis: int = -1) -> Array:
    return 1 / xp.sqrt(xp.mean(x * x, axis=range(normalize_axis(axis, x.ndim), x.ndim), keepdims=True) + epsilon)


@operator("SimplifiedLayerNormalization")  # the optimiser writes it into the standard domain
def simplified_layer_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: np.dtype = FLOAT32
) -> tuple[Array, Array]:
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return y, _inverse_rms(widen(x), epsilon, axis)


def _with_skip(x: Array, skip: Array, bias: Array | None) -> Array:
    require_shape("the input", x, (None, None, None), (None, None))
    require_shape("skip", skip, x.shape, x.shape[-2:], (*[1] * (x.ndim - 2), *x.shape[-2:]), input=x)
    return _with_bias(widen(x) + skip, bias)


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Array,
    skip: Array,
    scale: Array,
    shift: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, Array, Array, Array]:
    _require_rows(x, gamma=scale, beta=shift)
    total = _with_skip(x, skip, bias)
    y, mean = plus(xp.normalize(total, epsilon=epsilon) * scale, shift), xp.mean(total, axis=-1, keepdims=True)
    return y.astype(x.dtype), mean, _inverse_rms(total - mean, epsilon), total.astype(x.dtype)


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Array, skip: Array, scale: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, Array, Array, Array]:
    _require_rows(x, gamma=scale)
    total = _with_skip(x, skip, bias)
    y, inverse = simplified_layer_normalization(total, scale, epsilon=epsilon)
    return narrow(y, x.dtype), xp.zeros_like(inverse), inverse, narrow(total, x.dtype)


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    scale: Array,
    shift: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, Array, Array]:
    """The second output is the length of each row of `mask`. `mask_index_type` only says whether it is used."""
    require_shape("input_ids", ids, (None, None))
    require_shape("segment_ids", segment_ids, ids.shape, input_ids=ids)
    require_shape("mask", mask, ids.shape, input_ids=ids)
    require_shape("position_ids", position_ids, ids.shape, (1, ids.shape[1]), input_ids=ids)
    require_shape("word_embedding", words, (None, None))
    require_shape("position_embedding", positions, (None, words.shape[1]), word_embedding=words)
    require_shape("segment_embedding", segments, (None, words.shape[1]), word_embedding=words)
    _require_rows(words, gamma=scale, beta=shift)
    require((segment_ids is None) == (segments is None), "segment_ids and segment_embedding must be given together")
    total = widen(rows_of(words, ids))
    total = total + rows_of(positions, xp.arange(ids.shape[1]) if position_ids is None else position_ids)
    total = plus(total, None if segments is None or segment_ids is None else rows_of(segments, segment_ids))
    y = xp.normalize(total, epsilon=epsilon) * scale + shift
    lengths = xp.zeros(ids.shape[0], dtype=xp.int32) if mask is None else xp.sum(mask == 1, axis=1, dtype=xp.int32)
    return y.astype(words.dtype), lengths, total.astype(words.dtype)
