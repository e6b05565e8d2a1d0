"""The primitives. Each checks its operands, works out its shape, and drops itself where it would do nothing.

Axes are non-negative here, and dtypes already match: `array` is the layer that forgives.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggml_py.core.enums import Type
from ggml_py.errors import InvalidArgument, Unsupported
from ggml_py.ir.blocks import BlockFormat
from ggml_py.ir.limits import MAX_WINDOW
from ggml_py.ir.node import Node, constant, emit, from_sizes, to_sizes
from ggml_py.ir.primitives import PRIMITIVES
from ggml_py.ir.reference import is_integer, window_count
from ggml_py.ir.sizes import Dim, Shape, Size, agree, hint, product, same, total

BOOL, INT64, FLOAT32 = np.dtype(np.bool_), np.dtype(np.int64), np.dtype(np.float32)
COMPARISONS = {name for name, primitive in PRIMITIVES.items() if primitive.compares}
MOST_PARTS = 256  # of one concat: planning looks at the others for each
Pads = tuple[tuple[Dim, Dim], ...]


def require(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidArgument(message)


def same_shape(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def _simplest(a: Dim, b: Dim) -> Dim:
    return min(a, b, key=lambda size: len(size.terms) if isinstance(size, Size) else 0)


def broadcast_shapes(*shapes: Shape) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if same(result[axis], 1):
                result[axis] = size
            elif same(size, 1):
                continue
            elif agree(size, result[axis]):
                result[axis] = _simplest(result[axis], size)
            elif agree(result[axis], 1):
                result[axis] = size
            else:
                require(size == 1, f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    return tuple(result)


def scalar(value: Any, dtype: np.dtype) -> Node:
    if isinstance(value, Size):
        return cast(from_sizes(np.array(value, object), INT64), dtype)
    with np.errstate(over="ignore"):
        return constant(np.array(value, dtype))


def iota(size: Dim) -> Node:
    return emit("iota", (), (size,), INT64, size=size)


def elementwise(op: str, *inputs: Node) -> Node:
    shape = broadcast_shapes(*(x.shape for x in inputs))
    return emit(op, inputs, shape, BOOL if op in COMPARISONS else inputs[-1].dtype)


def cast(x: Node, dtype: np.dtype) -> Node:
    if x.dtype == dtype:
        return x
    if x.op == "sizes" and (sizes := to_sizes(x)) is not None:
        if dtype == BOOL:
            return elementwise("not_equal", x, scalar(0, x.dtype))
        if is_integer(dtype) and dtype.kind == "i" and all(abs(size) <= np.iinfo(dtype).max for size in sizes.flat):
            return from_sizes(sizes, dtype)
    return emit("cast", (x,), x.shape, dtype, dtype=dtype)


def bitcast(x: Node, dtype: np.dtype) -> Node:
    require(x.dtype.itemsize == dtype.itemsize, f"{x.dtype} and {dtype} differ in width")
    return x if x.dtype == dtype else emit("bitcast", (x,), x.shape, dtype, dtype=dtype)


def dequantize(
    operands: Sequence[Node],
    format: Type | BlockFormat,
    shape: Shape,
    dtype: np.dtype = FLOAT32,
    *,
    is_coarse: bool = False,
) -> Node:
    """Bytes in one of ggml's types, or a matrix in blocks. A matmul or a lookup reads constant ones as they are.

    A matmul may round its other operand: to `dtype`, and to 8 bits as well if the weights are coarse.
    """
    attrs = {"format": format, "shape": shape, "is_half": dtype == np.float16, "is_coarse": is_coarse}
    wide = emit("dequantize", operands, shape, FLOAT32, **attrs)
    return emit("cast", (wide,), shape, dtype, dtype=dtype, implicit=True) if dtype.itemsize == 2 else cast(wide, dtype)


def check_index(indices: Node, size: Dim, from_end: bool = True) -> Node:
    """Indices made non-negative. One that is out of range is an error when the trace runs."""
    if indices.dtype == np.uint64:  # or the largest would count from the end
        indices = elementwise("minimum", indices, scalar(2**63 - 1, indices.dtype))
    indices, lowest = cast(indices, INT64), -size if from_end else 0
    if indices.value is not None and indices.value.size == 1 and lowest <= (only := int(indices.value.item())) < size:
        return reshape(scalar(only + size if only < 0 else only, INT64), indices.shape)
    return emit("check_index", (indices,), indices.shape, INT64, size=size, from_end=from_end)


def reshape(x: Node, shape: Shape) -> Node:
    require(product(shape) == x.size, f"cannot reshape {list(x.shape)} to {list(shape)}")
    x = x.inputs[0] if x.op == "reshape" else x
    return x if same_shape(x.shape, shape) else emit("reshape", (x,), shape, x.dtype, shape=shape)


def transpose(x: Node, axes: tuple[int, ...]) -> Node:
    require(sorted(axes) == list(range(x.ndim)), f"{list(axes)} is no permutation of {x.ndim} axes")
    if x.op == "transpose":
        x, axes = x.inputs[0], tuple(x.attrs["axes"][axis] for axis in axes)
    if axes == tuple(range(x.ndim)):
        return x
    return emit("transpose", (x,), tuple(x.shape[axis] for axis in axes), x.dtype, axes=axes)


def swap_last_axes(x: Node) -> Node:
    return transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def broadcast(x: Node, shape: Shape) -> Node:
    fits = x.ndim <= len(shape) and all(agree(a, b) or a == 1 for a, b in zip(x.shape[::-1], shape[::-1], strict=False))
    require(fits and all(size >= 0 for size in shape), f"cannot broadcast {list(x.shape)} to {list(shape)}")
    return x if same_shape(x.shape, shape) else emit("broadcast", (x,), shape, x.dtype, shape=shape)


def slice_(x: Node, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Node:
    """`shape[i]` elements of each axis, from `starts[i]` by `steps[i]`. The caller keeps them inside."""
    if same_shape(x.shape, shape) and all(step == 1 for step in steps):
        return x
    return emit("slice", (x,), shape, x.dtype, starts=starts, steps=steps, shape=shape)


def slice_axis(x: Node, axis: int, start: Dim, size: Dim) -> Node:
    return slice_(x, _replace((0,) * x.ndim, axis, start), (1,) * x.ndim, _replace(x.shape, axis, size))


def update_slice(x: Node, update: Node, starts: Shape) -> Node:
    """`x` with `update` in place of the block that begins at `starts`."""
    require(
        x.ndim == update.ndim == len(starts)
        and all(start >= 0 and start + size <= room for start, size, room in zip(starts, update.shape, x.shape)),
        f"cannot write {list(update.shape)} into {list(x.shape)} at {list(starts)}",
    )
    if same_shape(x.shape, update.shape):
        return update
    return emit("update_slice", (x, update), x.shape, x.dtype, starts=starts)


def update_rows(x: Node, update: Node, shifts: Node, axis: int) -> Node:
    """An `update_slice` in which each row begins at its own place along an axis. The caller keeps them inside."""
    assert axis > 0 and shifts.ndim == 1
    return emit("update_slice", (x, update, shifts), x.shape, x.dtype, starts=(0,) * x.ndim, axis=axis)


def _replace(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def concat(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    require(
        all(_replace(part.shape, axis) == _replace(first.shape, axis) and part.ndim == first.ndim for part in parts),
        f"cannot join {', '.join(str(list(part.shape)) for part in parts[:8])} along axis {axis}",
    )
    parts = [part for part in parts if not same(part.shape[axis], 0)] or [first]
    if len(parts) == 1:
        return parts[0]
    if len(parts) > MOST_PARTS:
        return concat([concat(parts[at : at + MOST_PARTS], axis) for at in range(0, len(parts), MOST_PARTS)], axis)
    shape = _replace(first.shape, axis, total(part.shape[axis] for part in parts))
    return emit("concat", parts, shape, first.dtype, axis=axis)


def pad(x: Node, value: Node, pads: Pads) -> Node:
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, pads, strict=True))
    return x if same_shape(x.shape, shape) else emit("pad", (x, value), shape, x.dtype, pads=pads)


def take(x: Node, indices: Node, axis: int) -> Node:
    """`indices` are in range: they come from `check_index`, or from arithmetic that cannot leave it."""
    shape = _replace(x.shape, axis, *indices.shape)
    if same(indices.size, 1) and (known := to_sizes(indices)) is not None:
        return reshape(slice_axis(x, axis, known.item(), 1), shape)
    return emit("take", (x, indices), shape, x.dtype, axis=axis)


def scatter(x: Node, indices: Node, updates: Node, kind: str) -> Node:
    """`x` with row `indices[i]` replaced by, or combined with, `updates[i]`, in order. Indices are as for `take`."""
    require(
        updates.shape == (*indices.shape, *x.shape[1:]) and indices.ndim == 1,
        f"updates of shape {list(updates.shape)} do not fit {list(indices.shape)} rows of {list(x.shape)}",
    )
    return x if agree(updates.size, 0) else emit("scatter", (x, indices, updates), x.shape, x.dtype, kind=kind)


def reduce(x: Node, kind: str, axes: tuple[int, ...]) -> Node:
    """Sum, mean, prod, max or min over `axes`, which stay with size 1; or the first argmax or argmin over one."""
    finds_index = kind.startswith("arg")
    require(not finds_index or x.shape[axes[0]] > 0, f"{kind} of an empty axis")
    if not finds_index and all(same(x.shape[axis], 1) for axis in axes):
        return x
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return emit("reduce", (x,), shape, INT64 if finds_index else x.dtype, kind=kind, axes=tuple(sorted(axes)))


def cumsum(x: Node, axis: int) -> Node:
    return emit("cumsum", (x,), x.shape, x.dtype, axis=axis)


def argsort(x: Node, descending: bool) -> Node:
    """Along the last axis. Ties keep their order, and NaN is the largest."""
    return emit("argsort", (x,), x.shape, INT64, descending=descending)


def matmul(a: Node, b: Node) -> Node:
    require(a.shape[-1] == b.shape[-2], f"cannot multiply matrices {list(a.shape)} and {list(b.shape)}")
    return emit("matmul", (a, b), (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)


def check_window(window: Shape, strides: tuple[int, ...], dilations: tuple[int, ...], pads: Pads) -> None:
    spans = [(size - 1) * dilation for size, dilation in zip(window, dilations)]
    measures = (product(window), *strides, *dilations, *spans, *(abs(n) for pair in pads for n in pair))
    if any(n > MAX_WINDOW for n in measures):
        raise Unsupported(
            f"window {list(window)}, strides {list(strides)}, dilations {list(dilations)} and pads {list(pads)} "
            f"go beyond the limit of {MAX_WINDOW:,}"
        )


def _windows(x: Node, window: Shape, strides: tuple[int, ...], dilations: tuple[int, ...], pads: Pads) -> Shape:
    rank = x.ndim - 2
    require(
        rank > 0 and len(window) == len(strides) == len(dilations) == len(pads) == rank,
        f"window {list(window)}, strides, dilations and pads need one entry per spatial axis of {list(x.shape)}",
    )
    require(
        all(n > 0 for n in (*window, *strides, *dilations)) and all(n >= 0 for pair in pads for n in pair),
        f"window {list(window)}, strides {list(strides)} and dilations {list(dilations)} must be positive, "
        f"and pads {list(pads)} not negative",
    )
    check_window(window, strides, dilations, pads)
    counts = tuple(map(window_count, x.shape[2:], window, strides, dilations, pads))
    require(all(count >= 0 for count in counts), f"window {list(window)} is larger than input {list(x.shape)}")
    return counts


def conv(x: Node, w: Node, strides: tuple[int, ...], dilations: tuple[int, ...], pads: Pads, groups: int) -> Node:
    """Cross-correlation of `x` [batch, channels, ...] with `w` [filters, channels / groups, ...]."""
    counts = _windows(x, w.shape[2:], strides, dilations, pads)
    require(
        groups > 0 and x.shape[1] == w.shape[1] * groups and w.shape[0] % groups == 0,
        f"input {list(x.shape)} does not fit weights {list(w.shape)} in {groups} group(s)",
    )
    shape = (x.shape[0], w.shape[0], *counts)
    return emit("conv", (x, w), shape, x.dtype, strides=strides, dilations=dilations, pads=pads, groups=groups)


def pool(
    x: Node,
    kind: str,
    window: tuple[int, ...],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: Pads,
) -> Node:
    """Max or sum over windows of `x` [batch, channels, ...]. Padding counts for nothing."""
    shape = (*x.shape[:2], *_windows(x, window, strides, dilations, pads))
    return emit("pool", (x,), shape, x.dtype, kind=kind, window=window, strides=strides, dilations=dilations, pads=pads)


def softmax(x: Node) -> Node:
    """Along the last axis."""
    return emit("softmax", (x,), x.shape, x.dtype)


def normalize(x: Node, epsilon: float, centre: bool) -> Node:
    """Layer norm along the last axis, or RMS norm without `centre`; no scale or shift."""
    return emit("normalize", (x,), x.shape, x.dtype, epsilon=epsilon, centre=centre)


def moments(x: Node, scale: Node, groups: int, epsilon: float) -> Node:
    """For group norm of `x` [batch, channels, ...]: each channel's mean, and its scale over the standard deviation."""
    return emit("moments", (x, scale), (2, *x.shape[:2]), x.dtype, groups=groups, epsilon=epsilon)


