"""Rearranged weights move into the pages that others have left."""

import mmap

import numpy as np
import psutil
from hypothesis import given
from hypothesis import strategies as st
from platforms import windows_lacks

from ggml_py.core.weight_memory import Slabs, reusing_memory

UNIT = 32 * mmap.PAGESIZE


@windows_lacks("huge pages for ordinary programs, so weights share no slab")
def test_neighbouring_spare_pages_serve_weights_of_other_sizes():
    slabs = Slabs()
    _first = slabs.take(8 * UNIT)  # so that the slab has room for the rest
    old = [slabs.take(2 * UNIT) for _ in range(3)]
    start = old[0].ctypes.data
    with reusing_memory():
        del old
        new = [slabs.take(count * UNIT) for count in (5, 1)]
    assert [each.ctypes.data for each in new] == [start, start + 5 * UNIT]


@given(st.lists(st.tuples(st.integers(1, 6 * UNIT), st.sets(st.integers(0, 30), max_size=4)), max_size=30))
def test_weights_that_are_kept_share_no_page_and_lose_none(steps):
    slabs, kept = Slabs(), {}
    with reusing_memory():
        for number, (nbytes, dropped) in enumerate(steps, 1):
            kept[number] = slabs.take(nbytes)
            kept[number].fill(number)
            for each in dropped:
                kept.pop(each, None)
    assert all((array == number).all() for number, array in kept.items())


def test_spare_pages_that_nothing_takes_go_back_meanwhile():
    slabs = Slabs()
    weights = [slabs.copy(np.ones(4 << 20, np.uint8)) for _ in range(32)]
    with reusing_memory():
        before = psutil.Process().memory_info().rss
        del weights
        assert before - psutil.Process().memory_info().rss > 80 << 20
