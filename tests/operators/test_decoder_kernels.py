"""The kernels of language models, at sizes that reach each of their paths, against float64."""

import gguf
import numpy as np
import pytest
from node_trials import Trial, model_of, one_node, session_of, trials
from onnx import helper

import ggml_py as gg
from benchmarks.language_models.decoder import Decoder
from benchmarks.language_models.onnx_twin import write_onnx
from benchmarks.language_models.presets import PRESETS
from benchmarks.language_models.weights import RandomWeights
from ggml_py.onnx.loading.tensors import WEIGHT_TYPES

MICROSOFT = {"domain": "com.microsoft", "opset": 1}


def assert_near(actual, expected, share):
    np.testing.assert_allclose(np.float64(actual), expected, rtol=0, atol=share * np.abs(expected).max())


def fix_axes(model, feeds, is_fixed):
    for each in model.graph.input:
        for axis, size in enumerate(feeds[each.name].shape):
            if is_fixed(each.name, axis):
                each.type.tensor_type.shape.dim[axis].dim_value = size


def packed(levels, bits):
    step = 8 // bits
    levels = np.pad(levels, [(0, 0)] * (levels.ndim - 1) + [(0, -levels.shape[-1] % step)])
    return sum(levels[..., at::step] << at * bits for at in range(step)).astype(np.uint8)


def block_matmul(t, name, x, depth, columns, dtype, form):
    """The node, its constants, and the matrix that they stand for."""
    bits, block, zero_kind, level = form
    shape = columns, -(-depth // block)
    levels = t.between(0, 2**bits - 1, *shape, block, dtype=np.uint8)
    scales = (t.floats(*shape) / 2**bits / np.sqrt(depth)).astype(dtype)
    constants, zeros = {f"{name}.w": packed(levels, bits), f"{name}.s": scales}, np.full(shape, 2 ** (bits - 1))
    if zero_kind == "whole":
        zeros = t.between(0, 2**bits - 1, *shape, dtype=np.uint8)
        constants[f"{name}.z"] = packed(zeros, bits)
    elif zero_kind == "fraction":
        zeros = constants[f"{name}.z"] = (zeros + t.floats(*shape)).astype(dtype)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block, "accuracy_level": level}
    node = helper.make_node("MatMulNBits", [x, *constants], [name], domain="com.microsoft", **sizes)
    matrix = (np.float64(levels) - zeros[..., None]) * scales[..., None]
    return node, constants, matrix.reshape(columns, -1)[:, :depth].T


@trials(24)
def test_a_gated_layer_in_blocks(t):
    """A norm, two matmuls of its result, and an activation: one kernel on the GPU, for a few rows."""
    dtype, level = t.pick(np.float16, np.float16, np.float32), t.pick(0, 4)
    form = t.pick(2, 4, 4, 4, 8), t.pick(16, 32, 32, 128), t.pick(None, None, "whole", "fraction"), level
    depth, columns, rows = t.pick(64, 200, 576, 2112), t.pick(17, 64, 150), t.pick(1, 1, 3, 8, 37)
    x, gain = t.floats(1, rows, depth).astype(dtype), (1 + t.floats(depth) / 4).astype(dtype)
    (gate, first, a), (up, second, b) = (block_matmul(t, name, "n", depth, columns, dtype, form) for name in "gu")
    nodes = [
        helper.make_node("SimplifiedLayerNormalization", ["x", "gain"], ["n"], epsilon=1e-5),
        *(gate, up, helper.make_node("Tanh", ["g"], ["active"]), helper.make_node("Mul", ["active", "u"], ["y"])),
    ]
    session = session_of(
        model_of(nodes, {"x": x}, ["y"], {"gain": gain} | first | second, 1, "com.microsoft"), t.device
    )
    wide = np.float64(x)
    normalized = wide / np.sqrt(np.mean(wide**2, -1, keepdims=True) + 1e-5) * gain
    share = 2e-2 if level else 3e-3 if dtype is np.float16 else 1e-5
    assert_near(session.run(None, {"x": x})[0], np.tanh(normalized @ a) * (normalized @ b), share)


