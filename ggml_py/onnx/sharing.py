"""Which values that are bound as both an input and an output a run may write to."""

import operator
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ggml_py.backends.host_memory import is_whole
from ggml_py.backends.memory import AnyArray, DeviceArray
from ggml_py.onnx.ortvalue import OrtValue

_content, _store = operator.attrgetter("content"), operator.attrgetter("store")


class SharedBuffers:
    """It serves for as long as the same values are bound. Only a host array may have taken another's place."""

    def __init__(self, inputs: Mapping[str, Any], targets: Mapping[str, OrtValue | str]) -> None:
        self._inputs, self._targets = inputs, targets
        values = {name: each for name, each in targets.items() if type(each) is not str}
        input_names = {id(value): name for name, value in inputs.items()} if values else {}
        uses = Counter(map(id, self._bound())) if values else Counter()
        self._pairs = tuple(
            (name, input_names[id(value)])
            for name, value in values.items()
            if id(value) in input_names and uses[id(value)] == 2
        )
        self._values: list[Any] = [values[name] for name, _ in self._pairs]
        self._is_any_on_host = not all(value.for_device for value in self._values)
        self._has_sequences = bool(values) and any(isinstance(each, (list, tuple)) for each in inputs.values())

    def pairs(self) -> tuple[tuple[str, str], ...]:
        """The names of an output and an input that have one value, whose memory nothing else can see now."""
        current = SharedBuffers(self._inputs, self._targets) if self._has_sequences else self  # a list may change
        return current._writable_pairs() if current._pairs else ()

    def _writable_pairs(self) -> tuple[tuple[str, str], ...]:
        values = self._values
        is_on_gpu = set(map(type, map(_content, values))) == {DeviceArray}
        if is_on_gpu and not any(map(_store, map(_content, values))) and _references(values) == _UNSHARED:
            return self._pairs
        overlapping = _overlapping(self._bound()) if self._is_any_on_host else ()
        return tuple(
            [pair for pair, value in zip(self._pairs, values) if id(value) not in overlapping and _is_writable(value)]
        )

    def _bound(self) -> Iterator[Any]:
        return _leaves([*self._inputs.values(), *self._targets.values()])


def _leaves(values: Iterable[Any]) -> Iterator[Any]:
    """A sequence's tensors count as bound too."""
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _leaves(value)
        elif not isinstance(value, (str, bytes, int, float)):
            yield value
            if isinstance(value, OrtValue) and isinstance(value.content, list):
                yield from value.content


def _is_writable(value: OrtValue) -> bool:
    """The user expects an output's array on the host to change. On the device, other values may share the content."""
    if not value.is_tensor():
        return False
    if not value.for_device:
        return bool(value.content.flags.writeable)
    return _is_own(value.content) and _references([value]) == _UNSHARED


def _is_own(content: AnyArray) -> bool:
    return not content.store if isinstance(content, DeviceArray) else is_whole(content) and content.flags.writeable


def _references(values: Iterable[OrtValue]) -> int:
    """The most to any one's content: from other values, from numpy's views, and from runs that are under way."""
    return max(map(sys.getrefcount, map(_content, values)))


_UNSHARED = _references([OrtValue(np.empty(0), "gpu")])


def _overlapping(bound: Iterable[Any]) -> set[int]:
    """The ids of those whose host memory meets another's."""
    contents = {id(each): _host_array(each.content if isinstance(each, OrtValue) else each) for each in bound}
    arrays = {key: array for key, array in contents.items() if array is not None}
    owners = [array if array.base is None else array.base for array in arrays.values()]
    if len(set(map(id, owners))) == len(owners) and all(
        type(each) is np.ndarray and each.flags.owndata for each in owners
    ):
        return set()  # without their addresses, which are slow to get
    spans = [(*byte_bounds(array), key) for key, array in arrays.items()]
    found: set[int] = set()
    furthest_end, furthest = 0, 0
    for start, end, key in sorted(spans):
        if start < furthest_end:
            found |= {key, furthest}
        if end > furthest_end:
            furthest_end, furthest = end, key
    return found


def _host_array(content: Any) -> np.ndarray | None:
    """A feed may be any object that lends numpy its memory."""
    if type(content) is np.ndarray:
        return content
    if isinstance(content, (DeviceArray, list, Mapping)):
        return None
    try:
        return np.asarray(content)
    except (RuntimeError, TypeError, ValueError):
        return None  # the check of the feeds reports it
