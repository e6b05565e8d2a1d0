"""Rewrites into what ggml's CPU operators can do."""

import functools

import numpy as np

from ggml_py.plan.patterns import unfused_attention
from ggml_py.plan.simplify import FLOAT32
from ggml_py.trace import ops
from ggml_py.trace.meaning import MOVEMENT
from ggml_py.trace.node import Node
from ggml_py.trace.sizes import product

_EXACT_IN_FLOAT32 = 1 << 24


def attention(node: Node) -> Node | None:
    if node.op != "attention" or not (node.attrs["zero_nan"] or node.ndim > 5):
        return None
    return unfused_attention(node)


def _magnitude(node: Node) -> int | None:
    """A bound on an integer node that was widened from 8 bits, and perhaps had a zero point taken off."""
    while node.op in MOVEMENT:
        node = node.inputs[0]
    if node.op == "cast" and node.inputs[0].dtype.name in ("int8", "uint8"):
        return 255
    if node.value is not None:
        return int(np.abs(node.value.astype(np.int64)).max(initial=1))
    if node.op == "subtract":
        a, b = map(_magnitude, node.inputs)
        return a + b if a and b else None
    return None


def integer_product(node: Node) -> Node | None:
    """numpy has no fast integer products. Floats are exact for sums short enough, so add up several of those."""
    if node.op not in ("matmul", "conv") or node.dtype != np.int32:
        return None
    x, w = node.inputs
    bounds = _magnitude(x), _magnitude(w)
    if not (bounds[0] and bounds[1]):
        return None
    x_axis, w_axis, taps = (x.ndim - 1, w.ndim - 2, 1) if node.op == "matmul" else (1, 1, int(product(w.shape[2:])))
    depth, run = int(w.shape[w_axis]), _EXACT_IN_FLOAT32 // (bounds[0] * bounds[1] * taps)
    run = run // 8 * 8 or run
    if not run or (run < depth and node.attrs.get("groups", 1) > 1):
        return None
    x, w = ops.cast(x, FLOAT32), ops.cast(w, FLOAT32)
    parts = (
        [(x, w)]
        if run >= depth
        else [
            (ops.narrow(x, x_axis, at, min(run, depth - at)), ops.narrow(w, w_axis, at, min(run, depth - at)))
            for at in range(0, depth, run)
        ]
    )
    sums = (ops.cast(getattr(ops, node.op)(*part, **node.attrs), node.dtype) for part in parts)
    return functools.reduce(functools.partial(ops.elementwise, "add"), sums)


RULES = (attention, integer_product)
