"""`weights=`, and MatMulNBits in 4 bits, against numpy on the values that the `gguf` package decodes."""

import gguf
import numpy as np
import onnx
import pytest
from small_models import model, normal

import ggml_py as gg
from ggml_py.onnx.loading.tensors import WEIGHT_TYPES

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


def assert_narrow(session, device, feeds, weights, matmuls=1, lookups=0):
    if device == "cpu":
        expected = [f"ggml get_rows {weights}"] * lookups + [f"ggml mul_mat {weights}"] * matmuls
        assert ggml_steps(session, feeds) == expected
    else:
        kinds = (f"matvec {weights} ", f"matmul {weights} ")
        assert sum(step.what.startswith(kinds) for step in session.explain(feeds)) == matmuls


def check_tied_model(device, weights, precision="exact", shapes=((1, 1), (2, 3), (3, 11))):
    proto = model(TIED, table=TABLE, up=UP, bias=BIAS, head=TABLE.T.copy())
    session = gg.InferenceSession(proto, device=device, weights=weights, precision=precision)
    table, up = decoded(TABLE, weights), decoded(UP.T, weights).T
    for shape in shapes:
        ids = np.random.default_rng(0).integers(-40, 40, shape)
        rows, y = session.run(None, {"ids": ids})
        assert_near(rows, table[ids], 1e-3)
        assert_near(y, np.maximum(table[ids] @ up + BIAS, 0) @ table.T, 2e-2)  # activations have 8 bits
    assert_narrow(session, device, {"ids": ids}, weights, 2, 1)
    with pytest.raises(gg.OutOfRange):
        session.run(None, {"ids": [[40]]})


@pytest.mark.parametrize("weights", WEIGHT_TYPES)
def test_every_type_on_the_cpu(weights):
    check_tied_model("cpu", weights)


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


@pytest.mark.parametrize("weights", ["f16", "q8_0", "q4_k"])
@pytest.mark.parametrize("factor", [1, 2.0**-8])
def test_float16_models_have_narrow_weights_too(tmp_path, weights, factor):
    table = np.float16(TABLE * factor)
    given = {"table": table, "up": np.float16(UP / 16), "bias": np.float16(BIAS), "head": table.T.copy()}
    gg.convert(model(TIED.replace("float", "float16"), **given), tmp_path / "m.gguf", weights)
    session, ids = gg.InferenceSession(tmp_path / "m.gguf", device="cpu"), np.array([[3, 39, -2]])
    table, up = decoded(np.float32(table) / factor, weights) * factor, decoded(np.float32(given["up"].T), weights).T
    rows, y = session.run(None, {"ids": ids})
    assert rows.dtype == y.dtype == np.float16
    assert_near(rows, table[ids], 1e-3)
    assert_near(y, np.maximum(table[ids] @ up + BIAS, 0) @ table.T, 2e-2)
    assert ggml_steps(session, {"ids": ids}) == [f"ggml get_rows {weights}", *[f"ggml mul_mat {weights}"] * 2]


def test_other_readers_get_the_decoded_values():
    text = "g (float[2, 256] x) => (float[2, 256] y, float[256, 256] z) { y = MatMul(x, w) z = Neg(w) }"
    session = gg.InferenceSession(model(text, w=UP), device="cpu", weights="q4_0")
    np.testing.assert_array_equal(session.run(None, {"x": UP[:2]})[1], -decoded(UP.T, "q4_0").T)


@pytest.mark.parametrize(
    ("weights", "scale", "message"),
    [("q9", 1, "one of f16"), (8, 1, "one of f16"), ("q8_0", np.inf, "'w' cannot be")],
)
def test_what_cannot_be_stored_is_an_error(weights, scale, message):
    proto = model("g (float[2, 256] x) => (float[2, 256] y) { y = MatMul(x, w) }", w=UP * np.float32(scale))
    with pytest.raises(gg.InvalidArgument, match=message):
        gg.InferenceSession(proto, device="cpu", weights=weights)


