"""Reductions, searching and sorting."""

import numpy as np
from numpy.typing import DTypeLike

from ggml_py.array.base import Array, Axes, normalize_axes, normalize_axis, promote
from ggml_py.array.elements import sqrt, square
from ggml_py.array.indexing import take_along_axis
from ggml_py.array.shaping import flatten, moveaxis, reshape, squeeze
from ggml_py.ir import ops


def _reduce(kind: str, x: Array, axis: Axes, keepdims: bool) -> Array:
    axes = normalize_axes(axis, x.ndim)
    result = Array(ops.reduce(x.node, kind, axes))
    return result if keepdims else squeeze(result, axes)


def _for_sums(x: Array, dtype: DTypeLike | None) -> Array:
    """Narrow integers widen, as in numpy, unless a dtype is asked for."""
    widened = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(x.dtype.kind, x.dtype)
    return x.astype(widened if dtype is None else dtype)


def sum(x: Array, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Array:
    return _reduce("sum", _for_sums(x, dtype), axis, keepdims)


def prod(x: Array, /, *, axis: Axes = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Array:
    return _reduce("prod", _for_sums(x, dtype), axis, keepdims)


def mean(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return _reduce("mean", Array(*promote(x, floating=True)), axis, keepdims)


def max(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Of no elements, the dtype's lowest value."""
    return _reduce("max", x, axis, keepdims)


def min(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Of no elements, the dtype's highest value."""
    return _reduce("min", x, axis, keepdims)


def all(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return _reduce("min", x.astype(bool), axis, keepdims)


def any(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return _reduce("max", x.astype(bool), axis, keepdims)


def count_nonzero(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    return sum(x.astype(bool), axis=axis, keepdims=keepdims)


def var(x: Array, /, *, axis: Axes = None, correction: float = 0, keepdims: bool = False) -> Array:
    spread = mean(square(x - mean(x, axis=axis, keepdims=True)), axis=axis, keepdims=keepdims)
    if not correction or not spread.size:
        return spread
    count = int(x.size // spread.size)
    return spread * count / float(np.maximum(count - correction, 0))


def std(x: Array, /, *, axis: Axes = None, correction: float = 0, keepdims: bool = False) -> Array:
    return sqrt(var(x, axis=axis, correction=correction, keepdims=keepdims))


def _find(kind: str, x: Array, axis: int | None, keepdims: bool) -> Array:
    if axis is None:
        return reshape(_reduce(kind, flatten(x), 0, False), (1,) * x.ndim if keepdims else ())
    return _reduce(kind, x, axis, keepdims)


def argmax(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The first, where several are equal."""
    return _find("argmax", x, axis, keepdims)


def argmin(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The first, where several are equal."""
    return _find("argmin", x, axis, keepdims)


def cumulative_sum(x: Array, /, *, axis: int = 0, dtype: DTypeLike | None = None) -> Array:
    return Array(ops.cumsum(_for_sums(x, dtype).node, normalize_axis(axis, x.ndim)))


def argsort(x: Array, /, *, axis: int = -1, descending: bool = False) -> Array:
    """Always stable."""
    return moveaxis(Array(ops.argsort(moveaxis(x, axis, -1).node, descending)), -1, axis)


def sort(x: Array, /, *, axis: int = -1, descending: bool = False) -> Array:
    return take_along_axis(x, argsort(x, axis=axis, descending=descending), axis=axis)
