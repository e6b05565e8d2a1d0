"""Running a function of symbolic arrays on a device, in every form that the plan can meet its operands."""

import math
from unittest import mock

import numpy as np
from hypothesis import strategies as st

from ggml_py import array as xp
from ggml_py.compiler import placement
from ggml_py.ir.node import Result
from ggml_py.runtime.function import Function
from ggml_py.runtime.runtime import Runtime

erf = np.vectorize(math.erf, otypes=[float])

# Each is a function of the namespace, the value so far, a number for each channel, and an array of the same shape.
LINKS = {
    "relu": lambda n, x, *_: n.maximum(x, 0),
    "relu6": lambda n, x, *_: n.clip(x, 0, 6),
    "leaky": lambda n, x, *_: n.where(x < 0, x * 0.125, x),
    "hardswish": lambda n, x, *_: x * n.clip(x * 0.25 + 0.5, 0, 1),
    "silu": lambda n, x, *_: xp.silu(x) if n is xp else x * (1 / (1 + np.exp(-x))),
    "sigmoid": lambda n, x, *_: xp.sigmoid(x) if n is xp else 1 / (1 + np.exp(-x)),
    "gelu": lambda n, x, *_: xp.gelu(x) if n is xp else x * 0.5 * (1 + erf(x / math.sqrt(2))),
    "gelu_tanh": lambda n, x, *_: xp.gelu(x, tanh=True) if n is xp else x * 0.5 * (1 + np.tanh(gelu_argument(x))),
    "square": lambda n, x, *_: x * x,
    "root": lambda n, x, *_: n.sqrt(x * x + 1),
    "tanh": lambda n, x, *_: n.tanh(x),
    "abs": lambda n, x, *_: abs(-x),
    "scale": lambda n, x, *_: x * 0.5 + 1,
    "halve": lambda n, x, *_: x / 2,
    "bias": lambda n, x, channel, _: channel + x,
    "gain": lambda n, x, channel, _: x * channel,
    "quotient": lambda n, x, channel, _: x / (abs(channel) + 1),
    "residual": lambda n, x, _, other: x + other,
    "minus": lambda n, x, _, other: x - other,
    "from": lambda n, x, _, other: other - x,
    "rows": lambda n, x, _, other: x + other[..., :1],
}


def gelu_argument(x):
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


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


def run(data, device, function, *arrays, precision="exact", weights=(), kernels="auto"):
    """Operands are drawn as strided views or not, and their sizes as symbolic or not. `weights` may be constants."""
    operands = [_disguise(data.draw, np.asarray(array)) for array in arrays]
    symbolic, constant = data.draw(st.booleans()), [at for at in weights if data.draw(st.booleans())]

    def tracer(_, argument):
        inputs = [
            view(xp.asarray(base) if at in constant else xp.Array(argument(at, names[at])))
            for at, (base, view) in enumerate(operands)
        ]
        return [Result(function(*inputs).node)], None

    names = {at: [object() if symbolic else None for _ in base.shape] for at, (base, _) in enumerate(operands)}
    traced = Function(Runtime(device, precision, host="forbid", kernels=kernels), tracer)
    with mock.patch.object(placement, "LARGEST_PREPARED", -1):  # small integer work would stay on the host
        (result,), _ = traced(None, [base for base, _ in operands])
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


def chained(names, namespace, x, channel, other):
    for name in names:
        x = LINKS[name](namespace, x, channel, other)
    return x


def assert_close(actual, expected, scale=1.0):
    assert_matches(actual, expected, rtol=3e-5, scale=np.abs(expected[np.isfinite(expected)]).max(initial=scale))


def steps_of(function, *arrays):
    """What a jitted function's device runs."""
    return [step.what.split(" -> ")[0] for step in function.explain(*arrays) if step.where != "host"]
