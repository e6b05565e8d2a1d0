"""What is past a limit is refused before it costs anything, and large graphs within the limits run."""

import numpy as np
import onnx
import pytest
from platforms import needs_limits
from small_models import assert_agrees, assert_same, model, normal

import ggml_py as gg
from benchmarks import large_graphs


@needs_limits
def test_tiny_files_that_ask_for_terabytes(device):
    """By a check, and not because the capped memory ran out."""
    from benchmarks.refusals import refusals

    for name, _, _, error in refusals(device):
        assert isinstance(error, gg.Error) and not isinstance(error, gg.InternalError), name
        assert "the limit is" in str(error) or not isinstance(error, MemoryError), name


@pytest.mark.parametrize("shape", [[1 << 20, 1 << 20], [1 << 32, 1 << 32], [1 << 62, 4]])
def test_a_trace_is_not_reused_for_sizes_past_the_limit(device, shape):
    proto = model("g (float x, int64[2] shape) => (float y) { wide = Expand(x, shape) y = ReduceSum(wide) }")
    session = gg.InferenceSession(proto, device=device)
    for _ in range(2):
        assert session.run(None, {"x": 1, "shape": [2, 3]})[0].item() == 6
        with pytest.raises(gg.OutOfMemory, match=r"'wide' .* the limit is 512 GiB"):
            session.run(None, {"x": 1, "shape": shape})


@pytest.mark.parametrize("times", [5, 70])
def test_sizes_that_are_squared_again_and_again_wrap_as_integers_do(times):
    squares = " ".join(f"a{at + 1} = Mul(a{at}, a{at})" for at in range(times))
    proto = model(f"""g (float[a,b,c] x) => (int64[1] a{times}) <int64 k = {{8}}> {{
        shape = Shape(x) sum = ReduceSum(shape) a0 = Sub(sum, k) {squares} }}""")
    session = gg.InferenceSession(proto, device="cpu")
    for shape in (2, 3, 4), (2, 3, 5), (3, 3, 5), (3, 3, 3):
        (actual,) = session.run(None, {"x": normal(*shape)})
        assert actual.view(np.uint64).item() == pow(sum(shape) - 8, 2**times, 2**64)


@pytest.mark.parametrize(
    ("form", "count"), [("chain", 3000), ("sum", 600), ("concat", 600), ("branches", 1500), ("breaks", 800)]
)
def test_large_graphs(device, form, count, tmp_path):
    """Each is past the point at which planning changes its method, or would overflow a stack if it recursed."""
    proto = onnx.load(large_graphs.write(tmp_path / "model.onnx", form, count))
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    assert_agrees(proto, device, *({"x": abs(normal(2, large_graphs.WIDTH, seed=seed))} for seed in (0, 1)))


def nested_loops(depth):
    graph = "b (int64 i, bool c, float s) => (bool c, float r) { r = Neg(s) }"
    for _ in range(depth - 1):
        graph = f"b (int64 i, bool c, float s) => (bool c, float r) {{ r = Loop(n, c, s) <body = {graph}> }}"
    return f"g (float s, int64 n) => (float y) {{ y = Loop(n, , s) <body = {graph}> }}"


def test_subgraphs_nest_as_deep_as_protobuf_allows(device):
    proto = model(nested_loops(30))
    assert_same(gg.InferenceSession(proto, device=device).run(None, {"s": 2, "n": 1}), [np.array(-2, np.float32)])
    graph = proto.graph
    for _ in range(60):
        graph = (graph.node[0].attribute or [graph.node[0].attribute.add(name="body")])[0].g
        graph.node.add()
    with pytest.raises(gg.InvalidModel, match="damaged"):
        gg.InferenceSession(proto, device=device)


@pytest.mark.parametrize("step", [2**32, 2**61, -(2**61)])
def test_a_step_far_beyond_its_axis(device, step):
    proto = model(f"""g (float[n,4] x) => (float[?,4] y) <int64[1] two = {{2}}, int64[1] step = {{{step}}}> {{
        n = Shape<end = 1>(x) half = Div(n, two) r = Relu(x) part = Slice(r, half, step, , step) y = Neg(part) }}""")
    session = gg.InferenceSession(proto, device=device)
    for x in normal(5, 4), normal(8, 4):
        assert_same(session.run(None, {"x": x}), [-np.maximum(x, 0)[len(x) // 2 :: step]])


def test_too_many_axes():
    proto = model("g (float x, int64[65] shape) => (float y) { y = Reshape(x, shape) }")
    with pytest.raises(gg.Unsupported, match="65 axes; the limit is 64"):
        gg.InferenceSession(proto, device="cpu").run(None, {"x": 1, "shape": [1] * 65})
