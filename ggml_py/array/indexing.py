"""Selecting and updating by arrays of indices. Negative indices count from the end; others out of range raise."""

from collections.abc import Sequence
from typing import Literal

from ggml_py.array.base import Array, ArrayLike, asarray, normalize_axis
from ggml_py.array.creation import arange
from ggml_py.array.shaping import broadcast_to, expand_dims, flatten, reshape
from ggml_py.errors import InvalidType
from ggml_py.ir import ops
from ggml_py.ir.sizes import Dim, Shape, product, same

Combine = Literal["replace", "sum", "prod", "max", "min"]


def check_index(indices: ArrayLike, size: Dim, *, from_end: bool = True) -> Array:
    """Indices into an axis of this size, as non-negative int64. Without `from_end`, negative ones are out of range."""
    indices = asarray(indices)
    if indices.dtype.kind not in "iu":
        raise InvalidType(f"indices must be integers, not {indices.dtype}")
    return Array(ops.check_index(indices.node, size, from_end))


def take(x: Array, indices: ArrayLike, /, *, axis: int | None = None, from_end: bool = True) -> Array:
    x, axis = (flatten(x), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    return Array(ops.take(x.node, check_index(indices, x.shape[axis], from_end=from_end).node, axis))


def _flat_index(coordinates: list[Array], shape: Shape) -> Array:
    flat = asarray(0)
    for axis, (coordinate, size) in enumerate(zip(coordinates, shape, strict=True)):
        flat = flat * size + coordinate if axis else coordinate
    return flat


def _positions(shape: Shape, axis: int) -> Array:
    return expand_dims(arange(shape[axis]), [other for other in range(len(shape)) if other != axis])


def _along_axis(shape: Shape, indices: Array, axis: int) -> Array:
    """Flat indices of the elements that `indices` names along `axis`; its other axes may be shorter than `shape`."""
    axis = normalize_axis(axis, len(shape))
    ops.require(
        indices.ndim == len(shape) and all(at == axis or indices.shape[at] <= size for at, size in enumerate(shape)),
        f"indices of shape {list(indices.shape)} do not fit {list(shape)} along axis {axis}",
    )
    flat = check_index(indices, shape[axis]) * product(shape[axis + 1 :])
    for other in range(len(shape)):
        if other != axis and not same(indices.shape[other], 1):
            flat = flat + _positions(indices.shape, other) * product(shape[other + 1 :])
    return flat


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1, broadcast: bool = True) -> Array:
    """Without `broadcast`, the other axes of `indices` select a leading part of `x`."""
    axis = normalize_axis(axis, x.ndim)
    if broadcast and x.ndim == indices.ndim:
        others = ops.broadcast_shapes(*((*a.shape[:axis], 1, *a.shape[axis + 1 :]) for a in (x, indices)))
        x, indices = (broadcast_to(a, (*others[:axis], a.shape[axis], *others[axis + 1 :])) for a in (x, indices))
    return Array(ops.take(flatten(x).node, _along_axis(x.shape, indices, axis).node, 0))


def take_by_row(x: Array, places: Array) -> Array:
    """From each row, what lies at its places. Those must be in range: a check would cost a kernel."""
    rows, length = x.shape[:2]
    flat = places if rows == 1 else places + arange(rows)[:, None] * length
    return Array(ops.take(flatten(x, 0, 2).node, flat.node, 0))


def put_along_axis(x: Array, indices: Array, updates: Array, /, *, axis: int, combine: Combine = "replace") -> Array:
    """A copy of `x`, updated at the elements that `take_along_axis(..., broadcast=False)` would read."""
    flat, updates = _along_axis(x.shape, indices, axis), broadcast_to(updates.astype(x.dtype), indices.shape)
    return reshape(Array(ops.scatter(flatten(x).node, flatten(flat).node, flatten(updates).node, combine)), x.shape)


def update_slice(x: Array, update: Array, starts: Sequence[Dim], /) -> Array:
    """A copy of `x`, with `update` in place of the block that begins at `starts`."""
    return Array(ops.update_slice(x.node, update.astype(x.dtype).node, tuple(starts)))


def update_rows(x: Array, update: Array, starts: Array, /, *, axis: int) -> Array:
    """The same, where each row's block begins at its own place along one axis. The caller keeps them inside."""
    return Array(ops.update_rows(x.node, update.astype(x.dtype).node, starts.astype(ops.INT64).node, axis))


def _rows(x: Array, indices: Array, batch_dims: int) -> tuple[Array, Array]:
    """`x` with its indexed axes merged, and the row of that which each index tuple names."""
    ops.require(
        indices.ndim > batch_dims >= 0
        and batch_dims + indices.shape[-1] <= x.ndim
        and indices.shape[:batch_dims] == x.shape[:batch_dims],
        f"index tuples of shape {list(indices.shape)} do not fit {list(x.shape)}",
    )
    depth = batch_dims + int(indices.shape[-1])
    coordinates = [_positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    coordinates += [check_index(indices[..., at], size) for at, size in enumerate(x.shape[batch_dims:depth])]
    return flatten(x, 0, depth), broadcast_to(_flat_index(coordinates, x.shape[:depth]), indices.shape[:-1])


def take_nd(x: Array, indices: Array, /, *, batch_dims: int = 0) -> Array:
    """The last axis of `indices` holds coordinates in the axes of `x` that follow the shared `batch_dims`."""
    table, rows = _rows(x, indices, batch_dims)
    return Array(ops.take(table.node, rows.node, 0))


def put_nd(x: Array, indices: Array, updates: Array, /, *, combine: Combine = "replace") -> Array:
    """A copy of `x`, updated at the parts that `take_nd` would read."""
    table, rows = _rows(x, indices, 0)
    updates = flatten(broadcast_to(updates.astype(x.dtype), (*rows.shape, *table.shape[1:])), 0, rows.ndim)
    return reshape(Array(ops.scatter(table.node, flatten(rows).node, updates.node, combine)), x.shape)
