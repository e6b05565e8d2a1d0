"""Rewrites that every target relies on: no step sees an empty array, or computes in 16 bits."""

import math

import numpy as np

from ggml_py.compiler.passes import Pass
from ggml_py.compiler.rewriting import unmoved
from ggml_py.ir import ops
from ggml_py.ir.node import Node, emit, shared_constant
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.primitives import MOVEMENT, PRIMITIVES
from ggml_py.ir.reference import identity


def _is_empty(node: Node) -> bool:
    return any(size == 0 for size in node.shape)


def drop_empty(node: Node) -> Node | None:
    if node.dtype.hasobject or node.op == "host":
        return None
    if _is_empty(node):
        return ops.broadcast(ops.scalar(0, node.dtype), node.shape)
    if not any(map(_is_empty, node.inputs)):
        return None
    match node.op:
        case "concat":
            return ops.concat([part for part in node.inputs if not _is_empty(part)], **node.attrs)
        case "pad":
            return ops.broadcast(node.inputs[1], node.shape)
        case "scatter" | "update_slice":
            return None if _is_empty(node.inputs[0]) else node.inputs[0]
        case "take":  # its indices are all out of range, and must say so
            return ops.host(lambda _: None, [node.inputs[1]], node.shape, node.dtype, (), False)
    kind = node.attrs.get("kind", "sum")
    return ops.broadcast(ops.scalar(math.nan if kind == "mean" else identity(kind, node.dtype), node.dtype), node.shape)


def _is_short(dtype: np.dtype) -> bool:
    return dtype.name in ("float16", "bfloat16")


def _is_unrounded(node: Node) -> bool:
    """Whether float32 stands behind it. No pass visits constants, so quantised weights may be moved and scaled."""
    while node.is_constant and (node.op in MOVEMENT or node.op == "multiply"):
        node = node.inputs[0]
    return bool(node.attrs.get("implicit"))


def _widened(node: Node) -> Node:
    if node.attrs.get("implicit"):
        return node.inputs[0]
    if _is_unrounded(node):
        return emit(node.op, map(_widened, node.inputs), node.shape, FLOAT32, **node.attrs)
    if _is_short(node.dtype) and node.value is not None and node.value.size == 1:
        return _widened_number(node, node.value)
    return emit("cast", [node], node.shape, FLOAT32, dtype=FLOAT32, widening=True) if _is_short(node.dtype) else node


def _widened_number(node: Node, value: np.ndarray) -> Node:
    """It folds at once, yet still shows its own type, so that a pattern can allow for its rounding."""
    wide = shared_constant(Node("cast", (node,), node.shape, FLOAT32, {"dtype": FLOAT32, "number": True}))
    wide.value = value.astype(FLOAT32)
    return wide


def roundoff_of(node: Node) -> float:
    """Of a number that the model holds in 16 bits. For any other node it is 0."""
    return {"float16": 2.0**-11, "bfloat16": 2.0**-8}[node.inputs[0].dtype.name] if "number" in node.attrs else 0


def was_float16(node: Node) -> bool:
    """Whether the model itself computes with this operand in float16."""
    node = unmoved(node, also=("concat", "pad"))
    return bool(node.attrs.get("is_half")) or ("widening" in node.attrs and node.inputs[0].dtype == np.float16)


def unwidened(node: Node) -> Node:
    """The 16-bit array that a node only widens and moves, moved alike; or else the node itself."""
    if node.op in MOVEMENT:
        source = unwidened(node.inputs[0])
        return node if source is node.inputs[0] else emit(node.op, [source], node.shape, source.dtype, **node.attrs)
    return node.inputs[0] if "widening" in node.attrs else node


def _extends_argument(node: Node) -> bool:
    """As a decoder's cache is. What is added to one is rounded, so that the rest need not be widened."""
    while node.op in ("concat", "update_slice"):
        node = node.inputs[0]
        if node.op == "input":
            return True
    return False


def compute_in_float32(node: Node) -> Node | None:
    """A 16-bit result is rounded only where the model casts, or where it leaves the trace."""
    moves = PRIMITIVES[node.op].kind in ("movement", "copy")
    if node.op in ("input", "bitcast", "host", "dequantize", "scan") or not any(
        _is_short(source.dtype) for source in node.inputs
    ):
        return None
    if moves and (_extends_argument(node) or not any(map(_is_unrounded, node.inputs))):
        return None
    inputs = [_widened(source) for source in node.inputs]
    if node.op == "cast":
        return ops.cast(inputs[0], node.dtype)
    if not _is_short(node.dtype):
        return emit(node.op, inputs, node.shape, node.dtype, **node.attrs)
    wide = emit(node.op, inputs, node.shape, FLOAT32, **node.attrs)
    return emit("cast", [wide], node.shape, node.dtype, dtype=node.dtype, implicit=True)


PASSES = (Pass("drop_empty", drop_empty), Pass("compute_in_float32", compute_in_float32))
