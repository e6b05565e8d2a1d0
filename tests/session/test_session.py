import gc
import itertools
import subprocess
import sys
import types
import unittest
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import onnx.backend.test
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_models import assert_same, model, normal

import ggml_py as gg
from ggml_py.onnx import backend
from ggml_py.runtime.function import Function

W = normal(3, 2)
LAYER = model(
    """layer (float[batch,3] x, float[2] bias) => (float[batch,2] y, float[batch,2] positive) {
    product = MatMul(x, w)
    y = Add(product, bias)
    positive = Relu(y)
}""",
    w=W,
    bias=np.array([1, 2], np.float32),
)


def layer(x, bias=(1, 2)):
    y = (x.astype(float) @ W + bias).astype(np.float32)
    return [y, np.maximum(y, 0)]


def test_chosen_outputs_come_in_the_order_asked(device):
    session, x = gg.InferenceSession(LAYER, device=device), normal(4, 3)
    y, positive = layer(x)
    assert_same(session.run(["positive", "y"], {"x": x}), [positive, y])
    assert_same(session.run(("y",), {"x": x}), [y])
    assert_same(session.run([], {"x": x}), [y, positive])


def test_only_what_the_chosen_outputs_need_is_run(device):
    session = gg.InferenceSession(
        model("""g (float[3] x, int64 i) => (float[3] y, float picked) {
        y = Neg(x)
        picked = Gather(x, i)
    }"""),
        device=device,
    )
    assert_same(session.run(["y"], {"x": [1, 2, 3], "i": 9}), [np.float32([-1, -2, -3])])
    with pytest.raises(gg.OutOfRange):
        session.run(None, {"x": [1, 2, 3], "i": 9})
    assert session.run(["picked"], {"x": [1, 2, 3], "i": 1}) == [2]


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["z"], gg.InvalidArgument, r"no output named 'z'.*'y', 'positive'"),
        ("y", gg.InvalidType, "list of names"),
        ({"x": 1}, gg.InvalidType, "list of names"),
        ([0], gg.InvalidType, "names"),
    ],
)
def test_wrong_output_names(names, error, message):
    with pytest.raises(error, match=message):
        gg.InferenceSession(LAYER, device="cpu").run(names, {"x": normal(1, 3)})


def test_an_initializer_listed_as_an_input_is_a_constant_unless_fed(device):
    session, x = gg.InferenceSession(LAYER, device=device), normal(2, 3)
    for bias in None, [5, 6], None, [7, 8]:
        assert_same(session.run(None, {"x": x} | ({"bias": bias} if bias else {})), layer(x, bias or (1, 2)))


def test_descriptions_are_onnx_runtimes():
    proto = model(
        """g (float[batch,3,?] x, seq(int64[2]) s, optional(bool[1]) o, map(string, float) m,
        int8 d, string[] t) => (float[batch,3,?] y) { y = Neg(x) }""",
        d=np.array(1, np.int8),
    )
    proto.producer_name, proto.doc_string, proto.model_version = "maker", "about", 7
    onnx.helper.set_model_props(proto, {"character": "a\nb"})
    ours, theirs = gg.InferenceSession(proto, device="cpu"), onnxruntime.InferenceSession(proto.SerializeToString())
    for query in "get_inputs", "get_outputs", "get_overridable_initializers":
        described = [[(each.name, each.type, each.shape) for each in getattr(one, query)()] for one in (ours, theirs)]
        assert described[0] == described[1]
    metadata = vars(ours.get_modelmeta())
    assert metadata == {key: getattr(theirs.get_modelmeta(), key) for key in metadata}


def test_onnx_runtimes_positional_arguments():
    options = types.SimpleNamespace(intra_op_num_threads=1)
    session = gg.InferenceSession(LAYER.SerializeToString(), options, [("CPUExecutionProvider", {})], None)
    assert_same(session.run(None, {"x": normal(2, 3)}, gg.RunOptions()), layer(normal(2, 3)))
    assert {step.where for step in session.explain({"x": normal(2, 3)})} <= {"cpu", "host"}


def test_explain_names_the_nodes(device):
    explanation = gg.InferenceSession(LAYER, device=device).explain({"x": normal(4, 3)})
    assert any(step.where == device for step in explanation)
    assert "MatMul" in str(explanation) or "Add" in str(explanation)


def test_explain_says_why_a_step_is_on_the_host(device):
    proto = model("g (float[n] x) => (int64[1,?] y) { h = Tanh(x) [search] y = NonZero(h) }")
    step = gg.InferenceSession(proto, device=device).explain({"x": normal(4)})[-1]
    assert (step.where, step.origin) == ("host", "node 'search' (NonZero)")
    assert "values" in step.reason


