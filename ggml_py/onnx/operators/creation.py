"""Tensors made from attributes and sizes."""

import math
from collections.abc import Sequence

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.onnx.dtypes import to_dtype
from ggml_py.onnx.operators.common import along, scalar, size, sizes, widen
from ggml_py.onnx.registry import operator
from ggml_py.trace.node import constant
from ggml_py.trace.ops import require


@operator("Constant")
def constant_(
    *, value: np.ndarray | None = None, sparse_value: np.ndarray | None = None, value_float: float | None = None,
    value_floats: Sequence[float] | None = None, value_int: int | None = None, value_ints: Sequence[int] | None = None,
    value_string: str | None = None, value_strings: Sequence[str] | None = None,
) -> Array:
    forms = [(value, None), (sparse_value, None), (value_float, np.float32), (value_floats, np.float32),
             (value_int, np.int64), (value_ints, np.int64), (value_string, object), (value_strings, object)]
    given = [np.asarray(content, dtype) for content, dtype in forms if content is not None]
    require(len(given) == 1, f"needs exactly one value, and has {len(given)}")
    return Array(constant(given[0]))


@operator("ConstantOfShape", since=9)
def constant_of_shape(shape: Array, *, value: np.ndarray | None = None) -> Array:
    return xp.full(sizes(shape), 0.0 if value is None else scalar(xp.asarray(value)))


@operator("EyeLike", since=9)
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    require(x.ndim == 2, f"needs a matrix, not shape {list(x.shape)}")
    return xp.eye(*x.shape, k=k, dtype=x.dtype if dtype is None else to_dtype(dtype))


@operator("Range", since=11)
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    if start.dtype.kind == "i":
        return xp.arange(size(start), size(limit), size(delta), dtype=start.dtype)
    start, limit, delta = map(scalar, (start, limit, delta))
    count = size(xp.on_host(_range_count, start, limit, delta, shape=(), dtype=xp.int64))
    wide = to_dtype(stash_type) if start.dtype.itemsize < 4 else start.dtype
    return (start.astype(wide) + xp.arange(count, dtype=wide) * delta.astype(wide)).astype(start.dtype)


def _range_count(start: np.ndarray, limit: np.ndarray, delta: np.ndarray) -> int:
    steps = (float(limit) - float(start)) / (float(delta) or math.nan)
    require(abs(steps) < 2**62, f"cannot count from {start} to {limit} in steps of {delta}")
    return max(math.ceil(steps), 0)


@operator("OneHot", since=9)
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    count, indices = size(depth.astype(xp.int64)), xp.expand_dims(widen(indices).astype(xp.int64), axis)
    require(count > 0 and values.shape == (2,), f"needs a positive depth and two values, not {count} and {values.size}")
    hot = xp.where(indices < 0, indices + count, indices) == along(xp.arange(count), axis, indices.ndim)
    return xp.where(hot, values[1], values[0])
