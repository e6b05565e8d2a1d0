"""What some thousands of a constant's elements show."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ggml_py.ir.node import Node
from ggml_py.ir.values import constant_value

_SAMPLED = 4096


class Sample(NamedTuple):
    magnitude: float  # no more than the largest absolute value
    density: float  # the share that is not zero


_samples: WeakKeyDictionary[Node, Sample] = WeakKeyDictionary()


def sample_of(weights: Node) -> Sample:
    while weights.op in ("reshape", "transpose") or weights.attrs.get("widening"):
        (weights,) = weights.inputs
    if weights not in _samples:
        value = constant_value(weights)
        sizes = np.abs(value.flat[:: value.size // _SAMPLED | 1].astype(np.float32))
        _samples[weights] = Sample(float(sizes.max(initial=0)), np.count_nonzero(sizes) / max(sizes.size, 1))
    return _samples[weights]
