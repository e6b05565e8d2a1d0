"""A run that would take long goes to the GPU in pieces, so that the system does not reset it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.vulkan.commands import Recorded
from ggml_py.backends.vulkan.pieces import LONGEST, Groups, pieces
from ggml_py.compiler.costs import Speeds
from tests.compiler.plan_trials import assert_close, wide

DISPATCHES = st.tuples(st.floats(0, 20 * LONGEST) | st.floats(0, LONGEST), st.integers(1, 40), st.integers(1, 5))


@given(st.lists(DISPATCHES, max_size=12), st.integers(1, 50))
def test_pieces_are_short_and_hold_each_workgroup_once_and_in_order(dispatches, fewest):
    seconds, grids = [each[0] for each in dispatches], [each[1:] for each in dispatches]

    def groups(position, first, grid):
        return [(position, first[1] + y, first[0] + x) for y in range(grid[1]) for x in range(grid[0])]

    submitted = []
    for piece in pieces(seconds, grids, fewest):
        if isinstance(piece, Groups):
            own = groups(*piece)
        else:
            own = [group for at in piece for group in groups(at, (0, 0), grids[at])]
        took = sum(seconds[at] / np.prod(grids[at]) for at, *_ in own)
        is_indivisible = len(own) <= fewest and own[0][0] == own[-1][0]
        assert took <= LONGEST * (1 + 1e-9) or is_indivisible
        submitted += own
    assert submitted == [group for at, grid in enumerate(grids) for group in groups(at, (0, 0), grid)]


def test_short_dispatches_share_a_piece():
    assert list(pieces([0.3 * LONGEST] * 7, [(99, 1)] * 7, 1)) == [range(3), range(3, 6), range(6, 7)]


class Submissions(list):
    """Each has the first workgroup of each of its launches, and how long the host was to spin."""

    def of(self, function, *arguments):
        self.clear()
        return function(*arguments), list(self)


@pytest.fixture
def submissions(pretend, monkeypatch):
    pretend(is_software=False, core_count=2, splits=False)
    monkeypatch.setattr(gg.Device, "is_software", False)
    seen, record = Submissions(), Recorded.record

    def record_and_watch(self, launches, *rest):
        submit, firsts = record(self, launches, *rest), [tuple(each.first_group) for each in launches]
        return lambda spin: (seen.append((firsts, spin)), submit(spin))

    monkeypatch.setattr(Recorded, "record", record_and_watch)
    return seen


@pytest.fixture
def speeds(shared_gpu, monkeypatch):
    """What is not named takes no time."""
    return lambda **given: monkeypatch.setattr(shared_gpu, "speeds", Speeds(*[0] * 8)._replace(**given))


def chain(x, w, n=xp):
    for _ in range(6):
        x = n.tanh(x @ w)
    return x


def operands(rows):
    random = np.random.default_rng(rows)
    return random.standard_normal((rows, 32), np.float32), random.standard_normal((32, 32), np.float32) / 6


def test_pieces_follow_each_run_s_sizes(gpu, submissions, speeds):
    speeds(plain=0.45 * LONGEST / (400 * 32 * 32))
    function, counts = gg.jit(chain, device=gpu), []
    for rows in 400, 20, 400, 3000, 20:
        x, w = operands(rows)
        y, seen = submissions.of(function, x, w)
        assert_close(y, chain(wide(x), w, np))
        counts.append(len(seen))
        assert all((spin > 0) == (rows == 20) for _, spin in seen)  # it sleeps through a long run
        assert any(first != (0, 0) for firsts, _ in seen for first in firsts) == (rows == 3000)
    assert counts[:3] == [3, 1, 3] and counts[3] >= 6 * 4 and counts[4] == 1


def test_a_fast_gpu_gets_one_submission_and_no_further_kernel(gpu, shared_gpu, submissions, speeds):
    speeds(plain=1e-13, memory=1e-12)
    (x, w), before = operands(3000), set(shared_gpu._pipelines)
    y, seen = submissions.of(gg.jit(chain, device=gpu), x, w)
    assert_close(y, chain(wide(x), w, np))
    assert len(seen) == 1
    assert not any(is_divisible for _, is_divisible in set(shared_gpu._pipelines) - before)


def test_a_grid_of_several_rows_is_divided(gpu, submissions, speeds, pretend):
    """One row holds at most 65,535 workgroups."""
    pretend(shares_memory=True)
    x = np.random.default_rng(0).integers(0, 256, 256 * 70_000 + 1, np.uint8)
    speeds(memory=5 * LONGEST / x.size)
    y, seen = submissions.of(gg.jit(lambda x: x ^ 5, device=gpu), x)
    assert np.array_equal(y, x ^ 5)
    assert any(all(first) for firsts, _ in seen for first in firsts)


def test_explain_divides_a_long_dispatch_too(gpu, submissions, speeds):
    speeds(plain=3 * LONGEST / (3000 * 32 * 32))
    function, (x, w) = gg.jit(lambda x, w: xp.tanh(x @ w), device=gpu), operands(3000)
    _, plain = submissions.of(function, x, w)
    _, explained = submissions.of(function.explain, x, w)
    parts = [[each for each in seen if each[0] != [(0, 0)] * len(each[0])] for seen in (plain, explained)]
    assert len(parts[1]) >= 2 * len(parts[0]) > 0
    assert_close(function(x, w), np.tanh(wide(x) @ w))
