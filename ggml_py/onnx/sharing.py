"""Which values that are bound as both an input and an output a run may write to."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ggml_py.backends.host_memory import is_whole
from ggml_py.backends.memory import AnyArray, DeviceArray
from ggml_py.onnx.ortvalue import OrtValue


def shared_buffers(inputs: Mapping[str, Any], targets: Mapping[str, OrtValue | str]) -> tuple[tuple[str, str], ...]:
    """The names of an output and an input that have one value, whose memory nothing else can see."""
    input_names = {id(value): name for name, value in inputs.items()}
    values = {name: each for name, each in targets.items() if isinstance(each, OrtValue) and id(each) in input_names}
    if not values:
        return ()
    bound = list(_leaves([*inputs.values(), *targets.values()]))
    uses = Counter(map(id, bound))
    values = {name: value for name, value in values.items() if uses[id(value)] == 2 and _is_writable(value)}
    is_on_host = not all(value.for_device for value in values.values())
    overlapping = _overlapping(bound) if is_on_host else set()
    return tuple((name, input_names[id(value)]) for name, value in values.items() if id(value) not in overlapping)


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
    return _is_own(value.content) and _references(value) == _UNSHARED


def _is_own(content: AnyArray) -> bool:
    return not content.store if isinstance(content, DeviceArray) else is_whole(content) and content.flags.writeable


def _references(value: OrtValue) -> int:
    """To its content: from other values, from numpy's views, and from runs that are under way."""
    return sys.getrefcount(value.content)


_UNSHARED = _references(OrtValue(np.empty(0), "gpu"))


def _overlapping(bound: Iterable[Any]) -> set[int]:
    """The ids of those whose host memory meets another's."""
    spans = []
    for key, value in {id(each): each for each in bound}.items():
        content = value.content if isinstance(value, OrtValue) else value
        if (array := _host_array(content)) is not None:
            spans.append((*byte_bounds(array), key))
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
    if isinstance(content, (DeviceArray, list, Mapping)):
        return None
    try:
        return np.asarray(content)
    except (RuntimeError, TypeError, ValueError):
        return None  # the check of the feeds reports it
