"""What recent families of language models add to a decoder, against ONNX Runtime or float64."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from node_trials import assert_close, one_node, oracle, session_of, trials
from test_decoder_kernels import MICROSOFT, assert_near, attended, packed, rotated, step_with_cache

import ggml_py as gg


@trials(12)
def test_causal_conv_with_state(t):
    batch, channels, window, dilation = t.int(1, 2), t.int(1, 9), t.int(1, 4), t.pick(1, 1, 2)
    x, past = t.floats(batch, channels, t.pick(1, 2, 9)), t.floats(batch, channels, (window - 1) * dilation)
    inputs = x, t.floats(channels, 1, window), t.maybe(t.floats(channels)), t.maybe(past)
    t.check(
        "CausalConvWithState", *inputs, outputs=2, activation=t.pick("none", "silu"), dilation=dilation, **MICROSOFT
    )


@trials(30)
def test_linear_attention(t):
    (queries, keys, heads), rule = (
        t.pick((2, 2, 2), (4, 2, 2), (2, 2, 4)),
        t.pick("linear", "gated", "delta", None, None),
    )
    rows, (size, width) = (t.int(1, 2), t.pick(1, 1, 3, 20)), t.pick((16, 16), (16, 16), (5, 12), (20, 3))
    q, k, v = t.floats(*rows, queries * size), t.floats(*rows, keys * size) / size, t.floats(*rows, heads * width)
    decay = None if rule in ("linear", "delta") else -abs(t.floats(*rows, heads * t.pick(1, size)))
    beta = None if rule in ("linear", "gated") else abs(t.floats(*rows, t.pick(heads, 1))) / 2
    inputs = q, k, v, t.maybe(t.floats(rows[0], heads, size, width)), decay, beta
    attributes = {"q_num_heads": queries, "kv_num_heads": heads, "update_rule": rule, "scale": t.maybe(0.3)}
    t.check("LinearAttention", *inputs, outputs=2, **attributes, **MICROSOFT)


@trials(6)
def test_gates(t):
    x, y = t.floats(2, 2, t.int(1, 3), 12) * 3
    t.check("LinearAttentionGate", x, t.floats(12), t.floats(12), y, outputs=2, **MICROSOFT)
    t.check("GatedRMSNorm", x, t.floats(t.pick(4, 12)), y, activation=t.pick("silu", "sigmoid"), **MICROSOFT)
    t.check("GatedAdd", x, y, y[..., :1].copy(), **MICROSOFT)


@trials(12)
def test_multimodal_rotary_embedding(t):
    heads, steps, turned = t.int(1, 3), t.int(1, 4), t.pick(0, 16)
    x = t.floats(*t.pick((2, steps, heads * (32 if turned else 16)), (2, heads, steps, 32 if turned else 16)))
    attributes = {"mrope_section": t.pick([4, 2, 2], [2, 3, 3], [8, 0, 0], [1, 1, 6]), "mrope_layout": t.int(0, 1)}
    attributes |= {
        "interleaved": t.int(0, 1),
        "num_heads": heads,
        "rotary_embedding_dim": turned,
        "scale": t.maybe(0.5),
    }
    t.check("MRotaryEmbedding", x, t.between(0, 9, 3, 2, steps), *t.floats(2, 10, 8), **attributes, **MICROSOFT)


def routing(t):
    """The attributes, the tokens, their scores for 5 experts, and the rows of an expert's two matrices."""
    attributes = {"k": t.int(1, 3), "normalize_routing_weights": t.int(0, 1), **MICROSOFT}
    attributes |= {"activation_type": t.pick("swiglu", "swiglu", "relu", "gelu", "silu")}
    if is_gated := attributes["activation_type"] == "swiglu":
        attributes |= {
            "swiglu_fusion": 1,
            "swiglu_limit": t.maybe(1.0),
            "activation_alpha": 1.7,
            "activation_beta": 1.0,
        }
    x = t.floats(*t.pick((1, 1), (3,), (2, 7)), 64)
    return attributes, x, t.floats(x.size // 64, 5), 96 * (1 + is_gated)


@trials(18)
def test_mixture_of_experts(t):
    attributes, x, scores, inner = routing(t)
    layers = t.floats(5, inner, 64) / 8, t.maybe(t.floats(5, inner)), t.floats(5, 64, 96) / 8, t.maybe(t.floats(5, 64))
    t.check("MoE", x, scores, *layers, **attributes)


@trials(6)
def test_experts_with_equal_scores(t):
    attributes, x, scores, inner = routing(t)
    t.check("MoE", x, np.sign(scores), t.floats(5, inner, 64) / 8, None, t.floats(5, 64, 96) / 8, **attributes)


def test_experts_in_bfloat16(device):
    random = np.random.default_rng(0)
    inputs = [random.normal(size=shape).astype(bfloat16) for shape in ((3, 32), (3, 4), (4, 16, 32), (4, 32, 16))]
    model, feeds = one_node("MoE", *inputs[:3], None, inputs[3], fed=lambda at: at < 2, **MICROSOFT)
    twin, wide = one_node("MoE", *map(np.float32, inputs[:3]), None, np.float32(inputs[3]), **MICROSOFT)
    assert_near(np.float32(session_of(model, device).run(None, feeds)[0]), oracle(twin).run(None, wide)[0], 1e-2)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.float64])
