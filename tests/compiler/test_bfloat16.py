"""precision="fast" on the CPU. Without bfloat16 instructions, oneDNN declines and every layer falls back."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plan_trials import assert_matches, run, wide
from platforms import needs_onednn

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.onednn import layers
from ggml_py.backends.onednn.library import find_library
from ggml_py.compiler import pipeline
from ggml_py.testing import strategies as gs

LIBRARY = find_library()
pytestmark = needs_onednn
UP, DOWN = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32) / 11


@pytest.fixture
def all_narrow(monkeypatch):
    """Every layer is tried in bfloat16."""
    monkeypatch.setattr(LIBRARY, "has_bfloat16", True)
    monkeypatch.setattr(layers, "SMALLEST_HALVED", 2)
    monkeypatch.setattr(pipeline, "amplifiers", lambda *_: [])


def block(n, x):
    return n.maximum(x @ UP + UP[0], 0) @ DOWN + x


def test_products_of_any_length(all_narrow):
    jitted = gg.jit(lambda x: block(xp, block(xp, x)), device="cpu", precision="fast")
    for length in (9, 1, 10, 197, 16):
        x = np.random.default_rng(length).standard_normal((2, length, 128), np.float32)
        expected = block(np, block(np, wide(x)))
        assert_matches(jitted(x), expected, rtol=5e-3, scale=np.abs(expected).max())


@given(data=st.data(), conv=gs.convolutions() | gs.convolutions(depthwise=True))
def test_a_convolution_feeds_another(all_narrow, data, conv):
    """Small whole numbers lose nothing in bfloat16."""
    geometry = {name: getattr(conv, name) for name in ("strides", "dilations", "pads", "groups")}
    x, w = (np.round(data.draw(gs.arrays(each, low=-1, high=1))) for each in (conv.input_shape, conv.weight_shape))
    mix = np.ones((3, conv.out_channels, *[1] * len(conv.strides)), np.float32)

    def network(x):
        return xp.conv(xp.clip(xp.conv(x, xp.asarray(w), **geometry), 0, 6), xp.asarray(mix))

    expected = np.clip(conv.reference(x, w), 0, 6).sum(1, keepdims=True).repeat(3, 1)
    assert_matches(run(data, "cpu", network, x, precision="fast"), expected)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(("channels", "groups"), [(48, 48), (3, 1), (48, 1)])
def test_nan_and_infinity_reach_only_the_windows_that_hold_them(all_narrow, channels, groups, value):
    conv = gs.Convolution((1, channels, 5, 21), (4, 7), (3, 1), (1, 1), ((2, 1), (6, 5)), groups, 384)
    x, w = np.ones(conv.input_shape, np.float32), np.ones(conv.weight_shape, np.float32)
    geometry = {"strides": conv.strides, "pads": conv.pads, "groups": groups}
    jitted = gg.jit(lambda x: xp.conv(x, xp.asarray(w), **geometry), device="cpu", precision="fast")
    x[0, 0, 2, 9] = value
    assert_matches(jitted(x), conv.reference(x, w))


@pytest.mark.parametrize("groups", [1, 4])
def test_a_window_that_is_deeper_than_its_input(all_narrow, groups):
    conv = gs.Convolution((2, groups, 1, 4, 6), (3, 2, 3), (1, 1, 1), (1, 1, 1), ((1, 1), (0, 0), (1, 1)), groups, 16)
    random = np.random.default_rng(0)
    x, w = (random.integers(-9, 9, shape).astype(np.float32) for shape in (conv.input_shape, conv.weight_shape))
    jitted = gg.jit(lambda x: xp.conv(x, xp.asarray(w), pads=conv.pads, groups=groups), device="cpu", precision="fast")
    assert_matches(jitted(x), conv.reference(x, w))
