"""precision="fast" keeps the layers before an amplifier in float32, and only those."""

import numpy as np
import onnx
import pytest

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.cpu import CpuTarget
from ggml_py.compiler import gains, pipeline, precision
from ggml_py.ir.node import ancestors

RNG = np.random.default_rng(0)
A, B, C = RNG.standard_normal((3, 128, 128), np.float32) / 11
X = RNG.standard_normal((64, 128), np.float32)
ONE_LARGE = np.float32([6] + [1] * 127)
PIXELWISE, DEPTHWISE = A[..., None], RNG.standard_normal((128, 1, 3), np.float32) / 2


def normed(n, x):
    centred = x - n.mean(x, axis=-1, keepdims=True)
    return centred / n.sqrt(n.mean(centred * centred, axis=-1, keepdims=True) + 1e-5)


def softmax(n, x):
    if n is xp:
        return xp.softmax(x)
    return (powers := np.exp(x - x.max(-1, keepdims=True))) / powers.sum(-1, keepdims=True)


def attended(n, x, sharpness):
    return softmax(n, (x @ A * sharpness) @ (x @ B).mT / 11) @ x


def leaky(n, x):
    return n.where(x < 0, x * 0.1, x)


def of_unit_length(n, x):
    return x / n.maximum(n.sqrt(n.sum(x * x, axis=-1, keepdims=True)), 1e-12)


def convolved(n, x, weights):
    """Along the rows, with columns for channels."""
    groups, taps = x.shape[1] // weights.shape[1], weights.shape[2]
    if n is xp:
        return xp.conv(x.mT[None], xp.asarray(weights), groups=groups)[0].mT
    dense = weights if groups == 1 else np.eye(128)[..., None] * weights
    return sum(x[tap : len(x) - taps + 1 + tap] @ dense[..., tap].T for tap in range(taps))


# With the number of layers that may round.
CASES = {
    "plain layers": (lambda n, x: n.maximum(x @ A + A[0], 0) @ B + x, 2),
    "a leaky ReLU": (lambda n, x: leaky(n, x @ A) @ B, 2),
    "soft attention": (lambda n, x: attended(n, x, 1) @ C, 4),
    "an embedding of length 1": (lambda n, x: of_unit_length(n, x @ A), 1),
    "a convolution": (lambda n, x: n.maximum(convolved(n, x, PIXELWISE), 0) @ B, 2),
    "an outlier neuron": (lambda n, x: n.tanh(normed(n, x @ C) @ (A * ONE_LARGE)) @ B, 1),
    "a large scale after a norm": (lambda n, x: n.tanh(normed(n, x @ C) * 30 @ A) @ B, 1),
    "a large scale after a layer": (lambda n, x: n.tanh(x @ A * 30) @ B, 1),
    "a large gate": (lambda n, x: (n.tanh(x @ A) * (x @ (C * 30))) @ B, 1),
    "sharp attention": (lambda n, x: attended(n, x, 30) @ C, 1),
    "a filter bank": (lambda n, x: convolved(n, (x @ A)[:, :1], DEPTHWISE) @ B, 1),
    "edge filters": (lambda n, x: convolved(n, x @ A, DEPTHWISE - DEPTHWISE.mean(-1, keepdims=True)) @ B, 1),
    "dense edge filters": (lambda n, x: convolved(n, x @ A, PIXELWISE * np.float32([1, -1])) @ B, 1),
    "a logarithm": (lambda n, x: n.log(abs(x @ A) + 0.01) @ B, 1),
    "a quotient": (lambda n, x: (x / (abs(x @ A) + 0.01)) @ B, 1),
    "a threshold": (lambda n, x: n.where(x @ A < 0, x, -x) @ B, 1),
    "a rounding": (lambda n, x: n.ceil(x @ A) @ B, 1),
    "a difference": (lambda n, x: (x + 30) @ A - (x * 0 + 30) @ A, 0),
    "an offset that a bias takes away": (lambda n, x: (x + 30) @ A - 30 * A.sum(0), 0),
    "large logits": (lambda n, x: normed(n, x @ A) @ (B * 200), 0),
    "two logits": (lambda n, x: n.maximum(x @ A, 0) @ B[:, :2], 0),
    "probabilities": (lambda n, x: softmax(n, x @ A), 0),
}


@pytest.fixture
def narrow_layers(monkeypatch):
    """Those of each plan that is made. A CPU without bfloat16 still decides as if it had it."""
    found = []

    def amplifiers(nodes, *arguments):
        wide = ancestors(result := precision.amplifiers(nodes, *arguments))
        found.append([node for node in nodes if node.op in precision.LAYERS and node not in wide])
        return result

    monkeypatch.setattr(pipeline, "amplifiers", amplifiers)
    monkeypatch.setattr(CpuTarget, "half_roundoff", lambda _: precision.BFLOAT16_ROUNDOFF)
    return found


@pytest.mark.parametrize("case", CASES)
def test_only_layers_after_the_last_amplifier_round(device, narrow_layers, case):
    function, count = CASES[case]
    actual = gg.jit(lambda x: function(xp, xp.tanh(x)), device=device, precision="fast")(X)
    expected = function(np, np.tanh(X.astype(float)))
    assert [len(each) for each in narrow_layers] == [count]
    assert abs(actual - expected).max() <= (1e-2 if count else 1e-4) * abs(expected).max()


