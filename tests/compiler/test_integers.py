"""Quantised layers on the CPU, against whole-number arithmetic in numpy."""

import functools

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from plan_trials import assert_matches, steps_of
from platforms import needs_onednn

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.onednn.cache import PrimitiveCache
from ggml_py.backends.onednn.library import find_library
from ggml_py.onnx.operators.quantized import quantize_to_range
from ggml_py.testing import strategies as gs

BYTES = st.sampled_from([np.uint8, np.int8])
RANDOM = np.random.default_rng(0)


def levels(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def centred(x, zero):
    return x.astype(np.int32) - zero.astype(np.int32)


def quantized(n, x, dtype):
    limits, whole = np.iinfo(dtype), n.round(x / 4) + 3
    return n.where(whole > int(limits.min), n.minimum(whole, int(limits.max)), int(limits.min)).astype(dtype)


@settings(max_examples=max(120, settings().max_examples), phases=[Phase.generate])
@given(data=st.data(), conv=gs.convolutions() | gs.convolutions(depthwise=True), dtype=BYTES, result=BYTES)
def test_a_convolution_of_bytes(data, conv, dtype, result):
    """Scales that are powers of two leave nothing to round."""
    geometry = {name: getattr(conv, name) for name in ("strides", "dilations", "pads", "groups")}
    x, w = levels(dtype, *conv.input_shape), levels(np.int8, *conv.weight_shape) // data.draw(st.sampled_from([1, 2]))
    zero = dtype(data.draw(st.sampled_from([0, 7, np.iinfo(dtype).min, np.iinfo(dtype).max])))
    scales = np.exp2(-RANDOM.integers(2, 8, (len(w), *[1] * (w.ndim - 1)))).astype(np.float32)
    sums = conv.reference(centred(x, zero), w)

    def layers(x, fed_zero):
        whole, weights = centred(x, fed_zero if is_fed else xp.asarray(zero)), xp.asarray(w).astype(np.int32)
        y = xp.conv(whole.astype(np.float32) * 0.5, weights.astype(np.float32) * scales, **geometry)
        return xp.conv(whole, weights, **geometry), quantized(xp, y, result)

    is_fed = data.draw(st.booleans())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ggml_py.ir.node.SMALL", 1)  # or small weights would be dequantised while tracing
        patch.setattr("ggml_py.compiler.placement.LARGEST_PREPARED", -1)
        actual = gg.jit(layers, device="cpu")(x, zero)
    assert_matches(actual[0], sums, np.int32)
    assert_matches(actual[1], quantized(np, sums * 0.5 * scales[:, 0], result), result)


def alternating(shape, axis, large, small):
    """Along the input channels. Times 255, any two of the large ones overflow 16 bits."""
    is_large = np.indices(shape)[axis] % 2 == 0
    return np.where(is_large, large, small).astype(np.int8)


def of_bytes(layer, w):
    return gg.jit(lambda x: layer(x.astype(np.int32), xp.asarray(w).astype(np.int32)), device="cpu")


NEIGHBOURS = [(127, 1), (-128, 0), (1, 127), (127, -128), (127, 2), (-128, -1), (65, 65)]


@settings(max_examples=max(120, settings().max_examples), phases=[Phase.generate])
@given(conv=gs.convolutions() | gs.convolutions(depthwise=True), neighbours=st.sampled_from(NEIGHBOURS))
def test_large_weights_never_saturate_a_convolution(conv, neighbours):
    geometry = {name: getattr(conv, name) for name in ("strides", "dilations", "pads", "groups")}
    x, w = levels(np.uint8, *conv.input_shape) | 0xF8, alternating(conv.weight_shape, 1, *neighbours)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ggml_py.ir.node.SMALL", 1)
        patch.setattr("ggml_py.compiler.placement.LARGEST_PREPARED", -1)
        actual = of_bytes(functools.partial(xp.conv, **geometry), w)(x)
    np.testing.assert_array_equal(actual, conv.reference(x.astype(np.int32), w))


@needs_onednn
@pytest.mark.parametrize(("large", "small"), NEIGHBOURS)
@pytest.mark.parametrize(("rows", "depth"), [(1, 128), (9, 130), (300, 128), (9, 129)])
def test_large_weights_stay_bytes_if_their_neighbours_are_small(rows, depth, large, small):
    x, w = np.full((rows, depth), 255, np.uint8), alternating((depth, 64), 0, large, small)
    jitted = of_bytes(xp.matmul, w)
    np.testing.assert_array_equal(jitted(x), x.astype(np.int32) @ w)
    fits = find_library().has_vnni or (depth % 2 == 0 and abs(large + small) <= 128)
    assert any(step.startswith("oneDNN byte_matmul") for step in steps_of(jitted, x)) == fits


KERNEL, MATRIX = levels(np.int8, 32, 32, 3, 3) // 2, levels(np.int8, 128, 64) // 2
LAYERS = {
    "conv": (lambda x, w: xp.conv(x, w, pads=[(1, 1)] * 2), KERNEL, (1, 32, 9, 9), (32, 1, 1, 1)),
    "matmul": (lambda x, w: x @ w, MATRIX, (9, 128), (64,)),
}


def dequantized_layer(op, scales_shape=None):
    layer, w, shape, per_output = LAYERS[op]
    scales = np.exp2(-RANDOM.integers(6, 9, scales_shape or per_output)).astype(np.float32)

    def function(x):
        inputs = centred(quantized(xp, x, np.uint8), xp.asarray(np.uint8(3))).astype(np.float32) * 4
        return layer(inputs, xp.asarray(w).astype(np.int32).astype(np.float32) * scales)

    x = RANDOM.standard_normal(shape, np.float32) * 300
    inputs, weights = centred(quantized(np, x, np.uint8), np.uint8(3)) * 4.0, w * scales
    if op == "matmul":
        return gg.jit(function, device="cpu"), x, inputs @ weights
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(inputs, [(0, 0)] * 2 + [(1, 1)] * 2), (3, 3), (2, 3))
    return gg.jit(function, device="cpu"), x, np.einsum("nchwij,fcij->nfhw", windows, weights)


