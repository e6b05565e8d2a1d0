"""`ai.onnx.ml`: linear models and support vector machines."""

import itertools
import math
from typing import Literal

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.creation import in_numpy
from ggml_py.ir.ops import require
from ggml_py.onnx.operators.ml_features import (
    Floats,
    Ints,
    Strings,
    as_rows,
    ml_operator,
    one_of,
    per_column,
    require_same_length,
)

Transform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
Kernel = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]


def transformed(scores: Array, transform: Transform) -> Array:
    match transform:
        case "SOFTMAX":
            return xp.softmax(scores)
        case "LOGISTIC":
            return xp.sigmoid(scores)
        case "SOFTMAX_ZERO":
            return xp.softmax(xp.where(abs(scores) > 1e-7, scores, -math.inf))
        case "PROBIT":
            # Winitzki's approximation of the inverse of erf, which is what ONNX Runtime gives.
            logs = xp.log(4 * scores * (1 - scores))
            middle = 2 / (math.pi * 0.147) + logs / 2
            return xp.sign(scores - 0.5) * xp.sqrt(2 * (xp.sqrt(middle * middle - logs / 0.147) - middle))
    return scores


def _matrix(values: Floats, rows: int) -> Array:
    return xp.reshape(xp.asarray(values), (rows, -1))


def _linear(x: Array, coefficients: Floats, intercepts: Floats) -> Array:
    rows = as_rows(x).astype(xp.float32)
    scores = rows @ xp.reshape(xp.asarray(coefficients), (-1, rows.shape[1])).T
    return scores + per_column("intercepts", intercepts, scores)


@ml_operator("LinearRegressor")
def linear_regressor(
    x: Array,
    *,
    coefficients: Floats,
    intercepts: Floats = (0.0,),
    post_transform: Transform = "NONE",
    targets: int = 1,
) -> Array:
    scores = _linear(x, coefficients, intercepts)
    require(scores.shape[1] == targets, f"{len(coefficients)} coefficients do not fit {targets} target(s)")
    return transformed(scores, post_transform)


@ml_operator("LinearClassifier")
def linear_classifier(
    x: Array,
    *,
    coefficients: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    intercepts: Floats = (0.0,),
    multi_class: int = 0,
    post_transform: Transform = "NONE",
) -> tuple[Array, Array]:
    """`multi_class` only records how the model was trained."""
    scores, labels = _linear(x, coefficients, intercepts), one_of(ints=classlabels_ints, strings=classlabels_strings)
    scores = xp.concat([-scores, scores], axis=1) if scores.shape[1] == 1 else scores
    return xp.asarray(labels)[xp.argmax(scores, axis=1)], transformed(scores, post_transform)


def _similarities(x: Array, vectors: Array, kernel: Kernel, parameters: Floats) -> Array:
    require(len(parameters) == 3, f"kernel_params needs gamma, coef0 and degree, and has {len(parameters)} numbers")
    rows, (gamma, offset, degree) = as_rows(x).astype(xp.float32), parameters
    require(rows.shape[1] == vectors.shape[1], f"it has {rows.shape[1]} features, and needs {vectors.shape[1]}")
    if kernel == "RBF":
        return xp.exp(xp.sum(xp.square(rows[:, None] - vectors), axis=-1) * -gamma)
    products = rows @ vectors.T
    if kernel == "POLY":
        return (products * gamma + offset) ** degree
    return xp.tanh(products * gamma + offset) if kernel == "SIGMOID" else products


@ml_operator("SVMRegressor")
def svm_regressor(
    x: Array,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (0.0, 0.0, 0.0),
    kernel_type: Kernel = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: Transform = "NONE",
    support_vectors: Floats = (),
) -> Array:
    features = _similarities(x, _matrix(support_vectors, n_supports), kernel_type, kernel_params) if n_supports else x
    scores = _linear(features, coefficients, rho)
    return xp.where(scores > 0, 1.0, -1.0) if one_class else transformed(scores, post_transform)


@ml_operator("SVMClassifier")
def svm_classifier(
    x: Array,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints = (),
    classlabels_strings: Strings = (),
    kernel_params: Floats = (0.0, 0.0, 0.0),
    kernel_type: Kernel = "LINEAR",
    post_transform: Transform = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> tuple[Array, Array]:
    """libsvm's: each pair of classes has a duel, and the class that wins most is the label."""
    if not support_vectors:
        return linear_classifier(
            x,
            coefficients=coefficients,
            intercepts=rho[:1],
            classlabels_ints=classlabels_ints,
            classlabels_strings=classlabels_strings,
            post_transform=post_transform,
        )
    labels, classes = one_of(ints=classlabels_ints, strings=classlabels_strings), len(vectors_per_class)
    count = sum(vectors_per_class)
    require(
        classes > 1 and min(vectors_per_class) >= 0 and 0 < count * (classes - 1) == len(coefficients),
        f"{len(coefficients)} coefficients do not fit vectors_per_class {list(vectors_per_class)}",
    )
    require_same_length(labels=labels, vectors_per_class=vectors_per_class)
    owners, table = np.repeat(range(classes), vectors_per_class), np.reshape(coefficients, (classes - 1, -1))
    duels = list(itertools.combinations(range(classes), 2))
    weights = np.concatenate([table[b - 1] * (owners == a) + table[a] * (owners == b) for a, b in duels])
    features = _similarities(x, _matrix(support_vectors, len(owners)), kernel_type, kernel_params)
    scores = _linear(features, weights.tolist(), rho)
    winners = xp.where(scores > 0, *np.transpose(duels))
    label = xp.asarray(labels)[xp.argmax(xp.sum(winners[..., None] == xp.arange(classes), axis=1), axis=1)]
    if prob_a:
        require_same_length(pairs_of_classes=duels, prob_a=prob_a, prob_b=prob_b)
        chances = xp.clip(xp.sigmoid(-(scores * xp.asarray(prob_a) + xp.asarray(prob_b))), 1e-7, 1 - 1e-7)
        scores = in_numpy(_couple, chances, shape=(scores.shape[0], classes), dtype=xp.float32, sizes=[classes])
    elif classes == 2:
        scores = xp.concat([-scores, scores], axis=1)
    return label, transformed(scores, post_transform)


def _couple(chances: np.ndarray, classes: int) -> np.ndarray:
    """Each class's probability from each duel's, by Wu, Lin and Weng's iteration with libsvm's stopping rule."""
    beats, (first, second) = np.zeros((len(chances), classes, classes)), np.triu_indices(classes, 1)
    beats[:, first, second], beats[:, second, first] = chances, 1 - chances
    form = np.eye(classes) * np.square(beats).sum(1, keepdims=True) - beats * beats.mT
    p = np.full((len(chances), classes), 1 / classes)

    def excess() -> np.ndarray:
        pulls = (form @ p[..., None])[..., 0]
        return pulls - (p * pulls).sum(1, keepdims=True)

    for _ in range(100):
        unsettled = abs(excess()).max(1) >= 0.005 / classes
        if not unsettled.any():
            break
        for at in range(classes):
            p[:, at] -= unsettled * excess()[:, at] / form[:, at, at]
            p /= p.sum(1, keepdims=True)
    return p
