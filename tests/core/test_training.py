"""Gradients against finite differences of the float64 references, and the optimisers against their formulas."""

import numpy as np
import pytest
from operator_cases import CASES, Draw, as_tensor
from operator_cases.drawing import softmax

import ggml_py as gg
from ggml_py.testing import assert_close

F32 = gg.Type.F32
STEP = 1e-6

FIRST_OPERAND = """abs cont_2d cos cpy exp expm1 log mean neg pool_2d permute relu repeat repeat_back reshape_3d
    rms_norm rope rope_ext rope_multi scale scale_bias sigmoid silu sin soft_max soft_max_ext softplus sqr sqrt sum
    sum_rows tanh transpose tri view_1d view_2d view_3d view_4d"""
BOTH_OPERANDS = "acc add conv_1d conv_1d_dw conv_2d conv_2d_dw div mul mul_mat set sub swiglu_split"
DIFFERENTIABLE = [(name, 0) for name in (FIRST_OPERAND + " " + BOTH_OPERANDS).split()]
DIFFERENTIABLE += [(name, 1) for name in BOTH_OPERANDS.split()]


class Nudged(Draw):
    """Draws the same case for any `step`, except that one array moves that far in a fixed direction."""

    def __init__(self, seed, which, step):
        super().__init__(seed)
        self.countdown, self.step = which, step

    def floats(self, *shape, **limits):
        values, self.countdown = super().floats(*shape, **limits), self.countdown - 1
        return values + self.step * (self.countdown == -1) * np.random.default_rng(0).uniform(-1, 1, values.shape)


def gradient_on(device, loss, parameter):
    """Backward passes use some operators that only the CPU has."""
    (gradient,) = loss.context.gradients(loss, [parameter])
    graph = loss.context.graph(gradient)
    with gg.Scheduler(*map(gg.Backend, dict.fromkeys([device, "cpu"]))) as scheduler:
        scheduler.alloc(graph)
        scheduler.compute(graph)
        return gradient.numpy()


@pytest.mark.parametrize(("name", "operand"), DIFFERENTIABLE)
@pytest.mark.parametrize("seed", [1, 2])
def test_gradient_matches_finite_differences(device, name, operand, seed):
    for which in range(2):
        (below, low), (arguments, _), (above, high) = (CASES[name](Nudged(seed, which, s)) for s in (-STEP, 0, STEP))
        if (direction := above[operand] - below[operand]).any():
            break
    weights, ctx = np.random.default_rng(seed).uniform(-1, 1, np.shape(low)), gg.Context()
    tensors = [as_tensor(ctx, x) if isinstance(x, np.ndarray) else x for x in arguments]
    loss = ctx.sum(getattr(ctx, name)(*tensors) * weights)
    terms = gradient_on(device, loss, tensors[operand]).ravel() * direction.ravel()
    assert direction.any()
    assert terms.sum() == pytest.approx((weights * (high - low)).sum(), abs=1e-5 * np.abs(terms).sum() + 1e-5 * STEP)


def finite_differences(function, values):
    nudges = STEP * np.eye(values.size).reshape(-1, *values.shape)
    return np.reshape([function(values + d) - function(values - d) for d in nudges], values.shape) / (2 * STEP)


def test_gradient_of_a_classifier_over_embeddings(device):
    table, tokens, labels = np.random.default_rng(0).normal(size=(4, 3)), [1, 3, 1], np.eye(3)
    ctx = gg.Context()
    parameter = ctx.tensor(table, F32)
    loss = ctx.cross_entropy_loss(ctx.get_rows(parameter, ctx.tensor(tokens)), ctx.tensor(labels, F32))

    def reference(table):
        return np.mean(np.log(np.exp(table[tokens]).sum(-1)) - (table[tokens] * labels).sum(-1))

    assert_close(gradient_on(device, loss, parameter), finite_differences(reference, table), 1e-5)


