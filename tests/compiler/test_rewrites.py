"""Each rewrite and fusion, where it must fire and where it must decline. Either way the answer is numpy's."""

import math

import numpy as np
import pytest
from plan_trials import assert_matches, steps_of, wide

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.onednn.library import find_library
from ggml_py.backends.vulkan import passes
from ggml_py.compiler import patterns, simplify
from ggml_py.compiler.rewriting import rewrite
from ggml_py.ir import reference
from ggml_py.ir.node import ancestors
from ggml_py.ir.primitives import MOVEMENT

RANDOM = np.random.default_rng(0)
X, WEIGHTS, BIASES = (RANDOM.standard_normal(shape, np.float32) for shape in ((2, 4, 6, 8), (3, 8, 8), (3, 8)))


class Numpy:
    """What the cases need of `xp`, in float64."""

    erf = staticmethod(np.vectorize(math.erf))
    sigmoid = staticmethod(lambda x: 1 / (1 + np.exp(-x)))
    softmax = staticmethod(lambda x, axis=-1: np.exp(x) / np.exp(x).sum(axis, keepdims=True))

    def __getattr__(self, name):
        return getattr(np, name)


def layer_norm(xp, x, axis=-1, centre=True):
    x = x - xp.mean(x, axis=axis, keepdims=True) if centre else x
    return x / xp.sqrt(xp.mean(x**2, axis=axis, keepdims=True) + 1e-3)


def tanh_gelu(xp, x):
    return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def guarded(xp, weights, otherwise=0.0):
    return xp.where(xp.isnan(weights), otherwise, weights)


def grouped(xp, x):
    return xp.reshape(xp.broadcast_to(x[:, :2, None], (2, 2, 2, 6, 8)), (2, 4, 6, 8))


FIRES = {
    "gelu": [
        lambda xp, x: x * (xp.erf(x / math.sqrt(2)) + 1) * 0.5,
        lambda xp, x: (0.5 * x) * (1 + xp.erf(x * math.sqrt(0.5))),
        lambda xp, x: x * (0.5 * (1 + xp.erf(x / math.sqrt(2)))),
    ],
    "gelu_tanh": [
        lambda xp, x: tanh_gelu(xp, xp.reshape(xp.reshape(x, (48, 8)) @ WEIGHTS[0] / 8, x.shape)),
        tanh_gelu,
        lambda xp, x: x * (0.5 * (xp.tanh((x * x * x * 0.044715 + x) * math.sqrt(2 / math.pi)) + 1)),
    ],
    "silu": [lambda xp, x: xp.sigmoid(x) * x],
    "normalize": [
        layer_norm,
        lambda xp, x: layer_norm(xp, x, centre=False),
        lambda xp, x: (1 / xp.sqrt(1e-3 + xp.mean(x * x, axis=-1, keepdims=True))) * x,
    ],
    "attention": [
        lambda xp, x: xp.softmax(x @ x.mT / 3 + x[:, :1, :1, :6]) @ x,
        lambda xp, x: xp.softmax(x @ x.mT / 3 + x[:1, :, :, :6] + x[:, :1, :1, :6]) @ x,
        lambda xp, x: guarded(xp, xp.softmax((x * 0.5) @ (x.mT * 0.5))) @ x,
        lambda xp, x: xp.softmax(x @ grouped(xp, x).mT + x[..., :6]) @ grouped(xp, -x),
    ],
}
DECLINES = {
    "gelu": [
        lambda xp, x: x * (xp.erf(x / 1.4) + 1) * 0.5,
        lambda xp, x: -x * (xp.erf(x / math.sqrt(2)) + 1) * 0.5,
        lambda xp, x: x * (xp.erf(x / math.sqrt(2)) + 2) * 0.5,
    ],
    "gelu_tanh": [lambda xp, x: 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.05 * x**3)))],
    "silu": [lambda xp, x: xp.sigmoid(1.702 * x) * x],
    "normalize": [
        lambda xp, x: layer_norm(xp, x, axis=1),
        lambda xp, x: x / xp.sqrt(xp.mean(xp.abs(x), axis=-1, keepdims=True) + 1e-3),
        lambda xp, x: x / (xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True)) + 1e-3),
    ],
    "attention": [
        lambda xp, x: xp.softmax(x @ x.mT, axis=-2) @ x,
        lambda xp, x: xp.softmax(xp.tanh(x @ x.mT)) @ x,
        lambda xp, x: guarded(xp, xp.softmax(x @ x.mT), 1.0) @ x,
    ],
}


