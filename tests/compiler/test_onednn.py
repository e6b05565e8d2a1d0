"""The CPU with oneDNN and without it: results against numpy in float64, and which steps fuse."""

import ctypes
import gc
import itertools
import threading
import weakref
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from plan_trials import LINKS, assert_close, assert_matches, chained, run, steps_of, wide
from platforms import needs_onednn

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.onednn import attention, cache, layers, lowering, packing, primitive_lowering, signals
from ggml_py.backends.onednn.library import find_library
from ggml_py.backends.onednn.primitives import Primitive
from ggml_py.ir.node import constant
from ggml_py.testing import strategies as gs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
CHAINS = st.lists(st.sampled_from(list(LINKS)), max_size=4)
SIDES = st.sampled_from([1, 2, 5, 16, 33, 72])
often = settings(max_examples=max(80, settings().max_examples), phases=[Phase.generate])


@pytest.fixture(params=[pytest.param("oneDNN", marks=needs_onednn), "ggml"])
def cpu(request, monkeypatch):
    """With oneDNN for everything that it can take, however small; or without it."""
    if request.param == "ggml":
        monkeypatch.setenv("GGML_PY_ONEDNN", "off")
    monkeypatch.setattr(lowering, "SMALLEST_MATMUL", 2)
    monkeypatch.setattr(primitive_lowering, "FEWEST_ELEMENTS", 2)
    monkeypatch.setattr(primitive_lowering, "_COST_OF_VARYING", 1)
    monkeypatch.setattr(lowering, "SMALLEST_VARYING_CHAIN", 0)
    monkeypatch.setattr(layers, "SMALLEST_WEIGHTS", 2)
    monkeypatch.setattr(attention, "FEWEST_SCORES", 2)
    return "cpu"


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@often
@given(data=st.data(), rows=gs.shapes(max_rank=3, max_side=5), m=SIDES, k=SIDES, n=SIDES, names=CHAINS)
def test_a_product_and_its_chain(cpu, data, rows, m, k, n, names):
    shapes = (*rows, m, k), (k, n), (n,), (*rows, m, n)
    a, w, *more = (data.draw(gs.arrays(shape, low=-1, high=1)) for shape in shapes)
    actual = run(data, cpu, lambda a, *more: chained(names, xp, a @ xp.asarray(w), *more), a, *more, weights=[1])
    assert_close(actual, chained(names, np, wide(a) @ w, *more))


@often
@given(data=st.data(), conv=gs.convolutions() | gs.convolutions(depthwise=True), names=CHAINS)
def test_a_convolution_and_its_chain(cpu, data, conv, names):
    sides, geometry = (
        conv.output_sides,
        {name: getattr(conv, name) for name in ("strides", "dilations", "pads", "groups")},
    )
    shapes = (
        conv.input_shape,
        conv.weight_shape,
        (conv.out_channels, *[1] * len(sides)),
        (conv.input_shape[0], conv.out_channels, *sides),
    )
    x, w, *more = (data.draw(gs.arrays(shape, low=-1, high=1)) for shape in shapes)
    actual = run(
        data,
        cpu,
        lambda x, *more: chained(names, xp, xp.conv(x, xp.asarray(w), **geometry), *more),
        x,
        *more,
        weights=[1],
    )
    assert_close(actual, chained(names, np, conv.reference(x, w), *more))


@given(
    data=st.data(),
    sides=st.tuples(*[st.integers(3, 9)] * 2),
    channels=SIDES,
    stride=st.integers(1, 2),
    pad=st.integers(0, 1),
)
def test_depthwise_images(cpu, data, sides, channels, stride, pad):
    x, w = (data.draw(gs.arrays(shape)) for shape in ((2, channels, *sides), (channels, 1, 3, 2)))
    geometry = {"strides": (stride, 1), "pads": [(pad, pad), (pad, 1)], "groups": channels}
    padded = np.pad(wide(x), [(0, 0), (0, 0), *geometry["pads"]])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (2, 3))[:, :, ::stride]
    actual = run(data, cpu, lambda x, w: xp.conv(x, w, **geometry), x, w, weights=[1])
    assert_close(actual, np.einsum("nchwij,cij->nchw", windows, w[:, 0]))