def test_gradient_through_a_rope_with_an_offset_and_a_transpose(device):
    values, weights = np.random.default_rng(0).normal(size=(2, 6))
    ctx = gg.Context()
    x = ctx.tensor(values, F32)
    turned = ctx.rope_set_offset(ctx.rope(ctx.cont(x), ctx.tensor([1]), 2, gg.RopeMode.NORMAL), 2)
    loss = ctx.sum(ctx.transpose(ctx.relu(ctx.exp(turned))) * weights[:, None])

    def reference(x):
        pair = complex(*x[2:4]) * np.exp(1j)
        return np.exp([*x[:2], pair.real, pair.imag, *x[4:]]) @ weights

    assert_close(gradient_on(device, loss, x), finite_differences(reference, values), 1e-5)


def test_cross_entropy_ignores_rows_of_zeros_and_weighs_the_others(device):
    logits, labels = np.random.default_rng(0).normal(size=(3, 3)), np.array([[0, 1, 0], [0, 0, 0], [2, 0, 0.5]])
    x = (ctx := gg.Context()).tensor(logits, F32)
    gradient = gradient_on(device, ctx.cross_entropy_loss(x, ctx.tensor(labels, F32)), x)
    assert not gradient[1].any()
    assert_close(gradient, finite_differences(lambda x: -(np.log(softmax(x)) * labels).sum() / 3, logits), 1e-5)


def test_cross_entropy_of_masked_logits(device):
    ctx, backend, p = gg.Context(), gg.Backend(device), 1 / (1 + np.e)
    x = ctx.tensor([[1, -np.inf, 0], [-np.inf] * 3])
    loss = ctx.cross_entropy_loss(x, ctx.tensor([[1.0, 0, 0], [0, 0, 0]]))
    assert_close(gradient_on(device, loss, x), [[-p / 2, 0, p / 2], [0, 0, 0]], 1e-6)
    assert_close(backend.evaluate(loss), [-np.log(1 - p) / 2], 1e-6)
    assert backend.evaluate(ctx.cross_entropy_loss(x, ctx.tensor([[0, 1.0, 0], [0, 0, 0]]))) == np.inf


def test_gradients_of_a_softmax_with_sinks_and_alibi(device):
    random, ctx = np.random.default_rng(0), gg.Context()
    (scores, weights), mask, sinks = (
        random.normal(size=(2, 2, 2, 3, 4)),
        random.normal(size=(3, 4)),
        np.array([1, -1.0]),
    )
    x, s = ctx.tensor(scores, F32), ctx.tensor(sinks, F32)
    loss = ctx.sum(ctx.soft_max_add_sinks(ctx.soft_max_ext(x, ctx.tensor(mask, F32), 0.5, 2), s) * weights)

    def reference(scores, sinks):
        powers = np.exp(0.5 * scores + mask * [[[0.5]], [[0.25]]])
        return (powers / (powers.sum(-1, keepdims=True) + np.exp(sinks)[:, None, None]) * weights).sum()

    assert_close(gradient_on(device, loss, x), finite_differences(lambda x: reference(x, sinks), scores), 1e-5)
    assert_close(gradient_on(device, loss, s), finite_differences(lambda s: reference(scores, s), sinks), 1e-5)


def test_operands_whose_values_do_not_matter_have_no_gradient(device):
    ctx = gg.Context()
    x, overwritten, scalar = ctx.tensor([1.0, 2.0]), ctx.tensor([5.0, 6.0]), ctx.tensor(1.0)
    loss = ctx.sum(ctx.sqr(ctx.cpy(x, overwritten)))
    assert [gradient_on(device, loss, each).tolist() for each in (x, overwritten)] == [[2, 4], [0, 0]]
    assert gradient_on(device, ctx.step(scalar), scalar) == 0
    assert not gradient_on(device, ctx.sum(ctx.im2col(x, overwritten, 1, 1, 0, 0, 1, 1, False, F32)), x).any()


def test_the_gradient_of_a_view_ignores_the_infinities_beside_it(device):
    x = (ctx := gg.Context()).tensor([1.0, 2.0, 3.0])
    masked = x + np.array([0, 0, -np.inf])
    assert gradient_on(device, ctx.sum(ctx.sqr(ctx.view_1d(masked, 2, 0))), x).tolist() == [2, 4, 0]


