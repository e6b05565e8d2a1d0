"""Rearranging elements. Most of these cost nothing when they run: they become strides."""

import itertools
from collections.abc import Sequence
from typing import Literal

from ggml_py.array.base import Array, ArrayLike, Axes, as_shape, asarray, normalize_axes, normalize_axis, promote
from ggml_py.array.creation import arange
from ggml_py.array.elements import clip
from ggml_py.ir import ops
from ggml_py.ir.sizes import Dim, product, same


def reshape(x: Array, /, shape: Dim | Sequence[Dim]) -> Array:
    sizes = list(as_shape(shape))
    unknown = [axis for axis, size in enumerate(sizes) if size < 0]
    if unknown:
        known = product(size for axis, size in enumerate(sizes) if axis != unknown[0])
        ops.require(
            len(unknown) == 1 and sizes[unknown[0]] == -1 and known != 0 and x.size % known == 0,
            f"cannot reshape {list(x.shape)} to {sizes}",
        )
        sizes[unknown[0]] = x.size // known
    return Array(ops.reshape(x.node, tuple(sizes)))


def flatten(x: Array, /, start: int = 0, stop: int | None = None) -> Array:
    """Axes `start` to `stop`, as in a slice, merged into one."""
    start, stop, _ = slice(start, stop).indices(x.ndim)
    return reshape(x, (*x.shape[:start], product(x.shape[start:stop]), *x.shape[stop:]))


def expand_dims(x: Array, /, axis: int | Sequence[int] = 0) -> Array:
    ndim = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    axes, sizes = normalize_axes(axis, ndim), iter(x.shape)
    return reshape(x, [1 if at in axes else next(sizes) for at in range(ndim)])


def squeeze(x: Array, /, axis: Axes = None) -> Array:
    axes = [at for at, size in enumerate(x.shape) if size == 1] if axis is None else normalize_axes(axis, x.ndim)
    ops.require(all(x.shape[at] == 1 for at in axes), f"cannot squeeze axes {list(axes)} of {list(x.shape)}")
    return reshape(x, [size for at, size in enumerate(x.shape) if at not in axes])


def permute_dims(x: Array, /, axes: Sequence[int]) -> Array:
    return Array(ops.transpose(x.node, normalize_axes(axes, x.ndim)))


def matrix_transpose(x: Array, /) -> Array:
    return x.mT


def moveaxis(x: Array, source: int | Sequence[int], destination: int | Sequence[int], /) -> Array:
    moves = dict(zip(normalize_axes(destination, x.ndim), normalize_axes(source, x.ndim), strict=True))
    others = (axis for axis in range(x.ndim) if axis not in moves.values())
    return permute_dims(x, [moves[axis] if axis in moves else next(others) for axis in range(x.ndim)])


