import numpy as np
import pytest
from hypothesis import find, given
from hypothesis import strategies as st

import ggml_py as gg
from ggml_py import testing


@pytest.mark.parametrize("wanted", [lambda s: s == (), lambda s: len(s) == 6, lambda s: 0 in s])
def test_shapes_reach_the_edges(wanted):
    assert wanted(find(testing.shapes(), wanted))


@given(testing.broadcast_pairs(st.just((2, 1, 3, 0, 4))))
def test_pairs_broadcast_to_the_drawn_shape(pair):
    assert np.broadcast_shapes(*pair) == (2, 1, 3, 0, 4)


@given(testing.arrays(dtype=testing.dtypes(), non_finite=True), st.data())
def test_a_view_holds_the_same_values(values, data):
    np.testing.assert_array_equal(data.draw(testing.views(values)), values, strict=True)


@given(testing.poolings())
def test_every_window_sees_the_input(window):
    seen = window.patches(np.ones(window.input_shape))
    assert seen.shape == window.input_shape[:2] + window.output_sides + window.kernel
    assert seen.size and seen.reshape(-1, np.prod(window.kernel)).any(-1).all()


@pytest.mark.slow
@given(testing.convolutions(), st.data())
def test_the_reference_convolution_is_pytorchs(geometry, data):
    import torch

    x, weights = (data.draw(testing.arrays(s, np.float64)) for s in (geometry.input_shape, geometry.weight_shape))
    padded = torch.tensor(np.pad(x, [(0, 0), (0, 0), *geometry.pads]))
    convolve = getattr(torch, f"conv{len(geometry.kernel)}d")
    expected = convolve(padded, torch.tensor(weights), None, geometry.strides, 0, geometry.dilations, geometry.groups)
    testing.assert_close(geometry.reference(x, weights), expected.numpy(), 1e-12)


@pytest.mark.parametrize("wrong", [np.negative, np.ravel])
def test_a_wrong_operator_fails_the_check(wrong):
    with pytest.raises(AssertionError, match="on cpu"):
        testing.check_operator(gg.Context.abs, wrong, np.ones((2, 3), np.float32))


@given(testing.views(testing.arrays(testing.shapes(1, 4))))
def test_an_operator_is_checked_on_views(device, values):
    testing.check_operator(gg.Context.sqr, np.square, values, devices=[device])


@pytest.mark.parametrize(
    ("view", "strides"),
    [
        (lambda x: x[0, 0, :, :4], (4, 32)),
        (lambda x: x[0, 0].T, (32, 4)),
        (lambda x: x[0, 0, ::-1, 1::2], (8, 32)),
        (lambda x: np.broadcast_to(x[0, 0, 0], (3, 8)), (4, 0)),
        (lambda x: x[..., ::2], (4, 32, 192, 576)),
        (lambda x: np.broadcast_to(x[..., :1], (2, 3, 6, 16)), (4, 512, 3072, 9216)),
    ],
)
def test_strides_reach_the_operator(view, strides):
    values, seen = view(np.arange(288, dtype=np.float32).reshape(2, 3, 6, 8)), []
    testing.check_operator(lambda ctx, x: seen.append(x.nb) or ctx.sqr(x), np.square, values, devices=["cpu"])
    assert seen[0][: len(strides)] == strides
