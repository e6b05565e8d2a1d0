"""Matmuls with, and lookups in, a matrix in blocks. Which kernel reads it depends on what may be rounded."""

import numpy as np

from ggml_py.backends.ggml.kernels import Operator, add_operator
from ggml_py.backends.ggml.transcoding import offsets_of, transcoded, type_for, without_zero_points
from ggml_py.backends.numpy.kernels import add_in_numpy
from ggml_py.backends.onednn.library import Library
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.modes import Mode
from ggml_py.compiler.quantized import FEW_ROWS, block_weights_of
from ggml_py.compiler.solid_blocks import ignores_an_element
from ggml_py.compiler.views import View, new_view, reshaped
from ggml_py.core.enums import Type
from ggml_py.ir import ops
from ggml_py.ir.node import Node, constant
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import product

MOST_IN_THREE_PARTS = 8  # rows
_MOST_WITHOUT_VNNI = 128  # rows for ggml's best kernel
_LARGEST_PIECE = 1 << 18  # weights that are decoded at once, and so stay in cache


def ggml_blocks(node: Node, *, mode: Mode, library: Library | None) -> Node | None:
    """Gives a matmul to ggml's kernels. They round the operand to 8 bits, so it may have to go in several parts."""
    if node.op != "matmul" or not (matrix := block_weights_of(node)):
        return None
    x, parts, centred = node.inputs[0], parts_for(matrix), without_zero_points(matrix)
    if (parts > 1 and mode >= Mode.SAFE) or not (kind := type_for(centred)):
        return None
    if (most := _most_rows(parts, kind, library)) and product(node.shape[:-1]) > most:
        return None
    # A large value that the weights ignore would cost the others in its block their accuracy.
    if (parts > 1 and ignores_an_element(matrix)) or not (rows := transcoded(centred, kind, parts)):
        return None
    y = ops.matmul(x, ops.swap_last_axes(rows))
    return y if centred is matrix else ops.elementwise("add", y, _share_of_zero_points(x, matrix))


def _share_of_zero_points(x: Node, matrix: Node) -> Node:
    block, offsets = matrix.attrs["format"].block, offsets_of(matrix)
    sums = ops.matmul(ops.reshape(x, (x.size // block, block)), constant(np.ones((block, 1), FLOAT32)))
    return ops.matmul(ops.reshape(sums, (*x.shape[:-1], offsets.shape[1])), ops.swap_last_axes(offsets))


def _most_rows(parts: int, kind: Type, library: Library | None) -> int | None:
    """With more, it is faster to decode the weights. None if it never is."""
    if parts == 3:
        return MOST_IN_THREE_PARTS
    if not library:
        return None
    if parts > 1 or kind != Type.Q4_0 or library.has_bfloat16:
        return FEW_ROWS
    return None if library.has_vnni else _MOST_WITHOUT_VNNI


def parts_for(matrix: Node) -> int:
    """Each has 8 bits."""
    return 1 if matrix.attrs["is_coarse"] else 2 if matrix.attrs["is_half"] else 3


def add_in_blocks(on: Lowering, node: Node, matrix: Node) -> None:
    """numpy decodes the rows that are looked up, or all of them, a piece at a time."""
    operands, rows = [on.weights(each) for each in matrix.inputs], product(node.shape[:-1])
    out = reshaped(on.output(node), (rows, node.shape[-1]))
    if node.op == "take":
        ids = reshaped(on.dense(on.view(node.inputs[1])), (rows,))
        picked = [new_view(each.dtype, (rows, each.shape[1])) for each in operands]
        for whole, part in zip(operands, picked):
            add_in_numpy(on, "take", {"axis": 0}, [whole, ids], part)
        _add_decoding(on, matrix, picked, out)
        return
    count, width = map(int, matrix.shape)
    x, step = reshaped(on.dense(on.view(node.inputs[0])), (rows, width)), max(_LARGEST_PIECE // width // 16, 1) * 16
    for start in range(0, count, step):
        piece = new_view(FLOAT32, (length := min(step, count - start), width))
        _add_decoding(on, matrix, [each.slice_axis(0, start, length) for each in operands], piece)
        add_operator(on, Operator("mul_mat"), [piece, x], out.slice_axis(1, start, length))


def _add_decoding(on: Lowering, matrix: Node, operands: list[View], out: View) -> None:
    add_in_numpy(on, "dequantize", {"format": matrix.attrs["format"], "shape": out.shape}, operands, out)
