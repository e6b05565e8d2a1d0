"""Matmuls with, and lookups in, quantised weights: ggml's own operators."""

from typing import NamedTuple

import numpy as np

from ggml_py.backends.ggml.kernels import Converting, Operator, QuantizedOperator, add_operator
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.quantized import quantized_weights_of
from ggml_py.compiler.views import View, new_view, reshaped
from ggml_py.core.enums import Type
from ggml_py.ir.node import Node, constant
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import product
from ggml_py.raw import lib

_GAIN = 128.0  # of what rounding to bytes loses, so that its scales keep all their bits in float16
Splits = dict[tuple[View, int], View]  # by the operand and its number of parts


class Interleaved(NamedTuple):
    """A layout of weights: with their rows interleaved, if ggml has faster kernels for that on this processor."""

    format: Type
    width: int


def add_quantized(on: Lowering, node: Node, out: View, splits: Splits) -> None:
    """For a node that has quantised weights. `out` is dense. `splits` has the operands that were split before."""
    matrix, multiplies = quantized_weights_of(node), node.op == "matmul"
    assert matrix
    format, width, rows = matrix.attrs["format"], int(matrix.shape[1]), product(node.shape[:-1])
    source = node.inputs[0] if multiplies else node.inputs[1]
    operand = on.view(source)
    if not (operand.dtype == source.dtype and operand.is_dense()):
        operand, scattered = new_view(source.dtype, source.shape), operand
        on.copy(scattered, operand)
    weights = on.weights(matrix.inputs[0], Interleaved(format, width) if multiplies else None)
    operand = reshaped(operand, (rows, source.shape[-1]) if multiplies else (rows,))
    operator = QuantizedOperator("mul_mat" if multiplies else "get_rows", format=format, width=width)
    out = reshaped(out, (rows, node.shape[-1]))
    if (parts := matrix.attrs.get("parts", 1)) == 1:
        add_operator(on, operator, [weights, operand], out, format.name.lower())
        return
    if (operand, parts) not in splits:
        splits[operand, parts] = in_parts(on, operand, parts)
    by_part = new_view(FLOAT32, (parts * rows, node.shape[-1]))
    add_operator(on, operator, [weights, splits[operand, parts]], by_part, format.name.lower())
    add_parts(on, by_part, parts, out)


def add_parts(on: Lowering, by_part: View, parts: int, out: View) -> None:
    """The results for an operand's parts, as one."""
    shares = on.weights(constant(_GAIN ** -np.arange(parts, dtype=FLOAT32)[:, None]))
    add_operator(on, Operator("out_prod"), [reshaped(by_part, (parts, out.size)), shares], reshaped(out, (1, out.size)))


def in_parts(on: Lowering, x: View, count: int) -> View:
    """Its rows as ggml will round them; then what that loses, amplified and rounded in turn; and so on."""
    rows, width = x.shape
    length = lib.ggml_blck_size(Type.Q8_0)
    by_block = x.size // length, length
    parts = new_view(FLOAT32, (count * rows, width))
    for at in range(1, count):
        blocks = new_view(np.dtype(np.int8), (by_block[0], lib.ggml_type_size(Type.Q8_0)))
        rounded, rest = (parts.slice_axis(0, each * rows, rows) for each in (at - 1, at))
        add_operator(on, Converting("cpy"), [reshaped(x, by_block)], blocks)
        add_operator(on, Converting("cpy"), [blocks], reshaped(rounded, by_block))
        add_operator(on, Operator("sub"), [x, rounded], lost := new_view(FLOAT32, x.shape))
        x = rest if at == count - 1 else new_view(FLOAT32, x.shape)
        add_operator(on, Operator("scale", (_GAIN,)), [lost], x)
    return parts
