"""Shared memory, maps and options: each program gives on ggml_py.ort what it gives on ONNX Runtime."""

import functools
import pickle
import types

import numpy as np
import onnx
import onnxruntime
import pytest

import ggml_py as gg
import ggml_py.ort as ort

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "com.microsoft": 1]>'
NEGATE = "g (float[n, m] x) => (float[n, m] y) { y = Neg(x) }"
FOLDER = "session.model_external_initializers_file_folder_path"


def model(text, **weights):
    proto = onnx.parser.parse_model(HEADER + text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    return proto


def opened(runtime, text, options=None, **weights):
    return runtime.InferenceSession(model(text, **weights).SerializeToString(), options)


def configured(runtime, key, value="1"):
    options = runtime.SessionOptions()
    options.add_session_config_entry(key, value)
    return options


def bound(session, place="cpu", **inputs):
    binding = session.io_binding()
    binding.bind_output("y", place)
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    return binding


def result(session, binding):
    session.run_with_iobinding(binding)
    return binding.copy_outputs_to_cpu()[0].tolist()


@pytest.fixture
def ours(device):
    return types.SimpleNamespace(
        **vars(ort) | {"InferenceSession": functools.partial(ort.InferenceSession, device=device)}
    )


@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: a.T, lambda a: a[::-1], lambda a: a[:, ::2], lambda a: a[1:, 1:]]
)
def test_an_array_is_shared_only_if_it_is_in_c_order(ours, view):
    def observed(runtime):
        session, whole = opened(runtime, NEGATE), np.arange(12, dtype="f4").reshape(3, 4)
        value = runtime.OrtValue.ortvalue_from_numpy(array := view(whole))
        by_value, by_address, by_array = bound(session, x=value), bound(session), bound(session)
        by_address.bind_input("x", "cpu", 0, np.float32, value.shape(), value.data_ptr())
        by_array.bind_cpu_input("x", array)
        whole += 100
        return [result(session, binding) for binding in (by_value, by_address, by_array)]

    assert observed(ours) == observed(onnxruntime)


def test_a_results_address_holds_it_in_c_order(ours):
    session = opened(ours, "g (float[2, 3] x) => (float[3, 2] y) { y = Transpose(x) }")
    x = np.arange(6, dtype="f4").reshape(2, 3)
    (y,) = session.run_with_ort_values(None, {"x": ours.OrtValue.ortvalue_from_numpy(x)})
    binding = bound(negate := opened(ours, NEGATE))
    binding.bind_input("x", "cpu", 0, np.float32, y.shape(), y.data_ptr())
    assert result(negate, binding) == (-x.T).tolist()


def test_strings_that_were_read_stay_as_they_are(ours):
    def observed(runtime):
        session = opened(runtime, "g (float[1] x) => (string[1] y) { y = Cast<to = 8>(x) }")
        x = runtime.OrtValue.ortvalue_from_numpy(np.float32([1]))
        session.run_with_iobinding(binding := bound(session, x=x))
        (kept,) = binding.get_outputs()
        first = kept.numpy()
        x.update_inplace(np.float32([2]))
        session.run_with_iobinding(binding)
        return first.tolist(), kept.numpy().tolist()

    assert observed(ours) == observed(onnxruntime) == (["1"], ["2"])


@pytest.mark.parametrize("place", ["cpu", "gpu"])
def test_a_kept_output_follows_runs_until_it_is_bound_again(ours, place):
    def observed(runtime, place):
        first, second = opened(runtime, NEGATE), opened(runtime, NEGATE)
        x = runtime.OrtValue.ortvalue_from_numpy(np.float32([[1, 2]]))
        first.run_with_iobinding(head := bound(first, place, x=x))
        (kept,), (copy,) = head.get_outputs(), head.copy_outputs_to_cpu()
        array, tail, seen = kept.numpy(), bound(second, x=kept), []
        for step in range(3):
            if step == 2:
                head.bind_output("y", place)
            x.update_inplace(np.float32([[step, 7]]))
            seen += [result(first, head), result(second, tail), kept.numpy().tolist(), copy.tolist()]
        return seen, array.tolist()

    (seen, array), (expected, expected_array) = observed(ours, place), observed(onnxruntime, "cpu")
    assert seen == expected and array == (expected_array if place == "cpu" else [[-1, -2]])


@pytest.mark.parametrize("place", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("body", "step"), [("Add(x, x)", lambda x: x + x), ("Concat<axis = 0>(x, x)", lambda x: np.tile(x, 2))]
)
def test_an_output_may_be_the_next_input(ours, place, body, step):
    session, expected = opened(ours, f"g (float[n] x) => (float[?] y) {{ y = {body} }}"), [np.float32([1, 2])]
    values, binding = [ours.OrtValue.ortvalue_from_numpy(expected[0], place)], bound(session, place)
    for _ in range(4):
        binding.bind_ortvalue_input("x", values[-1])
        expected.append(step(expected[-1]))
        assert result(session, binding) == expected[-1].tolist()
        values += binding.get_outputs()
    if "Concat" in body:
        assert [value.numpy().tolist() for value in values] == [each.tolist() for each in expected]


