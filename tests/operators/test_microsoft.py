"""The fused operators of ONNX Runtime, one at a time."""

import numpy as np
import onnx
import pytest
from node_trials import assert_close, f32, i64, one_node, oracle, run, session_of, trials

import ggml_py as gg

MICROSOFT = {"domain": "com.microsoft", "opset": 1}


def answers(op, *inputs, **settings):
    model, feeds = one_node(op, *inputs, **settings)
    return oracle(model).run(None, feeds)


def i32(values):
    return np.array(values, np.int32)


@trials(12)
def test_gelu_family(t):
    x, bias, w = t.floats(2, 3, 6) * 3, t.floats(6), t.floats(6, 6)
    gated = (x + bias)[..., :3] * answers("Gelu", (x + bias)[..., 3:].copy(), **MICROSOFT)[0]
    op, inputs, settings = t.pick(
        ("Gelu", [x], {}),
        ("BiasGelu", [x, bias], {}),
        ("FastGelu", [x, t.maybe(bias)], {}),
        ("QuickGelu", [x], {"alpha": t.maybe(1.0)}),
        ("GemmFastGelu", [x, w, bias], {"expected": answers("FastGelu", x @ w, bias, **MICROSOFT)}),
        ("BiasSplitGelu", [x, bias], {"expected": [gated]}),
    )
    t.check(op, *inputs, **settings, **MICROSOFT)


@trials(12)
def test_fused_matmul(t):
    batch, (rows, depth, columns), attributes, operands = t.shape(1, 2), t.ints(3, 1, 5), {}, []
    for name, x in (("A", t.floats(*batch, rows, depth)), ("B", t.floats(*batch, depth, columns))):
        attributes[f"trans{name}"], attributes[f"transBatch{name}"] = turned, moved = t.ints(2, 0, 1)
        x = x.swapaxes(-1, -2) if turned else x
        operands.append(np.moveaxis(x, -2, 0).copy() if moved else x.copy())
    t.check("FusedMatMul", *operands, alpha=t.maybe(0.3), terms=1, **attributes, **MICROSOFT)


@trials(12)
def test_fused_activations(t):
    name, parameters = t.pick(
        ("Relu", None), ("Tanh", None), ("Sigmoid", None), ("LeakyRelu", [0.2]),
        ("HardSigmoid", [0.3, 0.4]), ("Clip", [-1.0, 2.0])
    )  # fmt: skip
    inputs = t.floats(2, 3, 5, 5), t.floats(4, 3, 3, 3), t.maybe(t.floats(4)), t.maybe(t.floats(2, 4, 5, 5))
    t.check("FusedConv", *inputs, pads=[1] * 4, activation=name, activation_params=parameters, terms=5, **MICROSOFT)
    if name != "Clip":
        named = dict(zip(["activation_alpha", "activation_beta"], parameters or []))
        t.check(
            "FusedGemm", t.floats(3, 5), t.floats(4, 5), t.floats(4), transB=1, activation=name, **named, **MICROSOFT
        )


@trials(12)
def test_layer_norms(t):
    dtype, width = t.pick(np.float32, np.float32, np.float16), t.pick(3, 16)
    x, skip = t.floats(2, 3, width).astype(dtype), t.floats(*t.pick((), (1,), (2,)), 3, width).astype(dtype)
    scale, shift, bias = t.floats(3, width).astype(dtype)
    op, inputs = t.pick(("SkipLayerNormalization", [t.maybe(shift)]), ("SkipSimplifiedLayerNormalization", []))
    t.check(op, x, skip, scale, *inputs, t.maybe(bias), outputs=t.pick(1, 4), epsilon=t.maybe(0.1), **MICROSOFT)
    t.check("SimplifiedLayerNormalization", f32(x), t.floats(3, width), axis=1, epsilon=t.maybe(0.1), outputs=2)


def padding_mask(t, batch, keys):
    return i32(np.arange(keys) < t.between(1, keys, batch, 1))


@trials(12)
def test_embed_layer_normalization(t):
    ids, segment_ids = t.between(0, 9, 2, 5, dtype=np.int32), t.maybe(t.between(0, 1, 2, 5, dtype=np.int32))
    tables = t.floats(10, 8), t.floats(7, 8), None if segment_ids is None else t.floats(2, 8)
    optional = t.maybe(padding_mask(t, 2, 5)), t.maybe(t.between(0, 6, t.int(1, 2), 5, dtype=np.int32))
    call = "EmbedLayerNormalization", ids, segment_ids, *tables, *t.floats(2, 8), *optional
    t.check(*call, outputs=3, expected=answers(*call, outputs=3, **MICROSOFT), **MICROSOFT)