@often
@given(data=st.data(), rows=gs.shapes(max_rank=3, max_side=5), n=SIDES, names=CHAINS)
def test_a_chain_by_itself(cpu, data, rows, n, names):
    x, *more = (data.draw(gs.arrays(shape, non_finite=True)) for shape in ((*rows, n), (n,), (*rows, n)))
    actual = run(data, cpu, lambda *arrays: chained(names, xp, *arrays), x, *more, weights=[1])
    assert_close(actual, chained(names, np, wide(x), *more))


@often
@given(data=st.data(), batches=gs.broadcast_pairs(gs.shapes(max_rank=3, max_side=3)), m=SIDES, k=SIDES, n=SIDES)
def test_a_product_without_weights(cpu, data, batches, m, k, n):
    a, b = (data.draw(gs.arrays(shape, low=-1, high=1)) for shape in ((*batches[0], m, k), (*batches[1], k, n)))
    assert_close(run(data, cpu, lambda a, b: a @ b, a, b), wide(a) @ b)


@pytest.mark.parametrize("name", LINKS)
def test_fused_steps_keep_nan_and_infinity(cpu, name):
    x, w, other = normal(1, 8, 5, 5), normal(16, 8, 1, 1), normal(1, 16, 5, 5)
    x[0, 0, 0, :3] = np.nan, np.inf, -np.inf
    expected = chained([name], np, np.einsum("nchw,fc->nfhw", wide(x), w[..., 0, 0]), w[:, 0], other)
    fused = gg.jit(lambda x, other: chained([name], xp, xp.conv(x, xp.asarray(w)), w[:, 0], other), device=cpu)
    assert_close(fused(x, other), expected)


@pytest.mark.parametrize("name", ["sigmoid", "relu", "relu6", "silu", "hardswish"])
@pytest.mark.parametrize(
    "conv",
    [
        gs.Convolution((8, 48, 8), (3,), (3,), (3,), ((6, 0),), 8, 48),
        gs.Convolution((1, 24, 1, 49, 5), (1, 3, 3), (3, 3, 2), (3, 1, 1), ((0, 0), (1, 1), (0, 1)), 24, 24),
        gs.Convolution((1, 6, 2, 9), (7, 2), (1, 1), (2, 1), ((13, 0), (0, 0)), 2, 6),
    ],
)
def test_nan_through_grouped_convolution(cpu, conv, name):
    """oneDNN has only a matrix product for some shapes, and follows it with scalar code."""
    geometry = {each: getattr(conv, each) for each in ("strides", "dilations", "pads", "groups")}
    x, w = np.full(conv.input_shape, np.nan, np.float32), normal(*conv.weight_shape)
    jitted = gg.jit(lambda x: chained([name], xp, xp.conv(x, xp.asarray(w), **geometry), None, None), device=cpu)
    assert_close(jitted(x), chained([name], np, conv.reference(x, w), None, None))


def test_relu_gives_positive_zero(cpu):
    w = np.eye(8, dtype=np.float32)
    assert not np.signbit(gg.jit(lambda x: xp.maximum(x @ w, 0), device=cpu)(normal(4, 8))).any()


@often
@given(data=st.data(), batch=gs.shapes(max_rank=3, max_side=3), queries=SIDES, keys=SIDES, head=SIDES)
def test_attention(cpu, monkeypatch, data, batch, queries, keys, head):
    monkeypatch.setattr(attention, "BLOCK", data.draw(st.sampled_from([4, 16, 128])))
    monkeypatch.setattr(attention, "WORK_FOR_THREADS", data.draw(st.sampled_from([1, 1 << 20])))
    shared, masked = ([data.draw(st.sampled_from([1, size])) for size in (*batch, queries, keys)] for _ in range(2))
    shapes = (*batch, queries, head), (*shared[:-2], keys, head), (*shared[:-2], keys, head), tuple(masked)
    q, k, v, mask = (data.draw(gs.arrays(shape, low=-1, high=1)) for shape in shapes)
    mask[mask < -0.5] = -np.inf
    zero_nan = data.draw(st.booleans())

    def attend(q, k, v, mask):
        weights = xp.softmax(q @ k.mT * 0.25 + mask)
        return (xp.where(weights != weights, 0, weights) if zero_nan else weights) @ v

    powers = np.exp(wide(q) @ k.swapaxes(-1, -2) * 0.25 + mask)
    weights = powers / powers.sum(-1, keepdims=True)
    assert_close(run(data, cpu, attend, q, k, v, mask), (np.nan_to_num(weights) if zero_nan else weights) @ v)