@pytest.mark.parametrize("weights", WEIGHT_TYPES)
def test_the_gpu_reads_each_of_ggmls_types_exactly(gpu, weights):
    """A float16 model decodes them in another way, and many rows may be rounded to bytes."""
    random, kind = np.random.default_rng(0), gguf.GGMLQuantizationType[weights.upper()]
    dtype = (np.float32, np.float16)[WEIGHT_TYPES.index(weights) % 2]
    table = (random.standard_normal((72, 768)) * random.uniform(0.1, 2, 768) + 0.3).astype(dtype)
    is_float = weights in ("f16", "bf16")
    data = (
        gguf.quantize(np.float32(table), kind) if is_float else gg.quantize(np.float32(table), gg.Type[kind.name]).data
    )
    decoded = np.float64(gguf.dequantize(data, kind))
    nodes = [
        helper.make_node("Gather", ["table", "ids"], ["rows"]),
        helper.make_node("Gemm", ["x", "table"], ["y"], transB=1),
    ]
    feeds = {"ids": np.array([[71, 0, 5]]), "x": np.zeros((2, 768), dtype)}
    session = session_of(model_of(nodes, feeds, ["rows", "y"], {"table": table}, 21), gpu, weights=weights)
    for count in 3, 41:
        feeds["x"] = random.standard_normal((count, 768)).astype(dtype)
        rows, y = session.run(None, feeds)
        np.testing.assert_array_equal(rows, decoded[feeds["ids"]].astype(dtype))
        words = " ".join(step.what for step in session.explain(feeds)).split()
        is_half = dtype is np.float16 or "half" in words
        assert_near(y, feeds["x"] @ decoded.T, 1e-2 if "bytes" in words else 2e-3 if is_half else 1e-5)


@pytest.mark.parametrize("weights", ["ordinary", "a faint output", "huge", "pruned"])
def test_coarse_weights_on_the_gpu_keep_the_range_of_float32(gpu, weights):
    t = Trial(gpu, 0)
    node, constants, matrix = block_matmul(t, "y", "x", 512, 128, np.float32, (4, 32, None, 4))
    factors = np.ones((128, 16), np.float32)
    x = t.floats(1, 40, 512) * np.float32(10 ** np.linspace(-20, 20, 40))[:, None]
    if weights == "pruned":
        factors[:, 0], x[..., 3] = 0, x[..., 3] * 1e12
    elif weights != "ordinary":
        factors[5] = 1e10 if weights == "huge" else 1e-10
    constants["y.s"] *= factors
    matrix = matrix * factors.repeat(32, 1).T
    (y,) = session_of(model_of([node], {"x": x}, ["y"], constants, 1, "com.microsoft"), gpu).run(None, {"x": x})
    assert (np.abs(y - x @ matrix) <= 3e-3 * np.abs(x) @ np.abs(matrix)).all()


def rotated(x, cos, sin, interleaved):
    pairs, result = cos.shape[-1], x.copy()
    first, second = np.s_[0 : 2 * pairs : 2, 1 : 2 * pairs : 2] if interleaved else np.s_[:pairs, pairs : 2 * pairs]
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result


