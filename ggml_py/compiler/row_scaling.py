"""float32's range for matmuls with quantised or float16 weights.

ggml rounds the other operand to float16, or to blocks of bytes with a float16 scale and sum. So a block of it can be
too loud, or so quiet that it is lost. A run that one of these ways fails is repeated in the next:

1. As it is. The program keeps its operands side by side, and measures their blocks at its end.
2. Each row is divided by a power of two first, and the result's row multiplied by it. Those steps would slow decoding,
   whose matmuls are brief. Bytes cannot hold infinity or NaN, so the factor of a row that has one is NaN.
3. In float32, for weights that may ignore a row's loud blocks and so depend on those that no factor can save.

The GPU's kernels have no such limit. For them, this module scales rows only where the weights were scaled, as the
loader does to those beyond float16's range.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ggml_py.compiler.checks import QUIET, RangeCheck
from ggml_py.compiler.modes import Mode
from ggml_py.compiler.passes import Pass
from ggml_py.compiler.quantized import is_quantized_matrix, quantized_weights_of
from ggml_py.compiler.rewriting import in_same_order
from ggml_py.compiler.solid_blocks import BLOCK, block_starts, solid_blocks
from ggml_py.core.enums import Type
from ggml_py.core.quantize import QUANTIZED_TYPES
from ggml_py.ir import ops
from ggml_py.ir.node import Node, constant, emit
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import Shape, total

# Sums of a block's absolute values.
_TOO_LOUD = 65_000  # for the block's sum in float16
_QUIET_BY_PARTS = {1: QUIET, 2: 0.0, 3: QUIET / 64}  # two parts serve float16, and keep its normal range
_MOST_MEASURED = 1 << 23  # elements of all the operands: with more, scaling costs less than keeping them
_SHARE = 2.0**-9  # of a row's peak: its elements stay below 1,024, and a block's sum below float16's 65,504
_INT32, _EXPONENT_BITS = np.dtype(np.int32), 0x7F800000
_LARGEST_PIECE = 1 << 22  # weights that are decoded at once


class _Weights(NamedTuple):
    rows: Node  # a quantised matrix, with a row for each output
    scales: Node | None  # of those rows


class _Needs(NamedTuple):
    """Of an operand, by all the weights that it meets."""

    solid: np.ndarray  # its blocks that none of them prunes
    quiet: float  # a block's sum, below which it loses bits


Checked = tuple[Node, RangeCheck]  # with the sums that it looks at


def keeping_in_range(
    nodes: Sequence[Node], frozen: Collection[Node], where: str, mode: Mode
) -> tuple[list[Pass], list[Checked]]:
    """The passes, and what else must be computed to know that the results are right."""
    nodes = [node for node in nodes if not node.is_constant]
    needs: dict[Node, _Needs] = {}
    rounding = [
        (node.inputs[0], each.rows) for node in nodes if node not in frozen and (each := _rounding_weights(node))
    ]
    if not rounding and not any(node.op == "take" and _without_scales(node.inputs[0])[1] for node in nodes):
        return [], []
    if where == "gpu":
        return [Pass("scaled_lookup", _scaled_lookup), Pass("scaled_matmul", _matmul_with_scaled_weights)], []
    for x, rows in rounding:
        own = _Needs(solid_blocks(rows), _QUIET_BY_PARTS[rows.attrs.get("parts", 1)])
        known = needs.get(x, own)
        needs[x] = _Needs(own.solid & known.solid, max(own.quiet, known.quiet))
    is_small = mode < Mode.SAFE and total(x.size for x in needs) <= _MOST_MEASURED
    passes = [
        Pass("scaled_lookup", _scaled_lookup),
        Pass("scaled_matmul", functools.partial(_scaled_matmul, scales_rows=not is_small)),
    ]
    if mode == Mode.DEQUANTIZED:
        return [Pass("dequantized_matmul", _dequantized_matmul), *passes], []
    if is_small:
        return passes, _side_by_side(needs)
    # A scaled row has a loud block, which is enough if all are solid.
    return passes, [_scaled_check(x, each.solid) for x, each in needs.items() if not each.solid.all()]


def _side_by_side(needs: dict[Node, _Needs]) -> list[Checked]:
    """The nodes that compute the operands are joined as they are, so that nothing is copied."""
    alike: dict[tuple[int, Shape, float], list[Node]] = defaultdict(list)
    for x in needs:
        alike[int(x.shape[-1]), in_same_order(x).shape, needs[x].quiet].append(x)
    checks = []
    for (width, (length, *rest), quiet), operands in alike.items():
        sources = [in_same_order(x) for x in operands]
        joined = emit("concat", sources, (length * len(sources), *rest), sources[0].dtype, axis=0, in_place=True)
        sums = _block_sums(joined, width)
        blocks = np.array([needs[x].solid for x in operands])[:, None]
        checks.append((sums, RangeCheck(blocks, quiet, _TOO_LOUD, Mode.SAFE)))
    return checks


def _scaled_check(x: Node, solid: np.ndarray) -> Checked:
    sums = _block_sums(x, int(x.shape[-1]))
    scaled = ops.elementwise("divide", sums, ops.reshape(row_factors(x, _number(1)), (sums.shape[0], 1)))
    nonzero = ops.elementwise("maximum", scaled, _number(QUIET / 2))  # the quotient may have underflowed
    sums = ops.elementwise("where", ops.elementwise("less", _number(0), sums), nonzero, _number(0))
    return sums, RangeCheck(solid[None, None], QUIET, math.inf, Mode.DEQUANTIZED)


def _block_sums(x: Node, width: int) -> Node:
    """[rows, blocks]. The CPU is fastest at it as a matmul."""
    rows, length, starts = x.size // width, min(width, BLOCK), block_starts(width)
    sizes = ops.reshape(ops.elementwise("abs", x), (rows, width))
    if width % length:
        sizes = ops.concat(
            [ops.slice_axis(sizes, 1, 0, starts[-2] + length), ops.slice_axis(sizes, 1, starts[-1], length)], 1
        )
    blocks = ops.reshape(sizes, (rows * len(starts), length))
    sums = ops.matmul(blocks, constant(np.ones((length, 1), FLOAT32)))
    return ops.reshape(sums, (rows, len(starts)))


def _rounding_weights(node: Node) -> _Weights | None:
    """Those of a matmul that rounds its other operand."""
    if node.op != "matmul" or not node.inputs[1].is_constant:
        return None
    rows, scales = _without_scales(ops.swap_last_axes(node.inputs[1]))
    return _Weights(rows, scales) if is_quantized_matrix(rows) and rows.attrs["format"] != Type.BF16 else None


def _scaled_matmul(node: Node, *, scales_rows: bool) -> Node | None:
    if not (weights := _rounding_weights(node)):
        return None
    x, (rows, weight_scales) = node.inputs[0], weights
    if_not_finite = math.nan if rows.attrs["format"] in QUANTIZED_TYPES else 2.0**120
    factors = row_factors(x, _number(if_not_finite)) if scales_rows else None
    y = ops.matmul(ops.elementwise("divide", x, factors) if factors else x, ops.swap_last_axes(rows))
    if weight_scales:  # first, since huge activations may meet tiny weights
        y = ops.elementwise("multiply", y, ops.reshape(weight_scales, rows.shape[:1]))
    return ops.elementwise("multiply", y, factors) if factors else y


def _matmul_with_scaled_weights(node: Node) -> Node | None:
    weights = _rounding_weights(node)
    return _scaled_matmul(node, scales_rows=True) if weights and weights.scales else None


def _dequantized_matmul(node: Node) -> Node | None:
    if not (weights := _rounding_weights(node)) or solid_blocks(weights.rows).all():
        return None
    count, width = map(int, weights.rows.shape)
    parts = []
    for ids in np.array_split(np.arange(count, dtype=_INT32), min(count, math.ceil(count * width / _LARGEST_PIECE))):
        # Marked so that it is not folded into a constant.
        piece = emit("take", (weights.rows, constant(ids)), (len(ids), width), FLOAT32, axis=0, varies=True)
        if weights.scales:
            piece = ops.elementwise("multiply", piece, ops.take(weights.scales, constant(ids), 0))
        parts.append(ops.matmul(node.inputs[0], ops.swap_last_axes(piece)))
    return ops.concat(parts, node.ndim - 1)


def _number(value: float) -> Node:
    return ops.scalar(value, FLOAT32)


def row_factors(x: Node, otherwise: Node) -> Node:
    """A column of powers of two, and `otherwise` for a row that is not finite."""
    peak = ops.reduce(ops.elementwise("abs", x), "max", (x.ndim - 1,))
    exponent = ops.elementwise("bitwise_and", ops.bitcast(peak, _INT32), ops.scalar(_EXPONENT_BITS, _INT32))
    power = ops.elementwise("maximum", ops.bitcast(exponent, FLOAT32), _number(2.0**-126 / _SHARE))
    is_finite = ops.elementwise("less", peak, _number(math.inf))
    return ops.elementwise("where", is_finite, ops.elementwise("multiply", power, _number(_SHARE)), otherwise)


def _scaled_lookup(node: Node) -> Node | None:
    if node.op != "take" or node.attrs["axis"] != 0:
        return None
    (rows, scales), ids = _without_scales(node.inputs[0]), node.inputs[1]
    if scales and quantized_weights_of(picked := ops.take(rows, ids, 0)):
        return ops.elementwise("multiply", picked, ops.take(scales, ids, 0))
    return None


def _without_scales(matrix: Node) -> tuple[Node, Node | None]:
    """The loader gives weights beyond a type's range as a quantised matrix times a number for each of its rows."""
    is_turned = matrix.op == "transpose"
    product = matrix.inputs[0] if is_turned else matrix
    if product.op != "multiply" or not product.is_constant or any(each.ndim != 2 for each in product.inputs):
        return matrix, None
    rows, scales = map(ops.swap_last_axes, product.inputs) if is_turned else product.inputs
    is_quantized = is_quantized_matrix(rows) and ops.same_shape(rows.shape, matrix.shape)
    return (rows, scales) if is_quantized and ops.same_shape(scales.shape, (rows.shape[0], 1)) else (matrix, None)
