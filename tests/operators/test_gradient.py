"""Gradient, against central differences of ONNX Runtime's results."""

import numpy as np
import onnx.parser
import pytest
from node_trials import assert_close, f32, oracle, session_of

import ggml_py as gg

NETWORK = """
    hidden = Gemm<transB=1>(x, w, b)
    kept = Relu(hidden)
    gate = Sigmoid(hidden)
    bent = Tanh(hidden)
    mixed = Mul(kept, gate)
    logits = Sub(mixed, bent)
    chances = Softmax<axis=0>(logits)
    logs = Log(chances)
    grown = Exp(bent)
    root = Sqrt(grown)
    ratio = Div(logs, root)
    rows = ReduceMean<axes=[1]>(ratio)
    loss = ReduceSum<keepdims=0>(rows)
"""
GRADIENT = 'dw, db = ai.onnx.preview.training.Gradient<xs=["w", "b"], zs=["x"], y="loss">(w, b, x)'
FEEDS = {
    name: np.random.default_rng(len(name)).normal(size=shape)
    for name, shape in {"x": (5, 3), "w": (4, 3), "b": (4,)}.items()
}


def model(body, outputs, kind="float"):
    return onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 13, "ai.onnx.preview.training": 1]>
        g ({kind}[N,3] x, {kind}[4,3] w, {kind}[4] b) => ({outputs}) {{ {body} }}""")


def test_gradient_of_a_small_network(device):
    forward = oracle(model(NETWORK, "double loss", "double"))

    def slopes(name):
        steps = 1e-6 * np.eye(FEEDS[name].size).reshape(-1, *FEEDS[name].shape)
        up, down = (
            [forward.run(None, FEEDS | {name: FEEDS[name] + sign * step})[0] for step in steps] for sign in (1, -1)
        )
        return f32(np.subtract(up, down).reshape(FEEDS[name].shape) / 2e-6)

    session = session_of(model(NETWORK + GRADIENT, "float[4,3] dw, float[4] db"), device)
    assert_close(session.run(None, FEEDS), [slopes("w"), slopes("b")])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("Tanh", "Sin", "gradient of sin"),
        ("(w, b, x)", "(w, b, hidden)", "own values"),
        ('zs=["x"], y="loss">(w, b, x)', 'y="loss">(w, b)', "not in xs or zs"),
    ],
)
def test_what_cannot_be_differentiated_is_refused(old, new, cause):
    session = session_of(model((NETWORK + GRADIENT).replace(old, new), "float[4,3] dw, float[4] db"), "cpu")
    with pytest.raises(gg.Unsupported, match=cause):
        session.run(None, FEEDS)
