"""The operators that backward passes and optimisers are made of."""

import numpy as np

from operator_cases.drawing import case, sigmoid, softmax, with_inplace


def alike(draw, count):
    return draw.floats(count, *draw.shape())


@case("silu_back")
def _(draw):
    gradient, x = alike(draw, 2)
    return [gradient, x], gradient * sigmoid(x) * (1 + x * sigmoid(-x))


@case("sigmoid_back")
def _(draw):
    gradient, x = alike(draw, 2)
    return [gradient, x], gradient * sigmoid(x) * sigmoid(-x)


@case("rms_norm_back")
def _(draw):
    gradient, x = alike(draw, 2)
    power = (x * x).mean(-1, keepdims=True) + 0.5
    return [gradient, x, 0.5], (gradient - x * (x * gradient).mean(-1, keepdims=True) / power) / np.sqrt(power)


@with_inplace("soft_max_ext_back")
def _(draw):
    gradient, y = alike(draw, 2)
    return [gradient, y, 0.5, 0.0], 0.5 * y * (gradient - (y * gradient).sum(-1, keepdims=True))


@case("cross_entropy_loss_back")
def _(draw):
    (logits, labels), gradient = alike(draw, 2), draw.floats(1)
    slope = softmax(logits) * labels.sum(-1, keepdims=True) - labels
    return [gradient, logits, labels], gradient * slope / logits[..., 0].size


@case("get_rows_back")
def _(draw):
    table = draw.floats(*draw.shape()[2:])
    indices = draw.indices(len(table), draw.size(1, 6))
    gradient = draw.floats(len(indices), table.shape[1])
    return [gradient, indices, table], np.eye(len(table))[indices].T @ gradient


@case("opt_step_sgd")
def _(draw):
    weights, gradient = alike(draw, 2)
    return [weights, gradient, np.array([0.25, 0.5])], weights * (1 - 0.25 * 0.5) - 0.25 * gradient


@case("opt_step_adamw")
def _(draw):
    weights, gradient, mean, root = alike(draw, 4)
    rate, beta1, beta2, eps, decay, unbias1, unbias2 = settings = np.array([0.25, 0.5, 0.75, 0.125, 0.5, 2, 4])
    step = unbias1 * (beta1 * mean + (1 - beta1) * gradient)
    step /= np.sqrt(unbias2 * (beta2 * root**2 + (1 - beta2) * gradient**2)) + eps
    return [weights, gradient, mean, root**2, settings], weights * (1 - rate * decay) - rate * step
