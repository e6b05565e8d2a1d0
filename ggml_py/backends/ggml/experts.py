"""Matmuls with each token's own experts, in ggml."""

import math
from typing import Any

import numpy as np

from ggml_py.backends.ggml.blocks import parts_for
from ggml_py.backends.ggml.kernels import ExpertOperator, add_operator
from ggml_py.backends.ggml.quantized import add_parts, in_parts
from ggml_py.backends.ggml.transcoding import transcoded, type_for
from ggml_py.backends.numpy.kernels import add_in_numpy
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.quantized import is_quantized_matrix
from ggml_py.compiler.row_scaling import row_factors
from ggml_py.compiler.simplify import unwidened
from ggml_py.compiler.solid_blocks import solid_blocks
from ggml_py.compiler.views import new_view, reshaped
from ggml_py.core.enums import Type
from ggml_py.ir import ops
from ggml_py.ir.blocks import BlockFormat
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.reference import by_expert

_INT32 = np.dtype(np.int32)
_PLAIN_TYPES = {FLOAT32: Type.F32, np.dtype(np.float16): Type.F16}


def for_ggml(node: Node) -> Node:
    """ggml rounds the rows that meet narrow weights, so they are scaled into float16's range. Its ids have 32 bits."""
    (x, matrix, chosen), experts = node.inputs, node.attrs["experts"]
    stored, weight_factors, ids = unwidened(matrix), None, ops.cast(chosen, _INT32)
    if matrix.is_constant and isinstance(matrix.attrs.get("format"), BlockFormat):
        kind, parts = type_for(matrix), parts_for(matrix)
        if not (kind and solid_blocks(matrix).all() and (rows := transcoded(matrix, kind, parts))):
            return node
        stored, weight_factors = rows.inputs if rows.op == "multiply" else (rows, None)
    elif stored.dtype != np.float16:
        return ops.expert_matmul(x, matrix, ids, experts)
    factors = row_factors(x, ops.scalar(math.nan, FLOAT32))
    y = ops.expert_matmul(ops.elementwise("divide", x, factors), stored, ids, experts)
    if weight_factors:
        y = ops.elementwise("multiply", y, ops.take(ops.reshape(weight_factors, (experts, node.shape[2])), chosen, 0))
    return ops.elementwise("multiply", y, factors)


def add_expert_matmul(on: Lowering, node: Node) -> None:
    (x, matrix, chosen), experts, (tokens, count, columns) = node.inputs, node.attrs["experts"], node.shape
    if chosen.dtype != _INT32:  # its blocks have no twin in ggml
        operands = [on.view(x), on.view(chosen), *map(on.weights, matrix.inputs)]
        attrs = {"function": _decoding_each, "sizes": (matrix.attrs["format"], int(columns))}
        add_in_numpy(on, "host", attrs, operands, on.output(node))
        return
    is_quantized, width = is_quantized_matrix(matrix), int(matrix.shape[1])
    kind = matrix.attrs["format"] if is_quantized else _PLAIN_TYPES[matrix.dtype]
    weights = on.weights(matrix.inputs[0]) if is_quantized else on.dense(on.view(matrix))
    weights = reshaped(weights, (experts, columns, weights.shape[1]))
    rows, ids, out = on.dense(on.view(x)), on.dense(on.view(chosen)), on.output(node)
    operator, label = ExpertOperator("mul_mat_id", format=kind, width=width), kind.name.lower()
    if (parts := matrix.attrs.get("parts", 1)) == 1:
        add_operator(on, operator, [weights, rows, ids], out, label)
        return
    split = reshaped(in_parts(on, reshaped(rows, (tokens * x.shape[1], width)), parts), (parts * tokens, *x.shape[1:]))
    repeated = reshaped(on.dense(ids.broadcast((parts, tokens, count))), (parts * tokens, count))
    by_part = new_view(FLOAT32, (parts * tokens, count, columns))
    add_operator(on, operator, [weights, split, repeated], by_part, label)
    add_parts(on, by_part, parts, out)


def _decoding_each(x: np.ndarray, chosen: np.ndarray, *others: Any) -> np.ndarray:
    *operands, format, count = others
    return by_expert(x, chosen, count, lambda rows: format.decode(*(each[rows] for each in operands)))
