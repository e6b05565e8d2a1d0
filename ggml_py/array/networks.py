"""The layers of neural networks. Images and signals are [batch, channels, ...]."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from ggml_py.array import statistics
from ggml_py.array.base import Array, as_shape, normalize_axis, promote
from ggml_py.array.elements import exp, log1p, where
from ggml_py.array.shaping import flatten, flip, moveaxis, pad, permute_dims, reshape, slice_axis
from ggml_py.trace import ops
from ggml_py.trace.sizes import Dim, ceil_div

Ints = Sequence[int] | None
Pads = Sequence[tuple[Dim, Dim]] | None


def _geometry(x: Array, strides: Ints, dilations: Ints, pads: Pads) -> tuple[Any, Any, Any]:
    ones = (1,) * (x.ndim - 2)
    pairs = tuple(map(as_shape, pads or [(0, 0)] * len(ones)))
    return tuple(map(int, strides or ones)), tuple(map(int, dilations or ones)), pairs


def conv(
    x: Array,
    w: Array,
    /,
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Pads = None,
    groups: int = 1,
) -> Array:
    """Cross-correlation with `w` [filters, channels / groups, ...], in any number of spatial axes."""
    signal, weights = promote(x, w)
    return Array(ops.conv(signal, weights, *_geometry(x, strides, dilations, pads), groups))


def conv_transpose(
    x: Array,
    w: Array,
    /,
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Pads = None,
    groups: int = 1,
) -> Array:
    """The transpose of `conv`, with `w` [channels, filters / groups, ...]. Pads cut the result; negative ones grow it.

    Each of the stride's phases is an ordinary convolution over its share of the taps, so no zeros are multiplied.
    """
    strides, dilations, pads = _geometry(x, strides, dilations, pads)
    rank, window = x.ndim - 2, w.shape[2:]
    ops.require(
        rank > 0
        and len(window) == len(strides) == len(dilations) == len(pads) == rank
        and min(*strides, *dilations, groups) > 0
        and x.shape[1] == w.shape[0]
        and w.shape[0] % groups == 0,
        f"input {list(x.shape)} does not fit weights {list(w.shape)} in {groups} group(s), "
        f"with strides {list(strides)} and dilations {list(dilations)}",
    )
    for axis, dilation in enumerate(dilations, 2):
        w = _spread(w, axis, dilation)
    reach, filters = w.shape[2:], w.shape[1] * groups
    taps = list(map(ceil_div, reach, strides))
    w = pad(w, [(0, 0), (0, 0), *((0, t * s - r) for t, s, r in zip(taps, strides, reach, strict=True))])
    w = reshape(w, (groups, w.shape[0] // groups, w.shape[1], *_interleave(taps, strides)))
    tap_axes, phase_axes = range(3, w.ndim, 2), range(4, w.ndim, 2)
    w = permute_dims(flip(w, axis=tap_axes), (0, *phase_axes, 2, 1, *tap_axes))
    phases = conv(x, flatten(w, 0, rank + 2), pads=[(t - 1, t - 1) for t in taps], groups=groups)
    phases = reshape(phases, (x.shape[0], groups, *strides, filters // groups, *phases.shape[2:]))
    order = (0, 1, rank + 2, *_interleave(range(rank + 3, phases.ndim), range(2, rank + 2)))
    sizes = [size * stride for size, stride in zip(phases.shape[rank + 3 :], strides, strict=True)]
    result = reshape(permute_dims(phases, order), (x.shape[0], filters, *sizes))
    for axis, (size, stride, span, (before, after)) in enumerate(
        zip(x.shape[2:], strides, reach, pads, strict=True), 2
    ):
        stop = (size - 1) * stride + span - after
        ops.require(stop >= before, f"pads {list(pads)} cut more than the whole result")
        grow = [(0, 0)] * axis + [(max(-before, 0), max(stop - result.shape[axis], 0))]
        result = pad(result, grow + [(0, 0)] * (result.ndim - axis - 1))
        result = slice_axis(result, axis, max(before, 0), max(before, 0) + stop - before)
    return result


def _interleave(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [each for pair in zip(first, second, strict=True) for each in pair]


def _spread(w: Array, axis: int, dilation: int) -> Array:
    """Taps `dilation` apart, with zeros between."""
    spaced = pad(moveaxis(w, axis, -1)[..., None], [(0, 0)] * w.ndim + [(0, dilation - 1)])
    return w if dilation == 1 else moveaxis(flatten(spaced, -2)[..., : 1 - dilation], -1, axis)


def pool(
    x: Array,
    kind: Literal["max", "sum"],
    window: Sequence[int],
    /,
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Pads = None,
) -> Array:
    """The maximum or sum of each window. Padding counts for nothing."""
    ops.require(kind in ("max", "sum"), f"unknown kind of pooling {kind!r}")
    return Array(ops.pool(x.node, kind, tuple(map(int, window)), *_geometry(x, strides, dilations, pads)))


def softmax(x: Array, /, *, axis: int = -1) -> Array:
    return moveaxis(Array(ops.softmax(*promote(moveaxis(x, axis, -1), floating=True))), -1, axis)


def log_softmax(x: Array, /, *, axis: int = -1) -> Array:
    shifted = x - statistics.max(x, axis=axis, keepdims=True)
    # The peak's own 1 is left out of the sum, so that a log-probability near 0 keeps its digits.
    ties, others = (
        statistics.sum(each, axis=axis, keepdims=True)
        for each in ((shifted == 0).astype(x.dtype), where(shifted == 0, 0, exp(shifted)))
    )
    return shifted - log1p(ties - 1 + others)


def normalize(x: Array, /, *, first_axis: int = -1, epsilon: float = 1e-5, centre: bool = True) -> Array:
    """Layer norm over the axes from `first_axis` on, or RMS norm without `centre`. No scale or shift."""
    (rows,) = promote(flatten(x, normalize_axis(first_axis, x.ndim)), floating=True)
    return reshape(Array(ops.normalize(rows, float(epsilon), centre)), x.shape)


def attention(q: Array, k: Array, v: Array, /, mask: Array | None = None, *, scale: float | None = None) -> Array:
    """softmax(q @ kᵀ · scale + mask) @ v, over the last two axes. The plan fuses it, however it is written."""
    scores = q @ k.mT * (1 / math.sqrt(int(q.shape[-1]) or 1) if scale is None else scale)
    return softmax(scores if mask is None else scores + mask) @ v
