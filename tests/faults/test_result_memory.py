"""Large results lie in memory that is used again, but only once nothing refers to it."""

import weakref

import numpy as np
import pytest

import ggml_py as gg
from benchmarks.load import model
from ggml_py.backends import host_memory
from ggml_py.backends.host_memory import SMALLEST_POOLED, ResultPool

BYTE = np.dtype(np.uint8)
DECODER = model("""g (float[1, 2, n, 64] past, float[1, 2, 1, 64] new) => (float[1, 2, m, 64] present) {
    present = Concat<axis = 2>(past, new)
}""")


def block_of(result):
    while result.base is not None:
        result = result.base
    return weakref.ref(result)


def append(session, value, length=1000):
    past, new = (np.full((1, 2, size, 64), value, np.float32) for size in (length, 1))
    return session.run(None, {"past": past, "new": new})[0]


@pytest.fixture
def session(device):
    return gg.InferenceSession(DECODER, device=device)


def test_a_dropped_result_s_memory_serves_a_slightly_longer_one(session):
    block = block_of(append(session, 1))
    assert block() is not None
    assert all(block_of(append(session, 1, length))() is block() for length in range(1001, 1004))


@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x[0, 1, 5:9].T, memoryview, np.from_dlpack])
def test_any_reference_to_a_result_keeps_its_values(session, keep):
    kept = [keep(append(session, value)) for value in range(5)]
    append(session, -1)
    assert all((np.asarray(each) == value).all() for value, each in enumerate(kept))


def test_closing_frees_dropped_results_and_leaves_the_others(session):
    kept, dropped = append(session, 1), block_of(append(session, 2))
    assert dropped() is not None
    session.close()
    assert dropped() is None and (kept == 1).all()


def test_unused_blocks_go_when_another_size_is_wanted():
    pool = ResultPool()
    blocks = [block_of(pool.empty((count * SMALLEST_POOLED,), BYTE)) for count in range(1, 6)]
    assert [block() is not None for block in blocks] == [False] * 4 + [True]


def test_results_that_were_collected_are_freed_beyond_the_bound(monkeypatch):
    monkeypatch.setattr(host_memory, "MOST_POOLED", 4 * SMALLEST_POOLED)
    pool = ResultPool()
    results = [pool.empty((SMALLEST_POOLED,), BYTE) for _ in range(11)]
    blocks = [block_of(result) for result in results]
    results.clear()
    assert 0 < sum(block() is not None for block in blocks) <= 4


def test_only_the_result_itself_counts_as_whole():
    """A bound value is updated in place only if its reference count covers every array in its memory."""
    result = ResultPool().empty((2, SMALLEST_POOLED), BYTE)
    assert host_memory.is_whole(result)
    for view in (result[:], result.T[1:], result.view(np.int8).reshape(-1)):
        assert view.base is result and not host_memory.is_whole(view)
