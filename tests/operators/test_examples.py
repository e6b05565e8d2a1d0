"""Worked examples: the basic layers, vectors in Gather, and inputs that are absent rather than zero."""

import numpy as np
import onnx.parser
import pytest
from node_trials import assert_close, f32, i64, run, session_of

ONE_TO_NINE = f32(range(1, 10)).reshape(1, 1, 3, 3)


@pytest.mark.parametrize(
    ("channels", "length", "filters", "bias", "stride", "pad"),
    [
        (2, 6, 3, None, 1, 0),
        (2, 6, 3, f32([10, 20, 30]), 1, 0),
        (2, 8, 2, f32([1, -1]), 2, 1),
        (80, 8, 16, f32(np.linspace(-1, 1, 16)), 1, 0),
    ],
    ids=["no bias", "a bias per channel", "stride and padding", "80 mel bands"],
)
def test_conv_over_one_axis(device, channels, length, filters, bias, stride, pad):
    random = np.random.default_rng(0)
    x, w = f32(random.normal(size=(1, channels, length))), f32(random.normal(size=(filters, channels, 3)))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (pad, pad)]), 3, 2)[:, :, ::stride]
    expected = np.einsum("ncok,fck->nfo", windows, w, dtype=float) + (0 if bias is None else bias[:, None])
    y = run(device, "Conv", x, w, bias, kernel_shape=[3], strides=[stride], pads=[pad, pad], dilations=[1])
    assert_close(y, f32(expected))


@pytest.mark.parametrize(("bias", "sums"), [(None, [[12, 16], [24, 28]]), (f32([10]), [[22, 26], [34, 38]])])
def test_conv_over_two_axes(device, bias, sums):
    assert_close(run(device, "Conv", ONE_TO_NINE, np.ones((1, 1, 2, 2), np.float32), bias), f32([[sums]]))


def test_matmul(device):
    a, b = f32([[1, 2, 3], [4, 5, 6]]), f32([[1, 2], [3, 4], [5, 6]])
    assert_close(run(device, "MatMul", a, b, fed=lambda _: True), f32([[22, 28], [49, 64]]))


def test_layer_normalization_of_a_vector(device):
    y = run(device, "LayerNormalization", f32([1, 2, 3, 4]), f32([1] * 4), f32([0] * 4))
    assert_close(y, f32([-1.5, -0.5, 0.5, 1.5]) / (1.25 + 1e-5) ** 0.5)


@pytest.mark.parametrize(
    ("shape", "scale", "bias", "expected"),
    [((2, 4), [1] * 4, [0] * 4, range(1, 9)), ((1, 2, 2, 2), [2, 1], [1, 0], [3, 5, 7, 9, 5, 6, 7, 8])],
)
def test_batch_normalization_works_by_channel(device, shape, scale, bias, expected):
    statistics = f32([0] * shape[1]), f32([1] * shape[1])
    y = run(device, "BatchNormalization", f32(range(1, 9)).reshape(shape), f32(scale), f32(bias), *statistics)
    assert_close(y, f32(expected).reshape(shape))


@pytest.mark.parametrize(
    ("table", "indices", "expected"),
    [
        (np.arange(1, 13).reshape(4, 3) / 10, [0, 2], [[0.1, 0.2, 0.3], [0.7, 0.8, 0.9]]),
        ([10, 20, 30, 40, 50], [4, 0, 2], [50, 10, 30]),
        ([1.5, 2.5, 3.5, 4.5], [2], [3.5]),
        ([7, 8, 9], [2], [9]),
        ([100, 200, 300], [2, 2, 0, 1], [300, 300, 100, 200]),
    ],
)
def test_gather_from_a_constant(device, table, indices, expected):
    assert_close(run(device, "Gather", f32(table), i64(indices), fed=lambda position: position == 1), f32(expected))


def test_squeeze_keeps_the_other_axis_of_size_one(device):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 11]>
        g (int64[1,1] index) => (float[1] y) <float[3] table = {11, 22, 33}> {
            vector = Squeeze<axes=[1]>(index)
            y = Gather(table, vector)
        }""")
    assert_close(session_of(model, device).run(None, {"index": i64([[1]])}), [f32([22])])


@pytest.mark.parametrize(("threshold", "selected"), [(None, [[0, 0, 0], [0, 0, 1]]), (f32([0]), [[0, 0, 0]])])
def test_a_box_that_scores_zero_needs_no_threshold(device, threshold, selected):
    boxes, scores = f32([[[0, 0, 10, 10], [100, 100, 110, 110]]]), f32([[[0.9, 0]]])
    for fed in (lambda _: False), (lambda _: True):
        rows = run(device, "NonMaxSuppression", boxes, scores, i64([10]), f32([0.5]), threshold, opset=11, fed=fed)
        assert_close(rows, i64(selected))


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(None, None, [-2, -0.5, 0, 0.5, 2]), (f32([0]), None, [0, 0, 0, 0.5, 2]), (None, f32([0]), [-2, -0.5, 0, 0, 0])],
)
def test_an_absent_bound_clips_nothing(device, low, high, expected):
    assert_close(run(device, "Clip", f32([[-2, -0.5, 0, 0.5, 2]]), low, high, opset=13), f32([expected]))


@pytest.mark.parametrize(("steps", "expected"), [(None, [3, 4, 5, 6, 7, 8]), (i64([2]), [3, 5, 7])])
def test_an_absent_step_is_one(device, steps, expected):
    y = run(device, "Slice", f32([range(1, 11)]), i64([2]), i64([8]), i64([1]), steps, opset=13)
    assert_close(y, f32([expected]))


@pytest.mark.parametrize("value", [None, f32([0])])
@pytest.mark.parametrize(
    ("pads", "expected"),
    [([0, 1, 0, 1], [0, 1, 2, 3, 0]), ([0, 0, 0, 2], [1, 2, 3, 0, 0]), ([0, 2, 0, 0], [0, 0, 1, 2, 3])],
)
def test_zeros_pad_each_end_by_its_own_amount(device, value, pads, expected):
    assert_close(run(device, "Pad", f32([[1, 2, 3]]), i64(pads), value, opset=13), f32([expected]))


def test_attention_whose_scores_are_divided_by_a_computed_value(device):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[2,2] x, float by) => (float[2,2] y) {
            scores = MatMul(x, x)
            scaled = Div(scores, by)
            weights = Softmax(scaled)
            y = MatMul(weights, x)
        }""")
    (y,) = session_of(model, device).run(None, {"x": f32(np.eye(2)), "by": f32(1 / np.log(3))})
    assert_close(y, f32([[0.75, 0.25], [0.25, 0.75]]))


def test_patterns_are_re2s_and_never_backtrack():
    texts = np.array(["a" * 100 + "!", "aaa", "É", "1"], object)
    for pattern, expected in ("(a+)+", [0, 1, 0, 0]), ("(?i)é|[[:digit:]]", [0, 0, 1, 1]), (r"\p{L}+", [0, 1, 1, 0]):
        assert_close(run("cpu", "RegexFullMatch", texts, pattern=pattern), np.array(expected, bool))
