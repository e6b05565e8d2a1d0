"""A stage that has loops. Their steps are recorded one after another, each with its own rows of a table."""

import itertools
from collections.abc import Sequence

import numpy as np

from ggml_py.backends.binding import Binding
from ggml_py.backends.timing import seconds_for
from ggml_py.backends.vulkan import pieces
from ggml_py.backends.vulkan.commands import Recorded, Submit
from ggml_py.backends.vulkan.device import Gpu
from ggml_py.backends.vulkan.tables import FIRST_ADDRESS, ROW_WORDS, Rows
from ggml_py.compiler.plan import Dispatch, Loop
from ggml_py.core.backend import Backend
from ggml_py.raw import ffi

MOST_LAUNCHES = 2048  # in one submission


class _Steps:
    def __init__(self, gpu: Gpu, backend: Backend, loop: Loop, binding: Binding) -> None:
        self._gpu, self._binding, self._count_at = gpu, binding, binding.size(loop.steps)
        self._once, self._length = Recorded(gpu, backend, loop.body, binding), len(loop.body)
        moves = [
            (row * ROW_WORDS // 2 + word, binding.size(cursor.stride * view.dtype.itemsize), cursor.alternates)
            for row, (dispatch, cursors) in enumerate(zip(loop.body, loop.cursors))
            for word, (view, cursor) in enumerate(zip((dispatch.write, *dispatch.reads), cursors), FIRST_ADDRESS // 2)
        ]
        self._addresses, self._strides, self._alternates = np.array(moves, np.intp).T
        self._rows: Rows | None = None
        self._recordings: dict[int, Submit] = {}  # by their number of steps
        self._written: tuple[bytes, int, int] | None = None

    def refresh(self) -> None:
        self._once.refresh()
        sizes, seconds = self._binding.sizes, self._once.duration.seconds() + self._length * self._gpu.speeds.dispatch
        self._count, self._stride_bytes = int(sizes[self._count_at]), sizes[self._strides]
        self._words = self._once.launches.words()
        self._together = max(min(self._count, MOST_LAUNCHES // self._length, int(pieces.LONGEST / seconds)), 1)
        if not self._rows or len(self._rows.words) < self._together * self._length:
            self._rows = self._gpu.tables.take(self._length << (self._together - 1).bit_length())
            self._recordings, self._written = {}, None
        counts = {self._together, self._count % self._together} - {0, 1}
        self._recordings = {count: self._recordings.get(count) or self._record(count) for count in counts}

    def run(self) -> None:
        for first in range(0, self._count, self._together):
            count = min(self._together, self._count - first)
            if count == 1:  # which may itself go in pieces
                self._once.launches.write(self._words_for(first, 1)[0])
                self._once.run()
                continue
            assert self._rows
            if self._written != (wanted := (self._words.tobytes() + self._stride_bytes.tobytes(), first, count)):
                self._rows.words[: count * self._length] = self._words_for(first, count).reshape(-1, ROW_WORDS)
                self._written = wanted
            self._recordings[count](self._once.longest_spin)

    def time(self, position: int) -> float:
        return seconds_for(self.run)

    def _words_for(self, first: int, count: int) -> np.ndarray:
        steps, words = np.arange(first, first + count)[:, None], np.tile(self._words, (count, 1))
        words.view(np.int64)[:, self._addresses] += np.where(self._alternates, steps % 2, steps) * self._stride_bytes
        return words

    def _record(self, count: int) -> Submit:
        assert self._rows
        launches = ffi.new("struct ggml_vk_launch[]", list(self._once.launches.array) * count)
        for row, launch in enumerate(launches, self._rows.first):
            launch.table, launch.row = self._rows.table, row
        return self._once.record(launches, self._rows.table)


class WithLoops:
    """Each loop has submissions of its own."""

    def __init__(self, gpu: Gpu, backend: Backend, dispatches: Sequence[Dispatch], binding: Binding) -> None:
        self._parts: list[Recorded | _Steps] = []
        self._places: list[tuple[Recorded | _Steps, int]] = []  # of each dispatch
        for are_loops, group in itertools.groupby(dispatches, lambda each: type(each.kernel) is Loop):
            for run in [[each] for each in group] if are_loops else [list(group)]:
                part = (
                    _Steps(gpu, backend, run[0].kernel, binding) if are_loops else Recorded(gpu, backend, run, binding)
                )
                self._parts.append(part)
                self._places += [(part, at) for at in range(len(run))]

    def refresh(self) -> None:
        for part in self._parts:
            part.refresh()

    def run(self) -> None:
        for part in self._parts:
            part.run()

    def time(self, position: int) -> float:
        part, within = self._places[position]
        return part.time(within)