def broadcast_shapes(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    return ops.broadcast_shapes(*map(as_shape, shapes))


def broadcast_to(x: ArrayLike, /, shape: Sequence[Dim]) -> Array:
    return Array(ops.broadcast(asarray(x).node, as_shape(shape)))


def broadcast_arrays(*arrays: Array) -> list[Array]:
    shape = broadcast_shapes(*(x.shape for x in arrays))
    return [broadcast_to(x, shape) for x in arrays]


def slice_axis(x: Array, axis: int, start: Dim | None = None, stop: Dim | None = None, step: int = 1) -> Array:
    """`x[start:stop:step]` along one axis."""
    return x[(*[slice(None)] * normalize_axis(axis, x.ndim), slice(start, stop, step))]


def flip(x: Array, /, *, axis: Axes = None) -> Array:
    for at in normalize_axes(axis, x.ndim):
        x = slice_axis(x, at, step=-1)
    return x


def split(x: Array, sizes: int | Sequence[Dim], /, *, axis: int = 0) -> list[Array]:
    """Pieces of the given sizes, or a given number of equal pieces."""
    axis = normalize_axis(axis, x.ndim)
    sizes = [x.shape[axis] // sizes] * sizes if isinstance(sizes, int) else as_shape(sizes)
    ops.require(
        all(size >= 0 for size in sizes) and sum(sizes) == x.shape[axis],
        f"cannot split an axis of size {x.shape[axis]} into {list(sizes)}",
    )
    starts = itertools.accumulate(sizes, initial=0)
    return [Array(ops.slice_axis(x.node, axis, start, size)) for start, size in zip(starts, sizes)]


def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    return tuple(moveaxis(x, axis, 0))


def concat(arrays: Sequence[ArrayLike], /, *, axis: int | None = 0) -> Array:
    ops.require(len(arrays) > 0, "there is nothing to join")
    parts = promote(*arrays)
    if axis is None:
        return concat([flatten(Array(part)) for part in parts])
    return Array(ops.concat(parts, normalize_axis(axis, parts[0].ndim)))


def stack(arrays: Sequence[ArrayLike], /, *, axis: int = 0) -> Array:
    return concat([expand_dims(asarray(x), axis) for x in arrays], axis=axis)


def tile(x: Array, repetitions: Sequence[Dim], /) -> Array:
    ndim = max(x.ndim, len(repetitions))
    counts, sizes = ((1,) * (ndim - len(each)) + as_shape(each) for each in (repetitions, x.shape))
    spaced = reshape(x, [n for size in sizes for n in (1, size)])
    copies = broadcast_to(spaced, [n for pair in zip(counts, sizes, strict=True) for n in pair])
    return reshape(copies, [count * size for count, size in zip(counts, sizes, strict=True)])


def repeat(x: Array, repeats: Dim, /, *, axis: int | None = None) -> Array:
    x, axis = (flatten(x), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    copies = broadcast_to(expand_dims(x, axis + 1), (*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :]))
    return flatten(copies, axis, axis + 2)


def roll(x: Array, /, shift: int, *, axis: int | None = None) -> Array:
    if axis is None:
        return reshape(roll(flatten(x), shift, axis=0), x.shape)
    cut = -shift % (x.shape[normalize_axis(axis, x.ndim)] or 1)
    return concat([slice_axis(x, axis, cut), slice_axis(x, axis, 0, cut)], axis=axis)


def pad(
    x: Array,
    pads: Sequence[tuple[Dim, Dim]],
    /,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
    value: ArrayLike = 0,
) -> Array:
    """A (before, after) pair for each axis. Negative amounts cut, and cutting comes first."""
    ops.require(len(pads) == x.ndim, f"{len(pads)} pairs of pads for an array of shape {list(x.shape)}")
    grown = []
    for axis, (before, after) in enumerate(map(as_shape, pads)):
        kept = x.shape[axis] + min(before, 0) + min(after, 0)
        ops.require(kept >= 0, f"pads {(before, after)} cut more than axis {axis} of {list(x.shape)} has")
        x = Array(ops.slice_axis(x.node, axis, -min(before, 0), kept))
        grown.append((max(before, 0), max(after, 0)))
    if mode == "constant":
        return Array(ops.pad(x.node, reshape(asarray(value, dtype=x.dtype), ()).node, tuple(grown)))
    for axis, (before, after) in enumerate(grown):
        if not (same(before, 0) and same(after, 0)):
            x = Array(ops.take(x.node, _fold(arange(-before, x.shape[axis] + after), x.shape[axis], mode).node, axis))
    return x


def _fold(positions: Array, size: Dim, mode: str) -> Array:
    """Positions outside an axis, brought inside it."""
    ops.require(mode in ("edge", "reflect", "wrap"), f"unknown padding mode {mode!r}")
    ops.require(size > 0 or positions.size == 0, f"cannot pad an empty axis in mode {mode!r}")
    if mode == "edge" or size <= 1:
        return clip(positions, 0, size - 1)
    return positions % size if mode == "wrap" else size - 1 - abs(positions % (2 * size - 2) - (size - 1))