def four_bit_model(block, has_zeros, level=0, factors=1, bias_factor=1, pruned=0):
    """With the matrix and the bias that it stands for. The first `pruned` rows of the matrix are zero."""
    random, shape = np.random.default_rng(0), (72, 192 // block)
    levels, zeros = random.integers(0, 16, (*shape, block), np.uint8), random.integers(0, 16, (72, 12), np.uint8)
    levels[:, 0, :pruned] = zeros[:, :1] if has_zeros else 8
    scales, bias = np.float32(random.uniform(-1, 1, shape) * factors), normal(72) * np.float32(bias_factor)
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
    session, may_overflow = gg.InferenceSession(tmp_path / "m.gguf", device="cpu"), bool(level or weights)
    assert_near(session.run(None, {"x": x})[0], x @ w + bias, 1e-2 if may_overflow else 1e-5)
    assert ggml_steps(session, {"x": x}) == [f"ggml mul_mat q{4 + has_zeros}_0"] * may_overflow
    assert (tmp_path / "m.gguf").stat().st_size < w.size * 0.8


@pytest.mark.parametrize(("position", "name"), [(1, "B"), (2, "scales"), (3, "zero_points"), (5, "bias")])
def test_four_bit_operands_of_another_shape_are_refused(position, name):
    proto, _, _ = four_bit_model(32, True, 4)
    next(each for each in proto.graph.initializer if each.name == proto.graph.node[0].input[position]).dims.insert(0, 1)
    with pytest.raises(gg.InvalidArgument, match=f"{name} has shape"):
        gg.InferenceSession(proto, device="cpu").run(None, {"x": normal(1, 1, 192)})


@pytest.mark.parametrize("shape", [(72,), (1,), (), (1, 72), (4, 72)])
def test_a_four_bit_products_bias_that_is_fed_does_not_broadcast(device, shape):
    proto, w, _ = four_bit_model(32, True, 4)
    proto.graph.initializer.remove(next(each for each in proto.graph.initializer if each.name == "bias"))
    proto.graph.input.append(onnx.helper.make_tensor_value_info("bias", onnx.TensorProto.FLOAT, None))
    session = gg.InferenceSession(proto, device=device)
    feeds = {"x": normal(1, 4, 192), "bias": np.asarray(normal(*shape) * 100, np.float32)}
    if shape == (72,):
        assert_near(session.run(None, feeds)[0], feeds["x"] @ w + feeds["bias"], 1e-2)
        assert ggml_steps(session, feeds) == ["ggml mul_mat q5_0"] * (device == "cpu")
    else:
        with pytest.raises(gg.InvalidArgument, match="bias has shape"):
            session.run(None, feeds)


def assert_rows_near(actual, expected, share=3e-2):
    """Each row is measured by its own largest value."""
    peaks = np.abs(expected).max(-1, keepdims=True)
    assert (np.abs(actual - expected) <= share * peaks).all()


def product_model(w):
    return model(f"g (float[n, {len(w)}] x) => (float[n, {w.shape[1]}] y) {{ y = MatMul(x, w) }}", w=np.float32(w))


def in_small_batches(session, x):
    return np.concatenate([session.run(None, {"x": x[..., at : at + 4, :]})[0] for at in range(0, x.shape[-2], 4)], -2)


MAGNITUDES = np.float32([0, 1e-36, 1e-20, 1e-7, 1e-4, 1, 3e3, 1e5, 1e8, 1e20, 1e30, 1e35])[:, None]
SOME_TYPES = [*(("cpu", weights) for weights in WEIGHT_TYPES), ("gpu", "f16"), ("gpu", "q4_1")]


@pytest.mark.parametrize(("device", "weights"), SOME_TYPES, indirect=["device"])
def test_activations_keep_the_range_of_float32(device, weights):
    session = gg.InferenceSession(product_model(UP), device=device, weights=weights)
    w = decoded(UP.T, weights).T.astype(float)
    for x in normal(12, 256) * MAGNITUDES, np.ones(256, np.float32) * MAGNITUDES:
        assert_rows_near(in_small_batches(session, x), x @ w)
        assert_rows_near(session.run(None, {"x": x})[0], x @ w)


@pytest.mark.parametrize(("device", "weights"), SOME_TYPES, indirect=["device"])
def test_each_size_of_a_lone_row_is_right(device, weights):
    """Near the ends of float16's range too. An ordinary row in between keeps the session from starting with scaling."""
    session = gg.InferenceSession(product_model(UP), device=device, weights=weights)
    w, ordinary = decoded(UP.T, weights).T.astype(float), normal(1, 256)
    for row in (
        ordinary,
        np.ones((1, 256), np.float32),
        np.float32(np.arange(256) < 32)[None],
        np.eye(1, 256, dtype="f"),
    ):
        for exponent in -100, *range(-20, 20), 100:
            for x in row * np.float32(2.0**exponent), ordinary:
                assert_rows_near(session.run(None, {"x": x})[0], x @ w)


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_only_a_run_that_leaves_the_range_pays_for_scaling(device, precision):
    text = """g (float[b, n, 256] x, float gain) => (float[b, n, 256] y) {
        a = Tanh(x)  p = MatMul(a, w)  c = Mul(p, gain)  q = MatMul(c, w)  d = Div(q, gain)  y = MatMul(d, w) }"""
    session = gg.InferenceSession(model(text, w=UP), device=device, weights="q8_0", precision=precision)
    w = decoded(UP.T, "q8_0").T.astype(float)
    for shape, gain in ((1, 1), 1), ((1, 1), 1e-9), ((2, 2), 1), ((1, 3), 1e9), ((1, 2), 1):
        feeds = {"x": normal(*shape, 256), "gain": np.array(gain, np.float32)}
        assert_rows_near(session.run(None, feeds)[0], np.tanh(feeds["x"]) @ w @ w @ w)
        assert any("bitcast" in step.what for step in session.explain(feeds)) == (gain != 1 and device == "cpu")


def test_many_rows_are_scaled_without_being_measured(monkeypatch):
    monkeypatch.setattr("ggml_py.compiler.row_scaling._MOST_MEASURED", 1024)
    session, x = gg.InferenceSession(product_model(UP), device="cpu", weights="q8_0"), normal(12, 256) * MAGNITUDES
    assert_rows_near(session.run(None, {"x": x})[0], x @ UP.astype(float))
    assert ggml_steps(session, {"x": x}) == ["ggml mul_mat q8_0"]


@pytest.mark.parametrize(("device", "weights"), SOME_TYPES, indirect=["device"])
@pytest.mark.parametrize("rows", [4, 12])
def test_infinity_and_nan_come_through_in_their_own_rows(device, weights, rows):
    session, x = gg.InferenceSession(product_model(UP), device=device, weights=weights), normal(rows, 256)
    x[0, 0], x[1, 100], x[2, 255] = np.nan, np.inf, -np.inf
    (y,), w = session.run(None, {"x": x}), decoded(UP.T, weights).T
    assert np.isnan(y[0]).all()
    rounds_to_bytes = (device == "cpu" or rows > 8) and weights not in ("f16", "bf16")
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(y[1:3], np.nan if rounds_to_bytes else x[1:3] @ w)
    assert_rows_near(y[3], x[3] @ w)


@pytest.mark.parametrize(("device", "weights"), SOME_TYPES, indirect=["device"])
def test_weights_keep_the_range_of_float32(tmp_path, device, weights):
    """Powers of two, so that the rows hold the same levels as they do at an ordinary size."""
    factors = np.float32(2) ** np.linspace(-90, 90, 40).round().astype(np.float32)[:, None]
    text = """g (int64[n] ids, float[n, 256] x) => (float[n, 256] rows, float[n, 40] y, float[40, 256] z) {
        rows = Gather(table, ids)  y = MatMul(x, head)  z = Neg(table) }"""
    gg.convert(model(text, table=TABLE * factors, head=(TABLE * factors).T.copy()), tmp_path / "m.gguf", weights)
    session = gg.InferenceSession(tmp_path / "m.gguf", device=device)
    feeds, table = {"ids": np.array([0, 19, -1]), "x": normal(3, 256)}, decoded(TABLE, weights)
    rows, y, z = session.run(None, feeds)
    assert_rows_near(rows, (table * factors)[feeds["ids"]], 1e-3)
    assert_rows_near(y / factors.T, feeds["x"] @ table.T)
    assert_rows_near(-z, table * factors, 1e-3)
    assert_narrow(session, device, feeds, weights, 1, 1)


@pytest.mark.parametrize(("of_x", "of_w"), [(5e37, 1e-30), (1e-30, 1e28), (1e-30, 1e37), (1e-12, 1e-20)])
def test_huge_and_tiny_operands_meet(device, of_x, of_w):
    x, w = normal(4, 256) * np.float32(of_x), UP * np.float32(of_w)
    (y,) = gg.InferenceSession(product_model(w), device=device, weights="q8_0").run(None, {"x": x})
    assert_rows_near(y, x.astype(float) @ w)


def test_a_blocks_sum_may_be_beyond_float32_before_it_is_scaled(device):
    x, w = np.eye(1, 256, 7, np.float32) * np.float32(3e38), UP / 8
    (y,) = gg.InferenceSession(product_model(w), device=device, weights="q8_0").run(None, {"x": x})
    assert_rows_near(y, x.astype(float) @ w)


def test_an_operand_that_is_made_from_integers(device):
    text = "g (int64[n, 256] x) => (float[n, 256] y) { wide = Cast<to = 1>(x)  y = MatMul(wide, w) }"
    session, x = gg.InferenceSession(model(text, w=UP), device=device, weights="q8_0"), np.int64(normal(4, 256) * 1e9)
    assert_rows_near(session.run(None, {"x": x})[0], x @ UP)


@pytest.mark.parametrize("has_zeros", [False, True])
def test_four_bit_weights_take_activations_of_any_size(device, has_zeros):
    proto, w, _ = four_bit_model(32, has_zeros, 4, bias_factor=0)
    x = np.abs(normal(1, 12, 192)) * MAGNITUDES
    assert_rows_near(in_small_batches(gg.InferenceSession(proto, device=device), x), x @ w)


@pytest.mark.parametrize(
    ("factors", "may_overflow"),
    [(1e-12, True), (1e9, True), (np.logspace(-20, 20, 72)[:, None], True), (np.logspace(-15, 0, 6), False)],
    ids=["tiny", "huge", "by column", "within a column"],
)
def test_four_bit_weights_take_scales_of_any_size(device, factors, may_overflow):
    proto, w, _ = four_bit_model(32, True, 4, factors, bias_factor=0)
    session, x = gg.InferenceSession(proto, device=device), normal(1, 4, 192)
    x[0, 0, 32:] = 0  # so that only the first block counts
    error, terms = np.abs(session.run(None, {"x": x})[0] - x @ w), np.abs(x) @ np.abs(w)
    assert (error <= 2e-2 * terms).all()
    assert ggml_steps(session, {"x": x}) == ["ggml mul_mat q5_0"] * (may_overflow and device == "cpu")


@pytest.mark.parametrize("is_converted", [False, True])
def test_scaled_weights_that_are_also_inputs_are_narrow_unless_fed(tmp_path, device, is_converted):
    factors = np.float32(2) ** np.linspace(-90, 90, 40).round().astype(np.float32)[:, None]
    text = """g (int64[n] ids, float[n, 256] x, float[40, 256] table, float[256, 40] head)
        => (float[n, 256] rows, float[n, 40] y, float[40, 256] table) {
        rows = Gather(table, ids)  y = MatMul(x, head) }"""
    source = model(text, table=TABLE * factors, head=(TABLE * factors).T.copy())
    if is_converted:
        gg.convert(source, source := tmp_path / "m.gguf", "q8_0")
    session = gg.InferenceSession(source, device=device, weights="q8_0")
    assert [each.name for each in session.get_overridable_initializers()] == ["table", "head"]
    feeds, table = {"ids": np.array([0, 19, -1]), "x": normal(3, 256)}, decoded(TABLE, "q8_0")
    rows, y, whole = session.run(None, feeds)
    assert_rows_near(rows, (table * factors)[feeds["ids"]], 1e-3)
    assert_rows_near(y / factors.T, feeds["x"] @ table.T)
    assert_rows_near(whole, table * factors, 1e-3)
    assert_narrow(session, device, feeds, "q8_0", 1, 1)
    rows, y, _ = session.run(None, feeds | {"table": TABLE, "head": TABLE.T})
    np.testing.assert_array_equal(rows, TABLE[feeds["ids"]])
    assert_rows_near(y, feeds["x"] @ TABLE.T, 1e-5)


@pytest.mark.parametrize("has_zeros", [False, True])
def test_four_bit_weights_of_zero_let_no_outlier_through(device, has_zeros):
    proto, w, _ = four_bit_model(32, has_zeros, 4, bias_factor=0, pruned=32)
    session, x = gg.InferenceSession(proto, device=device), normal(1, 4, 192)
    for outlier in 1e3, 1e4, 1e5:
        x[..., 5] = outlier
        assert_rows_near(session.run(None, {"x": x})[0], x @ w, 2e-2)


def test_zero_points_that_are_all_in_the_middle_take_no_fifth_bit():
    (proto, w, bias), x = four_bit_model(32, False, 4), normal(1, 4, 192)
    zeros = next(each for each in proto.graph.initializer if each.name == "zeros")
    zeros.CopyFrom(onnx.numpy_helper.from_array(np.full((72, 3), 0x88, np.uint8), "zeros"))
    proto.graph.node[0].input[3] = "zeros"
    session = gg.InferenceSession(proto, device="cpu")
    assert_near(session.run(None, {"x": x})[0], x @ w + bias, 1e-2)
    assert ggml_steps(session, {"x": x}) == ["ggml mul_mat q4_0"]


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("is_long", [False, True])
def test_quiet_blocks_count_where_weights_ignore_the_loud_one(monkeypatch, device, has_zeros, is_long):
    if is_long:
        monkeypatch.setattr("ggml_py.compiler.row_scaling._MOST_MEASURED", 0)
    monkeypatch.setattr("ggml_py.compiler.row_scaling._LARGEST_PIECE", 5000)
    proto, w, _ = four_bit_model(32, has_zeros, 4, 1e-9 if is_long else 1, bias_factor=0, pruned=32)
    session = gg.InferenceSession(proto, device=device, host="forbid")
    for quiet, loud in *((10.0**-power, 1) for power in range(13)), (1e-20, 1e35), (1, 1e12):
        x = normal(1, 2, 192) * np.float32(quiet)
        x[0, 1, 5] = loud
        for each in x, normal(1, 2, 192):
            assert_rows_near(session.run(None, {"x": each})[0], each @ w, 2e-2)


@pytest.mark.parametrize(("device", "weights"), SOME_TYPES, indirect=["device"])
@pytest.mark.parametrize("pruned", ["a block", "an element", "for half the outputs"])
def test_quiet_blocks_count_with_every_type(device, weights, pruned):
    w = normal(500 if weights == "f16" else 512, 128)
    w[{"a block": np.s_[:256], "an element": 5, "for half the outputs": np.s_[:256, ::2]}[pruned]] = 0
    session = gg.InferenceSession(product_model(w), device=device, weights=weights)
    w = decoded(w.T, weights).T.astype(float)
    for quiet in 1e-6, 1e-9, 1e-30:
        x = normal(2, len(w), seed=1) * np.float32(quiet)
        x[:, :256] = np.arange(256) == 5
        assert_rows_near(session.run(None, {"x": x})[0][:, ::2], x @ w[:, ::2])


def test_zeros_and_quiet_blocks_that_do_not_count_cause_no_repeat(device):
    session, x = gg.InferenceSession(product_model(UP), device=device, weights="q8_0"), normal(3, 256)
    x[0], x[1, 32:], x[2, 64:] = 0, 0, 1e-9
    assert_rows_near(session.run(None, {"x": x})[0], x @ UP.astype(float))
    assert not any("bitcast" in step.what for step in session.explain({"x": x}))
