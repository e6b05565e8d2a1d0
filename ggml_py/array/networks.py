"""The layers of neural networks. Images and signals are [batch, channels, ...]."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from ggml_py.array import statistics
from ggml_py.array.base import Array, as_shape, asarray, normalize_axis, promote
from ggml_py.array.creation import arange, zeros
from ggml_py.array.elements import exp, log1p, where
from ggml_py.array.indexing import put_nd
from ggml_py.array.shaping import concat, flatten, flip, moveaxis, pad, permute_dims, reshape, slice_axis
from ggml_py.errors import InvalidType
from ggml_py.ir import ops
from ggml_py.ir.reference import is_float
from ggml_py.ir.sizes import Dim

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
        and min(*window, *strides, *dilations, groups) > 0
        and x.shape[1] == w.shape[0]
        and w.shape[0] % groups == 0,
        f"input {list(x.shape)} does not fit weights {list(w.shape)} in {groups} group(s), "
        f"with strides {list(strides)} and dilations {list(dilations)}",
    )
    ops.check_window(window, strides, dilations, pads)
    # With no dilation, the taps of a phase lie a stride apart and read neighbouring elements.
    common = list(map(math.gcd, strides, dilations))
    periods, spacings = ([n // by for n, by in zip(each, common)] for each in (strides, dilations))
    w = reshape(w, (groups, w.shape[0] // groups, *w.shape[1:]))
    phases = _phases(x, w, periods, spacings, [])
    order = (0, 1, rank + 2, *_interleave(range(rank + 3, phases.ndim), range(2, rank + 2)))
    sizes = [size * period for size, period in zip(phases.shape[rank + 3 :], periods, strict=True)]
    result = reshape(permute_dims(phases, order), (x.shape[0], w.shape[2] * groups, *sizes))
    for axis, (size, taps, stride, dilation, (before, after)) in enumerate(
        zip(x.shape[2:], window, strides, dilations, pads, strict=True), 2
    ):
        whole = (size - 1) * stride + (taps - 1) * dilation + 1
        ops.require(whole - after >= before, f"pads {list(pads)} cut more than the whole result")
        result = result if dilation == 1 else _spread(result, axis, stride, dilation)
        grow = [(0, 0)] * axis + [(max(-before, 0), max(whole - after - result.shape[axis], 0))]
        result = pad(result, grow + [(0, 0)] * (result.ndim - axis - 1))
        result = slice_axis(result, axis, max(before, 0), max(before, 0) + whole - after - before)
    return result


def _phases(x: Array, w: Array, periods: list[int], spacings: list[int], lengths: list[Dim]) -> Array:
    """[batch, groups, *phases, filters, *places], from `w` [groups, channels, filters, *window].

    The axes that have `lengths` are split into taps and phases already. Phases with a tap more than the others get a
    convolution of their own: a zero in place of the missing tap would make NaN of an infinite input.
    """
    if (done := len(lengths)) == len(periods):
        taps, phases = w.shape[3::2], w.shape[4::2]
        shape = (x.shape[0], w.shape[0], *phases, w.shape[2], *lengths)
        tap_axes, phase_axes = range(3, w.ndim, 2), range(4, w.ndim, 2)
        filters = flatten(permute_dims(flip(w, axis=tap_axes), (0, *phase_axes, 2, 1, *tap_axes)), 0, done + 2)
        pads = [((t - 1) * by, length - size) for t, by, length, size in zip(taps, spacings, lengths, x.shape[2:])]
        return reshape(conv(x, filters, dilations=spacings, pads=pads, groups=int(w.shape[0])), shape)
    axis, period = 3 + 2 * done, periods[done]
    fewest, longer = divmod(int(w.shape[axis]), period)
    most = fewest + (longer > 0)
    w = pad(w, [(0, -w.shape[axis] % period * (at == axis)) for at in range(w.ndim)])
    w = reshape(w, (*w.shape[:axis], most, period, *w.shape[axis + 1 :]))
    shares = [slice_axis(w, axis + 1, 0, longer)] * (longer > 0)
    shares += [slice_axis(slice_axis(w, axis + 1, longer), axis, 0, fewest)] * (fewest > 0)
    lengths = [*lengths, x.shape[2 + done] + (most - 1) * spacings[done]]
    y = concat([_phases(x, share, periods, spacings, lengths) for share in shares], axis=2 + done)
    return pad(y, [(0, (period - y.shape[at]) * (at == 2 + done)) for at in range(y.ndim)])  # phases with no tap


def _interleave(first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    return [each for pair in zip(first, second, strict=True) for each in pair]


def _spread(x: Array, axis: int, stride: int, dilation: int) -> Array:
    """Place q of phase r, moved to q · stride + r · dilation, with zeros where none lands."""
    period, places = stride // math.gcd(stride, dilation), arange(x.shape[axis])
    targets = places // period * stride + places % period * dilation
    rows = moveaxis(x, axis, 0)
    blank = zeros((x.shape[axis] // period * stride + (period - 1) * dilation, *rows.shape[1:]), dtype=x.dtype)
    return moveaxis(put_nd(blank, targets[:, None], rows), 0, axis)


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
    """softmax(q @ kᵀ · scale + mask) @ v, over the last two axes. The plan fuses it, however it is written.

    A boolean mask is true where a query may see a key. A query that may see none gives zeros.
    """
    scores = q @ k.mT * (1 / math.sqrt(int(q.shape[-1]) or 1) if scale is None else scale)
    if mask is None:
        return softmax(scores) @ v
    mask = asarray(mask)
    if is_float(mask.dtype):
        return softmax(scores + mask) @ v
    if mask.dtype != bool:
        raise InvalidType(f"a mask is of booleans, or of floats to add to the scores, not {mask.dtype}")
    sees_any = statistics.any(mask, axis=-1 if mask.ndim else None, keepdims=True)
    bias = where(mask | ~sees_any, 0.0, -math.inf).astype(scores.dtype)
    return where(sees_any, softmax(scores + bias) @ v, 0)
