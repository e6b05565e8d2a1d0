"""Gathering and scattering."""

import functools
from collections.abc import Callable
from typing import Literal

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import normalize_axis
from ggml_py.array.creation import in_numpy
from ggml_py.array.indexing import Combine, update_rows, update_slice
from ggml_py.ir.ops import require
from ggml_py.ir.reference import is_float
from ggml_py.ir.sizes import Dim
from ggml_py.ir.values import is_free_to_read
from ggml_py.onnx.operators.common import along, extremes, require_shape, widen
from ggml_py.onnx.registry import operator

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_COMBINE: dict[str, Combine] = {"none": "replace", "add": "sum", "mul": "prod", "max": "max", "min": "min"}


@operator("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return xp.take(x, indices, axis=axis)


@operator("GatherElements", since=11)
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return xp.take_along_axis(x, indices, axis=axis, broadcast=False)


@operator("GatherND", since=11)
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    return xp.take_nd(x, indices, batch_dims=batch_dims)


def _require_alike(x: Array, updates: Array) -> None:
    require(x.dtype.hasobject == updates.dtype.hasobject, "strings and numbers cannot update each other")


def _scatter(put: Callable[..., Array], x: Array, indices: Array, updates: Array, reduction: Reduction) -> Array:
    _require_alike(x, updates)
    require(not x.dtype.hasobject or reduction in ("none", "add"), f"strings have no reduction {reduction!r}")
    if reduction != "mean":
        return put(x, indices, updates, combine=_COMBINE[reduction])
    wide = widen(x) if is_float(x.dtype) or x.dtype == xp.uint64 else x.astype(xp.int64)
    total = put(wide, indices, updates, combine="sum")
    count = put(xp.ones_like(wide), indices, xp.ones_like(updates), combine="sum")
    return (total / count if is_float(x.dtype) else total // count).astype(x.dtype)


@operator("Scatter", since=9)
@operator("ScatterElements", since=11)
def scatter_elements(
    x: Array,
    indices: Array,
    updates: Array,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
) -> Array:
    require(indices.shape == updates.shape, f"indices {list(indices.shape)} and updates {list(updates.shape)} differ")
    return _scatter(functools.partial(xp.put_along_axis, axis=axis), x, indices, updates, reduction)


@operator("ScatterND", since=11)
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none") -> Array:
    require(indices.ndim > 0, "indices must have at least one axis")
    expected = (*indices.shape[:-1], *x.shape[indices.shape[-1] :])
    require(updates.shape == expected, f"updates have shape {list(updates.shape)}, and need {list(expected)}")
    return _scatter(xp.put_nd, x, indices, updates, reduction)


@operator("TensorScatter", since=24)
def tensor_scatter(
    cache: Array,
    update: Array,
    starts: Array | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Array:
    axis = normalize_axis(axis, cache.ndim)
    _require_alike(cache, update)
    require_shape("update", update, (*cache.shape[:axis], None, *cache.shape[axis + 1 :]), past_cache=cache)
    require_shape("write_indices", starts, cache.shape[:1], past_cache=cache)
    require(
        axis > 0 and update.shape[axis] <= cache.shape[axis],
        f"cannot write {list(update.shape)} into {list(cache.shape)} along axis {axis}",
    )
    if mode == "linear" and (written := _written_as_blocks(cache, update, starts, axis)) is not None:
        return written
    places = along(xp.arange(update.shape[axis]), axis, cache.ndim)
    places = places if starts is None else places + along(starts, 0, cache.ndim)
    places = places % cache.shape[axis] if mode == "circular" else places
    places = xp.check_index(places, cache.shape[axis], from_end=False)
    return xp.put_along_axis(cache, xp.broadcast_to(places, update.shape), update, axis=axis)


def _written_as_blocks(cache: Array, update: Array, starts: Array | None, axis: int) -> Array | None:
    """None unless the starts are known as sizes, and in range. A scatter reports those that are not."""
    corner: list[Dim] = [0] * cache.ndim
    if starts is None:
        return update_slice(cache, update, corner)
    if starts.dtype.kind not in "iu" or not is_free_to_read(starts.node) or cache.shape[0] == 0:
        return None
    first, last = extremes(starts)
    if not (first >= 0 and last <= cache.shape[axis] - update.shape[axis]):
        return None
    corner[axis] = first
    return update_slice(cache, update, corner) if first == last else update_rows(cache, update, starts, axis=axis)


def reverse_prefixes(x: Array, lengths: Array, time_axis: int, batch_axis: int) -> Array:
    """Each sequence's first `lengths` steps in reverse, and the rest as they were."""
    steps, ends = along(xp.arange(x.shape[time_axis]), time_axis, x.ndim), along(lengths, batch_axis, x.ndim)
    sources = xp.where(steps < ends, ends - 1 - steps, steps)
    return xp.take_along_axis(x, xp.broadcast_to(sources, x.shape), axis=time_axis)


@operator("ReverseSequence", since=10)
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    require({batch_axis, time_axis} == {0, 1}, f"axes {batch_axis} and {time_axis} must be 0 and 1, in either order")
    require(x.ndim >= 2, f"the input has shape {list(x.shape)}, and needs a batch axis and a time axis")
    require_shape("sequence_lens", lengths, (x.shape[batch_axis],), input=x)
    return reverse_prefixes(x, checked_lengths(lengths, x.shape[time_axis]), time_axis, batch_axis)


def checked_lengths(lengths: Array, longest: Dim) -> Array:
    return in_numpy(_check_lengths, lengths, shape=lengths.shape, dtype=xp.int64, sizes=[longest])


def _check_lengths(lengths: np.ndarray, longest: int) -> np.ndarray:
    for length in lengths.tolist():
        require(0 <= length <= longest, f"a sequence's length must be from 0 to {longest}, not {length}")
    return lengths