def any_mask(t, batch, queries, keys):
    """Every query sees the first key."""
    square = t.between(0, 1, batch, queries, keys, dtype=np.int32) | i32(np.arange(keys) == 0)
    return t.pick(None, padding_mask(t, batch, keys), t.between(1, keys, batch, dtype=np.int32), square)


@trials(15)
def test_attention(t):
    (batch, heads), steps, past, causal = t.ints(2, 1, 3), t.int(1, 5), t.pick(0, 3), t.int(0, 1)
    widths = [heads * 4, heads * 4, heads * (4 if past else t.pick(4, 6))]
    left_padded = i32([past + steps] * batch + t.ints(batch, 0, past))
    mask = t.pick(left_padded, *[any_mask(t, batch, steps, past + steps)] * 3)
    cache = t.floats(2, batch, heads, past, 4) if past else None
    bias = None if past else t.maybe(t.floats(t.pick(1, batch), t.pick(1, heads), steps, steps))
    inputs = t.floats(batch, steps, 7), t.floats(7, sum(widths)) / 2, t.floats(sum(widths)), mask, cache, bias
    attributes = {
        "num_heads": heads,
        "unidirectional": causal,
        "scale": t.maybe(0.3),
        "mask_filter_value": t.maybe(-3.0),
    }
    t.check("Attention", *inputs, outputs=1 + (past > 0), qkv_hidden_sizes=widths, **attributes, **MICROSOFT)


