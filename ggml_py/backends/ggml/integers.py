"""Quantised arithmetic as oneDNN's matmuls of bytes where those are exact, and otherwise in floats."""

import functools
from collections.abc import Sequence

import numpy as np

from ggml_py.compiler.rewriting import scalar_value, unmoved
from ggml_py.ir import ops
from ggml_py.ir.node import Node, emit
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import product, same
from ggml_py.ir.values import constant_value

_INT8, _UINT8, _INT32 = map(np.dtype, (np.int8, np.uint8, np.int32))
_EXACT_IN_FLOAT32 = 1 << 24


def _magnitude(node: Node) -> int | None:
    """A bound on an integer node that was widened from 8 bits, and perhaps had a zero point taken off."""
    node = unmoved(node)
    if widens_bytes(node):
        return 255
    if node.value is not None:
        return int(np.abs(node.value.astype(np.int64)).max(initial=1))
    if node.op == "subtract":
        a, b = map(_magnitude, node.inputs)
        return a + b if a and b else None
    return None


def _summed_axes(op: str, w: Node) -> tuple[int, ...]:
    return (w.ndim - 2,) if op == "matmul" else tuple(range(1, w.ndim))


def _absolute_sums(w: Node, op: str) -> np.ndarray:
    """Of each output channel's weights."""
    return np.abs(constant_value(w), dtype=np.int32).sum(_summed_axes(op, w), np.int64)


def _sums_are_exact(bound: int, w: Node, op: str) -> bool:
    """Whether float32 holds every sum of these weights times numbers up to `bound`."""
    return w.is_constant and bound * int(_absolute_sums(w, op).max()) <= _EXACT_IN_FLOAT32


def _as_integers(whole: Node) -> Node:
    return emit("cast", [whole], whole.shape, _INT32, dtype=_INT32, exact=True)


def integer_matmul(node: Node) -> Node | None:
    """numpy has no fast integer matmuls. Floats are exact for sums short enough, so add up several of those."""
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
    x, w = centred_in_floats(x) or x, centred_in_floats(w) or w
    parts = (
        [(x, w)]
        if run >= depth
        else [
            (ops.slice_axis(x, x_axis, at, min(run, depth - at)), ops.slice_axis(w, w_axis, at, min(run, depth - at)))
            for at in range(0, depth, run)
        ]
    )
    sums = (_as_integers(getattr(ops, node.op)(*part, **node.attrs)) for part in parts)
    return functools.reduce(functools.partial(ops.elementwise, "add"), sums)


def widens_bytes(node: Node) -> bool:
    return node.op == "cast" and node.inputs[0].dtype in (_INT8, _UINT8)


def _cast(node: Node, dtype: np.dtype) -> Node:
    """Straight from the bytes that it widens, if it does. Each layer's zero point would take several steps."""
    return ops.cast(node.inputs[0] if widens_bytes(node) and node.dtype in (_INT32, FLOAT32) else node, dtype)


def _levels_and_zero(node: Node) -> tuple[Node, Node | None] | None:
    """The bytes that this node widens, and the one zero point that it takes off."""
    wide, zero = node.inputs if node.op == "subtract" else (node, None)
    fits = widens_bytes(wide) and ops.same_shape(wide.shape, node.shape)
    if not fits or (zero and not (same(zero.size, 1) and _is_level(zero, wide.inputs[0].dtype))):
        return None
    return wide.inputs[0], None if zero and scalar_value(zero) == 0 else zero


def _is_level(number: Node, dtype: np.dtype) -> bool:
    if (value := scalar_value(number)) is not None:
        return value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    while (number := unmoved(number)).op == "cast" and number.dtype in (_INT32, FLOAT32):
        number = number.inputs[0]
    return number.dtype == dtype


def _as_stored(w: Node) -> Node:
    """The int8 weights that these widen, if no zero point moves them. Those can be freed once they are packed."""
    wide = w.inputs[0] if w.op == "cast" and w.inputs[0].dtype == _INT32 else w
    if wide.op == "subtract" and ops.same_shape(wide.inputs[0].shape, w.shape):
        wide = w if constant_value(wide.inputs[1]).any() else wide.inputs[0]
    return wide.inputs[0] if wide.op == "cast" and wide.inputs[0].dtype == _INT8 else w


