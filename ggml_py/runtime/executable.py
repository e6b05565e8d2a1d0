"""A program's steps, ready to run on their device."""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ggml_py.backends.binding import Binding, HostView
from ggml_py.backends.memory import Tensor
from ggml_py.backends.target import Launch, Target
from ggml_py.compiler.steps import AddressStep, CallStep, GraphStep, Stage, Step
from ggml_py.ir.node import Node
from ggml_py.raw import checked, ffi, lib
from ggml_py.runtime.explanation import ExplainedStep, Explanation

_TIMING_REPEATS = 16
_SHORT_STEP = 1e-3  # seconds


class Executable:
    def __init__(self, target: Target, stages: Sequence[Stage], lock: AbstractContextManager[object]) -> None:
        """`lock` guards the weights, which a step may rearrange for a new shape."""
        steps = [step for stage in stages for step in stage.steps]
        nodes = [step for step in steps if isinstance(step, GraphStep)]
        tensors = sum(len(step.reads) + 4 for step in nodes)
        graphs = 1 + len(steps) - len(nodes) + len(stages)
        self.binding = Binding((tensors + len(nodes) + graphs) * (lib.ggml_tensor_overhead() + 256))
        self.stages = [_DeviceStage(target, self.binding, stage, lock) for stage in stages]
        # A buffer that the host reads when a stage ends must outlive the stage's steps.
        uses = [
            buffers
            for stage in stages
            for buffers in (*(step.buffers for step in stage.steps), [view.buffer for _, view in stage.downloads])
        ]
        self.binding.seal(uses, target.arenas)


class _DeviceStage:
    def __init__(self, target: Target, binding: Binding, stage: Stage, lock: AbstractContextManager[object]) -> None:
        self._target, self._binding, self._steps, self._lock = target, binding, stage.steps, lock
        self._given = [
            (node, binding.buffer(view.buffer)) for node, view in stage.uploads if view.buffer.space == "input"
        ]
        self._fresh = [
            (node, binding.buffer(view.buffer), [binding.dim(size) for size in view.shape])
            for node, view in stage.downloads
            if view.buffer.space == "output"
        ]
        self._growths = [
            (node, binding.buffer(store.buffer), [binding.dim(size) for size in node.shape + store.shape], extend)
            for node, store, extend in stage.growths
        ]
        self._written, self._read = (
            [(node, HostView(binding, view)) for node, view in transfers if view.buffer.space == "mapped"]
            for transfers in (stage.uploads, stage.downloads)
        )
        self._nodes = {step: step.build(binding) for step in stage.steps if isinstance(step, GraphStep)}
        self._calls = _Calls(binding, [step for step in stage.steps if isinstance(step, CallStep)])
        self._parts: list[Launch | _Call] = []
        for in_graph, group in itertools.groupby(stage.steps, lambda step: step in self._nodes):
            if in_graph:
                self._parts.append(self._launcher(list(group), binding.context))
            else:
                self._parts += [self._calls.by_step[step] for step in group]
        self._version = 0  # the binding's, when all was last made ready

    def _launcher(self, steps: Sequence[Step], context: Any) -> Launch:
        graph = checked.ggml_new_graph_custom(context, len(steps), False)
        for step in steps:
            node = self._nodes[step]  # type: ignore[index]
            node.flags |= lib.GGML_TENSOR_FLAG_COMPUTE
            lib.ggml_graph_add_node(graph, node)
        return self._target.launcher(graph, self._binding, steps)

    def run(self, values: dict[Node, Any], alive: list[Tensor], explanation: Explanation | None) -> None:
        target, binding, sizes = self._target, self._binding, self._binding.size_list
        for node, buffer in self._given:
            alive.append(target.attach(binding, buffer, values[node]))
        for node, buffer, dims in self._fresh:
            values[node] = target.attach(binding, buffer, target.empty(tuple([sizes[dim] for dim in dims]), node.dtype))
            alive.append(values[node])
        for node, buffer, dims, extend in self._growths:
            shapes, start = tuple([sizes[dim] for dim in dims]), np.asarray(values[node.inputs[0]])
            values[node], address = extend(start, shapes[: start.ndim], shapes[start.ndim :])
            binding.attach_address(buffer, address)
        binding.commit()
        with target.running():
            if self._version != binding.version:
                self._refresh()
            for node, array in self._written_arrays:
                target.copy(array, np.asarray(values[node]))
            if explanation is not None:
                explanation += self._explain()
            for launch in self._launches:
                launch()
        for node, array in self._read_arrays:
            values[node] = target.copy(np.empty_like(array), array)

    def _refresh(self) -> None:
        with self._lock:
            self._calls.refresh()
        self._launches = self._target.merged([part.launch if isinstance(part, _Call) else part for part in self._parts])
        self._written_arrays, self._read_arrays = (
            [(node, view.array()) for node, view in transfers] for transfers in (self._written, self._read)
        )
        self._version = self._binding.version

    def _explain(self) -> Iterator[ExplainedStep]:
        for step in self._steps:
            seconds = self._time([step])
            if step in self._nodes and seconds < _SHORT_STEP:  # leave out the cost of starting and waiting
                seconds = max(self._time([step] * (1 + _TIMING_REPEATS)) - seconds, 0) / _TIMING_REPEATS
            shape = map(self._binding.evaluate, step.write.shape if step.shape is None else step.shape)
            what = f"{step.what} -> {step.write.dtype}{list(shape)}"
            yield ExplainedStep(self._target.where, what, step.origin, "", seconds)

    def _time(self, steps: Sequence[Step]) -> float:
        context = ffi.gc(checked.ggml_init((1 << 16, ffi.NULL, True)), lib.ggml_free)
        launch = self._launcher(steps, context) if steps[0] in self._nodes else self._calls.by_step[steps[0]].launch
        times: list[float] = []
        while len(times) < 3 and sum(times) < 20 * _SHORT_STEP:
            start = time.perf_counter()
            launch()
            times.append(time.perf_counter() - start)
        return min(times)


