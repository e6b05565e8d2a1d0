"""Convolutions, and the geometry that they share with pooling."""

from collections.abc import Sequence
from typing import Literal

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.ir.ops import require
from ggml_py.ir.reference import window_count
from ggml_py.ir.sizes import Dim, ceil_div, product
from ggml_py.onnx.operators.common import along, pairs, require_lists, require_shape, sizes
from ggml_py.onnx.registry import operator

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""]  # some exporters write "" for NOTSET
Ints = Sequence[int] | None
Pads = list[tuple[Dim, Dim]]


def per_axis(name: str, values: Ints, rank: int, default: int = 1) -> list[int]:
    """An attribute with an entry for each spatial axis."""
    result = list(values or [default] * rank)
    require(
        len(result) == rank and all(value >= default for value in result),
        f"{name} {result} needs {rank} entries, each at least {default}",
    )
    return result


def spans(window: Sequence[Dim], dilations: Sequence[int]) -> list[Dim]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(window, dilations)]


def _halves(total: Dim, auto_pad: AutoPad) -> tuple[Dim, Dim]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def geometry(
    image: Sequence[Dim],
    window: Sequence[Dim],
    auto_pad: AutoPad,
    pads: Ints,
    strides: Ints,
    dilations: Ints,
) -> tuple[list[int], list[int], Pads]:
    """Strides, dilations and pads, with their defaults and `auto_pad` worked out."""
    rank = len(image)
    require(len(window) == rank > 0, f"a window of {list(window)} does not fit spatial axes {list(image)}")
    strides, dilations = per_axis("strides", strides, rank), per_axis("dilations", dilations, rank)
    if not auto_pad.startswith("SAME"):
        return strides, dilations, pairs(per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, 0))
    totals = [
        max((ceil_div(size, stride) - 1) * stride + span - size, 0)
        for size, stride, span in zip(image, strides, spans(window, dilations))
    ]
    return strides, dilations, [_halves(total, auto_pad) for total in totals]


def window_of(w: Array, kernel_shape: Ints) -> Sequence[Dim]:
    require(
        not kernel_shape or tuple(kernel_shape) == w.shape[2:],
        f"kernel_shape {kernel_shape} does not fit weights {list(w.shape)}",
    )
    return w.shape[2:]


def window_cells(
    counts: Sequence[Dim],
    window: Sequence[Dim],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Pads,
) -> list[Array]:
    """For each axis, where in the image each cell of each window lies. They broadcast to [*counts, *window]."""
    rank = len(counts)
    cells = [
        xp.arange(count)[:, None] * stride + xp.arange(size) * dilation - before
        for count, size, stride, dilation, (before, _) in zip(counts, window, strides, dilations, pads)
    ]
    return [xp.expand_dims(cells[axis], [at for at in range(2 * rank) if at % rank != axis]) for axis in range(rank)]


def add_bias(y: Array, bias: Array | None) -> Array:
    if bias is None:
        return y
    require(bias.shape == y.shape[1:2], f"a bias of shape {list(bias.shape)} does not fit {y.shape[1]} channels")
    return y + along(bias, 1, y.ndim)


@operator("Conv")
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    strides, dilations, padding = geometry(x.shape[2:], window_of(w, kernel_shape), auto_pad, pads, strides, dilations)
    return add_bias(xp.conv(x, w, strides=strides, dilations=dilations, pads=padding, groups=group), bias)


@operator("ConvTranspose")
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    image, window = x.shape[2:], window_of(w, kernel_shape)
    pads = None if auto_pad == "VALID" else pads
    strides, dilations, cuts = geometry(image, window, "NOTSET", pads, strides, dilations)
    extra = per_axis("output_padding", output_padding, len(image), 0)
    if output_shape or auto_pad.startswith("SAME"):
        full = [
            (size - 1) * stride + span + more
            for size, stride, span, more in zip(image, strides, spans(window, dilations), extra)
        ]
        wanted = (
            per_axis("output_shape", output_shape[-len(image) :], len(image))
            if output_shape
            else [min(size * stride, most) for size, stride, most in zip(image, strides, full)]
        )
        excesses = [most - size for most, size in zip(full, wanted)]
        cuts = [_halves(excess, auto_pad) if excess >= 0 else (0, excess) for excess in excesses]
    cuts = [(before, after - more) for (before, after), more in zip(cuts, extra)]
    return add_bias(xp.conv_transpose(x, w, strides=strides, dilations=dilations, pads=cuts, groups=group), bias)


@operator("Col2Im", since=18)
def col2im(
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    require_shape("the input", x, (None, None, None))
    require_lists(image_shape=image_shape, block_shape=block_shape)
    image, window = sizes(image_shape), sizes(block_shape)
    strides, dilations, padding = geometry(image, window, "NOTSET", pads, strides, dilations)
    counts, rank = list(map(window_count, image, window, strides, dilations, padding)), len(image)
    require(
        product(window) > 0 and x.shape[1] % product(window) == 0 and x.shape[2] == product(counts),
        f"the input has shape {list(x.shape)}, and needs {counts} blocks of {window} for each channel",
    )
    blocks = xp.reshape(x, (x.shape[0], x.shape[1] // product(window), *window, *counts))
    cells = xp.broadcast_arrays(*window_cells(counts, window, strides, dilations, [(0, 0)] * rank))
    canvas = xp.zeros((*(size + sum(pad) for size, pad in zip(image, padding)), *blocks.shape[:2]), dtype=x.dtype)
    updates = xp.permute_dims(blocks, (*range(rank + 2, blocks.ndim), *range(2, rank + 2), 0, 1))
    canvas = xp.put_nd(canvas, xp.stack(cells, axis=-1), updates, combine="sum")
    return xp.moveaxis(canvas[tuple(slice(a, a + size) for size, (a, _) in zip(image, padding))], (-2, -1), (0, 1))
