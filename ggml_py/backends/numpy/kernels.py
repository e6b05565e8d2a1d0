"""Primitives in numpy, written straight into their result. Each takes that and its operands, and gives a call."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.views import View
from ggml_py.errors import BAD_VALUES, blamed
from ggml_py.ir.primitives import REFERENCES
from ggml_py.ir.reference import REDUCERS, identity, write_slice
from ggml_py.ir.sizes import Size
from ggml_py.ir.values import sizes_in, substitute

Call = Callable[[], object]
_BAND, _LARGE_PLANE = 16, 1 << 11


def call_all(calls: list[Call]) -> None:
    for call in calls:
        call()


def cast(out: np.ndarray, x: np.ndarray, **_: Any) -> Call:
    return functools.partial(np.copyto, out, x, casting="unsafe")


def sigmoid(out: np.ndarray, x: np.ndarray) -> Call:
    return lambda: np.reciprocal(np.add(np.exp(np.negative(x, out), out), 1, out), out)


def where(out: np.ndarray, condition: np.ndarray, x: np.ndarray, y: np.ndarray) -> Call:
    return lambda: out.__setitem__(..., np.where(condition, x, y))


def reduce(out: np.ndarray, x: np.ndarray, *, kind: str, axes: tuple[int, ...]) -> Call:
    if kind in ("max", "min"):
        return functools.partial(REDUCERS[kind].reduce, x, axes, None, out, True)
    outer = max(axes, key=lambda axis: abs(x.strides[axis]) * (x.shape[axis] > 1))
    sums_planes = kind in ("sum", "mean") and x.dtype == np.float32 and x.size >= _LARGE_PLANE * x.shape[outer]
    if not sums_planes or any(x.strides[axis] == x.itemsize for axis in axes if x.shape[axis] > 1):
        return lambda: out.__setitem__(..., REFERENCES["reduce"](x, kind=kind, axes=axes))
    bands, count = np.split(x, range(_BAND, x.shape[outer], _BAND), outer), x.size // out.size if kind == "mean" else 1

    def in_bands() -> None:
        """float32 is several times as fast as float64, and a few additions in it do not drift."""
        parts = (np.add.reduce(np.add.reduce(band, outer, keepdims=True), axes, float, keepdims=True) for band in bands)
        out[...] = sum(parts) / count

    return in_bands


def take(out: np.ndarray, x: np.ndarray, indices: np.ndarray, *, axis: int) -> Call:
    """In the order of `x` in memory. The indices are in range, and any mode but "raise" spares numpy a copy."""
    if indices.ndim == 1:
        order = np.argsort([-abs(stride) for stride in x.strides], kind="stable").tolist()
        out, x, axis = out.transpose(order), x.transpose(order), order.index(axis)
    return functools.partial(x.take, indices, axis, out, "clip")


def pool(out: np.ndarray, x: np.ndarray, *, kind: str, **geometry: Any) -> Call:
    """One axis at a time, so that a window costs the sum of its sides and not their product."""
    calls: list[Call] = []
    axes = zip(itertools.count(2), *(geometry[name] for name in ("window", "strides", "dilations", "pads")))
    for axis, window, stride, dilation, (before, _) in axes:
        shape = (*out.shape[: axis + 1], *x.shape[axis + 1 :])
        result = out if axis == out.ndim - 1 else np.empty_like(x, shape=shape)
        calls.append(functools.partial(result.fill, identity(kind, x.dtype)))
        for start in range(-before, window * dilation - before, dilation):
            first, stop = max(0, -(start // stride)), min(shape[axis], -((start - x.shape[axis]) // stride))
            if first < stop:
                part = np.moveaxis(result, axis, 0)[first:stop]
                tap = np.moveaxis(x, axis, 0)[start + first * stride :: stride][: stop - first]
                calls.append(functools.partial(REDUCERS[kind], part, tap, out=part))
        x = result
    return functools.partial(call_all, calls)


def update_slice(out: np.ndarray, update: np.ndarray, shifts: np.ndarray, **place: Any) -> Call:
    """`out` already holds the first operand."""
    return functools.partial(write_slice, out, update, shifts, **place)


IN_PLACE: dict[str, Callable[..., Call]] = {
    step.__name__: step for step in (cast, sigmoid, where, reduce, take, pool, update_slice)
}


@dataclass(frozen=True, eq=False)
class NumpyKernel:
    """A primitive, or "copy"."""

    op: str
    attrs: dict[str, Any]
    sizes: tuple[Size, ...]  # those among the attributes

    def prepare(self, arrays: Sequence[np.ndarray], sizes: Sequence[int], origin: str) -> Call:
        out, *operands = arrays
        if self.op == "copy":
            return functools.partial(np.copyto, out, operands[0])
        if isinstance(function := REFERENCES[self.op], np.ufunc):
            return functools.partial(function, *operands, out=out)
        value_of = dict(zip(self.sizes, sizes)).__getitem__
        attrs = {name: substitute(value, value_of) for name, value in self.attrs.items()}
        if self.op in IN_PLACE:
            return IN_PLACE[self.op](out, *operands, **attrs)
        return functools.partial(_by_reference, origin, out, function, operands, attrs)


def _by_reference(origin: str, out: np.ndarray, function: Any, operands: Any, attrs: dict[str, Any]) -> None:
    try:
        out[...] = function(*operands, **attrs)
    except BAD_VALUES as error:
        raise blamed(origin, error) from error


def add_in_numpy(on: Lowering, op: str, attrs: dict[str, Any], reads: Sequence[View], write: View) -> None:
    on.add(NumpyKernel(op, attrs, sizes_in(tuple(attrs.values()))), reads, write, f"numpy {op}")
