"""Running a function of symbolic arrays on a device, in every form that the plan can meet its operands."""

from unittest import mock

import numpy as np
from hypothesis import strategies as st

from ggml_py import array as xp
from ggml_py.plan import placement
from ggml_py.plan.function import Function
from ggml_py.plan.program import Result
from ggml_py.plan.runtime import Runtime


def _disguise(draw, array):
    """Another array, and the view of it that is `array`."""
    if not draw(st.booleans()):
        return array, lambda x: x
    order = draw(st.permutations(range(array.ndim)))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) for _ in order]
    starts = [draw(st.integers(0, 1)) for _ in order]
    base = np.ones(
        [array.shape[axis] * abs(step) + start for axis, step, start in zip(order, steps, starts)], array.dtype
    )

    def view(x, namespace=xp):
        x = x[(..., *(slice(start, None) for start in starts))][(..., *(slice(None, None, step) for step in steps))]
        return namespace.permute_dims(x, np.argsort(order).tolist())

    view(base, np)[...] = array
    return base, view


def run(data, device, function, *arrays, precision="exact", weights=()):
    """Operands are drawn as strided views or not, and their sizes as symbolic or not. `weights` may be constants."""
    operands = [_disguise(data.draw, np.asarray(array)) for array in arrays]
    symbolic, constant = data.draw(st.booleans()), [at for at in weights if data.draw(st.booleans())]

    def tracer(argument):
        inputs = [
            view(xp.asarray(base) if at in constant else xp.Array(argument(at)))
            for at, (base, view) in enumerate(operands)
        ]
        return [Result(function(*inputs).node)], None

    names = {at: [object() if symbolic else None for _ in base.shape] for at, (base, _) in enumerate(operands)}
    traced = Function(Runtime(device, precision, host="forbid"), tracer, names)
    with mock.patch.object(placement, "LARGEST_PREPARED", -1):  # small integer work would stay on the host
        (result,), _ = traced([base for base, _ in operands])
    return result


def wide(array):
    return array.astype(np.float64) if "float" in array.dtype.name else array


def assert_matches(actual, expected, dtype=np.float32, *, rtol=1e-5, scale=0.0):
    """Floats agree to `rtol` of each value, plus `rtol` of `scale`; all else exactly."""
    with np.errstate(over="ignore"):
        expected = np.asarray(expected).astype(dtype)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if "float" in expected.dtype.name:
        np.testing.assert_allclose(wide(actual), wide(expected), rtol=rtol, atol=rtol * scale + 1e-37)
    else:
        np.testing.assert_array_equal(actual, expected)


def steps_of(function, *arrays):
    """What a jitted function's device runs."""
    return [step.what.split(" -> ")[0] for step in function.explain(*arrays) if step.where != "host"]
