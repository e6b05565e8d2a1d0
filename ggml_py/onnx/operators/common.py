"""What operators of several families need."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.errors import InvalidType
from ggml_py.trace.meaning import is_float
from ggml_py.trace.ops import require
from ggml_py.trace.sizes import Dim

Function = TypeVar("Function", bound=Callable[..., Any])


def sizes(x: Array) -> list[Dim]:
    """The elements of an integer input, which may differ on later runs."""
    if x.dtype.kind not in "iu":
        raise InvalidType(f"sizes and axes must be integers, not {x.dtype}")
    return x.sizes()


def size(x: Array) -> Dim:
    """The one element of an integer input, which may differ on later runs."""
    return sizes(scalar(x))[0]


def ints(x: Array | None) -> list[int] | None:
    """The elements of an optional input that decides the form of the computation, as axes do."""
    return None if x is None else [int(each) for each in sizes(x)]


def scalar(x: Array) -> Array:
    """Exporters write a scalar at rank 0 or 1."""
    require(x.size == 1, f"expected a scalar, not a tensor of shape {list(x.shape)}")
    return xp.reshape(x, ())


def pairs(pads: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    """ONNX lists every axis's beginning, then every axis's end."""
    require(len(pads) % 2 == 0, f"pads {list(pads)} need a beginning and an end for each axis")
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :]))


def along(values: Array, axis: int, ndim: int) -> Array:
    """`values`, with its first axis placed at `axis` of a broadcast of rank `ndim`."""
    return xp.reshape(values, (*values.shape, *[1] * (ndim - axis % ndim - values.ndim)))


def rows_of(table: Array, ids: Array) -> Array:
    """A look-up by token or position, where a negative number is a mistake."""
    return xp.take(table, ids, axis=0, from_end=False)


def as_index(x: Array) -> Array:
    """As int64. Devices differ in what they make of NaN, so it becomes a number that selects nothing."""
    return xp.where(xp.isnan(x), -(2**63), widen(x).astype(xp.int64)) if is_float(x.dtype) else x.astype(xp.int64)


def widen(x: Array) -> Array:
    """Narrow floats as float32."""
    return x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def rounds_once(function: Function) -> Function:
    """Compute in float32 at least, and round the first result to the first input's type only at the end."""

    @functools.wraps(function)
    def wide(x: Array, *others: Array | None, **attributes: Any) -> Any:
        result = function(*(None if each is None else widen(each) for each in (x, *others)), **attributes)
        return (result[0].astype(x.dtype), *result[1:]) if isinstance(result, tuple) else result.astype(x.dtype)

    return wide  # type: ignore[return-value]