EDGES = A - A.mean(0)
# With their input, and the number of layers that may round.
RAW_CASES = {
    "one layer": (lambda n, x: n.maximum(x @ A, 0), X, 1),
    "low contrast": (lambda n, x: n.maximum(x @ EDGES, 0) @ B, 0.8 + X / 100, 1),
    "hazy bytes": (lambda n, x: n.maximum(x / 255 @ EDGES, 0) @ B, np.uint8(200 + 2 * X), 1),
    "an offset that a norm takes away": (lambda n, x: normed(n, x @ (A + 0.5)), X + 3, 0),
    "opposite products": (lambda n, x: x @ A + x @ (B / 200 - A), X, 0),
    "pixels that saturate": (lambda n, x: n.tanh(n.maximum(x @ A, 0) @ C) @ B, abs(X) * 100, 1),
    "attention on large values": (lambda n, x: attended(n, x, 1) @ C, X * 5, 1),
    "a norm first": (lambda n, x: n.tanh(normed(n, x) @ A) @ B, X * 100 + 300, 2),
}


@pytest.mark.parametrize("case", RAW_CASES)
def test_an_argument_may_have_any_size_and_offset(device, narrow_layers, case):
    function, x, count = RAW_CASES[case]
    actual, expected = (
        gg.jit(lambda x: function(xp, x), device=device, precision="fast")(x),
        function(np, x.astype(float)),
    )
    assert [len(each) for each in narrow_layers] == [count]
    assert abs(actual - expected).max() <= 1e-2 * abs(expected).max()


def test_arguments_below_the_range_of_float16(device):
    layers = gg.jit(lambda x: xp.maximum(x @ A, 0) @ B, device=device, precision="fast")
    for size in (1, 1e-3, 1e-6, 1e-9, 0, 1):
        expected = np.maximum(X.astype(float) * size @ A, 0) @ B
        assert abs(layers(X * np.float32(size)) - expected).max() <= 1e-2 * abs(expected).max()


def test_what_a_wide_layer_reads_is_not_stored_in_16_bits(device):
    def both(x):
        shared = x + 0.5
        return shared @ A, shared @ B[:, :2]

    _, logits = gg.jit(both, device=device, precision="fast")(X)
    np.testing.assert_allclose(logits, (X.astype(float) + 0.5) @ B[:, :2], atol=1e-5)


def test_bfloat16_is_left_to_the_last_layers_of_a_deep_network(device, narrow_layers):
    def deep(n, x):
        for _ in range(60):
            x = normed(n, x + x @ A / 8)
        return x

    actual, expected = gg.jit(lambda x: deep(xp, x), device=device, precision="fast")(X), deep(np, X.astype(float))
    assert len(narrow_layers[0]) == (40 if device == "cpu" else 59)
    assert abs(actual - expected).max() <= 1e-2 * abs(expected).max()


def test_only_the_last_depthwise_layers_round(device, narrow_layers):
    def deep(n, x):
        for _ in range(12):
            x = x[1:-1] + convolved(n, x, DEPTHWISE / 8)
        return x

    actual, expected = gg.jit(lambda x: deep(xp, x), device=device, precision="fast")(X), deep(np, X.astype(float))
    assert len(narrow_layers[0]) == (0 if device == "cpu" else 8)
    assert abs(actual - expected).max() <= 1e-2 * abs(expected).max()


@pytest.mark.parametrize("case", ["gate", "attention"])
def test_a_run_that_saturates_is_repeated_in_float32(device, case):
    def layers(n, x):
        hidden = x @ A @ B
        return (attended(n, hidden, 1) if case == "attention" else x / (1 + np.exp(-hidden))) @ C

    def gated(x):
        return (x * xp.sigmoid(x @ A @ B)) @ C

    jitted = gg.jit(gated if case == "gate" else lambda x: layers(xp, x), device=device, precision="fast")
    for size in (1, 8 if case == "attention" else 100, 1):
        expected = layers(np, X.astype(float) * size)
        assert abs(jitted(X * size) - expected).max() <= 1e-2 * abs(expected).max()


def test_attention_stays_watched_beside_one_that_is_wide(gpu):
    def both(x, other):
        return attended(xp, xp.maximum(x @ C, 0), 1) @ C, xp.exp(attended(xp, normed(xp, other), 1))

    x = X[:32] * 30
    actual, expected = (
        gg.jit(both, device=gpu, precision="fast")(x, X)[0],
        attended(np, np.maximum(x.astype(float) @ C, 0), 1) @ C,
    )
    assert abs(actual - expected).max() <= 2e-3 * abs(expected).max()


def test_a_later_trace_does_not_read_the_weights_again(narrow_layers, monkeypatch):
    first, second = xp.asarray(A), xp.asarray(B)
    jitted = gg.jit(lambda x: xp.tanh(xp.tanh(x) @ first) @ second, device="cpu", precision="fast")
    jitted(X)
    monkeypatch.setattr(gains, "constant_value", None)
    jitted(X[:40])
    assert [len(each) for each in narrow_layers] == [2, 2]


@pytest.mark.parametrize("tail", ["TopK", "Loop"])
def test_values_that_another_plan_goes_on_from_are_wide(device, tail):
    text = {
        "TopK": "at = NonZero(x) n = Shape<start = 1>(at) k = Min(n, most) y, unused = TopK(h, k)",
        "Loop": """y = Loop(most, , x) <body = b(int64 i, bool go, float[64, 128] s) => (bool on, float[64, 128] t) {
            on = Identity(go) t = MatMul(x, a) }>""",
    }[tail]
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 18]>
        g(float[64, 128] x) => (float[64, 128] y) <int64[1] most = {{128}}> {{ h = MatMul(x, a) {text} }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(A, "a"))
    (actual,) = gg.InferenceSession(model.SerializeToString(), device=device, precision="fast").run(None, {"x": X})
    expected = X.astype(float) @ A
    np.testing.assert_allclose(actual, -np.sort(-expected) if tail == "TopK" else expected, atol=1e-4)
