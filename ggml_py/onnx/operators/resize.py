"""Resize: one axis at a time, by tables of sources and weights that depend only on sizes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import normalize_axes
from ggml_py.array.creation import in_numpy
from ggml_py.ir.ops import require
from ggml_py.ir.reference import integer_limits, is_float
from ggml_py.ir.sizes import Dim, agree, hint
from ggml_py.onnx.operators import common
from ggml_py.onnx.operators.common import along, require_shape
from ggml_py.onnx.registry import Flag, operator

Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Values = TypeVar("Values", Array, np.ndarray)
_TIE = 1e-6  # a position this near to a half counts as one


def cubic_weight(distance: Values, a: float) -> Values:
    """Keys' kernel, for distances from 0 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return (distance <= 1) * near + (distance > 1) * far


@dataclass(frozen=True)
class _Sampling:
    """How one axis is read. The methods take its old and new sizes."""

    mode: Mode
    coordinates: Coordinates
    rounding: Rounding
    scale: float | None = None  # None where the new size was given instead
    roi: tuple[float, float] = (0.0, 1.0)
    cubic_a: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False

    def positions(self, old: int, new: int) -> np.ndarray:
        """In float32, as ONNX Runtime works them out: at a tie, the rounding decides which pixel is nearest."""
        at = np.arange(new, dtype=np.float32)
        scale, (start, end) = np.float32(self.scale or new / old), map(np.float32, self.roi)
        match self.coordinates:
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "align_corners" | "pytorch_half_pixel" if new == 1:
                return at
            case "align_corners":
                return at * (old - 1) / (new - 1)
            case "tf_crop_and_resize" if new == 1:
                return at + (start + end) / 2 * (old - 1)
            case "tf_crop_and_resize":
                return start * (old - 1) + at * (end - start) * (old - 1) / (new - 1)
            case "half_pixel_symmetric":
                return (old / 2 * (1 - new / (scale * old)) + (at.astype(float) + 0.5) / scale - 0.5).astype(np.float32)
        return (at + 0.5) / scale - 0.5

    def nearest(self, old: int, new: int) -> np.ndarray:
        bias = {"round_prefer_floor": 0.5 - _TIE, "round_prefer_ceil": 0.5 + _TIE}.get(self.rounding, 0)
        positions = self.positions(old, new).astype(float) + bias
        return (np.ceil if self.rounding == "ceil" else np.floor)(positions).clip(0, old - 1)

    def outside(self, old: int, new: int) -> np.ndarray:
        positions = self.positions(old, new)
        return (positions < 0) | (positions > old - 1)

    def stretch(self, old: Dim, new: Dim) -> float:
        """Antialiasing widens the filter as the axis shrinks."""
        return max(1 / (self.scale or int(new) / int(old)), 1) if self.antialias else 1

    def taps(self, old: Dim, new: Dim) -> int:
        return 2 * math.ceil(self.stretch(old, new) * (2 if self.mode == "cubic" else 1))

    def _cells(self, old: int, new: int) -> np.ndarray:
        taps = self.taps(old, new)
        return np.floor(self.positions(old, new)) + np.arange(1 - taps // 2, 1 + taps // 2)[:, None]

    def sources(self, old: int, new: int) -> np.ndarray:
        return self._cells(old, new).clip(0, old - 1)

    def weights(self, old: int, new: int) -> np.ndarray:
        cells = self._cells(old, new)
        distance = abs(cells - self.positions(old, new)) / self.stretch(old, new)
        weights = cubic_weight(distance.clip(0, 2), self.cubic_a) if self.mode == "cubic" else (1 - distance).clip(0)
        weights = weights * ((cells >= 0) & (cells < old)) if self.exclude_outside else weights
        return np.nan_to_num(weights / weights.sum(0))


def _repeats(how: _Sampling, old: Dim, new: Dim) -> int | None:
    """The whole factor, if resizing only repeats each element."""
    if not (old > 0 and new > 0):
        return None
    factor = hint(new) // hint(old)
    if not agree(old * factor, new) or how.scale not in (None, factor) or how.coordinates == "tf_crop_and_resize":
        return None
    from_edge = how.coordinates in ("asymmetric", "tf_half_pixel_for_nn")
    repeats = how.rounding == "floor" if from_edge else "half_pixel" in how.coordinates and "round" in how.rounding
    return factor if factor == 1 or (how.mode == "nearest" and repeats) else None


def _repeated(x: Array, factors: Sequence[int]) -> Array:
    """Along all axes in one copy."""
    spread: list[Dim] = []
    copies: list[Dim] = []
    for size, factor in zip(x.shape, factors):
        spread += [size, 1] if factor > 1 else [size]
        copies += [size, factor] if factor > 1 else [size]
    repeated = xp.broadcast_to(xp.reshape(x, spread), copies)
    return xp.reshape(repeated, [size * factor for size, factor in zip(x.shape, factors)])


def _resize_axis(x: Array, axis: int, new: Dim, how: _Sampling) -> Array:
    old = x.shape[axis]
    require(new >= 0 and (old > 0 or new == 0), f"cannot resize axis {axis} of {list(x.shape)} to {new}")
    if new == 0:
        return xp.slice_axis(x, axis, 0, 0)
    if how.mode == "nearest":
        return xp.take(x, in_numpy(how.nearest, shape=[new], dtype=xp.int64, sizes=(old, new)), axis=axis)
    table = (how.taps(old, new), new)
    sources = in_numpy(how.sources, shape=table, dtype=xp.int64, sizes=(old, new))
    weights = in_numpy(how.weights, shape=table, dtype=x.dtype, sizes=(old, new))
    if how.antialias:  # its table reaches beyond the filter, and an infinity out there must not count
        weights = along(weights, axis, x.ndim + 1)
        return xp.sum(xp.where(weights == 0, 0, xp.take(x, sources, axis=axis)) * weights, axis=axis)
    terms = [xp.take(x, source, axis=axis) * along(weight, axis, x.ndim) for source, weight in zip(sources, weights)]
    return sum(terms[1:], terms[0])


def _resize(x: Array, plans: dict[int, tuple[Dim, _Sampling]], extrapolation_value: float = 0) -> Array:
    if all(agree(new, x.shape[axis]) and how.roi == (0, 1) for axis, (new, how) in plans.items()):
        return x  # whatever the scales, in ONNX Runtime and PyTorch
    blends = any(how.mode != "nearest" for _, how in plans.values())
    require(not (blends and x.dtype.kind in "Oc"), "only real numbers can be blended")
    y = x.astype(xp.float32 if x.dtype.itemsize < 4 else x.dtype if is_float(x.dtype) else xp.float64) if blends else x
    repeats = {axis: _repeats(how, x.shape[axis], new) for axis, (new, how) in plans.items()}
    for axis, (new, how) in plans.items():
        y = y if repeats[axis] else _resize_axis(y, axis, new, how)
    y = _repeated(y, [repeats.get(axis) or 1 for axis in range(x.ndim)])
    for axis, (new, how) in plans.items():
        if how.coordinates == "tf_crop_and_resize":
            outside = in_numpy(how.outside, shape=[new], dtype=bool, sizes=(x.shape[axis], new))
            y = xp.where(along(outside, axis, x.ndim), xp.astype(extrapolation_value, y.dtype), y)
    if blends and not is_float(x.dtype):
        limits = integer_limits(x.dtype)
        truncates = all(how.mode == "linear" and not how.antialias for _, how in plans.values())  # as ONNX Runtime does
        y = xp.clip(y if truncates else xp.round(y), int(limits.min), int(limits.max))
    return y.astype(x.dtype)


def _times(scale: float, size: int) -> np.float32:
    return np.float32(size) * np.float32(scale)


def _scaled(size: Dim, scale: float) -> Dim:
    """floor(size · scale), with the product rounded to float32 as exporters expect: 10 · 0.7 is 7."""
    require(0 < scale < math.inf, f"a scale must be positive, not {scale}")
    top, bottom = float(scale).as_integer_ratio()
    if bottom <= 256:
        return size * top // bottom
    return common.size(in_numpy(functools.partial(_times, scale), shape=(), dtype=xp.int64, sizes=[size]))


@operator("Resize", since=11)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: Flag = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: Flag = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Array:
    axes = normalize_axes(axes, x.ndim)
    given = [each for each in (scales, sizes) if each is not None and each.size != 0]
    require(len(given) == 1 and given[0].shape == (len(axes),), f"needs either {len(axes)} scales or {len(axes)} sizes")
    old = [x.shape[axis] for axis in axes]
    factors: Sequence[float | None] = [None] * len(axes)
    if given[0] is scales:
        factors = scales.value().tolist()
        new = [_scaled(size, scale) for size, scale in zip(old, scales.value().tolist())]
    else:
        new = common.sizes(given[0])
        if keep_aspect_ratio_policy != "stretch":
            require(0 not in old, f"an empty input {list(x.shape)} has no aspect ratio to keep")
            ratios = [int(wanted) / int(size) for wanted, size in zip(new, old)]
            factor = min(ratios) if keep_aspect_ratio_policy == "not_larger" else max(ratios)
            new, factors = [math.floor(factor * int(size) + 0.5) for size in old], [factor] * len(axes)
    regions = [(0.0, 1.0)] * len(axes)
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None:
        require(roi.shape == (2 * len(axes),), f"roi needs {2 * len(axes)} elements, and has {roi.size}")
        regions = list(zip(*roi.value().reshape(2, -1).tolist()))
    return _resize(
        x,
        {
            axis: (
                size,
                _Sampling(
                    mode,
                    coordinate_transformation_mode,
                    nearest_mode,
                    factor,
                    region,
                    cubic_coeff_a,
                    bool(exclude_outside),
                    bool(antialias),
                ),
            )
            for axis, size, factor, region in zip(axes, new, factors, regions)
        },
        extrapolation_value,
    )


@operator("Upsample")
def upsample_7(x: Array, *, scales: Sequence[float], mode: Literal["nearest", "linear"] = "nearest") -> Array:
    require(len(scales) == x.ndim, f"{len(scales)} scales for rank {x.ndim}")
    return _resize(
        x,
        {
            axis: (_scaled(size, scale), _Sampling(mode, "asymmetric", "ceil" if scale < 1 else "floor", scale))
            for axis, (size, scale) in enumerate(zip(x.shape, scales))
        },
    )


@operator("Upsample", since=9)
@operator("Resize", since=10)
def upsample(x: Array, scales: Array, *, mode: Literal["nearest", "linear"] = "nearest") -> Array:
    require_shape("scales", scales, (x.ndim,), X=x)
    return upsample_7(x, scales=scales.value().tolist(), mode=mode)