@pytest.mark.parametrize("threads", [1, 3])
def test_one_plan_of_attention_serves_any_length(cpu, threads):
    jitted = gg.jit(lambda q, k, mask: xp.softmax(q @ k.mT * 0.25 + mask) @ k, device=cpu, threads=threads)
    for queries, keys in (5, 6), (7, 9), (129, 40), (128, 300), (300, 2), (2, 50):
        q, k, mask = normal(2, 2, queries, 8), normal(2, 1, keys, 8), normal(queries, keys)
        powers = np.exp(wide(q) @ k.mT * 0.25 + mask)
        assert_close(jitted(q, k, mask), powers / powers.sum(-1, keepdims=True) @ k)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_attention_with_one_row_of_mask_at_any_length(cpu, threads, hidden):
    jitted = gg.jit(lambda q, k, mask: xp.softmax(q @ k.mT * 0.25 + mask) @ k, device=cpu, threads=threads)
    for length in 20, 21, 23, 24, 25, 17, 2, 129, 135, 600, 21:
        q, k, mask = normal(3, 2, length, 8), normal(3, 2, length, 8), normal(3, 1, 1, length)
        mask[0, ..., 1::2] = mask[1] = hidden
        scores = (wide(q) @ k.mT * 0.25 + mask).astype(np.float32)
        with np.errstate(invalid="ignore"):
            powers = np.exp(wide(scores) - scores.max(-1, keepdims=True))
        assert_close(jitted(q, k, mask), powers / powers.sum(-1, keepdims=True) @ k)


@pytest.mark.parametrize("mean", [0, 1000, np.nan, np.inf])
def test_layer_norm(cpu, mean):
    x, (gain, shift) = normal(7, 96), normal(2, 96)
    x[2] += mean
    centred = wide(x) - wide(x).mean(-1, keepdims=True)
    expected = centred / np.sqrt(centred.var(-1, keepdims=True) + 1e-5) * gain + shift
    assert_matches(gg.jit(lambda x: xp.normalize(x) * gain + shift, device=cpu)(x), expected, rtol=1e-4, scale=4)


@pytest.mark.parametrize("largest", [63, 127])
@pytest.mark.parametrize("depth", [70, 1000, 3000])
def test_byte_products_do_not_saturate(cpu, largest, depth):
    random = np.random.default_rng(0)
    a, w = (
        random.integers(200, 256, (9, depth), np.uint8),
        random.integers(largest - 9, largest + 1, (depth, 20), np.int8),
    )
    product = gg.jit(lambda a, zero: (a.astype(np.int32) - zero.astype(np.int32)) @ w.astype(np.int32), device=cpu)
    assert_matches(product(a, np.uint8(3)), (a.astype(np.int64) - 3) @ w, np.int32)


def test_quantising_saturates_and_rounds_to_even(cpu):
    def levels(n, x):
        whole = n.round(x / 2) + 3
        return n.where(whole > 0, n.minimum(whole, 255), 0).astype(np.uint8)

    x = np.array([*range(-20, 600), np.nan, np.inf, -np.inf, 1e30], np.float32)
    assert_matches(gg.jit(lambda x: levels(xp, x), device=cpu)(x), levels(np, x), np.uint8)


def test_sizes_and_threads_may_change_between_calls(cpu):
    kernel, w = normal(16, 4, 3), normal(16, 24)
    network = gg.jit(lambda x: xp.maximum(xp.conv(x, xp.asarray(kernel)), 0).mT @ w, device=cpu)
    results = {}
    for length in (9, 300, 3, 64, *range(10, 24), 300):
        x = normal(2, 4, length)
        thread = threading.Thread(target=lambda x=x: results.update(last=network(x)))
        thread.start(), thread.join()
        windows = np.lib.stride_tricks.sliding_window_view(wide(x), 3, -1)
        assert_close(results.pop("last"), np.maximum(np.einsum("nclk,fck->nlf", windows, kernel), 0) @ w)


def test_spare_rows_do_not_reach_the_results(cpu):
    up, down = normal(24, 40), normal(40, 24)

    def network(n, x):
        hidden = n.tanh(x)
        return (y := n.tanh(hidden @ up) @ down + hidden), n.tanh(y) @ up

    jitted = gg.jit(lambda x: network(xp, x), device=cpu)
    for length in (9, *range(2, 14), 5):
        for actual, expected in zip(jitted(x := normal(length, 24)), network(np, wide(x))):
            assert_close(actual, expected)
        jitted(np.full((16, 24), np.nan, np.float32))


