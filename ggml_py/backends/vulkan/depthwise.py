"""Depthwise convolutions with channels last. A thread makes neighbouring pixels of a row, which share their loads."""

import math

from ggml_py.backends.vulkan.epilogue import Epilogue
from ggml_py.backends.vulkan.kernel import FEW_REGISTERS, THREADS, Kernel, Limits
from ggml_py.backends.vulkan.pointwise import Windows, inside, is_padded
from ggml_py.backends.vulkan.spirv import Variable
from ggml_py.backends.vulkan.values import F32
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import Dim, Shape, ceil_div, hint, product

LANES = 4  # channels
_WIDEST = 7  # window: its row is unrolled


def pixels_for(out: Shape, windows: Windows, limits: Limits) -> int:
    """For each thread. Small images need all the threads that they can get."""
    if windows.window[-1] > _WIDEST or windows.dilations[-1] > 1 or windows.strides[-1] > 2:
        return 1
    most, spare = (
        2 if limits.registers <= FEW_REGISTERS else 4,
        hint(product(out)) // (LANES * THREADS * limits.core_count),
    )
    return next(count for count in (most, 2, 1) if count <= max(min(spare, hint(out[-1])), 1))


def grid_of(out: Shape, pixels: int) -> tuple[Dim, ...]:
    """Of threads: the batch, the image's axes and the channels."""
    return out[0], *out[2:-1], ceil_div(out[-1], pixels), out[1] // LANES


def depthwise(kernel: Kernel, epilogue: Epilogue, x: View, w: View, windows: Windows, pixels: int) -> None:
    """`w` is [taps, channels]."""
    out, (*heights, width), stride = epilogue.out, windows.window, windows.strides[-1]
    index, grid = kernel.group * kernel.threads + kernel.thread, grid_of(out.shape, pixels)
    with kernel.when(index < kernel.size(product(grid))):
        image, *rows, column, channel = map(kernel.value, kernel.unravel(index, grid))
        column, channel = column * pixels, channel * LANES
        *top, left = windows.corner(kernel, [*rows, column])
        totals = [[Variable(kernel.constant(0, F32)) for _ in range(LANES)] for _ in range(pixels)]
        checked = [*is_padded(windows.pads[:-1]), True]  # the last pixels may lie past the row's end
        for line in kernel.loop(0, math.prod(heights), unroll=math.prod(heights) <= 3):
            steps = kernel.unravel(line, tuple(heights))
            cell = [at + step * dilation for at, step, dilation in zip(top, steps, windows.dilations)]
            taps = (kernel.dot([line * width + tap, channel], w.strides) for tap in range(width))
            weights = [kernel.read(w, tap, 1, LANES) for tap in taps]
            for step in range((pixels - 1) * stride + width):
                valid = inside(kernel, [*cell, left + step], x.shape[2:], checked)
                assert valid is not None
                offset = kernel.value(kernel.dot([image, channel, *cell, left + step], x.strides))
                values = [valid.select(each, 0) for each in kernel.read(x, valid.select(offset, 0), 1, LANES)]
                for pixel, sums in enumerate(totals):
                    if 0 <= (tap := step - pixel * stride) < width:
                        for total, value, weight in zip(sums, values, weights[tap]):
                            total.set(value.call("Fma", weight, total.get()))
        for pixel, sums in enumerate(totals):
            with kernel.when(column + pixel < kernel.size(out.shape[-1])):
                place = zip((0, *range(2, out.ndim), 1), (image, *rows, column + pixel, channel))
                epilogue.store(kernel, [((axis,), at) for axis, at in place], [each.get() for each in sums], LANES)
