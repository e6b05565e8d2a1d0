"""Operators that read or change a tensor's shape."""

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.onnx.registry import operator


@operator("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return xp.asarray(list(x.shape[start:end]), dtype=xp.int64)


@operator("Reshape")
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = shape.sizes()
    return xp.reshape(x, [x.shape[axis] if not allowzero and size == 0 else size for axis, size in enumerate(sizes)])
