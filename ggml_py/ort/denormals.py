"""Computing with denormal numbers taken as zero, on this thread and its team of OpenMP threads."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from ggml_py.backends.calls import shim_function
from ggml_py.backends.onednn.library import find_library
from ggml_py.busy import busy
from ggml_py.raw import libraries


@contextmanager
def denormals_as_zero(threads: int) -> Iterator[None]:
    shim = libraries.shim()
    usual = shim.ggml_py_float_mode(False)
    try:
        _set_mode(shim.ggml_py_float_mode(True), threads)
        yield
    finally:
        _set_mode(usual, threads)


def _set_mode(mode: int, threads: int) -> None:
    with busy():
        openmp = onednn.openmp.c if (onednn := find_library()) else libraries.openmp()
        openmp.GOMP_parallel(*map(ctypes.c_void_p, (shim_function("ggml_py_set_float_mode"), mode)), threads, 0)
