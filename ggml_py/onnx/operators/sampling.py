"""Reading an image at computed places: grids, regions of interest and deformable convolution."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.creation import in_numpy
from ggml_py.errors import Unsupported
from ggml_py.ir.ops import require
from ggml_py.ir.reference import window_count
from ggml_py.ir.sizes import Dim, ceil_div, product
from ggml_py.onnx.operators.common import along, as_index, require_channels, require_shape, rounds_once, sizes
from ggml_py.onnx.operators.convolution import Ints, add_bias, geometry, window_cells, window_of
from ggml_py.onnx.operators.resize import Mode, cubic_weight
from ggml_py.onnx.registry import Flag, operator

MAX_CORNERS = 256  # pixels that are blended into one: cubic sampling in four axes, or linear in eight
MAX_PASSES = 32


class _Tap(NamedTuple):
    cell: Array  # whole, but still a float, and perhaps outside the image
    weight: Array | float


def _taps(at: Array, mode: Mode = "linear") -> list[_Tap]:
    if mode == "nearest":
        return [_Tap(xp.round(at), 1)]
    cell = xp.floor(at)
    if mode == "linear":
        return [_Tap(cell, 1 - (at - cell)), _Tap(cell + 1, at - cell)]
    return [_Tap(cell + step, cubic_weight(abs(at - cell - step), -0.75)) for step in (-1, 0, 1, 2)]


def _corners(x: Array, images: Array, taps: Sequence[Sequence[_Tap]]) -> Iterator[Array]:
    """For each choice of a tap per axis, the weighted pixels, with channels last. Outside the image they are 0."""
    if math.prod(map(len, taps)) > MAX_CORNERS:
        raise Unsupported(f"sampling in {len(taps)} axes blends more than {MAX_CORNERS} pixels")
    pixels = xp.flatten(xp.moveaxis(x, 1, -1), 0, -1)
    for corner in itertools.product(*taps):
        row, weight, inside = images, xp.asarray(1, dtype=x.dtype), xp.asarray(True)
        for tap, size in zip(corner, x.shape[2:], strict=True):
            within = (tap.cell >= 0) & (tap.cell < size)
            row = row * size + xp.where(within, tap.cell, 0).astype(xp.int64)
            weight, inside = weight * tap.weight, inside & within
        yield xp.where(inside[..., None], xp.take(pixels, row, axis=0) * weight[..., None], 0)


def _blend(x: Array, images: Array, taps: Sequence[Sequence[_Tap]]) -> Array:
    return functools.reduce(xp.add, _corners(x, images, taps))


def _reflect(at: Array, size: Dim, align_corners: int) -> Array:
    margin, period = (0, 2 * size - 2) if align_corners else (0.5, 2 * size)
    folded = abs(at + margin) % max(period, 1)
    return xp.minimum(folded, period - folded) - margin


@operator("GridSample", since=20)
@rounds_once
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: Flag = 0,
    mode: Mode = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Array:
    require(
        x.ndim == grid.ndim > 2 and grid.shape[0] == x.shape[0] and grid.shape[-1] == x.ndim - 2,
        f"a grid of {list(grid.shape)} does not fit {list(x.shape)}",
    )
    x = x.astype(xp.result_type(x, grid))

    def padded(at: Array, size: Dim) -> Array:
        at = _reflect(at, size, align_corners) if padding_mode == "reflection" else at
        return at if padding_mode == "zeros" else xp.clip(at, 0, size - 1)

    taps = []
    for axis, size in enumerate(x.shape[2:]):
        share = grid[..., -1 - axis] + 1
        at = share / 2 * (size - 1) if align_corners else (share * size - 1) / 2
        taps.append(
            [_Tap(padded(cell, size), weight) for cell, weight in _taps(at, mode)]
            if mode == "cubic"
            else _taps(padded(at, size), mode)
        )
    return xp.moveaxis(_blend(x, along(xp.arange(x.shape[0]), 0, x.ndim - 1), taps), -1, 1)


@operator("GridSample", since=16)
def grid_sample_16(
    x: Array,
    grid: Array,
    *,
    align_corners: Flag = 0,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Array:
    modes: dict[str, Mode] = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}
    return grid_sample(x, grid, align_corners=align_corners, mode=modes[mode], padding_mode=padding_mode)


@operator("AffineGrid", since=20)
@rounds_once
def affine_grid(theta: Array, shape: Array, *, align_corners: Flag = 0) -> Array:
    require_shape("size", shape, (4,), (5,))
    batch, _, *image = sizes(shape)
    require(theta.shape == (batch, len(image), len(image) + 1), f"theta {list(theta.shape)} does not fit size {image}")
    matrix = xp.expand_dims(theta, range(1, len(image) + 1))
    grid = matrix[..., -1]
    for axis, size in enumerate(image):
        places = xp.arange(1 - size, size, 2, dtype=theta.dtype) / (max(size - 1, 1) if align_corners else size)
        places = places - 1 if align_corners and size == 1 else places
        grid = grid + matrix[..., -2 - axis] * along(places, axis + 1, len(image) + 2)
    return grid


@operator("RoiAlign", since=16)
@rounds_once
def roi_align(
    x: Array,
    rois: Array,
    images: Array,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    require(
        x.ndim == 4 and images.ndim == 1 and rois.shape == (images.size, 4),
        f"regions {list(rois.shape)} and batch indices {list(images.shape)} do not fit {list(x.shape)}",
    )
    centred = coordinate_transformation_mode == "half_pixel"
    left, top, right, bottom = xp.unstack(rois * spatial_scale - (0.5 if centred else 0), axis=1)

    def samples(start: Array, end: Array, bins: int, size: Dim) -> tuple[Array, Array, Array]:
        """[regions, bins, samples of a bin]: their places, which of them exist, and how many do."""
        step = along((end - start if centred else xp.maximum(end - start, 1)) / bins, 0, 3)
        count = xp.full_like(step, sampling_ratio) if sampling_ratio > 0 else xp.ceil(step)
        most = sampling_ratio if sampling_ratio > 0 else max(xp.max(count.astype(xp.int64)).sizes()[0], 1)
        require(most < 1 << 16, f"a region needs {most} samples for each bin")
        at = along(start, 0, 3) + xp.arange(bins)[:, None] * step + (xp.arange(most) + 0.5) * step / count
        return xp.where((at < -1) | (at > size), -2, xp.clip(at, 0, size - 1)), xp.arange(most) < count, count

    rows, row_exists, row_count = samples(top, bottom, output_height, x.shape[2])
    columns, column_exists, column_count = samples(left, right, output_width, x.shape[3])
    combine, reduce, neutral = (xp.add, xp.sum, 0) if mode == "avg" else (xp.maximum, xp.max, -xp.inf)
    images, column_taps = (
        along(xp.check_index(images, x.shape[0], from_end=False), 0, 5),
        _taps(columns[:, None, :, None]),
    )
    parts = []
    at_once = ceil_div(int(rows.shape[2]), MAX_PASSES)
    for first in range(0, rows.shape[2], at_once):  # few rows of each bin at a time, to bound the memory
        chosen = (..., None, slice(first, first + at_once), None)
        values = functools.reduce(combine, _corners(x, images, [_taps(rows[chosen]), column_taps]))
        exists = row_exists[chosen] & column_exists[:, None, :, None]
        parts.append(reduce(xp.where(exists[..., None], values, neutral), axis=(3, 4)))
    y, count = functools.reduce(combine, parts), (xp.maximum(row_count, 0) * xp.maximum(column_count, 0))[..., None]
    return xp.moveaxis(xp.where(count > 0, y / count if mode == "avg" else y, 0), -1, 1)


@operator("RoiAlign", since=10)
def roi_align_10(
    x: Array,
    rois: Array,
    images: Array,
    *,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    return roi_align(
        x,
        rois,
        images,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


@operator("MaxRoiPool")
@rounds_once
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Array:
    def spans(first: int, last: int, bins: int) -> list[slice]:
        edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(bins))
        starts, stops = ((first + whole).clip(0).astype(int) for whole in (np.floor(edges), np.ceil(edges[1:])))
        return list(map(slice, starts, stops))

    def pool(x: np.ndarray, images: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        y = np.zeros((len(boxes), x.shape[1], *pooled_shape), x.dtype)
        for region, (left, top, right, bottom) in enumerate(np.trunc(boxes + np.copysign(0.5, boxes)).tolist()):
            for (i, rows), (j, columns) in itertools.product(
                enumerate(spans(top, bottom, pooled_shape[0])), enumerate(spans(left, right, pooled_shape[1]))
            ):
                cells = x[images[region], :, rows, columns]
                y[region, :, i, j] = cells.max((1, 2)) if cells.size else 0
        return y

    require(
        x.ndim == 4 and rois.shape[1:] == (5,) and len(pooled_shape) == 2,
        f"regions {list(rois.shape)} and pooled_shape {list(pooled_shape)} do not fit {list(x.shape)}",
    )
    return in_numpy(
        pool,
        x,
        xp.check_index(as_index(rois[:, 0]), x.shape[0], from_end=False),
        rois[:, 1:] * spatial_scale,
        shape=(rois.shape[0], x.shape[1], *pooled_shape),
        dtype=x.dtype,
    )


@operator("DeformConv", since=19)
@rounds_once
def deform_conv(
    x: Array,
    w: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    require_channels(x, 1)
    (batch, channels, *image), window = x.shape, window_of(w, kernel_shape)
    strides, dilations, padding = geometry(image, window, "NOTSET", pads, strides, dilations)
    planes, rank = batch * offset_group, len(image)
    counts = list(map(window_count, image, window, strides, dilations, padding))
    require_shape("offset", offsets, (batch, offset_group * product(window) * rank, *counts), X=x, W=w)
    require_shape("mask", mask, (batch, offset_group * product(window), *counts), X=x, W=w)
    offsets = xp.reshape(offsets, (planes, *window, rank, *counts))
    taps = [
        _taps(xp.moveaxis(cell, range(rank), range(rank, 2 * rank)) + shift)
        for cell, shift in zip(
            window_cells(counts, window, strides, dilations, padding), xp.unstack(offsets, axis=rank + 1)
        )
    ]
    patches = _blend(
        xp.reshape(x, (planes, channels // offset_group, *image)), along(xp.arange(planes), 0, 2 * rank + 1), taps
    )
    patches = patches if mask is None else patches * xp.reshape(mask, (planes, *window, *counts, 1))
    unfolded = xp.reshape(xp.moveaxis(patches, -1, 1), (batch, group * xp.flatten(w, 1).shape[1], *counts))
    return add_bias(xp.conv(unfolded, along(xp.flatten(w, 1), 0, x.ndim), groups=group), bias)