def test_a_request_for_terabytes_is_refused_and_a_smaller_one_still_runs(device):
    session = gg.InferenceSession(
        model("""g (float x, int64[2] shape) => (float[?,?] y) {
        wide = Expand(x, shape)
        y = Neg(wide)
    }"""),
        device=device,
    )
    with pytest.raises((gg.OutOfMemory, gg.Unsupported)):
        session.run(None, {"x": 1, "shape": [1 << 24, 1 << 24]})
    assert_same(session.run(None, {"x": 1, "shape": [2, 3]}), [np.full((2, 3), -1, np.float32)])


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_the_weights_go_with_the_session_without_a_garbage_collection(device, how):
    proto = model("g (float[n,64] x) => (float[n,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    session = gg.InferenceSession(proto, device=device)
    (weight,) = (weakref.ref(array.node) for array in session._loaded.model.body().constants.values())
    gc.disable()
    try:
        session.run(None, {"x": normal(2, 64)})
        if how == "closed":
            session.close()
        else:
            del session
        assert weight() is None
    finally:
        gc.enable()


def test_input_shapes_are_fixed(device):
    session = gg.InferenceSession(LAYER, device=device, input_shapes={"x": [4, 3]})
    assert session.get_inputs()[0].shape == [4, 3]
    assert_same(session.run(None, {"x": normal(4, 3)}), layer(normal(4, 3)))
    with pytest.raises(gg.InvalidArgument, match=r"'x' must have shape \[4, 3\], and has \[5, 3\]"):
        session.run(None, {"x": normal(5, 3)})


def test_input_shapes_plan_at_load(device):
    proto = model("g (float[a] x, float[b] y) => (float[a] z) { [sum] z = Add(x, y) }")
    with pytest.raises(gg.InvalidArgument, match="'sum'"):
        gg.InferenceSession(proto, device=device, input_shapes={"x": [2], "y": [3]})


def test_planning_at_load_does_not_judge_values_that_it_has_not_seen(device):
    proto = model("g (float[n] x, int64[2] shape) => (float[?,?] y) { y = Reshape(x, shape) }")
    session = gg.InferenceSession(proto, device=device, input_shapes={"x": [6]})
    assert_same(session.run(None, {"x": normal(6), "shape": [2, 3]}), [normal(6).reshape(2, 3)])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_shapes": {"z": [1]}}, "names 'z'"),
        ({"input_shapes": {"x": [4, 5]}}, "axis 1"),
        ({"input_shapes": {"x": [-1, 3]}}, "negative"),
        ({"input_shapes": {"x": ["batch", 3]}}, "integers"),
        ({"seed": -1}, "seed"),
        ({"providers": "CPUExecutionProvider"}, "list"),
        ({"device": "tpu"}, "device"),
        ({"precision": "half"}, "precision"),
        ({"host": "never"}, "host"),
        ({"threads": 0}, "threads"),
    ],
)
def test_wrong_settings(settings, message):
    with pytest.raises(gg.Error, match=message):
        gg.InferenceSession(LAYER, **{"device": "cpu"} | settings)


def test_a_closed_session_refuses_to_run_and_its_outputs_live_on(device):
    with gg.InferenceSession(LAYER, device=device) as session:
        outputs = session.run(None, {"x": normal(2, 3)})
    session.close()
    assert_same(outputs, layer(normal(2, 3)))
    with pytest.raises(gg.InvalidState, match="closed"):
        session.run(None, {"x": normal(2, 3)})


def test_threads_share_a_session(device):
    session, feeds = gg.InferenceSession(LAYER, device=device), [normal(2 + n % 5, 3, seed=n) for n in range(64)]
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(lambda x: session.run(None, {"x": x}), feeds)), list(map(layer, feeds)))


# Each hands `a` on as `b` with the same elements, in a way that invites sharing its memory.
HANDOVERS = {
    "b = Identity(a)",
    "b = Reshape(a, shape)",
    "b = Cast<to = 1>(a)",
    "b = Expand(a, shape)",
    "b = Dropout(a)",
    "b = Transpose<perm = [0, 1]>(a)",
    "b = Concat<axis = 0>(a)",
    "b = Sum(a)",
    "b_list = SequenceConstruct(a)\n b = SequenceAt(b_list, zero)",
    "b_box = Optional(a)\n b = OptionalGetElement(b_box)",
    "b = If(yes) <then_branch = t () => (float[2,3] b_t) { b_t = Identity(a) }, "
    "else_branch = e () => (float[2,3] b_e) { b_e = Neg(a) }>",
    *(
        f"b = Loop({count}, yes, a) <body = l (int64 b_i, bool b_c, float[2,3] b_s) => (bool b_c, float[2,3] b_s) {{}}>"
        for count in ("zero", "two")
    ),
}


