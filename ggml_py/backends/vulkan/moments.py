"""The statistics of group norm, from an image as it lies. With channels last, a group is no row of memory."""

import functools
from typing import Any

from ggml_py.backends.vulkan.kernel import THREADS, Kernel, Limits
from ggml_py.backends.vulkan.row_reductions import RowReduction, Team, check_rounding
from ggml_py.backends.vulkan.spirv import Variable
from ggml_py.backends.vulkan.values import F32, Value
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import hint, product

_LONGEST_DIRECT = 1 << 13  # elements of a group that one workgroup reads by itself
_IN_FLIGHT = 8  # loads


def parts_for(x: View, groups: int, lanes: int, limits: Limits) -> int:
    """Into how many each channel is divided, to occupy the device. 0 if whole groups do."""
    batch, channels, pixels = hint(x.shape[0]), hint(x.shape[1]), hint(product(x.shape[2:]))
    if channels // groups * pixels <= _LONGEST_DIRECT:
        return 0
    return max(min(limits.core_count * THREADS * lanes // (batch * channels), pixels // (2 * _IN_FLIGHT)), 1)


def partial_moments(kernel: Kernel, out: View, x: View, lanes: int) -> None:
    """`out` is [3, batch, channels, parts]: a mean, a count, and the squares about that mean, by Welford's method.

    A part has every so-manyth pixel. A thread has that part of `lanes` channels.
    """
    index, order = (kernel.group * kernel.threads + kernel.thread) * lanes, [axis for axis in out.order if axis]
    with kernel.when(index < kernel.size(product(out.shape[1:]))):
        found = dict(zip(order, kernel.unravel(index, tuple(out.shape[axis] for axis in order))))
        image, channel, part = (kernel.value(found[axis]) for axis in (1, 2, 3))
        parts, pixels = int(out.shape[3]), kernel.value(kernel.size(product(x.shape[2:])))
        first, at_once = kernel.dot([image, channel], x.strides), 1 if kernel.limits.is_software else _IN_FLIGHT
        zero = kernel.constant(0, F32)
        count, (means, squares) = Variable(zero), ([Variable(zero) for _ in range(lanes)] for _ in range(2))
        for start in kernel.loop(part, pixels, at_once * parts, unroll=False):
            places = [start + turn * parts for turn in range(at_once)]
            offsets = (kernel.offset(x, range(2, x.ndim), place.at_most(pixels - 1)) for place in places)
            for place, values in zip(places, [kernel.read(x, first + offset, 1, lanes) for offset in offsets]):
                counts = (place < pixels).to(F32)
                count.set(count.get() + counts)
                share = count.get().equals(1).select(counts, counts / count.get())  # a driver's 1 / 1 may not be 1
                for value, mean, square in zip(values, means, squares):
                    step = value - mean.get()
                    mean.set(step.call("Fma", share, mean.get()))
                    square.set((step * counts).call("Fma", value - mean.get(), square.get()))
        for plane, variables in enumerate((means, [count] * lanes, squares)):
            place = kernel.dot([plane, image, channel, part], out.strides)
            kernel.write(out, place, [each.get() for each in variables], 2)


def whole_moments(
    kernel: Kernel, out: View, rows: RowReduction, planes: tuple[View, ...], scale: View, epsilon: float, checks: bool
) -> None:
    """`planes` are the image, or the three of its partial moments, as [batch, groups, channels of a group, ...].

    `scale` has those first three axes, and `out` has them after one for the mean and the factor.
    """
    team, (x, *others) = Team(kernel, rows, planes[0]), planes
    # Sums of differences keep a constant image's mean exact.
    (first,) = kernel.read(x, kernel.offset(x, rows.kept, team.row))
    if others:
        count = team.total("sum", others[:1], lambda count: count)
        mean = first + team.total("sum", planes[:2], lambda value, count: (value - first) * count) / count
        variance = team.total("sum", planes, functools.partial(_squares_about, mean)) / count
    else:
        mean = first + team.total("mean", [x], lambda value: value - first, hold=True)
        variance = team.total("mean", [x], lambda value: (value - mean) * (value - mean), hold=True)
    factor = (variance + epsilon).call("InverseSqrt")
    if checks:
        check_rounding(kernel, mean, factor)
    with kernel.when(team.has_row):
        for channel in kernel.loop(team.member, kernel.size(x.shape[2]), rows.size):

            def offset(view: View, channel: Value = channel) -> Any:
                return kernel.offset(view, rows.kept, team.row) + kernel.dot([channel], view.strides[2:])

            place = offset(out._replace(shape=out.shape[1:], strides=out.strides[1:]))
            kernel.write(out, place, [mean])
            kernel.write(out, place + kernel.size(out.strides[0]), [factor * kernel.read(scale, offset(scale))[0]])


def _squares_about(centre: Value, mean: Value, count: Value, squares: Value) -> Value:
    return squares + count * (mean - centre) * (mean - centre)
