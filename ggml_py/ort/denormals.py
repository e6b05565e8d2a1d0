"""Computing with denormal numbers taken as zero, on this thread and its team of OpenMP threads."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager

from ggml_py.backends.onednn.library import find_library
from ggml_py.busy import busy

_FLUSH_TO_ZERO, _DENORMALS_ARE_ZERO = 1 << 15, 1 << 6  # in MXCSR


class _Mode(ctypes.Structure):
    """glibc's `femode_t` on x86-64."""

    _fields_ = (("x87", ctypes.c_uint32), ("mxcsr", ctypes.c_uint32))


_library = functools.cache(ctypes.CDLL)


@contextmanager
def denormals_as_zero(threads: int) -> Iterator[None]:
    usual = _Mode()
    _library("libm.so.6").fegetmode(ctypes.byref(usual))
    try:
        _set_mode(_Mode(usual.x87, usual.mxcsr | _FLUSH_TO_ZERO | _DENORMALS_ARE_ZERO), threads)
        yield
    finally:
        _set_mode(usual, threads)


def _set_mode(mode: _Mode, threads: int) -> None:
    with busy():
        openmp = onednn.openmp.c if (onednn := find_library()) else _library("libgomp.so.1")
        openmp.GOMP_parallel(_library("libm.so.6").fesetmode, ctypes.byref(mode), threads, 0)
