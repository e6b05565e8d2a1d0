"""Which elements of a cooperative matrix each thread holds. Vulkan leaves that to the device, so a kernel finds out.

Knowing it, a kernel can make matrices of values that it has in registers, with no trip through shared memory.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ggml_py.backends.vulkan.spirv import Module
from ggml_py.backends.vulkan.values import F16, F32, Type, Value

Pairs = tuple[tuple[int, int], ...]  # of a row and a column


class Fragment(NamedTuple):
    """An element's place is the sum of its own entry and of those for the bits of its thread's number."""

    by_element: Pairs
    by_lane_bit: Pairs

    def corner(self, lane: Value, axis: int) -> Any:
        """The row (0) or the column (1) of a thread's first element."""
        return sum((lane >> bit & 1) * steps[axis] for bit, steps in enumerate(self.by_lane_bit) if steps[axis])

    def offsets(self, axis: int) -> list[int]:
        """Of the rows or the columns that one thread has."""
        return sorted({steps[axis] for steps in self.by_element})


class Fragments(NamedTuple):
    """A thread has the same depths of the left operand as of the right."""

    left: Fragment
    right: Fragment
    sums: Fragment

    @property
    def sums_are_operands(self) -> bool:
        """Whether a thread has the same places of the sums as of a left operand, and an even number of them."""
        has_same = self.sums.by_lane_bit == self.left.by_lane_bit and {*self.sums.by_element} == {*self.left.by_element}
        return has_same and len(self.left.by_element) % 2 == 0

    @property
    def depth_bits(self) -> list[int]:
        """Those of a thread's number that tell apart the threads which share a row."""
        return [bit for bit, (_, depth) in enumerate(self.left.by_lane_bit) if depth]


def matrix_types(sizes: tuple[int, int, int]) -> tuple[Type, Type, Type]:
    m, n, k = sizes
    return F16._replace(matrix=(m, k, 0)), F16._replace(matrix=(k, n, 1)), F32._replace(matrix=(m, n, 2))


def made_of(module: Module, type_: Type, elements: Sequence[Value | None]) -> Value:
    """A matrix from this thread's elements. None is zero."""
    matrix = module.emit("CompositeConstruct", type_, module.constant(0, F32).to(type_._replace(matrix=None)))
    for at, element in enumerate(elements):
        if element is not None:
            matrix = module.emit("CompositeInsert", type_, element, matrix, at)
    return matrix


def element_of(matrix: Value, at: int) -> Value:
    return matrix.module.emit("CompositeExtract", matrix.type._replace(matrix=None), matrix, at)


def fragments_from(found: np.ndarray, sizes: tuple[int, int, int]) -> Fragments | None:
    """`found` is [matrix, thread, element] of places in row-major order. None unless they are as regular as we need."""
    fragments = []
    for places, type_ in zip(found.astype(int), matrix_types(sizes)):
        assert type_.matrix
        rows, columns, _ = type_.matrix
        lanes = np.arange(len(places))
        places = places[:, : rows * columns // len(lanes)]
        bits = [1 << bit for bit in range(len(lanes).bit_length() - 1)]
        expected = places[0] + sum((lanes & bit > 0) * places[bit, 0] for bit in bits)[:, None]  # type: ignore[index]
        if not (np.array_equal(places, expected) and np.array_equal(np.sort(places, None), np.arange(rows * columns))):
            return None
        steps = (places[0].tolist(), places[bits, 0].tolist())
        fragments.append(Fragment(*(tuple(divmod(place, columns) for place in each) for each in steps)))
    left, right, sums = fragments
    has_same_depths = [depth for _, depth in left.by_lane_bit] == [depth for depth, _ in right.by_lane_bit]
    is_separable = not any(row and column for each in (left, right) for row, column in each.by_lane_bit)
    is_grid = all(len(each.offsets(0)) * len(each.offsets(1)) == len(each.by_element) for each in (left, right))
    is_usable = has_same_depths and is_separable and is_grid and left.offsets(1) == right.offsets(0)
    return Fragments(left, right, sums) if is_usable and len(left.offsets(1)) <= 8 else None
