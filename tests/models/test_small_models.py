"""Whole models with random weights, just large enough for a real GPU's tiles, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import ggml_py as gg
from benchmarks.accuracy import TOLERANCE, model_error, reference_session
from ggml_py.backends.vulkan.device import gpu_for

RESIDUAL_BLOCK = """
block (float[N, 32, H, W] x) => (float[N, 32, H, W] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, first, first_bias)
    b = Relu(a)
    c = Conv(b, second, second_bias)
    d = Add(c, x)
    y = Relu(d)
}"""
ENCODER_LAYER = """
layer (float[N, T, 64] x, float[N, 1, 1, T] mask) => (float[N, T, 64] y)
<int64[4] heads = {0, 0, 4, 16}, int64[3] whole = {0, 0, 64}, float root = {4}> {
    q = MatMul(x, query)  q1 = Reshape(q, heads)  q2 = Transpose<perm = [0, 2, 1, 3]>(q1)
    k = MatMul(x, key)    k1 = Reshape(k, heads)  k2 = Transpose<perm = [0, 2, 3, 1]>(k1)
    v = MatMul(x, value)  v1 = Reshape(v, heads)  v2 = Transpose<perm = [0, 2, 1, 3]>(v1)
    s = MatMul(q2, k2)  s1 = Div(s, root)  s2 = Add(s1, mask)  p = Softmax<axis = -1>(s2)
    c = MatMul(p, v2)  c1 = Transpose<perm = [0, 2, 1, 3]>(c)  c2 = Reshape(c1, whole)
    r = Add(c2, x)
    n = LayerNormalization(r, gain)
    u = MatMul(n, up)  u1 = Add(u, up_bias)  g = Gelu(u1)
    y = MatMul(g, down)
}"""


def image(rng):
    return {"x": rng.standard_normal((2, 32, 23, 27), np.float32)}


def padded_sentences(rng):
    mask = np.where(np.arange(101) < np.array([[101], [60]]), 0, np.finfo(np.float32).min)
    return {"x": rng.standard_normal((2, 101, 64), np.float32), "mask": np.float32(mask[:, None, None])}


# For each: its graph, its weights' shapes, its inputs, and the steps that a GPU runs on matrix units.
MODELS = {
    "residual block": (
        RESIDUAL_BLOCK,
        {"first": (64, 32, 3, 3), "first_bias": (64,), "second": (32, 64, 1, 1), "second_bias": (32,)},
        image,
        {"conv"},
    ),
    "encoder layer": (
        ENCODER_LAYER,
        dict.fromkeys(["query", "key", "value"], (64, 64))
        | {"gain": (64,), "up": (64, 192), "up_bias": (192,), "down": (192, 64)},
        padded_sentences,
        {"matmul", "attention"},
    ),
}


def model_and_feeds(name):
    text, shapes, feed, _ = MODELS[name]
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 20]>' + text)
    for key, shape in shapes.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 10, key))
    return model, feed(rng)


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("name", MODELS)
def test_matches_onnx_runtime(device, name, precision, tmp_path):
    (model, feeds), on_matrices = model_and_feeds(name), MODELS[name][-1]
    onnx.save(model, path := tmp_path / "model.onnx")
    with gg.InferenceSession(path, device=device, precision=precision) as session:
        error = model_error(name, session.run(None, feeds), reference_session(path).run(None, feeds))
        assert error <= TOLERANCE[precision]
        if device == "gpu" and gpu_for(gg.find_device(device)).limits.splits:
            steps = [step.what.split() for step in session.explain(feeds)]
            assert {words[0] for words in steps if words[1] in ("split", "half")} == on_matrices
