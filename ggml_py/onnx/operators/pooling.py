"""Pooling."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.ir.ops import require
from ggml_py.ir.sizes import Dim, ceil_div, product
from ggml_py.onnx.operators.common import along, require_channels, require_shape, rounds_once, sizes
from ggml_py.onnx.operators.convolution import AutoPad, Ints, Pads, geometry, spans, window_cells
from ggml_py.onnx.registry import Flag, operator
from ggml_py.onnx.site import Site


@dataclass
class _Windows:
    image: Sequence[Dim]
    window: Sequence[int]
    strides: list[int]
    dilations: list[int]
    pads: Pads
    counts: list[Dim]  # with ceil_mode, the last window may hang over the padding

    def overhang(self, axis: int) -> Dim:
        """How far the last window reaches beyond the image."""
        reach = (self.counts[axis] - 1) * self.strides[axis] + spans(self.window, self.dilations)[axis]
        return reach - self.pads[axis][0] - self.image[axis]

    def pool(self, x: Array, kind: Literal["max", "sum"]) -> Array:
        pads = [(before, max(after, self.overhang(axis))) for axis, (before, after) in enumerate(self.pads)]
        pooled = xp.pool(x, kind, self.window, strides=self.strides, dilations=self.dilations, pads=pads)
        return pooled[(..., *map(slice, self.counts))]

    def cells(self) -> list[Array]:
        return window_cells(self.counts, self.window, self.strides, self.dilations, self.pads)

    def divisor(self, axis: int, count_pads: int) -> Array | int:
        before, after = self.pads[axis] if count_pads else (0, 0)
        if before == self.pads[axis][0] and self.overhang(axis) <= after:
            return self.window[axis]
        cells = self.cells()[axis]
        return xp.sum((cells >= -before) & (cells < self.image[axis] + after), axis=range(-len(self.image), 0))

    def average(self, x: Array, count_pads: int) -> Array:
        cells = math.prod(self.divisor(axis, count_pads) for axis in range(len(self.image)))  # type: ignore[arg-type]
        return self.pool(x, "sum") / xp.maximum(cells, 1)


def _windows(
    x: Array,
    window: Sequence[int],
    auto_pad: AutoPad,
    pads: Ints,
    strides: Ints,
    dilations: Ints,
    ceil_mode: int,
) -> _Windows:
    strides, dilations, padding = geometry(x.shape[2:], window, auto_pad, pads, strides, dilations)
    counts = []
    for size, stride, span, (before, after) in zip(x.shape[2:], strides, spans(window, dilations), padding):
        slack = size + before + after - span
        # ONNX divides as C does, so a window that is slightly too large still gives one result.
        count = (ceil_div(slack, stride) if ceil_mode or slack < 0 else slack // stride) + 1
        require(count >= 0, f"window {list(window)} is larger than input {list(x.shape)}")
        counts.append(count - 1 if ceil_mode and (count - 1) * stride >= size + before else count)
    return _Windows(x.shape[2:], window, strides, dilations, padding, counts)


@operator("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: Flag = 0,
    strides: Ints = None,
    site: Site,
) -> Array | tuple[Array, Array]:
    windows = _windows(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    peaks = windows.pool(x, "max")
    return peaks if site.output_count == 1 else (peaks, _places_of_peaks(x, peaks, windows, storage_order))


def _places_of_peaks(x: Array, peaks: Array, windows: _Windows, column_major: int) -> Array:
    """For each window, the flat index in `x` of its first largest cell."""
    rank, image, cells = x.ndim - 2, windows.image, windows.cells()
    inside = functools.reduce(xp.logical_and, ((cell >= 0) & (cell < size) for cell, size in zip(cells, image)))

    def flat(steps: list[Dim]) -> Array:
        return xp.flatten(xp.where(inside, sum(cell * step for cell, step in zip(cells, steps)), 0), rank)

    by_rows = flat([product(image[axis + 1 :]) for axis in range(rank)])
    values = xp.take(xp.flatten(x, 2), by_rows, axis=2)
    is_peak = xp.flatten(inside, rank) & ((values == peaks[..., None]) | xp.isnan(values))
    places = flat([product(image[:axis]) for axis in range(rank)]) if column_major else by_rows
    planes = xp.reshape(xp.arange(x.shape[0] * x.shape[1]), x.shape[:2]) * product(image)
    first = xp.argmax(is_peak, axis=-1, keepdims=True)
    return xp.take_along_axis(places[None, None], first)[..., 0] + along(planes, 0, x.ndim)


@operator("AveragePool")
@rounds_once
def average_pool_7(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    """Only ONNX Runtime gives a result for a window larger than the input. In these opsets it counts all its cells."""
    windows = _windows(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    if count_include_pad and not ceil_mode:
        return windows.pool(x, "sum") / math.prod(kernel_shape)
    return windows.average(x, count_include_pad)


@operator("AveragePool", since=19)
@rounds_once
def average_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    return _windows(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode).average(x, count_include_pad)


@operator("LpPool")
@rounds_once
def lp_pool(
    x: Array,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    require(p != 0, "p cannot be 0")
    return _windows(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode).pool(abs(x) ** p, "sum") ** (1 / p)


@operator("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    require_channels(x, 1)
    return xp.mean(x, axis=range(2, x.ndim), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    require_channels(x, 1)
    return xp.max(x, axis=range(2, x.ndim), keepdims=True)


@operator("GlobalLpPool")
@rounds_once
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    require_channels(x, 1)
    require(p != 0, "p cannot be 0")
    return xp.sum(abs(x) ** p, axis=range(2, x.ndim), keepdims=True) ** (1 / p)


@operator("MaxUnpool", since=9)
def max_unpool(
    x: Array,
    places: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    strides, _, padding = geometry(x.shape[2:], kernel_shape, "NOTSET", pads, strides, None)
    shape = (
        *x.shape[:2],
        *(
            (size - 1) * stride + window - sum(pad)
            for size, stride, window, pad in zip(x.shape[2:], strides, kernel_shape, padding)
        ),
    )
    require_shape("output_shape", output_shape, (x.ndim,), X=x)
    shape = shape if output_shape is None else tuple(sizes(output_shape))
    require(places.shape == x.shape, f"indices {list(places.shape)} do not fit {list(x.shape)}")
    blank, places = xp.zeros(product(shape), dtype=x.dtype), xp.check_index(places, product(shape), from_end=False)
    return xp.reshape(xp.put_along_axis(blank, xp.flatten(places), xp.flatten(x), axis=0), shape)
