"""Tensors made from attributes and sizes."""

import math

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import FLOAT32
from ggml_py.array.creation import in_numpy
from ggml_py.ir.ops import require
from ggml_py.onnx.operators.common import along, as_index, scalar, size, sizes
from ggml_py.onnx.registry import operator


@operator("ConstantOfShape", since=9)
def constant_of_shape(shape: Array, *, value: np.ndarray | None = None) -> Array:
    return xp.full(sizes(shape), 0.0 if value is None else scalar(xp.asarray(value)))


@operator("EyeLike", since=9)
def eye_like(x: Array, *, dtype: np.dtype | None = None, k: int = 0) -> Array:
    require(x.ndim == 2, f"needs a matrix, not shape {list(x.shape)}")
    return xp.eye(*x.shape, k=k, dtype=x.dtype if dtype is None else dtype)


@operator("Range", since=11)
def range_(start: Array, limit: Array, delta: Array, *, stash_type: np.dtype = FLOAT32) -> Array:
    if start.dtype.kind == "i":
        return xp.arange(size(start), size(limit), size(delta), dtype=start.dtype)
    start, limit, delta = map(scalar, (start, limit, delta))
    count = size(in_numpy(_range_count, start, limit, delta, shape=(), dtype=xp.int64))
    wide = stash_type if start.dtype.itemsize < 4 else start.dtype
    return (start.astype(wide) + xp.arange(count, dtype=wide) * delta.astype(wide)).astype(start.dtype)


def _range_count(start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> int:
    steps = (float(limit) - float(start)) / (float(delta) or math.nan)
    require(abs(steps) < 2**62, f"cannot count from {start} to {limit} in steps of {delta}")
    return max(math.ceil(steps), 0)


@operator("OneHot", since=9)
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    count, indices = size(depth.astype(xp.int64)), xp.expand_dims(as_index(indices), axis)
    require(count > 0 and values.shape == (2,), f"needs a positive depth and two values, not {count} and {values.size}")
    hot = xp.where(indices < 0, indices + count, indices) == along(xp.arange(count), axis, indices.ndim)
    return xp.where(hot, values[1], values[0])