def test_the_gradient_of_a_view_whose_rows_overlap(device):
    x = (ctx := gg.Context()).tensor(np.ones(2**16, np.float32))
    gradient = gradient_on(device, ctx.sum(ctx.view_2d(x, 2, 2**15, 0, 4)), x)
    assert gradient[:4].tolist() == [0, 2**15, 2**15, 0] and not gradient[4:].any()


def test_gradients_through_16_bits_stay_in_32(device):
    x = (ctx := gg.Context()).tensor([1.0, 2.0, 3.0])
    half = ctx.view_1d(ctx.sqr(ctx.cast(x, gg.Type.F16)), 2, 2)
    loss = ctx.sum(ctx.cast(half, F32) * 1e-9)
    assert_close(gradient_on(device, loss, x), [0, 4e-9, 6e-9], 1e-6)


@pytest.mark.parametrize("row_step", [0, 1, 2])
def test_the_gradient_of_a_set_whose_rows_overlap(device, row_step):
    values, weights = np.random.default_rng(0).normal(size=(2, 9))
    ctx, rows = gg.Context(), np.arange(6.0).reshape(2, 3)
    a, b = ctx.tensor(values, F32), ctx.tensor(rows, F32)
    loss = ctx.sum(ctx.sqr(ctx.set_2d(a, b, 4 * row_step, 4)) * weights)

    def reference(a, b):
        a = a.copy()
        a[1:4], a[1 + row_step : 4 + row_step] = b
        return a**2 @ weights

    assert_close(gradient_on(device, loss, a), finite_differences(lambda a: reference(a, rows), values), 1e-5)
    assert_close(gradient_on(device, loss, b), finite_differences(lambda b: reference(values, b), rows), 1e-5)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda ctx, w, v: ctx.sqr(w + v), [3, 3]),
        (lambda ctx, w, v: ctx.sqr(w - v), [-1, 1]),
        (lambda ctx, w, v: ctx.sqr(ctx.reshape_1d(w, 1) + ctx.reshape_1d(v, 1)), [3, 3]),
        (lambda ctx, w, v: w + ctx.sqr(v), [0.5, 2]),
    ],
)
def test_each_gradient_may_be_changed_in_place(device, build, expected):
    ctx, backend = gg.Context(), gg.Backend(device)
    parameters = [ctx.tensor(1.0), ctx.tensor(2.0)]
    halved = [ctx.scale_inplace(each, 0.5) for each in ctx.gradients(build(ctx, *parameters), parameters)]
    for _ in range(2):
        assert np.ravel(backend.evaluate(*halved)).tolist() == expected


@pytest.mark.parametrize(
    ("write", "read", "expected"),
    [
        (lambda ctx, cache, x: ctx.cpy(x, ctx.view_1d(cache, 2, 0)), (4, 8), [16, 34]),
        (lambda ctx, cache, x: ctx.cpy(x, ctx.view_2d(cache, 1, 2, 8, 0)), (8, 4), [8, 34]),
        (lambda ctx, cache, x: ctx.view_1d(ctx.set_1d_inplace(cache, ctx.tensor([1.0, 2.0]), 8), 2, 8), (4, 0), [3, 6]),
    ],
    ids=["halves", "columns", "window"],
)
def test_a_cache_may_be_written_beside_the_part_that_is_read(device, write, read, expected):
    ctx = gg.Context()
    w, cache = ctx.tensor([1.0, 1.0]), ctx.tensor([2.0, 4.0, 12.0, 30.0])
    new, old = write(ctx, cache, w * 2), ctx.view_2d(cache, 1, 2, *read)
    loss = ctx.sum(ctx.reshape_1d(ctx.cont(new), 2) * w) + ctx.sum(ctx.reshape_1d(ctx.cont(old), 2) * w)
    backend = gg.Backend(device)
    assert backend.evaluate(*ctx.gradients(loss, [w])).tolist() == expected


