"""A stage's dispatches on the GPU. Sizes and addresses lie in a table, so one recording serves every run."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggml_py.backends.binding import Binding
from ggml_py.backends.timing import seconds_without_start
from ggml_py.backends.vulkan import pieces
from ggml_py.backends.vulkan.device import Gpu
from ggml_py.backends.vulkan.tables import FIRST_ADDRESS, ROW_WORDS
from ggml_py.compiler.plan import Dispatch
from ggml_py.core.backend import Backend
from ggml_py.ir.sizes import Size, evaluate, total
from ggml_py.raw import checked, ffi

_LONGEST_SPIN = 0.02  # seconds: beside a longer run, the time that a thread takes to wake is small
Submit = Callable[[int], None]  # and wait, at first by spinning for so many microseconds


class _Words:
    """Some of a table's words, each with its position and the binding's indices for what it holds."""

    def __init__(self) -> None:
        self.sizes: list[tuple[int, int]] = []
        self.addresses: list[tuple[int, int, int]] = []  # a position in 64-bit words, a buffer and an offset

    @functools.cached_property
    def _columns(self) -> list[np.ndarray]:
        tables = np.array(self.sizes, np.intp).reshape(-1, 2), np.array(self.addresses, np.intp).reshape(-1, 3)
        return [column.copy() for table in tables for column in table.T]

    def write(self, table: np.ndarray, binding: Binding) -> None:
        size_words, sizes, address_words, buffers, offsets = self._columns
        if self.sizes:
            table[size_words] = binding.sizes[sizes]
        if self.addresses:
            table.view(np.int64)[address_words] = binding.addresses[buffers] + binding.sizes[offsets]


class Launches:
    """Dispatches of shaders, each with a row of arguments."""

    def __init__(self, gpu: Gpu, dispatches: Sequence[Dispatch], binding: Binding) -> None:
        self._binding = binding
        # The driver compiles on other cores while the weights are uploaded.
        pipelines = [gpu.pipeline(each.label, each.kernel.spirv) for each in dispatches]
        self._rows = gpu.tables.take(len(dispatches))
        self._all, self._varying = _Words(), _Words()
        for row, dispatch in enumerate(dispatches):
            first, views = row * ROW_WORDS, [dispatch.write, *dispatch.reads]
            first_size = first + FIRST_ADDRESS + 2 * len(views)
            for word, size in (
                *enumerate(dispatch.kernel.grid, first),
                *enumerate(dispatch.kernel.parameters, first_size),
            ):
                for words in (self._all, self._varying) if isinstance(size, Size) else (self._all,):
                    words.sizes.append((word, binding.size(size)))
            for word, view in enumerate(views, (first + FIRST_ADDRESS) // 2):
                varies = view.buffer.space in ("input", "output") or isinstance(view.offset, Size)
                for words in (self._all, self._varying) if varies else (self._all,):
                    words.addresses.append((word, binding.buffer(view.buffer), binding.offset(view)))
        self._table, self._arena_version = self._rows.words.reshape(-1), -1
        self._kernels = [pipeline.result() for pipeline in pipelines]
        self.array = ffi.new("struct ggml_vk_launch[]", len(dispatches))
        for row, dispatch in enumerate(dispatches):
            varies = any(isinstance(count, Size) for count in dispatch.kernel.grid)
            grid = (0, 0, 0) if varies else dispatch.kernel.grid
            self.array[row] = self._kernels[row], self._rows.table, self._rows.first + row, grid, dispatch.barrier

    def refresh(self) -> None:
        binding = self._binding
        if self._arena_version == binding.arena_version:
            self._varying.write(self._table, binding)
            return
        self.write(self.words())
        self._arena_version = binding.arena_version

    def words(self) -> np.ndarray:
        """What the table should hold."""
        self._all.write(words := np.zeros_like(self._table), self._binding)
        return words

    def write(self, words: np.ndarray) -> None:
        self._table[...] = words  # in one piece, since the memory is across the bus
        self._arena_version = -1


class Duration:
    """How long some dispatches should take, at the binding's sizes."""

    def __init__(self, gpu: Gpu, dispatches: Sequence[Dispatch], binding: Binding) -> None:
        self._binding, self._terms = binding, []
        for kind, rate in gpu.speeds.by_kind().items():
            if work := [each.kernel.work[kind] for each in dispatches if kind in each.kernel.work]:
                self._terms.append((binding.size(total(work)), rate))

    def seconds(self) -> float:
        sizes = self._binding.size_list
        return sum([sizes[index] * rate for index, rate in self._terms])


