"""Normalisation layers."""

from collections.abc import Sequence

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import FLOAT32, normalize_axis
from ggml_py.ir.ops import require
from ggml_py.onnx.operators.common import (
    along,
    narrow,
    require_broadcast,
    require_channels,
    require_shape,
    rounds_once,
    widen,
)
from ggml_py.onnx.registry import Flag, operator
from ggml_py.onnx.site import Site


def _per_channel(x: Array, scale: Array, shift: Array) -> Array:
    require(
        scale.shape == shift.shape == x.shape[1 : 1 + max(scale.ndim, 1)],
        f"a scale of {list(scale.shape)} and a shift of {list(shift.shape)} do not fit {list(x.shape)}",
    )
    return x * along(scale, 1, x.ndim) + along(shift, 1, x.ndim)


@operator("BatchNormalization")
def batch_normalization_7(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    site: Site,
) -> Array | tuple[Array, ...]:
    """Having more outputs is what asks for training. `spatial` shows in the shapes of the statistics."""
    training: Flag = 1 if any(output is not None for output in site.node.outputs[1:]) else 0
    return batch_normalization(
        x, scale, bias, mean, variance, epsilon=epsilon, momentum=momentum, training_mode=training
    )


@operator("BatchNormalization", since=14)
@rounds_once
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Flag = 0,
) -> Array | tuple[Array, ...]:
    channels = x[:, None] if x.ndim == 1 else x
    require_channels(channels)
    require_shape("scale", scale, channels.shape[1:2], channels.shape[1:], X=x)
    for name, each in {"B": bias, "input_mean": mean, "input_var": variance}.items():
        require_shape(name, each, scale.shape, scale=scale)
    axes = (0, *range(1 + mean.ndim, channels.ndim))
    centre, spread = (xp.mean(channels, axis=axes), xp.var(channels, axis=axes)) if training_mode else (mean, variance)
    factor = scale / xp.sqrt(spread + epsilon)
    y = xp.reshape(_per_channel(channels, factor, bias - centre * factor), x.shape)
    if not training_mode:
        return y
    running = (old * momentum + new * (1 - momentum) for old, new in ((mean, centre), (variance, spread)))
    return y, *running, centre, 1 / xp.sqrt(spread + epsilon)


@operator("InstanceNormalization")
@rounds_once
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return _per_channel(xp.normalize(x, first_axis=2, epsilon=epsilon), scale, bias)


@operator("GroupNormalization", since=18)
def group_normalization_18(x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5) -> Array:
    """The scale and the bias are per group."""
    _require_groups(x, num_groups)
    for name, each in {"scale": scale, "bias": bias}.items():
        require_shape(name, each, (num_groups,))
    scale, bias = (xp.repeat(each, x.shape[1] // num_groups) for each in (scale, bias))
    return group_normalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@operator("GroupNormalization", since=21)
@rounds_once
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: np.dtype = FLOAT32,
) -> Array:
    _require_groups(x, num_groups)
    groups = xp.reshape(_stashed(x, stash_type), (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    return _per_channel(xp.reshape(xp.normalize(groups, first_axis=2, epsilon=epsilon), x.shape), scale, bias)


def _require_groups(x: Array, count: int) -> None:
    require_channels(x)
    require(count > 0 and x.shape[1] % count == 0, f"the channels of {list(x.shape)} do not make {count} groups")


def _stashed(x: Array, stash_type: np.dtype) -> Array:
    """In at least the precision that `stash_type` asks for."""
    return x.astype(xp.result_type(x, stash_type))


@operator("LayerNormalization")
@rounds_once
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: np.dtype = FLOAT32,
    site: Site,
) -> Array | tuple[Array, ...]:
    """ONNX Runtime's optimiser writes this operator into models older than opset 17 too."""
    require_broadcast("Scale", scale, x)
    require_broadcast("B", bias, x)
    x, axes = _stashed(x, stash_type), range(normalize_axis(axis, x.ndim), x.ndim)
    y = xp.normalize(x, first_axis=axis, epsilon=epsilon) * scale
    y = y if bias is None else y + bias
    if site.output_count == 1:
        return y
    statistics = xp.mean(x, axis=axes, keepdims=True), 1 / xp.sqrt(xp.var(x, axis=axes, keepdims=True) + epsilon)
    return y, *(each.astype(stash_type) for each in statistics)


@operator("RMSNormalization", since=23)
def rms_normalization(
    x: Array,
    scale: Array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: np.dtype = FLOAT32,
) -> Array:
    require_broadcast("scale", scale, x)
    normalized = xp.normalize(_stashed(widen(x), stash_type), first_axis=axis, epsilon=epsilon, centre=False)
    return narrow(normalized * scale, scale.dtype)


@operator("MeanVarianceNormalization", since=9)
@rounds_once
def mean_variance_normalization(x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Array:
    return (x - xp.mean(x, axis=axes, keepdims=True)) / (xp.std(x, axis=axes, keepdims=True) + epsilon)


@operator("LpNormalization")
@rounds_once
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    require(p in (1, 2), f"p must be 1 or 2, not {p}")
    total = xp.sum(abs(x) if p == 1 else x * x, axis=axis, keepdims=True)
    return xp.where(total == 0, 0, x / (total if p == 1 else xp.sqrt(total)))


@operator("LRN")
@rounds_once
def local_response_normalization(
    x: Array,
    *,
    size: int,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> Array:
    squares = xp.flatten(x * x, 2)[:, None]
    nearby = xp.pool(squares, "sum", (size, 1), pads=[((size - 1) // 2, size // 2), (0, 0)])
    return x * (xp.reshape(nearby, x.shape) * (alpha / size) + bias) ** -beta
