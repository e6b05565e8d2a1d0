"""kernels="ggml". `--kernels ggml` puts the operators' and the zoo's tests through it too."""

import functools

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plan_trials import assert_matches, run, wide

import ggml_py as gg
from benchmarks import zoo
from benchmarks.accuracy import TOLERANCE, model_error, reference_session
from ggml_py import array as xp
from ggml_py.backends.vulkan.device import gpu_for
from ggml_py.compiler import expansions
from ggml_py.ir import ops, reference

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow|divide by zero):RuntimeWarning")
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, 1e-7, -1e-20, 0.2, -0.3, 4, -9, 80, -3e38])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def jit(function, device, **settings):
    return gg.jit(function, device=device, kernels="ggml", **settings)


def conv(x, w, **geometry):
    return xp.Array(ops.conv(x.node, w.node, **geometry))


def pool(x, **geometry):
    return xp.Array(ops.pool(x.node, **geometry))


def attention(q, k, v, mask):
    return xp.Array(ops.attention(q.node, k.node, v.node, mask.node, 0.3, True))


ON_ANY_VIEWS = {
    "six axes": (lambda n, a, b: a * b - a, (2, 3, 2, 3, 2, 3), (2, 1, 2, 1, 2, 1)),
    "sums": (lambda n, a: n.sum(a, axis=(0, 2)) + n.mean(a, axis=(0, 2)), (3, 5, 7)),
    "matmul": (lambda n, a, b: a @ b, (2, 1, 3, 9, 7), (4, 1, 7, 5)),
    "matvec": (lambda n, a, b: a @ b, (3, 1, 33), (3, 33, 5)),
    "concat": (lambda n, a, b: n.tanh(n.concat([a, b], axis=1))[:, 1:], (3, 5), (3, 2)),
    "lookup": (lambda n, a: n.take(a, n.asarray([[3, 0], [1, 1]]), axis=1), (2, 4, 3)),
    "leaky": (lambda n, a: (lambda x: n.where(x < 0, x * 0.1, x))(a), (4, 9)),
}


@pytest.mark.parametrize("name", ON_ANY_VIEWS)
@given(st.data())
def test_strided_and_reversed_operands_stay_on_the_gpu(gpu, name, data):
    function, *shapes = ON_ANY_VIEWS[name]
    arrays = [normal(*shape) for shape in shapes]
    actual = run(data, gpu, functools.partial(function, xp), *arrays, kernels="ggml")
    assert_matches(actual, function(np, *map(wide, arrays)), scale=1)


@pytest.mark.parametrize(
    ("signal", "weights", "groups", "pads"),
    [
        ((2, 6, 11), (4, 3, 3), 2, ((1, 2),)),
        ((2, 3, 9, 8), (5, 3, 3, 2), 1, ((1, 1), (2, 2))),
        ((2, 3, 9, 8), (3, 1, 3, 3), 3, ((0, 1), (1, 1))),
        ((2, 4, 5, 6, 7), (6, 2, 2, 3, 2), 2, ((1, 1), (0, 0), (2, 2))),
    ],
)
def test_convolutions_keep_float32(device, signal, weights, groups, pads):
    x, w, axes = 1e6 * normal(*signal), normal(*weights), len(pads)
    geometry = {"strides": (2, 1, 1)[:axes], "dilations": (1, 2, 1)[:axes], "pads": pads, "groups": groups}
    actual = jit(functools.partial(conv, **geometry), device, host="forbid")(x, w)
    assert_matches(actual, reference.conv(wide(x), wide(w), **geometry), scale=1e6)


@pytest.mark.parametrize("kind", ["max", "sum"])
@pytest.mark.parametrize(("window", "pads"), [((2, 3), ((1, 1), (0, 0))), ((1, 70), ((0, 1), (2, 0)))])
def test_pools_keep_nan_and_infinity(gpu, kind, window, pads):
    x = normal(2, 3, 5, 80)
    x[0, 0], x[1, 1, 2, 3] = -np.inf, np.nan
    geometry = {"kind": kind, "window": window, "strides": (1, 2), "dilations": (1, 1), "pads": pads}
    actual = jit(functools.partial(pool, **geometry), gpu, host="forbid")(x)
    assert_matches(actual, reference.pool(wide(x), **geometry), scale=1)


@pytest.mark.parametrize(
    "function", [lambda n, x: n.tanh(x), lambda n, x: n.maximum(x, 0), lambda n, x: n.clip(x, -1, 6)]
)
def test_special_values(gpu, function):
    assert_matches(jit(functools.partial(function, xp), gpu, host="forbid")(SPECIAL), function(np, wide(SPECIAL)))


def test_attention_goes_in_blocks_and_zeroes_a_row_that_sees_nothing(gpu, monkeypatch):
    monkeypatch.setattr(expansions, "MOST_SCORES", 500)
    q, k, v, mask = normal(2, 3, 21, 5), normal(2, 1, 13, 5), normal(2, 1, 13, 7), normal(21, 13)
    mask[4] = -np.inf
    function = jit(attention, gpu, host="forbid")
    assert_matches(function(q, k, v, mask), reference.attention(q, k, v, mask, scale=0.3, zero_nan=True), scale=1)
    assert sum("soft_max" in step.what for step in function.explain(q, k, v, mask)) == 4


