"""Quantised matrices. To a trace each is a float32 constant; kernels read it as it is stored."""

import numpy as np

from ggml_py.core.enums import Type
from ggml_py.ir import ops
from ggml_py.ir.blocks import BlockFormat
from ggml_py.ir.node import Node

FEW_ROWS = 16  # with more, as in a prompt, the CPU has other kernels
SMALLEST_SCALE = 2.0**-14  # float16's smallest with all its bits
LARGEST_WEIGHT = 2.0**100  # beyond it, a product could overflow before the factor of the other operand is applied


def factors_for(peaks: np.ndarray, exponent: int, dtype: np.dtype) -> np.ndarray:
    """For rows beyond the range of ggml's float16 scales: powers of two that bring the peaks below 2 ** `exponent`."""
    return np.ldexp(dtype.type(1), np.maximum(np.frexp(peaks)[1] - exponent, np.finfo(dtype).minexp))


def quantized_weights_of(node: Node) -> Node | None:
    """The `dequantize` of the weights whose rows the node multiplies by or looks up, if ggml's operators do that."""
    matrix = _rows_read_by(node)
    return matrix if matrix and is_quantized_matrix(matrix) else None


def block_weights_of(node: Node) -> Node | None:
    """The same, if they are in a file's own blocks."""
    matrix = _rows_read_by(node)
    return matrix if matrix and isinstance(_format_of(matrix), BlockFormat) else None


def has_half_weights(node: Node) -> bool:
    """Whether it is a float32 matmul that widens its weights as it reads them."""
    return node.op == "matmul" and node.dtype == ops.FLOAT32 and node.inputs[1].dtype == np.float16


def is_quantized_matrix(node: Node) -> bool:
    return isinstance(_format_of(node), Type)


def _rows_read_by(node: Node) -> Node | None:
    if node.op == "matmul" and node.inputs[1].is_constant:
        return ops.swap_last_axes(node.inputs[1])
    if node.op == "take" and node.attrs["axis"] == 0 and node.inputs[1].dtype.itemsize >= 4:
        return node.inputs[0]
    return None


def _format_of(node: Node) -> Type | BlockFormat | None:
    is_matrix = node.op == "dequantize" and node.is_constant and node.ndim == node.inputs[0].ndim == 2
    return node.attrs["format"] if is_matrix else None
