"""Activations in several of a device's buffers, and memory that the device shares with the host."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.vulkan.device import gpu_for
from ggml_py.compiler.memory_planning import shared_layout, unshared_layout
from ggml_py.compiler.views import new_view
from tests.compiler.plan_trials import assert_close, steps_of, wide
from tests.faults.fault_trials import alone

SEGMENT = 1000
BUFFERS = st.tuples(st.integers(1, SEGMENT), st.integers(0, SEGMENT), st.integers(0, 7), st.integers(0, 7))


@pytest.mark.parametrize("lay_out", [shared_layout, unshared_layout])
@given(st.lists(BUFFERS, min_size=1, max_size=12))
def test_no_buffer_lies_across_two_segments_or_on_a_live_one(lay_out, drawn):
    """Each has a size when it is traced, another when it runs, and a life."""
    sizes, lives = {}, {}
    for traced, size, *ends in drawn:
        buffer = new_view(np.dtype(np.uint8), (traced,)).buffer
        sizes[buffer], lives[buffer] = size, set(range(min(ends), max(ends) + 1))
    layout = lay_out([[buffer for buffer in lives if step in lives[buffer]] for step in range(8)])
    starts = dict(zip(layout.buffers, layout.starts(np.array([sizes[each] for each in layout.buffers]), SEGMENT)))
    assert all(start % SEGMENT + sizes[buffer] <= SEGMENT for buffer, start in starts.items())
    for a, b in itertools.combinations(starts, 2):
        if lives[a] & lives[b] and sizes[a] and sizes[b]:
            assert starts[a] + sizes[a] <= starts[b] or starts[b] + sizes[b] <= starts[a]


def all_alive(x, y, n=xp):
    """Six arrays of the arguments' size are needed at once."""
    sums = list(itertools.accumulate(range(5), lambda z, _: n.cumulative_sum(z, axis=1) / 8 + y, initial=x))
    for each in sums[-2::-1]:
        sums[-1] = n.cumulative_sum(sums[-1], axis=1) / 8 - each
    return sums[-1], sums[2]


def with_small_buffers(shares_memory):
    shared = gpu_for(gg.find_device("gpu"))
    shared.limits = shared.limits._replace(shares_memory=shares_memory)
    assert shared.buffer_bytes == 1 << 20
    function = gg.jit(all_alive, device="gpu")

    def check(rows):
        x, y = np.random.default_rng(rows).standard_normal((2, rows, 16), np.float32)
        for actual, expected in zip(function(x, y), all_alive(wide(x), y, np), strict=True):
            assert_close(actual, expected)

    full = shared.buffer_bytes // 64  # rows
    for rows in 10, full // 3, full * 9 // 10, 50, full * 19 // 20:  # room to grow would pass the limit
        check(rows)
    with pytest.raises(gg.OutOfMemory):
        check(full + 100)
    check(full // 2)


@pytest.mark.parametrize("shares_memory", [False, True])
def test_only_each_array_must_fit_in_a_buffer(gpu, shares_memory):
    alone(with_small_buffers, shares_memory, GGML_VK_FORCE_MAX_BUFFER_SIZE=str(1 << 20))


@pytest.mark.parametrize(("shares_memory", "copies"), [(True, 0), (False, 3)])
def test_shared_memory_needs_no_copies(gpu, pretend, allocations, shares_memory, copies):
    pretend(shares_memory=shares_memory)
    function = gg.jit(lambda x, y: xp.tanh(x) * y, device=gpu)
    x, y = np.random.default_rng(0).standard_normal((2, 300, 20), np.float32)
    assert_close(function(x, y), np.tanh(wide(x)) * y)
    assert steps_of(function, x, y).count("copy") == copies
    assert bool(allocations) == bool(copies)


def in_place_and_twice(x, n=xp):
    y = n.tanh(x)
    return x, y, y, y.T, y[1:], n.concat([x, y])


def test_results_in_shared_memory_are_the_caller_s_own(gpu, pretend):
    pretend(shares_memory=True)
    function, (x, later) = gg.jit(in_place_and_twice, device=gpu), np.random.default_rng(0).random((2, 9, 7), "f")
    results = function(x)
    function(later)
    for actual, expected in zip(results, in_place_and_twice(wide(x), np), strict=True):
        assert_close(actual, expected)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([x, *results], 2))