def test_our_own_session_leaves_earlier_outputs_alone(device):
    session, x = gg.InferenceSession(model(NEGATE), device=device), np.float32([[1, 2]])
    session.run_with_iobinding(binding := bound(session, x=gg.OrtValue.ortvalue_from_numpy(x)))
    (kept,) = binding.get_outputs()
    x += 10
    assert (result(session, binding), kept.numpy().tolist()) == ([[-11, -12]], [[-1, -2]])


@pytest.mark.parametrize(
    ("kind", "labels"), [("string", '["é", "b", "B"]'), ("string", '["b", "a", "b"]'), ("int64", "[10, -1, 9]")]
)
def test_maps_are_sorted_by_key(ours, kind, labels):
    def observed(runtime):
        text = f"""g (float[n, 3] x) => (seq(map({kind}, float)) y) {{
            y = ai.onnx.ml.ZipMap<classlabels_{kind}s = {labels}>(x) }}"""
        return [list(row.items()) for row in opened(runtime, text).run(None, {"x": np.eye(3, dtype="f4")})[0]]

    assert observed(ours) == observed(onnxruntime)


def test_the_folder_of_external_data(ours, tmp_path):
    for name, weight in ("base", 1), ("tuned", 3):
        (tmp_path / name).mkdir()
        proto = model("g (float[2048] x) => (float y) { y = MatMul(x, w) }", w=np.full(2048, weight, "f4"))
        onnx.save(proto, path := tmp_path / name / "model.onnx", save_as_external_data=True, location="weights")
    for runtime in onnxruntime, ours:
        for source in path, path.read_bytes():
            session = runtime.InferenceSession(source, configured(runtime, FOLDER, str(tmp_path / "base")))
            assert session.run(None, {"x": np.ones(2048, "f4")}) == [2048]
    assert pickle.loads(pickle.dumps(session)).run(None, {"x": np.ones(2048, "f4")}) == [2048]


def test_free_dimension_overrides(ours):
    proto = model(NEGATE)
    proto.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    for runtime in onnxruntime, ours:
        options = runtime.SessionOptions()
        options.add_free_dimension_override_by_name("n", 2)
        options.add_free_dimension_override_by_denotation("data_channel", 3)
        session = runtime.InferenceSession(proto.SerializeToString(), options)
        assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [2, 3]
        with pytest.raises(runtime.capi.onnxruntime_pybind11_state.InvalidArgument):
            session.run(None, {"x": np.ones((1, 3), "f4")})


def test_denormals_count_as_zero_in_that_session_alone():
    """Without ONNX Runtime, which would set the mode for the rest of this process."""
    text = "g (float[n, 64] x) => (float[n, 64] y, float[n, 64] z) { y = Add(x, x) z = MatMul(x, w) }"
    source, x = model(text, w=2 * np.eye(64, dtype="f4")), np.full((4096, 64), 1e-40, "f4")
    for value, expected in ("1", 0), ("0", 2 * x):
        options = configured(ort, "session.set_denormal_as_zero", value)
        results = ort.InferenceSession(source, options, device="cpu", threads=2).run(None, {"x": x})
        assert all((each == expected).all() for each in results) and (x + x).all()


@pytest.mark.parametrize("key", ["mlas.qnbit.force_fp32", "session.disable_prepacking"])
def test_four_bit_products_in_floats(ours, key):
    random = np.random.default_rng(0)
    text = """g (float[n, 128] x) => (float[n, 128] y) {
        y = com.microsoft.MatMulNBits<K = 128, N = 128, bits = 4, block_size = 32, accuracy_level = 4>(x, w, s) }"""
    weights = {"w": random.integers(0, 256, (128, 4, 16), "u1"), "s": random.random((128, 4), "f4")}
    feeds = {"x": random.standard_normal((4, 128), "f4")}
    actual, expected = (
        opened(runtime, text, configured(runtime, key), **weights).run(None, feeds)[0]
        for runtime in (ours, onnxruntime)
    )
    assert abs(actual - expected).max() < 1e-5 * abs(expected).max()


@pytest.mark.parametrize(
    ("key", "on", "off"),
    [
        ("mlas.use_lut_gemm", "1", "0"),
        ("optimization.enable_cast_chain_elimination", "1", "0"),
        ("optimization.enable_gelu_approximation", "1", "0"),
        ("session.enable_quant_qdq_cleanup", "1", "0"),
        ("session.gqa_value_layout", "BNHS", "BNSH"),
    ],
)
def test_an_entry_that_is_not_followed_is_refused(key, on, off):
    assert opened(ort, NEGATE, configured(ort, key, off)).run(None, {"x": [[1]]}) == [-1]
    for maker in ort, onnxruntime:
        with pytest.raises(ort.capi.onnxruntime_pybind11_state.NotImplemented, match=key):
            opened(ort, NEGATE, configured(maker, key, on))