@trials(15)
def test_multi_head_attention(t):
    (batch, heads), queries, past, causal = t.ints(2, 1, 3), t.int(1, 5), t.pick(0, 3), t.int(0, 1)
    keys, depth = (queries, 4) if past or causal else (t.int(1, 5), t.pick(4, 6))
    q, k, v = (
        t.floats(batch, queries, heads * 4),
        t.floats(batch, keys, heads * 4),
        t.floats(batch, keys, heads * depth),
    )
    cache = [t.floats(batch, heads, past, 4) for _ in "kv" if past]
    if not past and depth == 4 and t.int(0, 1):
        k, v = t.floats(batch, heads, keys, 4), t.floats(batch, heads, keys, depth)
    optional = (
        t.maybe(t.floats(heads * (8 + depth))),
        any_mask(t, batch, queries, past + keys),
        t.maybe(t.floats(t.pick(1, batch), t.pick(1, heads), queries, past + keys)),
    )
    attributes = {"num_heads": heads, "unidirectional": causal, "scale": t.maybe(0.3), **MICROSOFT}
    outputs = 4 - causal if past else 1
    model, feeds = one_node("MultiHeadAttention", q, k, v, *optional, *cache, outputs=outputs, **attributes)
    model.graph.output[-1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # the scores' type cannot be inferred
    assert_close(session_of(model, t.device).run(None, feeds), oracle(model).run(None, feeds))


@trials(18)
def test_causal_attention_of_any_lengths(t):
    """ONNX Runtime's CPU kernel never masks the last query, and misreads a past if there is no present to write."""
    (queries, keys), past, outputs = t.ints(2, 1, 5), t.pick(0, 3), t.pick(1, 3)
    q, (k, v) = t.floats(2, queries, 4), t.floats(2, 2, past + keys, 4)
    seen = np.tri(queries, past + keys, past) if queries > 1 else 1
    powers = np.exp(q.astype(float) @ k.mT / 2) * seen
    expected = f32(powers / powers.sum(-1, keepdims=True) @ v)
    inputs = q, k[:, past:], v[:, past:], None, None, None, *(each[:, None, :past] for each in (k, v) if past)
    settings = {"num_heads": 1, "unidirectional": 1, "outputs": outputs, **MICROSOFT}
    model, feeds = one_node("MultiHeadAttention", *inputs, **settings)
    assert_close(session_of(model, t.device).run(None, feeds)[0], expected)
    if outputs == 3 or not past:
        rows = slice(-1 if 1 < queries < keys else None)
        assert_close(oracle(model).run(None, feeds)[0][:, rows], expected[:, rows], terms=1)


def test_packed_inputs_mean_the_same_as_separate_ones(device):
    """ONNX Runtime takes them only on CUDA."""
    packed = f32(np.random.default_rng(0).standard_normal((2, 5, 3, 3, 4)))
    q, k, v = (packed[:, :, :, part].reshape(2, 5, 12) for part in range(3))
    (expected,) = answers("MultiHeadAttention", q, k, v, num_heads=3, **MICROSOFT)
    assert_close(run(device, "MultiHeadAttention", packed, num_heads=3, **MICROSOFT), expected)
    assert_close(run(device, "MultiHeadAttention", q, packed[:, :, :, 1:], num_heads=3, **MICROSOFT), expected)


@trials(12)
def test_rotary_embedding(t):
    (batch, heads, steps), turning = t.ints(3, 1, 3), t.pick(0, 4)
    x = t.pick(t.floats(batch, steps, heads * 8), t.floats(batch, heads, steps, 8))
    positions, tables = t.pick(i64([t.int(0, 4)]), t.between(0, 7, batch, steps)), t.floats(2, 8, (turning or 8) // 2)
    attributes = {"rotary_embedding_dim": turning, "num_heads": heads if turning else None, "scale": t.maybe(2.0)}
    t.check("RotaryEmbedding", x, positions, *tables, interleaved=t.int(0, 1), **attributes, **MICROSOFT)


@trials(12)
def test_group_query_attention(t):
    """A prompt whose rows are padded, a further chunk of one row, or a decoding step of uneven rows."""
    shared, (batch, steps, past) = t.int(1, 2), t.pick((2, 5, 0), (1, 3, 4), (1, 1, 6), (3, 1, 6))
    heads, total, room, rotary = shared * t.int(1, 3), past + steps, past + t.pick(0, 0, 7), t.int(0, 1)
    lengths = i32([total, *(t.pick(total, t.int(2, total)) for _ in range(batch - 1))])
    parts = [t.floats(batch, steps, count * 32) for count in (heads, shared, shared)]
    parts = t.pick(parts, [np.concatenate(parts, axis=2), None, None])
    cache = list(t.floats(2, batch, shared, room, 32)) if room or t.int(0, 1) else [None, None]
    tables = list(t.floats(2, 16, t.pick(8, 16))) if rotary else [None, None]
    positions = t.between(0, 15, batch, steps) if rotary and past and t.int(0, 1) else None
    extras = t.pick([], [], [t.floats(t.pick(1, batch), t.pick(1, heads), steps, total)], [None, t.floats(heads)])
    attributes = {"do_rotary": rotary, "rotary_interleaved": t.int(0, 1), "local_window_size": t.maybe(3)}
    attributes |= {"softcap": t.maybe(1.5), "scale": t.maybe(0.1), "smooth_softmax": t.pick(None, None, 1)}
    inputs = *parts, *cache, lengths - 1, i32(total), *tables, positions, *extras
    model, feeds = one_node(
        "GroupQueryAttention", *inputs, fed=lambda position: position < 7, outputs=3, num_heads=heads,
        kv_num_heads=shared, **attributes, **MICROSOFT,
    )  # fmt: skip
    actual, expected = session_of(model, t.device).run(None, feeds), oracle(model).run(None, feeds)
    assert [each.shape for each in actual] == [each.shape for each in expected]
    for row, length in enumerate(lengths):  # what lies beyond a row's length is not defined
        assert_close(*([y[row, :length], k[row, :, :length], v[row, :, :length]] for y, k, v in (actual, expected)))


@pytest.mark.parametrize("output", [1, 2])
def test_group_query_attention_shows_its_scores(device, output):
    q, k, v = f32(np.random.default_rng(0).standard_normal((3, 1, 4, 16)))
    inputs = q, k, v, None, None, i32([3]), i32(4)
    settings = {"outputs": 4, "num_heads": 2, "kv_num_heads": 2, "qk_output": output, **MICROSOFT}
    assert_close(
        run(device, "GroupQueryAttention", *inputs, **settings), answers("GroupQueryAttention", *inputs, **settings)
    )


def test_lengths_beyond_the_cache_are_an_error():
    q, cache = np.ones((1, 1, 8), np.float32), np.ones((1, 1, 2, 8), np.float32)
    with pytest.raises(gg.Error, match="do not fit 2 cached and 1 new"):
        run(
            "cpu",
            "GroupQueryAttention",
            q,
            q,
            q,
            cache,
            cache,
            i32([7]),
            i32(8),
            num_heads=1,
            kv_num_heads=1,
            **MICROSOFT,
        )


def test_what_is_not_supported_is_refused_at_load():
    x = np.ones((1, 1, 8), np.float32)
    model, _ = one_node("MultiHeadAttention", x, x, x, *[None] * 5, i32([0]), num_heads=1, **MICROSOFT)
    with pytest.raises(gg.Unsupported, match="past_sequence_length"):
        session_of(model, "cpu")
