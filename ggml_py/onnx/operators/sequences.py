"""Sequences, which are lists that nobody changes, and optionals, which are a value or None."""

from typing import Any

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import normalize_axis
from ggml_py.errors import InvalidArgument, InvalidType, OutOfRange, Unsupported
from ggml_py.ir.sizes import Dim, ceil_div
from ggml_py.onnx.operators.common import size, sizes
from ggml_py.onnx.registry import Flag, operator

MAX_PIECES = 65536


@operator("Identity", structural=True)
def identity(value: Any) -> Any:
    return value


@operator("SequenceEmpty", structural=True)
def sequence_empty(*, dtype: np.dtype | None = None) -> list[Any]:
    return []


@operator("SequenceConstruct")
def sequence_construct(*tensors: Array) -> list[Array]:
    return _of_one_type(list(tensors))


@operator("SequenceLength", structural=True)
def sequence_length(sequence: list[Any]) -> np.ndarray:
    return np.array(len(sequence), np.int64)


@operator("SequenceAt", structural=True)
def sequence_at(sequence: list[Any], position: Array | np.ndarray) -> Any:
    return sequence[_position(position, sequence)]


@operator("SequenceInsert", structural=True)
def sequence_insert(
    sequence: list[Any], tensor: Array | np.ndarray, position: Array | np.ndarray | None = None
) -> list[Any]:
    at = len(sequence) if position is None else _position(position, sequence, past_end=True)
    _of_one_type([*sequence[:1], tensor])
    return [*sequence[:at], tensor, *sequence[at:]]


@operator("SequenceErase", structural=True)
def sequence_erase(sequence: list[Any], position: Array | np.ndarray | None = None) -> list[Any]:
    at = _position(-1 if position is None else position, sequence)
    return sequence[:at] + sequence[at + 1 :]


@operator("SplitToSequence")
def split_to_sequence(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: Flag = 1) -> list[Array]:
    axis = normalize_axis(axis, x.ndim)
    if split is not None and split.ndim:
        _check_length(split.size)
        return xp.split(x, sizes(split), axis=axis)
    step = 1 if split is None else size(split)
    if step <= 0:
        raise InvalidArgument(f"cannot split into pieces of size {step}")
    _check_length(count := ceil_div(x.shape[axis], step))
    parts = [xp.slice_axis(x, axis, at * step, (at + 1) * step) for at in range(count)]
    return [xp.squeeze(part, axis) for part in parts] if split is None and not keepdims else parts


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: Flag = 0) -> Array:
    return (xp.stack if new_axis else xp.concat)(sequence, axis=axis)


@operator("Optional", structural=True)
def optional(value: Any = None, *, type: Any = None) -> Any:
    return value


@operator("OptionalHasElement", structural=True)
def optional_has_element(value: Any = None) -> np.ndarray:
    return np.array(value is not None)


@operator("OptionalGetElement", structural=True)
def optional_get_element(value: Any) -> Any:
    if value is None:
        raise InvalidArgument("the optional is empty")
    return value


def _check_length(length: Dim) -> None:
    if length > MAX_PIECES:
        raise Unsupported(f"cannot split into {length} pieces; the limit is {MAX_PIECES}")


def _of_one_type(tensors: list[Any]) -> list[Any]:
    if len(dtypes := {str(tensor.dtype) for tensor in tensors}) > 1:
        raise InvalidType(f"a sequence cannot mix {' and '.join(sorted(dtypes))}")
    return tensors


def _position(position: Any, sequence: list[Any], *, past_end: bool = False) -> int:
    value = np.asarray(position.value() if isinstance(position, Array) else position)
    if value.size != 1 or value.dtype.kind not in "iu":
        raise InvalidArgument(f"its position must be one integer, and is {value.dtype}{list(value.shape)}")
    at, length = value.item(), len(sequence)
    if not -length <= at < length + past_end:
        raise OutOfRange(f"position {at} is out of range for a sequence of {length}")
    return int(at + length if at < 0 else at)
