"""Exact products keep float32's range for each element, however large its neighbours are."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plan_trials import run, steps_of, wide

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.vulkan import tilings
from ggml_py.backends.vulkan.device import gpu_for
from ggml_py.compiler.modes import Retry
from ggml_py.testing import strategies as gs

FEW = settings(max_examples=max(settings().max_examples // 3, 8))
SIDES = st.sampled_from([17, 40, 64, 130])


@pytest.fixture(scope="module", autouse=True)
def splitting(device):
    """Split arithmetic wherever the device can, even if it would choose not to."""
    with pytest.MonkeyPatch.context() as patch:
        if device == "gpu" and (gpu := gpu_for(gg.find_device(device))).limits.matrix:
            patch.setattr(gpu, "limits", gpu.limits._replace(splits=True))
            patch.setattr(tilings, "SMALLEST_SPLIT_WORK", 0)
        yield


@pytest.fixture
def repeats(monkeypatch):
    """Gets an entry for each run that the GPU's kernels gave up on."""
    seen, init = [], Retry.__init__
    monkeypatch.setattr(Retry, "__init__", lambda retry, mode: seen.append(mode) or init(retry, mode))
    return seen


def assert_each_is_close(actual, expected, size):
    """`size` is the sum of each element's terms without their signs, which bounds float32's own error."""
    assert actual.shape == expected.shape
    assert (abs(actual - expected) <= 5e-5 * size + 1e-37).all(), np.nanmax(abs(actual - expected) / size)


def uneven(data, shape):
    """Values far smaller than the rest, in rows, in columns or scattered, and perhaps mostly zeros."""
    random = np.random.default_rng(data.draw(st.integers(0, 1 << 30)))
    values = random.standard_normal(shape) * (random.random(shape) < data.draw(st.sampled_from([1, 1, 0.1])))
    pattern = [data.draw(st.sampled_from([1, side])) for side in shape]
    is_small = random.random(pattern) < data.draw(st.sampled_from([0, 0.02, 0.5, 0.98]))
    return np.float32(values * np.where(is_small, 10 ** random.uniform(-14, -3, pattern), 1))


@FEW
@given(data=st.data(), batch=st.sampled_from([(), (2,)]), m=SIDES, k=SIDES | st.just(600), n=SIDES)
def test_matmul(device, data, batch, m, k, n):
    a, b, bias = (uneven(data, shape) for shape in ((2, m, k), (*batch, k, n), (n,)))
    actual = run(data, device, lambda a, b, bias: a @ b + bias, a, b, bias, weights=[0, 1, 2])
    assert_each_is_close(actual, wide(a) @ b + bias, abs(wide(a)) @ abs(b) + abs(bias))


@FEW
@given(data=st.data(), groups=st.sampled_from([1, 2]), stride=st.sampled_from([1, 2]))
def test_conv(device, data, groups, stride):
    conv = gs.Convolution((2, 8, 9, 11), (3, 3), (stride, 1), (1, 1), ((1, 1), (2, 0)), groups, 24)
    x, w = uneven(data, conv.input_shape), uneven(data, conv.weight_shape)
    geometry = {name: getattr(conv, name) for name in ("strides", "pads", "groups")}
    actual = run(data, device, lambda x, w: xp.conv(x, w, **geometry), x, w, weights=[1])
    assert_each_is_close(actual, conv.reference(x, w), conv.reference(abs(x), abs(w)))


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@FEW
@given(data=st.data(), queries=SIDES, keys=SIDES, head=st.sampled_from([12, 16, 40]), spread=st.sampled_from([1, 30]))
def test_attention(device, data, queries, keys, head, spread):
    q, k, v = (uneven(data, (2, length, head)) for length in (queries, keys, keys))
    mask = np.float32(np.random.default_rng(0).uniform(-spread, spread, (queries, keys)))
    weights = softmax(wide(q) @ k.mT / head**0.5 + mask)
    assert_each_is_close(run(data, device, xp.attention, q, k, v, mask), weights @ v, weights @ abs(v))


def test_attention_whose_scale_magnifies_tiny_scores(device):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 40, 16), np.float32)
    q *= 1e-10
    weights = softmax(wide(q) @ k.mT * 1e10)
    actual = gg.jit(lambda q, k, v: xp.attention(q, k, v, scale=1e10), device=device)(q, k, v)
    assert_each_is_close(actual, weights @ v, weights @ abs(v))