PATTERNS = [each.rule for each in patterns.PASSES]


def primitives_after(rules_for, function, x):
    found = []

    def record(x):
        (output,) = rewrite([function(x).node], [simplify.compute_in_float32])
        (output,) = rewrite([output], rules_for(ancestors([output])))
        found.extend(node.op for node in ancestors([output]) if node.op not in MOVEMENT and not node.is_constant)

    gg.jit(record, device="cpu")(x)
    return found[1:]


@pytest.mark.parametrize(
    ("op", "case", "fires"),
    [(op, case, table is FIRES) for table in (FIRES, DECLINES) for op, cases in table.items() for case in cases],
)
def test_patterns(device, op, case, fires):
    assert (op in primitives_after(lambda _: PATTERNS, lambda x: case(xp, x), X)) == fires
    assert_matches(gg.jit(lambda x: case(xp, x), device=device)(X), case(Numpy(), wide(X)), scale=1)


@pytest.mark.parametrize("op", ["gelu", "gelu_tanh"])
def test_a_gelu_is_known_by_its_numbers_as_float16_rounds_them(device, op):
    x = X.astype(np.float16)
    for table in (FIRES, DECLINES):
        case = table[op][-1 if table is FIRES else 0]
        assert (op in primitives_after(lambda _: PATTERNS, lambda x, case=case: case(xp, x), x)) == (table is FIRES)
        actual = gg.jit(lambda x, case=case: case(xp, x), device=device)(x)
        assert_matches(actual, case(Numpy(), wide(x)), np.float16, rtol=1e-3, scale=1)


def test_numpy_computes_erf_to_the_last_place():
    x = np.float32([*np.linspace(-6, 6, 20001), *np.geomspace(1e-30, 1, 999), -0.0, np.inf, -np.inf, np.nan])
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(reference.erf(x), Numpy.erf(wide(x)), rtol=2**-23)


def test_a_scale_of_higher_rank_is_not_dropped(device):
    assert gg.jit(lambda x: x * np.ones((1, 1), np.float32), device=device)(X[0, 0, 0]).shape == (1, 8)


@pytest.mark.parametrize(("value", "expected"), [(0, ["conv"]), (1, ["pad", "conv"])])
def test_only_zero_padding_joins_a_convolution(device, value, expected):
    def layer(x):
        return xp.conv(xp.pad(x, [(0, 0), (0, 0), (1, 0)], value=value), xp.ones((1, 1, 2)))

    x = np.float32([[[1, 2, 4]]])
    assert primitives_after(lambda _: PATTERNS, layer, x) == expected
    assert gg.jit(layer, device=device)(x).tolist() == [[[1 + value, 3, 6]]]


@pytest.mark.parametrize(
    ("case", "products"),
    [
        (lambda x: (x @ WEIGHTS[0] + BIASES[0]) * (x @ WEIGHTS[1]) - (BIASES[2] + x @ WEIGHTS[2]), 1),
        (lambda x: (x @ WEIGHTS[0]) * (x @ WEIGHTS[1]), 2),
        (lambda x: (x @ WEIGHTS[0]) * (x @ WEIGHTS[1]) - (-x) @ WEIGHTS[2], 3),
        (lambda x: (x @ WEIGHTS[0]) * (x @ WEIGHTS[1]) - x @ WEIGHTS[2] + (-x) @ WEIGHTS[0], 3),
    ],
)
def test_projections_of_one_input_are_joined(gpu, case, products):
    assert primitives_after(lambda nodes: [passes.joined_projections(nodes)], case, X).count("matmul") == products
    assert_matches(gg.jit(case, device=gpu)(X), case(wide(X)), scale=10)


