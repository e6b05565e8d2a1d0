"""Elementwise nodes as oneDNN's post-ops, which a primitive applies to its result before storing it.

oneDNN's own relu, clip, minimum and maximum lose NaN, as does the scalar sigmoid that it uses after convolutions of odd
shapes. With AVX-512 its GELU makes NaN of infinity. Those are `risky`: their dispatch is watched, and a run that met
such a value is repeated without them.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ggml_py.backends.onednn.library import BINARY, Library
from ggml_py.compiler.fusion import Operation
from ggml_py.compiler.rewriting import either_order, scalar_value
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.primitives import ELEMENTWISE
from ggml_py.ir.sizes import same

MAX_POST_OPS = 15  # each is up to two of oneDNN's, and it takes 32
_UNARY = {name: (name, 0.0, 0.0) for name in ("tanh", "abs", "sqrt", "sigmoid", "gelu", "gelu_tanh", "round")}
_UNARY |= {"silu": ("swish", 1.0, 0.0), "negative": ("linear", -1.0, -0.0)}
_RELU = (("elu", 0.0, 0.0), ("abs", 0.0, 0.0))  # the first leaves -0 for what is negative


class PostOp(Operation):
    """The last of `nodes` as a function of `source`: some eltwise steps, or a binary one with an `operand`."""

    def __init__(
        self,
        name: str,
        source: Node,
        nodes: tuple[Node, ...],
        eltwise: tuple[tuple[str, float, float], ...] = (),  # algorithm, alpha and beta
        operand: Node | None = None,  # always read from memory
        risky: bool = False,
    ) -> None:
        super().__init__(nodes, (source,))
        self.name, self.source, self.last = name, source, nodes[-1]
        self.eltwise, self.operand, self.risky = eltwise, operand, risky

    def suits(self, channels: int) -> bool:
        """A post-op's operand is one number, a number for each channel, or as large as the result."""
        return self.operand is None or is_per_channel(self.operand, self.last, channels) or self.is_residual

    @property
    def is_residual(self) -> bool:
        return self.operand is not None and same(self.operand.size, self.last.size) and not same(self.last.size, 1)


def is_per_channel(operand: Node, result: Node, channels: int) -> bool:
    return all(same(size, 1) or axis == channels for axis, size in enumerate(operand.shape, result.ndim - operand.ndim))


def _with_number(node: Node, op: str) -> tuple[Node, float] | None:
    pairs = ((x, scalar_value(other)) for x, other in either_order(node, op))
    return next(((x, number) for x, number in pairs if number is not None and math.isfinite(number)), None)


def _hard_swish(node: Node) -> PostOp | None:
    """x · clip(alpha · x + beta, 0, 1)."""
    for x, gate in either_order(node, "multiply"):
        nodes, numbers = [node], []
        for op in ("minimum", "maximum", "add", "multiply"):
            if found := _with_number(gate, op):
                nodes.insert(0, gate)
                gate = found[0]
                numbers.append(found[1])
        if gate is x and len(numbers) == 4 and numbers[:2] == [1, 0]:
            return PostOp("hardswish", x, tuple(nodes), (("hardswish", numbers[3], numbers[2]),))
    return None


def _leaky_relu(node: Node) -> PostOp | None:
    if node.op != "where":
        return None
    negative, scaled, x = node.inputs
    found = _with_number(scaled, "multiply")
    tests_sign = negative.op == "less" and negative.inputs[0] is x and scalar_value(negative.inputs[1]) == 0
    if tests_sign and found and found[0] is x and found[1]:
        return PostOp("leaky_relu", x, (negative, scaled, node), (("relu", found[1], 0.0),))
    return None


def _saturation(node: Node) -> PostOp | None:
    """Rounded levels as bytes, with the lowest for NaN. The store converts."""
    if node.op != "cast" or node.dtype not in (np.uint8, np.int8):
        return None
    if node.attrs.get("exact"):
        return PostOp("cast", node.inputs[0], (node,))
    if (choice := node.inputs[0]).op != "where":
        return None
    (above, capped, lowest), low, high = choice.inputs, float(np.iinfo(node.dtype).min), float(np.iinfo(node.dtype).max)
    found = _with_number(capped, "minimum")
    if not (found and found[1] == high and above.op == "less" and above.inputs[1] is found[0] and _is_whole(found[0])):
        return None
    if scalar_value(lowest) == low and scalar_value(above.inputs[0]) == low:
        return PostOp("saturate", found[0], (above, capped, choice, node), (("clip", low, high),))
    return None


