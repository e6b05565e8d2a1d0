"""Recognising the layers that exporters take apart. A rule looks at primitives and values, never at names."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator

from ggml_py.compiler.passes import Pass
from ggml_py.compiler.rewriting import either_order, factors, scalar_value
from ggml_py.compiler.simplify import roundoff_of
from ggml_py.ir import ops
from ggml_py.ir.node import Node, ancestors
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.reference import is_float, is_integer
from ggml_py.ir.sizes import Dim, Size, same

_SMALLEST_LATE_SCALE = 2.0**-10  # of attention's operands: without a smaller one, their scores might overflow


def _near(a: float, b: float, roundoff: float = 0) -> bool:
    return math.isclose(a, b, rel_tol=2e-6 + roundoff)


def _roundoff_between(x: Node, u: Node) -> float:
    """Of the numbers by which `u` follows from `x`."""
    return sum(map(roundoff_of, ancestors([u], stop_at=lambda node: node.number <= x.number or node.is_constant)))


def _fits(new: Node, old: Node) -> Node | None:
    """A constant operand of higher rank, or a larger mask, may have grown the original."""
    return new if ops.same_shape(new.shape, old.shape) else None


def drop_neutral(node: Node) -> Node | None:
    for x, other in either_order(node, "multiply") + ([node.inputs] if node.op == "divide" else []):  # type: ignore[operator]
        if not node.dtype.hasobject and scalar_value(other) == 1:
            return _fits(x, node)
    for x, other in either_order(node, "add") if is_integer(node.dtype) else ():  # a float's -0 would become 0
        if scalar_value(other) == 0:
            return _fits(x, node)
    return None


def _scaled(node: Node, by: float) -> Node:
    return node if _near(by, 1) else ops.elementwise("multiply", node, ops.scalar(by, node.dtype))


def _one_plus(node: Node, op: str) -> Node | None:
    """The u of 1 + op(u)."""
    return next((f.inputs[0] for f, one in either_order(node, "add") if f.op == op and scalar_value(one) == 1), None)


def _is_gelu_argument(u: Node, x: Node) -> bool:
    coefficient, parts = factors(u)
    return parts == Counter([x]) and _near(coefficient, math.sqrt(0.5), _roundoff_between(x, u))


def _is_tanh_gelu_argument(u: Node, x: Node) -> bool:
    """Whether u is √(2/π)·(x + 0.044715·x³)."""
    (outer, inner), roundoff = factors(u), _roundoff_between(x, u)
    if inner.total() != 1 or not _near(outer, math.sqrt(2 / math.pi), roundoff):
        return False
    return any(
        linear is x and factors(cubic)[1] == Counter({x: 3}) and _near(factors(cubic)[0], 0.044715, roundoff)
        for linear, cubic in either_order(next(iter(inner)), "add")
    )


def activation(node: Node) -> Node | None:
    if node.op != "multiply" or node.dtype != FLOAT32:
        return None
    for x, gate in either_order(node, "multiply"):
        if gate.op == "sigmoid" and gate.inputs[0] is x:
            return ops.elementwise("silu", x)
    coefficient, parts = factors(node)
    if parts.total() == 1 and _near(coefficient, 1):  # the halving that follows a GELU found without it
        return _fits(only, node) if (only := next(iter(parts))).op in ("gelu", "gelu_tanh") else None
    if parts.total() != 2 or len(parts) != 2:
        return None
    for x, gate in (tuple(parts), tuple(parts)[::-1]):
        if (u := _one_plus(gate, "erf")) and _is_gelu_argument(u, x):
            return _fits(_scaled(ops.elementwise("gelu", x), 2 * coefficient), node)
        if (u := _one_plus(gate, "tanh")) and _is_tanh_gelu_argument(u, x):
            return _fits(_scaled(ops.elementwise("gelu_tanh", x), 2 * coefficient), node)
    return None


def _row_mean_of(node: Node) -> Node | None:
    is_row_mean = node.op == "reduce" and node.attrs == {"kind": "mean", "axes": (node.ndim - 1,)}
    return node.inputs[0] if is_row_mean else None


def normalization(node: Node) -> Node | None:
    """x / √(mean(x²) + ε), perhaps after subtracting the mean, and perhaps written with a reciprocal."""
    quotients = (
        [node.inputs]
        if node.op == "divide"
        else [
            (x, inverse.inputs[1])
            for x, inverse in either_order(node, "multiply")
            if inverse.op == "divide" and scalar_value(inverse.inputs[0]) == 1
        ]
    )
    for x, root in quotients:
        for variance, small in either_order(root.inputs[0], "add") if root.op == "sqrt" else ():
            squares, epsilon = _row_mean_of(variance), scalar_value(small)
            if squares and epsilon is not None and factors(squares, 1) == (1, Counter({x: 2})):
                centre = x.op == "subtract" and _row_mean_of(x.inputs[1]) is x.inputs[0]
                return _fits(ops.normalize(x.inputs[0] if centre else x, epsilon, centre), node)
    return None


def _unscaled(node: Node) -> tuple[float, Node]:
    if node.op in ("reshape", "transpose"):
        scale, source = _unscaled(node.inputs[0])
        return scale, ops.with_inputs(node, [source])
    if node.op in ("multiply", "divide"):
        coefficient, parts = factors(node, 1)
        if parts.total() == 1 and node not in parts and ops.same_shape((only := next(iter(parts))).shape, node.shape):
            scale, only = _unscaled(only)
            return coefficient * scale, only
    return 1.0, node


def _ungrouped(node: Node) -> Node | None:
    """Keys or values [batch, heads, length, size] before each head was repeated, as [batch, heads, 1, length, size]."""
    if node.op != "reshape" or node.ndim != 4 or (copies := node.inputs[0]).op != "broadcast" or copies.ndim != 5:
        return None
    (source,) = copies.inputs
    batch, heads, _, length, size = copies.shape
    if source.shape == (batch, heads, 1, length, size) and (batch, length, size) == (node.shape[0], *node.shape[2:]):
        return source
    return None


def _sums(node: Node) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """Each way to read it as one term and up to two more, such as a mask and a bias for positions."""
    yield node, ()
    for inner, last in either_order(node, "add"):
        yield inner, (last,)
        yield from ((term, (other, last)) for term, other in either_order(inner, "add"))


def attention(node: Node) -> Node | None:
    """softmax(q @ kᵀ · scale + mask) @ v."""
    if node.op != "matmul" or node.dtype != FLOAT32:
        return None
    weights, v = node.inputs
    zero_nan = (
        weights.op == "where"
        and scalar_value(weights.inputs[1]) == 0
        and weights.inputs[0].op == "not_equal"
        and weights.inputs[0].inputs == (weights.inputs[2],) * 2
    )
    weights = weights.inputs[2] if zero_nan else weights
    if weights.op != "softmax":
        return None
    for scores, masks in _sums(weights.inputs[0]):
        scale, scores = _unscaled(scores)
        if scores.op == "matmul" and ops.same_shape(scores.shape[-2:], weights.shape[-2:]):
            (q_scale, q), (k_scale, keys) = map(_unscaled, scores.inputs)
            if abs(q_scale * k_scale) < _SMALLEST_LATE_SCALE:
                (q, keys), q_scale, k_scale = scores.inputs, 1.0, 1.0
            mask = ops.elementwise("add", *masks) if len(masks) == 2 else next(iter(masks), None)
            fused = _grouped_attention(q, ops.swap_last_axes(keys), v, mask, scale * q_scale * k_scale, zero_nan)
            return ops.reshape(fused, node.shape)
    return None


def _grouped_attention(q: Node, k: Node, v: Node, mask: Node | None, scale: float, zero_nan: bool) -> Node:
    """Where query heads share keys and values, those are not copied."""
    keys, values = _ungrouped(k), _ungrouped(v)
    if not (
        keys
        and values
        and keys.shape[1] == values.shape[1]
        and q.ndim == 4
        and q.shape[1] == k.shape[1]
        and (mask is None or mask.ndim <= 4)
    ):
        return ops.attention(q, k, v, mask, scale, zero_nan)

    def grouped(x: Node) -> Node:
        batch, heads, *rest = (1,) * (4 - x.ndim) + x.shape
        return ops.reshape(x, (batch, *((1, 1) if same(heads, 1) else k.inputs[0].shape[1:3]), *rest))

    return ops.attention(grouped(q), keys, values, mask and grouped(mask), scale, zero_nan)


def _is_stretch(node: Node, of: Node, start: Dim, step: int, length: Dim) -> bool:
    """Whether it is that slice of the last axis."""
    if node.op != "slice" or node.inputs[0] is not of or not ops.same_shape(node.shape, (*of.shape[:-1], length)):
        return False
    steps = node.attrs["steps"]
    return same(node.attrs["starts"][-1], start) and steps[-1] == step and set(steps[:-1]) <= {1}


def _quarter_turn(node: Node, x: Node) -> bool | None:
    """If it is x with each pair (a, b) made (-b, a), whether those are neighbours."""
    are_neighbours = node.op == "reshape"
    joined = node.inputs[0] if are_neighbours else node
    if joined.op != "concat" or len(joined.inputs) != 2 or joined.attrs["axis"] != joined.ndim - 1:
        return None
    (negated, first), pairs = joined.inputs, int(x.shape[-1]) // 2
    if are_neighbours:
        if not (negated.op == first.op == "reshape" and ops.same_shape(joined.shape, (*x.shape[:-1], pairs, 2))):
            return None
        negated, first = negated.inputs[0], first.inputs[0]
    start, step = (1, 2) if are_neighbours else (pairs, 1)
    is_turn = negated.op == "negative" and _is_stretch(negated.inputs[0], x, start, step, pairs)
    return are_neighbours if is_turn and _is_stretch(first, x, 0, step, pairs) else None


def rotary(node: Node) -> Node | None:
    """x · cos + rotate_half(x) · sin."""
    if node.dtype != FLOAT32 or not node.ndim or isinstance(node.shape[-1], Size):
        return None
    for terms in either_order(node, "add"):
        for (x, cos), (turned, sin) in itertools.product(*(either_order(each, "multiply") for each in terms)):
            is_whole = all(ops.same_shape(each.shape, node.shape) for each in (x, turned))
            has_tables = all(ops.same_shape(table.shape[-1:], node.shape[-1:]) for table in (cos, sin))
            if is_whole and has_tables and (interleaved := _quarter_turn(turned, x)) is not None:
                return ops.rotary(x, cos, sin, int(x.shape[-1]) // 2, interleaved)
    return None


def partial_rotary(node: Node) -> Node | None:
    """A rotary embedding of a row's leading elements, joined to the rest."""
    if node.op != "concat" or len(node.inputs) != 2 or node.inputs[0].op != "rotary":
        return None
    turned, rest = node.inputs
    (leading, cos, sin), length = turned.inputs, turned.shape[-1]
    x = leading.inputs[0] if leading.op == "slice" else leading
    is_whole = ops.same_shape(x.shape, node.shape) and _is_stretch(rest, x, length, 1, x.shape[-1] - length)
    return ops.rotary(x, cos, sin, **turned.attrs) if is_whole and _is_stretch(leading, x, 0, 1, length) else None