def test_attention_goes_in_blocks_on_the_cpu(monkeypatch):
    monkeypatch.setattr(expansions, "MOST_SCORES", 500)
    q, k, v, mask = normal(2, 3, 21, 5), normal(2, 1, 13, 5), normal(2, 1, 13, 7), normal(21, 13)
    function = jit(attention, "cpu")
    assert_matches(function(q, k, v, mask), reference.attention(q, k, v, mask, scale=0.3, zero_nan=True), scale=1)
    assert sum("soft_max" in step.what for step in function.explain(q, k, v, mask)) == 4


def test_a_quotient_that_is_rounded_is_the_hosts(gpu):
    quotients, divisors = np.mgrid[1:60, 1:60].astype(np.float32)
    function, arrays = jit(lambda a, b: xp.floor(a / b), gpu), (quotients * divisors, divisors)
    assert_matches(function(*arrays), quotients, rtol=0)
    assert not any("div" in step.what for step in function.explain(*arrays) if step.where == "gpu")


@pytest.mark.parametrize("width", [41, 47, 55])
def test_whole_means_roots_and_sums_stay_whole(gpu, width):
    x = np.ones((3, 1, width), np.float32) * np.float32([1, 9, 49]).reshape(3, 1, 1)
    geometry = {"kind": "sum", "window": (width,), "strides": (1,), "dilations": (1,), "pads": ((0, 0),)}
    function = jit(lambda x: [xp.floor(y) for y in (xp.mean(x, axis=2), xp.sqrt(x), pool(x, **geometry))], gpu)
    for actual, expected in zip(function(x), (x[..., 0], np.sqrt(x), width * x[..., :1]), strict=True):
        assert_matches(actual, expected, rtol=0)


def test_a_leaky_relu_whose_zero_has_more_axes(gpu):
    x, zero = normal(4, 5), np.zeros((1, 1, 1), np.float32)
    assert_matches(jit(lambda x: xp.where(x < zero, x * 0.1, x), gpu)(x), np.where(x < zero, x * 0.1, x))


def test_a_reversed_input_that_also_gives_a_shape(gpu):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (float[2] x) => (float[2] sum, float[?, ?] zeros) <int64[1] back = {-1}, int64[1] far = {-9}> {
        y = Slice(x, back, far, back, back)  sum = Add(y, y)
        sizes = Cast<to = 7>(y)  zeros = ConstantOfShape(sizes) }""")
    total, zeros = gg.InferenceSession(model, device=gpu, kernels="ggml").run(None, {"x": np.float32([3, 5])})
    assert total.tolist() == [10, 6] and zeros.shape == (5, 3)


def test_more_rows_than_a_dispatch_has_workgroups(gpu):
    x, w = normal(4_500_000, 1), normal(1, 1)
    assert_matches(jit(xp.matmul, gpu)(x, w), x * w)


def test_a_large_broadcast_is_copied_in_parts(gpu, monkeypatch):
    monkeypatch.setattr(gpu_for(gg.find_device(gpu)), "tensor_bytes", 4096)
    function, x = jit(lambda x: xp.broadcast_to(xp.abs(x), (7, 500)), gpu), normal(500)
    assert_matches(function(x), np.broadcast_to(abs(x), (7, 500)))
    assert not any("[7, 500]" in step.what or "[3500]" in step.what for step in function.explain(x))


def test_the_host_takes_tensors_that_ggmls_shaders_cannot_reach(gpu, monkeypatch):
    monkeypatch.setattr(gpu_for(gg.find_device(gpu)), "tensor_bytes", 4096)
    function, x, w = jit(lambda x, w: xp.tanh(x @ w), gpu), normal(3, 100), normal(100, 20) / 10
    assert_matches(function(x, w), np.tanh(wide(x) @ w), scale=1)
    (reason,) = {step.reason for step in function.explain(x, w) if step.where == "host"}
    assert "4,096 bytes" in reason


@pytest.mark.parametrize("name", ["minilm", "silero-vad"])
def test_real_models(device, name):
    file, feeds = zoo.path(name), zoo.feeds(name, "small")
    with gg.InferenceSession(file, device=device, kernels="ggml") as session:
        actual, steps = session.run(None, feeds), session.explain(feeds)
    assert model_error(name, actual, reference_session(file).run(None, feeds)) <= TOLERANCE["exact"]
    makers = {step.what.split()[0] for step in steps if step.where != "host"}
    assert "ggml" in makers and makers <= ({"ggml"} if device == "gpu" else {"ggml", "numpy", "memset"})


def test_auto_falls_back_where_the_generated_kernels_cannot_run(gpu, monkeypatch):
    monkeypatch.setattr(gpu_for(gg.find_device(gpu)), "refusal", "it lacks 64-bit integers")
    with pytest.raises(gg.DeviceError, match="lacks 64-bit integers"):
        gg.jit(xp.exp, device=gpu, kernels="generated")
    with pytest.warns(RuntimeWarning, match="ggml's slower operators.*lacks 64-bit integers"):
        function = gg.jit(xp.exp, device=gpu)
    assert_matches(function(SPECIAL), np.exp(wide(SPECIAL)))
    assert any(step.what.startswith("ggml exp") for step in function.explain(SPECIAL))


def test_other_kernels_are_refused():
    with pytest.raises(gg.InvalidArgument, match='kernels must be "auto", "generated" or "ggml", not \'cuda\''):
        gg.jit(xp.exp, kernels="cuda")