def _in_int8(w: Node) -> Node:
    """Weights that are known to fit. Taking a zero point off in bytes wraps around to the same, without wide copies."""
    if w.op == "subtract" and w.dtype == _INT32 and widens_bytes(w.inputs[0]):
        return ops.elementwise("subtract", ops.cast(w.inputs[0].inputs[0], _INT8), ops.cast(w.inputs[1], _INT8))
    return ops.cast(w, _INT8)


def _weights_fit(w: np.ndarray, channels: int, largest: int) -> bool:
    """In int8, and in the sums of two products that oneDNN may keep in 16 bits.

    Those pair neighbouring input channels, so a weight may be larger where its neighbours are smaller. An odd channel
    out could be paired with anything.
    """
    low, high, rows = int(w.min()), int(w.max()), np.moveaxis(w, channels, 0)
    if low < -128 or high > 127:
        return False
    if max(-low, high) <= largest:
        return True
    return len(rows) % 2 == 0 and np.abs(np.add(rows[:-1], rows[1:], dtype=np.int16)).max() <= 2 * largest


def _of_bytes(node: Node, x: Node, w: Node, largest_weight: int) -> Node | None:
    """The matmul `node` of these whole numbers, as x · w - zero · sum(w), in float32."""
    is_conv = node.op == "conv"
    if not (w.is_constant and w.ndim in ((3, 4, 5) if is_conv else (2,)) and (found := _levels_and_zero(x))):
        return None
    (levels, zero), w = found, _as_stored(w)
    if not (parts := _in_int8_parts(w, 1 if is_conv else 0, largest_weight)):
        return None
    zero, attrs = zero and _cast(zero, FLOAT32), node.attrs
    if levels.dtype == _INT8:  # oneDNN wants them unsigned
        shifted, zero = (
            ops.elementwise("add", each, ops.scalar(128, FLOAT32))
            for each in (ops.cast(levels, FLOAT32), zero or ops.scalar(0, FLOAT32))
        )
        levels = emit("cast", [shifted], x.shape, _UINT8, dtype=_UINT8, exact=True)
        zero = None if scalar_value(zero) == 0 else zero
    if is_conv and zero:  # the padding is the level that stands for 0
        levels = ops.pad(levels, ops.reshape(_cast(zero, _UINT8), ()), ((0, 0), (0, 0), *attrs["pads"]))
        attrs = {**attrs, "pads": ((0, 0),) * (node.ndim - 2)}
    add = functools.partial(ops.elementwise, "add")
    sums = functools.reduce(
        add, [emit(f"byte_{node.op}", (levels, each), node.shape, FLOAT32, **attrs) for each in parts]
    )
    if not zero:
        return sums
    totals = (ops.reduce(ops.cast(each, _INT32), "sum", _summed_axes(node.op, each)) for each in parts)
    by_channel = _by_channel(ops.cast(functools.reduce(add, totals), FLOAT32), node)
    return ops.elementwise("subtract", sums, ops.elementwise("multiply", ops.reshape(zero, ()), by_channel))


def _in_int8_parts(w: Node, channels: int, largest: int) -> list[Node]:
    """That add up to these weights. Unsigned ones may lie up to 255 from their zero point, and then take two."""
    value = constant_value(w)
    if w.dtype == FLOAT32 and w.value is not None and (abs(value) <= 255).all() and (value == np.rint(value)).all():
        w, value = ops.cast(w, _INT32), value.astype(_INT32)  # a small one, whose cast has folded
    if w.dtype.kind != "i":
        return []
    if _weights_fit(value, channels, largest):
        return [_in_int8(w)]
    if largest < 128 or value.min() < -256 or value.max() > 254:
        return []
    half = ops.elementwise("floor_divide", w, ops.scalar(2, w.dtype))
    return [ops.cast(each, _INT8) for each in (half, ops.elementwise("subtract", w, half))]


def _by_channel(numbers: Node, layer: Node) -> Node:
    return ops.reshape(numbers, (numbers.size, *[1] * (layer.ndim - 2 if layer.op == "conv" else 0)))


def byte_matmul(largest_weight: int, node: Node) -> Node | None:
    """A matmul of integers, if float32 holds its result exactly."""
    if node.op not in ("matmul", "conv") or node.dtype != _INT32:
        return None
    x, w = node.inputs
    sums = _of_bytes(node, x, w, largest_weight)
    return _as_integers(sums) if sums and _sums_are_exact(255, _as_stored(w), node.op) else None


