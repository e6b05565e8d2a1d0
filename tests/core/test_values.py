"""Moving values between numpy and tensors."""

import gc

import gguf
import numpy as np
import pytest
from operator_cases import as_tensor

import ggml_py as gg
from ggml_py.core.quantize import ACTIVATION_BLOCKS, QUANTIZED_TYPES, dtype_of
from ggml_py.testing import assert_close

PLAIN_TYPES = sorted(set(gg.Type) - QUANTIZED_TYPES)
SLOW_TO_QUANTISE = (gg.Type.IQ1_S, gg.Type.IQ1_M, gg.Type.IQ2_S)  # ggml takes seconds to build their tables.
ROWS = np.random.default_rng(0).standard_normal((3, 256), np.float32)


def by_name(kinds):
    cases = [pytest.param(kind, marks=[pytest.mark.slow] * (kind in SLOW_TO_QUANTISE)) for kind in sorted(kinds)]
    return pytest.mark.parametrize("kind", cases, ids=lambda kind: kind.name)


def allocated(values, device="cpu", kind=None):
    tensor = gg.Context().tensor(values, kind)
    gg.Backend(device).alloc(tensor.context)
    return tensor


@pytest.mark.parametrize("kind", PLAIN_TYPES, ids=lambda kind: kind.name)
@pytest.mark.parametrize("layout", ["dense", "gaps", "offset", "permuted", "transposed"])
def test_set_and_get_through_views(device, kind, layout):
    values = (np.arange(120).reshape(2, 3, 4, 5) % 13).astype(dtype_of(kind))
    view = as_tensor(gg.Context(), values, layout, kind)
    gg.Backend(device).alloc(view.context)
    np.testing.assert_array_equal(view.numpy(), values)
    around = view.base.numpy().astype(float).sum() - values.astype(float).sum()
    view.set(values[::-1, :, ::-1])
    np.testing.assert_array_equal(view.numpy(), values[::-1, :, ::-1])
    assert view.base.numpy().astype(float).sum() - values.astype(float).sum() == around


def test_f64_keeps_every_bit(device):
    assert allocated(np.array([np.pi, 1e300]), device).numpy().tolist() == [np.pi, 1e300]


@by_name(QUANTIZED_TYPES)
def test_quantised_values_come_back_close(device, kind):
    tensor = allocated(ROWS, device, kind)
    bits = 8 * tensor.nbytes / ROWS.size
    # Each bit halves the error, after about two that scales and sign take. Ternary types scale by the largest value.
    assert np.sqrt(np.mean((tensor.numpy() - ROWS) ** 2)) < min(0.95, 2 ** (2.1 - bits))
    np.testing.assert_array_equal(tensor.stored().data, gg.quantize(ROWS, kind).data)


@by_name(kind for kind in QUANTIZED_TYPES if kind.name in {known.name for known in gguf.quants._type_traits})
def test_dequantising_agrees_with_the_gguf_package(kind):
    ours = gg.quantize(ROWS, kind)
    assert_close(ours.dequantize(), gguf.dequantize(ours.data, gguf.GGMLQuantizationType(kind)), 1e-6)


@by_name([gg.Type.Q4_0, gg.Type.Q4_1, gg.Type.Q5_0, gg.Type.Q5_1, gg.Type.Q8_0, gg.Type.TQ1_0, gg.Type.TQ2_0])
def test_quantising_agrees_with_the_gguf_package(kind):
    np.testing.assert_array_equal(gg.quantize(ROWS, kind).data, gguf.quantize(ROWS, gguf.GGMLQuantizationType(kind)))


@by_name(QUANTIZED_TYPES - ACTIVATION_BLOCKS.keys())
def test_looking_up_quantised_rows(device, kind):
    ctx, table = gg.Context(), gg.quantize(ROWS, kind)
    rows = gg.Backend(device).evaluate(ctx.get_rows(ctx.tensor(table), ctx.tensor([2, 0])))
    assert_close(rows, table.dequantize()[[2, 0]], 1e-3)