def attended(q, k, v, start, window):
    """For one row: [heads, steps, size] and [shared heads, keys, size], to [steps, heads · size]."""
    k, v = (each.repeat(len(q) // len(k), 0) for each in (k, v))
    behind = start + np.arange(q.shape[1])[:, None] - np.arange(k.shape[1])
    scores = np.where(
        (behind >= 0) & (behind < (window or np.inf)), q @ k.swapaxes(1, 2) / np.sqrt(q.shape[2]), -np.inf
    )
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(q.shape[1], -1)


def step_with_cache(session, binding, values, is_shared):
    binding.bind_output("y0")
    for past, present, value in zip(("x3", "x4"), ("y1", "y2"), values):
        binding.bind_ortvalue_input(past, value)
        binding.bind_ortvalue_output(present, value) if is_shared else binding.bind_output(present, "gpu")
    session.run_with_iobinding(binding)
    return binding.get_outputs()


@trials(24)
def test_attention_with_a_bound_cache(t):
    """Two calls, on a buffer whose spare room holds NaN or on a cache that grows."""
    dtype, head, shared = t.pick(np.float16, np.float16, np.float32), t.pick(16, 64, 96, 256), t.int(1, 2)
    heads, window, interleaved = shared * t.pick(1, 3, 4), t.pick(0, 0, 50), t.int(0, 1)
    starts, steps = t.pick(([7], 1), ([1100], 1), ([90, 3, 41], 1), ([1030, 500], 1), ([20], 70))
    starts, is_shared = np.array(starts), len(starts) > 1 or t.pick(True, False)
    angles = t.floats(1300, t.pick(head // 2, 8)) * 3
    cos, sin = np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)
    cache = t.floats(2, len(starts), shared, starts.max() + is_shared * (2 * steps + 5), head).astype(dtype)
    for row, start in enumerate(starts):
        cache[:, row, :, start:] = np.nan
    known = [np.float64(cache[:, row, :, :start]) for row, start in enumerate(starts)]
    qkv = np.zeros((len(starts), steps, (heads + 2 * shared) * head), dtype)
    model, _ = one_node(
        "GroupQueryAttention", qkv, None, None, *cache, np.int32(starts), np.int32(0), cos, sin, outputs=3,
        fed=lambda position: position < 7, num_heads=heads, kv_num_heads=shared, do_rotary=1,
        rotary_interleaved=interleaved, local_window_size=window or None, **MICROSOFT,
    )  # fmt: skip
    session = session_of(model, t.device)
    binding, values = session.io_binding(), [gg.OrtValue.ortvalue_from_numpy(each.copy(), "gpu") for each in cache]
    share = 3e-3 if dtype is np.float16 else 2e-5
    for _ in range(2):
        qkv = t.floats(*qkv.shape).astype(dtype)
        for name, feed in ("x0", qkv), ("x5", np.int32(starts + steps - 1)), ("x6", np.int32(starts.max() + steps)):
            binding.bind_cpu_input(name, np.asarray(feed))
        y, *values = step_with_cache(session, binding, values, is_shared)
        for row, start in enumerate(starts):
            q, k, v = np.split(np.float64(qkv[row]).reshape(steps, -1, head).swapaxes(0, 1), [heads, heads + shared])
            q, k = (rotated(each, *np.float64([cos, sin])[:, start : start + steps], interleaved) for each in (q, k))
            known[row] = np.concatenate([known[row], [k, v]], 2)
            assert_near(y.numpy()[row], attended(q, *known[row], start, window), share)
            assert_near([each.numpy()[row, :, : start + steps] for each in values], known[row], share)
        starts = starts + steps


@trials(18)
def test_attention_before_a_matmul(t):
    """On the GPU, the matmul merges the parts of the keys. Some parts are empty, and a mask may hide every key."""
    heads, head, keys = t.pick(1, 6), t.pick(8, 64, 96), t.pick(1, 2, 70, 900)
    q, (k, v), w = t.floats(1, heads, 1, head), t.floats(2, 1, heads, keys, head), t.floats(heads * head, 600)
    is_seen = t.random.random((1, keys)) < t.pick(0, 0.1, 1)
    feeds = {"q": q, "k": k, "v": v, "mask": is_seen}
    nodes = [
        helper.make_node("Attention", list(feeds)[: t.pick(3, 4)], ["a"]),
        helper.make_node("Transpose", ["a"], ["b"], perm=[0, 2, 1, 3]),
        helper.make_node("Reshape", ["b", "shape"], ["c"]),
        helper.make_node("MatMul", ["c", "w"], ["y"]),
    ]
    model = model_of(nodes, feeds, ["y"], {"w": w, "shape": np.array([1, 1, heads * head])}, 23)
    fix_axes(model, feeds, lambda name, axis: name == "q" or axis != (1 if name == "mask" else 2))
    weights = np.exp(np.float64(q) @ k.swapaxes(2, 3) / np.sqrt(head)) * (is_seen if len(nodes[0].input) > 3 else 1)
    mixed = weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    assert_near(session_of(model, t.device).run(None, feeds)[0], mixed.reshape(1, 1, -1) @ w, 1e-5)


@trials(12)
def test_a_rotary_embedding_that_is_spelled_out(t):
    """Some are near misses, which must keep their own meaning."""
    size, interleaved, miss = t.pick(8, 32), t.int(0, 1), t.pick(None, None, None, "sign", "order")
    turned, x = t.pick(size, size // 2), t.floats(2, 3, t.int(1, 4), size)
    feeds = {"x": x, "cos": t.floats(x.shape[2], turned), "sin": t.floats(2, 1, x.shape[2], turned)}
    halves = [(0, turned, 2), (1, turned, 2)] if interleaved else [(0, turned // 2, 1), (turned // 2, turned, 1)]
    nodes, constants = [], {"last": np.array([-1]), "shape": np.array([0, 0, 0, -1])}

    def node(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def cut(of, *bounds):
        constants.update({str(each): np.array([each]) for each in bounds})
        return node("Slice", of, str(bounds[0]), str(bounds[1]), "last", str(bounds[2]))

    leading, halves = cut("x", 0, turned, 1), halves[:: -1 if miss == "order" else 1]
    first, second = (cut(leading, *each) for each in halves)
    parts = [second, node("Neg", first)] if miss == "sign" else [node("Neg", second), first]
    parts = [node("Unsqueeze", each, "last") for each in parts] if interleaved else parts
    quarter = node("Reshape", node("Concat", *parts, axis=-1), "shape")
    y = node("Add", node("Mul", leading, "cos"), node("Mul", "sin", quarter))
    y = node("Concat", y, cut("x", turned, size, 1), axis=-1)
    model = model_of(nodes, feeds, [y], constants, 21)
    fix_axes(model, feeds, lambda name, axis: axis == feeds[name].ndim - 1)
    session = session_of(model, t.device)

    a, b = (x[..., slice(*each)] for each in halves)
    expected = np.stack([b, -a] if miss == "sign" else [-b, a], -1 if interleaved else -2).reshape(
        *x.shape[:-1], turned
    )
    expected = np.concatenate([x[..., :turned] * feeds["cos"] + expected * feeds["sin"], x[..., turned:]], -1)
    assert_near(session.run(None, feeds)[0], expected, 1e-6)
    if t.device == "gpu":
        assert any(step.what.startswith("rotary") for step in session.explain(feeds)) == (miss is None)


@pytest.mark.parametrize("form", ["q4f16", "q4", "f32"])
def test_a_decoders_layer_is_five_gpu_kernels(gpu, tmp_path, form):
    write_onnx(RandomWeights(PRESETS["tiny"]), form, path := tmp_path / "m.onnx")
    ours, theirs = Decoder(path, device=gpu), Decoder(path, reference=True)
    for each in ours, theirs:
        each.start([40], room=64)
    token = np.array([[7]])
    assert_near(ours.step(token), np.float64(theirs.step(token)), 1e-5 if form == "f32" else 3e-2)
    steps = [step.what.split()[0] for step in ours.session._runtime.explain(lambda: ours.step(token))]
    layer = ["normalize", "cache", "merge", "normalize", "matvec"]
    assert [each for each in steps if each not in ("check_index", "take", "copy")] == [*layer * 2, "normalize"]