KERNEL, WEIGHTS, BIAS = normal(32, 32, 3, 3), normal(128, 128), normal(128)


def block(x):
    return xp.maximum(xp.conv(x, xp.asarray(KERNEL), pads=[(1, 1)] * 2) + BIAS[:32, None, None] + x, 0)


@needs_onednn
@pytest.mark.parametrize(
    ("function", "shape", "steps"),
    [
        (lambda x: block(block(x)), (1, 32, 20, 20), ["copy", *["conv + add + add + relu"] * 2, "copy"]),
        (lambda x: xp.gelu(x @ WEIGHTS + BIAS, tanh=True), (9, 128), ["matmul + add + gelu_tanh"]),
        (lambda x: xp.normalize(x) * BIAS + BIAS, (90, 128), ["normalize + multiply + add"]),
        (lambda x: xp.tanh(x * BIAS) + x, (90, 128), ["multiply + tanh + add"]),
        (lambda x: xp.attention(x, x, x), (2, 90, 32), ["attention"]),
        (lambda x: x.astype(np.uint8).astype(np.int32) @ WEIGHTS.astype(np.int32), (9, 128), ["byte_matmul"]),
        (lambda x: xp.clip(x @ WEIGHTS, 0, 6), (9, 128), ["matmul + clip"]),
        (
            lambda x: xp.reshape(xp.reshape(x, (18, 128)) @ WEIGHTS + BIAS, x.shape) + x,
            (2, 9, 128),
            ["matmul + add + add"],
        ),
        (
            lambda x: xp.pool(block(x), "max", (2, 2)),
            (1, 32, 20, 20),
            ["copy", "conv + add + add + relu", "pool", "copy"],
        ),
        # An addition joins the operand from a layer that has room, whichever is computed first.
        (lambda x: xp.tanh(x) + x @ WEIGHTS, (9, 128), ["tanh", "matmul + add"]),
        (lambda x: x @ WEIGHTS + xp.tanh(x), (9, 128), ["tanh", "matmul + add"]),
        (lambda x: xp.normalize(x) * BIAS + BIAS + xp.tanh(x), (90, 128), ["normalize + multiply + add", "tanh + add"]),
        # A group is cut where its primitive can take no more.
        (lambda x: xp.tanh(x @ WEIGHTS + BIAS + x[:, :1]), (9, 128), ["matmul + add", "tanh"]),
        (lambda x: xp.tanh(xp.normalize(x) * BIAS + BIAS), (90, 128), ["normalize + multiply + add", "tanh"]),
        (lambda x: chained(["tanh"] * 16, xp, x @ WEIGHTS, None, None), (9, 128), ["matmul" + " + tanh" * 15, "tanh"]),
        # These must not fuse: the product is wanted too, or read twice; the operand is per row.
        (lambda x: (y := x @ WEIGHTS, xp.tanh(y)), (9, 128), ["matmul", "tanh"]),
        (lambda x: xp.tanh(y := x @ WEIGHTS) + xp.exp(y), (9, 128), ["matmul", "tanh + add"]),
        (lambda x: x @ WEIGHTS + x[:, :1], (9, 128), ["matmul"]),
        (lambda x: xp.tanh(x @ WEIGHTS[:8, :8]), (9, 8), []),
    ],
)
def test_what_fuses(function, shape, steps):
    taken = steps_of(gg.jit(function, device="cpu"), normal(*shape))
    assert [step.removeprefix("oneDNN ") for step in taken if step.startswith("oneDNN")] == steps


@needs_onednn
def test_a_layer_goes_without_post_ops_that_have_no_kernel(monkeypatch):
    def only_plain_layers(_, family):
        return family.descriptor.kind == "binary" or not family.descriptor.post_ops

    monkeypatch.setenv("GGML_PY_CACHE", "off")
    monkeypatch.setattr(cache.PrimitiveCache, "has_fast_kernel", only_plain_layers)
    jitted, x = gg.jit(lambda x: xp.tanh(x @ WEIGHTS + BIAS), device="cpu"), normal(9, 128)
    assert steps_of(jitted, x) == ["oneDNN matmul", "oneDNN add + tanh"]
    assert_close(jitted(x), np.tanh(wide(x) @ WEIGHTS + BIAS))


