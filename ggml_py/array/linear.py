"""Products other than `@`."""

from collections.abc import Sequence

from ggml_py.array.base import Array, normalize_axes
from ggml_py.array.shaping import flatten, moveaxis, reshape
from ggml_py.ir import ops


def tensordot(x1: Array, x2: Array, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> Array:
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    count = len(first)
    a = moveaxis(x1, normalize_axes(first, x1.ndim), range(x1.ndim - count, x1.ndim))
    b = moveaxis(x2, normalize_axes(second, x2.ndim), range(count))
    kept = a.ndim - count
    ops.require(a.shape[kept:] == b.shape[:count], f"cannot contract {list(x1.shape)} and {list(x2.shape)} over {axes}")
    product = flatten(flatten(a, kept), 0, kept) @ flatten(flatten(b, count), 0, count)
    return reshape(product, (*a.shape[:kept], *b.shape[count:]))


def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    return (moveaxis(x1, axis, -1)[..., None, :] @ moveaxis(x2, axis, -1)[..., None])[..., 0, 0]
