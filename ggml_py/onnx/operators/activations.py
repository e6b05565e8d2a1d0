"""Activation functions, and the Softmax family."""

from collections.abc import Callable
from typing import Literal

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import normalize_axis
from ggml_py.onnx.operators.common import along, rounds_once
from ggml_py.onnx.registry import operator


@operator("Relu")
def relu(x: Array) -> Array:
    return xp.maximum(x, 0)


@operator("Sigmoid")
def sigmoid(x: Array) -> Array:
    return xp.sigmoid(x)


@operator("Tanh")
def tanh(x: Array) -> Array:
    return xp.tanh(x)


@operator("LeakyRelu")
@rounds_once
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return xp.where(x < 0, x * alpha, x)


@operator("PRelu")
def prelu(x: Array, slope: Array) -> Array:
    return xp.where(x < 0, x * slope, x)


@operator("ThresholdedRelu", since=10)
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return xp.where(x > alpha, x, 0)


@operator("Elu")
@rounds_once
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return xp.where(x < 0, xp.expm1(x) * alpha, x)


@operator("Selu")
@rounds_once
def selu(x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Array:
    return elu(x, alpha=alpha) * gamma


@operator("Celu", since=12)
@rounds_once
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return xp.maximum(x, 0) + xp.minimum(xp.expm1(x / alpha) * alpha, 0)


@operator("HardSigmoid")
@rounds_once
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return xp.clip(x * alpha + beta, 0, 1)


@operator("HardSwish", since=14)
@rounds_once
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Softplus")
@rounds_once
def softplus(x: Array) -> Array:
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-abs(x)))


@operator("Softsign")
@rounds_once
def softsign(x: Array) -> Array:
    return x / (abs(x) + 1)


@operator("Mish", since=18)
@rounds_once
def mish(x: Array) -> Array:
    return x * xp.tanh(softplus(x))


@operator("Gelu", since=20)
@rounds_once
def gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return xp.gelu(x, tanh=approximate == "tanh")


@operator("Swish", since=24)
@rounds_once
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return xp.silu(x) if alpha == 1 else x * xp.sigmoid(x * alpha)


@operator("Shrink", since=9)
@rounds_once
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return xp.where(x < -lambd, x + bias, xp.where(x > lambd, x - bias, 0))


def _hardmax(x: Array, *, axis: int) -> Array:
    if x.size == 0:
        return x
    first = xp.argmax(x, axis=axis, keepdims=True)
    return (first == along(xp.arange(x.shape[axis]), axis, x.ndim)).astype(x.dtype)


def _over_axis(name: str, function: Callable[..., Array]) -> None:
    @operator(name)
    def over_flattened_axes(x: Array, *, axis: int = 1) -> Array:
        return xp.reshape(function(xp.flatten(x, normalize_axis(axis, x.ndim)), axis=-1), x.shape)

    @operator(name, since=13)
    def over_axis(x: Array, *, axis: int = -1) -> Array:
        return function(x, axis=axis)


_over_axis("Softmax", xp.softmax)
_over_axis("LogSoftmax", rounds_once(xp.log_softmax))
_over_axis("Hardmax", _hardmax)
