"""Keeping float32's range in split arithmetic, whose two float16 parts hold an operand only to within 2⁻³⁶.

A sum of products a·b is thus right to 2⁻³⁵ (‖a‖₁ + ‖b‖₁). Its floor is 2¹⁴ times that. A sum below its floor has
usually just cancelled, which its first few terms show. If they are small too, it is added up again in float32.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ggml_py.backends.vulkan.epilogue import any_of
from ggml_py.backends.vulkan.kernel import Kernel
from ggml_py.backends.vulkan.spirv import Shared, Variable
from ggml_py.backends.vulkan.tiles import Tile, element
from ggml_py.backends.vulkan.values import BOOL, F32, I32, U32, Value
from ggml_py.compiler.checks import Fault
from ggml_py.core.enums import Type
from ggml_py.core.quantize import Quantized

FLOOR_PER_NORM = 2.0**-21
_AMPLE_TERMS = 2.0**6  # floors: terms of this size in all lose no more than those of ordinary size do
_SCALED_NORM_EXPONENT = 15  # as large as float16 allows
_SMALLEST_NORMAL_FLOAT16 = 2.0**-14
_LARGE_PRIME = 1_327_217_909
_SPARE_TERMS = 256  # that a thread may read, beyond two whole sums
_TERMS_IN_FLIGHT = 4
_BAND = 256  # rows of weights, which stay in cache

Term = Callable[[Value, Value], Value]  # from a sum's lane in its chunk, and an index, to that term of the sum


def weight_scales(weights: np.ndarray) -> np.ndarray:
    """For each row, the power of two that brings its 1-norm just under 2¹⁵. It is 0 for a row of zeros."""
    bands = (weights[..., start : start + _BAND, :] for start in range(0, weights.shape[-2], _BAND))
    norms = np.concatenate([np.abs(band).sum(-1, keepdims=True) for band in bands], -2)
    exponents = np.minimum(_SCALED_NORM_EXPONENT - np.frexp(norms)[1], 126)
    return np.ldexp(np.float32(norms != 0), exponents)


def block_scales(scales: np.ndarray, *others: Any) -> np.ndarray:
    """The same for a matrix in blocks, from a bound on each 1-norm.

    `others` are the zero points if there are any, the size of a block, and a bound on the levels.
    """
    *zeros, block, largest = others
    reach = largest + sum(np.abs(each, dtype=np.float32) for each in zeros if each.dtype.kind not in "iu")
    return weight_scales(scales.astype(np.float32) * (block * reach))


def ggml_block_scales(data: np.ndarray, type_number: int) -> np.ndarray:
    """The same for a matrix in one of ggml's types."""
    bands = (Quantized(Type(type_number), data[start : start + _BAND]) for start in range(0, len(data), _BAND))
    return np.concatenate([weight_scales(band.dequantize()) for band in bands])


class Floors:
    """Each row's share in the floors of its sums, for one tile. It is -∞ for a row of zeros, or one past the end."""

    def __init__(self, kernel: Kernel, tile: Tile) -> None:
        self._kernel, self._tile = kernel, tile
        self._shared = Shared(kernel, I32, tile.rows)
        tile.track_norms()
        for row in kernel.loop(kernel.thread, tile.rows, kernel.threads):
            self._shared[row] = kernel.constant(-math.inf, F32).bits_as(I32)

    def publish(self, first_row: Any) -> None:
        """Once the whole depth has passed through the tile."""
        kernel, source = self._kernel, self._tile.source
        # The product of two low parts is left out, which costs as much as if no value were subnormal.
        least = kernel.value(kernel.size(source.depth)).to(F32) * _SMALLEST_NORMAL_FLOAT16
        for row, norm in self._tile.norms():
            with kernel.when((norm > 0) & (first_row + row < kernel.size(source.rows))):
                self._shared.raise_to(row, ((norm + least) * FLOOR_PER_NORM).bits_as(I32))

    def __getitem__(self, row: Any) -> Value:
        return self._shared[row].bits_as(F32)


class WeightFloors:
    """The same for weights, which were scaled on their way in. A bias hides any loss far below it."""

    def __init__(self, kernel: Kernel, tile: Tile, batch: Value, first_row: Value) -> None:
        self._floors, self.unscales = Shared(kernel, F32, tile.rows), Shared(kernel, F32, tile.rows)
        weights, last = tile.source, kernel.size(tile.source.rows - 1)
        for at in kernel.loop(kernel.thread, tile.rows, kernel.threads):
            row = (first_row + at).at_most(last)
            scale = weights.of_row(kernel, weights.scales, batch, row)
            bias = abs(weights.of_row(kernel, weights.biases, batch, row)) if weights.biases else 0
            self.unscales[at] = unscale = ((2 * 127 << 23) - scale.bits_as(I32)).bits_as(F32)  # 1 / scale, exactly
            floor = unscale * (FLOOR_PER_NORM * 2**_SCALED_NORM_EXPONENT) - bias
            self._floors[at] = ((scale > 0) & (first_row + at <= last)).select(floor, -math.inf)

    def __getitem__(self, row: Any) -> Value:
        return self._floors[row]


