"""Changing a tensor's element type."""

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.onnx.dtypes import to_dtype
from ggml_py.onnx.registry import operator


@operator("Cast")
def cast(x: Array, *, to: int) -> Array:
    return x.astype(to_dtype(to))
