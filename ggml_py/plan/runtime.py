"""The settings, devices and memory that the functions of one model share."""

import functools
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ggml_py.busy import busy
from ggml_py.core.backend import Backend
from ggml_py.core.device import Device, devices, find_device
from ggml_py.errors import InvalidArgument, InvalidState
from ggml_py.plan.costs import gains_from_gpu
from ggml_py.plan.cpu.target import CpuTarget
from ggml_py.plan.explanation import Explanation
from ggml_py.plan.gpu.device import why_unusable
from ggml_py.plan.gpu.target import GpuTarget
from ggml_py.plan.memory import Tensor
from ggml_py.plan.target import Arithmetic, Target
from ggml_py.trace.node import Node


class Runtime:
    """Activations belong to one run at a time: hold `busy()` and then `lock` to trace or to run."""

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
        self.explanation: Explanation | None = None
        self._is_closed = False
        with busy():
            self.device = best_device() if self.chooses else find_device(device)
            self.device.check_process()
            self._cpu: CpuTarget | None = CpuTarget(Backend("cpu", threads=threads))
            self._gpu = GpuTarget(self.device, self._cpu.threads) if self.device.is_gpu else None

    def check_open(self) -> None:
        if self._is_closed:
            raise InvalidState("it has been closed")
        self.device.check_process()

    def usable_threads(self) -> int:
        assert self._cpu
        return self._cpu.usable_threads()

    def target_for(self, nodes: Sequence[Node], *, has_resident_inputs: bool) -> Target:
        assert self._cpu
        if self._gpu and (not self.chooses or has_resident_inputs or gains_from_gpu(nodes, self._cpu.threads)):
            return self._gpu
        return self._cpu

    def to_device(self, array: np.ndarray) -> Tensor:
        """A copy that stays where this runtime computes."""
        with busy(), self.lock:
            self.device.check_process()
            return self._gpu.put(array) if self._gpu else np.array(array)

    @contextmanager
    def explaining(self) -> Iterator[Explanation]:
        """Runs made inside are timed step by step."""
        with busy(), self.lock:
            self.explanation = Explanation()
            try:
                yield self.explanation
            finally:
                self.explanation = None

    def release_memory(self) -> None:
        """Free what is only kept for the next run. Hold `lock`."""
        for target in filter(None, (self._cpu, self._gpu)):
            for arena in target.arenas.values():
                arena.allocation = None
        if self._gpu:
            self._gpu.pool.clear()

    def close(self) -> None:
        """Weights go with the last function that uses them."""
        self._is_closed = True  # first, or a loop might never give up the lock
        with busy(), self.lock:
            self.release_memory()
            self._cpu = self._gpu = None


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
