"""Packing buffers into one arena, so that those whose lives do not overlap share memory.

The packing is chosen once, by today's sizes. What it keeps is which buffer lies on which, so other sizes need only add.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ggml_py.compiler.views import Buffer
from ggml_py.ir.sizes import hint

_ERA = 32  # steps: only buffers of the same era are compared
_CROWD = 512  # buffers alive at once: comparing more would take too long, so those get room of their own


class MemoryLayout(NamedTuple):
    buffers: list[Buffer]
    layers: list[np.ndarray]  # from the bottom up, each a row of upper buffers and a row of those that they lie on
    apart: np.ndarray  # for each buffer, that it lies above all layers and shares nothing

    def starts(self, sizes: np.ndarray, segment: int) -> np.ndarray:
        """A buffer that would lie across a multiple of `segment` begins there instead."""
        starts, may_straddle = np.zeros_like(sizes), sizes.sum() > segment
        for uppers, lowers in self.layers:
            np.maximum.at(starts, uppers, starts[lowers] + sizes[lowers])
            if may_straddle:
                starts[uppers] = _within_segment(starts[uppers], sizes[uppers], segment)
        own, top = sizes[self.apart], (starts + sizes)[~self.apart].max(initial=0)
        starts[self.apart] = top + np.cumsum(own) - own
        for at in np.flatnonzero(self.apart) if may_straddle else ():
            starts[at] = _within_segment(top, sizes[at], segment)
            top = starts[at] + sizes[at]
        return starts


def _within_segment(starts: np.ndarray, sizes: np.ndarray, segment: int) -> np.ndarray:
    room = -starts % segment
    return np.where(sizes > room, starts + room, starts)


def unshared_layout(steps: Sequence[Sequence[Buffer]]) -> MemoryLayout:
    buffers = list(dict.fromkeys(buffer for buffers in steps for buffer in buffers))
    return MemoryLayout(buffers, [], np.ones(len(buffers), bool))


def shared_layout(steps: Sequence[Sequence[Buffer]]) -> MemoryLayout:
    """The largest first, each in the lowest gap that is free for its whole life. `steps` has the buffers of each."""
    lives: dict[Buffer, slice] = {}
    for at, used in enumerate(steps):
        lives.update({buffer: slice(lives.get(buffer, slice(at, at)).start, at + 1) for buffer in used})
    buffers, apart = list(lives), _in_a_crowd(list(lives.values()), len(steps))
    packed = np.flatnonzero(~apart)
    sharing = [buffers[at] for at in packed]
    places = _place([hint(each.size) * each.dtype.itemsize for each in sharing], [lives[each] for each in sharing])
    tops, heights = np.full(len(steps), -1), {-1: -1}
    layers: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for upper in packed[np.argsort(places)].tolist():
        life = lives[buffers[upper]]
        below = set(tops[life].tolist())
        tops[life], heights[upper] = upper, 1 + max(heights[lower] for lower in below)
        layers[heights[upper]] += [(upper, lower) for lower in below - {-1}]
    return MemoryLayout(buffers, [np.array(layers[height]).T.copy() for height in range(1, len(layers))], apart)


def _in_a_crowd(lives: list[slice], steps: int) -> np.ndarray:
    first, end = np.array([(life.start, life.stop) for life in lives], np.int64).reshape(-1, 2).T
    alive = np.cumsum(np.bincount(first, minlength=steps + 1) - np.bincount(end, minlength=steps + 1))
    crowds_before = np.cumsum([0, *(alive > _CROWD)])
    return crowds_before[end] > crowds_before[first]


def _place(sizes: list[int], lives: list[slice]) -> list[int]:
    places = [0] * len(sizes)
    eras: dict[int, list[int]] = defaultdict(list)
    for buffer in sorted(range(len(sizes)), key=lambda buffer: -sizes[buffer]):
        life = lives[buffer]
        mine = [eras[era] for era in range(life.start // _ERA, (life.stop - 1) // _ERA + 1)]
        rivals = {
            other for era in mine for other in era if lives[other].start < life.stop and life.start < lives[other].stop
        }
        for other in sorted(rivals, key=places.__getitem__):
            if places[other] - places[buffer] >= sizes[buffer]:
                break
            places[buffer] = max(places[buffer], places[other] + sizes[other])
        for era in mine:
            era.append(buffer)
    return places
