"""Matrices kept in one of ggml's types. To a trace each is a float32 constant; kernels read it as it is stored."""

import numpy as np

from ggml_py.core.enums import Type
from ggml_py.ir import ops
from ggml_py.ir.node import Node

LARGEST_WEIGHT = 2.0**100  # beyond it, a product could overflow before the factor of the other operand is applied


def factors_for(peaks: np.ndarray, exponent: int, dtype: np.dtype) -> np.ndarray:
    """For rows beyond the range of ggml's float16 scales: powers of two that bring the peaks below 2 ** `exponent`."""
    return np.ldexp(dtype.type(1), np.maximum(np.frexp(peaks)[1] - exponent, np.finfo(dtype).minexp))


def quantized_weights_of(node: Node) -> Node | None:
    """The `dequantize` of the weights whose rows the node multiplies by, or looks up."""
    if node.op == "matmul" and node.inputs[1].is_constant:
        matrix = ops.swap_last_axes(node.inputs[1])
    elif node.op == "take" and node.attrs["axis"] == 0 and node.inputs[1].dtype.itemsize >= 4:
        matrix = node.inputs[0]
    else:
        return None
    return matrix if is_quantized_matrix(matrix) else None


def is_quantized_matrix(node: Node) -> bool:
    is_matrix = node.op == "dequantize" and node.is_constant and node.ndim == node.inputs[0].ndim == 2
    return is_matrix and isinstance(node.attrs["format"], Type)