def test_importance_moves_the_error_to_other_columns():
    importance = np.where(np.arange(256) % 8, 1e-3, 1)
    plain, weighted = (gg.quantize(ROWS, gg.Type.Q2_K, weights).dequantize() for weights in (None, importance))
    assert np.abs(weighted - ROWS)[:, ::8].mean() < np.abs(plain - ROWS)[:, ::8].mean()


def test_a_strided_view_of_quantised_rows(device):
    table = allocated(ROWS, device, gg.Type.Q8_0)
    before = table.numpy()
    view = table.context.view_2d(table, 64, 2, 2 * table.nb[1], table.nb[0])
    np.testing.assert_array_equal(view.numpy(), before[::2, 32:96])
    view.set(0)
    before[::2, 32:96] = 0
    np.testing.assert_array_equal(table.numpy(), before)


@pytest.mark.parametrize(
    ("values", "kind", "error", "reason"),
    [
        (np.ones(33), gg.Type.Q4_0, gg.InvalidArgument, "multiple of 32"),
        (np.full(32, np.nan), gg.Type.Q4_0, gg.InvalidArgument, "NaN"),
        (np.ones(32), gg.Type.F16, gg.InvalidType, "not a quantised type"),
        (np.ones(32), "q4_0", gg.InvalidType, "not a gg.Type"),
    ],
)
def test_what_cannot_be_quantised(values, kind, error, reason):
    with pytest.raises(error, match=reason):
        gg.quantize(values, kind)


@pytest.mark.parametrize(
    ("values", "error", "reason"),
    [
        (np.zeros((3, 2)), gg.InvalidArgument, r"I32\[3, 2\].*expected shape \(2, 3\)"),
        (np.full((2, 3), 0.5), gg.InvalidArgument, "cannot hold the value 0.5"),
        (np.full((2, 3), 2**40), gg.InvalidArgument, "cannot hold the value 1099511627776"),
        ([[1, 2, 3], [4]], gg.InvalidArgument, "do not form an array"),
        ("six", gg.InvalidType, "expected real numbers"),
        (np.zeros((2, 3), complex), gg.InvalidType, "expected real numbers"),
    ],
)
def test_values_that_do_not_fit(values, error, reason):
    with pytest.raises(error, match=reason):
        allocated(np.zeros((2, 3), np.int32)).set(values)


def test_reading_into_an_array(device):
    tensor, out = allocated(ROWS, device), np.zeros((256, 3), np.float32)
    tensor.numpy(out=out.T)
    np.testing.assert_array_equal(out.T, ROWS)
    with pytest.raises(gg.InvalidArgument, match="out must be"):
        tensor.numpy(out=out)


def test_a_cpu_view_shares_memory_and_outlives_its_context():
    tensor = allocated(np.zeros((512, 1024), np.float32))
    view = tensor.context.transpose(tensor).numpy(copy=False)
    view[5, 2] = 7
    assert tensor.numpy()[2, 5] == 7
    tensor.context.close()
    del tensor
    gc.collect()
    assert view.sum() == 7


def test_array_and_dlpack(device):
    tensor = allocated(ROWS, device)
    for export in (np.asarray, np.from_dlpack):
        np.testing.assert_array_equal(export(tensor), ROWS)
        assert np.shares_memory(export(tensor), export(tensor)) == (device == "cpu")
    assert np.asarray(tensor, np.float64).dtype == np.float64
    assert not np.shares_memory(np.array(tensor), np.asarray(tensor))


def test_a_gpu_tensor_cannot_be_shared(gpu):
    with pytest.raises(gg.Unsupported, match="without a copy"):
        allocated(ROWS, gpu).numpy(copy=False)


def test_empty_tensors(device):
    ctx = gg.Context()
    empty = ctx.tensor(np.zeros((0, 3), np.float32))
    assert gg.Backend(device).evaluate(ctx.relu(empty)).shape == (0, 3)
    with pytest.raises(gg.Unsupported, match="empty operand"):
        ctx.graph(ctx.sum(empty))
