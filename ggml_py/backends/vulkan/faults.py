"""A kernel cannot raise. It leaves a word in mapped memory, carries on safely, and the host raises afterwards."""

import numpy as np

from ggml_py.backends.memory import Allocation
from ggml_py.backends.vulkan.device import Gpu
from ggml_py.backends.vulkan.kernel import Fault
from ggml_py.compiler.lowering import Faults
from ggml_py.compiler.views import Buffer, View
from ggml_py.errors import InvalidArgument, OutOfRange, blamed
from ggml_py.raw import ffi

_WORDS = 3  # the fault, and two details
_INT64 = np.dtype(np.int64)


class GpuFaults(Faults):
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._origins: list[str] = []
        self._buffers: list[Buffer] = []
        self._shared: View | None = None

    def status(self, origin: str | None) -> View:
        """Where one kernel reports. Those that can only overflow need no origin, and share a place."""
        if origin is None and self._shared:
            return self._shared
        self._origins.append(origin or "")
        self._buffers.append(Buffer(_INT64, _WORDS, "weight", start=len(self._buffers) * _WORDS * 8))
        view = View(self._buffers[-1], (_WORDS,), (1,))
        self._shared = view if origin is None else self._shared
        return view

    def allocate(self) -> None:
        if self._buffers:
            memory: Allocation = self._gpu.allocate_mapped(len(self._buffers) * _WORDS * 8)
            self._bytes = ffi.buffer(ffi.cast("char *", memory.host_address), memory.nbytes)
            self._clean = self._bytes[:] = bytes(memory.nbytes)
            for buffer in self._buffers:
                buffer.allocation = memory

    def check(self) -> bool:
        if not self._buffers or self._bytes[:] == self._clean:
            return True
        reports = np.frombuffer(self._bytes[:], _INT64).reshape(-1, _WORDS)
        self._bytes[:] = self._clean
        if Fault.RANGE in reports[:, 0]:  # it may have caused the others
            return False
        origin, (fault, index, size) = next(pair for pair in zip(self._origins, reports) if pair[1][0])
        if fault == Fault.INDEX:
            raise blamed(origin, OutOfRange(f"index {index} is out of range for an axis of size {size}"))
        raise blamed(origin, InvalidArgument("an integer is divided by zero"))
