"""Arithmetic: broadcasting, exact integers, NaN and infinity, ties, and range."""

import ml_dtypes
import numpy as np
from node_trials import INTEGERS, f32, i64, trials
from onnx import helper

FLOAT_FUNCTIONS = (
    "Abs",
    "Acos",
    "Acosh",
    "Asin",
    "Asinh",
    "Atan",
    "Atanh",
    "Ceil",
    "Cos",
    "Cosh",
    "Erf",
    "Exp",
    "Floor",
    "IsInf",
    "IsNaN",
    "Log",
    "Neg",
    "Reciprocal",
    "Round",
    "Sin",
    "Sinh",
    "Sqrt",
    "Tan",
    "Tanh",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Relu",
    "LeakyRelu",
    "Elu",
    "Selu",
    "HardSigmoid",
    "ThresholdedRelu",
)
REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp")


def wide(t, dtype, *shape):
    return t.between(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype) >> t.int(0, 6)


@trials(75)
def test_functions_of_nan_and_infinity(t):
    t.check(t.pick(*FLOAT_FUNCTIONS), t.floats(*t.shape(0, empty=True), special=True) * f32(t.pick(1, 10)), terms=0.1)


@trials(30)
def test_activations_with_attributes(t):
    op, names = t.pick(
        ("Elu", "alpha"),
        ("Selu", "alpha gamma"),
        ("Celu", "alpha"),
        ("LeakyRelu", "alpha"),
        ("Mish", ""),
        ("HardSigmoid", "alpha beta"),
        ("Shrink", "bias lambd"),
        ("HardSwish", ""),
        ("Gelu", ""),
    )
    t.check(op, t.floats(3, 9) * t.pick(1, 100), **{name: t.pick(None, 0.25, 1.75) for name in names.split()})


@trials(60)
def test_both_sides_broadcast(t):
    shape = t.shape(0, 7, empty=True)
    op = t.pick("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Less", "Equal", "Sum")
    a, b = (t.floats(*t.broadcasts_to(shape), special=True) for _ in "ab")
    t.check(op, a, b)
    t.check("Where", t.between(0, 1, *t.broadcasts_to(shape), dtype=bool), a, b)


@trials(18)
def test_constant_powers(t):
    x, exponent = t.floats(2, 9), f32(t.pick(2, 3, 0.5, 1, -1, 0, 4, -0.5)).reshape([1] * t.int(0, 3))
    with np.errstate(invalid="ignore"):
        t.check("Pow", x, exponent, expected=[x**exponent])
    t.check("Pow", t.between(-900, 900, 7), i64(t.int(0, 5)))


