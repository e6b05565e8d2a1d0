"""Attention without matrix units, against float64. No form of attention holds all its scores."""

import numpy as np
import pytest

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.vulkan import passes
from ggml_py.compiler import barriers, expansions
from ggml_py.ir import ops
from tests.compiler.plan_trials import assert_close, assert_matches, steps_of, wide

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture
def plainly(gpu, pretend, monkeypatch):
    """Runs a function, which must take the plain kernel."""
    pretend(matrix=None, splits=False, fragments=None)
    monkeypatch.setattr(passes, "SMALLEST_SPLIT_WORK", 0)

    def run(function, *arguments):
        jitted = gg.jit(function, device=gpu)
        assert any(step.startswith("attention plain") for step in steps_of(jitted, *arguments))
        return jitted(*arguments)

    return run


def operands(queries=37, keys=45, head=16, value_head=16, dtype=np.float32):
    """Three heads share their keys and values."""
    shapes = (2, 3, queries, head), (2, 1, keys, head), (2, 1, keys, value_head)
    return [np.random.default_rng(at).standard_normal(shape).astype(dtype) for at, shape in enumerate(shapes)]


def reference(q, k, v, mask=0.0):
    scores = wide(q) @ wide(k).mT / np.sqrt(q.shape[-1]) + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ wide(v)


def where_seen(q, k, v, seen):
    return np.where(seen.any(-1, keepdims=True), reference(q, k, v, np.where(seen, 0, -np.inf)), 0)


@pytest.mark.parametrize(("head", "value_head"), [(1, 3), (37, 21), (320, 264)])
def test_heads_of_any_size(plainly, head, value_head):
    q, k, v = operands(head=head, value_head=value_head)
    assert_close(plainly(xp.attention, q, k, v), reference(q, k, v))


def test_a_real_gpu_s_tiles(plainly, pretend):
    pretend(is_software=False)
    q, k, v = operands(70, 64, 40, 20)
    assert_close(plainly(lambda *x: xp.tanh(xp.attention(*x)), q, k, v), np.tanh(reference(q, k, v)))


def test_float16(plainly):
    q, k, v = operands(dtype=np.float16)
    assert_matches(plainly(xp.attention, q, k, v), reference(q, k, v), np.float16, rtol=1e-3, scale=1e-3)


@pytest.mark.parametrize("shape", [(37, 45), (2, 1, 1, 45)])
def test_a_mask_that_is_added(plainly, shape):
    (q, k, v), mask = operands(), np.random.default_rng(0).standard_normal(shape, np.float32)
    mask[..., :33] = -np.inf  # a whole block of keys, and the first at that
    assert_close(plainly(xp.attention, q, k, v, mask), reference(q, k, v, mask))


def test_a_query_that_sees_no_key_gives_zeros(plainly):
    (q, k, v), seen = operands(), np.random.default_rng(0).random((37, 45)) < 0.5
    seen[[0, 20]] = False
    assert_close(plainly(xp.attention, q, k, v, seen), where_seen(q, k, v, seen))


@pytest.mark.parametrize(("offset", "window"), [(8, 0), (-5, 0), (40, 7)])
def test_causal(plainly, offset, window):
    (q, k, v), shifts = operands(keys=90), np.array([0, 9]).reshape(2, 1, 1, 1)
    behind = np.arange(37)[:, None] + offset + shifts - np.arange(90)
    expected = where_seen(q, k, v, (behind >= 0) & (behind < (window or np.inf)))
    for row, stop in enumerate(37 + offset + shifts.ravel()):  # a cache's spare room may hold anything
        k[row, :, stop:] = v[row, :, stop:] = np.nan

    def causal(*arrays):
        return xp.Array(ops.causal_attention(*(each.node for each in arrays), 0.25, offset, window))

    assert_close(plainly(causal, q, k, v, shifts), expected)


@pytest.mark.parametrize("operand", range(3), ids="qkv".__getitem__)
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_extreme_values_reach_only_their_own_results(plainly, operand, value):
    arrays = operands()
    arrays[operand][1, 0, 35, 2] = value
    actual, expected = plainly(xp.attention, *arrays), reference(*arrays)
    assert_close(actual[0], expected[0])
    for column in range(16):
        assert_close(actual[..., column], expected[..., column])


LONG = 1024
FORMS = {
    "no matrices": ({"matrix": None, "splits": False, "fragments": None}, 8, "attention plain"),
    "a head too large for matrices": ({"splits": True}, 136, "softmax"),
}


@pytest.mark.parametrize("form", FORMS)
def test_no_plan_holds_all_the_scores(gpu, shared_gpu, pretend, allocations, monkeypatch, form):
    limits, head, kernel = FORMS[form]
    if limits["splits"] and not shared_gpu.limits.matrix:
        pytest.skip("the GPU has no matrix units")
    pretend(**limits, shares_memory=True)
    monkeypatch.setattr(passes, "SMALLEST_SPLIT_WORK", 0)
    monkeypatch.setattr(
        barriers, "_LARGEST_MOVED", barriers._LARGEST_MOVED * LONG * LONG // 8 // expansions.MOST_SCORES
    )
    monkeypatch.setattr(expansions, "MOST_SCORES", LONG * LONG // 8)
    q, k, v = np.random.default_rng(0).standard_normal((3, LONG, head), np.float32)
    function = gg.jit(xp.attention, device=gpu)
    assert_close(function(q, k, v), reference(q, k, v))
    assert sum(allocations) < 4 * LONG * LONG * 0.6
    assert any(kernel in step for step in steps_of(function, q, k, v))


@pytest.mark.parametrize("mask_shape", [(), (45,), (2, 1, 1, 45), (3, 37, 45)])
def test_blocks_of_queries(gpu, monkeypatch, mask_shape):
    """So little work is taken apart on every GPU. The last block is the longest."""
    monkeypatch.setattr(expansions, "MOST_SCORES", 2500)
    (q, k, v), mask = operands(), np.random.default_rng(0).standard_normal(mask_shape, np.float32)
    function = gg.jit(xp.attention, device=gpu)
    assert_close(function(q, k, v, mask), reference(q, k, v, mask))
    assert sum("softmax" in step for step in steps_of(function, q, k, v, mask)) == 4


def test_blocks_follow_the_number_of_queries(gpu, monkeypatch):
    monkeypatch.setattr(expansions, "MOST_SCORES", 2500)
    function = gg.jit(xp.attention, device=gpu)
    for queries, blocks in (37, 4), (30, 4), (9, 1), (15, 2):
        q, k, v = operands(queries)
        assert_close(function(q, k, v), reference(q, k, v))
        assert sum("softmax" in step for step in steps_of(function, q, k, v)) == blocks
