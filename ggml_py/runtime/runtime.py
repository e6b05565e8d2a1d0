"""The settings, devices and memory that the functions of one model share."""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from ggml_py.backends.cpu import CpuTarget, SharedCpu
from ggml_py.backends.memory import Tensor
from ggml_py.backends.vulkan.device import why_unusable
from ggml_py.backends.vulkan.target import GpuTarget, SharedGpu
from ggml_py.busy import busy
from ggml_py.compiler.costs import gains_from_gpu
from ggml_py.compiler.modes import Arithmetic
from ggml_py.core.backend import Backend
from ggml_py.core.device import Device, default_threads, devices, find_device
from ggml_py.errors import InvalidArgument, InvalidState
from ggml_py.ir.node import Copies, Node
from ggml_py.runtime.contexts import ContextPool, ExecutionContext
from ggml_py.runtime.explanation import Explanation

_GPU_RUNS = 2  # at once: one copies its arrays while the other computes

Value = TypeVar("Value")


class _Shared(NamedTuple):
    """All that `close` lets go of."""

    cpu: SharedCpu
    gpu: SharedGpu | None
    contexts: ContextPool


class Runtime:
    """A run holds an execution context. Within that, it takes `lock` to touch what all share: plans and weights."""

    def __init__(
        self,
        device: str | Device = "auto",
        precision: str = "exact",
        host: str = "allow",
        threads: int | None = None,
        *,
        rewrites: bool = True,
    ) -> None:
        for name, value, choices in (("precision", precision, ("exact", "fast")), ("host", host, ("allow", "forbid"))):
            if value not in choices:
                raise InvalidArgument(f'{name} must be "{choices[0]}" or "{choices[1]}", not {value!r}')
        self.chooses = device == "auto"
        self.arithmetic: Arithmetic = "half" if precision == "fast" else "split"
        self.forbids_host, self.rewrites = host == "forbid", rewrites
        self.lock = threading.RLock()
        self.copies: Copies = WeakValueDictionary()  # of the arrays that its functions close over
        self._is_closed = False
        with busy():
            self.device = best_device() if self.chooses else find_device(device)
            self.device.check_process()
            cpu = SharedCpu(Backend("cpu", threads=threads))
            gpu = SharedGpu(self.device) if self.device.is_gpu else None
            width = _GPU_RUNS if gpu else max(default_threads() // cpu.threads, 1)
            self._shared: _Shared | None = _Shared(
                cpu, gpu, ContextPool(width, functools.partial(_new_context, cpu, gpu))
            )

    def _open(self) -> _Shared:
        if (shared := self._shared) is None or self._is_closed:
            raise InvalidState("it has been closed")
        self.device.check_process()
        return shared

    def usable_threads(self) -> int:
        return self._open().cpu.usable_threads()

    def place_for(self, nodes: Sequence[Node], *, has_resident_inputs: bool) -> str:
        cpu, gpu, _ = self._open()
        uses_gpu = gpu and (not self.chooses or has_resident_inputs or gains_from_gpu(nodes, cpu.threads))
        return "gpu" if uses_gpu else "cpu"

    def in_context(self, work: Callable[[ExecutionContext], Value], arguments: Sequence[Tensor] = ()) -> Value:
        """Do work on these arguments in a context that no other thread has."""
        with busy():
            return self._open().contexts.choose(arguments).do(work, arguments)

    def with_all_memory(self, work: Callable[[ExecutionContext], Value], arguments: Sequence[Tensor]) -> Value:
        """The same, once all that was kept for other runs is freed, and with none of those under way."""
        with busy(), self._open().contexts.exclusively() as context:
            self.release_memory()
            with self.lock:  # which holds up those in contexts that are made meanwhile
                return context.do(work, arguments)

    def to_device(self, array: np.ndarray) -> Tensor:
        """A copy that stays where this runtime computes."""
        with busy():
            self.device.check_process()
            return gpu.put(array) if (gpu := self._shared and self._shared.gpu) else np.array(array)

    def explain(self, run: Callable[[], object]) -> Explanation:
        """Time each step of the runs that this makes. No other thread starts one meanwhile."""

        def work(context: ExecutionContext) -> Explanation:
            with self.lock:
                context.explanation = Explanation()
                try:
                    run()
                    return context.explanation
                finally:
                    context.explanation = None

        return self.in_context(work)

    @property
    def explanation(self) -> Explanation | None:
        """The one that this thread is making."""
        context = self._shared and self._shared.contexts.current()
        return context.explanation if context else None

    def release_memory(self) -> None:
        """Free what is only kept for the next run."""
        if shared := self._shared:
            with busy():
                shared.contexts.release_memory()
                if shared.gpu:
                    shared.gpu.pool.clear()

    def close(self) -> None:
        """Weights go with the last function that uses them."""
        self._is_closed = True  # first, or a loop might never give up its context
        self.release_memory()
        self._shared = None


def _new_context(cpu: SharedCpu, gpu: SharedGpu | None) -> ExecutionContext:
    return ExecutionContext([CpuTarget(cpu), GpuTarget(gpu, cpu.threads)] if gpu else [CpuTarget(cpu)])


@functools.cache
def choose_device() -> tuple[Device, str]:
    """What "auto" takes. If that is the CPU though there are GPUs, also what is wrong with them."""
    reasons = []
    gpus = (each for each in devices() if each.is_gpu and not each.is_software)
    for gpu in sorted(gpus, key=lambda each: each.is_integrated):
        if not (reason := why_unusable(gpu)):
            return gpu, ""
        reasons.append(f"{reason}.")
    return find_device("cpu"), " ".join(reasons)


@functools.cache
def best_device() -> Device:
    device, reason = choose_device()
    if reason:
        warnings.warn(f"ggml_py uses the CPU: {reason}", RuntimeWarning, stacklevel=2)
    return device
