"""The settings, devices and memory that the functions of one model share."""

import functools
import math
import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ggml_py.backends.cpu import CpuTarget
from ggml_py.backends.host_memory import keep_freed_pages
from ggml_py.backends.memory import AnyArray
from ggml_py.backends.vulkan.device import gpu_for, why_unusable
from ggml_py.backends.vulkan.ggml_target import GgmlTarget
from ggml_py.backends.vulkan.target import GpuTarget
from ggml_py.busy import busy
from ggml_py.compiler.costs import gains_from_gpu
from ggml_py.compiler.modes import Mode
from ggml_py.compiler.passes import PassRunner
from ggml_py.compiler.pipeline import Options, compile_plan
from ggml_py.compiler.plan import Plan
from ggml_py.compiler.target import Target
from ggml_py.core.device import Device, default_threads, devices, find_device
from ggml_py.errors import DeviceError, InvalidArgument, InvalidState
from ggml_py.ir.constants import ConstantPool
from ggml_py.ir.node import Node, Result, Trace
from ggml_py.runtime import first_use
from ggml_py.runtime.contexts import ContextPool, ExecutionContext
from ggml_py.runtime.explanation import ExplainedStep, Explanation
from ggml_py.runtime.pass_names import skipped_passes

CHOICES = {"precision": ("exact", "fast"), "host": ("allow", "forbid"), "kernels": ("auto", "generated", "ggml")}
_FEWEST_CPU_RUNS = 8  # at once: callers that take turns lose more, since each wakes a team of its own
_SHARE_TO_OVERTAKE = 1 / 4  # of the threads: a second full team would wait for cores at every barrier
_GPU_RUNS = 2  # at once: one copies its arrays while the other computes

Value = TypeVar("Value")


class _Shared(NamedTuple):
    """All that `close` lets go of."""

    cpu: CpuTarget
    gpu: GpuTarget | None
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
        kernels: str = "auto",
        rewrites: bool = True,
        skip_passes: Collection[str] = (),
        print_passes: bool = False,
    ) -> None:
        for name, value in {"precision": precision, "host": host, "kernels": kernels}.items():
            if value not in CHOICES[name]:
                *others, last = (f'"{each}"' for each in CHOICES[name])
                raise InvalidArgument(f"{name} must be {', '.join(others)} or {last}, not {value!r}")
        self.chooses = device == "auto"
        self.mode = Mode.HALF if precision == "fast" else Mode.FULL
        self.forbids_host = host == "forbid"
        self._options = Options(
            PassRunner(skipped_passes(skip_passes, rewrites=rewrites), print_passes), self.forbids_host
        )
        self.lock = threading.RLock()
        self.constants = ConstantPool()  # copies of the arrays that its functions close over
        self._is_closed = False
        keep_freed_pages()
        with busy():
            self.device = best_device() if self.chooses else find_device(device)
            self.device.check_process()
            cpu = CpuTarget(threads, uses_onednn=kernels != "ggml")
            gpu = _target_on(self.device, cpu.threads, kernels) if self.device.is_gpu else None
            if isinstance(gpu, str):
                if not self.chooses:
                    raise DeviceError(gpu)
                warnings.warn(f"ggml_py uses the CPU: {gpu}", RuntimeWarning, stacklevel=2)
                self.device, gpu = find_device("cpu"), None
            width = _GPU_RUNS if gpu else max(default_threads() // cpu.threads, _FEWEST_CPU_RUNS)
            self._shared: _Shared | None = _Shared(
                cpu, gpu, ContextPool(width, functools.partial(_new_context, cpu, gpu))
            )
        self._in_ggml = isinstance(gpu, GgmlTarget)

    def _open(self) -> _Shared:
        if (shared := self._shared) is None or self._is_closed:
            raise InvalidState("it has been closed")
        self.device.check_process()
        return shared

    def usable_threads(self) -> int:
        return self._open().cpu.usable_threads()

    def identity(self) -> Any:
        """As data, all that its plans depend on. None if they are to be compiled afresh."""
        cpu, gpu, _ = self._open()
        if self._options.passes.prints:
            return None
        return self._options, self.chooses, cpu.threads, cpu.identity(), gpu and gpu.identity(), np.__version__

    def accepted(self, arguments: Sequence[AnyArray]) -> Sequence[AnyArray]:
        """An array that lies on the GPU is fetched, if these kernels cannot read it there."""
        if not (self._in_ggml and (gpu := self._open().gpu)):
            return arguments
        return [each if gpu.can_hold(each) else np.asarray(each) for each in arguments]

    def scans_on_gpu(self) -> Callable[[Node], bool] | None:
        """What tells whether the GPU would run a scan. None if it runs none."""
        gpu = self._open().gpu
        return (lambda node: not gpu.declines(node)) if gpu and gpu.runs_scans else None

    def compile(self, trace: Trace, results: Sequence[Result], mode: Mode, resident: Collection[int]) -> Plan:
        cpu, gpu, _ = self._open()

        def choose_target(nodes: Sequence[Node]) -> Target:
            if gpu and (not self.chooses or resident or gains_from_gpu(nodes, cpu.threads, gpu.speeds(), self.mode)):
                return gpu
            return cpu

        return compile_plan(trace, results, mode, resident, choose_target, self._options)

    def in_context(self, work: Callable[[ExecutionContext], Value], arguments: Sequence[AnyArray] = ()) -> Value:
        """Do work on these arguments in a context that no other thread has."""
        with busy():
            return self._open().contexts.do(work, arguments)

    def with_all_memory(self, work: Callable[[ExecutionContext], Value], arguments: Sequence[AnyArray]) -> Value:
        """The same, once all that was kept for other runs is freed, and with none of those under way."""
        with busy(), self._open().contexts.exclusively() as context:
            self.release_memory()
            with self.lock:  # which holds up those in contexts that are made meanwhile
                return context.do(work, arguments)

    def to_device(self, array: np.ndarray) -> AnyArray:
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

    def explain_eager(self, what: str, origin: str, seconds: float) -> None:
        """Adds work outside any plan to the explanation that this thread is making, if it is making one."""
        context = self._shared and self._shared.contexts.current()
        if context and context.explanation is not None:
            reason = "the operator works on values, between two plans"
            context.explanation.append(ExplainedStep("host", what, origin, reason, seconds))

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


def _target_on(device: Device, host_threads: int, kernels: str) -> GpuTarget | str:
    """Or why these kernels cannot run there."""
    gpu, reason = gpu_for(device), ""
    if kernels != "ggml":
        first_use.prepare(gpu)
        if not gpu.refusal:
            return GpuTarget(device, host_threads)
        reason = f"the generated kernels cannot run on {device.description}: {gpu.refusal}"
        if kernels == "generated":
            return reason
    _, refusal, speeds = first_use.findings_for_ggml(gpu)
    if refusal:
        return "; ".join(filter(None, [reason, f"ggml's operators cannot run on {device.description}: {refusal}"]))
    if reason:
        warnings.warn(f"ggml_py uses ggml's slower operators, since {reason}", RuntimeWarning, stacklevel=2)
    return GgmlTarget(device, host_threads, speeds)


def _new_context(cpu: CpuTarget, gpu: GpuTarget | None, overtakes: bool) -> ExecutionContext:
    executors = {cpu.where: cpu.executor(math.ceil(cpu.threads * _SHARE_TO_OVERTAKE) if overtakes else None)}
    return ExecutionContext(executors | ({gpu.where: gpu.executor()} if gpu else {}))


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
