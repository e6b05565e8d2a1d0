"""A stage's dispatches on the CPU: ggml, oneDNN and numpy take turns in the same arena."""

import functools
import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from ggml_py.backends import calls
from ggml_py.backends.binding import Binding, HostView
from ggml_py.backends.calls import Calls, Launch
from ggml_py.backends.ggml.graphs import Tensors, lone_graph
from ggml_py.backends.ggml.kernels import Operator
from ggml_py.backends.numpy.kernels import NumpyKernel
from ggml_py.backends.onednn.engine import Engine
from ggml_py.backends.timing import seconds_for, seconds_without_start
from ggml_py.collector import paused_collector
from ggml_py.compiler.plan import Dispatch
from ggml_py.compiler.views import View
from ggml_py.core.backend import Backend
from ggml_py.ir.sizes import evaluate, total

_WORK_FOR_THREADS = 1 << 17  # elements that a graph touches: with fewer, waking threads takes longer than the work
_WORK_FOR_BARRIER = 1 << 11  # and this many more for each node
_LONGEST_LIGHT_RUN = 5  # nodes, whose barriers cost as much as stopping the threads and starting them again


class GgmlThreads:
    def __init__(self, threads: int) -> None:
        self._all, self._one = Backend("cpu", threads=threads), Backend("cpu", threads=1)

    def computing(self, graph: Any, nodes: int) -> Callable[[int], Calls]:
        """Gives the call that suits an amount of work."""
        together, alone = calls.computing(self._all, graph), calls.computing(self._one, graph)
        return lambda work: together if work > _WORK_FOR_THREADS + nodes * _WORK_FOR_BARRIER else alone

    def graphs_for(self, dispatches: list[Dispatch]) -> list[list[Dispatch]]:
        """All threads meet after each node. So a long run of light ones becomes a graph of its own, for one thread."""
        if self._all.threads == 1 or all(map(_is_light, dispatches)):
            return [dispatches]
        graphs: list[list[Dispatch]] = [[]]
        for are_light, group in itertools.groupby(dispatches, _is_light):
            if len(run := list(group)) > _LONGEST_LIGHT_RUN and are_light:
                graphs += [run, []]
            else:
                graphs[-1] += run
        return [each for each in graphs if each]


class _Part:
    """Some dispatches, whose launch is prepared again when one of these sizes or buffers changes."""

    sizes: list[int]
    buffers: list[int]

    def prepare(self) -> Launch:
        raise NotImplementedError


class _Graph(_Part):
    """Neighbouring ggml operators."""

    def __init__(self, dispatches: Sequence[Dispatch], tensors: Tensors, threads: GgmlThreads) -> None:
        self._binding = tensors.binding
        self.nodes = [each.kernel.node(tensors, each) for each in dispatches]
        self._computing = threads.computing(tensors.graph(self.nodes), len(self.nodes))
        self.sizes, self.buffers = [self._binding.size(total(each.work for each in dispatches))], []

    def prepare(self) -> Launch:
        return self._computing(self._binding.size_list[self.sizes[0]])


class _InNumpy(_Part):
    def __init__(self, dispatch: Dispatch, binding: Binding, host_view: Callable[[View], HostView]) -> None:
        self._binding, self._dispatch = binding, dispatch
        self._views = [host_view(view) for view in (dispatch.write, *dispatch.reads)]
        self._own = [binding.size(size) for size in dispatch.kernel.sizes]
        self.sizes = [*self._own, *(size for view in self._views for size in view.sizes)]
        self.buffers = [view.buffer for view in self._views]

    def prepare(self) -> Launch:
        sizes = [self._binding.size_list[index] for index in self._own]
        return self._dispatch.kernel.prepare([view.array() for view in self._views], sizes, self._dispatch.origin)


