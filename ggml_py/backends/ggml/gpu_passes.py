"""Rewrites into what ggml's Vulkan operators can do, and the reasons why the rest runs on the host."""

import math
from collections.abc import Callable

import numpy as np

from ggml_py.backends.ggml import integers
from ggml_py.backends.ggml.convolution import can_pad
from ggml_py.backends.ggml.gpu_lowering import UNARY
from ggml_py.backends.ggml.linear_attention import one_token
from ggml_py.backends.ggml.operator_lowering import BINARY
from ggml_py.backends.ggml.passes import rotary, unrounded
from ggml_py.compiler.expansions import in_query_blocks, masked_attention
from ggml_py.compiler.passes import Pass
from ggml_py.compiler.rewriting import either_order, rewrite, scalar_value, unmoved
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32, INT64
from ggml_py.ir.reference import is_integer
from ggml_py.ir.sizes import Dim, product, same

FLOATS = FLOAT32, np.dtype(np.float16)
_INT32 = np.dtype(np.int32)
_COPIES = "concat", "pad", "update_slice", "cast"
_ROUNDINGS = "floor", "ceil", "trunc", "round"
_MOST_GROUPS = 65535  # along one axis of a dispatch, on any device
_LONGEST_MATRIX, _LONGEST_ROW = 32 * _MOST_GROUPS, 128 * _MOST_GROUPS


def _forwards(node: Node) -> Node | None:
    """ggml has no negative strides, so a reversed axis is looked up."""
    steps = node.attrs["steps"]
    if node.dtype not in FLOATS or all(step > 0 for step in steps):
        return None
    x, starts = node.inputs[0], list(node.attrs["starts"])
    for axis in (axis for axis, step in enumerate(steps) if step < 0):
        places = ops.elementwise("multiply", ops.iota(node.shape[axis]), ops.scalar(steps[axis], INT64))
        places = ops.elementwise("add", places, ops.scalar(starts[axis], INT64))
        x, starts[axis] = ops.take(x, ops.cast(places, _INT32), axis), 0
    return ops.slice_(x, tuple(starts), tuple(max(step, 1) for step in steps), node.shape)


def _short_indices(node: Node) -> Node | None:
    x, indices = node.inputs
    is_short = node.dtype == FLOAT32 and x.shape[node.attrs["axis"]] < 2**31
    return ops.take(x, ops.cast(indices, _INT32), node.attrs["axis"]) if is_short else None


def _pool(node: Node) -> Node | None:
    """ggml has means, which are inexact, in place of sums. And it pads both ends of an axis alike."""
    (x,), pads = node.inputs, node.attrs["pads"]
    window, strides, dilations = (node.attrs[name] for name in ("window", "strides", "dilations"))
    if node.dtype != FLOAT32:
        return None
    if node.attrs["kind"] == "sum":
        planes = ops.reshape(x, (product(x.shape[:2]), 1, *x.shape[2:]))
        ones = ops.broadcast(ops.scalar(1, FLOAT32), (1, 1, *map(int, window)))
        return ops.reshape(ops.conv(planes, ones, strides, dilations, pads, 1), node.shape)
    if can_pad(pads):
        return None
    x = ops.pad(x, ops.scalar(-math.inf, FLOAT32), ((0, 0), (0, 0), *pads))
    return ops.pool(x, "max", window, strides, dilations, ((0, 0),) * len(pads))


def _norm_of_many_rows(node: Node) -> Node | None:
    """ggml's RMS norm gives each row a workgroup, along one axis."""
    if node.attrs["centre"] or product(node.shape[:-1]) <= _MOST_GROUPS:
        return None
    (x,), epsilon = node.inputs, ops.scalar(node.attrs["epsilon"], node.dtype)
    squares = ops.reduce(ops.elementwise("multiply", x, x), "mean", (x.ndim - 1,))
    return ops.elementwise("divide", x, ops.elementwise("sqrt", ops.elementwise("add", squares, epsilon)))


def _leaky(node: Node) -> Node | None:
    """LeakyRelu and PRelu, as two clamps."""
    (is_negative, scaled, x), zero = node.inputs, ops.scalar(0, FLOAT32)
    if node.dtype != FLOAT32 or is_negative.op != "less" or is_negative.inputs[0] is not x:
        return None
    for same_x, slope in either_order(scaled, "multiply") if scalar_value(is_negative.inputs[1]) == 0 else ():
        if same_x is x and slope.value is not None and np.isfinite(slope.value).all():
            below = ops.elementwise("multiply", ops.elementwise("minimum", x, zero), slope)
            return ops.broadcast(ops.elementwise("add", ops.elementwise("maximum", x, zero), below), node.shape)
    return None