def test_operands_that_the_kernels_cannot_read_are_refused(device, dtype):
    x, weights = np.ones((1, 4, 4), np.float32), np.ones((4, 4, 4), dtype)
    heads = {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear"}
    for model, feeds in (
        one_node("MoE", x, x[0], weights, None, weights, **MICROSOFT),
        one_node("LinearAttention", x, x, weights[:1], outputs=2, **heads, **MICROSOFT),
    ):
        with pytest.raises(gg.InvalidType, match=np.dtype(dtype).name):
            session_of(model, device).run(None, feeds)


def test_a_windowed_cache_cannot_be_borrowed(device):
    q, cache = np.ones((1, 12, 16), np.float32), np.ones((1, 1, 6, 16), np.float32)
    model, feeds = one_node(
        "GroupQueryAttention", q, q[:, :0], q[:, :0], cache, cache, np.int32([11]), np.int32(12), outputs=3,
        num_heads=1, kv_num_heads=1, local_window_size=4, sliding_window_cache=1, **MICROSOFT,
    )  # fmt: skip
    with pytest.raises(gg.Unsupported, match="another layer's"):
        session_of(model, device).run(None, feeds)


@trials(24)
def test_quantized_experts_are_those_that_their_levels_stand_for(t):
    (attributes, x, scores, inner), dtype = routing(t), t.pick(np.float32, np.float32, np.float16)
    bits, block, has_zeros, level = t.pick(2, 4, 4, 8), t.pick(None, 16, 32), t.int(0, 1), t.pick(0, 0, 4)
    x, scores, stored, zero_points, decoded = x.astype(dtype), scores.astype(dtype), [], [], []
    for rows, depth in (inner, 64), (64, 96):
        shape = (5, rows, depth // block) if block else (5, rows)
        levels, zeros = (t.between(0, 2**bits - 1, *each, dtype=np.uint8) for each in ((5, rows, depth), shape))
        scales = ((1 + abs(t.floats(*shape))) / 2**bits / 8).astype(t.pick(np.float16, dtype)).astype(dtype)
        bias = t.floats(5, rows).astype(dtype)
        stored += [packed(levels, bits), scales, bias]
        zero_points.append(packed(zeros, bits) if has_zeros else None)
        centred = np.float32(levels).reshape(*shape, -1) - (zeros[..., None] if has_zeros else 2 ** (bits - 1))
        decoded += [np.float32(centred * scales[..., None]).reshape(levels.shape), np.float32(bias)]
    twin, feeds = one_node("MoE", np.float32(x), np.float32(scores), *decoded, fed=lambda at: at < 2, **attributes)
    (expected,) = oracle(twin).run(None, feeds)
    attributes |= {"expert_weight_bits": bits, "block_size": block, "accuracy_level": level}
    model, feeds = one_node(
        "QMoE", x, scores, *stored, None, None, None, *zero_points, fed=lambda at: at < 2, **attributes
    )
    share = 3e-2 if level else 3e-3 if dtype is np.float16 else 1e-5
    assert_near(session_of(model, t.device, host="forbid").run(None, feeds)[0], expected, share)


@trials(18)
def test_a_windowed_cache(t):
    """Prompts, chunks and steps, in rows that may differ in length. Each call goes on from the cache of the last."""
    window, room, is_shared = 5, t.pick(5, 6, 9), t.int(0, 1)
    lengths = np.array(t.pick([t.int(1, 12)], [12, t.int(1, 12)]))
    steps, rows, (cos, sin) = int(lengths.max()), len(lengths), t.floats(2, 64, 8)
    tokens = t.floats(rows, 64, 4 * 16)
    q, k, v = np.split(np.float64(tokens).reshape(rows, 64, 4, 16).swapaxes(1, 2), [2, 3], 1)
    q, k = (rotated(each, np.float64(cos), np.float64(sin), False) for each in (q, k))
    cache = np.zeros((2, rows, 1, room, 16), np.float32)
    model, _ = one_node(
        "GroupQueryAttention", tokens, None, None, *cache, np.int32(lengths), np.int32(0), cos, sin, outputs=3,
        fed=lambda position: position < 7, num_heads=2, kv_num_heads=1, do_rotary=1, local_window_size=window,
        sliding_window_cache=1, **MICROSOFT,
    )  # fmt: skip
    session, starts = session_of(model, t.device), np.zeros(rows, int)
    binding, values = session.io_binding(), [gg.OrtValue.ortvalue_from_numpy(each.copy(), "gpu") for each in cache]
    for _ in range(6):
        binding.bind_cpu_input("x0", np.stack([row[start : start + steps] for row, start in zip(tokens, starts)]))
        binding.bind_cpu_input("x5", np.int32(lengths - 1))
        binding.bind_cpu_input("x6", np.array(lengths.max(), np.int32))
        y, *values = step_with_cache(session, binding, values, is_shared)
        for row, (start, end) in enumerate(zip(starts, lengths)):
            expected = attended(q[row, :, start:end], k[row, :, :end], v[row, :, :end], start, window)
            assert_near(y.numpy()[row, : end - start], expected, 1e-5)
            first = (room - window + 1) * max(-((room - end) // (room - window + 1)), 0)
            assert values[0].shape() == list(cache.shape[1:])
            assert_near(values[0].numpy()[row, :, : end - first], k[row, :, first:end], 1e-5)
        steps = t.pick(1, 1, 1, 7)
        starts, lengths = lengths, lengths + steps


@trials(9)
def test_a_cache_of_bytes(t):
    kind, (steps, past) = t.pick("PER_TENSOR", "PER_CHANNEL"), t.pick((1, 6), (1, 40), (3, 5))
    scales = 0.02 + abs(t.floats(2, *((1,) if kind == "PER_TENSOR" else (1, 2, 1, 16)))) / 100
    parts = [t.floats(1, steps, count * 16) for count in (4, 2, 2)]
    cache, total = t.between(-127, 127, 2, 1, 2, past, 16, dtype=np.int8), past + steps
    model, feeds = one_node(
        "GroupQueryAttention", *parts, *cache, np.int32([total - 1]), np.int32(total), *[None] * 5, *scales, outputs=3,
        fed=lambda position: position < 7, num_heads=4, kv_num_heads=2, k_quant_type=kind, v_quant_type=kind,
        kv_cache_bit_width=8, **MICROSOFT,
    )  # fmt: skip
    y, *present = session_of(model, t.device).run(None, feeds)
    assert_close(present, oracle(model).run(None, feeds)[1:])
    q = np.float64(parts[0][0]).reshape(steps, 4, 16).swapaxes(0, 1)
    assert_near(y[0], attended(q, *((each * np.float64(by))[0] for each, by in zip(present, scales)), past, 0), 1e-5)


@pytest.mark.parametrize("steps", [1, 4])
def test_norms_of_queries_and_keys_and_a_borrowed_cache(device, steps):
    random = np.random.default_rng(0)
    (q, k, v), (cos, sin), gains = (np.float32(random.normal(size=s)) for s in ((3, 1, steps, 32), (2, 9, 8), (2, 16)))
    cache, lengths = np.float32(random.normal(size=(2, 1, 2, 5, 16))), (np.int32([4 + steps]), np.int32(5 + steps))

    def run(*inputs):
        model, feeds = one_node(
            "GroupQueryAttention", *inputs, *lengths, cos, sin, *[None] * 5, *gains, outputs=3, num_heads=2,
            kv_num_heads=2, do_rotary=1, k_norm_epsilon=0.5, fed=lambda position: position < 7, **MICROSOFT,
        )  # fmt: skip
        return session_of(model, device).run(None, feeds)

    queries, keys, values = (np.float64(each[0]).reshape(steps, 2, 16).swapaxes(0, 1) for each in (q, k, v))
    queries, keys = (
        rotated(x / np.sqrt(np.mean(x**2, -1, keepdims=True) + small) * gain, cos[5:][:steps], sin[5:][:steps], False)
        for x, small, gain in zip((queries, keys), (1e-6, 0.5), gains)
    )
    expected = attended(queries, *np.concatenate([cache[:, 0], [keys, values]], 2), 5, 0)
    y, *present = run(q, k, v, *cache)
    assert_near(y[0], expected, 1e-5)
    assert_near(run(q, k[:, :0], v[:, :0], *present)[0][0], expected, 1e-5)