def padded_conv(node: Node) -> Node | None:
    if node.op != "conv" or (padded := node.inputs[0]).op != "pad" or scalar_value(padded.inputs[1]) != 0:
        return None
    outer, inner = padded.attrs["pads"][:2], padded.attrs["pads"][2:]
    if not all(same(size, 0) for pair in outer for size in pair):
        return None
    pads = tuple((a + c, b + d) for (a, b), (c, d) in zip(inner, node.attrs["pads"]))
    return ops.conv(padded.inputs[0], node.inputs[1], **{**node.attrs, "pads": pads})


def reshape_last(node: Node) -> Node | None:
    """Moves a matmul's reshape past the bias or activation that follows, so that the two can fuse."""
    moved = [source for source in node.inputs if not source.is_constant]
    if node.op not in ("add", "multiply", "maximum", "gelu", "gelu_tanh", "silu") or len(set(moved)) != 1:
        return None
    if moved[0].op != "reshape" or not is_float(node.dtype) or not ops.same_shape(moved[0].shape, node.shape):
        return None
    (source,) = moved[0].inputs
    if source.op == "input" or not source.ndim or not node.ndim or not same(source.shape[-1], node.shape[-1]):
        return None
    if any(each.is_constant and not all(same(size, 1) for size in each.shape[:-1]) for each in node.inputs):
        return None
    inputs = [ops.reshape(each, each.shape[-1:]) if each.is_constant else source for each in node.inputs]
    return ops.reshape(ops.elementwise(node.op, *inputs), node.shape)


_RULES = drop_neutral, activation, normalization, attention, rotary, partial_rotary, padded_conv
PASSES = tuple(Pass(rule.__name__, rule) for rule in _RULES)
LATER_PASSES = (Pass("reshape_last", reshape_last),)  # which would take a layer apart before it is whole
