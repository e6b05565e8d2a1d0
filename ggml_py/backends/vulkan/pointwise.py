"""Kernels in which each thread finishes a few neighbouring results by itself."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ggml_py.backends.vulkan.epilogue import Epilogue, any_of
from ggml_py.backends.vulkan.functions import maximum, minimum, ordered
from ggml_py.backends.vulkan.kernel import FEW_REGISTERS, Kernel
from ggml_py.backends.vulkan.spirv import Variable
from ggml_py.backends.vulkan.storage import register_type
from ggml_py.backends.vulkan.values import F32, I32, I64, Value
from ggml_py.compiler.views import Order, View
from ggml_py.ir.reference import identity
from ggml_py.ir.sizes import Dim, Shape, divides, same

COMBINE: dict[str, Callable[[Value, Value], Value]] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
    "replace": lambda _, new: new,
}
_LONGEST_UNROLLED = 9


class Place(NamedTuple):
    """A thread's results: `lanes` neighbours along `axis`, from these coordinates."""

    coordinates: list[Any]
    axis: int
    lanes: int


def pointwise(
    kernel: Kernel,
    epilogue: Epilogue,
    order: Order,
    lanes: int,
    root: Callable[..., list[Value]] | None,
    *operands: Any,
) -> None:
    """`root`, given the operands, supplies what the epilogue starts from."""
    index = (kernel.group * kernel.threads + kernel.thread) * lanes
    with kernel.when(index < kernel.size(epilogue.out.size)):
        values = []
        if root:
            found = dict(zip(order, kernel.unravel(index, tuple(epilogue.out.shape[axis] for axis in order))))
            place = Place([found.get(axis, 0) for axis in range(epilogue.out.ndim)], order[-1] if order else 0, lanes)
            values = root(kernel, place, *operands)
        epilogue.store(kernel, [(order, index)], values, lanes)


def start_of(kernel: Kernel, kind: str, view: View) -> Value:
    return kernel.constant(identity(kind, view.dtype), register_type(view.dtype))


def iota(kernel: Kernel, place: Place) -> list[Value]:
    return [kernel.value(place.coordinates[0] + lane).to(I64) for lane in range(place.lanes)]


def take(kernel: Kernel, place: Place, x: View, indices: View, step: Dim) -> list[Value]:
    """Both views have the result's shape. `x` is at index 0, and `step` is its stride from there."""
    first = kernel.dot(place.coordinates, x.strides)
    chosen = kernel.read(indices, kernel.dot(place.coordinates, indices.strides), place.axis, place.lanes)
    if place.lanes > 1 and same(indices.strides[place.axis], 0):
        table = x._replace(shape=(*x.shape, 2), strides=(*x.strides, step))  # so that alignment counts the step too
        return kernel.read(table, first + chosen[0].to(I32) * kernel.size(step), place.axis, place.lanes)
    return [kernel.read(x, first + index.to(I32) * kernel.size(step))[0] for index in chosen]


