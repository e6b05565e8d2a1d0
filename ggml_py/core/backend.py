"""A device's queue of work."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Self, overload
from weakref import WeakKeyDictionary

import numpy as np

from ggml_py.busy import busy
from ggml_py.core import transfer
from ggml_py.core.context import Context, Tensor
from ggml_py.core.device import Device, default_threads, find_device
from ggml_py.core.enums import Op
from ggml_py.core.execution import Execution
from ggml_py.core.graph import Graph, Precision, require_graph
from ggml_py.core.tensor_base import TensorBase
from ggml_py.errors import InvalidArgument, InvalidState, InvalidType, OutOfMemory
from ggml_py.raw import checked, ffi, lib


class Backend:
    """Gives tensors memory on one device, and computes graphs there. Threads take turns on it."""

    def __init__(self, device: str | Device = "cpu", *, threads: int | None = None) -> None:
        self.device = find_device(device)
        self.threads = default_threads() if threads is None else threads
        if not isinstance(self.threads, int) or not 1 <= self.threads <= lib.GGML_MAX_N_THREADS:
            raise InvalidArgument(f"threads must be from 1 to {lib.GGML_MAX_N_THREADS}, not {threads!r}")
        self._handle = self.device.new_backend_handle()
        if not self.device.is_gpu:
            lib.ggml_backend_cpu_set_n_threads(self._handle, self.threads)
        self.lock = threading.RLock()
        self.executions: WeakKeyDictionary[Graph, Execution] = WeakKeyDictionary()

    @property
    def handle(self) -> Any:
        """The `ggml_backend_t`."""
        if self._handle is None:
            raise InvalidState(f"the {self.device.name} back end is closed")
        self.device.check_process()
        return self._handle

    def close(self) -> None:
        """Tensors keep their memory, which belongs to the device."""
        with busy(), self.lock:
            self._handle = None
            self.executions.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Backend {self.device.name} ({self.device.description})>"

    def alloc(self, *contexts: Context) -> None:
        """Give memory to each tensor of these contexts that has none. It holds its initial values, or zeros."""
        for context in contexts:
            if not isinstance(context, Context):
                raise InvalidType(f"alloc takes contexts, not {context!r}")
            context.require_open()
            context.is_in_use = True
            self._alloc(context.tensors)

    def _alloc(self, tensors: Iterable[TensorBase]) -> None:
        """A context gets one buffer, and its children share another, since a GPU allows few."""
        groups = defaultdict(list)
        for tensor in tensors:
            groups[tensor.context, tensor.owner is tensor.context].append(tensor)
        for group in groups.values():
            self._alloc_together(group)

    def _alloc_together(self, tensors: Sequence[TensorBase]) -> None:
        kind = lib.ggml_backend_get_default_buffer_type(self.handle)
        wanting = [t for t in tensors if not t.handle.view_src and not t.handle.buffer and t.nbytes]
        if not wanting:
            return
        handles, size = [tensor.handle for tensor in wanting], sum(tensor.nbytes for tensor in wanting)
        try:
            # The host would promise more than it has, and kill the process when the memory is touched.
            if size > self.device.memory.total:
                raise OutOfMemory
            buffer = checked.ggml_backend_buft_alloc_buffer_n(kind, handles, len(handles))
        except OutOfMemory:
            for handle in handles:
                handle.buffer = handle.data = ffi.NULL
            largest = max(wanting, key=lambda tensor: tensor.nbytes)
            raise OutOfMemory(f"{self.device.name} has no room for {size:,} bytes, led by {largest!r}") from None
        memory = self.device.own(buffer, "ggml_backend_buffer_free")
        for owner in {tensor.owner for tensor in wanting}:
            owner.memory.append(memory)
        checked.ggml_backend_buffer_clear(buffer, 0)
        for tensor in wanting:
            if tensor.handle in tensor.owner.initial_values:
                transfer.write(tensor.handle, tensor.owner.initial_values.pop(tensor.handle))

    def compute(self, graph: Graph) -> None:
        """Compute a graph whose tensors all have memory on this device, and wait for it."""
        require_graph(graph)
        with busy(), self.lock:
            execution = self.executions.get(graph)
            if execution is None or execution.is_stale or execution.is_superseded:
                for node in graph.nodes:
                    if node.base is None and node.size and not node.tensor.handle.buffer:
                        raise InvalidState(f"{node} has no memory; call Backend.alloc(context) first")
                execution = self.executions[graph] = Execution(graph, [self])
            execution.compute()

    @overload
    def evaluate(self, output: Tensor, /, *, precision: Precision = ...) -> np.ndarray: ...

    @overload
    def evaluate(
        self, first: Tensor, second: Tensor, /, *more: Tensor, precision: Precision = ...
    ) -> list[np.ndarray]: ...

    def evaluate(self, *outputs: Tensor, precision: Precision = "exact") -> np.ndarray | list[np.ndarray]:
        """Allocate what the outputs need, compute them, and return their values."""
        graph = Graph(*outputs, precision=precision)
        for tensor in (node.tensor for node in graph.nodes if node.op == Op.NONE and node.base is None):
            if not tensor.is_allocated and tensor.handle not in tensor.owner.initial_values:
                raise InvalidState(f"{tensor!r} has no values; make it with Context.tensor, or allocate and set it")
        self._alloc(node.tensor for node in graph.nodes)
        self.compute(graph)
        values = [output.numpy() for output in outputs]
        return values if len(values) > 1 else values[0]
