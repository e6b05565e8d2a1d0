"""NaN and infinity come out of an operator as they do of ONNX Runtime, or else of onnx's reference."""

import contextlib
import itertools

import numpy as np
import pytest
from drawn_models import drawn_models
from node_trials import ML, assert_close, f32, i64, oracle, run, session_of
from onnx.reference import ReferenceEvaluator

import ggml_py as gg
from ggml_py.system import IS_ARM

# Where ONNX leaves the answer open, and its two implementations differ from each other or from IEEE arithmetic.
OPEN = {
    *("MaxPool", "Hardmax", "NonMaxSuppression", "RoiAlign", "MaxRoiPool"),  # whether NaN is the largest
    *("DFT", "STFT", "Resize", "Upsample"),  # whether an infinity is multiplied by a weight of 0
    *("LSTM", "GRU", "RNN", "SVMClassifier"),  # ONNX Runtime clamps NaN to a number
    *("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),  # the range has no end
    *("Range", "Binarizer"),  # ONNX Runtime refuses NaN
    "LRN",  # its running sum carries NaN on to every later channel
}
if IS_ARM:  # where ONNX Runtime gives other answers than on x86
    OPEN |= {"Attention", "MultiHeadAttention", "OneHotEncoder"}


def agrees(actual, reference, feeds):
    with contextlib.suppress(AssertionError):
        assert_close(actual, reference.run(None, feeds), terms=1)
        return True
    return False


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("draws", [1, pytest.param(8, marks=pytest.mark.slow)], ids=["few", "many"])
@pytest.mark.parametrize("family", ["geometry", "microsoft", "movement", "numbers", "sequence_layers", "text_and_ml"])
def test_one_odd_element(device, family, draws):
    random, tried = np.random.default_rng(0), 0
    for model, feeds in drawn_models(draws, [family]):
        x, op = feeds.get("x0"), model.graph.node[0].op_type
        if op in OPEN or x is None or x.dtype != np.float32 or not x.size:
            continue
        session = session_of(model, device)
        try:
            assert_close(session.run(None, feeds), (reference := oracle(model)).run(None, feeds), terms=1)
        except Exception:  # ONNX Runtime lacks the case or rounds too much, so its own test works out what to expect
            continue
        for odd in np.nan, np.inf, -np.inf:
            feeds["x0"] = x.copy()
            feeds["x0"].flat[random.integers(x.size)] = odd
            actual, tried = session.run(None, feeds), tried + 1
            assert agrees(actual, reference, feeds) or agrees(actual, ReferenceEvaluator(model), feeds), (op, odd)
    assert tried


@pytest.mark.parametrize(
    ("window", "stride", "dilation"), [(3, 2, 1), (2, 3, 1), (5, 3, 1), (2, 1, 2), (3, 2, 3), (3, 4, 6)]
)
def test_conv_transpose_keeps_an_infinity_within_its_window(device, window, stride, dilation):
    x, w = f32(np.arange(12)).reshape(1, 1, 3, 4), f32(np.arange(window**2) + 1).reshape(1, 1, window, window)
    x[0, 0, 1, 2] = np.inf
    expected = np.zeros([1, 1, *((size - 1) * stride + (window - 1) * dilation + 1 for size in x.shape[2:])], x.dtype)
    for row, column in itertools.product(range(window), repeat=2):
        places = expected[..., row * dilation :: stride, column * dilation :: stride]
        places[..., :3, :4] += x * w[0, 0, row, column]
    assert_close(run(device, "ConvTranspose", x, w, strides=[stride] * 2, dilations=[dilation] * 2), expected)


def test_antialiasing_keeps_an_infinity_within_its_filter(device):
    x = f32([1, 1, 1, 1, 1, np.inf, 1, 1, 1])
    assert_close(run(device, "Resize", x, None, None, i64([3]), mode="linear", antialias=1), f32([1, np.inf, np.inf]))
    assert_close(run(device, "Resize", x[1:-2], None, None, i64([2]), mode="linear", antialias=1), f32([1, np.inf]))


def test_max_pool_passes_nan_on(device):
    assert_close(run(device, "MaxPool", f32([[[1, np.nan, 2, 3]]]), kernel_shape=[2]), f32([[[np.nan, np.nan, 3]]]))


def test_lrn_keeps_nan_within_its_window(device):
    x = f32([1, np.nan, 1, 1, 1]).reshape(1, 5, 1, 1)
    actual = run(device, "LRN", x, size=3, alpha=3.0, beta=1.0)
    assert_close(actual.ravel(), f32([np.nan, np.nan, np.nan, 1 / 4, 1 / 3]))


def test_nan_is_no_category(device):
    x, expected = f32([np.nan, 1]), f32([[0, 0], [0, 1]])
    assert_close(run(device, "OneHot", x, i64(2), f32([0, 1])), expected)
    assert_close(run(device, "OneHotEncoder", x, cats_int64s=[0, 1], domain=ML, opset=1), expected)


def test_a_constant_zero_keeps_its_sign(device):
    divide = gg.jit(lambda x, by: x / by, device=device)
    assert [divide(f32(1), zero) for zero in (0.0, -0.0)] == [np.inf, -np.inf]
