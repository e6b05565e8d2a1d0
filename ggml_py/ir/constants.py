"""Finding constants that have the same elements, so that weights are kept once."""

import numpy as np

from ggml_py.ir.node import SMALL, Node, active_trace, constant
from ggml_py.ir.values import constant_value

_BAND = 128


def fingerprint(value: np.ndarray) -> tuple[object, ...]:
    return value.dtype, value.shape, value.flat[np.linspace(0, value.size - 1, 64, dtype=np.int64)].tobytes()


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    bits = np.dtype(f"u{a.itemsize}")
    return all(np.array_equal(x.view(bits), y.view(bits)) for x, y in zip(bands(a), bands(b)))


def bands(value: np.ndarray) -> list[np.ndarray]:
    """Runs of rows that stay in cache."""
    return [value[start : start + _BAND] for start in range(0, len(value), _BAND)]


def copied(value: np.ndarray) -> Node:
    """A constant that holds a copy of the array, unless an earlier trace of the same function made one."""
    is_plain_data = not value.dtype.hasobject and value.itemsize in (1, 2, 4, 8)
    if (trace := active_trace()) is None or value.size <= SMALL or not is_plain_data:
        return constant(np.array(value))
    twin = trace.copies.get(key := fingerprint(value))
    if twin is None or not same_bits(value, constant_value(twin)):
        twin = trace.copies[key] = constant(np.array(value))
    return twin