def test_sparse_weights_cost_no_repeat(device, repeats):
    x = np.maximum(np.random.default_rng(0).standard_normal((70, 64), np.float32), 0)
    assert np.array_equal(gg.jit(lambda x: x @ np.eye(64, dtype=np.float32)[::-1], device=device)(x), x[:, ::-1])
    assert not repeats


@pytest.mark.parametrize("weights_are", ["constant", "an input"])
def test_the_quiet_bands_of_a_filter_bank(device, weights_are):
    power = np.float32(np.random.default_rng(0).random((100, 257)) * np.logspace(2, -13, 257))
    bands = np.float32(np.maximum(0, 1 - abs(np.arange(257)[:, None] / 4 - np.arange(64))))
    function = gg.jit(lambda power, given: xp.log(power @ (bands if given is None else given)), device=device)
    actual = function(power, bands if weights_are == "an input" else None)
    np.testing.assert_allclose(actual, np.log(wide(power) @ bands), atol=5e-5)


@pytest.mark.parametrize("size", [1e-3, 1e-5, 2e-6])
def test_small_terms_that_cancel(device, size):
    noise, w = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
    x, w = size * (1 + noise / 100), w - w.mean(0)
    expected = wide(x) @ w
    assert abs(gg.jit(lambda x: x @ w, device=device)(x) - expected).max() < 1e-4 * abs(expected).max()


def test_the_logarithm_of_summed_probabilities(device):
    logits = 12 * np.random.default_rng(0).standard_normal((64, 256), np.float32)
    classes = np.float32(np.arange(256)[:, None] // 4 == np.arange(64))
    actual = gg.jit(lambda x: xp.log(xp.softmax(x, axis=-1) @ classes), device=device)(logits)
    np.testing.assert_allclose(actual, np.log(softmax(wide(logits)) @ classes), atol=5e-5)


@pytest.mark.parametrize("weights_are", ["constant", "an input"])
def test_a_few_small_sums_are_repaired_in_place(device, repeats, weights_are):
    x = np.random.default_rng(0).standard_normal((70, 64), np.float32)
    x[3, 5], x[69, 63], x[20] = 1.2345e-9, -3.21e-20, 0
    padded, w = np.pad(x, ((0, 0), (0, 64))), np.float32([*np.eye(64), *np.ones((64, 64)) / 64])
    function, arrays = (xp.matmul, (padded, w)) if weights_are == "an input" else (lambda x: x @ w, (padded,))
    function = gg.jit(function, device=device)
    assert_each_is_close(function(*arrays), x, abs(x))
    assert not repeats
    if device == "gpu" and gpu_for(gg.find_device(device)).limits.matrix:
        assert any("split" in step for step in steps_of(function, *arrays))


def test_a_small_result_of_attention_is_repaired_in_place(device, repeats):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 40, 16), np.float32)
    v[1, 0, 13], v[0, :, 2] = 1.2345e-12, 0
    mask = np.float32(np.triu(np.full((40, 40), -np.inf), 1))
    weights = softmax(wide(q) @ k.mT / 4 + mask)
    assert_each_is_close(gg.jit(xp.attention, device=device)(q, k, v, mask), weights @ v, weights @ abs(v))
    assert not repeats


def test_what_trained_layers_have_costs_no_repeat(device, repeats):
    """Dead and pruned filters, padding rows, and faint activations under a bias."""
    random = np.random.default_rng(0)
    x, w = random.standard_normal((2, 128, 128), np.float32)
    x[100:], w[:, :20], w[:, 20:30] = 0, w[:, :20] * 1e-12, 0
    assert_each_is_close(gg.jit(lambda x: x @ w, device=device)(x), wide(x) @ w, abs(wide(x)) @ abs(w))
    x, bias = x * np.float32(1e-9), np.float32(random.uniform(1, 2, 128))
    assert_each_is_close(gg.jit(lambda x: x @ w + bias, device=device)(x), wide(x) @ w + bias, bias)
    assert not repeats


def test_attention_keeps_a_scale_that_its_operands_need(device):
    x = np.random.default_rng(0).standard_normal((40, 16), np.float32)
    powers = np.exp(x.astype(float) @ x.T - (x @ x.T).max(-1, keepdims=True))
    actual = gg.jit(lambda big, v: xp.softmax((big * 1e-20) @ (big * 1e-20).mT) @ v, device=device)(x * 1e20, x)
    np.testing.assert_allclose(actual, powers / powers.sum(-1, keepdims=True) @ x, atol=1e-4)
