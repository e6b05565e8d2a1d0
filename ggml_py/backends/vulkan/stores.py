"""Arrays that grow in place on the GPU, as those of `backends/growing.py` do on the CPU."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ggml_py.backends.binding import Binding
from ggml_py.backends.executor import Commands
from ggml_py.backends.memory import Allocation, DeviceArray, DevicePool
from ggml_py.backends.vulkan.epilogue import Epilogue
from ggml_py.backends.vulkan.kernel import GRID_WIDTH, THREADS, Limits
from ggml_py.backends.vulkan.pointwise import pointwise
from ggml_py.backends.vulkan.shaders import shader_for
from ggml_py.compiler.plan import Dispatch
from ggml_py.compiler.views import Buffer, View
from ggml_py.ir.node import Trace
from ggml_py.ir.sizes import ceil_div

_MOST_RECORDINGS = 8
MakeCommands = Callable[[Sequence[Dispatch], Binding], Commands]


class _Rows(NamedTuple):
    """A copy between two stores. All but the height are in bytes."""

    height: int
    width: int
    source_pitch: int
    target_pitch: int


class Stores:
    """One execution context's. All that must move to a new store, such as every layer's cache, moves in one go."""

    def __init__(self, pool: DevicePool, limits: Limits, commands: MakeCommands) -> None:
        self._pool, self._limits, self._commands = pool, limits, commands
        self._recordings: dict[tuple[int, int], _Recording] = {}

    def extended(
        self, starts: Sequence[DeviceArray], shape: tuple[int, ...], room: tuple[int, ...]
    ) -> list[DeviceArray]:
        """Arrays of this shape that begin with `starts`. The rest is for the caller to write."""
        results, moves = [], []
        for start in starts:
            store = start.store
            if not (store and store.shape == room and store.unclaimed.pop(start.shape, False)):
                store = self._pool.empty(room, start.dtype)
                moves.append((start, store))
            store.unclaimed = {shape: True}
            results.append(DeviceArray(store.pool, store.allocation, shape, store.dtype, store))
        self._move(moves)
        return results

    def without_gaps(self, arrays: Sequence[DeviceArray]) -> list[DeviceArray]:
        results = [self._pool.empty(each.shape, each.dtype) if _has_gaps(each) else each for each in arrays]
        self._move([(array, result) for array, result in zip(arrays, results) if array is not result])
        return results

    def _move(self, moves: Sequence[tuple[DeviceArray, DeviceArray]]) -> None:
        """Each array goes to the corner of its target."""
        alike = defaultdict(list)
        for source, target in moves:
            if len(_padded_axes(source, target.shape)) > 1:  # it grew along another axis before
                (source,) = self.without_gaps([source])
            if math.prod(source.shape):
                alike[_rows_of(source, target.shape)].append((source, target))
        for rows, pairs in alike.items():
            key = math.gcd(*rows[1:], 16), len(pairs)
            # It is out while it runs, since Ctrl-C could leave it half updated.
            recording = self._recordings.pop(key, None) or _Recording(self._limits, self._commands, *key)
            recording.run(rows, [array.allocation for pair in pairs for array in pair])
            if len(self._recordings) >= _MOST_RECORDINGS:
                self._recordings.clear()
            self._recordings[key] = recording


def _room_of(array: DeviceArray) -> tuple[int, ...]:
    return (array.store or array).shape


def _padded_axes(array: DeviceArray, room: tuple[int, ...]) -> list[int]:
    """Those along which the array's store, or another of this shape, has room to spare that parts its elements."""
    sizes = enumerate(zip(array.shape, _room_of(array), room))
    return [axis for axis, (size, old, new) in sizes if max(old, new) > size and math.prod(array.shape[:axis]) > 1]


def _has_gaps(array: DeviceArray) -> bool:
    return bool(array.store and _padded_axes(array, array.shape))


def _rows_of(array: DeviceArray, room: tuple[int, ...]) -> _Rows:
    itemsize = array.dtype.itemsize
    if not (axes := _padded_axes(array, room)):
        return _Rows(1, math.prod(array.shape) * itemsize, 0, 0)
    (axis,) = axes
    widths = (math.prod(shape[axis:]) * itemsize for shape in (array.shape, _room_of(array), room))
    return _Rows(math.prod(array.shape[:axis]), *widths)


class _Recording:
    """So many copies of rows of one geometry, in which each thread moves `unit` bytes."""

    def __init__(self, limits: Limits, commands: MakeCommands, unit: int, copies: int) -> None:
        self._unit, dtype = unit, np.dtype(f"uint{8 * min(unit, 4)}")
        lanes = unit // dtype.itemsize
        with Trace([np.empty((2,) * 6, np.uint8)]).recording() as trace:  # only for its symbols
            height, width, source_pitch, target_pitch, *grid = map(trace.scope.symbol, range(6))
            source, target = (
                View(Buffer(dtype, height * pitch * lanes, "input"), (height, width * lanes), (pitch * lanes, 1))
                for pitch in (source_pitch, target_pitch)
            )
            arguments = Epilogue.copying(source, target), (0, 1), lanes, None
            shader, _ = shader_for(limits, target, 1, pointwise, arguments, None, False)
        shader = shader._replace(grid=(grid[0], grid[1], 1))
        views = [View(Buffer(dtype, 0, "input"), (), ()) for _ in range(2 * copies)]
        dispatches = [
            Dispatch(shader, (read,), write, "copy", (), barrier=False) for read, write in zip(views[::2], views[1::2])
        ]
        self._binding = Binding(_no_weights, trace.scope.hints)
        self._buffers = tuple(self._binding.buffer(view.buffer) for view in views)
        self._commands = commands(dispatches, self._binding)
        self._binding.seal({}, {})

    def run(self, rows: _Rows, allocations: Sequence[Allocation]) -> None:
        """`allocations` are each copy's source and target in turn."""
        width, source_pitch, target_pitch = (nbytes // self._unit for nbytes in rows[1:])
        groups = int(ceil_div(rows.height * width, THREADS))
        grid = min(groups, GRID_WIDTH), int(ceil_div(groups, GRID_WIDTH))
        self._binding.resize([rows.height, width, source_pitch, target_pitch, *grid])
        self._binding.attach_all(self._buffers, [each.place for each in allocations])
        self._commands.refresh()
        self._commands.run()


def _no_weights(buffer: Buffer) -> Allocation:
    raise AssertionError("a copy reads no weights")
