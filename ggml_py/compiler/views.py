"""Strided views of buffers, with symbolic sizes. Reshapes, transposes, slices and broadcasts only change a view."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ggml_py.ir.node import Node
from ggml_py.ir.sizes import Dim, Shape, agree, hint, product, same

# "arena": activations, reused within a run. "mapped": host memory that the GPU can reach. "weight": fixed.
# "input" and "output": an argument and a result, each somewhere else on every run.
MemorySpace = Literal["arena", "mapped", "weight", "input", "output"]
Order = tuple[int, ...]  # axes from slowest to fastest in memory


@dataclass(eq=False, slots=True)
class Buffer:
    dtype: np.dtype
    size: Dim
    space: MemorySpace = "arena"
    weights: Node | None = None  # the constant that it holds, which says how it is made
    layout: Hashable = None  # of those, where a back end has one other than row-major
    lead: int = 0  # elements to spare before it, in an arena


class View(NamedTuple):
    """Strides and offset count elements. An axis of size 1 has stride 0."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Dim = 0

    @property
    def dtype(self) -> np.dtype:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def order(self) -> Order:
        """Axes that do not move in memory keep their place."""
        moving = [axis for axis in range(self.ndim) if not same(self.strides[axis], 0)]
        by_stride = iter(sorted(moving, key=lambda axis: -abs(hint(self.strides[axis]))))
        return tuple(next(by_stride) if axis in moving else axis for axis in range(self.ndim))

    @property
    def runs_backwards(self) -> bool:
        return any(hint(stride) < 0 for stride in self.strides)

    def is_dense(self, order: Order | None = None) -> bool:
        return all(map(agree, self.strides, dense_strides(self.shape, order)))

    def is_contiguous_along(self, axis: int) -> bool:
        return same(self.strides[axis], 1) or same(self.shape[axis], 1)

    def transpose(self, axes: Sequence[int]) -> View:
        return self._replace(shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def swap_last_axes(self) -> View:
        return self.transpose((*range(self.ndim - 2), -1, -2))

    def broadcast(self, shape: Shape) -> View:
        kept = (
            stride if agree(old, new) else 0
            for old, new, stride in zip(self.shape, shape[len(shape) - self.ndim :], self.strides)
        )
        return self._replace(shape=shape, strides=(0,) * (len(shape) - self.ndim) + tuple(kept))

    def slice(self, starts: Shape, steps: Sequence[int], shape: Shape) -> View:
        strides = tuple(0 if same(size, 1) else stride * step for size, stride, step in zip(shape, self.strides, steps))
        return View(self.buffer, shape, strides, self.offset + sum(a * b for a, b in zip(starts, self.strides)))

    def slice_axis(self, axis: int, start: Dim, size: Dim) -> View:
        axis %= self.ndim
        starts = tuple(start if at == axis else 0 for at in range(self.ndim))
        return self.slice(starts, (1,) * self.ndim, (*self.shape[:axis], size, *self.shape[axis + 1 :]))

    def reshape(self, shape: Shape) -> View | None:
        """None if the elements would have to move."""
        runs, (run_strides,) = merge_axes(self.shape, [self.strides])
        strides: list[Dim] = []
        run = len(runs) - 1
        filled: Dim = 1
        for size in reversed(shape):
            if same(size, 1) or (run < 0 and size == 1):
                strides.append(0)
                continue
            strides.append(run_strides[run] * filled)
            filled *= size
            if agree(filled, runs[run]):
                run, filled = run - 1, 1
            elif hint(filled) > hint(runs[run]):
                return None
        return self._replace(shape=shape, strides=tuple(reversed(strides)))

    def moved(self, node: Node) -> View | None:
        """This view after a movement primitive."""
        return getattr(self, node.op)(**node.attrs)


def dense_strides(shape: Shape, order: Order | None = None) -> Shape:
    strides: list[Dim] = [0] * len(shape)
    stride: Dim = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = 0 if same(shape[axis], 1) else stride
        stride *= shape[axis]
    return tuple(strides)


def new_view(dtype: np.dtype, shape: Shape, order: Order | None = None, space: MemorySpace = "arena") -> View:
    return View(Buffer(dtype, product(shape), space), shape, dense_strides(shape, order))


def reshaped(dense: View, shape: Shape) -> View:
    view = dense.reshape(shape)
    assert view
    return view


def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1)


def merge_axes(shape: Shape, strides: Sequence[Shape], equal: Any = agree) -> tuple[Shape, list[Shape]]:
    """Fewer axes that walk each operand alike: those of size 1 go, and neighbours merge where all operands allow."""
    sizes: list[Dim] = []
    merged: list[list[Dim]] = [[] for _ in strides]
    for axis, size in enumerate(shape):
        if same(size, 1):
            continue
        joins = bool(sizes) and all(equal(done[-1], each[axis] * size) for done, each in zip(merged, strides))
        sizes.append(sizes.pop() * size if joins else size)
        for done, each in zip(merged, strides):
            done[len(done) - joins :] = [each[axis]]
    return tuple(sizes), [tuple(done) for done in merged]


def merge_views(views: Sequence[View], order: Order) -> list[View]:
    """Views of one shape, walked in `order` with as few axes as can be."""
    ordered = [view.transpose(order) for view in views]
    shape, strides = merge_axes(ordered[0].shape, [view.strides for view in ordered])
    return [view._replace(shape=shape, strides=each) for view, each in zip(views, strides)]