def _round_trip(node: Node) -> PostOp | None:
    """Levels that are widened again at once need never be bytes."""
    if node.op != "cast" or node.dtype != FLOAT32 or not (saturation := _saturation(node.inputs[0])):
        return None
    if saturation.name != "saturate":
        return None
    return PostOp("saturate", saturation.source, (*saturation.nodes, node), saturation.eltwise)


def _is_whole(node: Node) -> bool:
    """oneDNN rounds where numpy truncates."""
    if node.op in ("add", "reshape"):
        return all(map(_is_whole, node.inputs))
    if (number := scalar_value(node)) is not None:
        return number.is_integer()
    return node.op == "round" or (node.op == "cast" and node.inputs[0].dtype.kind in "iu")


def _clip(node: Node) -> PostOp | None:
    """A minimum or a maximum with a number, or the two together."""
    nodes: list[Node] = []
    bounds, source = {"maximum": -math.inf, "minimum": math.inf}, node
    for op in ("minimum", "maximum"):
        if found := _with_number(source, op):
            nodes.insert(0, source)
            source, bounds[op] = found
    low, high = bounds.values()
    if not nodes or low > high:
        return None
    if (low, high) == (0, math.inf):
        return PostOp("relu", source, tuple(nodes), (("relu", 0.0, 0.0),), risky=True)
    return PostOp("clip", source, tuple(nodes), (("clip", low, high),), risky=True)


def _matches(node: Node, library: Library) -> Iterator[PostOp]:
    yield from filter(None, (_hard_swish(node), _leaky_relu(node), _saturation(node), _round_trip(node), _clip(node)))
    if node.op in _UNARY:
        risky = node.op == "sigmoid" or (node.op == "gelu" and library.has_avx512)
        yield PostOp(node.op, node.inputs[0], (node,), (_UNARY[node.op],), risky=risky)
    elif (found := _with_number(node, "maximum")) and found[1] == 0:
        yield PostOp("relu", found[0], (node,), _RELU)
    elif found := _with_number(node, "multiply"):
        yield PostOp("multiply", found[0], (node,), (("linear", found[1], -0.0),))
    elif found := _with_number(node, "add"):
        yield PostOp("add", found[0], (node,), (("linear", 1.0, found[1]),))
    elif node.op == "subtract" and (number := scalar_value(node.inputs[1])) is not None:
        yield PostOp("subtract", node.inputs[0], (node,), (("linear", 1.0, -number),))
    elif (node.op == "multiply" and len(set(node.inputs)) == 1) or (
        node.op == "pow" and scalar_value(node.inputs[1]) == 2
    ):
        yield PostOp("square", node.inputs[0], (node,), (("square", 0.0, 0.0),))
    elif node.op in BINARY and len(set(node.inputs)) == 2:
        first, second = node.inputs
        yield PostOp(node.op, first, (node,), operand=second)
        if node.op in ("add", "multiply"):
            yield PostOp(node.op, second, (node,), operand=first)


def post_ops_ending_at(node: Node, library: Library, *, takes_risks: bool) -> Iterator[PostOp]:
    """The best first."""
    for post_op in _matches(node, library) if node.op in ELEMENTWISE else ():
        source = post_op.source
        if (takes_risks or not post_op.risky) and source.dtype == FLOAT32 and ops.same_shape(source.shape, node.shape):
            yield post_op


def suited_to(channels: int, post_ops: Sequence[PostOp]) -> list[PostOp]:
    """As many of the first ones as a primitive can apply to a result whose axis `channels` is innermost in memory."""
    return list(itertools.takewhile(lambda post_op: post_op.suits(channels), post_ops[:MAX_POST_OPS]))