class Recorded:
    """Launches that are recorded once. Those of a long run are recorded again for each shape, in pieces."""

    def __init__(self, gpu: Gpu, backend: Backend, dispatches: Sequence[Dispatch], binding: Binding) -> None:
        self._gpu, self._backend, self.launches = gpu, backend, Launches(gpu, dispatches, binding)
        self._dispatches, self._binding, self.duration = dispatches, binding, Duration(gpu, dispatches, binding)
        self._whole = self.record(self.launches.array)
        self._submissions, self._spin, self._layout_version = [self._whole], 0, -1
        self.longest_spin = 0 if gpu.device.is_software else round(_LONGEST_SPIN * 1e6)  # software needs the core

    def refresh(self) -> None:
        self.launches.refresh()
        if self._layout_version != self._binding.layout_version:
            seconds = self.duration.seconds()
            is_long = seconds > pieces.LONGEST and not self._gpu.limits.is_software
            self._submissions = self._in_pieces(range(len(self._dispatches))) if is_long else [self._whole]
            self._spin = 0 if seconds > _LONGEST_SPIN else self.longest_spin
            self._layout_version = self._binding.layout_version

    def run(self) -> None:
        for submit in self._submissions:
            submit(self._spin)

    def time(self, position: int) -> float:
        def repeated(count: int) -> Callable[[], object]:
            if count == 1:
                submissions = self._in_pieces(range(position, position + 1))
            else:
                launches = ffi.new("struct ggml_vk_launch[]", [self.launches.array[position]] * count)
                for launch in launches:
                    launch.barrier = True
                submissions = [self.record(launches)]
            return lambda: [submit(self.longest_spin) for submit in submissions]

        seconds = seconds_without_start(repeated)
        self._gpu.tuning.note(self._dispatches[position].kernel.choice, seconds)
        return seconds

    def _in_pieces(self, positions: range) -> list[Submit]:
        shaders, symbols = [self._dispatches[at].kernel for at in positions], self._binding.symbols
        rates, launches = self._gpu.speeds.by_kind(), self.launches.array[positions.start : positions.stop]
        seconds = [sum(evaluate(work, symbols) * rates[kind] for kind, work in each.work.items()) for each in shaders]
        grids = [(evaluate(each.grid[0], symbols), evaluate(each.grid[1], symbols)) for each in shaders]
        submissions = []
        for piece in pieces.pieces(seconds, grids, self._gpu.limits.core_count):
            if isinstance(piece, range):
                submissions.append(self.record(launches[piece.start : piece.stop]))
                continue
            dispatch, whole = self._dispatches[positions[piece.position]], launches[piece.position]
            kernel = self._gpu.pipeline(dispatch.label, dispatch.kernel.spirv, divisible=True).result()
            part = kernel, whole.table, whole.row, piece.grid, False, piece.first
            submissions.append(self.record(ffi.new("struct ggml_vk_launch[]", [part]), kernel))
        return submissions

    def record(self, launches: Any, needed: object = None) -> Submit:
        device = self._gpu.device
        commands = checked.ggml_backend_vk_commands_new(device.handle, launches, len(launches))
        commands = device.own(commands, "ggml_backend_vk_commands_free", needs=(self.launches, needed))
        return functools.partial(checked.ggml_backend_vk_commands_run, self._backend.handle, commands)