@pytest.mark.parametrize(
    ("shape", "steps"), [((2, 96, 100), 2), ((2, 1, 9600), 2), ((2, 1, 9601), 1), ((2, 9, 100), 1)]
)
def test_few_long_rows_are_reduced_in_two_steps(gpu, shape, steps):
    x, mean = RANDOM.standard_normal(shape, np.float32), gg.jit(lambda x: xp.mean(x, axis=(1, 2)), device=gpu)
    assert steps_of(mean, x).count("mean") == steps
    assert_matches(mean(x), wide(x).mean((1, 2)), scale=0.1)


@pytest.mark.parametrize(("channels", "expected"), [(3, ["pad", "conv"]), (1, ["conv"]), (4, ["conv"])])
def test_odd_channels_are_padded(gpu, channels, expected):
    def layer(x):
        return xp.conv(x, xp.ones((4, channels, 1, 1)))

    x = X[:, :channels]
    assert primitives_after(lambda _: [passes.whole_channel_vectors], layer, x) == expected
    assert_matches(gg.jit(layer, device=gpu)(x), np.repeat(wide(x).sum(1, keepdims=True), 4, 1), scale=1)


def twice_read(xp, x):
    y = x @ WEIGHTS[0]
    return y * 2 + xp.sum(y, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (lambda xp, x: xp.maximum(xp.tanh(x) * x + 1, 0), ["tanh + multiply + add + maximum"]),
        (lambda xp, x: xp.tanh(x @ WEIGHTS[0] + BIASES[0]) + x, ["thin matmul + add + tanh + add"]),
        (lambda xp, x: xp.reshape(x @ WEIGHTS[0], (48, 8)) + BIASES[0], ["thin matmul + add"]),
        (lambda xp, x: layer_norm(xp, x) * BIASES[0] + BIASES[1], ["normalize + multiply + add"]),
        (lambda xp, x: xp.exp(x[:, :1]) + x, ["exp", "add"]),
        (lambda xp, x: x @ WEIGHTS[0] + x @ WEIGHTS[1], ["thin matmul", "thin matmul + add"]),
        (twice_read, ["thin matmul", "sum", "multiply + add"]),
    ],
)
def test_which_nodes_share_a_kernel(gpu, pretend, case, expected):
    pretend(shares_memory=False)
    function = gg.jit(lambda x: case(xp, x), device=gpu)
    assert steps_of(function, X) == ["copy", *expected, "copy"]
    assert_matches(function(X), case(Numpy(), wide(X)), scale=10)


def test_a_result_inside_a_chain_is_still_written(gpu):
    first, second = gg.jit(lambda x: ((y := x + 1), y * y), device=gpu)(X)
    assert_matches(first, X + 1)
    assert_matches(second, wide(X + 1) ** 2)


def test_a_chain_of_many_operands_is_cut(gpu):
    assert_matches(gg.jit(sum, device=gpu)(list(X.reshape(48, 8))), wide(X).reshape(48, 8).sum(0), scale=10)


@pytest.mark.parametrize(("part", "copies"), [(lambda x: x + 1, 2), (lambda x: x[::-1], 3)])
def test_a_computed_part_is_written_into_its_concatenation(gpu, pretend, part, copies):
    pretend(shares_memory=False)
    function = gg.jit(lambda x: xp.concat([xp.abs(x), part(x)], axis=1), device=gpu)
    assert steps_of(function, X).count("copy") == copies
    assert_matches(function(X), np.concatenate([abs(X), part(X)], 1))


@pytest.mark.parametrize("rewrites", [True, False])
def test_without_rewrites_nothing_is_fused(device, rewrites):
    x, w = RANDOM.standard_normal((2, 128, 128), np.float32)
    layer = gg.jit(lambda x: xp.tanh(xp.maximum(x @ w + w[0], 0) * 0.1), device=device, rewrites=rewrites)
    assert_matches(layer(x), np.tanh(np.maximum(wide(x) @ w + w[0], 0) * 0.1), scale=1)
    if device == "gpu" or find_library():
        assert any(" + " in step for step in steps_of(layer, x)) == rewrites
