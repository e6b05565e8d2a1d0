"""`weights=`, and MatMulNBits in 4 bits, against numpy on the values that the `gguf` package decodes."""

import itertools

import gguf
import numpy as np
import onnx
import pytest
from small_models import model, normal

import ggml_py as gg
from ggml_py.onnx.operators import nibbles
from ggml_py.plan.quantized import WEIGHT_TYPES

TIED = """g (int64[b, n] ids) => (float[b, n, 256] rows, float[b, n, 40] y) {
    rows = Gather(table, ids)
    hidden = MatMul(rows, up)
    shifted = Add(hidden, bias)
    active = Relu(shifted)
    y = MatMul(active, head)
}"""
TABLE, UP, BIAS = normal(40, 256), normal(256, 256, seed=1), normal(256, seed=2)


def decoded(rows, weights):
    if weights in ("f16", "bf16"):
        kind = gguf.GGMLQuantizationType[weights.upper()]
        return gguf.dequantize(gguf.quantize(np.ascontiguousarray(rows), kind), kind)
    return gguf.dequantize(gg.quantize(rows, gg.Type[weights.upper()]).data, gguf.GGMLQuantizationType[weights.upper()])


def assert_near(actual, expected, share):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max())


def ggml_steps(session, feeds):
    steps = (step.what.split(" -> ")[0] for step in session.explain(feeds))
    return [step for step in steps if step.startswith(("ggml mul_mat ", "ggml get_rows "))]


def check_tied_model(device, weights, precision="exact", shapes=((1, 1), (2, 3), (3, 11))):
    proto = model(TIED, table=TABLE, up=UP, bias=BIAS, head=TABLE.T.copy())
    session = gg.InferenceSession(proto, device=device, weights=weights, precision=precision)
    table, up = decoded(TABLE, weights), decoded(UP.T, weights).T
    for shape in shapes:
        ids = np.random.default_rng(0).integers(-40, 40, shape)
        rows, y = session.run(None, {"ids": ids})
        assert_near(rows, table[ids], 1e-3)
        assert_near(y, np.maximum(table[ids] @ up + BIAS, 0) @ table.T, 2e-2)  # activations have 8 bits
    assert ggml_steps(session, {"ids": ids}) == [f"ggml get_rows {weights}", *[f"ggml mul_mat {weights}"] * 2]
    with pytest.raises(gg.OutOfRange):
        session.run(None, {"ids": [[40]]})


@pytest.mark.parametrize("weights", WEIGHT_TYPES)
def test_every_type_on_the_cpu(weights):
    check_tied_model("cpu", weights)


def test_one_token_on_the_gpu(gpu):
    check_tied_model(gpu, "q8_0", shapes=[(1, 1)])


@pytest.mark.slow  # lavapipe takes half a minute to compile each of ggml's tiled products
@pytest.mark.parametrize(("weights", "precision"), [("f16", "exact"), ("q8_0", "exact"), ("q4_0", "fast")])
def test_on_the_gpu(gpu, weights, precision):
    check_tied_model(gpu, weights, precision)


@pytest.mark.parametrize(("depth", "steps"), [(96, ["ggml mul_mat q8_0"]), (100, [])])
def test_rows_that_are_not_whole_blocks(depth, steps):
    w, x = normal(64, depth), normal(3, depth, seed=1)
    proto = model(f"g (float[3, {depth}] x) => (float[3, 64] y) {{ y = Gemm<transB = 1>(x, w) }}", w=w)
    session = gg.InferenceSession(proto, device="cpu", weights="q4_k")
    assert_near(session.run(None, {"x": x})[0], x @ w.T, 2e-2 if steps else 1e-5)
    assert ggml_steps(session, {"x": x}) == steps


def test_other_readers_get_the_decoded_values():
    text = "g (float[2, 256] x) => (float[2, 256] y, float[256, 256] z) { y = MatMul(x, w) z = Neg(w) }"
    session = gg.InferenceSession(model(text, w=UP), device="cpu", weights="q4_0")
    np.testing.assert_array_equal(session.run(None, {"x": UP[:2]})[1], -decoded(UP.T, "q4_0").T)


@pytest.mark.parametrize(
    ("weights", "scale", "message"),
    [("q9", 1, "one of f16"), (8, 1, "one of f16"), ("f16", 1e6, "'w' cannot be"), ("q8_0", np.inf, "'w' cannot be")],
)
def test_what_cannot_be_stored_is_an_error(weights, scale, message):
    proto = model("g (float[2, 256] x) => (float[2, 256] y) { y = MatMul(x, w) }", w=UP * np.float32(scale))
    with pytest.raises(gg.InvalidArgument, match=message):
        gg.InferenceSession(proto, device="cpu", weights=weights)


def four_bit_model(block, has_zeros, level=0):
    """With the matrix and the bias that it stands for."""
    random, shape = np.random.default_rng(0), (72, 192 // block)
    levels, zeros = random.integers(0, 16, (*shape, block), np.uint8), random.integers(0, 16, (72, 12), np.uint8)
    scales, bias = random.uniform(-1, 1, shape).astype(np.float32), normal(72)
    pack = lambda each: each[..., ::2] | each[..., 1::2] << 4  # noqa: E731
    proto = model(
        f"""g (float[b, n, 192] x) => (float[b, n, 72] y) {{
            y = com.microsoft.MatMulNBits<K = 192, N = 72, block_size = {block}, accuracy_level = {level}>(
                x, w, scales, {"zeros" if has_zeros else '""'}, "", bias) }}""",
        w=pack(levels), scales=scales, bias=bias, zeros=pack(zeros)[:, : (shape[1] + 1) // 2].copy(),
    )  # fmt: skip
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    w = (levels.astype(float) - (zeros[:, : shape[1], None] if has_zeros else 8)) * scales[..., None]
    return proto, w.reshape(72, -1).T, bias


@pytest.mark.parametrize("block", [32, 64])
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("level", "weights"), [(4, None), (0, "q8_0"), (0, None)])
def test_four_bit_weights_use_ggmls_kernels_where_that_is_allowed(tmp_path, block, has_zeros, level, weights):
    (proto, w, bias), x = four_bit_model(block, has_zeros, level), normal(2, 5, 192)
    gg.convert(proto, tmp_path / "m.gguf", weights)
    session, is_narrow = gg.InferenceSession(tmp_path / "m.gguf", device="cpu"), bool(level or weights)
    assert_near(session.run(None, {"x": x})[0], x @ w + bias, 1e-2 if is_narrow else 1e-5)
    assert ggml_steps(session, {"x": x}) == [f"ggml mul_mat q4_{int(has_zeros)}"] * is_narrow
    assert (tmp_path / "m.gguf").stat().st_size < w.size * 0.8


@pytest.mark.parametrize(("block", "has_zeros"), [(16, True), (64, False)])
def test_four_bit_weights_are_otherwise_decoded_a_piece_at_a_time(monkeypatch, device, block, has_zeros):
    monkeypatch.setattr(nibbles, "_LARGEST_PIECE", 5000)
    proto, w, bias = four_bit_model(block, has_zeros)
    session = gg.InferenceSession(proto, device=device, host="forbid")
    for shape in (1, 1), (2, 5), (1, 0):
        x = normal(*shape, 192)
        np.testing.assert_allclose(session.run(None, {"x": x})[0], x @ w + bias, rtol=0, atol=1e-5 * 200)
    decodes = ["round" in step.what for step in session.explain({"x": normal(1, 1, 192)})]
    assert [key for key, _ in itertools.groupby(decodes)].count(True) >= 3
