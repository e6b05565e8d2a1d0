"""A device's queue of work."""

from ggml_py.core.device import Device, default_threads, find_device
from ggml_py.errors import InvalidArgument
from ggml_py.raw import checked, ffi, lib


class Backend:
    def __init__(self, device: str | Device = "cpu", *, threads: int | None = None) -> None:
        self.device = find_device(device)
        self.threads = default_threads() if threads is None else threads
        if not isinstance(self.threads, int) or not 1 <= self.threads <= lib.GGML_MAX_N_THREADS:
            raise InvalidArgument(f"threads must be from 1 to {lib.GGML_MAX_N_THREADS}, not {threads!r}")
        self.handle = ffi.gc(checked.ggml_backend_dev_init(self.device.handle, ffi.NULL), lib.ggml_backend_free)
        if not self.device.is_gpu:
            lib.ggml_backend_cpu_set_n_threads(self.handle, self.threads)