def attention(q: Node, k: Node, v: Node, mask: Node | None, scale: float, zero_nan: bool) -> Node:
    """softmax(q @ kᵀ · scale + mask) @ v. With `zero_nan`, weights that are NaN count as 0."""
    inputs = (q, k, v) if mask is None else (q, k, v, mask)
    shape = (*broadcast_shapes(*(x.shape[:-2] for x in inputs)), q.shape[-2], v.shape[-1])
    return emit("attention", inputs, shape, q.dtype, scale=scale, zero_nan=zero_nan)


def causal_attention(q: Node, k: Node, v: Node, shifts: Node | None, scale: float, offset: Dim, window: int) -> Node:
    """Query i sees the keys up to i + offset + shift, or with a `window` only the last so many of those.

    `shifts` are integers [..., 1, 1]. A query that sees no key gives zeros. Past the last query's last key, keys and
    values may hold anything.
    """
    inputs = (q, k, v) if shifts is None else (q, k, v, shifts)
    shape = (*broadcast_shapes(*(x.shape[:-2] for x in inputs)), q.shape[-2], v.shape[-1])
    return emit("causal_attention", inputs, shape, q.dtype, scale=scale, offset=offset, window=window)


def rotary(x: Node, cos: Node, sin: Node, pairs: int, interleaved: bool) -> Node:
    """Turns pairs of the last axis's leading elements: neighbours, or else those that are `pairs` apart.

    The tables broadcast to `x` but for that axis, where they have an entry for each pair, or for each of its elements.
    """
    require(2 * pairs <= x.shape[-1], f"{pairs} angles are too many for heads of shape {list(x.shape)}")
    return emit("rotary", (x, cos, sin), x.shape, x.dtype, pairs=pairs, interleaved=interleaved) if pairs else x


