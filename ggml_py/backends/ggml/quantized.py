"""Matmuls with, and lookups in, quantised weights: ggml's own operators, on any device."""

from typing import NamedTuple

import numpy as np

from ggml_py.backends.ggml.kernels import Converting, Operator, QuantizedOperator, add_operator
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.quantized import quantized_weights_of
from ggml_py.compiler.views import View, new_view, reshaped
from ggml_py.core.enums import Type
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import divides, product
from ggml_py.raw import lib

_ALIGNMENT = 64  # elements: no Vulkan device needs an operand to start at a multiple of more than 256 bytes
_GAIN = 128.0  # of what rounding to bytes loses, so that its scales keep all their bits in float16


class Interleaved(NamedTuple):
    """A layout of weights: with their rows interleaved, if ggml has faster kernels for that on this processor."""

    format: Type
    width: int


def add_quantized(
    on: Lowering, node: Node, out: View, *, interleaves: bool = False, two_parts: dict[View, View] | None = None
) -> None:
    """For a node that has quantised weights. `out` is dense. `two_parts` has the operands that were split before."""
    matrix, multiplies = quantized_weights_of(node), node.op == "matmul"
    assert matrix
    format, width, rows = matrix.attrs["format"], int(matrix.shape[1]), product(node.shape[:-1])
    source = node.inputs[0] if multiplies else node.inputs[1]
    operand = on.view(source)
    if not (operand.dtype == source.dtype and divides(_ALIGNMENT, operand.offset) and operand.is_dense()):
        operand, scattered = new_view(source.dtype, source.shape), operand
        on.copy(scattered, operand)
    weights = on.weights(matrix.inputs[0], Interleaved(format, width) if multiplies and interleaves else None)
    operand = reshaped(operand, (rows, source.shape[-1]) if multiplies else (rows,))
    operator = QuantizedOperator("mul_mat" if multiplies else "get_rows", format=format, width=width)
    out = reshaped(out, (rows, node.shape[-1]))
    if two_parts is None or not matrix.attrs.get("in_two_parts"):
        add_operator(on, operator, [weights, operand], out, format.name.lower())
        return
    if operand not in two_parts:
        two_parts[operand] = _in_two_parts(on, operand)
    both, rest = new_view(FLOAT32, (2 * rows, node.shape[-1])), new_view(FLOAT32, out.shape)
    add_operator(on, operator, [weights, two_parts[operand]], both, format.name.lower())
    add_operator(on, Operator("scale", (1 / _GAIN,)), [both.slice_axis(0, rows, rows)], rest)
    add_operator(on, Operator("add"), [both.slice_axis(0, 0, rows), rest], out)


def _in_two_parts(on: Lowering, x: View) -> View:
    """Its rows as ggml will round them, and then what that loses."""
    rows, width = x.shape
    length = lib.ggml_blck_size(Type.Q8_0)
    by_block = x.size // length, length
    blocks = new_view(np.dtype(np.int8), (by_block[0], lib.ggml_type_size(Type.Q8_0)))
    both, lost = new_view(FLOAT32, (2 * rows, width)), new_view(FLOAT32, x.shape)
    rounded = both.slice_axis(0, 0, rows)
    add_operator(on, Converting("cpy"), [reshaped(x, by_block)], blocks)
    add_operator(on, Converting("cpy"), [blocks], reshaped(rounded, by_block))
    add_operator(on, Operator("sub"), [x, rounded], lost)
    add_operator(on, Operator("scale", (_GAIN,)), [lost], both.slice_axis(0, rows, rows))
    return both
