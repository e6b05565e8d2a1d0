"""Reference implementations, in numpy. They serve constant folding, the host, and whatever a device declines."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ggml_py.core.enums import Type
from ggml_py.core.quantize import QUANTIZED_TYPES, Quantized, dtype_of
from ggml_py.deferred import ml_dtypes
from ggml_py.errors import InvalidArgument, InvalidType, OutOfRange
from ggml_py.ir.blocks import BlockFormat

Ints = tuple[int, ...]
Pads = tuple[tuple[int, int], ...]
_ERF_STEPS, _ERF_REACH = 512, 4  # of its table: entries in a unit, and units


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name  # ml_dtypes' types are of no numpy kind


@functools.cache
def is_integer(dtype: np.dtype) -> bool:
    return "int" in dtype.name


def is_numpys_own(dtype: np.dtype) -> bool:
    """And not one of ml_dtypes'. `isbuiltin` cannot tell: it is 0 for any array that has been through pickle."""
    return dtype.type.__module__ == "numpy"


def integer_limits(dtype: np.dtype) -> Any:
    if not is_integer(dtype):
        raise InvalidType(f"it needs real numbers, not {dtype}")
    return (np if is_numpys_own(dtype) else ml_dtypes).iinfo(dtype)


@functools.cache
def _erf_table() -> tuple[np.ndarray, np.ndarray]:
    """Its values and its slopes."""
    places = np.arange(_ERF_REACH * _ERF_STEPS + 1) / _ERF_STEPS
    return np.array(list(map(math.erf, places))), np.exp(-places * places) * (2 / math.sqrt(math.pi))


def erf(x: np.ndarray) -> np.ndarray:
    """numpy has none. For float32, a short series from the nearest entry of a table is right to the last place."""
    if x.dtype.itemsize > 4 or x.size < _ERF_STEPS:
        return np.fromiter(map(math.erf, x.ravel().tolist()), x.dtype, x.size).reshape(x.shape)
    size, (values, slopes) = np.minimum(np.abs(x, dtype=float), _ERF_REACH), _erf_table()
    nearest = np.rint(size * _ERF_STEPS)
    entries, nearest = nearest.astype(np.intp), nearest / _ERF_STEPS  # that of a NaN is clipped
    step = size - nearest
    rise = slopes.take(entries, mode="clip") * step * (1 - step * (nearest + step / 3))
    return np.copysign(values.take(entries, mode="clip") + rise, x).astype(x.dtype)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def silu(x: np.ndarray) -> np.ndarray:
    return x * sigmoid(x)


def gelu(x: np.ndarray) -> np.ndarray:
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


