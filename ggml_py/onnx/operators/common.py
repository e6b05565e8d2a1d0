"""What operators of several families need."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.errors import InvalidArgument, InvalidType
from ggml_py.ir.node import emit
from ggml_py.ir.ops import require
from ggml_py.ir.reference import is_float
from ggml_py.ir.sizes import Dim, agree, same

Function = TypeVar("Function", bound=Callable[..., Any])


def require_shape(name: str, x: Array | None, *allowed: Sequence[Dim | None], **others: Array) -> None:
    """An absent input passes, and None stands for any size. `others` are the inputs that the sizes come from."""
    if x is None or any(_fits(x.shape, shape) for shape in allowed):
        return
    shapes = " or ".join(dict.fromkeys(str(list(shape)).replace("None", "any") for shape in allowed))
    beside = " and ".join(f"{other} {list(value.shape)}" for other, value in others.items())
    raise InvalidArgument(f"{name} has shape {list(x.shape)}, and needs {shapes}{beside and f' to fit {beside}'}")


def _fits(shape: Sequence[Dim], wanted: Sequence[Dim | None]) -> bool:
    return len(shape) == len(wanted) and all(each is None or size == each for size, each in zip(shape, wanted))


def require_floats(**inputs: Array | None) -> None:
    """Of at most 32 bits, for operators whose kernels read nothing else."""
    for name, x in inputs.items():
        if x is not None and not (is_float(x.dtype) and x.dtype.itemsize <= 4):
            raise InvalidType(f"{name} is {x.dtype}, and needs to be float32, float16 or bfloat16")


def require_broadcast(name: str, x: Array | None, target: Array) -> None:
    """ONNX's unidirectional broadcasting, in which `x` cannot enlarge its target."""
    if x is not None:
        require(
            x.ndim <= target.ndim and all(agree(a, b) or a == 1 for a, b in zip(x.shape[::-1], target.shape[::-1])),
            f"{name} has shape {list(x.shape)}, which does not broadcast to {list(target.shape)}",
        )


def require_lists(**inputs: Array | None) -> None:
    """Of sizes or axes. A scalar counts as a list of one."""
    for name, x in inputs.items():
        require_shape(name, x, (None,), ())


def require_channels(x: Array, spatial_axes: int = 0) -> None:
    require(
        x.ndim >= 2 + spatial_axes,
        f"the input has shape {list(x.shape)}, and needs a batch, channels{' and a spatial axis' * spatial_axes}",
    )


def sizes(x: Array) -> list[Dim]:
    """The elements of an integer input, which may differ on later runs."""
    if x.dtype.kind not in "iu":
        raise InvalidType(f"sizes and axes must be integers, not {x.dtype}")
    return x.sizes()


def size(x: Array) -> Dim:
    """The one element of an integer input, which may differ on later runs."""
    return sizes(scalar(x))[0]


def extremes(x: Array) -> tuple[Dim, Dim]:
    """The least and the greatest of an integer input. One guard computes both."""
    if same(x.size, 1):
        return size(x), size(x)
    least, greatest = sizes(xp.concat([xp.flatten(extreme(x, keepdims=True)) for extreme in (xp.min, xp.max)]))
    return least, greatest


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


def narrow(x: Array, dtype: np.dtype) -> Array:
    """A result in the model's type. A device may leave that rounding out for a reader that widens it again."""
    is_rounding = x.dtype == np.float32 and dtype == np.float16 and not x.node.is_constant
    return Array(emit("cast", [x.node], x.shape, dtype, dtype=dtype, optional=True)) if is_rounding else x.astype(dtype)


def rounds_once(function: Function) -> Function:
    """Compute in float32 at least, and round the first result to the first input's type only at the end."""

    @functools.wraps(function)
    def wide(x: Array, *others: Array | None, **attributes: Any) -> Any:
        result = function(*(None if each is None else widen(each) for each in (x, *others)), **attributes)
        return (result[0].astype(x.dtype), *result[1:]) if isinstance(result, tuple) else result.astype(x.dtype)

    return wide  # type: ignore[return-value]
