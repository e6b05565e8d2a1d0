"""Primitives in terms of simpler ones, for a target that has no kernel for them."""

import math
from collections.abc import Callable

from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import INT64
from ggml_py.ir.sizes import product, same

MOST_SCORES = 1 << 25  # that attention writes out at a time


def in_query_blocks(node: Node, expand: Callable[[Node], Node]) -> Node:
    """Attention for a block of the queries at a time, each as `expand` makes it, so that the scores stay few."""
    (q, k, v, *mask), axis, count = node.inputs, node.ndim - 2, 1
    queries, scores = q.shape[-2], product(node.shape[:-1]) * k.shape[-2]
    while scores > count * MOST_SCORES and count < ops.MOST_PARTS and queries >= 2 * count:
        count *= 2
    if count == 1:
        return expand(node)
    size, blocks = queries // count, []
    for number in range(count):
        rows = number * size, size if number < count - 1 else queries - number * size
        own, *masks = (
            x if x.ndim < 2 or same(x.shape[-2], 1) else ops.slice_axis(x, x.ndim - 2, *rows) for x in (q, *mask)
        )
        blocks.append(expand(ops.attention(own, k, v, masks[0] if masks else None, **node.attrs)))
    return ops.concat(blocks, axis)


def unfused_attention(node: Node, boost: float = 1) -> Node:
    """The weights are multiplied by `boost` for the length of their product with the values."""
    q, k, v, *mask = node.inputs
    scores = ops.matmul(q, ops.swap_last_axes(k))
    if node.attrs["scale"] != 1:
        scores = ops.elementwise("multiply", scores, ops.scalar(node.attrs["scale"], node.dtype))
    weights = ops.softmax(ops.elementwise("add", scores, *mask) if mask else scores)
    if node.attrs["zero_nan"]:
        undefined = ops.elementwise("not_equal", weights, weights)
        weights = ops.elementwise("where", undefined, ops.scalar(0, node.dtype), weights)
    if boost == 1:
        return ops.matmul(weights, v)
    boosted = ops.matmul(ops.elementwise("multiply", weights, ops.scalar(boost, node.dtype)), v)
    return ops.elementwise("multiply", boosted, ops.scalar(1 / boost, node.dtype))


def masked_attention(node: Node) -> Node:
    """Causal attention, with its mask written out."""
    (q, k, v, *shifts), offset, window = node.inputs, node.attrs["offset"], node.attrs["window"]
    queries, keys, zero = q.shape[-2], k.shape[-2], ops.scalar(0, node.dtype)
    sees_last_key = not shifts and queries + offset >= keys
    if sees_last_key and same(queries, 1) and (not window or offset < window):
        return ops.attention(q, k, v, None, node.attrs["scale"], False)
    last = ops.elementwise("add", ops.reshape(ops.iota(queries), (queries, 1)), ops.scalar(offset, INT64))
    last = ops.elementwise("add", last, *shifts) if shifts else last
    visible = ops.elementwise("less_equal", ops.iota(keys), last)
    sees_any = ops.elementwise("less_equal", ops.scalar(0, INT64), last)
    if window:
        before = ops.elementwise("subtract", last, ops.scalar(window, INT64))
        visible = ops.elementwise("bitwise_and", visible, ops.elementwise("less", before, ops.iota(keys)))
        sees_any = ops.elementwise(
            "bitwise_and", sees_any, ops.elementwise("less", before, ops.scalar(keys - 1, INT64))
        )
    if not sees_last_key:
        end = ops.slice_axis(last, last.ndim - 2, queries - 1, 1)
        is_used = ops.elementwise("less_equal", ops.reshape(ops.iota(keys), (keys, 1)), end)
        k, v = (ops.elementwise("where", is_used, each, zero) for each in (k, v))
    all_see = not shifts and offset >= 0 and (not window or queries + offset - window < keys)
    if not all_see:  # so that no row is all -inf
        visible = ops.elementwise("where", sees_any, visible, ops.scalar(True, ops.BOOL))
    mask = ops.elementwise("where", visible, zero, ops.scalar(-math.inf, node.dtype))
    y = ops.attention(q, k, v, mask, node.attrs["scale"], False)
    return y if all_see else ops.elementwise("where", sees_any, y, zero)


def unfused_rotary(node: Node) -> Node:
    (x, *tables), pairs, interleaved = node.inputs, node.attrs["pairs"], node.attrs["interleaved"]

    def sides(of: Node) -> list[Node]:
        """The first and the second of each pair."""
        if of is not x and of.shape[-1] == pairs:
            return [of, of]
        rest, shape = of.ndim - 1, (*of.shape[:-1], pairs)
        starts, step = ((0, 1), 2) if interleaved else ((0, pairs), 1)
        return [ops.slice_(of, (*[0] * rest, start), (*[1] * rest, step), shape) for start in starts]

    (a, b), cos, sin = map(sides, (x, *tables))
    turned = [
        ops.elementwise("subtract", ops.elementwise("multiply", a, cos[0]), ops.elementwise("multiply", b, sin[0])),
        ops.elementwise("add", ops.elementwise("multiply", a, sin[1]), ops.elementwise("multiply", b, cos[1])),
    ]
    if interleaved:
        side_by_side = ops.concat([ops.reshape(each, (*each.shape, 1)) for each in turned], x.ndim)
        turned = [ops.reshape(side_by_side, (*x.shape[:-1], 2 * pairs))]
    if (rest := x.shape[-1] - 2 * pairs) > 0:
        turned.append(ops.slice_axis(x, x.ndim - 1, 2 * pairs, rest))
    return ops.reshape(ops.concat(turned, x.ndim - 1), x.shape)
