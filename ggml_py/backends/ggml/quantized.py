"""Matmuls with, and lookups in, quantised weights: ggml's own operators, on any device."""

from typing import NamedTuple

from ggml_py.backends.ggml.kernels import QuantizedOperator, add_operator
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.quantized import quantized_weights_of
from ggml_py.compiler.views import View, new_view, reshaped
from ggml_py.core.enums import Type
from ggml_py.ir.node import Node
from ggml_py.ir.sizes import divides, product

_ALIGNMENT = 64  # elements: no Vulkan device needs an operand to start at a multiple of more than 256 bytes


class Interleaved(NamedTuple):
    """A layout of weights: with their rows interleaved, if ggml has faster kernels for that on this processor."""

    format: Type
    width: int


def add_quantized(on: Lowering, node: Node, out: View, *, interleaves: bool = False) -> None:
    """For a node that has quantised weights. `out` is dense."""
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
    add_operator(on, operator, [weights, operand], reshaped(out, (rows, node.shape[-1])), format.name.lower())