@needs_onednn
def test_a_run_that_meets_nan_is_repeated_without_the_kernels_that_lose_it():
    jitted, x = gg.jit(lambda x: xp.clip(x @ WEIGHTS, 0, 6), device="cpu"), normal(9, 128)
    assert steps_of(jitted, x) == ["oneDNN matmul + clip"]
    x[4, 5] = np.nan
    assert steps_of(jitted, x) == ["oneDNN matmul + clip", "oneDNN matmul + relu", "numpy minimum"]


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("name", ["relu", "relu6", "gelu"])
def test_nan_is_noticed_on_whichever_thread_meets_it(cpu, name, threads):
    jitted = gg.jit(lambda x: chained([name], xp, x @ WEIGHTS, None, None), device=cpu, threads=threads)
    for at, value in itertools.product(range(0, 300, 23), (np.nan, np.inf)):
        x = normal(300, 128)
        assert np.isfinite(jitted(x)).all()
        x[at, 7] = value
        assert_close(jitted(x), chained([name], np, wide(x) @ WEIGHTS, None, None))


@pytest.mark.parametrize(("depth", "width"), [(40, 56), (2304, 48)])
def test_one_copy_of_the_weights_serves_any_number_of_rows(cpu, depth, width):
    w, bias = normal(depth, width) / depth**0.5, normal(width)
    jitted = gg.jit(lambda x, other: xp.tanh(x @ w + bias) * bias + other, device=cpu, threads=2)
    with mock.patch.object(packing.Packer, "_pack", autospec=True, side_effect=packing.Packer._pack) as pack:
        for rows in (16, 1, 3, 20, 24, 64, 128, 129, 197, 400, 1100):
            x, other = normal(rows, depth), normal(rows, width)
            assert_close(jitted(x, other), np.tanh(wide(x) @ w + bias) * bias + other)
    assert len({call.args[2].value for call in pack.call_args_list}) <= 1


@needs_onednn
def test_packed_weights_replace_the_original_and_can_be_read_again():
    w = normal(96, 200)
    original, weights = weakref.ref(w), xp.Array(constant(w))
    del w
    x = normal(5, 96)
    assert_close(gg.jit(lambda x: x @ weights, device="cpu")(x), wide(x) @ normal(96, 200))
    gc.collect()
    assert original() is None
    np.testing.assert_array_equal(gg.jit(lambda rows: weights[rows], device="cpu")(np.arange(96)), normal(96, 200))


@pytest.mark.parametrize("cpu", [pytest.param("oneDNN", marks=needs_onednn)], indirect=True)
@pytest.mark.parametrize(
    "shape, groups",
    [((64, 32, 3, 3), 1), ((24, 3, 3, 3), 1), ((1, 129, 3), 1), ((70, 17, 1, 1), 1), ((40, 1, 3, 3), 40)],
)
def test_numpy_packs_small_weights_as_onednn_does(cpu, monkeypatch, shape, groups):
    packed, pack, take = [], packing.Packer._pack, packing.Slabs.take

    def dirty(*arguments):
        memory = take(*arguments)
        memory.fill(255)
        return memory

    def both_ways(*arguments):
        packed.append(pack(*arguments))
        with mock.patch.object(packing, "_packed_by_numpy", return_value=False):
            packed.append(pack(*arguments))
        return packed[0]

    monkeypatch.setattr(packing.Slabs, "take", dirty)
    monkeypatch.setattr(packing.Packer, "_pack", both_ways)
    weights, x = normal(*shape), normal(1, shape[1] * groups, *[12] * (len(shape) - 2))
    gg.jit(lambda x: xp.conv(x, weights, groups=groups), device=cpu)(x)
    by_numpy, by_onednn = (ctypes.string_at(each.address, each.nbytes) for each in packed)
    assert by_numpy == by_onednn


def test_a_library_that_cannot_be_loaded_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("GGML_PY_ONEDNN", str(tmp_path / "absent.so"))
    with pytest.raises(gg.DeviceError, match=r"absent\.so is not oneDNN 3"):
        gg.jit(lambda x: x, device="cpu")


@needs_onednn
def test_a_run_leaves_the_callers_openmp_setting_alone():
    threads = find_library().c.omp_get_max_threads
    before = threads()
    gg.jit(lambda x: x @ WEIGHTS, device="cpu", threads=before + 1)(normal(200, 128))
    assert threads() == before


