"""F32 stays F32: values here overflow F16, or differ by less than it can tell."""

import numpy as np
import pytest

import ggml_py as gg
from ggml_py.testing import Convolution, assert_close, check_operator

RANDOM = np.random.default_rng(0)


def huge(*shape):
    return RANDOM.uniform(-1e6, 1e6, shape).astype(np.float32)


@pytest.mark.parametrize("side", [20, 64, 130])
def test_product(device, side):
    inputs = huge(2, side, 64), huge(2, side, 64)
    check_operator(gg.Context.mul_mat, lambda a, b: b @ a.mT, *inputs, devices=[device], tolerance=1e-6)


def test_product_of_permuted_views(device):
    def build(ctx, a, b):
        return ctx.mul_mat(ctx.permute(a, 0, 2, 1, 3), ctx.permute(b, 0, 2, 1, 3))

    inputs = huge(20, 3, 16), huge(12, 3, 16)
    check_operator(build, lambda a, b: np.einsum("mhk,nhk->hnm", a, b), *inputs, devices=[device], tolerance=1e-6)


@pytest.mark.parametrize("name", ["conv_2d", "conv_2d_direct"])
def test_convolution(device, name):
    geometry = Convolution((2, 8, 6, 6), (3, 3), (1, 1), (1, 1), ((1, 1),) * 2, groups=1, out_channels=4)

    def build(ctx, image, kernel):
        return getattr(ctx, name)(kernel, image, 1, 1, 1, 1, 1, 1)

    inputs = huge(*geometry.input_shape), huge(*geometry.weight_shape)
    check_operator(build, geometry.reference, *inputs, devices=[device], tolerance=1e-6)


def test_attention(device):
    def reference(q, k, v):
        weights = np.exp(1e-13 * q @ k.mT)
        return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1)

    def build(ctx, q, k, v):
        return ctx.flash_attn_ext(q, k, v, None, 1e-13, 0, 0)

    check_operator(build, reference, *huge(3, 2, 9, 16), devices=[device], tolerance=1e-5)


def test_norm_of_rows_with_a_large_mean(device):
    # Whole numbers in pairs about 4096, so that F32 finds their mean exactly.
    half = RANDOM.integers(1, 4, (3, 32))
    x = (4096 + np.concatenate([half, -half], -1)).astype(np.float32)
    reference = (x - 4096) / x.std(-1, keepdims=True, dtype=np.float64)
    check_operator(lambda ctx, x: ctx.norm(x, 0), lambda _: reference, x, devices=[device], tolerance=1e-6)


def test_gelu_at_its_extremes(device):
    x = np.array([-1e30, -25, -3, 0, 3, 25, 1e30], np.float32)
    ctx = gg.Context()
    expected = [0, 0, -0.003637392, 0, 2.996362608, 25, 1e30]
    np.testing.assert_allclose(gg.Backend(device).evaluate(ctx.gelu(ctx.tensor(x))), expected, rtol=1e-6, atol=1e-6)


def test_less_can_be_asked_for_a_graph_or_a_node(gpu):
    a, b = RANDOM.uniform(1, 2, (2, 20, 64)).astype(np.float32)
    expected, ctx, backend = b.astype(np.float64) @ a.T, gg.Context(), gg.Backend(gpu)
    exact, relaxed = (ctx.mul_mat(ctx.tensor(a), ctx.tensor(b)) for _ in range(2))
    ctx.prec_set_src(relaxed, gg.Prec.F16, 1)
    for rounded in (backend.evaluate(exact, precision="fast"), backend.evaluate(relaxed)):
        assert_close(rounded, expected, 1e-2)
        assert np.abs(rounded / expected - 1).max() > 1e-5
    assert_close(backend.evaluate(exact), expected, 1e-6)