@needs_onednn
@pytest.mark.parametrize(
    ("op", "scales", "fires"),
    [("conv", None, True), ("matmul", None, True), ("conv", (32, 1, 1), False), ("matmul", (128, 1), False)],
)
def test_dequantised_operands_are_multiplied_as_bytes_unless_a_scale_varies_within_a_sum(op, scales, fires):
    jitted, x, expected = dequantized_layer(op, scales)
    assert_matches(jitted(x), expected, scale=np.abs(expected).max())
    assert any(step.startswith(f"oneDNN byte_{op}") for step in steps_of(jitted, x)) == fires


@needs_onednn
@pytest.mark.parametrize("op", LAYERS)
def test_bytes_that_onednn_declines_are_multiplied_as_floats(monkeypatch, op):
    has_kernel = PrimitiveCache.has_fast_kernel
    monkeypatch.setattr(
        PrimitiveCache,
        "has_fast_kernel",
        lambda self, family: "'int8'" not in str(family.descriptor) and has_kernel(self, family),
    )
    jitted, x, expected = dequantized_layer(op)
    assert_matches(jitted(x), expected, scale=np.abs(expected).max())
    assert not any("byte" in step for step in steps_of(jitted, x))


@needs_onednn
def test_a_layer_stays_on_onednn_when_its_chain_cannot():
    kernel = KERNEL.astype(np.float32)
    jitted = gg.jit(lambda x: quantized(xp, xp.conv(x, xp.asarray(kernel)), np.uint8), device="cpu")
    assert any(step.startswith("oneDNN conv") for step in steps_of(jitted, np.ones((1, 32, 9, 9), np.float32)))


