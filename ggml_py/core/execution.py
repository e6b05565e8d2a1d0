"""A graph placed on back ends, with memory for every step, ready to compute. ggml's scheduler does the work."""

import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import chain
from threading import RLock
from typing import Any, Protocol

from ggml_py.busy import busy
from ggml_py.core import transfer
from ggml_py.core.arena import NativeGraph, address
from ggml_py.core.device import Device, find_device
from ggml_py.core.enums import Op, Type
from ggml_py.core.graph import Graph
from ggml_py.core.program import Program, Step, disarm
from ggml_py.core.rules import rule_for
from ggml_py.core.tensor_base import is_scheduled
from ggml_py.errors import Error, InvalidState, OutOfMemory, Unsupported
from ggml_py.raw import checked, ffi, lib


class DeviceQueue(Protocol):
    """What an execution needs of a `Backend`."""

    device: Device
    lock: RLock

    @property
    def handle(self) -> Any: ...


class Pool:
    """A `ggml_backend_sched`, which owns the memory that one execution after another uses."""

    def __init__(self, backends: Sequence[DeviceQueue], steps: int) -> None:
        self.capacity = 2 * steps + 16
        self.handles = handles = [backend.handle for backend in backends]
        if backends[-1].device.is_gpu:  # ggml insists on a CPU back end, even if it gets no work.
            handles.append(find_device("cpu").new_backend_handle())
        scheduler = checked.ggml_backend_sched_new(handles, ffi.NULL, len(handles), self.capacity, False, False)
        self.device = max((backend.device for backend in backends), key=lambda device: device.is_gpu)
        self.handle = self.device.own(scheduler, "ggml_backend_sched_free", needs=handles)

    @property
    def size(self) -> int:
        return sum(lib.ggml_backend_sched_get_buffer_size(self.handle, handle) for handle in self.handles)

    def forget_plan(self) -> None:
        """ggml would lay a graph out like the last one if it had as many nodes, whatever reads them. Memory stays."""
        empty = NativeGraph([], 1)
        checked.ggml_backend_sched_reset(self.handle)
        checked.ggml_backend_sched_reserve(self.handle, empty.handle)


def _objection(backend: DeviceQueue, step: Step) -> str | None:
    if step.is_python:
        return None
    if not checked.ggml_backend_supports_op(backend.handle, step.handle):
        return "it has no kernel for these types and sizes"
    if not backend.device.is_gpu:
        return None
    if step.handle.op in (Op.CPY, Op.CONT, Op.DUP) and step.handle.type in (Type.I64, Type.F64):
        return "it cannot copy 64-bit elements"
    condition = rule_for(step.node).gpu_condition
    return next(condition(step.node), None) if condition and not step.is_added else None


def _place(steps: Sequence[Step], backends: Sequence[DeviceQueue]) -> dict[Step, DeviceQueue]:
    """A tensor and its views stay together: where its memory is, or on the first back end that can compute them all."""
    families: dict[Step, list[Step]] = {}
    for step in steps:
        families.setdefault(step.base or step, []).append(step)
    placement = {}
    for root, family in families.items():
        candidates = backends
        if root.handle.buffer:
            kind = lib.ggml_backend_buffer_get_type(root.handle.buffer)
            candidates = [backend for backend in backends if lib.ggml_backend_supports_buft(backend.handle, kind)]
            if not candidates:
                raise InvalidState(f"{root.node} has its memory on another device than {backends[0].device.name}")
        for backend in candidates:
            refusal = next(((step, reason) for step in family if (reason := _objection(backend, step))), None)
            if refusal is None:
                break
        if refusal is not None:
            raise Unsupported(f"{refusal[0].node} cannot run on {backend.device.name}: {refusal[1]}")
        placement.update(dict.fromkeys(family, backend))
    return placement