@needs_onednn
@pytest.mark.parametrize("length", [2, 40])
def test_weights_tied_to_an_embedding_are_not_packed(length):
    def decode(ids):
        return xp.asarray(WEIGHTS)[ids] @ WEIGHTS.T.copy()

    with mock.patch.object(packing.Packer, "packed") as pack:
        assert_close(gg.jit(decode, device="cpu")(np.arange(length)), wide(WEIGHTS[:length]) @ WEIGHTS.T)
    pack.assert_not_called()


def test_a_mean_over_an_image_with_channels_last_does_not_drift():
    x = np.full((1, 400, 400, 8), 0.1, np.float32)
    mean = gg.jit(lambda x: xp.mean(xp.moveaxis(x, -1, 1), axis=(2, 3)), device="cpu")(x)
    assert_matches(mean, np.full((1, 8), 0.1), rtol=1e-6)


def test_an_enlarged_image_keeps_its_channels_last():
    def enlarged(x):
        return xp.moveaxis(xp.repeat(xp.repeat(xp.moveaxis(x + x, -1, 1), 2, axis=2), 3, axis=3), 1, -1)

    jitted, x = gg.jit(enlarged, device="cpu"), normal(2, 5, 7, 16)
    np.testing.assert_array_equal(jitted(x), 2 * x.repeat(2, 1).repeat(3, 2))
    assert steps_of(jitted, x) == ["ggml add", "ggml dup", "ggml dup"]


def test_a_stepped_slice_is_copied_whether_or_not_its_rows_nest(cpu):
    jitted = gg.jit(lambda x: (x + x)[:, ::2].T, device=cpu)
    for width in (8, 10, 9, 12, 7):
        np.testing.assert_array_equal(jitted(x := normal(6, width)), 2 * x[:, ::2].T)


@pytest.mark.parametrize("kind", ["max", "sum"])
@pytest.mark.parametrize("value", [1.0, np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["silu", "relu", "scale"])
def test_pools_keep_nan_and_infinity(cpu, kind, value, name):
    def pooled(x):
        image = chained([name], xp, xp.moveaxis(x, -1, 1), None, None)
        return xp.pool(image, kind, (3, 2), strides=(2, 1), pads=[(1, 1), (0, 1)])

    x = normal(2, 9, 8, 11)
    x[1, 2:7, 3:6, 4] = x[0, 0, 0, 10] = value
    image = chained([name], np, np.moveaxis(wide(x), -1, 1), None, None)
    padded = np.pad(image, [(0, 0), (0, 0), (1, 1), (0, 1)], constant_values=-np.inf if kind == "max" else 0)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (2, 3))[:, :, ::2]
    assert_close(gg.jit(pooled, device=cpu)(x), getattr(windows, kind)((-2, -1)))


@pytest.mark.parametrize(
    ("stride", "dilation", "pads"), [(1, 1, (1, 1)), (1, 5, (10, 0)), (2, 2, (0, 3)), (3, 1, (0, 0))]
)
def test_a_signal_of_any_length_in_stretches(cpu, monkeypatch, stride, dilation, pads):
    monkeypatch.setattr(signals, "STRETCH", 200)
    monkeypatch.setattr(signals, "_STEP", 48)
    kernel, gain = normal(24, 16, 3) / 7, normal(24, 1)

    def reference(x):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), pads]), 2 * dilation + 1, -1)
        return np.einsum("nclk,fck->nfl", windows[:, :, ::stride, ::dilation], kernel)

    def network(conv, n, x):
        """The second convolution reads a part of what the first one pads."""
        signal = n.moveaxis(n.tanh(x), 2, 1)
        return (y := conv(signal)), n.tanh(conv(signal * 2) * gain) + y, conv(signal[:, :, :-2]), signal + 1

    def conv(x):
        return xp.conv(x, xp.asarray(kernel), strides=[stride], dilations=[dilation], pads=[pads])

    jitted = gg.jit(lambda x: network(conv, xp, x), device=cpu)
    for length in (30, 31, 200, 201, 400, 597, 1203, 40):
        for actual, expected in zip(jitted(x := normal(1, length, 16)), network(reference, np, wide(x))):
            assert_close(actual, expected)


