"""Checking what a caller feeds, and converting it to the declared type wherever that loses nothing but rounding."""

import operator
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ggml_py.backends.memory import DeviceArray
from ggml_py.deferred import ml_dtypes
from ggml_py.errors import InvalidArgument, InvalidType, MissingFeed
from ggml_py.ir.reference import is_float
from ggml_py.onnx.dtypes import type_number
from ggml_py.onnx.graph import Port
from ggml_py.onnx.ortvalue import OrtValue
from ggml_py.onnx.value_types import MapType, OptionalType, SequenceType, TensorType, ValueType
from ggml_py.onnx.values import TENSOR_TYPES, Values

_content = operator.attrgetter("content")


class Feeder:
    def __init__(self, inputs: Mapping[str, Port], defaults: Collection[int]) -> None:
        self.inputs = inputs
        self._defaults = {name for name, port in inputs.items() if port.value in defaults}
        self._checks = [(name, port.value, *_quick_check(port.type)) for name, port in inputs.items()]

    def __call__(self, feeds: Mapping[str, Any]) -> Values:
        """In the model's order, whatever the caller's is."""
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise InvalidType(f"feeds must be a dict of input names to values, not {type(feeds).__name__}")
        values: Values = {}
        absent = 0
        for name, value, dtype, ndim, pick, fixed in self._checks:
            feed: Any = feeds.get(name)
            feed = feed.content if type(feed) is OrtValue else feed
            if type(feed) in TENSOR_TYPES and feed.dtype is dtype and feed.ndim == ndim and pick(feed.shape) == fixed:
                values[value] = feed
                continue
            declared = self.inputs[name].type
            if name in feeds:
                values[value] = converted(feed, declared, f"input {name!r}")
            elif name not in self._defaults:
                if not isinstance(declared, OptionalType):
                    raise self._wrong_names(feeds)
                values[value] = None
                absent += 1
        if len(values) - absent != len(feeds):
            raise self._wrong_names(feeds)
        return values

    def _wrong_names(self, feeds: Mapping[str, Any]) -> InvalidArgument:
        needed = [
            name
            for name, port in self.inputs.items()
            if name not in self._defaults and not isinstance(port.type, OptionalType)
        ]
        faults = {
            "there is no input named": [name for name in feeds if name not in self.inputs],
            "nothing is fed for": [name for name in needed if name not in feeds],
        }
        found = "; ".join(f"{fault} {', '.join(map(repr, names))}" for fault, names in faults.items() if names)
        kind = MissingFeed if faults["nothing is fed for"] else InvalidArgument
        return kind(f"{found}. The model needs {needed}")


class BoundFeeds:
    """A binding's inputs, for as long as only those on the host are replaced.

    A value on the device keeps its type and shape for life. So from the third run on, those are not checked again.
    """

    def __init__(self, feeds: Mapping[str, Any]) -> None:
        self._feeds = feeds
        self._feeder: Feeder | None = None  # that they have passed
        self._others: Feeder | None = None  # for those that are checked on every run

    def values(self, feeder: Feeder) -> Values:
        if feeder is not self._feeder or self._others is None:
            values = feeder(self._feeds)
            self._others = self._set_apart(feeder, values) if feeder is self._feeder else None
            self._feeder = feeder
            return values
        values = self._in_order.copy()
        values.update(zip(self._kept, map(_content, self._kept.values())))
        values.update(self._others({name: self._feeds[name] for name in self._others.inputs}))
        return values

    def _set_apart(self, feeder: Feeder, values: Values) -> Feeder:
        self._in_order: Values = dict.fromkeys(values)  # and None is right for an optional that is not fed
        self._kept: dict[int, OrtValue] = {}
        others = {}
        for name, feed in self._feeds.items():
            port = feeder.inputs[name]
            if type(feed) is OrtValue and feed.for_device and feed.is_tensor() and feed.content is values[port.value]:
                self._kept[port.value] = feed
            else:
                others[name] = port
        return Feeder(others, ())


def _quick_check(declared: ValueType | None) -> tuple[Any, Any, Any, Any]:
    """For a feed that needs no conversion: its dtype, its rank, a way to pick its fixed sizes, and those."""
    if not isinstance(declared, TensorType) or declared.shape is None or declared.dtype.hasobject:
        return None, None, None, None
    axes = [axis for axis, size in enumerate(declared.shape) if isinstance(size, int)]
    pick = operator.itemgetter(*axes) if axes else len
    return declared.dtype, len(declared.shape), pick, pick(declared.shape)