class _InLibrary(_Part):
    """A kernel that takes addresses."""

    def __init__(self, dispatch: Dispatch, binding: Binding, engine: Engine | None) -> None:
        self._binding, self._prepare = binding, dispatch.kernel.bind(engine, binding.symbols)
        views = (dispatch.write, *dispatch.reads)
        self.buffers = [binding.buffer(view.buffer) for view in views]
        self._offsets = [binding.offset(view) for view in views]
        self._own = [binding.size(size) for size in dispatch.kernel.sizes]
        self.sizes = self._own + self._offsets

    def prepare(self) -> Launch:
        start, sizes = self._binding.addresses.item, self._binding.size_list
        addresses = [start(buffer) + sizes[offset] for buffer, offset in zip(self.buffers, self._offsets)]
        return self._prepare(addresses, tuple([sizes[index] for index in self._own]))


class CpuCommands:
    def __init__(
        self, dispatches: Sequence[Dispatch], binding: Binding, threads: GgmlThreads, engine: Engine | None
    ) -> None:
        self._dispatches, self._binding, self._threads = dispatches, binding, threads
        self._tensors = Tensors(binding, [each for each in dispatches if _is_ggml(each)])
        self._parts: list[_Part] = []
        host_view = functools.cache(functools.partial(HostView, binding))
        for is_ggml, group in itertools.groupby(dispatches, _is_ggml):
            if is_ggml:
                self._parts += [_Graph(each, self._tensors, threads) for each in threads.graphs_for(list(group))]
            else:
                self._parts += [
                    _InNumpy(each, binding, host_view)
                    if isinstance(each.kernel, NumpyKernel)
                    else _InLibrary(each, binding, engine)
                    for each in group
                ]
        sizes = [(at, index) for at, part in enumerate(self._parts) for index in part.sizes]
        buffers = [(at, index) for at, part in enumerate(self._parts) for index in part.buffers]
        self._owners = np.array([at for at, _ in sizes + buffers], np.int64)
        self._sizes, self._buffers = (np.array([index for _, index in each], np.int64) for each in (sizes, buffers))
        self._seen = self._unseen = np.full(len(self._owners), -1)
        self._prepared: list[Any] = [None] * len(self._parts)
        self._launches: list[Launch] = []

    def refresh(self) -> None:
        """All at once, and not each before its turn, when the one before has emptied the caches."""
        self._tensors.refresh()
        now = np.concatenate([self._binding.sizes[self._sizes], self._binding.addresses[self._buffers]])
        seen, self._seen = self._seen, self._unseen  # in case one fails
        prepared = self._prepared.copy()
        with nullcontext() if self._launches else paused_collector():
            for at in set(self._owners[now != seen].tolist()):
                prepared[at] = self._parts[at].prepare()
        if prepared != self._prepared:  # a graph's call mostly stays the same when its sizes change
            self._prepared, self._launches = prepared, calls.merged(prepared)
        self._seen = now

    def run(self) -> None:
        for launch in self._launches:
            launch()

    def time(self, position: int) -> float:
        at, within = self._places[position]
        if not isinstance(part := self._parts[at], _Graph):
            return seconds_for(self._prepared[at])
        work = evaluate(self._dispatches[position].work, self._binding.symbols)

        def repeated(count: int) -> Callable[[], object]:
            return self._threads.computing(lone_graph([part.nodes[within]] * count), count)(work * count)

        return seconds_without_start(repeated)

    @functools.cached_property
    def _places(self) -> list[tuple[int, int]]:
        """Each dispatch's part, and its position there."""
        counts = [len(part.nodes) if isinstance(part, _Graph) else 1 for part in self._parts]
        return [(at, within) for at, count in enumerate(counts) for within in range(count)]


def _is_ggml(dispatch: Dispatch) -> bool:
    return isinstance(dispatch.kernel, Operator)


def _is_light(dispatch: Dispatch) -> bool:
    return isinstance(dispatch.work, int) and dispatch.work < _WORK_FOR_THREADS // 4