@pytest.mark.parametrize(
    ("window", "strides", "dilations", "pads", "groups"),
    [
        ((1, 1), (1, 1), (1, 1), ((0, 0), (0, 0)), 1),
        ((1, 1), (2, 2), (1, 1), ((0, 0), (0, 0)), 1),
        ((1, 1), (1, 1), (1, 1), ((3, 4), (0, 1)), 1),
        ((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)), 1),
        ((3, 2), (2, 1), (3, 1), ((7, 2), (0, 1)), 1),
        ((5, 5), (2, 2), (1, 1), ((2, 2), (2, 2)), 16),
    ],
)
def test_an_image_of_any_size_in_bands(cpu, window, strides, dilations, pads, groups):
    kernel, geometry = normal(32, 16 // groups, *window) / 7, {"strides": strides, "dilations": dilations, "pads": pads}

    def network(conv, n, x):
        first = conv(n.tanh(x))
        return first, n.maximum(conv(x * 2) + first, 0)

    def reference(x):
        return gs.Convolution(x.shape, window, strides, dilations, pads, groups, 32).reference(x, kernel)

    jitted = gg.jit(
        lambda x: network(lambda y: xp.conv(y, xp.asarray(kernel), groups=groups, **geometry), xp, x), device=cpu
    )
    for batch, height, width in [(2, 20, 24), (3, 22, 26), (2, 9, 31), (2, 37, 31), (4, 64, 70), (2, 5, 6), (2, 71, 7)]:
        x = normal(batch, 16, height, width)
        for actual, expected in zip(jitted(x), network(reference, np, wide(x))):
            assert_close(actual, expected)


@needs_onednn
def test_images_of_new_heights_need_no_new_kernels():
    kernel = normal(32, 16, 3, 3)
    jitted = gg.jit(lambda x: xp.conv(x, xp.asarray(kernel), pads=[(1, 1)] * 2), device="cpu")
    for height in (40, 41, 42, 43):
        jitted(normal(1, 16, height, 48))
    with mock.patch.object(packing.Packer, "primitive", side_effect=AssertionError):
        assert [jitted(normal(1, 16, height, 48)).shape[2] for height in (44, 57, 90)] == [44, 57, 90]


def test_rows_to_spare_are_not_taken_from_a_longer_array(cpu):
    jitted = gg.jit(lambda x: ((y := xp.tanh(x))[:-3] @ WEIGHTS + 1, y + 1), device=cpu)
    for length in (9, 10, 13):
        short, whole = jitted(x := normal(length, 128))
        assert_close(short, np.tanh(wide(x))[:-3] @ WEIGHTS + 1)
        assert_close(whole, np.tanh(x) + 1)


@needs_onednn
def test_only_recent_kernels_are_kept(monkeypatch):
    monkeypatch.setattr(cache, "MOST_REMEMBERED", 1000)
    jitted, counts = gg.jit(block, device="cpu"), []
    for width in range(4, 44):
        jitted(normal(1, 32, 3, width))
        counts.append(sum(type(each) is Primitive for each in gc.get_objects()) if width in (23, 43) else None)
    assert counts[-1] <= counts[19]


@needs_onednn
def test_a_kernel_does_not_depend_on_one_that_is_gone():
    """Between planning a layer like a dropped function's and compiling it, come many others."""
    x = normal(1, 32, 20, 20)
    expected = gg.jit(block, device="cpu")(x)
    gc.collect()
    library, count = find_library(), ctypes.c_int(-1)
    library.call("get_primitive_cache_capacity", ctypes.byref(count))
    assert count.value == 0
    crowded = gg.jit(
        lambda x: ([xp.tanh(x[..., :n, :m]) for n in range(4, 16) for m in range(4, 16)], block(x)), device="cpu"
    )
    np.testing.assert_array_equal(crowded(x)[1], expected)


def test_long_rows_are_interleaved():
    x = np.arange(53148, dtype=np.float32)
    stacked = gg.jit(lambda x: xp.stack([x + shift for shift in range(8)], axis=-1), device="cpu")
    np.testing.assert_array_equal(stacked(x), x[:, None] + np.arange(8))


def test_attention_over_many_keys_adds_them_in_blocks():
    q, k = normal(128, 64) / 8, normal(4096, 64) / 8
    v, weights = abs(normal(4096, 64)), np.exp(wide(q) @ k.T / 8)
    errors = gg.jit(xp.attention, device="cpu")(q, k, v) / (weights / weights.sum(-1, keepdims=True) @ v) - 1
    assert np.sqrt(np.mean(errors**2)) < 1.6e-7
