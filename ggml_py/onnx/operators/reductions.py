"""Reductions, running sums and ranking."""

from collections.abc import Callable, Sequence

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import normalize_axes, normalize_axis
from ggml_py.ir.ops import require
from ggml_py.ir.reference import is_float
from ggml_py.ir.sizes import Dim, product
from ggml_py.onnx.operators.common import ints, require_lists, rounds_once, size, widen
from ggml_py.onnx.registry import Flag, operator

Axes = tuple[int, ...]


def _reduction(name: str, reduce: Callable[[Array, Axes], Array], axes_are_input_since: int = 18) -> None:
    """`reduce` keeps the axes."""

    def over(x: Array, axes: Sequence[int] | None, keepdims: int) -> Array:
        distinct = normalize_axes(None if axes is None else [*{normalize_axis(axis, x.ndim) for axis in axes}], x.ndim)
        result = reduce(x, distinct).astype(x.dtype)
        return result if keepdims else xp.squeeze(result, distinct)

    @operator(name)
    def by_attribute(x: Array, *, axes: Sequence[int] | None = None, keepdims: Flag = 1) -> Array:
        return over(x, axes or None, keepdims)

    @operator(name, since=axes_are_input_since)
    def by_input(x: Array, axes: Array | None = None, *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0) -> Array:
        require_lists(axes=axes)
        return over(x, ints(axes) or ([] if noop_with_empty_axes else None), keepdims)


def _sum(x: Array, axes: Axes) -> Array:
    return xp.sum(x, axis=axes, dtype=x.dtype, keepdims=True)


def _mean(x: Array, axes: Axes) -> Array:
    if is_float(x.dtype):
        return xp.mean(x, axis=axes, keepdims=True)
    return xp.truncating_divide(xp.sum(x, axis=axes, keepdims=True), product(x.shape[axis] for axis in axes) or 1)


def _log_sum_exp(x: Array, axes: Axes) -> Array:
    peak = xp.max(x, axis=axes, keepdims=True)
    shift = xp.where(xp.isfinite(peak), peak, 0)
    return xp.log(_sum(xp.exp(x - shift), axes)) + shift


def _in_floats(reduce: Callable[[Array, Axes], Array]) -> Callable[[Array, Axes], Array]:
    return lambda x, axes: reduce(widen(x) if is_float(x.dtype) else x.astype(xp.float64), axes)


_reduction("ReduceSum", _sum, axes_are_input_since=13)
_reduction("ReduceMean", _mean)
_reduction("ReduceMax", lambda x, axes: xp.max(x, axis=axes, keepdims=True))
_reduction("ReduceMin", lambda x, axes: xp.min(x, axis=axes, keepdims=True))
_reduction("ReduceProd", lambda x, axes: xp.prod(x, axis=axes, dtype=x.dtype, keepdims=True))
_reduction("ReduceL1", lambda x, axes: _sum(abs(x), axes))
_reduction("ReduceSumSquare", lambda x, axes: _sum(xp.square(widen(x)), axes))
_reduction("ReduceL2", _in_floats(lambda x, axes: xp.sqrt(_sum(x * x, axes))))
_reduction("ReduceLogSum", _in_floats(lambda x, axes: xp.log(_sum(x, axes))))
_reduction("ReduceLogSumExp", _in_floats(_log_sum_exp))


def _search(name: str, find: Callable[..., Array]) -> None:
    @operator(name)
    def search(x: Array, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Array:
        found = find(xp.flip(x, axis=axis) if select_last_index else x, axis=axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - found if select_last_index else found


_search("ArgMax", xp.argmax)
_search("ArgMin", xp.argmin)


def _top_k(x: Array, k: Dim, axis: int, largest: int) -> tuple[Array, Array]:
    length = x.shape[normalize_axis(axis, x.ndim)]
    require(0 <= k <= length, f"cannot take the top {k} of {length}")
    order = xp.slice_axis(xp.argsort(x, axis=axis, descending=bool(largest)), axis, 0, k)
    return xp.take_along_axis(x, order, axis=axis), order


@operator("TopK")
def top_k_1(x: Array, *, k: int, axis: int = -1) -> tuple[Array, Array]:
    return _top_k(x, k, axis, 1)


@operator("TopK", since=10)
def top_k(x: Array, k: Array, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1) -> tuple[Array, Array]:
    """Without `sorted` any order will do."""
    require_lists(K=k)
    return _top_k(x, size(k), axis, largest)


def _delayed(x: Array, axis: int, by: int, fill: float) -> Array:
    """`x` moved `by` places along an axis, with `fill` coming in."""
    padded = xp.pad(x, [(by * (at == axis), 0) for at in range(x.ndim)], value=fill)
    return xp.slice_axis(padded, axis, 0, x.shape[axis])


def _running(combine: Callable[[Array, Array], Array], identity: float, x: Array, axis: int) -> Array:
    """A running reduction in log₂(length) passes."""
    reach = 1
    while reach < x.shape[axis]:
        x, reach = combine(x, _delayed(x, axis, reach, identity)), reach * 2
    return x


def _cumulative(name: str, since: int, identity: int, accumulate: Callable[[Array, int], Array]) -> None:
    @operator(name, since=since)
    @rounds_once
    def cumulative(x: Array, axis: Array, *, exclusive: Flag = 0, reverse: Flag = 0) -> Array:
        at = normalize_axis(int(size(axis)), x.ndim)
        flipped = [at] if reverse else []
        result = accumulate(xp.flip(x, axis=flipped), at)
        return xp.flip(_delayed(result, at, 1, identity) if exclusive else result, axis=flipped)


_cumulative("CumSum", 11, 0, lambda x, axis: xp.cumulative_sum(x, axis=axis, dtype=x.dtype))
_cumulative("CumProd", 26, 1, lambda x, axis: _running(xp.multiply, 1, x, axis))


@operator("LogCumSumExp", since=29)
@rounds_once
def log_cum_sum_exp(x: Array, *, axis: int = 0) -> Array:
    return _running(xp.logaddexp, -xp.inf, x, normalize_axis(axis, x.ndim))
