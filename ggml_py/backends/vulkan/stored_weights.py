"""Which constants the GPU's kernels read in the form in which the model has them."""

from ggml_py.backends.vulkan.matvec import MOST_ROWS
from ggml_py.backends.vulkan.tilings import MOST_THIN_ROWS
from ggml_py.compiler.quantized import quantized_weights_of
from ggml_py.ir import ops
from ggml_py.ir.blocks import BlockFormat
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import product

_SMALLEST_MATVEC = 1 << 12  # weights


def in_blocks(matrix: Node) -> bool:
    format = matrix.attrs.get("format") if matrix.op == "dequantize" and matrix.is_constant else None
    return isinstance(format, BlockFormat) and format.block % 8 == 0


def rows_of(matmul: Node) -> Node:
    """Its second operand, with a row for each of the result's columns."""
    return ops.swap_last_axes(matmul.inputs[1])


def is_matvec(node: Node) -> bool:
    if node.op != "matmul" or node.dtype != FLOAT32 or not node.inputs[1].is_constant or node.inputs[1].ndim != 2:
        return False
    matrix, rows = rows_of(node), product(node.shape[:-1])
    if in_blocks(matrix):
        return rows <= MOST_ROWS
    is_large = matrix.shape[1] % 8 == 0 and matrix.size >= _SMALLEST_MATVEC
    return is_large and not quantized_weights_of(node) and rows <= MOST_THIN_ROWS


def are_twins(a: Node, b: Node) -> bool:
    """Whether one kernel can make both."""
    if not (is_matvec(a) and is_matvec(b) and a.inputs[0] is b.inputs[0]):
        return False
    first, second = rows_of(a), rows_of(b)
    return first.attrs.get("format") == second.attrs.get("format") and first.shape == second.shape
