"""Recurrent layers, attention and Fourier transforms."""

import numpy as np
import onnx
from node_trials import f32, i64, trials

import ggml_py as gg


@trials(60)
def test_recurrent_layers(t):
    op, gates, roles, states = t.pick(("RNN", 1, 1, 1), ("GRU", 3, 2, 1), ("LSTM", 4, 3, 2))
    direction = t.pick("forward", "reverse", "bidirectional")
    steps, (batch, width, hidden) = t.pick(1, 3, 6), t.ints(3, 1, 4)
    both = 1 + (direction == "bidirectional")
    inputs = [
        t.floats(steps, batch, width),
        t.floats(both, gates * hidden, width) / 2,
        t.floats(both, gates * hidden, hidden) / 2,
        t.maybe(t.floats(both, 2 * gates * hidden)),
        t.maybe(t.between(0, steps, batch, dtype=np.int32)),
        *(t.maybe(t.floats(both, batch, hidden)) for _ in range(states)),
    ]
    attributes = {"GRU": {"linear_before_reset": t.int(0, 1)}, "LSTM": {"input_forget": t.int(0, 1)}}.get(op, {})
    t.check(
        op,
        *inputs,
        *[t.maybe(t.floats(both, 3 * hidden))] * (op == "LSTM"),
        opset=t.pick(7, 14),
        outputs=1 + states,
        direction=direction,
        hidden_size=hidden,
        clip=t.maybe(0.8),
        terms=1,
        grow=[0],
        activations=t.maybe([t.pick("Tanh", "Sigmoid", "Softsign") for _ in range(roles * both)]),
        **attributes,
    )


@trials(9)
def test_activations_take_their_parameters_in_order(t):
    names = t.random.permutation(["HardSigmoid", "Tanh", "LeakyRelu"]).tolist()
    t.check(
        "LSTM",
        t.floats(3, 2, 4),
        t.floats(1, 12, 4),
        t.floats(1, 12, 3),
        outputs=3,
        hidden_size=3,
        activations=names,
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
        terms=1,
    )


@trials(36)
def test_attention(t):
    batch, shared, queries, past = t.int(1, 2), t.int(1, 2), t.int(1, 5), t.pick(0, 0, 3)
    heads, keys = shared * t.int(1, 3), queries if past else t.int(1, 5)
    q, k, v = t.floats(batch, heads, queries, 8), t.floats(batch, shared, keys, 8), t.floats(batch, shared, keys, 4)
    shape = (*t.pick((), (batch, 1), (batch, heads)), queries, past + keys)
    mask = t.pick(None, t.floats(*shape), t.between(0, 2, *shape, dtype=bool))
    counts = t.pick({}, {"q_num_heads": heads, "kv_num_heads": shared})
    if counts:
        q, k, v = (x.swapaxes(1, 2).reshape(batch, x.shape[2], -1) for x in (q, k, v))
    cache = [t.floats(batch, shared, past, size) for size in (8, 4) if past]
    t.check(
        "Attention",
        q,
        k,
        v,
        mask,
        *cache,
        opset=23,
        outputs=1 + len(cache),
        is_causal=t.int(0, 1),
        terms=1,
        softcap=t.maybe(2.0),
        **counts,
    )


@trials(12)
def test_rotary_embedding(t):
    turning = t.pick(0, 4)
    cos, sin = t.floats(2, 9, (turning or 8) // 2)
    t.check(
        "RotaryEmbedding",
        t.floats(*t.pick((2, 3, 5, 8), (2, 5, 24))),
        cos,
        sin,
        t.between(0, 8, 2, 5),
        opset=23,
        num_heads=3,
        interleaved=t.int(0, 1),
        rotary_embedding_dim=turning,
    )


@trials(30)
def test_fourier_transforms(t):
    inverse, onesided, samples = t.int(0, 1), t.int(0, 1), t.pick(2, 7, 16, 400, 2500)
    x, length = t.floats(2, samples, 3, 1 + (inverse if onesided else t.int(0, 1))), t.maybe(samples + t.int(-1, 3))
    signal = x[..., 0] + 1j * x[..., 1].astype(np.float64) if x.shape[-1] == 2 else x[..., 0].astype(np.float64)
    y = [[np.fft.fft, np.fft.rfft], [np.fft.ifft, np.fft.irfft]][inverse][onesided](signal, length, axis=1)
    t.check(
        "DFT",
        x,
        length and i64(length),
        i64(t.pick(1, -3)),
        inverse=inverse,
        onesided=onesided,
        expected=[f32(np.stack([y.real, y.imag][: 1 + np.iscomplexobj(y)], -1))],
    )


@trials(15)
def test_spectrograms(t):
    length = t.pick(8, 10, 16)
    t.check(
        "STFT",
        t.floats(2, t.int(16, 60), 1),
        i64(t.int(1, 7)),
        t.maybe(t.floats(length)),
        i64(length),
        onesided=t.int(0, 1),
        grow=(0, 1),
    )
    t.check(t.pick("HannWindow", "HammingWindow", "BlackmanWindow"), i64(length), periodic=t.int(0, 1))
    t.check(
        "MelWeightMatrix", i64(t.int(2, 20)), i64(8 * length), i64(16000), f32(t.int(0, 300)), f32(t.int(4000, 8000))
    )


def test_the_phase_of_an_empty_bin_is_a_number(device):
    """As torch exports atan2. Each signal has a bin that is exactly 0."""
    phase = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
    g (float[3, 4, 1] x) => (float[3, 3, 1] y) {
        bins = DFT<onesided = 1>(x)
        real, imaginary = Split<axis = 2, num_outputs = 2>(bins)
        ratio = Div(imaginary, real)
        y = Atan(ratio)
    }""")
    x = np.float32([[1, 2, 4, 3], [1, 2, 4, -7], [5, 5, 5, 5]])[..., None]
    (y,) = gg.InferenceSession(phase, device=device).run(None, {"x": x})
    assert np.isfinite(y).all()
    np.testing.assert_allclose(y[:2, 1, 0], np.arctan([-1 / 3, 3]), rtol=1e-6)