def _cannot_wrap(layer: Node, biases: Sequence[Node]) -> bool:
    """A channel with no weights to speak of may have a bias close to the limit."""
    sides = layer.ndim - 2 if layer.op == "conv" else 0
    largest = 255 * _absolute_sums(_as_stored(layer.inputs[1]), layer.op).reshape(-1, *[1] * sides)
    return bool(sum((np.abs(constant_value(each), dtype=np.int64) for each in biases), largest).max() < 1 << 31)


def _has_small_zero_share(layer: Node) -> bool:
    """A zero point's share is taken off in floats, and may cancel nearly all of a sum."""
    found, w = _levels_and_zero(layer.inputs[0]), _as_stored(layer.inputs[1])
    assert found
    levels, zero = found
    shift = 128 if levels.dtype == _INT8 else 0
    known = constant_value(zero).item() if zero and zero.is_constant else 0
    largest = 255 if zero and not zero.is_constant else known + shift
    totals = constant_value(w).sum(_summed_axes(layer.op, w), np.int64)
    return largest * int(abs(totals).max()) <= _EXACT_IN_FLOAT32 // 2


def float_sums(largest_weight: int, node: Node) -> Node | None:
    """Integer sums, with any bias, that are wanted as floats. Only the last place of one past 2²³ may differ."""
    if node.op != "cast" or node.dtype != FLOAT32 or (layer := node.inputs[0]).dtype != _INT32:
        return None
    layer, *biases = layer.inputs if layer.op == "add" else (layer,)
    if layer.op not in ("matmul", "conv") or not ops.same_shape(layer.shape, node.shape):
        return None
    x, w = layer.inputs
    if not all(each.is_constant for each in biases) or not (sums := _of_bytes(layer, x, w, largest_weight)):
        return None
    if not (_cannot_wrap(layer, biases) and _has_small_zero_share(layer)):
        return None
    return ops.elementwise("add", sums, ops.cast(biases[0], FLOAT32)) if biases else sums


def qdq_matmul(largest_weight: int, node: Node) -> Node | None:
    """A matmul of floats that were bytes: one scale for the input, and one for each output channel's weights."""
    if node.op not in ("matmul", "conv") or node.dtype != FLOAT32 or any(each.op != "multiply" for each in node.inputs):
        return None
    (x, x_scale), (w, w_scale) = (each.inputs for each in node.inputs)
    if not (
        w_scale.is_constant and ops.same_shape((*x.shape, *w.shape), (*node.inputs[0].shape, *node.inputs[1].shape))
    ):
        return None
    spans = (1,) * (w.ndim - w_scale.ndim) + w_scale.shape
    if x_scale.value is None or x_scale.size != 1 or any(spans[axis] != 1 for axis in _summed_axes(node.op, w)):
        return None
    scales = ops.elementwise("multiply", ops.reshape(x_scale, ()), _by_channel(w_scale, node))
    sums = np.isfinite(constant_value(scales)).all() and _of_bytes(node, x, w, largest_weight)
    return ops.elementwise("multiply", sums, scales) if isinstance(sums, Node) else None


def centred_in_floats(node: Node) -> Node | None:
    """Bytes less their zero point are exact in float32 too, where the steps can fuse."""
    if node.op != "cast" or node.dtype != FLOAT32 or (whole := node.inputs[0]).dtype != _INT32:
        return None
    if not (found := _levels_and_zero(whole)):
        return None
    levels, zero = (each and _cast(each, FLOAT32) for each in found)
    assert levels
    return ops.elementwise("subtract", levels, zero) if zero else levels


def skip_integers(node: Node) -> Node | None:
    """Whole floats that are cast to integers and back."""
    is_round_trip = node.op == "cast" and node.dtype == FLOAT32 and node.inputs[0].attrs.get("exact")
    return node.inputs[0].inputs[0] if is_round_trip else None


def in_floats(matmul: Node) -> list[Node]:
    """For a matmul of bytes that oneDNN has no kernel for: the nodes that compute it in float32."""
    x, w = (ops.cast(each, FLOAT32) for each in matmul.inputs)
    return [x, emit(matmul.op.removeprefix("byte_"), (x, w), matmul.shape, FLOAT32, **matmul.attrs)]