@given(st.data())
def test_outputs_share_memory_with_nothing(device, data):
    x, w = normal(2, 3, seed=1), normal(2, 3, seed=2)
    values, lines = {"x": x.copy(), "w": w, "total": x + w}, ["total = Add(x, w)"]
    for number in range(data.draw(st.integers(1, 5))):
        source, line = data.draw(st.sampled_from(list(values))), data.draw(st.sampled_from(sorted(HANDOVERS)))
        lines.append(
            line.replace("b_", f"v{number}_")
            .replace("b =", f"v{number} =")
            .replace("(a", f"({source}")
            .replace(" a)", f" {source})")
        )
        values[f"v{number}"] = values[source]
    names = data.draw(st.lists(st.sampled_from(list(values)), min_size=2, max_size=6))
    text = f"g (float[2,3] x) => ({', '.join(f'float[2,3] {name}' for name in values)}) {{ {' '.join(lines)} }}"
    session = gg.InferenceSession(
        model(text, w=w, shape=np.array([2, 3]), zero=np.array(0), two=np.array(2), yes=np.array(True)), device=device
    )
    first = session.run(names, {"x": x})
    assert not any(itertools.starmap(np.shares_memory, itertools.combinations([x, *first], 2)))
    for output in session.run(names, {"x": x + 1}):
        output[...] = np.nan
    assert_same(first, [values[name] for name in names])
    for output in first:
        output[...] = np.nan
    assert_same(session.run(names, {"x": x}), [values[name] for name in names])


def test_a_seed_repeats_the_draws_of_a_session(device):
    proto = model("""g () => (float[50] a, float[50] b, float[50] own) {
        a = RandomNormal<shape = [50]>()
        b = RandomNormal<shape = [50]>()
        own = RandomNormal<shape = [50], seed = 3.0>()
    }""")

    def draws(seed):
        session = gg.InferenceSession(proto, device=device, seed=seed)
        return np.array([session.run(None, {}) for _ in range(2)])

    one, other = draws(1), draws(2)
    np.testing.assert_array_equal(one, draws(1))
    assert len(np.unique(one.reshape(6, 50), axis=0)) == 6
    assert (one[:, :2] != other[:, :2]).all()
    assert (draws(None)[:, :2] != draws(None)[:, :2]).all()
    np.testing.assert_array_equal(one[:, 2], other[:, 2])


def test_the_operators_and_the_session_import_without_onnx():
    code = "import sys, ggml_py.onnx.operators, ggml_py.onnx.session; sys.exit('onnx' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_backend_adapter(device):
    outputs = backend.run_model(LAYER, [normal(2, 3)], device.upper())
    assert_same([outputs["y"], outputs[1]], layer(normal(2, 3)))
    (negated,) = backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [normal(3)], device.upper())
    assert_same(negated, -normal(3))
    assert backend.is_compatible(LAYER, device.upper())
    assert not backend.is_compatible(model("g (float x) => (float y) { y = Nonesuch(x) }"))
    assert not backend.supports_device("CUDA:99")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_onnxs_own_runner_drives_the_adapter():
    runner = onnx.backend.test.BackendTest(backend).include(r"^test_(sequence_model\d|expand_shape_model\d|relu)_cpu")
    result = runner.test_suite.run(unittest.TestResult())
    assert result.wasSuccessful(), result.errors + result.failures
    assert result.testsRun - len(result.skipped) >= 1


def test_what_follows_a_break_is_traced_once_for_every_length():
    text = """g (float[n] x) => (float[?] y) {
        doubled = Add(x, x)
        once = Unique(doubled)
        shifted = Sub(doubled, once)
        low = ReduceMin(shifted)
        again = Unique(low)
        scaled = Mul(shifted, again)
        y = Add(scaled, x)
    }"""
    session = gg.InferenceSession(model(text), device="cpu")
    with mock.patch.object(Function, "_compile", autospec=True, side_effect=Function._compile) as trace:
        for length in (5, 9, 7):
            shifted = 2 * (x := normal(length)) - 2 * np.sort(x)
            assert_same(session.run(None, {"x": x}), [shifted * shifted.min() + x])
    assert trace.call_count == 3
