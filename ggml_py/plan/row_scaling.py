"""float32's range for products with quantised or float16 weights.

ggml rounds the other operand to float16, or to blocks of bytes with a float16 scale and sum. Each of its rows is
therefore divided by a power of two first, and the result's row multiplied by it. Bytes cannot hold infinity or NaN, so
the factor of a row that has one is NaN.

Those steps would slow decoding, whose products are brief. With few rows, a program instead keeps its operands side by
side and measures them at its end. If a row was out of range, the run is repeated in plain arithmetic, which scales.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ggml_py.core.enums import Type
from ggml_py.core.quantize import QUANTIZED_TYPES
from ggml_py.plan.quantized import Blocks, narrow_weights_of
from ggml_py.plan.rewriting import Rule, rewrite
from ggml_py.plan.simplify import FLOAT32
from ggml_py.trace import ops
from ggml_py.trace.node import Node, ancestors, emit
from ggml_py.trace.sizes import Shape, same, total

_LOWEST_MEAN_SQUARE = 2.0**-18  # of a row: below it, a block's scale keeps fewer than 8 bits in float16
_HIGHEST_SQUARES = 65_000**2 / 32  # of a row: below it, no 32 elements add up to more than float16 holds
_MOST_MEASURED = 1 << 23  # elements of all the operands: with more, scaling costs less than keeping them
_SHARE = 2.0**-9  # of a row's peak: its elements stay below 1,024, and a block's sum below float16's 65,504
_INT32, _EXPONENT_BITS = np.dtype(np.int32), 0x7F800000


class Measure(NamedTuple):
    squares: Node
    width: int

    def is_in_range(self, squares: np.ndarray) -> bool:
        """A row of zeros is not, since the squares of tiny numbers are zero too."""
        return all(_LOWEST_MEAN_SQUARE * self.width <= each <= _HIGHEST_SQUARES for each in squares.ravel().tolist())


class _Product(NamedTuple):
    rows: Node  # the weights, transposed
    type: Type
    scales: Node | None  # of their rows


def keep_in_range(
    outputs: Sequence[Node], frozen: Collection[Node], where: str, *, may_repeat: bool
) -> tuple[list[Node], list[Measure]]:
    """The outputs rewritten, and what else must be computed to know that they are right."""
    nodes = [node for node in ancestors(outputs, stop_at=lambda node: node.is_constant) if not node.is_constant]
    operands = dict.fromkeys(node.inputs[0] for node in nodes if node not in frozen and _rounding_product(node))
    if not operands and not any(node.op == "take" and _without_scales(node.inputs[0])[1] for node in nodes):
        return list(outputs), []
    is_small = may_repeat and total(x.size for x in operands) <= _MOST_MEASURED
    rules: list[Rule] = [_scaled_lookup, functools.partial(_scaled_product, scales_rows=not is_small)]
    matrices = _side_by_side(operands) if is_small else []
    new = rewrite([*outputs, *(_squares(x, where) for x in matrices)], rules, frozen)
    return new[: len(outputs)], [Measure(each, int(x.shape[1])) for each, x in zip(new[len(outputs) :], matrices)]


def _side_by_side(operands: Collection[Node]) -> list[Node]:
    """Matrices of all their rows. The nodes that compute them are joined as they are, so that nothing is copied."""
    alike: dict[tuple[int, Shape], list[Node]] = defaultdict(list)
    for x in operands:
        source = _in_same_order(x)
        alike[int(x.shape[-1]), source.shape].append(source)
    matrices = []
    for (width, (length, *rest)), sources in alike.items():
        joined = emit("concat", sources, (length * len(sources), *rest), sources[0].dtype, axis=0, in_place=True)
        matrices.append(ops.reshape(joined, (joined.size // width, width)))
    return matrices


def _squares(matrix: Node, where: str) -> Node:
    """Their sum for each row. The CPU is fastest at it as products, whose operands a GPU may keep in 16 bits."""
    if where == "gpu":
        return ops.reduce(ops.elementwise("multiply", matrix, matrix), "sum", (1,))
    rows = ops.reshape(matrix, (matrix.shape[0], 1, matrix.shape[1]))
    return ops.matmul(rows, ops.swap_last_axes(rows))


def _in_same_order(x: Node) -> Node:
    """Without the moves that leave its elements in their order."""
    while x.op in ("reshape", "transpose") and x.inputs[0].ndim:
        moved = [axis for axis in x.attrs.get("axes", ()) if not same(x.inputs[0].shape[axis], 1)]
        if moved != sorted(moved):
            break
        (x,) = x.inputs
    return x


def _rounding_product(node: Node) -> _Product | None:
    if node.op != "matmul" or not node.inputs[1].is_constant:
        return None
    rows, scales = _without_scales(ops.swap_last_axes(node.inputs[1]))
    blocks = rows.attrs.get("function")
    return _Product(rows, blocks.type, scales) if isinstance(blocks, Blocks) and blocks.type != Type.BF16 else None


def _scaled_product(node: Node, *, scales_rows: bool) -> Node | None:
    if not (product := _rounding_product(node)):
        return None
    x, (rows, kind, weight_scales) = node.inputs[0], product
    factors = _factors(x, kind) if scales_rows else None
    y = ops.matmul(ops.elementwise("divide", x, factors) if factors else x, ops.swap_last_axes(rows))
    if weight_scales:  # first, since huge activations may meet tiny weights
        y = ops.elementwise("multiply", y, ops.reshape(weight_scales, rows.shape[:1]))
    return ops.elementwise("multiply", y, factors) if factors else y


def _factors(x: Node, kind: Type) -> Node:
    """A column of powers of two."""

    def number(value: float) -> Node:
        return ops.scalar(value, FLOAT32)

    peak = ops.reduce(ops.elementwise("abs", x), "max", (x.ndim - 1,))
    exponent = ops.elementwise("bitwise_and", ops.bitcast(peak, _INT32), ops.scalar(_EXPONENT_BITS, _INT32))
    power = ops.elementwise("maximum", ops.bitcast(exponent, FLOAT32), number(2.0**-126 / _SHARE))
    is_finite = ops.elementwise("less", peak, number(math.inf))
    otherwise = number(math.nan if kind in QUANTIZED_TYPES else 2.0**120)
    return ops.elementwise("where", is_finite, ops.elementwise("multiply", power, number(_SHARE)), otherwise)


def _scaled_lookup(node: Node) -> Node | None:
    if node.op != "take" or node.attrs["axis"] != 0:
        return None
    (rows, scales), ids = _without_scales(node.inputs[0]), node.inputs[1]
    if scales and narrow_weights_of(picked := ops.take(rows, ids, 0)):
        return ops.elementwise("multiply", picked, ops.take(scales, ids, 0))
    return None


def _without_scales(matrix: Node) -> tuple[Node, Node | None]:
    """The loader gives weights beyond a type's range as a narrow matrix times a number for each of its rows."""
    is_turned = matrix.op == "transpose"
    product = matrix.inputs[0] if is_turned else matrix
    if product.op != "multiply" or not product.is_constant or any(each.ndim != 2 for each in product.inputs):
        return matrix, None
    rows, scales = map(ops.swap_last_axes, product.inputs) if is_turned else product.inputs
    is_narrow = isinstance(rows.attrs.get("function"), Blocks) and ops.same_shape(rows.shape, matrix.shape)
    return (rows, scales) if is_narrow and ops.same_shape(scales.shape, (rows.shape[0], 1)) else (matrix, None)
