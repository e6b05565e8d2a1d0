"""Causal attention and rotary embeddings on the CPU, against float64."""

import tracemalloc

import numpy as np
import pytest

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.ir import ops
from ggml_py.onnx.operators.attention import attend_causally


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def expected_attention(q, k, v, starts, window):
    q, k, v = (np.float64(each) for each in (q, k, v))
    result, shared = np.zeros((len(q), q.shape[2], q.shape[1], v.shape[3])), q.shape[1] // k.shape[1]
    for row, step, head in np.ndindex(result.shape[:3]):
        end = starts[row] + step + 1
        seen = row, head // shared, slice(max(end - window, 0) if window else 0, end)
        scores = k[seen] @ q[row, head, step] * 0.25
        weights = np.exp(scores - scores.max())
        result[row, step, head] = weights @ v[seen] / weights.sum()
    return result


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("window", [0, 21])
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("starts", [(0,), (530,), (7, 7), (70, 0, 33)], ids=str)
def test_each_query_sees_its_own_keys(dtype, window, threads, starts):
    """What lies after a row's last step is NaN."""
    is_even = len(set(starts)) == 1

    def attention(q, k, v, shifts):
        return attend_causally(q, k, v, 0.25, *((starts[0], None) if is_even else (0, shifts)), window)

    attend = gg.jit(attention, device="cpu", threads=threads)
    for steps, spare in (1, 0), (1, 5), (3, 0), (16, 2), (17, 0), (40, 9), (64, 0), (130, 1), (257, 0):
        q = normal(len(starts), 4, steps, 24, dtype=dtype)
        k, v = (normal(len(starts), 2, max(starts) + steps + spare, size, seed=size, dtype=dtype) for size in (24, 40))
        for row, start in enumerate(starts):
            k[row, :, start + steps :] = v[row, :, start + steps :] = np.nan
        expected = expected_attention(q, k, v, starts, window)
        share = 1e-5 if dtype == np.float32 else 1e-3
        np.testing.assert_allclose(attend(q, k, v, np.array(starts)), expected, 0, share * abs(expected).max())


@pytest.mark.parametrize("steps", [1, 5, 70])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_nan_in_a_query_stays_in_its_result(steps, dtype):
    q, k, v = (normal(1, 2, length, 16, seed=seed, dtype=dtype) for seed, length in enumerate((steps, 80, 80)))
    q[0, 1, -1, 3] = np.nan
    y = gg.jit(lambda *x: attend_causally(*x, 0.25, 80 - steps), device="cpu")(q, k, v)
    np.testing.assert_array_equal(np.isnan(y), np.isnan(expected_attention(q, k, v, [80 - steps], 0)))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_memory_is_linear_in_the_prompt(dtype):
    x, attend = normal(1, 1, 4000, 8, dtype=dtype), gg.jit(lambda x: attend_causally(x, x, x, 0.25, 0), device="cpu")
    tracemalloc.start()
    try:
        attend(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4000**2 / 2


@pytest.mark.parametrize("shape", [(1, 3, 1, 32), (2, 3, 5, 32), (2, 4, 300, 32), (2, 3, 5, 40)], ids=str)
@pytest.mark.parametrize("entries", [16, 32])
def test_rotary_embeddings(shape, entries):
    x, (cos, sin) = normal(*shape), normal(2, shape[0], 1, shape[2], entries, seed=1)
    y = gg.jit(lambda *x: Array(ops.rotary(*(each.node for each in x), 16, False)), device="cpu")(x, cos, sin)
    cos, sin = (np.float64(np.tile(each, 32 // entries)) for each in (cos, sin))
    turned = x[..., :32] * cos + np.concatenate([-x[..., 16:32], x[..., :16]], -1) * sin
    np.testing.assert_allclose(y, np.concatenate([turned, x[..., 32:]], -1), 0, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(("batch", "heads", "groups"), [(1, 9, 3), (2, 4, 1), (3, 2, 2)])
def test_one_plan_decodes_at_every_length(dtype, threads, batch, heads, groups):
    """Some keys go to sgemm, in pieces, and the last few to ggml."""
    attend = gg.jit(lambda q, k, v: attend_causally(q, k, v, 0.25, k.shape[2] - 1), device="cpu", threads=threads)
    q = normal(batch, heads, 1, 24, dtype=dtype)
    for keys in 50, 5, 16, 17, 18, 33, 5803, 49:
        k, v = (normal(batch, groups, keys, size, seed=size, dtype=dtype) for size in (24, 40))
        expected = expected_attention(q, k, v, [keys - 1] * batch, 0)
        share = 1e-5 if dtype == np.float32 else 1e-3
        np.testing.assert_allclose(attend(q, k, v), expected, 0, share * abs(expected).max())


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("mask_heads", [1, 3])
def test_a_step_that_is_spelled_out_with_a_mask(dtype, is_turned, mask_heads):
    def attention(q, k, v, mask):
        k, v = (xp.moveaxis(each, 1, 3) if is_turned else each for each in (k, v))
        weights = xp.softmax(q @ k.mT * 0.25 + mask)
        return xp.where(weights != weights, 0, weights) @ v

    attend, q = gg.jit(attention, device="cpu"), normal(2, 2, 3, 1, 8, dtype=dtype)
    for keys in 70, 9, 129:
        k, v = normal(2, 2, 2, 1, keys, 8, seed=1, dtype=dtype)
        mask = np.where(normal(2, 1, mask_heads, 1, keys) > 0.5, -np.inf, 0).astype(dtype)
        mask[1, 0, 0] = -np.inf
        weights = np.exp(np.float64(q) @ k.mT * 0.25 + mask)
        expected = weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)
        cache = (np.moveaxis(each, 3, 1).copy() if is_turned else each for each in (k, v))
        np.testing.assert_allclose(attend(q, *cache, mask), expected, 0, 1e-5 if dtype == np.float32 else 2e-3)
