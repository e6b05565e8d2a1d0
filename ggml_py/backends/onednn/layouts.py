"""Views as oneDNN describes them."""

import itertools
from typing import NamedTuple

import numpy as np

from ggml_py.compiler.views import Order, View
from ggml_py.ir.sizes import Shape, hint, product, same


class Layout(NamedTuple):
    dtype: np.dtype
    shape: Shape
    strides: Shape | None  # None leaves the choice to oneDNN

    def nests(self) -> bool:
        """oneDNN wants each stride to span the axis inside it. Windows and stepped slices may not."""
        axes = [(stride, size) for stride, size in zip(self.strides or (), self.shape) if not same(size, 1)]
        axes.sort(key=lambda axis: (hint(axis[0]), hint(axis[1])))
        return all(outer >= stride * size for (stride, size), (outer, _) in itertools.pairwise(axes))


def dense_layout(dtype: np.dtype, shape: Shape, order: Order | None = None) -> Layout:
    """oneDNN recognises a layout only if the axes of size 1 have their strides too."""
    order = order or tuple(range(len(shape)))
    strides = [product(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape))]
    return Layout(dtype, shape, tuple(strides))


def strided_layout(view: View) -> Layout:
    """Axes that the view repeats have size 1."""
    shape = tuple(1 if same(stride, 0) else size for size, stride in zip(view.shape, view.strides))
    span = max((size * stride for size, stride in zip(shape, view.strides)), key=hint, default=0)
    return Layout(view.dtype, shape, tuple(span if same(stride, 0) else stride for stride in view.strides))


def is_plain(view: View) -> bool:
    """Whether it neither repeats nor reverses."""
    return all(hint(stride) > 0 or same(size, 1) for size, stride in zip(view.shape, view.strides))
