"""precision="fast" on the CPU. Without bfloat16 instructions, oneDNN declines and every layer falls back."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plan_trials import assert_matches, run, wide

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.plan import probation
from ggml_py.plan.cpu.onednn import layers
from ggml_py.plan.cpu.onednn.library import find_library
from ggml_py.testing import strategies as gs

LIBRARY = find_library()
pytestmark = pytest.mark.skipif(not LIBRARY, reason="oneDNN is turned off")
needs_bfloat16 = pytest.mark.skipif(not (LIBRARY and LIBRARY.has_bfloat16), reason="this CPU has no bfloat16")
UP, DOWN = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32) / 11


@pytest.fixture
def unchecked(monkeypatch):
    """Every layer is tried in bfloat16, and nothing hides a wrong result."""
    monkeypatch.setattr(LIBRARY, "has_bfloat16", True)
    monkeypatch.setattr(layers, "SMALLEST_NARROWED", 2)
    monkeypatch.setattr(probation, "_is_near", lambda *_: True)


def block(n, x):
    return n.maximum(x @ UP + UP[0], 0) @ DOWN + x


def test_products_of_any_length(unchecked):
    jitted = gg.jit(lambda x: block(xp, block(xp, x)), device="cpu", precision="fast")
    for length in (9, 1, 10, 197, 16):
        x = np.random.default_rng(length).standard_normal((2, length, 128), np.float32)
        expected = block(np, block(np, wide(x)))
        assert_matches(jitted(x), expected, rtol=5e-3, scale=np.abs(expected).max())


@given(data=st.data(), conv=gs.convolutions() | gs.convolutions(depthwise=True))
def test_a_convolution_feeds_another(unchecked, data, conv):
    """Small whole numbers lose nothing in bfloat16."""
    geometry = {name: getattr(conv, name) for name in ("strides", "dilations", "pads", "groups")}
    x, w = (np.round(data.draw(gs.arrays(each, low=-1, high=1))) for each in (conv.input_shape, conv.weight_shape))
    mix = np.ones((3, conv.out_channels, *[1] * len(conv.strides)), np.float32)

    def network(x):
        return xp.conv(xp.clip(xp.conv(x, xp.asarray(w), **geometry), 0, 6), xp.asarray(mix))

    expected = np.clip(conv.reference(x, w), 0, 6).sum(1, keepdims=True).repeat(3, 1)
    assert_matches(run(data, "cpu", network, x, precision="fast"), expected)


@needs_bfloat16
def test_a_model_that_amplifies_rounding_goes_back_to_float32():
    jitted = gg.jit(lambda x, shift: (x + shift) @ UP - shift @ UP, device="cpu", precision="fast")
    x = np.random.default_rng(1).standard_normal((64, 128), np.float32)
    expected = wide(x) @ UP
    errors = [np.abs(jitted(x, np.full_like(x, shift)) - expected).max() for shift in (0, 0, 0, 100, 0)]
    assert all(1e-4 < error / np.abs(expected).max() < 1e-2 for error in errors[:3])
    assert max(errors[3:]) < 1e-4 * np.abs(expected).max()


class Fixed:
    def __init__(self, *values):
        self.values, self.calls = values, 0

    def run(self, arguments, atoms):
        self.calls += 1
        return [np.array(value) for value in self.values]


@pytest.mark.parametrize(
    ("narrow", "passes"),
    [(([1.005, np.inf], 3), True), (([1.02, np.inf], 3), False), (([1, np.nan], 3), False), (([1, np.inf], 4), False)],
)
def test_when_results_are_checked_and_what_passes(narrow, passes):
    quick, careful = Fixed(*narrow), Fixed([1, np.inf], 3)
    program = probation.OnProbation(quick, careful)
    for _ in range(20):
        np.testing.assert_equal(program.run([], []), [np.array(each) for each in (quick if passes else careful).values])
    assert (quick.calls, careful.calls) == ((20, 3) if passes else (1, 20))
