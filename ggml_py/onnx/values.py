"""What flows through a graph: a tensor, a list (ONNX's sequence), a dict (its map) or None (an empty optional).

Within a trace a tensor is an Array. Between traces it is a numpy array, a DeviceArray, or a constant's trace node.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ggml_py.array import Array
from ggml_py.backends.memory import DeviceArray
from ggml_py.ir.node import Node, constant
from ggml_py.ir.values import constant_value

Values = dict[int, Any]
TENSOR_TYPES = frozenset({np.ndarray, DeviceArray})
FORMS = {
    **dict.fromkeys([Array, np.ndarray, DeviceArray], "a tensor"),
    list: "a sequence",
    dict: "a map",
    type(None): "an empty optional",
}


def is_tensor(value: Any) -> bool:
    return isinstance(value, (np.ndarray, DeviceArray))


def each_tensor(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Extends a conversion of tensors to sequences and optionals."""

    @functools.wraps(convert)
    def on_value(value: Any) -> Any:
        return _convert_each(convert, value)

    return on_value


def _convert_each(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return type(value)([_convert_each(convert, part) for part in value])
    return None if value is None else convert(value)


@each_tensor
def to_numpy(tensor: Any) -> Any:
    return np.asarray(tensor) if isinstance(tensor, DeviceArray) else tensor


@each_tensor
def concrete(tensor: Any) -> Any:
    tensor = tensor.node if isinstance(tensor, Array) else tensor
    return constant_value(tensor) if isinstance(tensor, Node) else tensor


@each_tensor
def owned(tensor: Any) -> Any:
    """A copy that nobody else can change. Nobody changes a DeviceArray that is shared."""
    return tensor if isinstance(tensor, DeviceArray) else tensor.copy()


@each_tensor
def symbolic(tensor: Any) -> Array:
    return tensor if isinstance(tensor, Array) else Array(constant(np.asarray(tensor)))