def test_the_gradient_of_a_product_with_a_transposed_operand(device):
    random, ctx = np.random.default_rng(0), gg.Context()
    left, right, weights = (random.normal(size=shape) for shape in [(3, 4), (4, 5), (5, 3)])
    a, b = ctx.tensor(left, F32), ctx.tensor(right, F32)
    loss = ctx.sum(ctx.mul_mat(a, ctx.transpose(b)) * weights)
    assert_close(gradient_on(device, loss, a), (right @ weights).T, 1e-5)
    assert_close(gradient_on(device, loss, b), (weights @ left).T, 1e-5)


def test_what_cannot_be_differentiated():
    ctx = gg.Context()
    x = ctx.tensor([[1.0, 2.0], [3.0, 4.0]])
    strided = ctx.view_1d(ctx.view_2d(x, 1, 2, 8, 0), 1, 8)
    cache, columns = ctx.tensor(np.zeros((2, 2), np.float32)), ctx.reshape_2d(x, 2, 2)
    x_row, other_row_set = ctx.view_1d(x, 2, 0), ctx.set_1d_inplace(cache, ctx.tensor([1.0, 2.0]), 8)
    for loss, parameters, error, reason in [
        (ctx.sum(ctx.cpy(ctx.sqr(x), x)), [x], gg.Unsupported, "overwrites its operand"),
        (ctx.sum(ctx.cpy(x, cache) + cache), [x], gg.Unsupported, "overwrites its operand"),
        (ctx.sum(cache) + ctx.sum(ctx.cpy(x_row, ctx.view_1d(cache, 2, 4))), [x], gg.Unsupported, "overwrites its"),
        (ctx.sum(ctx.cpy(x_row, ctx.view_1d(cache, 2, 0))) + ctx.sum(other_row_set), [x], gg.Unsupported, "overwrites"),
        (ctx.sum(x * cache + ctx.exp_inplace(cache)), [x], gg.Unsupported, "overwrites its operand"),
        (
            ctx.sum(ctx.im2col_back(columns, cache, [3, 1, 1, 1], 1, 1, 0, 0, 1, 1, False)),
            [x],
            gg.Unsupported,
            "IM2COL",
        ),
        (ctx.sum(ctx.gelu(x)), [x], gg.Unsupported, "backward pass: GELU"),
        (ctx.sum(ctx.norm(x, 0)), [x], gg.Unsupported, "backward pass: NORM"),
        (ctx.sum(strided), [x], gg.Unsupported, "contiguous"),
        (ctx.sqr(x), [x], gg.InvalidArgument, "one F32 value"),
        (ctx.sum(x), [ctx.sqr(x)], gg.InvalidArgument, "F32 leaf"),
        (ctx.sum(x), [ctx.tensor([1.0])], gg.InvalidArgument, "does not depend"),
    ]:
        with pytest.raises(error, match=reason):
            ctx.gradients(loss, parameters)
    assert not gradient_on("cpu", ctx.sum(ctx.step(x)), x).any()


def adamw_update(gradients):
    mean = np.average(gradients, 0, 0.9 ** np.arange(len(gradients))[::-1])
    square = np.average(np.square(gradients), 0, 0.999 ** np.arange(len(gradients))[::-1])
    return mean / (np.sqrt(square) + 1e-8)


@pytest.mark.parametrize(("kind", "update"), [(gg.SGD, lambda gradients: gradients[-1]), (gg.AdamW, adamw_update)])
def test_optimizer_follows_its_formula(device, kind, update):
    expected, history = np.array([[1.0, -2.0], [0.5, 3.0]]), []
    ctx, backend = gg.Context(), gg.Backend(device)
    a, b = ctx.tensor(expected[0], F32), ctx.tensor(expected[1], F32)
    loss = ctx.sum(ctx.sqr(a * b))
    backend.alloc(ctx)
    optimizer = kind(loss, [a, b], backend, weight_decay=0.1)
    for rate in (0.01, 0.02, 0.005):
        optimizer.learning_rate = rate
        assert optimizer.step() == pytest.approx(np.square(expected.prod(0)).sum(), rel=1e-5)
        history.append(2 * expected * expected[::-1] ** 2)
        expected = expected * (1 - 0.1 * rate) - rate * update(history)
    assert_close(np.stack([a.numpy(), b.numpy()]), expected, 1e-5)
