"""Checks an operator on every device against a reference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import ggml_py as gg

_JUNK = 101
_ALIGNMENT = 16  # of the arrays that numpy allocates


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


def _strided_tensor(context: gg.Context, values: np.ndarray) -> gg.Tensor:
    """A view with the array's strides and alignment, with junk in its gaps. ggml has no negative strides."""
    size = values.itemsize
    offset = values.ctypes.data % _ALIGNMENT // size * size
    if (values.flags.c_contiguous and not offset) or not values.size or values.ndim > 4:
        return context.tensor(values)
    values = np.expand_dims(values, tuple(range(4 - values.ndim)))
    ne, nb = values.shape[::-1], [abs(stride) // size * size for stride in values.strides[::-1]]
    # A view's innermost axis has no gaps. It can be any axis, since the view is then permuted.
    gapless = [axis for axis in range(4) if nb[axis] == size or ne[axis] == 1]
    inner = gapless[0] if gapless else int(np.argmin(nb))
    order = [inner, *(axis for axis in range(4) if axis != inner)]
    if not gapless:  # close the smallest gaps, or spread out what was broadcast
        nb = nb if nb[inner] else [stride * ne[inner] for stride in nb]
    nb[inner] = size
    span = offset + size + sum((side - 1) * stride for side, stride in zip(ne, nb))
    memory = np.full(span // size, _JUNK, values.dtype)
    np.ndarray(values.shape, values.dtype, memory.view(np.uint8), offset, nb[::-1])[...] = values
    sizes, strides = [ne[axis] for axis in order], [nb[axis] for axis in order[1:]]
    return context.permute(context.view_4d(context.tensor(memory), *sizes, *strides, offset), *order)  # type: ignore[call-arg]


def check_operator(
    build: Callable[..., gg.Tensor],
    reference: Callable[..., Any],
    *inputs: np.ndarray,
    devices: Sequence[str] | None = None,
    tolerance: float = 1e-4,
) -> None:
    """Compare `build(context, *tensors)` with `reference(*inputs)`, which gets floats as float64.

    An input that is a view reaches `build` as a view.
    """
    expected = _expected(reference, inputs)
    for device in _names(devices):
        with gg.Context() as context:
            actual = gg.Backend(device).evaluate(build(context, *(_strided_tensor(context, each) for each in inputs)))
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
