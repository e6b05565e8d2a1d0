"""Arrays that grow in place, such as a decoder's cache.

Each is a corner of a larger store, which is filled further without touching what earlier arrays hold.
"""

from typing import Any

import numpy as np

from ggml_py.ir.sizes import Shape, ceil_div, hint, product, round_up

_LARGEST_STEP = 128  # along the axis: the array is copied once in so many
_MOST_SPARE = 1 << 20  # elements


class _Store(np.ndarray):
    """Only its longest array may grow, and only once: that array's shape is taken out of `unclaimed`."""

    address: int
    unclaimed: dict[tuple[int, ...], bool]


def room_for(shape: Shape, axis: int) -> Shape:
    """The store's shape. It follows from the array's, so one plan serves every length."""
    before, length, after = shape[:axis], shape[axis], shape[axis + 1 :]
    step = min(_LARGEST_STEP, ceil_div(_MOST_SPARE, hint(product(before + after))))
    return (*before, round_up(length, step), *after)


def extended(start: np.ndarray, shape: tuple[int, ...], room: tuple[int, ...]) -> tuple[np.ndarray, int]:
    """An array of this shape that begins with `start`, and its address. The rest is for the caller to write."""
    store: Any = start.base
    if not (type(store) is _Store and store.shape == room and store.unclaimed.pop(start.shape, False)):
        store = _Store(room, start.dtype)
        store.address = store.ctypes.data
        store[tuple(map(slice, start.shape))] = start
    store.unclaimed = {shape: True}
    return np.ndarray(shape, start.dtype, store, 0, store.strides), store.address