class Execution:
    def __init__(self, graph: Graph, backends: Sequence[DeviceQueue], pool: Pool | None = None) -> None:
        """Reuses `pool` if it is large enough, which ends the execution that had it."""
        alignments = (lib.ggml_backend_get_alignment(backend.handle) for backend in backends if backend.device.is_gpu)
        self._program = program = Program(graph, max(alignments, default=1))
        self._contexts = graph.contexts
        self._owners = list({node.tensor.owner: None for node in graph.nodes})
        self._locks = sorted((backend.lock for backend in backends), key=id)
        self.placement = _place(program.steps, backends)
        roots = [step for step in program.steps if step.base is None and not step.is_added]
        self._borrowed = [step for step in roots if step.handle.buffer and is_scheduled(step.handle)]
        self._lent = [step for step in program.kept if not step.handle.buffer]
        self._hidden = list({step for step in roots if not step.handle.buffer}.difference(self._lent))
        self._pending: BaseException | None = None
        self.is_running = self._is_released = False
        if pool and pool.capacity >= 2 * len(program.steps):
            pool.forget_plan()
        else:
            pool = Pool(backends, len(program.steps))
        self.pool = pool
        self._allocate()
        self._lend()

    def _allocate(self) -> None:
        scheduler, steps = self.pool.handle, self._program.steps
        self._graph = NativeGraph([step.handle for step in steps], self.pool.capacity)
        checked.ggml_backend_sched_reset(scheduler)
        for step, backend in self.placement.items():
            lib.ggml_backend_sched_set_tensor_backend(scheduler, step.handle, backend.handle)
        if steps and not checked.ggml_backend_sched_alloc_graph(scheduler, self._graph.handle):
            largest = max(steps, key=lambda step: lib.ggml_nbytes(step.handle))
            raise OutOfMemory(f"cannot allocate the graph, whose largest node is {largest.node}")
        for step in steps:
            if step.is_python:
                step.handle.flags &= ~lib.GGML_TENSOR_FLAG_COMPUTE

    def _lend(self) -> None:
        """Let the user's leaves and outputs see the memory that their steps were given."""
        for step in self._lent:
            tensor = step.node.tensor
            tensor.handle.buffer, tensor.handle.data = step.handle.buffer, step.handle.data
            checked.ggml_backend_tensor_memset(tensor.handle, 0, 0, tensor.nbytes)
            if tensor.handle in tensor.owner.initial_values:
                transfer.write(tensor.handle, tensor.owner.initial_values[tensor.handle])
        for context in {step.node.tensor.owner for step in self._lent}:
            context.memory.append(self.pool)

    def release(self) -> None:
        """Take back the memory that was lent. Nothing but `is_stale` may be used afterwards."""
        if self.is_running:
            raise InvalidState("the graph is being computed")
        self._is_released = True
        for step in self._lent:
            tensor = step.node.tensor
            tensor.handle.buffer = tensor.handle.data = ffi.NULL
            with suppress(ValueError):
                tensor.owner.memory.remove(self.pool)
        del self.pool

    @property
    def is_stale(self) -> bool:
        """Whether some memory has been taken back, by this execution's scheduler or by another."""
        pointers = ((step.handle, step.node.tensor.handle) for step in self._borrowed)
        return self._is_released or any((old.buffer, old.data) != (new.buffer, new.data) for old, new in pointers)

    @property
    def is_superseded(self) -> bool:
        """Whether the intermediate values have since been given memory of their own, which this would not fill."""
        return bool(self._hidden) and all(step.node.tensor.handle.buffer for step in self._hidden)

    def compute(self) -> None:
        with busy(), ExitStack() as held:
            for lock in self._locks:
                held.enter_context(lock)
            # Holding the memory makes it safe for another thread, or a custom function, to close a context.
            held.callback(list.clear, list(chain.from_iterable(owner.memory for owner in self._owners)))
            if self.is_running or self.is_stale or any(context.closed for context in self._contexts):
                raise InvalidState("the graph is already being computed, or has just lost its memory")
            self.pool.device.check_process()
            self.is_running = True
            held.callback(setattr, self, "is_running", False)
            for check in self._program.checks:
                check()
            if self._program.steps:
                self._run()

    def _run(self) -> None:
        scheduler = self.pool.handle
        observer = ffi.callback("ggml_backend_sched_eval_callback", self._observe) if self._program.pauses else ffi.NULL
        lib.ggml_backend_sched_set_eval_callback(scheduler, observer, ffi.NULL)
        try:
            checked.ggml_backend_sched_graph_compute(scheduler, self._graph.handle)
        except Error as error:
            # Finish what was queued before the failure, which leaves the back ends usable.
            with suppress(Error):
                checked.ggml_backend_sched_synchronize(scheduler)
            self._pending = self._pending or self._naming_the_node(error)
        failure, self._pending = self._pending, None
        if failure is not None:
            raise failure

    def _observe(self, handle: Any, asking: bool, _: Any) -> bool:
        if asking:
            return handle in self._program.pauses
        try:
            if self._pending is None:
                self._program.pauses[handle]()
        except BaseException as error:  # It cannot pass through C, so it is raised after the run.
            self._pending = error
        if self._pending is not None:
            disarm(handle)
        return True

    def _naming_the_node(self, error: Error) -> Error:
        match = re.search(r"([\w.-]+:\d+: .*) \[node (0x\w+)\]", str(error))
        nodes = {address(step.handle): step.node for step in self._program.steps}
        node = match and nodes.get(int(match[2], 16))
        return Unsupported(f"{node}: {match[1]}") if match and node else error
