"""Every elementwise primitive against numpy in float64."""

import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plan_trials import assert_matches, run, wide

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.ir.primitives import ELEMENTWISE
from ggml_py.testing import strategies as gs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
FEW = settings(max_examples=max(settings().max_examples // 5, 5))
erf, erfc = (np.vectorize(function, otypes=[float]) for function in (math.erf, math.erfc))

UNARY = {
    **{
        name: getattr(np, name)
        for name in (
            "abs", "negative", "sign", "floor", "ceil", "trunc", "round", "sqrt", "exp", "expm1", "log", "log1p", "sin",
            "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
        )
    },
    "erf": erf,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}  # fmt: skip
BINARY = {
    name: getattr(np, name)
    for name in (
        "add", "subtract", "multiply", "divide", "maximum", "minimum", "equal", "not_equal", "less", "less_equal",
        "pow", "atan2", "fmod", "remainder", "floor_divide",
    )
}  # fmt: skip
INTEGER = {
    **{
        name: getattr(np, name)
        for name in (
            "add", "subtract", "multiply", "maximum", "minimum", "equal", "less", "less_equal", "fmod", "remainder",
            "floor_divide", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift",
            "pow",
        )
    },
    "truncating_divide": lambda a, b: (a - np.fmod(a, b)) // b,
    "bitwise_invert": lambda a, _: ~a,
    "negative": lambda a, _: -a,
    "abs": lambda a, _: abs(a),
    "sign": lambda a, _: np.sign(a),
}  # fmt: skip
EDGES = np.array(
    [
        0,
        1e-30,
        1e-8,
        1e-4,
        0.25,
        0.5,
        0.999,
        1,
        1.001,
        1.5,
        2,
        2.5,
        3,
        7,
        15,
        31,
        33,
        80,
        89,
        110,
        1e3,
        12345.678,
        1e7,
        1e12,
        1e25,
        3e38,
        np.inf,
        np.nan,
    ],
    np.float32,
)
EDGES = np.concatenate([EDGES, -EDGES])
CASTABLE = [*gs.INTEGERS, np.bool_, np.float32, np.float16, ml_dtypes.bfloat16]


def function_named(name):
    return (lambda x: xp.gelu(x, tanh=True)) if name == "gelu_tanh" else getattr(xp, name)


def test_every_primitive_has_a_test():
    assert {*UNARY, *BINARY, *INTEGER, "where", "cast", "bitcast", "check_index"} == set(ELEMENTWISE)


@pytest.mark.parametrize("name", UNARY)
def test_unary_over_the_whole_range(device, name):
    random = np.random.default_rng(0)
    x = np.concatenate(
        [EDGES, random.uniform(-6, 6, 2000), random.choice([-1, 1], 2000) * 10 ** random.uniform(-20, 38, 2000)]
    )
    x = x.astype(np.float32)
    actual, expected = gg.jit(function_named(name), device=device)(x), UNARY[name](wide(x))
    # An error in the last place of an exponent of 80 is 80 such errors in its power. The gates end in a subtraction.
    assert_matches(
        actual,
        expected,
        rtol=2e-5 if name in ("exp", "expm1", "sinh", "cosh", "sigmoid", "silu") else 2e-6,
        scale=1 if name.startswith("gelu") else 1e-30,
    )


@pytest.mark.parametrize("name", BINARY)
def test_binary_on_every_pair_of_edges(device, name):
    edges = EDGES[~(abs(EDGES) > 1e6) | np.isinf(EDGES)] if name == "floor_divide" else EDGES
    a, b = edges[:, None], edges[None, :]
    expected = BINARY[name](wide(a), wide(b))
    assert_matches(
        gg.jit(function_named(name), device=device)(a, b),
        expected,
        bool if expected.dtype == bool else np.float32,
        rtol=2e-5 if name == "pow" else 1e-6,
    )


@pytest.mark.parametrize("name", UNARY)
@FEW
@given(data=st.data(), x=gs.arrays(non_finite=True))
def test_unary_in_any_shape(device, name, data, x):
    assert_matches(run(data, device, function_named(name), x), UNARY[name](wide(x)), scale=0.1)


@pytest.mark.parametrize("name", BINARY)
@FEW
@given(data=st.data(), shapes=gs.broadcast_pairs())
def test_binary_in_any_shapes(device, name, data, shapes):
    a, b = (data.draw(gs.arrays(shape, non_finite=True)) for shape in shapes)
    expected = BINARY[name](wide(a), wide(b))
    assert_matches(
        run(data, device, function_named(name), a, b, weights=[1]),
        expected,
        bool if expected.dtype == bool else np.float32,
    )


@pytest.mark.parametrize("name", INTEGER)
@FEW
@given(data=st.data(), shapes=gs.broadcast_pairs(), dtype=gs.dtypes(floats=False, booleans=False))
def test_integers_are_exact_and_wrap(device, name, data, shapes, dtype):
    limits = np.iinfo(dtype)
    a, b = (data.draw(gs.arrays(shape, dtype, low=limits.min, high=min(limits.max, 2**63 - 1))) for shape in shapes)
    b = np.asarray(
        abs(b % 70)
        if "shift" in name or name == "pow"
        else np.where(b % 100, b % 100 - 50 * (limits.min < 0) | 1, b | 1),
        dtype,
    )
    function = getattr(xp, name)
    unary = name in ("bitwise_invert", "negative", "abs", "sign")
    expected = np.asarray(INTEGER[name](a, b))
    assert_matches(run(data, device, (lambda a, _: function(a)) if unary else function, a, b), expected, expected.dtype)


@given(data=st.data(), shapes=gs.broadcast_pairs(), dtype=st.sampled_from(CASTABLE))
def test_where(device, data, shapes, dtype):
    condition, a, b = (
        data.draw(gs.arrays(shape, kind, non_finite=True))
        for shape, kind in zip((*shapes, shapes[0]), (bool, dtype, dtype))
    )
    assert_matches(run(data, device, xp.where, condition, a, b), np.where(condition, a, b), dtype, rtol=0)


@given(data=st.data(), source=st.sampled_from(CASTABLE), target=st.sampled_from(CASTABLE))
def test_cast(device, data, source, target):
    to_unsigned = np.dtype(target).kind == "u" and np.dtype(source).kind not in "iu"
    x = data.draw(gs.arrays(dtype=source, low=0 if to_unsigned else -120, high=120))
    assert_matches(run(data, device, lambda x: x.astype(target), x), x.astype(target), target, rtol=0)


@given(
    data=st.data(),
    pair=st.sampled_from([(np.float32, np.int32), (np.int8, np.uint8), (np.float16, np.uint16), (np.int64, np.uint64)]),
)
def test_bitcast(device, data, pair):
    x = data.draw(gs.arrays(dtype=pair[0]))
    assert_matches(run(data, device, lambda x: xp.bitcast(x, pair[1]), x), x.view(pair[1]), pair[1])


@given(data=st.data(), x=gs.arrays(dtype=np.int64, low=-7, high=6))
def test_check_index_counts_from_the_end(device, data, x):
    assert_matches(run(data, device, lambda x: xp.check_index(x, 7), x), x % 7, np.int64)


def test_dividing_a_computed_integer_by_zero_raises(device):
    divide = gg.jit(lambda x: 7 // x.astype(np.int32), device=device)
    with pytest.raises(gg.InvalidArgument, match="divided by zero"):
        divide(np.float32([1, 0.5]))
    assert divide(np.float32([2, -2])).tolist() == [3, -4]


def test_exact_quotients_are_exact(device):
    scales = np.float32(np.arange(1, 400))[:, None]
    halves = np.float32(np.arange(-300, 300) / 2)
    assert_matches(gg.jit(xp.divide, device=device)(halves * scales, scales), halves + 0 * scales, rtol=0)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_cast_there_and_back_rounds(device, dtype):
    x = np.float32([0.1, 1.00048828125, 1e-6, 70000])
    assert_matches(gg.jit(lambda x: x.astype(dtype).astype(np.float32), device=device)(x), x.astype(dtype), rtol=0)


def test_sums_are_not_regrouped(device):
    x = np.float32([0.25, 1.5, -2.75, 1000.5])
    assert gg.jit(lambda x: (x + 12582912.0) - 12582912.0, device=device)(x).tolist() == [0, 2, -3, 1000]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_short_floats_are_summed_in_float32(device, dtype):
    x = np.full((2, 4096), 0.75, dtype)
    assert_matches(gg.jit(lambda x: xp.sum(x * 2, axis=1) / 4, device=device)(x), [1536, 1536], dtype, rtol=0)


def test_quotients_round_as_numpy_rounds_them(device):
    a, b = np.random.default_rng(0).standard_normal((2, 20000)).astype(np.float16).astype(np.float32)
    assert_matches(gg.jit(xp.divide, device=device)(a, b), a / b, rtol=0)