@trials(60)
def test_integers_are_exact(t):
    dtype = t.pick(*INTEGERS, np.int64, np.uint64, np.int16, np.uint32)
    a, b = wide(t, dtype, 3, 7), wide(t, dtype, 7) >> t.int(0, 8 * np.dtype(dtype).itemsize - 4) | dtype(1)
    remainder = np.fmod(a, b)
    op, attributes, expected = t.pick(
        ("Add", {}, a + b),
        ("Sub", {}, a - b),
        ("Mul", {}, a * b),
        ("Div", {}, (a - remainder) // b),
        ("Mod", {}, a % b),
        ("Mod", {"fmod": 1}, remainder),
        ("Max", {}, np.maximum(a, b)),
        ("Less", {}, a < b),
        ("BitwiseXor", {}, a ^ b),
    )
    t.check(op, a, b, expected=[expected], **attributes)
    t.check("Equal", a, a ^ (b & 2 > 0), expected=[np.broadcast_to(b & 2 == 0, a.shape)])


@trials(24)
def test_int64_never_passes_through_floats(t):
    x, small = t.between(2**55, 2**55 + 9, 3, 5) * t.pick(1, -1), t.between(-3, 3, 5, 2)
    t.check("ReduceSum", x, i64([1]), expected=[x.sum(1, keepdims=True)])
    t.check("ReduceMax", x, keepdims=0, expected=[x.max()])
    t.check("CumSum", x, i64(0), expected=[x.cumsum(0)])
    t.check("MatMul", x, small, expected=[x @ small])
    t.check("ArgMin", x, axis=1, keepdims=0, expected=[x.argmin(1)])
    t.check("Clip", x, x[0, 0], expected=[np.maximum(x, x[0, 0])])
    t.check("Range", x[0, 0], x[0, 0] + 4, i64(1), expected=[x[0, 0] + np.arange(4)])


@trials(60)
def test_cast(t):
    types = (np.float32, np.float16, np.float64, np.bool_, np.int16, np.uint32, ml_dtypes.bfloat16, *INTEGERS)
    source, target = (np.dtype(t.pick(*types)) for _ in "st")
    x = wide(t, source, 11) if source.kind in "iu" else (abs(t.floats(11)) * 30).astype(source)
    x = -x if "float" in source.name and target.kind != "u" else x
    with np.errstate(over="ignore"):
        t.check("Cast", x, to=helper.np_dtype_to_tensor_dtype(target), expected=[x.astype(target)])


@trials(18)
def test_clip(t):
    x, low, high = t.floats(3, 5, special=True), t.maybe(t.floats()), t.maybe(t.floats())
    t.check("Clip", x, low, high, expected=[x.clip(-np.inf if low is None else low, high)])
    t.check("Clip", t.floats(9), opset=10, min=t.maybe(-0.5), max=t.maybe(0.25))


@trials(75)
def test_reductions(t):
    op, opset, x = "Reduce" + t.pick(*REDUCTIONS), t.pick(11, 13, 18), t.floats(*t.shape())
    x, axes, keepdims = abs(x) if op == "ReduceLogSum" else x, t.maybe(t.axes(x.ndim)), t.pick(None, 0, 1)
    if opset < (13 if op == "ReduceSum" else 18):
        return t.check(op, x, opset=opset, axes=axes, keepdims=keepdims, terms=1)
    t.check(
        op,
        x,
        t.maybe(i64([])) if axes is None else i64(axes),
        opset=opset,
        keepdims=keepdims,
        noop_with_empty_axes=t.int(0, 1),
        terms=1,
    )


@trials(24)
def test_reductions_of_nan_infinity_and_nothing(t):
    x = t.floats(6, t.int(0, 4), special=True)
    with np.errstate(all="ignore"):
        op, expected = t.pick(
            ("Max", x.max(1, initial=-np.inf)),
            ("Min", x.min(1, initial=np.inf)),
            ("Sum", x.sum(1)),
            ("Prod", x.prod(1)),
            ("LogSumExp", np.log(np.exp(x).sum(1))),
        )
    t.check("Reduce" + op, x, i64([1]), keepdims=0, expected=[expected], terms=1)


@trials(36)
def test_ties(t):
    shape = t.shape(1, 3)
    axis = t.axis(len(shape))
    shape[axis] = t.pick(1, 5, 70, 1100)
    x = t.between(-3, 3, *shape, dtype=t.pick(np.float32, np.int32))
    t.check(t.pick("ArgMax", "ArgMin"), x, axis=axis, keepdims=t.int(0, 1), select_last_index=t.int(0, 1))
    t.check("TopK", x, i64([t.int(0, shape[axis])]), outputs=2, axis=axis, largest=t.int(0, 1))
    t.check("Round", f32(x / 2))


@trials(36)
def test_softmax_flattens_before_opset_13(t):
    x, op = t.floats(*t.shape(2)) * t.pick(1, 200), t.pick("Softmax", "LogSoftmax", "Hardmax")
    t.check(op, x, opset=t.pick(11, 12, 13), axis=t.maybe(t.axis(x.ndim)), terms=1)


@trials(18)
def test_masked_softmax(t):
    """A row with nothing left is NaN, and harms no other row."""
    x = np.where(t.between(0, 2, 9, t.pick(2, 3, 40)) > 0, t.pick(-np.inf, -3.4e38, -1e9), t.floats(9, 1))
    with np.errstate(invalid="ignore"):
        powers = np.exp(f32(x) - f32(x).max(1, keepdims=True))
    t.check("Softmax", f32(x), expected=[powers / powers.sum(1, keepdims=True)])


@trials(18)
def test_cumulative_sum(t):
    x = t.floats(*t.shape())
    t.check("CumSum", x, i64(t.axis(x.ndim)), exclusive=t.int(0, 1), reverse=t.int(0, 1), terms=1)


@trials(36)
def test_products_keep_float32_range(t):
    batch, (m, k, n), size = t.shape(0, 3), [t.pick(1, 3, 33) for _ in "mkn"], f32(t.pick(1e-9, 1, 1e9))
    a = t.floats(*t.pick([k], [*t.broadcasts_to(batch), m, k])) * size
    b = t.floats(*t.pick([k], [*t.broadcasts_to(batch), k, n])) * size
    t.check("MatMul", a, b, expected=[f32(a.astype(np.float64) @ b)], terms=size * size)


@trials(24)
def test_gemm(t):
    (m, k, n), flip_a, flip_b = t.ints(3, 1, 9), t.int(0, 1), t.int(0, 1)
    t.check(
        "Gemm",
        t.floats(*[m, k][:: 1 - 2 * flip_a]),
        t.floats(*[k, n][:: 1 - 2 * flip_b]),
        t.maybe(t.floats(*t.broadcasts_to([m, n]))),
        transA=flip_a,
        transB=flip_b,
        alpha=t.maybe(0.5),
        beta=t.pick(None, 0.0, -2.0),
        terms=1,
    )


@trials(45)
def test_einsum(t):
    sizes, dots = dict(zip("abcD", t.ints(4, 1, 4))), t.pick("", "...")
    terms = ["".join(t.pick(*sizes) for _ in range(t.int(0, 3))) for _ in range(t.int(1, 3))]
    output = "".join(label for label in t.random.permutation(sorted({*"".join(terms)})) if t.int(0, 1))
    equation = ",".join(dots + term for term in terms) + t.pick("", f" -> {dots}{output}")
    batches = [t.pick([], [2, 3], [2, 3], [1, 3], [2, 1]) if dots else [] for _ in terms]
    operands = [t.floats(*batch, *map(sizes.get, term)) for batch, term in zip(batches, terms)]
    if equation:
        expected = np.einsum(equation, *(x.astype(np.float64) for x in operands))
        t.check("Einsum", *operands, equation=equation, expected=[f32(expected)], terms=1)


@trials(24)
def test_normalization_of_a_large_mean(t):
    """The mean dwarfs the spread, and is exactly representable."""
    half = t.between(-12, 12, 3, 4, t.pick(2, 8, 64)) / 4
    spread, ones = t.random.permuted(np.concatenate([half, -half], -1), axis=-1), np.ones(4, np.float32)
    x, expected = f32(spread + t.pick(0, 3000, -20000)), [f32(spread / np.sqrt(spread.var(-1, keepdims=True) + 1e-5))]
    t.check("LayerNormalization", x, np.ones(x.shape[-1], np.float32), expected=expected)
    t.check("InstanceNormalization", x, ones, 0 * ones, expected=expected)
    t.check("GroupNormalization", x, ones, 0 * ones, num_groups=4, expected=expected)


@trials(24)
def test_normalization(t):
    x = t.floats(t.int(1, 3), 4, *t.ints(t.int(1, 3), 3, 5))
    axis, scale, bias = t.axis(x.ndim), t.floats(4), t.floats(4)
    row = t.floats(*x.shape[axis:])
    t.check("LayerNormalization", x, row, t.maybe(row), outputs=t.pick(1, 3), axis=axis, epsilon=t.maybe(0.1), terms=1)
    t.check("RMSNormalization", x, row, opset=23, axis=axis)
    t.check("BatchNormalization", x, scale, bias, t.floats(4), abs(t.floats(4)), opset=t.pick(7, 9, 15))
    t.check("GroupNormalization", x, scale[:2], bias[:2], opset=18, num_groups=2)
    t.check("LpNormalization", x * (x > 0), axis=axis, p=t.int(1, 2))
    t.check("LRN", t.floats(2, 6, 3, 2), size=t.pick(1, 3, 5), alpha=0.3)


@trials(18)
def test_narrow_floats_sum_in_float32(t):
    """Partial results would overflow float16, or stall in bfloat16."""
    dtype = t.pick(np.float16, ml_dtypes.bfloat16)
    x = (t.floats(2, 3, 30, 30) * 100 + 400).astype(dtype)
    exact = x.astype(np.float64)
    centred = exact - exact.mean(-1, keepdims=True)
    op, inputs, attributes, expected = t.pick(
        ("ReduceMean", [], {}, exact.mean(keepdims=True)),
        ("ReduceL2", [], {}, np.sqrt(np.square(exact).sum(keepdims=True))),
        ("GlobalAveragePool", [], {}, exact.mean((2, 3), keepdims=True)),
        ("AveragePool", [], {"kernel_shape": [30, 30]}, exact.mean((2, 3), keepdims=True)),
        ("MatMul", [np.full((30, 1), 0.5, dtype)], {}, exact.sum(-1, keepdims=True) / 2),
        ("LayerNormalization", [np.ones(30, dtype)], {}, centred / centred.std(-1, keepdims=True)),
    )
    t.check(op, x, *inputs, opset=22, expected=[expected.astype(dtype)], **attributes)
