"""Rewrites that leave an image where it lies, with its channels last."""

import functools
from typing import NamedTuple

from ggml_py.compiler.rewriting import Rule, either_order
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.primitives import ELEMENTWISE
from ggml_py.ir.sizes import Size, same

_FURTHEST_CONV = 8  # nodes


def _comes_from_conv(node: Node, reach: int = _FURTHEST_CONV) -> bool:
    nodes = {node}
    for _ in range(reach):
        if any(each.op == "conv" for each in nodes):
            return True
        keep_layout = (each for each in nodes if each.op in ELEMENTWISE or each.op in ("concat", "pad", "pool"))
        nodes = {source for each in keep_layout for source in each.inputs if source.ndim == node.ndim}
    return False


class _GroupNorm(NamedTuple):
    image: Node
    groups: int
    epsilon: float
    scale: Node  # constants, by channel
    shift: Node | None = None

    def by_channel(self, constant: Node, like: Node) -> Node | None:
        """A constant that is an operand of `like`, if it follows the channels or their groups."""
        shape, channels = (1,) * (like.ndim - constant.ndim) + constant.shape, int(self.image.shape[1])
        if like.ndim < 2 or not (constant.is_constant and same(like.shape[0], self.image.shape[0])):
            return None
        if not same(constant.size, count := int(shape[1])) or channels % count:
            return None
        return ops.reshape(ops.broadcast(ops.reshape(constant, (count, 1)), (count, channels // count)), (channels,))

    def result(self) -> Node:
        x, statistics = self.image, ops.moments(self.image, self.scale, self.groups, self.epsilon)
        shape = (*x.shape[:2], *[1] * (x.ndim - 2))
        mean, factor = (ops.reshape(ops.slice_axis(statistics, 0, at, 1), shape) for at in range(2))
        y = ops.elementwise("multiply", ops.elementwise("subtract", x, mean), factor)
        return ops.elementwise("add", y, ops.reshape(self.shift, shape[1:])) if self.shift else y


def _as_group_norm(node: Node) -> _GroupNorm | None:
    if node.op != "normalize" or not node.attrs["centre"] or node.ndim != 3 or node.dtype != FLOAT32:
        return None
    (rows,), (batch, groups, _) = node.inputs, node.shape
    x = rows.inputs[0] if rows.op == "reshape" else rows
    if x.ndim < 3 or not same(x.shape[0], batch) or isinstance(groups, Size) or isinstance(x.shape[1], Size):
        return None
    if x.shape[1] % groups or not _comes_from_conv(x):
        return None
    return _GroupNorm(x, groups, node.attrs["epsilon"], ops.broadcast(ops.scalar(1, FLOAT32), x.shape[1:2]))


def _taking_in(norm: _GroupNorm, node: Node, constant: Node) -> _GroupNorm | None:
    if not (values := norm.by_channel(constant, node)):
        return None
    combined = functools.partial(ops.elementwise, node.op, values)
    if node.op == "add":
        return norm._replace(shift=combined(norm.shift) if norm.shift else values)
    return norm._replace(scale=combined(norm.scale), shift=norm.shift and combined(norm.shift))


def group_norms() -> Rule:
    """A group or instance norm, with its scales and shifts, becomes statistics and one pass over the image."""
    known: dict[Node, _GroupNorm] = {}

    def rule(node: Node) -> Node | None:
        norm = _as_group_norm(node)
        for x, constant in either_order(node, "multiply") + either_order(node, "add"):
            source = x.inputs[0] if x.op == "reshape" else x
            if source in known and ops.same_shape(x.shape, node.shape):
                norm = _taking_in(known[source], node, constant)
        if not norm:
            return None
        known[result := norm.result()] = norm
        return ops.reshape(result, node.shape)

    return rule


def nested_concats() -> Rule:
    """A concatenation that only lengthens another takes that as its first part, so that both lie in one buffer."""
    known: dict[tuple[int, tuple[Node, ...]], Node] = {}

    def rule(node: Node) -> Node | None:
        if node.op != "concat" or not _comes_from_conv(node):
            return None
        axis, start = node.attrs["axis"], known.get((node.attrs["axis"], node.inputs[:-1]))
        known[axis, node.inputs] = ops.concat([start, node.inputs[-1]], axis) if start else node
        return known[axis, node.inputs]

    return rule