def rotary(kernel: Kernel, place: Place, x: View, cos: View, sin: View, pairs: int, interleaved: bool) -> list[Value]:
    """The tables have the result's leading axes. Lanes lie along the last axis, and never across the end of a half."""
    *row, first = place.coordinates
    first, count = kernel.value(first), place.lanes
    is_turned, at = first < 2 * pairs, first.at_most(2 * pairs - count)

    def read(view: View, at: Value, count: int) -> list[Value]:
        return kernel.read(view, kernel.dot([*row, at], view.strides), -1, count)

    own = read(x, first, count)
    if interleaved:
        partners = [own[lane ^ 1] for lane in range(count)] if count > 1 else read(x, at ^ 1, 1)
        are_first, pair, entries = [((at + lane) % 2).equals(0) for lane in range(count)], at // 2, max(count // 2, 1)
    else:
        partners = read(x, (at < pairs).select(at + pairs, at - pairs), count)
        are_first, pair, entries = [at < pairs] * count, at % pairs, count
    cosines, sines = (
        [each for each in read(table, pair, entries) for _ in range(count // entries)]
        if table.shape[-1] == pairs
        else read(table, at, count)
        for table in (cos, sin)
    )
    turned = (
        value * cosine + is_first.select(-partner, partner) * sine
        for value, partner, is_first, cosine, sine in zip(own, partners, are_first, cosines, sines)
    )
    return [is_turned.select(new, old) for new, old in zip(turned, own)]


def inside(kernel: Kernel, coordinates: Sequence[Any], shape: Shape, padded: Sequence[bool]) -> Value | None:
    """None if no axis is padded."""
    outside = [
        (kernel.value(at) < 0) | (kernel.value(at) >= kernel.size(size))
        for at, size, check in zip(coordinates, shape, padded)
        if check
    ]
    return ~any_of(outside) if outside else None


def is_padded(pads: Sequence[tuple[Dim, Dim]]) -> list[bool]:
    return [not (same(before, 0) and same(after, 0)) for before, after in pads]


def _read_or(kernel: Kernel, x: View, at: list[Any], padded: Sequence[bool], place: Place, fill: Value) -> list[Value]:
    offset, valid = kernel.value(kernel.dot(at, x.strides)), inside(kernel, at, x.shape, padded)
    if valid is None:
        return kernel.read(x, offset, place.axis, place.lanes)
    return [valid.select(value, fill) for value in kernel.read(x, valid.select(offset, 0), place.axis, place.lanes)]


def pad(kernel: Kernel, place: Place, x: View, value: View, pads: tuple[tuple[Dim, Dim], ...]) -> list[Value]:
    """Lanes are not along a padded axis."""
    at = [coordinate - kernel.size(before) for coordinate, (before, _) in zip(place.coordinates, pads)]
    return _read_or(kernel, x, at, is_padded(pads), place, kernel.read(value, 0)[0])


class Windows(NamedTuple):
    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Dim, Dim], ...]

    def corner(self, kernel: Kernel, result: Sequence[Any]) -> list[Any]:
        return [at * stride - kernel.size(before) for at, stride, (before, _) in zip(result, self.strides, self.pads)]

    def cell(self, kernel: Kernel, corner: Sequence[Any], tap: Value) -> list[Any]:
        return [
            at + step * dilation for at, step, dilation in zip(corner, kernel.unravel(tap, self.window), self.dilations)
        ]

    def cells(self, kernel: Kernel, place: Place) -> Iterator[tuple[Value, list[Any]]]:
        """A loop over the window of a result [batch, channel, ...]: each tap, and where in the input it falls."""
        corner, (*rows, width) = self.corner(kernel, place.coordinates[2:]), self.window
        for row in kernel.loop(0, math.prod(rows), unroll=math.prod(self.window) <= _LONGEST_UNROLLED):
            steps = kernel.unravel(row, tuple(rows))
            for column in kernel.loop(0, width, unroll=width <= _LONGEST_UNROLLED or None):
                yield (
                    row * width + column,
                    [at + step * dilation for at, step, dilation in zip(corner, (*steps, column), self.dilations)],
                )


def pool(kernel: Kernel, place: Place, x: View, kind: str, windows: Windows) -> list[Value]:
    """Lanes are along the batch or the channels."""
    nothing, padded = start_of(kernel, kind, x), [False, False, *is_padded(windows.pads)]
    totals = [Variable(nothing) for _ in range(place.lanes)]
    for _, cell in windows.cells(kernel, place):
        for total, value in zip(totals, _read_or(kernel, x, place.coordinates[:2] + cell, padded, place, nothing)):
            total.set(COMBINE[kind](total.get(), value))
    return [total.get() for total in totals]


