"""Which constants the GPU's kernels read in the form in which the model has them."""

import numpy as np

from ggml_py.backends.vulkan import ggml_blocks
from ggml_py.backends.vulkan.block_matrices import BlockMatrix
from ggml_py.backends.vulkan.file_blocks import FileBlocks
from ggml_py.backends.vulkan.matvec import MOST_ROWS
from ggml_py.backends.vulkan.storage import UINT8
from ggml_py.backends.vulkan.tilings import MOST_THIN_ROWS
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.quantized import is_quantized_matrix
from ggml_py.compiler.simplify import unwidened
from ggml_py.core.enums import Type
from ggml_py.core.quantize import dtype_of
from ggml_py.ir import ops
from ggml_py.ir.blocks import BlockFormat
from ggml_py.ir.constants import derived
from ggml_py.ir.node import Node, constant
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import product

_SMALLEST_MATVEC = 1 << 12  # weights


def in_blocks(matrix: Node) -> bool:
    if is_quantized_matrix(matrix):
        return matrix.attrs["format"] in ggml_blocks.TYPES
    format = matrix.attrs.get("format") if matrix.op == "dequantize" and matrix.is_constant else None
    return isinstance(format, BlockFormat) and format.block % 8 == 0


def block_matrix(on: Lowering, matrix: Node) -> BlockMatrix:
    format, (rows, depth), data = matrix.attrs["format"], map(int, matrix.shape), matrix.inputs[0]
    meanings = format.table if isinstance(format, BlockFormat) else ggml_blocks.table_for(format)
    table = on.weights(constant(np.array(meanings, FLOAT32))) if meanings else None
    if isinstance(format, BlockFormat):
        return BlockMatrix(FileBlocks(format.bits, format.block, table, *map(on.weights, matrix.inputs)), depth)
    shape = rows, ggml_blocks.row_bytes(int(data.shape[1]))
    fields = derived(ggml_blocks.by_fields, [data], shape, UINT8, format.value, depth)
    return BlockMatrix(ggml_blocks.GgmlBlocks(format, depth, table, on.weights(fields)), depth)


def has_short_floats(matrix: Node) -> bool:
    """As `weights=` makes them."""
    return is_quantized_matrix(matrix) and matrix.attrs["format"] in (Type.F16, Type.BF16)


def as_stored(matrix: Node) -> Node:
    """In its own type, and as the same node as a table that it is tied to."""
    if has_short_floats(matrix):
        kind = matrix.attrs["format"]
        return derived(_viewed_as, matrix.inputs, matrix.shape, dtype_of(kind), kind.value)
    stored = unwidened(matrix)
    return ops.transpose(stored.inputs[0], stored.attrs["axes"]) if stored.op == "transpose" else stored


def _viewed_as(data: np.ndarray, type_number: int) -> np.ndarray:
    return data.view(dtype_of(Type(type_number)))


def rows_of(matmul: Node) -> Node:
    """Its second operand, with a row for each of the result's columns."""
    return ops.swap_last_axes(matmul.inputs[1])


def is_matvec(node: Node) -> bool:
    if node.op != "matmul" or node.dtype != FLOAT32 or not node.inputs[1].is_constant or node.inputs[1].ndim != 2:
        return False
    matrix, rows = rows_of(node), product(node.shape[:-1])
    if in_blocks(matrix):
        return rows <= MOST_ROWS
    return matrix.shape[1] % 8 == 0 and matrix.size >= _SMALLEST_MATVEC and rows <= MOST_THIN_ROWS


def is_batched_matvec(node: Node) -> bool:
    """Each of some matrices of weights has a few rows of its own, as the directions of a recurrent layer do."""
    x, w = node.inputs
    if node.dtype != FLOAT32 or not w.is_constant or w.ndim < 3 or not ops.same_shape(x.shape[:-2], w.shape[:-2]):
        return False
    is_large = w.shape[-2] % 8 == 0 and w.shape[-2] * w.shape[-1] >= _SMALLEST_MATVEC
    return is_large and x.shape[-2] <= MOST_ROWS


def are_twins(a: Node, b: Node) -> bool:
    """Whether one kernel can make both."""
    if not (is_matvec(a) and is_matvec(b) and a.inputs[0] is b.inputs[0]):
        return False
    first, second = rows_of(a), rows_of(b)
    return first.attrs.get("format") == second.attrs.get("format") and first.shape == second.shape
