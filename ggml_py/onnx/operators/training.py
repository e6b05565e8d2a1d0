"""Losses and optimiser steps."""

from collections.abc import Callable
from typing import Literal

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.ir.ops import require
from ggml_py.onnx.operators.common import require_channels, require_shape, rounds_once, scalar, widen
from ggml_py.onnx.registry import operator

TRAINING = "ai.onnx.preview.training"
Reduction = Literal["none", "sum", "mean"]


@operator("NegativeLogLikelihoodLoss", since=12)
@rounds_once
def negative_log_likelihood(
    x: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Array:
    require_channels(x)
    require_shape("weight", weights, (None,))
    require(labels.shape == (x.shape[0], *x.shape[2:]), f"labels {list(labels.shape)} do not fit {list(x.shape)}")
    counts = xp.ones_like(labels, dtype=bool) if ignore_index is None else labels != ignore_index
    labels = xp.check_index(xp.where(counts, labels, 0), x.shape[1], from_end=False)
    shares = xp.where(counts, 1 if weights is None else weights[labels], 0).astype(x.dtype)
    losses = xp.where(counts, -xp.take_along_axis(x, labels[:, None], axis=1)[:, 0] * shares, 0)
    return losses if reduction == "none" else xp.sum(losses) if reduction == "sum" else xp.sum(losses) / xp.sum(shares)


@operator("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy(
    x: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> tuple[Array, Array]:
    logs = xp.log_softmax(widen(x), axis=1)
    loss = negative_log_likelihood(logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return loss.astype(x.dtype), logs.astype(x.dtype)


def _update_each(step: Callable[..., tuple[Array, ...]], tensors: tuple[Array, ...], kinds: int) -> tuple[Array, ...]:
    """Inputs and outputs come kind by kind: all the parameters, then all their gradients, and so on."""
    require(len(tensors) % kinds == 0, f"each parameter needs {kinds} inputs, and there are {len(tensors)}")
    count = len(tensors) // kinds
    return tuple(new for kind in zip(*(step(*tensors[at::count]) for at in range(count))) for new in kind)


@operator("Momentum", domain=TRAINING)
def momentum(
    rate: Array,
    time: Array,
    *tensors: Array,
    alpha: float,
    beta: float,
    mode: Literal["standard", "nesterov"],
    norm_coefficient: float,
) -> tuple[Array, ...]:
    rate, time = scalar(rate), scalar(time)

    def step(x: Array, gradient: Array, velocity: Array) -> tuple[Array, Array]:
        gradient = gradient + x * norm_coefficient
        velocity = velocity * alpha + xp.where(time > 0, gradient * beta, gradient)
        return x - rate * (velocity if mode == "standard" else gradient + velocity * alpha), velocity

    return _update_each(step, tensors, 3)


@operator("Adagrad", domain=TRAINING)
def adagrad(
    rate: Array,
    time: Array,
    *tensors: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    rate, time = scalar(rate), scalar(time)

    def step(x: Array, gradient: Array, squares: Array) -> tuple[Array, Array]:
        gradient = gradient + x * norm_coefficient
        squares = squares + gradient * gradient
        return x - rate / (1 + time * decay_factor) * gradient / (xp.sqrt(squares) + epsilon), squares

    return _update_each(step, tensors, 3)


@operator("Adam", domain=TRAINING)
def adam(
    rate: Array,
    time: Array,
    *tensors: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    rate, time = scalar(rate), scalar(time)
    steps = time.astype(rate.dtype)
    corrected = xp.where(time > 0, rate * xp.sqrt(1 - beta**steps) / (1 - alpha**steps), rate)

    def step(x: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Array, Array, Array]:
        gradient = gradient + x * norm_coefficient
        mean, squares = mean * alpha + gradient * (1 - alpha), squares * beta + gradient * gradient * (1 - beta)
        return (x - corrected * mean / (xp.sqrt(squares) + epsilon)) * (1 - norm_coefficient_post), mean, squares

    return _update_each(step, tensors, 4)