def thin_conv(kernel: Kernel, place: Place, x: View, w: View, groups: int, windows: Windows) -> list[Value]:
    """For groups of few filters. `w` is [taps, filters, channels of a group]. Only depthwise ones have lanes."""
    batch, filter_, *_ = place.coordinates
    zero, padded = start_of(kernel, "sum", x), [False, False, *is_padded(windows.pads)]
    totals = [Variable(zero) for _ in range(place.lanes)]
    _, filters, channels = w.shape
    step = next(width for width in (8, 4, 1) if divides(width, channels))
    loads = place._replace(axis=1, lanes=max(place.lanes, step))
    unroll: bool | None = channels <= _LONGEST_UNROLLED * step or None
    if kernel.limits.registers <= FEW_REGISTERS and channels > step:
        unroll = False  # or the whole window's loads would be under way at once, and spill
    for tap, cell in windows.cells(kernel, place):
        for channel in kernel.loop(0, channels, step, unroll=unroll):
            at = [batch, filter_ // (filters // groups) * channels + channel, *cell]
            weights = kernel.read(w, kernel.dot([tap, filter_, channel], w.strides), 2 if step > 1 else 1, loads.lanes)
            for total, value, weight in zip(totals * step, _read_or(kernel, x, at, padded, loads, zero), weights):
                total.set(total.get() + value * weight)
    return [total.get() for total in totals]


def combine_parts(kernel: Kernel, place: Place, parts: View, kind: str) -> list[Value]:
    """`parts` is [part, *result]."""
    first = kernel.dot(place.coordinates, parts.strides[1:])
    totals = [Variable(start_of(kernel, kind, parts)) for _ in range(place.lanes)]
    for part in kernel.loop(0, parts.shape[0], unroll=True):
        values = kernel.read(parts, first + kernel.dot([part], parts.strides), place.axis + 1, place.lanes)
        for total, value in zip(totals, values):
            total.set(COMBINE[kind](total.get(), value))
    return [total.get() for total in totals]


def scatter_by_search(kernel: Kernel, place: Place, x: View, indices: View, updates: View, kind: str) -> list[Value]:
    """Each result looks through all the indices, so repeated ones apply in order."""
    row, *rest = place.coordinates
    result = Variable(kernel.read(x, kernel.dot(place.coordinates, x.strides))[0])
    for at in kernel.loop(0, kernel.size(indices.shape[0])):
        with kernel.when(kernel.read(indices, kernel.dot([at], indices.strides))[0].to(I32).equals(row)):
            result.set(COMBINE[kind](result.get(), kernel.read(updates, kernel.dot([at, *rest], updates.strides))[0]))
    return [result.get()]


def _each_element(kernel: Kernel, shape: Shape) -> Iterator[list[Any]]:
    index = kernel.group * kernel.threads + kernel.thread
    with kernel.when(index < kernel.size(functools.reduce(operator.mul, shape, 1))):
        yield kernel.unravel(index, shape)


def scatter_rows(kernel: Kernel, out: View, indices: View, updates: View) -> None:
    for at in _each_element(kernel, updates.shape):
        (row,) = kernel.read(indices, kernel.dot(at, indices.strides))
        kernel.write(
            out, kernel.dot([row.to(I32), *at[1:]], out.strides), kernel.read(updates, kernel.dot(at, updates.strides))
        )


def cumsum(kernel: Kernel, out: View, x: View) -> None:
    """Along the last axis, in order, as numpy adds."""
    for line in _each_element(kernel, x.shape[:-1]):
        total = Variable(start_of(kernel, "sum", x))
        for at in kernel.loop(0, kernel.size(x.shape[-1])):
            total.set(total.get() + kernel.read(x, kernel.dot([*line, at], x.strides))[0])
            kernel.write(out, kernel.dot([*line, at], out.strides), [total.get()])


def sort_key(x: Value) -> Value:
    """Ordered as the values are, with NaN last and the two zeros equal."""
    if x.type != F32:
        return ordered(x)
    size = abs(x).bits_as(I32)
    return (size > 0x7F800000).select(0x7FFFFFFF, (x.bits_as(I32) < 0).select(-size, size))


def argsort(kernel: Kernel, out: View, x: View, descending: bool) -> None:
    """Each element counts those that come before it."""
    for *line, mine in _each_element(kernel, x.shape):
        key, rank = sort_key(kernel.read(x, kernel.dot([*line, mine], x.strides))[0]), Variable(kernel.value(0))
        for at in kernel.loop(0, kernel.size(x.shape[-1])):
            other = sort_key(kernel.read(x, kernel.dot([*line, at], x.strides))[0])
            rank.set(
                rank.get() + ((other > key if descending else other < key) | (other.equals(key) & (at < mine))).to(I32)
            )
        kernel.write(out, kernel.dot([*line, rank.get()], out.strides), [kernel.value(mine).to(I64)])
