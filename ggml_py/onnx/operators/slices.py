"""Cutting, joining and padding."""

from collections.abc import Sequence
from typing import Literal

from ggml_py import array as xp
from ggml_py.array import Array, ArrayLike
from ggml_py.array.base import normalize_axes, normalize_axis
from ggml_py.ir.ops import require
from ggml_py.ir.sizes import Dim, agree, ceil_div
from ggml_py.onnx.operators.common import ints, pairs, require_lists, require_shape, scalar, sizes
from ggml_py.onnx.registry import Flag, operator
from ggml_py.onnx.site import Site

PadMode = Literal["constant", "reflect", "edge", "wrap"]


@operator("Concat")
def concat(*parts: Array, axis: int) -> Array:
    """As in ONNX Runtime, an empty part need not fit the others: exporters use them as placeholders."""
    require(len(parts) > 0, "it has no inputs")
    axis = normalize_axis(axis, parts[0].ndim)
    placeholders = [agree(part.size, 0) and part.ndim > axis and part.shape[axis] == 0 for part in parts]
    return xp.concat([part for part, empty in zip(parts, placeholders) if not empty] or parts, axis=axis)


def _slice(
    x: Array,
    starts: Sequence[Dim],
    ends: Sequence[Dim],
    axes: Sequence[int] | None,
    steps: Sequence[int] | None,
) -> Array:
    axes, steps = normalize_axes(axes or range(len(starts)), x.ndim), steps or [1] * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps differ in length")
    for axis, start, end, step in zip(axes, starts, ends, steps):
        # Backwards, ONNX clamps a start to the first element, and ONNX Runtime takes the largest integers as "no end".
        start = 0 if step < 0 and start < -x.shape[axis] else start
        x = xp.slice_axis(x, axis, start, None if step < 0 and end in (2**31 - 1, 2**63 - 1) else end, step)
    return x


@operator("Slice")
def slice_1(x: Array, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None) -> Array:
    return _slice(x, starts, ends, axes, None)


@operator("Slice", since=10)
def slice_(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    require_lists(starts=starts, ends=ends, axes=axes, steps=steps)
    return _slice(x, sizes(starts), sizes(ends), ints(axes), ints(steps))


@operator("Split")
def split_2(x: Array, *, axis: int = 0, split: Sequence[Dim] | None = None, site: Site) -> tuple[Array, ...]:
    parts = xp.split(x, split or site.output_count, axis=axis)
    require(len(parts) == site.output_count, f"{len(parts)} sizes for {site.output_count} outputs")
    return tuple(parts)


@operator("Split", since=13)
def split(
    x: Array,
    split: Array | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    site: Site,
) -> tuple[Array, ...]:
    require_lists(split=split)
    if num_outputs is None:
        return split_2(x, axis=axis, split=None if split is None else sizes(split), site=site)
    require(split is None, "num_outputs cannot be given with split")
    require(num_outputs == site.output_count, f"num_outputs is {num_outputs}, and it has {site.output_count} outputs")
    total = x.shape[normalize_axis(axis, x.ndim)]
    each = ceil_div(total, num_outputs)
    return split_2(x, axis=axis, split=[each] * (num_outputs - 1) + [total - each * (num_outputs - 1)], site=site)


def _pad(x: Array, pads: Sequence[Dim], value: ArrayLike, axes: Sequence[int] | None, mode: PadMode) -> Array:
    axes = normalize_axes(axes, x.ndim)
    require(len(pads) == 2 * len(axes), f"pads {list(pads)} do not fit {len(axes)} axes")
    by_axis = dict(zip(axes, pairs(pads)))
    amounts = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode == "constant" and any(size + min(pad) < 0 for size, pad in zip(x.shape, amounts)):  # cuts into the padding
        return xp.full([size + sum(pad) for size, pad in zip(x.shape, amounts)], value, dtype=x.dtype)
    return xp.pad(x, amounts, mode=mode, value=value)


@operator("Pad")
def pad_2(x: Array, *, pads: Sequence[int], mode: PadMode = "constant", value: float = 0) -> Array:
    return _pad(x, pads, value, None, mode)


@operator("Pad", since=11)
def pad(
    x: Array,
    pads: Array,
    value: Array | None = None,
    axes: Array | None = None,
    *,
    mode: PadMode = "constant",
) -> Array:
    require_shape("pads", pads, (None,), (1, None))
    require_lists(axes=axes)
    return _pad(x, sizes(pads), blank(x) if value is None or value.size == 0 else scalar(value), ints(axes), mode)


@operator("CenterCropPad", since=18)
def center_crop_pad(x: Array, shape: Array, *, axes: Sequence[int] | None = None) -> Array:
    axes = normalize_axes(axes, x.ndim)
    require_shape("shape", shape, (len(axes),), input_data=x)
    growth = [size - x.shape[axis] for axis, size in zip(axes, sizes(shape))]
    before = [grown // 2 if grown > 0 else -(-grown // 2) for grown in growth]
    return _pad(x, before + [grown - first for grown, first in zip(growth, before)], blank(x), axes, "constant")


@operator("Trilu", since=14)
def trilu(x: Array, k: Array | None = None, *, upper: Flag = 1) -> Array:
    require(x.ndim >= 2, f"needs matrices, not shape {list(x.shape)}")
    kept = (xp.triu if upper else xp.tril)(xp.ones(x.shape[-2:], dtype=bool), k=0 if k is None else scalar(k))
    return xp.where(kept, x, blank(x))


def blank(x: Array) -> Array:
    """Zero, false or the empty string."""
    return xp.asarray("" if x.dtype.hasobject else 0, dtype=x.dtype)
