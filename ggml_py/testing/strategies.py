"""Hypothesis strategies for arrays and the geometry of windows. Shapes are in numpy's order."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.typing import DTypeLike

Shape = tuple[int, ...]

FLOATS = (np.float32, np.float16, np.float64)
INTEGERS = (np.int32, np.int64, np.int8, np.int16, np.uint8, np.uint16, np.uint32, np.uint64)


def dtypes(*, floats: bool = True, integers: bool = True, booleans: bool = True) -> st.SearchStrategy[np.dtype]:
    return st.sampled_from([np.dtype(kind) for kind in FLOATS * floats + INTEGERS * integers + (np.bool_,) * booleans])


@st.composite
def shapes(draw: st.DrawFn, min_rank: int = 0, max_rank: int = 6, *, max_side: int = 5, empty: bool = True) -> Shape:
    """About one shape in eight has a side of zero, unless `empty` is off."""
    sides = draw(st.lists(st.integers(1, max_side), min_size=min_rank, max_size=max_rank))
    if empty and sides and draw(st.integers(0, 7)) == 7:
        sides[draw(st.integers(0, len(sides) - 1))] = 0
    return tuple(sides)


@st.composite
def broadcast_pairs(draw: st.DrawFn, results: st.SearchStrategy[Shape] | None = None) -> tuple[Shape, Shape]:
    """Two shapes that broadcast together to one drawn from `results`. Either may lack leading axes."""
    result = draw(shapes() if results is None else results)
    sides = [draw(st.sampled_from([(side, side), (side, 1), (1, side)])) for side in result]
    dropped = draw(st.integers(0, len(result)))
    long = result[:dropped] + tuple(first for first, _ in sides[dropped:])
    short = tuple(second for _, second in sides[dropped:])
    return (short, long) if draw(st.booleans()) else (long, short)


@st.composite
def arrays(
    draw: st.DrawFn,
    shape: Shape | st.SearchStrategy[Shape] | None = None,
    dtype: DTypeLike | st.SearchStrategy[Any] = np.float32,
    *,
    low: float = -4,
    high: float = 4,
    non_finite: bool = False,
) -> np.ndarray:
    """Evenly spread values from a drawn seed: unlike hypothesis's mostly constant arrays, they expose a wrong index.

    With `non_finite`, some floats are infinite, NaN or a zero of either sign.
    """
    shape = shapes() if shape is None else shape
    sides = draw(shape) if isinstance(shape, st.SearchStrategy) else shape
    kind: Any = np.dtype(draw(dtype) if isinstance(dtype, st.SearchStrategy) else dtype)
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    if kind.kind == "b":
        return np.asarray(random.random(sides) < 0.5)
    if kind.kind in "iu":
        return np.asarray(random.integers(max(int(low), np.iinfo(kind).min), int(high), sides, endpoint=True), kind)
    values = random.uniform(low, high, sides)
    if non_finite:
        special = random.choice([np.inf, -np.inf, np.nan, 0.0, -0.0], sides)
        values = np.where(random.random(sides) < 0.25, special, values)
    return np.asarray(values).astype(kind)


def _sliced(array: np.ndarray, last_axes: list[slice]) -> np.ndarray:
    key: Any = (..., *last_axes)
    return array[key]


@st.composite
def views(draw: st.DrawFn, values: np.ndarray | st.SearchStrategy[np.ndarray] | None = None) -> np.ndarray:
    """The same values, seen through permuted axes, offsets, and steps of either sign."""
    values = arrays() if values is None else values
    array = draw(values) if isinstance(values, st.SearchStrategy) else values
    order = draw(st.permutations(range(array.ndim)))
    steps = [draw(st.sampled_from([1, 2, -1])) for _ in order]
    starts = [draw(st.integers(0, 1)) for _ in order]
    sides = [array.shape[axis] * abs(step) + start for axis, step, start in zip(order, steps, starts)]
    offset = _sliced(np.zeros(sides, array.dtype), [slice(start, None) for start in starts])
    view = _sliced(offset, [slice(None, None, step) for step in steps]).transpose(np.argsort(order).tolist())
    view[...] = array
    return view


def slices(shape: Shape) -> st.SearchStrategy[Any]:
    """A basic index into an array of this shape: integers, slices with steps, an ellipsis and new axes."""
    return hnp.basic_indices(shape, allow_newaxis=True)


@dataclass(frozen=True)
class Window:
    """A window that slides over an input of shape (batch, channels, *spatial), and fits at least once."""

    input_shape: Shape
    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: tuple[tuple[int, int], ...]
    """Before and after, for each spatial axis."""

    @property
    def output_sides(self) -> Shape:
        axes = zip(self.input_shape[2:], self.kernel, self.strides, self.dilations, self.pads)
        return tuple((side + sum(pad) - gap * (size - 1) - 1) // step + 1 for side, size, step, gap, pad in axes)

    def patches(self, values: np.ndarray, fill: float = 0) -> np.ndarray:
        """What the window sees, with shape (batch, channels, *output_sides, *kernel). A reference in one call."""
        padded = np.pad(values, ((0, 0), (0, 0), *self.pads), constant_values=fill)
        spans = tuple(gap * (size - 1) + 1 for size, gap in zip(self.kernel, self.dilations))
        seen = np.lib.stride_tricks.sliding_window_view(padded, spans, tuple(range(2, values.ndim)))
        return _sliced(seen, [slice(None, None, step) for step in self.strides + self.dilations])


@dataclass(frozen=True)
class Convolution(Window):
    groups: int
    out_channels: int

    @property
    def weight_shape(self) -> Shape:
        return (self.out_channels, self.input_shape[1] // self.groups, *self.kernel)

    def reference(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The convolution in float64."""
        batch, channels = self.input_shape[:2]
        patches = self.patches(values.astype(np.float64))
        positions, taps = int(np.prod(self.output_sides)), int(np.prod(self.kernel))
        patches = patches.reshape(batch, self.groups, channels // self.groups, positions, taps)
        grouped = weights.reshape(self.groups, self.out_channels // self.groups, channels // self.groups, taps)
        return np.einsum("ngcpk,gock->ngop", patches, grouped).reshape(batch, self.out_channels, *self.output_sides)


def _window(draw: st.DrawFn, channels: int, rank: int | None, symmetric: bool, dilated: bool) -> Window:
    sides, kernel, strides, dilations, pads = [], [], [], [], []
    for _ in range(draw(st.integers(1, 3)) if rank is None else rank):
        size, gap = draw(st.integers(1, 4)), draw(st.integers(1, 2 if dilated else 1))
        # No window lies wholly in the padding, where a pool would have nothing to take.
        before = draw(st.integers(0, size - 1))
        after = before if symmetric else draw(st.integers(0, size - 1))
        sides.append(max(gap, gap * (size - 1) + 1 - before - after) + draw(st.integers(0, 6)))
        kernel.append(size)
        strides.append(draw(st.integers(1, 3)))
        dilations.append(gap)
        pads.append((before, after))
    input_shape = (draw(st.integers(1, 2)), channels, *sides)
    return Window(input_shape, tuple(kernel), tuple(strides), tuple(dilations), tuple(pads))


@st.composite
def poolings(draw: st.DrawFn, rank: int | None = None, *, symmetric: bool = False, dilated: bool = True) -> Window:
    """A pooling window over `rank` spatial axes (by default, 1 to 3)."""
    return _window(draw, draw(st.integers(1, 4)), rank, symmetric, dilated)


@st.composite
def convolutions(
    draw: st.DrawFn,
    rank: int | None = None,
    *,
    symmetric: bool = False,
    grouped: bool = True,
    depthwise: bool = False,
) -> Convolution:
    """A convolution over `rank` spatial axes (by default, 1 to 3)."""
    groups = draw(st.integers(1, 5 if depthwise else 3 if grouped else 1))
    inputs, outputs = (1, 1) if depthwise else (draw(st.integers(1, 4)), draw(st.integers(1, 4)))
    window = _window(draw, groups * inputs, rank, symmetric, dilated=True)
    return Convolution(**vars(window), groups=groups, out_channels=groups * outputs)
