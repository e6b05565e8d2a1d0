"""Convolutions of images whose sizes change. A kernel serves one shape, and takes a millisecond and 100 kB to make.

A 1 × 1 convolution goes in runs of pixels. Any other goes in bands of rows, whose kernel depends on the width alone.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.layouts import Layout, dense_layout
from ggml_py.backends.onednn.parts import InParts, Part, Staging, from_row, in_powers_of_two
from ggml_py.backends.onednn.primitives import Descriptor, Made
from ggml_py.compiler.views import channels_last
from ggml_py.ir.ops import same_shape
from ggml_py.ir.sizes import Size

_MOST_USUAL = 2  # sizes that get kernels of their own, since many programs have no others
_BAND_WORK = 1 << 23  # multiply-adds for each thread
_COST_OF_RESULT = 64  # in those
_FEWEST_BANDS = 8  # of a square: the last overlaps the one before, and so is partly wasted
_MOST_BANDS = 96  # with more, starting them all takes longer than making a kernel
Remember = Callable[[Hashable, Callable[[], Descriptor]], Made]  # by a key, the primitive of a descriptor


def has_varying_image(descriptor: Descriptor) -> bool:
    if descriptor.kind != "convolution_forward" or len(shape := descriptor.arguments[2].shape) != 4:
        return False
    has_fixed_channels = not any(isinstance(each[1][1], Size) for each in descriptor.arguments[2:6:3])
    return has_fixed_channels and any(isinstance(side, Size) for side in shape[2:])


def _pixel_bytes(image: Layout) -> int:
    return int(image.shape[1]) * image.dtype.itemsize


class ImageConvolution:
    """All that does not depend on the sizes is worked out once, since each call may bring new ones.

    It holds no symbolic size, which would keep a whole trace alive.
    """

    def __init__(self, convolution: Descriptor, sizes: Sequence[Size], threads: int) -> None:
        _, _, x, weights, _, out, self._strides, self._gaps, before, after = convolution.arguments
        varying = (x.shape[0], *x.shape[2:], *out.shape[2:], before[0], before[1], after[1])
        places = {size: at for at, size in enumerate(sizes)}
        self._sizes = [(places[each], 0) if isinstance(each, Size) else (None, each) for each in varying]
        self._window, self._source = weights.shape[-2:], convolution.operands.index(dnnl.SRC)
        self._band_pixels = _BAND_WORK * threads // (math.prod(weights.shape) + int(out.shape[1]) * _COST_OF_RESULT)
        self._source_bytes = _pixel_bytes(x)
        self._result_bytes = [_pixel_bytes(out) * (operand == dnnl.DST) for operand in convolution.operands]
        self._result_bytes += [
            _pixel_bytes(op[1]) * _is_residual(op, out) for op in convolution.post_ops if len(op) == 2
        ]
        self._model = _resized(convolution, (2, 2), (2, 2), (0, 0))
        self._has_fixed_height = not isinstance(x.shape[2], Size)
        self._usual: set[tuple[int, int]] = set()

    def in_parts(self, sizes: Sequence[int], remember: Remember) -> Made | None:
        """None if it should go whole."""
        batch, height, width, rows, columns, above, *sides = [
            fixed if at is None else sizes[at] for at, fixed in self._sizes
        ]
        if len(self._usual) < _MOST_USUAL:
            self._usual.add((height, width))
        if (height, width) in self._usual:
            return None

        def made(source: tuple[int, int], result: tuple[int, int]) -> Made:
            key = source, result, (sides[0], sides[1])
            return remember((self._model, key), functools.partial(_resized, self._model, *key))

        if self._window == self._strides == (1, 1) and (rows, columns) == (height, width):
            return self._in_runs(batch * height * width, made)
        band = max(min(self._band_pixels // columns, columns // _FEWEST_BANDS), 2)
        band = rows if self._has_fixed_height else min(band, 1 << rows.bit_length() - 1)
        if batch * rows > _MOST_BANDS * band:
            return None
        read = (band - 1) * self._strides[0] + (self._window[0] - 1) * (self._gaps[0] + 1) + 1
        primitive, layout = made((read, width), (band, columns))
        line, steps, parts = width * self._source_bytes, [each * columns for each in self._result_bytes], []
        for first in [*range(0, rows - band, band), rows - band]:
            top, staging = first * self._strides[0] - above, None
            if not 0 <= top <= height - read:
                zeros, stop, top = min(max(-top, 0), read), min(max(top + read, 0), height), min(max(top, 0), height)
                staging = Staging(self._source, zeros * line, (stop - top) * line, (read - zeros - stop + top) * line)
            for image in range(batch):
                offsets = [(image * rows + first) * step for step in steps]
                offsets[self._source] = (image * height + top) * line
                parts.append(Part(primitive, offsets, staging))
        return InParts(parts), layout

    def _in_runs(self, pixels: int, made: Callable[..., Made]) -> Made | None:
        steps = self._result_bytes.copy()
        steps[self._source] = self._source_bytes
        runs = [(first, *made((1, count), (1, count))) for first, count in in_powers_of_two(pixels)]
        if any(layout is not runs[0][2] for *_, layout in runs):
            return None
        return InParts([from_row(primitive, first, steps) for first, primitive, _ in runs]), runs[0][2]


def _is_residual(post_op: tuple[Any, ...], out: Layout) -> bool:
    return len(post_op) == 2 and same_shape(post_op[1].shape, out.shape)


def _resized(
    convolution: Descriptor, source: tuple[int, int], result: tuple[int, int], sides: tuple[int, int]
) -> Descriptor:
    """For one image of these sizes, with padding only at its `sides`."""
    mode, algorithm, x, weights, bias, out, strides, gaps, *_ = convolution.arguments

    def cut(image: Layout, sizes: tuple[int, int]) -> Layout:
        return dense_layout(image.dtype, (1, image.shape[1], *sizes), channels_last(4))

    post_ops = tuple((op[0], cut(op[1], result)) if _is_residual(op, out) else op for op in convolution.post_ops)
    geometry = strides, gaps, (0, sides[0]), (0, sides[1])
    arguments = mode, algorithm, cut(x, source), weights, bias, cut(out, result), *geometry
    return convolution._replace(arguments=arguments, post_ops=post_ops)