def converted(feed: Any, declared: ValueType | None, what: str) -> Any:
    feed = feed.content if isinstance(feed, OrtValue) else feed
    match declared:
        case OptionalType(element):
            return None if feed is None else converted(feed, element, what)
        case SequenceType(element) if isinstance(feed, (list, tuple)):
            # Exporters declare the shape of one element, and the others may differ.
            element = TensorType(element.dtype) if isinstance(element, TensorType) else element
            return [converted(part, element, f"element {at} of {what}") for at, part in enumerate(feed)]
        case MapType(key, TensorType(dtype)) if isinstance(feed, Mapping):
            keys = _as_dtype(list(feed), key, f"a key of {what}")
            entries = zip(keys.tolist(), _as_dtype(list(feed.values()), dtype, f"a value of {what}"))
            return dict(sorted(entries, key=operator.itemgetter(0)))  # as ONNX Runtime's maps are
        case TensorType(dtype) if feed is not None:
            tensor = feed if isinstance(feed, DeviceArray) and feed.dtype == dtype else _as_dtype(feed, dtype, what)
            # ONNX Runtime lets a scalar come with axes of size 1, and callers rely on it.
            if declared.shape != () or any(size != 1 for size in tensor.shape):
                check_shape(tensor.shape, declared, what)
            return tensor
        case None if feed is not None:
            return _undeclared(feed, what)
    raise InvalidType(f"{what} must be {declared or 'a tensor'}, not {type(feed).__name__}")


def _undeclared(feed: Any, what: str) -> Any:
    if isinstance(feed, DeviceArray):
        return feed
    dtype = _as_array(feed, what).dtype.newbyteorder("=")
    return _as_dtype(feed, dtype if type_number(dtype) else np.dtype(object), what)


def check_shape(shape: tuple[int, ...], declared: TensorType, what: str) -> None:
    if declared.shape is None:
        return
    wrong = [
        axis
        for axis, (size, fixed) in enumerate(zip(shape, declared.shape))
        if isinstance(fixed, int) and size != fixed
    ]
    if wrong or len(shape) != len(declared.shape):
        fault = (
            f"axis {wrong[0]} differs"
            if len(shape) == len(declared.shape)
            else (f"rank {len(shape)}, not {len(declared.shape)}")
        )
        raise InvalidArgument(f"{what} must have shape {list(declared.shape)}, and has {list(shape)}: {fault}")


def _as_array(feed: Any, what: str) -> np.ndarray:
    try:
        return np.asarray(feed)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{what} is no array: {error}") from error


def _as_dtype(feed: Any, dtype: np.dtype, what: str) -> np.ndarray:
    if dtype.hasobject:
        return _strings(np.asarray(feed, object), what)
    array = _as_array(feed, what)
    if array.dtype == dtype:
        return array
    if not _holds_numbers(array) or (array.dtype.kind == "c" and dtype.kind != "c"):
        raise InvalidType(f"{what} must be {dtype}, and is {array.dtype}")
    if isinstance(feed, (list, tuple)) and _rounds(array.dtype) and not _rounds(dtype):
        array = np.array(feed, object)  # one float in a list would otherwise round the large integers in it
    try:
        with np.errstate(all="ignore"):
            result = array.astype(dtype)
            lost = _lost(array, result)
    except (OverflowError, TypeError, ValueError) as error:
        raise InvalidArgument(f"{what} must be {dtype}, which cannot hold all of it: {error}") from error
    if lost.any():
        raise InvalidArgument(f"{what} must be {dtype}, which cannot hold its {array.dtype} value {array[lost][0]}")
    return result


def _holds_numbers(array: np.ndarray) -> bool:
    if array.dtype.hasobject:
        return all(isinstance(each, (int, float, np.integer, np.floating)) for each in array.flat)
    return array.dtype.kind in "biufc" or type_number(array.dtype) > 0


def _rounds(dtype: np.dtype) -> bool:
    return is_float(dtype) or dtype.kind == "c"


def _lost(array: np.ndarray, result: np.ndarray) -> np.ndarray:
    """Where a conversion did more than round one float to another."""
    if array.dtype.hasobject:
        return _lost(array.astype(float), result) if _rounds(result.dtype) else array != result.astype(object)
    if not (_rounds(array.dtype) and _rounds(result.dtype)):
        # Floats alone would round 64-bit integers, and the way back alone would hide their wrapping.
        return (result.real.astype(array.dtype) != array) | (result.real.astype(float) != array.astype(float))
    if result.itemsize > 1:
        return ~np.isfinite(result) & np.isfinite(array)
    limits = ml_dtypes.finfo(result.dtype)  # the narrowest floats have no infinity to overflow to
    return ~np.isclose(result.astype(float), array.astype(float), float(limits.eps), float(limits.tiny), equal_nan=True)


def _strings(array: np.ndarray, what: str) -> np.ndarray:
    if wrong := [type(each) for each in array.flat if not isinstance(each, (str, bytes))]:
        raise InvalidType(f"{what} must be strings, and holds {wrong[0].__name__}")
    texts = [each.decode(errors="surrogateescape") if isinstance(each, bytes) else str(each) for each in array.flat]
    return np.array(texts, object).reshape(array.shape)