class Repairs:
    """One thread's. Each is slow, so past a few the kernel gives up, and the run repeats in plain arithmetic."""

    def __init__(self, kernel: Kernel, terms: Any, at_once: int) -> None:
        """Each sum has this many `terms`, of which `at_once` are loaded together."""
        self._kernel, self._terms, self._at_once = kernel, kernel.value(terms), at_once
        self._budget = Variable(self._terms.at_most(1 << 29) * 2 + _SPARE_TERMS)

    def repair(self, shared: Shared, chunk: Value, floors: Sequence[Value], term: Term) -> None:
        """A chunk of four sums, where it lies."""
        kernel = self._kernel
        with kernel.when(_any_below(_sums_at(shared, chunk), floors)):
            for lane in kernel.loop(0, 4, unroll=False):
                floor = floors[0]
                for at in range(1, 4):
                    floor = lane.equals(at).select(floors[at], floor)
                with kernel.when(abs(shared[chunk, lane].bits_as(F32)) < floor):
                    total, size = self._add_up(term, lane, ample := floor * _AMPLE_TERMS)
                    with kernel.when(size < ample):
                        shared[chunk, lane] = total.bits_as(U32)
            kernel.fail(self._budget.get() <= 0, Fault.RANGE)

    def _add_up(self, term: Term, lane: Value, ample: Value) -> tuple[Value, Value]:
        """The terms' sum, and that of their absolute values, until the latter is ample."""
        kernel, count = self._kernel, self._terms
        total, size, index = (Variable(kernel.constant(0, type_)) for type_ in (F32, F32, I32))
        stride = kernel.value(_LARGE_PRIME) % count  # in scattered order, since padding comes in long runs

        def is_open() -> Value:
            return (size.get() < ample) & (self._budget.get() > 0)

        for done in kernel.loop(0, count, self._at_once, unroll=False, while_=is_open):
            for more in range(self._at_once):
                value = (done + more < count).select(term(lane, index.get()), 0)
                total.set(total.get() + value)
                size.set(size.get() + abs(value))
                index.set((index.get() + stride) % count)
            self._budget.set(self._budget.get() - self._at_once)
        return total.get(), size.get()


class ProductRepair:
    """A tiled matmul's sums on their way out: the weights' scales are undone, and small sums are repaired."""

    def __init__(
        self, kernel: Kernel, tiles: Sequence[Tile], corner: tuple[Value, Value, Value], depths: tuple[Any, Value]
    ) -> None:
        """`corner` is the workgroup's batch, first row and first column, and `depths` the ends of its part."""
        self._kernel, (self._a, self._b), self._first_depth = kernel, tiles, depths[0]
        self._batch, self._first_row, self._first_column = corner
        self._repairs = Repairs(kernel, depths[1] - depths[0], _TERMS_IN_FLIGHT)
        self._rows = Floors(kernel, self._a)
        self._columns = (
            WeightFloors(kernel, self._b, self._batch, self._first_column)
            if self._b.is_scaled
            else Floors(kernel, self._b)
        )

    def publish(self) -> None:
        self._rows.publish(self._first_row)
        if isinstance(self._columns, Floors):
            self._columns.publish(self._first_column)

    def apply(self, shared: Shared, first_row: Value, rows: int, pitch: int) -> None:
        """To a band of rows in shared memory. Each thread keeps to four columns."""
        kernel, per_row = self._kernel, self._b.rows // 4
        column = kernel.thread % per_row * 4
        column_floors, unscales = [self._columns[column + lane] for lane in range(4)], []
        if isinstance(self._columns, WeightFloors):
            unscales = [self._columns.unscales[column + lane] for lane in range(4)]

        def unscaled(values: list[Value]) -> list[Value]:
            return [value * unscale for value, unscale in zip(values, unscales)] or values

        def my_chunks(*, unroll: bool) -> Iterator[tuple[Value, Value, list[Value]]]:
            step, spare = divmod(kernel.threads, per_row)
            mine = kernel.thread // per_row
            mine = (mine < step).select(mine, rows) if spare else mine
            for first in kernel.loop(0, rows, step, unroll=unroll):
                at = first + mine
                with kernel.when(at < rows if rows % step or spare else None):
                    floors = map(Value.__add__, unscaled([self._rows[first_row + at]] * 4), column_floors)
                    yield first_row + at, at * pitch + column // 4, list(floors)

        # A first pass without branches, whose loads overlap, finds nothing in most threads.
        is_in_doubt = Variable(kernel.constant(False, BOOL))
        for _, chunk, floors in my_chunks(unroll=not kernel.limits.is_software):
            sums = unscaled(_sums_at(shared, chunk))
            is_in_doubt.set(is_in_doubt.get() | _any_below(sums, floors))
            if unscales:
                shared[chunk] = kernel.vector(sums).bits_as(U32.times(4))
        with kernel.when(is_in_doubt.get()):
            for row, chunk, floors in my_chunks(unroll=False):
                self._repairs.repair(shared, chunk, floors, functools.partial(self._term, row, column))
        kernel.barrier()

    def _term(self, row: Value, column: Value, lane: Value, index: Value) -> Value:
        kernel, depth = self._kernel, self._first_depth + index
        a = element(kernel, self._a.source, self._batch, self._first_row + row, depth)
        return a * element(kernel, self._b.source, self._batch, self._first_column + column + lane, depth)


def _sums_at(shared: Shared, chunk: Value) -> list[Value]:
    return shared[chunk].bits_as(F32.times(4)).parts()


def _any_below(sums: Sequence[Value], floors: Sequence[Value]) -> Value:
    return any_of([abs(value) < floor for value, floor in zip(sums, floors)])