def _quotient(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b


def _root(x: np.ndarray) -> np.ndarray:
    return np.sqrt(x)


def _with_exact_quotients(x: Node, depth: int = 4) -> Node:
    """A GPU's quotient, mean or root may be a bit off, which rounding would make a whole step. The host's is not."""
    if x.is_constant or not depth:
        return x
    if x.op == "reduce" and x.attrs["kind"] == "mean" and x.dtype == FLOAT32:
        (rows,), axes = x.inputs, x.attrs["axes"]
        count = ops.cast(ops.scalar(product(rows.shape[axis] for axis in axes), INT64), FLOAT32)
        x = ops.elementwise("divide", ops.reduce(rows, "sum", axes), count)
    if x.op in ("divide", "sqrt") and x.dtype == FLOAT32:
        return ops.host(_quotient if x.op == "divide" else _root, x.inputs, x.shape, x.dtype, (), False)
    if x.op in ("add", "subtract", "multiply", "maximum", "minimum", "cast", "reshape", "transpose", "broadcast"):
        return ops.with_inputs(x, [_with_exact_quotients(source, depth - 1) for source in x.inputs])
    return x


def _expand(node: Node) -> Node | None:
    if node.op in _ROUNDINGS or (node.op == "cast" and is_integer(node.dtype)):
        return ops.with_inputs(node, [_with_exact_quotients(node.inputs[0])])
    if node.op == "attention":
        return in_query_blocks(node, lambda block: block)
    expansion = _EXPANSIONS.get(node.op)
    expanded = expansion(node) if expansion else None
    if expanded and node.op in ("rotary", "causal_attention", "linear_attention"):
        return rewrite([expanded], [_expand], node.inputs)[0]
    return expanded


_EXPANSIONS = {
    "slice": _forwards,
    "take": _short_indices,
    "pool": _pool,
    "normalize": _norm_of_many_rows,
    "where": _leaky,
    "rotary": rotary,
    "causal_attention": masked_attention,
    "linear_attention": lambda node: one_token(node) if same(node.inputs[0].shape[1], 1) else None,
}

PASSES = (Pass("unrounded", unrounded), Pass("integer_matmul", integers.integer_matmul), Pass("expand", _expand))


def _is_bounded(node: Node) -> bool:
    bounds = [each for each in map(scalar_value, node.inputs) if each is not None]
    return bool(bounds) and not math.isnan(bounds[0])


def _has_few_tiles(node: Node) -> bool:
    keys = node.inputs[1].shape[-2] if node.op == "attention" else 1
    return all(side <= _LONGEST_MATRIX for side in (product(node.shape[:-1]), node.shape[-1], keys))


_ALWAYS = *BINARY, *UNARY, "concat", "pad", "cast"
_CONDITIONS: dict[str, Callable[[Node], bool]] = {
    "maximum": _is_bounded,
    "minimum": _is_bounded,
    "matmul": _has_few_tiles,
    "attention": _has_few_tiles,
    "softmax": lambda node: node.shape[-1] <= _LONGEST_ROW,
    "take": lambda node: node.size <= _LONGEST_ROW * node.inputs[1].size,
    "update_slice": lambda node: len(node.inputs) == 2,
    "normalize": lambda node: node.attrs["epsilon"] >= 0,
    "reduce": lambda node: node.attrs["kind"] in ("sum", "mean"),
    "conv": lambda node: node.ndim <= 5,
    "pool": lambda node: node.attrs["kind"] == "max" and node.ndim <= 4 and set(node.attrs["dilations"]) == {1},
}


def _sizes_touched(node: Node) -> list[Dim]:
    """In elements, with the temporaries that its lowering makes."""
    sizes = [node.size, *(size for each in node.inputs for size in (each.size, unmoved(each).size))]
    if node.op in ("matmul", "attention"):
        sizes += [product((*node.shape[:-2], *each.shape[-2:])) for each in node.inputs]
    if node.op == "attention":
        sizes.append(product(node.shape[:-1]) * node.inputs[1].shape[-2])
    if node.op == "conv":
        x, pads = node.inputs[0], node.attrs["pads"]
        sizes.append(product((*x.shape[:2], *(size + sum(pad) for size, pad in zip(x.shape[2:], pads)))))
    return sizes


def why_on_host(node: Node, tensor_bytes: int) -> str | None:
    if node.op not in _ALWAYS and node.op not in _CONDITIONS:
        return f"ggml has no exact {node.op} on Vulkan"
    types = [node.dtype, *(each.dtype for each in node.inputs)]
    if node.op == "take" and types[-1] == _INT32:
        types.pop()
    if odd := [each for each in types if each not in (FLOATS if node.op in _COPIES else (FLOAT32,))]:
        return f"ggml has no {node.op} of {odd[0]} on Vulkan"
    if node.op in _CONDITIONS and not _CONDITIONS[node.op](node):
        return f"ggml has no such {node.op} on Vulkan"
    if any(size * FLOAT32.itemsize > tensor_bytes for size in _sizes_touched(node)):
        return f"ggml's shaders reach at most {tensor_bytes:,} bytes of a tensor on this GPU"
    return None
