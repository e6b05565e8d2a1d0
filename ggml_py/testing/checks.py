"""Checks an operator on every device against a reference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ggml_py as gg


def assert_close(actual: np.ndarray, expected: Any, tolerance: float = 1e-4, *, label: str = "") -> None:
    """Equal shapes, and floats within `tolerance` of the largest expected value. Other dtypes must be equal."""
    expected = np.asarray(expected)
    if actual.shape != expected.shape:
        raise AssertionError(f"{label}: expected shape {expected.shape}, not {actual.shape}")
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected, err_msg=label)
        return
    expected = expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance * largest, err_msg=label)


def _expected(reference: Callable[..., Any], inputs: Sequence[np.ndarray]) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(reference(*(x if x.dtype.kind in "biu" else x.astype(np.float64) for x in inputs)))


def _names(devices: Sequence[str] | None) -> Sequence[str]:
    return [device.name for device in gg.devices()] if devices is None else devices


def check_operator(
    build: Callable[..., gg.Tensor],
    reference: Callable[..., Any],
    *inputs: np.ndarray,
    devices: Sequence[str] | None = None,
    tolerance: float = 1e-4,
) -> None:
    """Compare `build(context, *tensors)` with `reference(*inputs)`, which gets floats as float64."""
    expected = _expected(reference, inputs)
    for device in _names(devices):
        with gg.Context() as context:
            actual = gg.Backend(device).evaluate(build(context, *map(context.tensor, inputs)))
        # ggml stores no rank, so leading axes of size 1 do not count.
        assert_close(np.array(actual, ndmin=4), np.array(expected, ndmin=4), tolerance, label=f"on {device}")


def check_function(
    function: Callable[..., Any],
    reference: Callable[..., Any],
    *inputs: np.ndarray,
    devices: Sequence[str] | None = None,
    tolerance: float = 1e-4,
) -> None:
    """Compare a function written on `gg.array` with `reference(*inputs)`, which gets floats as float64."""
    expected = _expected(reference, inputs)
    for device in _names(devices):
        assert_close(gg.jit(function, device=device)(*inputs), expected, tolerance, label=f"on {device}")