class _Call:
    """A step outside ggml's graphs, which is prepared again when its sizes or addresses change."""

    def __init__(self, binding: Binding, step: CallStep) -> None:
        self._binding, self._step = binding, step
        self.views = [HostView(binding, view) for view in (step.write, *step.reads)]
        self.size_dims = [binding.dim(size) for size in step.sizes]
        of_views = ([view.offset] if isinstance(step, AddressStep) else view.dims for view in self.views)
        self.dims = list(itertools.chain(self.size_dims, *of_views))  # all that it depends on

    def prepare(self) -> None:
        sizes = [self._binding.size_list[dim] for dim in self.size_dims]
        if isinstance(self._step, AddressStep):
            self.launch = self._step.prepare([view.address() for view in self.views], tuple(sizes))
        else:
            self.launch = self._step.prepare(*[view.array() for view in self.views], *sizes)


class _Calls:
    def __init__(self, binding: Binding, steps: Sequence[CallStep]) -> None:
        self._binding = binding
        self.by_step: dict[Step, _Call] = {step: _Call(binding, step) for step in steps}
        self._calls = list(self.by_step.values())
        dims = [(at, dim) for at, call in enumerate(self._calls) for dim in call.dims]
        buffers = [(at, view.buffer) for at, call in enumerate(self._calls) for view in call.views]
        self._owners = np.array([at for at, _ in dims + buffers], np.int64)
        self._dims, self._buffers = (np.array([index for _, index in each], np.int64) for each in (dims, buffers))
        self._seen = np.full(len(self._owners), -1)

    def refresh(self) -> None:
        """All at once, and not each before its step, when the one before has emptied the caches."""
        if self._calls:
            now = np.concatenate([self._binding.sizes[self._dims], self._binding.addresses[self._buffers]])
            seen, self._seen = self._seen, np.full_like(now, -1)  # in case one fails
            for at in set(self._owners[now != seen].tolist()):
                self._calls[at].prepare()
            self._seen = now