def linear_attention(operands: Sequence[Node], retrieves: bool) -> Node:
    """For each token in turn: S = exp(decay) · S; S += k ⊗ beta · (v - kᵀS, or v unless it `retrieves`); y = qᵀS.

    The operands are q, k, v, decay and beta, each [batch, steps, heads, ...], and the first state [batch, heads, key,
    value]. A head has several queries, and one decay or one for each element of its key. The result is flat: every y,
    and then the last state.
    """
    q, _, v, *_, state = operands
    shape = (product(q.shape[:-1]) * v.shape[-1] + state.size,)
    return emit("linear_attention", operands, shape, q.dtype, retrieves=retrieves)


def expert_matmul(x: Node, matrices: Node, chosen: Node, experts: int) -> Node:
    """`x` [tokens, choices or 1, depth] times the transposed matrix of each choice in `chosen` [tokens, choices].

    The experts' matrices lie one under another, and the choices are in range.
    """
    shape = (*chosen.shape, matrices.shape[0] // experts)
    return emit("expert_matmul", (x, matrices, chosen), shape, x.dtype, experts=experts)


def host(
    function: Callable[..., Any],
    inputs: Sequence[Node],
    shape: Shape,
    dtype: np.dtype,
    sizes: Shape,
    varies: bool,
) -> Node:
    """`function(*inputs, *sizes)` in numpy. One that `varies` from run to run is never folded or shared."""
    require(all(hint(size) >= 0 for size in shape), f"negative size in {list(shape)}")
    return emit("host", inputs, shape, dtype, function=function, sizes=sizes, varies=varies)


def with_inputs(node: Node, inputs: Sequence[Node]) -> Node:
    """The same primitive on other inputs of the same shapes."""
    if all(new is old for new, old in zip(inputs, node.inputs, strict=True)):
        return node
    return emit(node.op, inputs, node.shape, node.dtype, **node.attrs)
