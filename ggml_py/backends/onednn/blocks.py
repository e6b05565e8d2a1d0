"""Matmuls with a matrix in blocks or in float16, which oneDNN reads row by row and decodes a tile at a time."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ggml_py.backends.calls import UNCHECKED, Calls, Prepare, row
from ggml_py.backends.ggml.blocks import MOST_IN_THREE_PARTS
from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.layouts import Layout, dense_layout
from ggml_py.backends.onednn.openmp import function_address
from ggml_py.backends.onednn.post_ops import PostOp, suited_to
from ggml_py.backends.onednn.primitive_lowering import PrimitiveLowering
from ggml_py.backends.onednn.primitives import Descriptor, Quantization
from ggml_py.compiler.quantized import FEW_ROWS
from ggml_py.compiler.views import View, new_view
from ggml_py.core.weight_memory import let_go_of_pages, letting_go_of_pages
from ggml_py.deferred import ml_dtypes
from ggml_py.ir import ops
from ggml_py.ir.blocks import BlockFormat
from ggml_py.ir.constants import derived, row_major
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import hint, product
from ggml_py.ir.values import constant_value

_UINT8 = np.dtype(np.uint8)


def add_block_matmul(on: PrimitiveLowering, node: Node, matrix: Node, post_ops: Sequence[PostOp]) -> int | None:
    """Add its dispatch, and say how many of the post-ops that took in. None if oneDNN has no kernel."""
    format: BlockFormat = matrix.attrs["format"]
    (levels, scales, *zeros), depth = matrix.inputs, matrix.shape[1]
    if format.table or format.bits == 2 or depth % format.block or any(each.dtype != _UINT8 for each in zeros):
        return None
    rounds = matrix.attrs["is_coarse"] and on.takes_risks and on.primitives.team.library.has_bfloat16
    source = on.converted(on.view(node.inputs[0]), np.dtype(ml_dtypes.bfloat16) if rounds else FLOAT32, None)
    numbers = [
        derived(_by_block, [scales], scales.shape[::-1], FLOAT32),
        derived(_by_block, zeros, scales.shape[::-1], _UINT8) if zeros else ops.scalar(format.middle, _UINT8),
    ]
    quantization = Quantization(format.block, *(dense_layout(each.dtype, each.shape or (1,)) for each in numbers))
    reads = [source, *map(on.weights, (levels, *numbers))]

    dtype = np.dtype(ml_dtypes.uint4) if format.bits == 4 else _UINT8
    taken = _add_matmul(on, node, reads, dtype, post_ops, quantization)
    if taken is not None and hint(product(node.shape[:-1])) > MOST_IN_THREE_PARTS:
        _add_letting_go(on, levels, reads[1])
    return taken


def add_half_matmul(on: PrimitiveLowering, node: Node, post_ops: Sequence[PostOp]) -> int | None:
    """The same for float16 weights. ggml is the faster for a few rows, and reads the same copy."""
    if hint(product(node.shape[:-1])) <= FEW_ROWS:
        return None
    reads = [on.converted(on.view(node.inputs[0]), FLOAT32, None), on.weights(ops.swap_last_axes(node.inputs[1]))]
    return _add_matmul(on, node, reads, reads[1].dtype, post_ops)


def _add_matmul(
    on: PrimitiveLowering,
    node: Node,
    reads: list[View],
    dtype: np.dtype,
    post_ops: Sequence[PostOp],
    quantization: Quantization | None = None,
) -> int | None:
    rows, (depth, count) = product(node.shape[:-1]), node.inputs[1].shape
    weights = Layout(dtype, (depth, count), (1, depth))
    operands = (dnnl.DST, dnnl.SRC, dnnl.WEIGHTS, dnnl.WEIGHT_SCALES, dnnl.WEIGHT_ZERO_POINTS)[: 1 + len(reads)]

    def add(taken: list[PostOp]) -> bool:
        out = new_view(taken[-1].last.dtype if taken else FLOAT32, node.shape)
        result = dense_layout(out.dtype, (rows, count))
        entries, more_reads = on.describe(taken, out, result)
        arguments = dense_layout(reads[0].dtype, (rows, depth)), weights, None, result
        descriptor = Descriptor("matmul", arguments, operands, entries, quantization=quantization)
        return on.finish(node, taken, descriptor, reads + more_reads, out)

    suited = suited_to(node.ndim - 1, post_ops)
    if not on.primitives.team.library.has_avx512:  # an activation inside takes several times as long as on its own
        suited = list(itertools.takewhile(lambda each: each.operand, suited))
    return len(suited) if add(suited) else 0 if suited and add([]) else None


def _by_block(numbers: np.ndarray) -> np.ndarray:
    turned = row_major(numbers.T)
    let_go_of_pages(numbers)
    return turned


def _add_letting_go(on: PrimitiveLowering, levels: Node, view: View) -> None:
    """Decoding reads ggml's copy. So that the process holds only one, a mapped file's pages are let go after use."""
    stored = levels.inputs[0] if levels.op == "reshape" else levels
    if stored.value is not None and letting_go_of_pages(stored.value):
        on.add(LetGo(levels), [], view, "let go of pages")


@dataclass(frozen=True)
class LetGo:
    weights: Node
    sizes: tuple[()] = ()

    def bind(self, *_: object) -> Prepare:
        """A saved plan may meet the same weights in other memory."""
        call = letting_go_of_pages(value := constant_value(self.weights))
        rows = row(function_address(call[0]), UNCHECKED, *call[1:], 0) if call else b""
        return lambda *_: Calls(rows, value)
