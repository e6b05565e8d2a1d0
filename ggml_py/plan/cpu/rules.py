"""Rewrites into what ggml's CPU operators can do."""

import functools

import numpy as np

from ggml_py.plan.cpu.onednn.library import Library
from ggml_py.plan.patterns import unfused_attention
from ggml_py.plan.rewriting import Rule, either_order, unmoved
from ggml_py.plan.simplify import FLOAT32
from ggml_py.trace import ops
from ggml_py.trace.node import Node, emit
from ggml_py.trace.sizes import product, same
from ggml_py.trace.values import constant_value

_INT32 = np.dtype(np.int32)
_EXACT_IN_FLOAT32 = 1 << 24


def attention(node: Node) -> Node | None:
    return unfused_attention(node) if node.op == "attention" and node.ndim > 5 else None


def _magnitude(node: Node) -> int | None:
    """A bound on an integer node that was widened from 8 bits, and perhaps had a zero point taken off."""
    node = unmoved(node)
    if node.op == "cast" and node.inputs[0].dtype.name in ("int8", "uint8"):
        return 255
    if node.value is not None:
        return int(np.abs(node.value.astype(np.int64)).max(initial=1))
    if node.op == "subtract":
        a, b = map(_magnitude, node.inputs)
        return a + b if a and b else None
    return None


def _sums_are_exact(bound: int, w: Node, op: str) -> bool:
    """Whether float32 holds every sum of these weights times numbers up to `bound`."""
    axes = (w.ndim - 2,) if op == "matmul" else tuple(range(1, w.ndim))
    return (
        w.is_constant
        and bound * int(np.abs(constant_value(w), dtype=np.int32).sum(axes, np.int64).max()) <= _EXACT_IN_FLOAT32
    )


def _as_integers(whole: Node) -> Node:
    return emit("cast", [whole], whole.shape, _INT32, dtype=_INT32, exact=True)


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
    run = depth if _sums_are_exact(bounds[0], w, node.op) else run // 8 * 8 or run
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
    sums = (_as_integers(getattr(ops, node.op)(*part, **node.attrs)) for part in parts)
    return functools.reduce(functools.partial(ops.elementwise, "add"), sums)


def _bytes_and_zero(node: Node) -> tuple[Node, Node | None] | None:
    """The uint8 node that this one widens, and the zero point that it takes off."""
    wide, zero = node.inputs if node.op == "subtract" else (node, None)
    fits = wide.op == "cast" and wide.inputs[0].dtype == np.uint8 and ops.same_shape(wide.shape, node.shape)
    return (wide.inputs[0], zero) if fits else None


def _as_stored(w: Node) -> Node:
    """The int8 weights that these widen, if no zero point moves them. Those can be freed once they are packed."""
    wide = w
    if w.op == "subtract" and ops.same_shape(w.inputs[0].shape, w.shape) and not constant_value(w.inputs[1]).any():
        wide = w.inputs[0]
    return wide.inputs[0] if wide.op == "cast" and wide.inputs[0].dtype == np.int8 else w


def byte_product(largest_weight: int, node: Node) -> Node | None:
    """(a - zero) @ w as a @ w - zero · sum(w): a product of bytes, with a result that float32 holds exactly."""
    if node.op != "matmul" or node.dtype != np.int32 or not (found := _bytes_and_zero(node.inputs[0])):
        return None
    (a, zero), w = found, node.inputs[1]
    if not w.is_constant or w.ndim != 2 or (zero and not (same(zero.size, 1) and (_magnitude(zero) or 256) <= 255)):
        return None
    w = _as_stored(w)
    value = constant_value(w)
    if value.min() < -largest_weight or value.max() > min(largest_weight, 127):
        return None
    if not _sums_are_exact(255, w, node.op):
        return None
    sums = emit("byte_matmul", (a, ops.cast(w, np.dtype(np.int8))), node.shape, FLOAT32)
    if zero:
        totals = ops.cast(ops.reduce(ops.cast(w, _INT32), "sum", (0,)), FLOAT32)
        sums = ops.elementwise("subtract", sums, ops.elementwise("multiply", ops.cast(zero, FLOAT32), totals))
    return _as_integers(sums)


def skip_integers(node: Node) -> Node | None:
    """Whole floats that are cast to integers and back."""
    is_round_trip = node.op == "cast" and node.dtype == FLOAT32 and node.inputs[0].attrs.get("exact")
    return node.inputs[0].inputs[0] if is_round_trip else None


def residual_before_reshape(node: Node) -> Node | None:
    """Exporters flatten the rows around a Gemm. A residual that is added to them flat can join the product."""
    for moved, residual in either_order(node, "add"):
        if moved.op == "reshape" and ops.same_shape(moved.shape, residual.shape) and not residual.is_constant:
            flat = moved.inputs[0]
            has_product = any(each.op == "matmul" for each in (flat, *flat.inputs * (flat.op == "add")))
            if has_product and flat.ndim == 2 and node.ndim > 2 and same(flat.shape[-1], node.shape[-1]):
                return ops.reshape(ops.elementwise("add", flat, ops.reshape(residual, flat.shape)), node.shape)
    return None


def rules_for(onednn: Library | None) -> list[Rule]:
    # Without VNNI, pairs of products are added in 16 bits.
    products = [functools.partial(byte_product, 128 if onednn.has_vnni else 64)] if onednn else []
    return [attention, *products, integer_product, skip_integers, residual_before_reshape]
