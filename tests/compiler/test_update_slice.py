"""`update_slice` against numpy, and when it may write over its operand."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from plan_trials import assert_close, assert_matches, run

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.array.indexing import update_slice

X, BLOCK = (np.random.default_rng(0).standard_normal(shape, dtype=np.float32) for shape in ((96, 96), (2, 96)))


def updated(x, update, starts):
    if isinstance(x, xp.Array):
        return update_slice(x, update, starts)
    result = x.copy()
    result[tuple(slice(start, start + size) for start, size in zip(starts, update.shape))] = update
    return result


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "uint8", "bool"])
@given(data=st.data())
def test_any_block(device, dtype, data):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    sizes = [data.draw(st.integers(0, size)) for size in shape]
    starts = [data.draw(st.integers(0, room - size)) for room, size in zip(shape, sizes)]
    x, update = (np.random.default_rng(len(each)).integers(0, 3, each).astype(dtype) for each in (shape, sizes))
    actual = run(data, device, lambda x, update: updated(x, update, starts), x, update)
    assert_matches(actual, updated(x, update, starts), dtype)


@pytest.mark.parametrize("starts", [(95, 0), (-1, 0), (0, 1), (0,)])
def test_a_block_must_fit(starts):
    with pytest.raises(gg.InvalidArgument, match="cannot write"):
        gg.jit(lambda x, block: update_slice(x, block, starts), device="cpu")(X, BLOCK)


def test_a_temporary_is_overwritten(device):
    function = gg.jit(lambda x, block: updated(updated(x @ x, block, (3, 0)), block, (4, 0)) @ x, device=device)
    assert_close(function(X, BLOCK), updated(updated(X @ X, BLOCK, (3, 0)), BLOCK, (4, 0)) @ X)
    plain = gg.jit(lambda x: x @ x @ x, device=device)
    large_steps, needed = (
        [step for step in steps if math.prod(json.loads(step.what[step.what.rindex("[") :])) > BLOCK.size]
        for steps in (function.explain(X, BLOCK), plain.explain(X))
    )
    assert len(large_steps) == len(needed)


def read_later(n, y, block):
    return updated(y, block, (3, 0)) + y


def read_by_a_fused_kernel(n, y, block):
    return n.tanh(y) + updated(y, block, (3, 0))


def read_through_a_view(n, y, block):
    return updated(y.mT, block, (3, 0)) + y[::-1]


def updated_twice(n, y, block):
    return updated(y, block, (3, 0)) - updated(y, block, (7, 0))


def updated_from_itself(n, y, block):
    return updated(y, y[:90], (3, 0))


def part_of_a_concat(n, y, block):
    return updated(n.concat([y, y * 2]), block, (3, 0))[:96] + y


def repeated_rows(n, y, block):
    return updated(n.broadcast_to(y[0] * 2, (96, 96)), block, (3, 0))


def reordered_twice(n, y, block):
    return updated(n.reshape(y.mT, (192, 48)), block[:, :48], (3, 0)) + n.reshape(n.reshape(y.mT, (-1,)) * 2, (192, 48))


@pytest.mark.parametrize(
    "use",
    [
        read_later, read_by_a_fused_kernel, read_through_a_view, updated_twice, updated_from_itself, part_of_a_concat,
        repeated_rows, reordered_twice,
    ],
)  # fmt: skip
def test_other_readers_see_the_old_elements(device, use):
    assert_close(gg.jit(lambda x, block: use(xp, x * 3, block), device=device)(X, BLOCK), use(np, X * 3, BLOCK))
