"""Each of the CPU's kernels for a matrix in blocks, against float64."""

import itertools
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from platforms import needs_onednn

import ggml_py as gg
from ggml_py.backends.ggml import kernels
from ggml_py.backends.numpy.kernels import take
from ggml_py.backends.onednn.library import find_library
from ggml_py.ir.blocks import unpack

COLUMNS, DEPTH = 72, 384


@pytest.fixture(params=["oneDNN", "ggml alone"])
def has_onednn(request, monkeypatch):
    if request.param != "oneDNN":
        monkeypatch.setenv("GGML_PY_ONEDNN", "off")
    return bool(find_library())


def packed(fields, bits):
    fields = np.pad(fields, [(0, 0)] * (fields.ndim - 1) + [(0, -fields.shape[-1] % (8 // bits))])
    return np.uint8(fields.reshape(*fields.shape[:-1], -1, 8 // bits) @ (1 << np.arange(0, 8, bits)))


def tied_model(
    dtype, bits=4, block=32, has_zeros=False, level=0, columns=COLUMNS, depth=DEPTH, *, scales_in=None, ignored=()
):
    """A matmul and a lookup that share a matrix, and its values."""
    random, blocks = np.random.default_rng(bits + block), depth // block
    levels = random.integers(0, 2**bits, (columns, blocks, block), np.uint8)
    zeros = random.integers(0, 2**bits, (columns, blocks), np.uint8)
    scales = random.uniform(0.2, 1, zeros.shape) * random.choice([-1, 1], zeros.shape) / 2**bits
    scales = scales.astype(scales_in or dtype).astype(dtype)
    levels.reshape(columns, depth)[:, ignored] = 2 ** (bits - 1)
    w = (levels.astype(float) - (zeros[..., None] if has_zeros else 2 ** (bits - 1))) * scales[..., None]
    given = {"w": packed(levels, bits), "scales": scales, "shape": np.array([columns, -1])}
    given |= {"zeros": packed(zeros, bits)} if has_zeros else {}
    numbers, shared = ["scales", *["zeros"] * has_zeros], {"domain": "com.microsoft", "bits": bits, "block_size": block}
    nodes = [
        helper.make_node(
            "MatMulNBits", ["x", "w", *numbers], ["y"], K=depth, N=columns, accuracy_level=level, **shared
        ),
        helper.make_node("Reshape", ["w", "shape"], ["table"]),
        helper.make_node("GatherBlockQuantized", ["table", "ids", *numbers], ["rows"], **shared),
    ]
    port, real = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    inputs = [port("x", real, ["n", depth]), port("ids", onnx.TensorProto.INT64, ["m"])]
    outputs = [port(name, real, [None, None]) for name in ("y", "rows")]
    graph = helper.make_graph(
        nodes, "g", inputs, outputs, [numpy_helper.from_array(x, name) for name, x in given.items()]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), w.reshape(columns, depth)


def feeds_of(rows, dtype, depth=DEPTH):
    return {"x": np.random.default_rng(rows).standard_normal((rows, depth)).astype(dtype), "ids": np.array([5, -1, 0])}


def assert_rows_near(actual, expected, share):
    assert (abs(actual - expected) <= share * abs(expected).max(-1, keepdims=True)).all()


def steps_of(session, feeds):
    return " ".join(step.what for step in session.explain(feeds))


KINDS = {"exact": (np.float32, 0, 1e-5), "half": (np.float16, 0, 1e-3), "coarse": (np.float32, 4, 2e-2)}


@pytest.mark.parametrize(("bits", "has_zeros"), list(itertools.product([2, 4, 8], [False, True])))
@pytest.mark.parametrize("kind", KINDS)
def test_each_form_keeps_its_accuracy(has_onednn, kind, bits, has_zeros):
    dtype, level, share = KINDS[kind]
    for block, columns in (16, 72), (32, 72), (128, 37):
        model, w = tied_model(dtype, bits, block, has_zeros, level, columns)
        session = gg.InferenceSession(model, device="cpu")
        for rows in 1, 5, 16, 17, 70, 0:
            feeds = feeds_of(rows, dtype)
            y, picked = session.run(None, feeds)
            assert_rows_near(y, feeds["x"] @ w.T, share)
            assert_rows_near(picked, w[feeds["ids"]], min(share, 1e-3))


@needs_onednn
@pytest.mark.parametrize(
    ("kind", "bits", "has_zeros", "for_few"),
    [
        ("exact", 4, True, "oneDNN matmul"),
        ("half", 4, False, "mul_mat q4_0"),
        ("half", 4, True, "mul_mat q4_0"),
        ("coarse", 8, True, "mul_mat q8_0"),
        ("coarse", 8, False, "mul_mat q8_0"),
    ],
)
def test_few_rows_go_to_ggml_if_they_may_be_rounded_and_many_to_onednn(kind, bits, has_zeros, for_few):
    dtype, level, _ = KINDS[kind]
    session = gg.InferenceSession(tied_model(dtype, bits, 32, has_zeros, level)[0], device="cpu")
    assert for_few in steps_of(session, feeds_of(2, dtype))
    assert "oneDNN matmul" in steps_of(session, feeds_of(40, dtype))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("columns", [2, 37, 72, 203, 264])  # ggml repacks a matrix with whole groups of 8 rows
def test_ggml_takes_any_number_of_rows_at_a_time(monkeypatch, bits, columns):
    model, w = tied_model(np.float32, bits, level=4, columns=columns, scales_in=np.float16)
    for rows_at_a_time, threads, vectors in (1, 3, 1), (5, 1, 3), (5, 2, 1), (13, 3, 2), (1000, 3, 1):
        monkeypatch.setattr(kernels, "_SWEEP", rows_at_a_time * vectors * DEPTH // 32 * (4 * bits + 2))
        session = gg.InferenceSession(model, device="cpu", threads=threads)
        x = np.random.default_rng([rows_at_a_time, threads]).integers(-127, 128, (vectors, DEPTH))
        x[:, ::32] = 127  # so that rounding to 8 bits loses nothing
        feeds = {"x": np.float32(x), "ids": np.array([0])}
        assert_rows_near(session.run(None, feeds)[0], x @ w.T, 1e-5)
        assert "mul_mat" in steps_of(session, feeds)


@pytest.mark.parametrize("rows", [1, 40])
def test_a_float16_model_keeps_its_range(has_onednn, rows):
    model, w = tied_model(np.float16)
    session, feeds = gg.InferenceSession(model, device="cpu"), feeds_of(rows, np.float32)
    for exponent in -12, -8, -4, 0, 10:
        x = np.float16(feeds["x"] * 2.0**exponent)
        assert_rows_near(session.run(None, feeds | {"x": x})[0], x @ w.T, 1e-3)
    assert "mul_mat q4_0" in steps_of(session, feeds_of(1, np.float16))


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_what_is_not_finite_stays_in_its_row(has_onednn, kind, rows, odd):
    dtype, level, share = KINDS[kind]
    (model, w), feeds = tied_model(dtype, level=level), feeds_of(rows, dtype)
    feeds["x"][0, 100] = odd
    y, _ = gg.InferenceSession(model, device="cpu").run(None, feeds)
    assert not np.isfinite(y[0]).any()
    assert_rows_near(y[1:], feeds["x"][1:] @ w.T, share)


@pytest.mark.parametrize("kind", ["exact", "coarse"])
def test_many_rows_keep_the_range_of_float32(has_onednn, kind):
    dtype, level, share = KINDS[kind]
    (model, w), feeds = tied_model(dtype, level=level), feeds_of(40, dtype)
    feeds["x"] *= np.logspace(-30, 30, 40, dtype=dtype)[:, None]
    assert_rows_near(gg.InferenceSession(model, device="cpu").run(None, feeds)[0], feeds["x"] @ w.T, share)


@pytest.mark.parametrize("kind", KINDS)
def test_a_mapped_matrix_is_never_expanded(tmp_path, monkeypatch, has_onednn, kind):
    monkeypatch.setattr("ggml_py.backends.host_memory._LARGEST_NOTED_BLOCK", 0)  # which is never touched
    dtype, level, share = KINDS[kind]
    model, w = tied_model(dtype, level=level, columns=4096, depth=2048)
    onnx.save_model(model, tmp_path / "m.onnx", save_as_external_data=True)
    tracemalloc.start()
    try:
        session = gg.InferenceSession(tmp_path / "m.onnx", device="cpu")
        runs = [feeds_of(rows, dtype, 2048) for rows in (20, 1, 20)]
        results = [session.run(None, feeds)[0] for feeds in runs]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2 * w.size
    for y, feeds in zip(results, runs):
        assert_rows_near(y, feeds["x"] @ w.T, share)


@pytest.mark.parametrize(("bits", "has_zeros"), [(2, True), (4, False), (4, True), (8, False)])
def test_float32_goes_to_ggml_in_three_parts_if_float16_holds_the_scales(has_onednn, bits, has_zeros):
    model, w = tied_model(np.float32, bits, 64, has_zeros, scales_in=np.float16)
    session = gg.InferenceSession(model, device="cpu")
    assert "mul_mat q" in steps_of(session, feeds_of(8, np.float32))
    for rows, size in itertools.product([1, 3, 8, 9], [1, 1e-3, 4e-5, 1e-6, 1e-30, 1e3, 1e30]):
        feeds = feeds_of(rows, np.float32)
        feeds["x"][-1] *= size
        assert_rows_near(session.run(None, feeds)[0], feeds["x"] @ w.T, 1e-5)


@pytest.mark.parametrize("kind", ["exact", "half"])
def test_a_large_value_that_the_weights_ignore_costs_no_accuracy(has_onednn, kind):
    dtype, _, share = KINDS[kind]
    (model, w), feeds = tied_model(dtype, scales_in=np.float16, ignored=[70]), feeds_of(2, dtype)
    feeds["x"][:, 70] = 50_000
    assert_rows_near(gg.InferenceSession(model, device="cpu").run(None, feeds)[0], feeds["x"] @ w.T, share)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_tied_float16_matrix_is_stored_once_as_it_is(tmp_path, monkeypatch, has_onednn, is_mapped):
    monkeypatch.setattr("ggml_py.backends.host_memory._LARGEST_NOTED_BLOCK", 0)  # which is never touched
    w = np.float16(np.random.default_rng(0).standard_normal((4099, 1030), np.float32))
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float16[n, 1030] x, int64[m] ids) => (float16[n, 4099] y, float16[m, 1030] rows) {
            rows = Gather(w, ids)  turned = Transpose(w)  product = MatMul(x, turned)  y = Add(product, bias) }""")
    model.graph.initializer.extend(map(numpy_helper.from_array, (w, w[:, 0]), ("w", "bias")))
    onnx.save_model(model, tmp_path / "m.onnx", save_as_external_data=is_mapped)
    session = gg.InferenceSession(tmp_path / "m.onnx", device="cpu")
    runs = [feeds_of(rows, np.float16, 1030) for rows in (20, 1, 5, 33)]
    tracemalloc.start()
    try:
        results = [session.run(None, feeds) for feeds in runs]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < w.nbytes
    for (y, rows), feeds in zip(results, runs):
        assert_rows_near(y, np.float64(feeds["x"]) @ w.T + w[:, 0], 1e-3)
        np.testing.assert_array_equal(rows, w[feeds["ids"]])


@pytest.mark.parametrize(
    ("bits", "kernel"), [(4, "mul_mat q5_0"), pytest.param(8, "oneDNN matmul", marks=needs_onednn)]
)
def test_zero_points_that_would_cancel_the_levels_are_not_added_apart(bits, kernel):
    (model, _), feeds = tied_model(np.float32, bits, has_zeros=True, level=4), feeds_of(2, np.float32)
    given = {each.name: each for each in model.graph.initializer}
    levels = np.random.default_rng(0).integers(0, 3, (COLUMNS, DEPTH // 32, 32))
    for name, fields in ("w", levels), ("zeros", np.ones(levels.shape[:2], int)):
        given[name].raw_data = packed(fields, bits).tobytes()
    w = ((levels - 1) * numpy_helper.to_array(given["scales"])[..., None]).reshape(COLUMNS, DEPTH)
    session = gg.InferenceSession(model, device="cpu")
    assert_rows_near(session.run(None, feeds)[0], feeds["x"] @ w.T, 2e-2)
    assert kernel in steps_of(session, feeds)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bits", [4, 8])
def test_blocks_that_are_scattered_stay_quantised(device, kind, bits):
    dtype, level, share = KINDS[kind]
    model, w = tied_model(dtype, bits, 32, True, level)
    given = {each.name: each for each in model.graph.initializer}
    order = np.random.default_rng(0).permutation(DEPTH)
    fields = unpack(numpy_helper.to_array(given["w"]), bits).reshape(COLUMNS, DEPTH)
    given["w"].raw_data = packed(fields[:, order], bits).tobytes()
    model.graph.initializer.append(numpy_helper.from_array(np.int32(order // 32), "g_idx"))
    model.graph.node[0].input.append("g_idx")
    session = gg.InferenceSession(model, device=device)
    for rows in 1, 20:
        feeds = feeds_of(rows, dtype)
        assert_rows_near(session.run(["y"], feeds)[0], feeds["x"] @ w[:, order].T, share)
    if device == "cpu" and kind != "exact":
        assert f"mul_mat q{bits}_0" in steps_of(session, feeds_of(1, dtype))


def test_a_float16_norm_is_rounded_only_where_it_leaves():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (float16[n, 384] x, float16[384] gain) => (float16[n, 384] y, float16[n, 384] rest) {
            y = com.microsoft.SkipSimplifiedLayerNormalization(x, x, gain)  rest = Sub(y, x) }""")
    x = feeds_of(3, np.float16)["x"]
    y, rest = gg.InferenceSession(model, device="cpu").run(None, {"x": x, "gain": np.ones(DEPTH, np.float16)})
    exact = x / np.sqrt(np.square(x, dtype=float).mean(1, keepdims=True))
    np.testing.assert_allclose(y, exact, 6e-4, 1e-6)
    np.testing.assert_allclose(rest, exact - x, 6e-4, 1e-6)


def test_one_row_is_looked_up_without_a_copy_of_the_table():
    table, row = np.ones((4096, 256), np.uint8), np.ndarray((1, 256), np.uint8, bytearray(256), 0, (0, 1))
    tracemalloc.start()
    take(row, table, np.array([3]), axis=0)()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert row.all() and peak < table.nbytes / 16
