"""New arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ggml_py.array.base import Array, ArrayLike, as_shape, asarray
from ggml_py.array.elements import where
from ggml_py.errors import BAD_VALUES, Error, InvalidArgument
from ggml_py.ir import ops
from ggml_py.ir.sizes import Dim, Size, ceil_div, same


def full(shape: Dim | Sequence[Dim], fill_value: ArrayLike, *, dtype: DTypeLike | None = None) -> Array:
    return Array(ops.broadcast(asarray(fill_value, dtype=dtype).node, as_shape(shape)))


def zeros(shape: Dim | Sequence[Dim], *, dtype: DTypeLike | None = None) -> Array:
    return full(shape, 0.0, dtype=dtype)


def ones(shape: Dim | Sequence[Dim], *, dtype: DTypeLike | None = None) -> Array:
    return full(shape, 1.0, dtype=dtype)


def full_like(x: Array, /, fill_value: ArrayLike, *, dtype: DTypeLike | None = None) -> Array:
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype)


def zeros_like(x: Array, /, *, dtype: DTypeLike | None = None) -> Array:
    return full_like(x, 0, dtype=dtype)


def ones_like(x: Array, /, *, dtype: DTypeLike | None = None) -> Array:
    return full_like(x, 1, dtype=dtype)


def arange(start: Any, /, stop: Any = None, step: Any = 1, *, dtype: DTypeLike | None = None) -> Array:
    start, stop = (0, start) if stop is None else (start, stop)
    ops.require(step != 0, "a range's step cannot be 0")
    if not all(isinstance(bound, (int, np.integer, Size)) for bound in (start, stop, step)):
        return asarray(np.arange(start, stop, step), dtype=np.float32 if dtype is None else dtype)
    start, stop, step = as_shape((start, stop, step))
    count = ceil_div(stop - start, step) if step > 0 else ceil_div(start - stop, -step)
    result = Array(ops.iota(max(count, 0)))
    result = result if same(step, 1) else result * step
    return asarray(result if same(start, 0) else result + start, dtype=dtype)


def linspace(start: float, stop: float, /, num: int, *, dtype: DTypeLike = np.float32, endpoint: bool = True) -> Array:
    return asarray(np.linspace(start, stop, num, endpoint=endpoint), dtype=dtype)


def _diagonal_offsets(rows: Dim, columns: Dim) -> Array:
    return arange(columns) - arange(rows)[:, None]


def eye(n_rows: Dim, n_cols: Dim | None = None, /, *, k: int = 0, dtype: DTypeLike = np.float32) -> Array:
    return (_diagonal_offsets(n_rows, n_rows if n_cols is None else n_cols) == k).astype(dtype)


def tril(x: Array, /, *, k: ArrayLike = 0) -> Array:
    return where(_diagonal_offsets(*x.shape[-2:]) <= k, x, asarray(0, dtype=x.dtype))


def triu(x: Array, /, *, k: ArrayLike = 0) -> Array:
    return where(_diagonal_offsets(*x.shape[-2:]) >= k, x, asarray(0, dtype=x.dtype))


def on_host(
    function: Callable[..., Any],
    *inputs: Array,
    shape: Sequence[Dim],
    dtype: DTypeLike,
    sizes: Sequence[Dim] = (),
    varies: bool = False,
) -> Array:
    """`function(*inputs, *sizes)` computed by numpy on each run, giving an array of this shape and dtype.

    The function must not change its inputs. Say that it `varies` if equal inputs may give other results, as with
    random draws.
    """
    shape, dtype = as_shape(shape), np.dtype(dtype)
    return in_numpy(
        _Foreign(function, len(shape), dtype), *inputs, shape=shape, dtype=dtype, sizes=(*sizes, *shape), varies=varies
    )


def in_numpy(
    function: Callable[..., Any],
    *inputs: Array,
    shape: Sequence[Dim],
    dtype: DTypeLike,
    sizes: Sequence[Dim] = (),
    varies: bool = False,
) -> Array:
    """`on_host` for this package's own functions. A plan can be saved only if they are no closures."""
    return Array(ops.host(function, [x.node for x in inputs], as_shape(shape), np.dtype(dtype), tuple(sizes), varies))


@dataclass(frozen=True)
class _Foreign:
    """A caller's function, whose failure is no bug of ours. The result's sizes follow its own arguments."""

    function: Callable[..., Any]
    ndim: int
    dtype: np.dtype

    def __call__(self, *arguments: Any) -> np.ndarray:
        own = len(arguments) - self.ndim
        try:
            result = np.empty(arguments[own:], self.dtype)
            result[...] = self.function(*arguments[:own])
        except (Error, MemoryError):
            raise
        except BAD_VALUES as error:
            raise InvalidArgument(f"the function given to on_host failed: {error}") from error
        return result
