"""Mixtures of experts. A token meets only the weights of those that its router chooses."""

import math
from typing import Literal, NamedTuple

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.indexing import take_by_row
from ggml_py.errors import InvalidModel
from ggml_py.ir import ops
from ggml_py.ir.blocks import BlockFormat
from ggml_py.ir.ops import require
from ggml_py.ir.sizes import ceil_div
from ggml_py.onnx.operators.blocks import as_scales
from ggml_py.onnx.operators.common import narrow, require_floats, require_shape, widen
from ggml_py.onnx.operators.microsoft_blocks import INT8_ACTIVATIONS, Bits, unpacked
from ggml_py.onnx.operators.microsoft_fused import MICROSOFT
from ggml_py.onnx.registry import Flag, operator

ActivationType = Literal["relu", "gelu", "silu", "swiglu", "identity"]
Fusion = Literal[0, 1, 2]  # the gate's results are apart from the others, between them, or before them


class _Layer(NamedTuple):
    rows: Array  # each expert's matrix under the last one's
    bias: Array | None
    experts: int

    def of(self, x: Array, chosen: Array) -> Array:
        require_shape("the experts' weights", self.rows, (None, x.shape[-1]), input=x)
        require_shape("the experts' bias", self.bias, (self.experts, self.rows.shape[0] // self.experts))
        require_floats(weights=self.rows, bias=self.bias)
        y = Array(ops.expert_matmul(x.node, self.rows.node, chosen.node, self.experts))
        return y if self.bias is None else y + Array(ops.take(widen(self.bias).node, chosen.node, 0))


class _Activation(NamedTuple):
    kind: ActivationType
    fusion: Fusion
    alpha: float
    beta: float
    limit: float

    def of(self, x: Array, linear: Array | None) -> Array:
        if self.kind != "swiglu":
            functions = {"relu": lambda x: xp.maximum(x, 0), "gelu": lambda x: xp.gelu(x, tanh=True), "silu": xp.silu}
            active = functions.get(self.kind, xp.positive)(x)
            return active if linear is None else active * linear
        if linear is None:
            require(self.fusion > 0 and x.shape[-1] % 2 == 0, "SwiGLU needs fc3, or swiglu_fusion and an even fc1")
            x, linear = (
                (x[..., ::2], x[..., 1::2]) if self.fusion == 1 else xp.split(x, [x.shape[-1] // 2] * 2, axis=-1)
            )
        if self.limit < math.inf:
            x, linear = xp.minimum(x, self.limit), xp.clip(linear, -self.limit, self.limit)
        return x * xp.sigmoid(x * self.alpha) * (linear + self.beta if self.beta else linear)


def _mixture(
    x: Array,
    scores: Array,
    shares: Array | None,
    layers: list[_Layer],
    activation: _Activation,
    k: int,
    normalizes: int,
) -> Array:
    """`shares` stand in for the softmax of the router's scores."""
    up, down, *others = layers
    require_shape("input", x, (None, None), (None, None, None))
    require_floats(input=x, router_probs=scores, router_weights=shares)
    require(x.shape[-1] > 0, "the input's rows are empty")
    tokens = xp.reshape(widen(x), (x.size // x.shape[-1], 1, x.shape[-1]))
    require_shape("router_probs", scores, (tokens.shape[0], up.experts), input=x)
    require_shape("router_weights", shares, scores.shape)
    require(0 < k <= up.experts, f"cannot choose {k} of {up.experts} experts")
    require(all(each.experts == up.experts for each in layers), "its weights differ in their number of experts")
    require(
        down.rows.shape[0] == up.experts * x.shape[-1], f"fc2 does not give rows as long as those of {list(x.shape)}"
    )
    chosen = xp.argsort(widen(scores))[:, -k:]  # ONNX Runtime gives a tie to the later expert
    if shares is None and normalizes:
        shares = xp.softmax(take_by_row(widen(scores), chosen))
    else:
        shares = take_by_row(xp.softmax(widen(scores)) if shares is None else widen(shares), chosen)
        shares = shares / xp.sum(shares, axis=1, keepdims=True) if normalizes else shares
    hidden = activation.of(up.of(tokens, chosen), others[0].of(tokens, chosen) if others else None)
    return xp.reshape(narrow(xp.sum(down.of(hidden, chosen) * shares[..., None], axis=1), x.dtype), x.shape)


def _stacked(name: str, weights: Array) -> Array:
    require_shape(name, weights, (None, None, None))
    require(weights.size > 0, f"{name} is empty")
    return xp.reshape(weights, (weights.shape[0] * weights.shape[1], weights.shape[2]))


@operator("MoE", domain=MICROSOFT)
def mixture_of_experts(
    x: Array,
    scores: Array,
    fc1: Array,
    fc1_bias: Array | None,
    fc2: Array,
    fc2_bias: Array | None = None,
    fc3: Array | None = None,
    fc3_bias: Array | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: ActivationType = "relu",
    k: int = 1,
    normalize_routing_weights: Flag = 0,
    swiglu_fusion: Fusion = 0,
    swiglu_limit: float = math.inf,
    use_sparse_mixer: Literal[0] = 0,
) -> Array:
    given = {"fc1": (fc1, fc1_bias), "fc2": (fc2, fc2_bias), "fc3": (fc3, fc3_bias)}
    layers = [_Layer(_stacked(name, w), bias, int(w.shape[0])) for name, (w, bias) in given.items() if w is not None]
    activation = _Activation(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    return _mixture(x, scores, None, layers, activation, k, normalize_routing_weights)


@operator("QMoE", domain=MICROSOFT)
def quantized_mixture_of_experts(
    x: Array,
    scores: Array,
    fc1: Array,
    fc1_scales: Array,
    fc1_bias: Array | None,
    fc2: Array,
    fc2_scales: Array,
    fc2_bias: Array | None = None,
    fc3: Array | None = None,
    fc3_scales: Array | None = None,
    fc3_bias: Array | None = None,
    fc1_zeros: Array | None = None,
    fc2_zeros: Array | None = None,
    fc3_zeros: Array | None = None,
    shares: Array | None = None,
    *,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: ActivationType = "relu",
    block_size: int = 0,
    expert_weight_bits: Bits = 4,
    k: int = 1,
    normalize_routing_weights: Flag = 0,
    quant_type: Literal["int"] = "int",
    swiglu_fusion: Fusion = 0,
    swiglu_limit: float = math.inf,
    use_sparse_mixer: Literal[0] = 0,
    weights_prepacked: Literal[0] = 0,
) -> Array:
    """Without a third axis, scales are for whole rows."""
    bits = expert_weight_bits

    def layer(name: str, packed: Array, scales: Array | None, zeros: Array | None, bias: Array | None) -> _Layer:
        if scales is None or packed.dtype != xp.uint8:
            raise InvalidModel(f"{name} must be bytes, and have scales")
        levels = _stacked(name, packed)
        experts, rows, depth = int(packed.shape[0]), int(packed.shape[1]), int(packed.shape[2]) * 8 // bits
        block = block_size if block_size > 0 and scales.ndim == 3 else depth
        require(depth % block == 0 and block * bits % 8 == 0, f"rows of {depth} are not whole blocks of {block}")
        by_block = (experts, rows, depth // block) if block_size > 0 and scales.ndim == 3 else (experts, rows)
        require_shape(f"{name}_scales", scales, by_block, **{name: packed})
        require_shape(f"{name}_zero_points", zeros, (*by_block[:-1], ceil_div(by_block[-1] * bits, 8)))
        numbers = [as_scales(scales), *([] if zeros is None else [unpacked(zeros, bits)[..., : by_block[-1]]])]
        operands = [levels.node, *(xp.reshape(each, (experts * rows, depth // block)).node for each in numbers)]
        is_coarse, shape = accuracy_level == INT8_ACTIVATIONS, (experts * rows, depth)
        matrix = ops.dequantize(operands, BlockFormat(bits, block), shape, x.dtype, is_coarse=is_coarse)
        return _Layer(Array(matrix), bias, experts)

    layers = [layer("fc1", fc1, fc1_scales, fc1_zeros, fc1_bias), layer("fc2", fc2, fc2_scales, fc2_zeros, fc2_bias)]
    layers += [] if fc3 is None else [layer("fc3", fc3, fc3_scales, fc3_zeros, fc3_bias)]
    activation = _Activation(activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit)
    return _mixture(x, scores, shares, layers, activation, k, normalize_routing_weights)
