"""Layers of vision models that the GPU takes in without copies, against numpy in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plan_trials import assert_matches, run, steps_of, wide

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.compiler import pipeline
from ggml_py.ir import reference

RNG = np.random.default_rng(0)
TOLERANCES = {"exact": 2e-5, "fast": 1e-2}


def noise(*shape):
    return RNG.standard_normal(shape, np.float32)


def conv(n, x, w, stride=1, groups=1):
    rank = x.ndim - 2
    pads = tuple((size // 2, size // 2) for size in w.shape[2:])
    if n is xp:
        return xp.conv(x, xp.asarray(w), strides=(stride,) * rank, pads=pads, groups=groups)
    return reference.conv(x, wide(w), strides=(stride,) * rank, dilations=(1,) * rank, pads=pads, groups=groups)


def group_norm(n, x, groups, scale, shift):
    """As PyTorch exports it."""
    rows = n.reshape(x, (x.shape[0], groups, -1))
    rows = xp.normalize(rows) if n is xp else reference.normalize(rows, epsilon=1e-5, centre=True)
    by_group = np.linspace(1, 2, groups, dtype=np.float32)[:, None]
    return n.reshape(rows * by_group + by_group, x.shape) * scale + shift


def doubled(n, x):
    batch, channels, height, width = x.shape
    copies = n.broadcast_to(
        n.reshape(x, (batch, channels, height, 1, width, 1)), (batch, channels, height, 2, width, 2)
    )
    return n.reshape(copies, (batch, channels, 2 * height, 2 * width))


@pytest.fixture(params=TOLERANCES)
def precision(request, monkeypatch):
    monkeypatch.setattr(pipeline, "amplifiers", lambda *_: [])  # so that "fast" reaches every 16-bit kernel
    return request.param


def checked_steps(function, gpu, precision, *arrays):
    jitted = gg.jit(lambda *arguments: function(xp, *arguments), device=gpu, precision=precision)
    expected = function(np, *map(wide, arrays))
    assert_matches(jitted(*arrays), expected, rtol=TOLERANCES[precision], scale=abs(expected).max())
    return [step.split(" + ")[0] for step in steps_of(jitted, *arrays)]


@given(
    data=st.data(),
    batch=st.integers(1, 2),
    channels=st.sampled_from([(8, 1), (12, 4), (6, 6), (32, 2)]),
    image=st.sampled_from([(1, 1), (5, 7), (61, 50), (9000,), (2, 3, 4)]),
    offset=st.sampled_from([0, 30]),
)
def test_group_norm(gpu, data, batch, channels, image, offset):
    (channels, groups), ones = channels, [1] * len(image)
    x, w, scale = noise(batch, 4, *image), noise(channels, 4, *ones), noise(channels, *ones)

    def layers(n, x):
        return group_norm(n, conv(n, x, w) + offset, groups, scale, scale[::-1])

    expected = layers(np, wide(x))
    assert_matches(run(data, gpu, lambda x: layers(xp, x), x), expected, rtol=5e-5, scale=abs(expected).max())


@pytest.mark.parametrize("side", [8, 70])
def test_group_norm_of_a_constant_image_is_its_shift(gpu, side):
    w, shift = np.eye(8, dtype=np.float32)[..., None, None], noise(8, 1, 1)
    norm = gg.jit(lambda x: group_norm(xp, conv(xp, x, w), 1, np.float32(1), shift), device=gpu)
    actual = norm(np.full((1, 8, side, side), 1234.5, np.float32))
    np.testing.assert_allclose(actual, np.broadcast_to(1 + shift, actual.shape), atol=1e-6)


def test_group_norm_between_convolutions_copies_nothing(gpu, precision):
    first, second, scale = noise(32, 4, 1, 1), noise(8, 32, 3, 3), noise(32, 1, 1)

    def layers(n, x):
        return conv(n, n.maximum(group_norm(n, conv(n, x, first), 4, scale, scale), 0), second)

    steps = checked_steps(layers, gpu, precision, noise(1, 4, 48, 48))
    between = steps[steps.index("partial_moments") - 1 :][:5]
    assert [step.split()[0] for step in between] == ["conv", "partial_moments", "whole_moments", "subtract", "conv"]


@pytest.mark.parametrize("norm", ["group", "layer"])
@pytest.mark.parametrize(("offset", "size"), [(0, 1), (3000, 1), (0, 1e-6)])
def test_a_norm_does_not_enlarge_the_rounding_of_its_operand(gpu, norm, offset, size, monkeypatch):
    monkeypatch.setattr(pipeline, "amplifiers", lambda *_: [])
    w, bias = noise(32, 8, 1, 1), np.float32([offset, size]).reshape(2, 1, 1, 1, 1)

    def layers(n, x, bias):
        y = conv(n, x, w) * bias[1] + bias[0]
        rows = n.reshape(y, (1, 4, -1)) if norm == "group" else n.permute_dims(y, (0, 2, 3, 1))
        return xp.normalize(rows, epsilon=1e-20) if n is xp else reference.normalize(rows, epsilon=1e-20, centre=True)

    checked_steps(layers, gpu, "fast", noise(1, 8, 48, 48), bias)


def test_a_dense_block_lies_in_one_buffer(gpu, precision):
    stem, last = noise(16, 4, 1, 1), noise(8, 48, 1, 1)
    weights = [(noise(16 + 8 * at, 1, 1), noise(8, 16 + 8 * at, 1, 1) / 4) for at in range(4)]

    def layers(n, x):
        parts = [conv(n, x, stem)]
        for scale, w in weights:
            parts.append(conv(n, n.maximum(n.concat(parts, axis=1) * scale + scale[::-1], 0), w))
        return conv(n, n.concat(parts, axis=1), last)

    kinds = [step.split()[0] for step in checked_steps(layers, gpu, precision, noise(2, 4, 9, 11))]
    assert kinds[kinds.index("conv") :][:6] == ["conv"] * 6


@pytest.mark.parametrize(("channels", "stride", "side"), [(24, 1, 7), (72, 2, 9), (136, 1, 30)])
def test_a_gate_is_applied_as_the_convolution_loads(gpu, precision, channels, stride, side):
    first, squeeze, last = noise(channels, 4, 1, 1), noise(channels, channels, 1, 1) / 9, noise(20, channels, 1, 1)

    def layers(n, x):
        y = conv(n, x, first)
        return conv(n, y * conv(n, n.mean(y, axis=(2, 3), keepdims=True), squeeze), last, stride)

    steps = checked_steps(layers, gpu, precision, noise(3, 4, side, side) + 1)
    assert "multiply" not in steps and "thin matmul" in steps


@pytest.mark.parametrize("image", [(3, 5), (33, 32)])
def test_a_convolution_of_a_doubled_image(gpu, precision, image):
    first, second, skip = noise(8, 4, 1, 1), noise(12, 8, 3, 3), noise(1, 12, 2 * image[0], 2 * image[1])
    checked_steps(
        lambda n, x: conv(n, doubled(n, conv(n, x, first)), second) + skip, gpu, precision, noise(1, 4, *image)
    )


def test_a_doubled_image_goes_straight_into_its_concatenation(gpu, precision):
    first, second = noise(8, 4, 1, 1), noise(8, 16, 1, 1)

    def layers(n, x):
        y = conv(n, x, first)
        return conv(n, n.concat([doubled(n, conv(n, y, second[:, :8], 2)), y], axis=1), second)

    kinds = [step.split()[0] for step in checked_steps(layers, gpu, precision, noise(1, 4, 12, 12))]
    last = len(kinds) - kinds[::-1].index("conv")
    assert kinds[kinds.index("conv") : last].count("copy") == 1


@pytest.mark.parametrize(
    ("image", "window", "stride"),
    [((37, 41), (3, 3), 1), ((70, 75), (5, 5), 2), ((3001,), (7,), 1), ((9, 12, 14), (3, 1, 3), 1)],
)
def test_depthwise_pixels_share_their_loads(gpu, pretend, precision, image, window, stride):
    pretend(core_count=2)
    first, w = noise(12, 4, *[1] * len(image)), noise(12, 1, *window)

    def layers(n, x):
        return n.maximum(conv(n, conv(n, x, first), w, stride, groups=12), 0)

    assert "depthwise" in checked_steps(layers, gpu, precision, noise(2, 4, *image))


def test_few_filters_over_many_channels(gpu, precision):
    w = noise(3, 32, 3, 3)
    checked_steps(lambda n, x: conv(n, x, w), gpu, precision, noise(2, 32, 19, 23))


@pytest.mark.parametrize(("height", "width", "head"), [(6, 7, 16), (8, 16, 40), (9, 8, 160)])
def test_attention_adds_up_its_bias(gpu, pretend, precision, height, width, head):
    """As SAM's, with a term for a key's row and one for its column."""
    count = height * width

    def layers(n, q, k, v, rows, columns):
        scores = q @ k.mT / head**0.5 + n.reshape(rows + columns, (2, 3, count, count))
        return (xp.softmax(scores) if n is xp else reference.softmax(scores)) @ v

    biases = noise(6, height, width, height, 1), noise(6, height, width, 1, width)
    steps = checked_steps(layers, gpu, precision, *noise(3, 2, 3, count, head), *biases)
    assert "softmax" in steps or "add" not in steps


def normalized(n, x):
    return xp.normalize(x) if n is xp else reference.normalize(x, epsilon=1e-5, centre=True)


MIX, HEAD = noise(32, 16, 1, 1) / 4, noise(32, 32) / 6
# From an image of 65,536 elements or more, whose channels have an offset.
AFTER_AN_OFFSET = {
    "a norm of one pixel": lambda n, y, offset: normalized(n, y[:, :, 0, 0]) @ HEAD,
    "a norm of a pool": lambda n, y, offset: normalized(n, n.max(y, axis=(2, 3))) @ HEAD,
    "taking it away": lambda n, y, offset: conv(
        n, n.max(n.reshape(y, (1, 32, 24, 2, 48)), axis=3) - offset, HEAD[..., None, None]
    ),
}


@pytest.mark.parametrize("case", AFTER_AN_OFFSET)
@pytest.mark.parametrize(("size", "offset"), [(1, 500), (1e-3, 0.5)])
def test_rounding_beside_an_offset_never_shows(gpu, case, size, offset, monkeypatch):
    monkeypatch.setattr(pipeline, "amplifiers", lambda *_: [])

    def layers(n, x, fed):
        shift = offset if case == "taking it away" else fed
        return AFTER_AN_OFFSET[case](n, conv(n, x, MIX * np.float32(size)) + shift, offset)

    checked_steps(layers, gpu, "fast", noise(1, 16, 48, 48), np.float32([offset]))


def test_the_statistics_of_many_channels_keep_float32(gpu, monkeypatch):
    monkeypatch.setattr(pipeline, "amplifiers", lambda *_: [])
    first, last = noise(512, 4, 1, 1) / 100, noise(4, 512, 1, 1)

    def layers(n, x, bias):
        y = conv(n, x, first) + bias
        return conv(n, n.reshape(normalized(n, n.reshape(y, (64, 512, -1))), y.shape), last)

    checked_steps(layers, gpu, "fast", noise(64, 4, 2, 4), noise(512, 1, 1) * 5)


def test_an_instance_norm_does_not_enlarge_the_rounding_of_a_faint_image(gpu, monkeypatch):
    monkeypatch.setattr(pipeline, "amplifiers", lambda *_: [])
    checked_steps(
        lambda n, x: normalized(n, n.reshape(conv(n, x, MIX), (1, 32, -1))),
        gpu,
        "fast",
        noise(1, 16, 24, 24) / 300 + 0.8,
    )
