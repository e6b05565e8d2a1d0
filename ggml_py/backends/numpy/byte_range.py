"""Dynamic quantisation finds its scale and zero point in 14 steps, most on single numbers. This pass makes them one."""

from typing import Any

from ggml_py.compiler.rewriting import scalar_value
from ggml_py.ir import ops
from ggml_py.ir.node import Node, emit
from ggml_py.ir.ops import FLOAT32

# A tuple is a primitive and its operands, a number is that constant, and a name is the same node wherever it stands.
_LOW = ("minimum", ("reshape", "least"), 0)
_HIGH = ("maximum", ("reshape", "greatest"), 0)
_SCALE = ("where", ("equal", _HIGH, _LOW), 1, ("divide", ("subtract", _HIGH, _LOW), 255))
_STEPS_TO_ZERO = ("round", ("divide", ("negative", _LOW), "scale"))
_ZERO_POINT = ("where", ("less", 0, _STEPS_TO_ZERO), ("minimum", _STEPS_TO_ZERO, 255), 0)


def byte_range(node: Node) -> Node | None:
    if node.op != "where" or node.shape != () or node.dtype != FLOAT32:
        return None
    named: dict[str, Node] = {}
    if _matches(node, _SCALE, named):
        x = _reduced(named["least"], "min")
        return _part(x, 0) if x and x is _reduced(named["greatest"], "max") else None
    named.clear()
    if _matches(node, _ZERO_POINT, named):
        x = _reduced(named["least"], "min")
        return _part(x, 1) if x and named["scale"] is _part(x, 0) else None
    return None


def _matches(node: Node, pattern: Any, named: dict[str, Node]) -> bool:
    if isinstance(pattern, str):
        return named.setdefault(pattern, node) is node
    if isinstance(pattern, int):
        return scalar_value(node) == pattern
    op, *operands = pattern
    return node.op == op and all(_matches(source, each, named) for source, each in zip(node.inputs, operands))


def _reduced(node: Node, kind: str) -> Node | None:
    return node.inputs[0] if node.op == "reduce" and node.attrs["kind"] == kind and node.dtype == FLOAT32 else None


def _part(x: Node, position: int) -> Node:
    return ops.reshape(ops.slice_axis(emit("byte_range", (x,), (2,), FLOAT32), 0, position, 1), ())