def gelu_tanh(x: np.ndarray) -> np.ndarray:
    return x * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _nonzero_divisor(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    def checked(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if not is_float(b.dtype) and not b.all():
            raise InvalidArgument("an integer is divided by zero")
        return function(a, b)

    return checked


def _truncating_divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    quotient = a // b
    return quotient + np.asarray((quotient * b != a) & ((a < 0) != (b < 0))).astype(a.dtype)


floor_divide, truncating_divide = _nonzero_divisor(np.floor_divide), _nonzero_divisor(_truncating_divide)
remainder, fmod = _nonzero_divisor(np.remainder), _nonzero_divisor(np.fmod)


def power(base: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    if is_float(base.dtype):
        return np.power(base, exponent)
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


def check_index(indices: np.ndarray, *, size: int, from_end: bool) -> np.ndarray:
    if indices.size:
        low, high = (indices.item(),) * 2 if indices.size == 1 else (int(indices.min()), int(indices.max()))
        lowest = -size * from_end
        if low < lowest or high >= size:
            raise OutOfRange(f"index {low if low < lowest else high} is out of range for an axis of size {size}")
        if low < 0:
            return np.where(indices < 0, indices + size, indices)
    return indices


def slice_(x: np.ndarray, *, starts: Ints, steps: Ints, shape: Ints) -> np.ndarray:
    strided: tuple[Any, ...] = (..., *(slice(start, None, step) for start, step in zip(starts, steps, strict=True)))
    counted: tuple[Any, ...] = (..., *map(slice, shape))
    return x[strided][counted]


@functools.cache
def identity(kind: str, dtype: np.dtype) -> Any:
    """The value that leaves a reduction unchanged."""
    if kind in ("sum", "mean", "prod"):
        return int(kind == "prod")
    lowest = kind in ("max", "argmax")
    if dtype == np.bool_:
        return not lowest
    if is_float(dtype):
        return -math.inf if lowest else math.inf
    return int(integer_limits(dtype).min if lowest else integer_limits(dtype).max)


REDUCERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def byte_range(x: np.ndarray) -> np.ndarray:
    """The scale and the zero point of uint8 levels that span `x` and 0."""
    low, high = np.minimum.reduce(x, None, initial=0), np.maximum.reduce(x, None, initial=0)
    scale = 1 if high == low else (high - low) / 255
    zero_point = np.rint(-low / scale)
    return np.array([scale, min(zero_point, 255) if zero_point > 0 else 0], x.dtype)


def reduce(x: np.ndarray, *, kind: str, axes: Ints) -> np.ndarray:
    if kind in ("argmax", "argmin"):
        return getattr(np, kind)(x, axis=axes[0], keepdims=True)
    if kind == "mean":
        return reduce(x, kind="sum", axes=axes) / math.prod(x.shape[axis] for axis in axes)
    if is_integer(x.dtype) and not is_numpys_own(x.dtype):  # numpy cannot reduce these
        return reduce(x.astype(np.int8), kind=kind, axes=axes).astype(x.dtype)
    wide = np.float64 if kind == "sum" and is_float(x.dtype) and _sum_drifts(x, axes) else x.dtype
    return REDUCERS[kind].reduce(x, axes, wide, keepdims=True, initial=identity(kind, x.dtype))


def _sum_drifts(x: np.ndarray, axes: Ints) -> bool:
    """numpy sums pairwise only along the contiguous axis; elsewhere float32 would drift, as narrower floats do."""
    return x.dtype.itemsize < 4 or not any(x.strides[axis] == x.itemsize and x.shape[axis] > 1 for axis in axes)


def argsort(x: np.ndarray, *, descending: bool) -> np.ndarray:
    if not descending:
        return np.argsort(x, kind="stable")
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]


def scatter(x: np.ndarray, indices: np.ndarray, updates: np.ndarray, *, kind: str) -> np.ndarray:
    result = x.copy()
    if kind == "replace":
        result[indices] = updates
    else:
        REDUCERS[kind].at(result, indices, updates)
    return result


def update_slice(
    x: np.ndarray, update: np.ndarray, shifts: np.ndarray | None = None, *, starts: Ints, axis: int = 0
) -> np.ndarray:
    return write_slice(np.array(x), update, shifts, starts=starts, axis=axis)


def write_slice(
    x: np.ndarray, update: np.ndarray, shifts: np.ndarray | None = None, *, starts: Ints, axis: int = 0
) -> np.ndarray:
    """`update_slice` in place."""
    block: list[Any] = [slice(at, at + size) for at, size in zip(starts, update.shape, strict=True)]
    if shifts is None:
        x[(..., *block)] = update
        return x
    for row, shift in enumerate(shifts.tolist()):
        block[0], block[axis] = starts[0] + row, slice(starts[axis] + shift, starts[axis] + shift + update.shape[axis])
        x[tuple(block)] = update[row]
    return x


def pad(x: np.ndarray, value: np.ndarray, *, pads: Pads) -> np.ndarray:
    result = np.full([size + sum(pair) for size, pair in zip(x.shape, pads, strict=True)], value, x.dtype)
    result[tuple(slice(before, before + size) for size, (before, _) in zip(x.shape, pads, strict=True))] = x
    return result


def window_count(size: Any, window: Any, stride: int, dilation: int, pad: tuple[Any, Any]) -> Any:
    return (size + pad[0] + pad[1] - dilation * (window - 1) - 1) // stride + 1


def _taps(x: np.ndarray, fill: Any, window: Ints, strides: Ints, dilations: Ints, pads: Pads) -> Iterator[np.ndarray]:
    """For each cell of the window, what it covers at every output position."""
    counts = list(map(window_count, x.shape[2:], window, strides, dilations, pads))
    if any(map(any, pads)):
        x = pad(x, fill, pads=((0, 0), (0, 0), *pads))
    for tap in np.ndindex(window):
        starts = (0, 0, *(cell * dilation for cell, dilation in zip(tap, dilations, strict=True)))
        yield slice_(x, starts=starts, steps=(1, 1, *strides), shape=(*x.shape[:2], *counts))


def conv(x: np.ndarray, w: np.ndarray, *, groups: int, **geometry: Any) -> np.ndarray:
    patches = np.stack(list(_taps(x, 0, w.shape[2:], **geometry)), axis=2)
    depth, size = math.prod(w.shape[1:]), patches.shape[3:]
    result = w.reshape(groups, len(w) // groups, depth) @ patches.reshape(len(x), groups, depth, math.prod(size))
    return result.reshape(len(x), len(w), *size)


def pool(x: np.ndarray, *, kind: str, **geometry: Any) -> np.ndarray:
    return functools.reduce(REDUCERS[kind], _taps(x, identity(kind, x.dtype), **geometry))


def softmax(x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return powers / powers.sum(-1, keepdims=True)


def normalize(x: np.ndarray, *, epsilon: float, centre: bool) -> np.ndarray:
    if centre:
        x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def moments(x: np.ndarray, scale: np.ndarray, *, groups: int, epsilon: float) -> np.ndarray:
    rows = x.reshape(len(x), groups, -1)
    mean, variance = (each.repeat(x.shape[1] // groups, 1) for each in (rows.mean(-1), rows.var(-1)))
    return np.stack([mean, scale / np.sqrt(variance + epsilon)])


def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    mask: np.ndarray | None = None,
    *,
    scale: float,
    zero_nan: bool,
) -> np.ndarray:
    scores = q @ k.swapaxes(-1, -2) * scale
    weights = softmax(scores if mask is None else scores + mask)
    return (np.where(np.isnan(weights), 0, weights) if zero_nan else weights) @ v


def causal_attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    shifts: np.ndarray | int = 0,
    *,
    scale: float,
    offset: int,
    window: int,
) -> np.ndarray:
    behind = np.arange(q.shape[-2])[:, None] + offset + shifts - np.arange(k.shape[-2])
    visible = (behind >= 0) & (behind < window if window else True)
    scores = np.where(visible, q @ k.swapaxes(-1, -2) * scale, -np.inf)
    weights = np.where(visible.any(-1, keepdims=True), softmax(scores), 0)
    return weights @ np.where(behind[..., -1, :, None] >= 0, v, 0)


def rotary(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, *, pairs: int, interleaved: bool) -> np.ndarray:
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    for_first, for_second = (slice(None),) * 2 if cos.shape[-1] == pairs else (first, second)
    result = np.array(x)
    result[..., first] = x[..., first] * cos[..., for_first] - x[..., second] * sin[..., for_first]
    result[..., second] = x[..., first] * sin[..., for_second] + x[..., second] * cos[..., for_second]
    return result


def linear_attention(*operands: np.ndarray, retrieves: bool) -> np.ndarray:
    q, k, v, decay, beta, state = operands
    y = np.empty((*q.shape[:-1], v.shape[-1]), q.dtype)
    for step in range(q.shape[1]):
        key, state = k[:, step, :, None], state * np.exp(decay[:, step, ..., None])
        update = v[:, step, :, None] - key @ state if retrieves else v[:, step, :, None]
        state += key.mT * (beta[:, step, :, None] * update)
        y[:, step] = q[:, step] @ state
    return np.concatenate([y, state], None)


def expert_matmul(x: np.ndarray, matrices: np.ndarray, chosen: np.ndarray, *, experts: int) -> np.ndarray:
    return by_expert(x, chosen, len(matrices) // experts, matrices.__getitem__)


def by_expert(x: np.ndarray, chosen: np.ndarray, count: int, matrix_of: Callable[[slice], np.ndarray]) -> np.ndarray:
    """Each expert has `count` rows."""
    x, y = np.broadcast_to(x, (*chosen.shape, x.shape[-1])), np.empty((*chosen.shape, count), x.dtype)
    for expert in np.unique(chosen).tolist():
        y[chosen == expert] = x[chosen == expert] @ matrix_of(slice(expert * count, (expert + 1) * count)).T
    return y


def dequantize(data: np.ndarray, *others: np.ndarray, format: Type | BlockFormat, shape: Ints, **_: bool) -> np.ndarray:
    if isinstance(format, BlockFormat):
        return format.decode(data, *others)[:, : shape[1]]
    values = Quantized(format, data).dequantize() if format in QUANTIZED_TYPES else data.view(dtype_of(format))
    return values.reshape(shape)