@pytest.mark.parametrize(
    "conv",
    [
        # A depth of 1, under a deeper window.
        gs.Convolution((1, 8, 1, 5, 7), (3, 2, 3), (1, 1, 1), (1, 1, 1), ((1, 1), (0, 0), (1, 1)), 8, 32),
        gs.Convolution((1, 1, 1, 2, 3), (3, 3, 3), (3, 1, 1), (1, 1, 1), ((1, 1), (1, 1), (1, 2)), 1, 8),
        # So small that oneDNN prefers an AVX2 kernel to those for AVX-512.
        gs.Convolution((1, 4, 3), (3,), (3,), (1,), ((0, 0),), 4, 16),
        gs.Convolution((2, 3, 3), (3,), (3,), (1,), ((1, 0),), 3, 36),
        # The channels do not fill a last vector.
        gs.Convolution((1, 40, 6, 6), (3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)), 40, 40),
    ],
)
def test_convolutions_that_onednn_has_got_wrong(monkeypatch, conv):
    monkeypatch.setattr("ggml_py.ir.node.SMALL", 1)
    monkeypatch.setattr("ggml_py.compiler.placement.LARGEST_PREPARED", -1)
    geometry = {name: getattr(conv, name) for name in ("strides", "dilations", "pads", "groups")}
    x, w = levels(np.uint8, *conv.input_shape), levels(np.int8, *conv.weight_shape) // 2
    scales = np.exp2(np.arange(len(w)) % 5, dtype=np.float32).reshape(-1, *[1] * (w.ndim - 1))

    def layer(x):
        inputs, weights = (each.astype(np.int32).astype(np.float32) for each in (x, xp.asarray(w)))
        return xp.conv(inputs * 0.5, weights * scales, **geometry)

    assert_matches(gg.jit(layer, device="cpu")(x), conv.reference(x, w) * 0.5 * scales[:, 0], rtol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("extreme", [0, 1e-44, 7, -7, 3e38, -3e38, np.inf, -np.inf, np.nan])
def test_dynamic_quantisation_finds_its_range_in_one_step_with_the_same_results(extreme):
    merged, apart = (gg.jit(quantize_to_range, device="cpu", skip_passes=names) for names in ([], ["byte_range"]))
    noise = RANDOM.standard_normal((3, 40), np.float32)
    for x in (noise, abs(noise) + 1, -abs(noise) - 1, noise * 0, noise * 5e37):
        x = x.copy()
        x[1, 5] = extreme
        np.testing.assert_equal(merged(x), apart(x))
    assert "numpy byte_range" in steps_of(merged, noise) and "numpy reduce" not in steps_of(merged, noise)


def test_a_range_from_two_arrays_is_left_alone():
    def scale(x, y):
        low, high = xp.minimum(xp.min(x), 0), xp.maximum(xp.max(y), 0)
        return xp.where(high == low, 1, (high - low) / 255)

    assert gg.jit(scale, device="cpu")(np.float32([-55, 900]), np.float32([-900, 200])) == 1


def test_unsigned_weights_may_lie_far_from_their_zero_point():
    x, w = levels(np.uint8, 9, 128), levels(np.uint8, 128, 64)
    for zero in map(np.uint8, (0, 1, 100, 128, 255)):
        jitted = gg.jit(
            lambda x, zero=zero: x.astype(np.int32) @ centred(xp.asarray(w), xp.asarray(zero)), device="cpu"
        )
        np.testing.assert_array_equal(jitted(x), x.astype(np.int32) @ centred(w, zero))


@needs_onednn
@pytest.mark.parametrize(("weight", "stays_in_floats"), [(0, True), (1, False)])
def test_a_bias_joins_the_floats_unless_the_sum_might_wrap(weight, stays_in_floats):
    w, bias = MATRIX.copy(), np.arange(64, dtype=np.int32)
    w[:, 5], bias[5] = weight, 2**31 - 100
    jitted = gg.jit(lambda x: (x.astype(np.int32) @ xp.asarray(w).astype(np.int32) + bias).astype("f"), device="cpu")
    assert_matches(jitted(x := levels(np.uint8, 9, 128)), x.astype(np.int32) @ w + bias)
    assert (len(steps_of(jitted, x)) == 1) == stays_in_floats


@needs_onednn
def test_a_residual_block_and_a_pool_stay_in_bytes():
    def dequantized(x):
        return (x.astype(np.int32) - 3).astype(np.float32) * 4

    def block(n, conv, pool, x):
        first = quantized(n, conv(dequantized(x)), np.uint8)
        second = quantized(n, conv(dequantized(first)), np.uint8)
        return quantized(
            n, pool(dequantized(quantized(n, dequantized(second) + dequantized(first), np.uint8))), np.uint8
        )

    def conv(x):
        return xp.conv(x, xp.asarray(KERNEL).astype(np.int32).astype(np.float32) / 1024, pads=[(1, 1)] * 2)

    x = levels(np.uint8, 1, 32, 40, 40)
    geometry = gs.Convolution(x.shape, (3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)), 1, 32)
    jitted = gg.jit(lambda x: block(xp, conv, lambda y: xp.pool(y, "max", (2, 2), strides=(2, 2)), x), device="cpu")
    expected = block(
        np, lambda x: geometry.reference(x, KERNEL / 1024), lambda y: y.reshape(1, 32, 20, 2, 20, 2).max((3, 5)), x
    )
    np.testing.assert_array_equal(jitted(x), expected)
    assert not [step for step in steps_of(jitted, x) if step.startswith("numpy")]


def test_sums_that_a_zero_point_cancels_are_exact_as_floats():
    w, x = RANDOM.integers(30, 64, (4096, 64), np.int8), np.full((8, 4096), 200, np.uint8)
    x[:, :3] += RANDOM.integers(0, 2, (8, 3), np.uint8)
    jitted = gg.jit(lambda x: ((x.astype(np.int32) - 200) @ xp.asarray(w).astype(np.int32)).astype("f"), device="cpu")
    np.testing.assert_array_equal(jitted(x), (x.astype(np.int32) - 200) @ w)
