"""The OpenMP runtime under oneDNN. A primitive divides its work when it is made, and then needs that many threads."""

import ctypes
from typing import Any

from ggml_py import system
from ggml_py.raw import ffi


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class OpenMp:
    def __init__(self, onednn: ctypes.CDLL) -> None:
        # As the loader does, prefer one that the process has made global: a preloaded libiomp5, or PyTorch's libgomp.
        process = system.global_symbols()
        self.c = process if process and hasattr(process, "GOMP_parallel") else onednn
        self.get_threads, self.get_dynamic, self._get_level, self._get_most_levels, self._get_limit = (
            ffi.cast("int(*)()", function_address(getattr(self.c, f"omp_get_{name}")))
            for name in ("max_threads", "dynamic", "level", "max_active_levels", "thread_limit")
        )
        self.set_threads, self.set_dynamic = (
            ffi.cast("void(*)(int)", function_address(getattr(self.c, f"omp_set_{name}")))
            for name in ("num_threads", "dynamic")
        )

    def most_threads(self) -> int:
        """The largest team that the calling thread can count on. Within another library's region, it works alone."""
        return 1 if self._get_level() or not self._get_most_levels() else self._get_limit()


class FullTeams:
    """Inside, a team has all the threads that it asks for. Afterwards the caller's settings are as they were."""

    def __init__(self, openmp: OpenMp) -> None:
        self._openmp = openmp

    def __enter__(self) -> None:
        self._threads, self._dynamic = self._openmp.get_threads(), self._openmp.get_dynamic()
        self._openmp.set_dynamic(0)

    def __exit__(self, *_: object) -> None:
        self._openmp.set_threads(self._threads)
        self._openmp.set_dynamic(self._dynamic)
