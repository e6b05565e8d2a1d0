"""Products, convolutions, pooling and attention, against numpy in float64."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plan_trials import assert_matches, run, steps_of, wide

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.vulkan import matmul_lowering, tilings
from ggml_py.backends.vulkan.device import gpu_for
from ggml_py.backends.vulkan.tiled_matmul import Tiling
from ggml_py.compiler import pipeline
from ggml_py.ir import ops
from ggml_py.testing import strategies as gs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SIDES = st.sampled_from([0, 1, 3, 8, 17, 32, 36, 64, 70, 136])
LARGE_SIDES = st.sampled_from([17, 32, 36, 64, 70, 136, 600])
TOLERANCES = {"exact": 2e-5, "fast": 1e-2}


@pytest.fixture(scope="module", params=["exact", "fast", "split", "without matrices"])
def precision(request, device):
    """Each way in which a GPU may compute products, whichever this one would choose."""
    if device == "cpu" and request.param not in TOLERANCES:
        yield "exact"
        return
    changes = {"split": {"splits": True}, "without matrices": {"splits": False, "matrix": None}}.get(request.param)
    with pytest.MonkeyPatch.context() as patch:
        if changes and (gpu := gpu_for(gg.find_device(device))).limits.matrix:
            patch.setattr(gpu, "limits", gpu.limits._replace(**changes))
            patch.setattr(tilings, "SMALLEST_SPLIT_WORK", 0)
        patch.setattr(pipeline, "amplifiers", lambda *_: [])  # so that "fast" reaches every 16-bit kernel
        yield "fast" if request.param in ("fast", "without matrices") else "exact"


def assert_close(actual, expected, precision):
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    assert_matches(actual, expected, rtol=TOLERANCES[precision], scale=largest)


@given(
    data=st.data(),
    batches=gs.broadcast_pairs(gs.shapes(max_rank=4, max_side=3)),
    sides=st.tuples(SIDES, SIDES, SIDES) | st.tuples(LARGE_SIDES, LARGE_SIDES, LARGE_SIDES),
)
def test_matmul(device, precision, data, batches, sides):
    (m, k, n), batches = sides, [batch[-1:] for batch in batches] if 600 in sides else batches
    a, b, bias = (data.draw(gs.arrays(shape)) for shape in ((*batches[0], m, k), (*batches[1], k, n), (n,)))
    actual = run(data, device, lambda a, b, bias: a @ b + bias, a, b, bias, precision=precision, weights=[1, 2])
    assert_close(actual, wide(a) @ wide(b) + bias, precision)


@given(data=st.data(), m=SIDES, k=st.sampled_from([5, 64, 1500]), n=SIDES)
def test_integer_matmul_is_exact(device, data, m, k, n):
    a, b = (
        data.draw(gs.arrays((m, k), np.uint8, low=100, high=255)),
        data.draw(gs.arrays((k, n), np.int8, low=-128, high=-60)),
    )
    actual = run(data, device, lambda a, b: (a.astype(np.int32) - 3) @ b.astype(np.int32), a, b, weights=[1])
    assert_matches(actual, (a.astype(np.int64) - 3) @ b.astype(np.int64), np.int32)


@pytest.mark.parametrize("scale", [1e5, 1e30, np.inf, np.nan])
def test_products_carry_any_float32(device, precision, scale):
    random = np.random.default_rng(0)
    x, w = random.standard_normal((130, 256), np.float32), random.standard_normal((256, 128), np.float32)
    layers = gg.jit(lambda x: (x @ w) * 1e-3 @ w.T, device=device, precision=precision)
    large = x.copy()
    large[3, 5] = scale
    for each in (x, large, large, large, large, x):
        assert_close(layers(each), wide(each) @ w * 1e-3 @ w.T, precision)


@pytest.mark.parametrize("tiny", ["one row", "input", "weights"])
def test_exact_products_keep_tiny_values(device, precision, tiny):
    x, w = np.random.default_rng(0).standard_normal((2, 192, 192), np.float32)
    {"one row": x[7], "input": x, "weights": w}[tiny][...] *= 1e-15
    assert_close(gg.jit(lambda x: x @ w, device=device)(x)[7], wide(x[7]) @ w, "exact")


def test_long_sums_do_not_drift(device, precision):
    x, w = np.random.default_rng(0).random((2, 64, 2048), np.float32)
    errors = gg.jit(lambda x: x @ w.T, device=device)(x) / (wide(x) @ w.T) - 1
    assert abs(errors.mean()) < 3e-7


def test_a_deep_exact_product_is_as_good_as_float32(device, precision):
    x, w = np.random.default_rng(0).standard_normal((2, 64, 1024), np.float32)
    expected = wide(x) @ w.T
    assert_matches(gg.jit(lambda x: x @ w.T, device=device)(x), expected, rtol=2e-6, scale=np.abs(expected).max())


@given(
    data=st.data(),
    conv=gs.convolutions() | gs.convolutions(depthwise=True),
    growth=st.sampled_from([1, 4, 8]),
    batch=st.sampled_from([0, 1, 2, 2, 3]),
)
def test_conv(device, precision, data, conv, growth, batch):
    channels, depthwise = conv.input_shape[1], conv.weight_shape[:2] == (conv.groups, 1)
    conv = dataclasses.replace(
        conv,
        input_shape=(batch, channels * growth, *conv.input_shape[2:]),
        out_channels=conv.out_channels * growth,
        groups=conv.groups * (growth if depthwise else 1),
    )
    x, w = data.draw(gs.arrays(conv.input_shape)), data.draw(gs.arrays(conv.weight_shape))
    geometry = {name: getattr(conv, name) for name in ("strides", "dilations", "pads", "groups")}
    actual = run(
        data, device, lambda x, w: xp.maximum(xp.conv(x, w, **geometry), -1), x, w, precision=precision, weights=[1]
    )
    assert_close(actual, np.maximum(conv.reference(x, w), -1), precision)


@given(data=st.data(), conv=gs.convolutions())
def test_conv_transpose_is_the_adjoint_of_conv(device, data, conv):
    y = data.draw(gs.arrays((conv.input_shape[0], conv.out_channels, *conv.output_sides)))
    x, w = data.draw(gs.arrays(conv.input_shape)), data.draw(gs.arrays(conv.weight_shape))
    axes = zip(conv.output_sides, conv.strides, conv.dilations, conv.kernel, conv.pads, conv.input_shape[2:])
    pads = [(before, (n - 1) * s + d * (k - 1) + 1 - before - side) for n, s, d, k, (before, _), side in axes]
    back = run(
        data,
        device,
        lambda y, w: xp.conv_transpose(
            y, w, strides=conv.strides, dilations=conv.dilations, pads=pads, groups=conv.groups
        ),
        y,
        w,
        weights=[1],
    )
    assert back.shape == x.shape
    assert np.vdot(wide(back), x) == pytest.approx(
        np.vdot(conv.reference(x, w), y), abs=1e-5 * np.abs(wide(back)).sum()
    )


@given(
    data=st.data(),
    window=gs.poolings(),
    kind=st.sampled_from(["max", "sum"]),
    batch=st.integers(0, 3),
    dtype=st.sampled_from([np.float32, np.float32, np.int32]),
)
def test_pool(device, data, window, kind, batch, dtype):
    x = data.draw(gs.arrays((batch, *window.input_shape[1:]), dtype, non_finite=True))
    patches = window.patches(x.astype(np.float64), 0 if kind == "sum" else -np.inf if dtype == np.float32 else -(2**31))
    actual = run(
        data,
        device,
        lambda x: xp.pool(x, kind, window.kernel, strides=window.strides, dilations=window.dilations, pads=window.pads),
        x,
    )
    assert_matches(actual, getattr(np, kind)(patches, tuple(range(x.ndim, patches.ndim))), dtype, scale=4)


def test_attention_is_one_kernel_where_there_are_matrices(gpu):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 37, 16), np.float32)
    function, weights = gg.jit(xp.attention, device=gpu, precision="fast"), np.exp(wide(q) @ k.mT / 4)
    assert_close(function(q, k, v), weights / weights.sum(-1, keepdims=True) @ v, "fast")
    assert ("attention half" in steps_of(function, q, k, v)) == bool(gpu_for(gg.find_device(gpu)).limits.matrix)
    assert "thin attention" in steps_of(function, q[:, :1], k, v)


@given(
    data=st.data(),
    batch=gs.shapes(max_rank=4, max_side=2),
    queries=SIDES,
    keys=SIDES,
    head=st.sampled_from([3, 16, 32, 40, 64, 128]),
    mask=st.sampled_from([None, "rows", "keys"]),
)
def test_attention(device, precision, data, batch, queries, keys, head, mask):
    q, k, v = (data.draw(gs.arrays((*batch, length, head), low=-2, high=2)) for length in (queries, keys, keys))
    bias = data.draw(gs.arrays((queries, keys) if mask == "rows" else (*batch, 1, keys)))
    bias[bias < -2] = data.draw(st.sampled_from([-np.inf, -1e4, np.finfo(np.float32).min]))
    bias[..., -1:] = 0
    weights = np.exp(wide(q) @ k.swapaxes(-1, -2) / head**0.5 + (bias if mask else 0))
    actual = run(data, device, xp.attention, q, k, v, *[bias] * bool(mask), precision=precision)
    assert_close(actual, weights / weights.sum(-1, keepdims=True) @ v, precision)


@pytest.mark.parametrize("arithmetic", ["half", "split"])
def test_a_tile_need_not_have_sides_that_are_powers_of_two(gpu, arithmetic, monkeypatch):
    device = gpu_for(gg.find_device(gpu))
    if not (matrix := device.limits.matrix):
        pytest.skip("it has no matrix units")
    tiling = Tiling(arithmetic, 3 * matrix[0], 6 * matrix[1], matrix[2], (1, 2))
    monkeypatch.setattr(matmul_lowering, "arithmetic_for", lambda *_: arithmetic)
    monkeypatch.setattr(matmul_lowering, "ranked_tilings", lambda *_: ("", [tiling]))
    a, w = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
    blocks, precision = gg.quantize(w, gg.Type.Q8_0), "fast" if arithmetic == "half" else "exact"

    def products(a):
        quantized = xp.Array(ops.dequantize([xp.asarray(blocks.data).node], blocks.type, w.shape))
        return a[:70] @ w, a.T @ a, a @ quantized.T

    results = gg.jit(products, device=gpu)(a)
    for actual, expected in zip(results, (wide(a[:70]) @ w, wide(a.T) @ a, wide(a) @ blocks.dequantize().T)):
        assert_close(actual, expected, precision)
