"""Copying to and from the memory that the GPU can reach. One core cannot keep up with the bus, so ggml's share it."""

import numpy as np

from ggml_py.core.backend import Backend
from ggml_py.raw import checked, ffi, lib

_BYTES_PER_THREAD = 1 << 19  # less is copied before a sleeping thread has woken
_MOST_THREADS = 16


class Copier:
    def __init__(self, threads: int) -> None:
        self._backend, self._threads = Backend("cpu", threads=1), min(threads, _MOST_THREADS)
        self._context = ffi.gc(checked.ggml_init((1 << 12, ffi.NULL, True)), lib.ggml_free)
        self._source = lib.ggml_new_tensor_1d(self._context, lib.GGML_TYPE_I8, 1)
        self._target = lib.ggml_dup(self._context, self._source)
        self._graph = lib.ggml_new_graph_custom(self._context, 2, False)
        lib.ggml_build_forward_expand(self._graph, self._target)

    def __call__(self, target: np.ndarray, source: np.ndarray) -> np.ndarray:
        """`target` is contiguous."""
        threads = min(source.nbytes // _BYTES_PER_THREAD, self._threads)
        if threads < 2 or not source.flags.c_contiguous:
            target[...] = source
            return target
        for tensor, array in ((self._source, source), (self._target, target)):
            tensor.ne[0], tensor.nb = array.nbytes, (1, *[array.nbytes] * 3)
            tensor.data = ffi.cast("void *", array.ctypes.data)
        lib.ggml_backend_cpu_set_n_threads(self._backend.handle, threads)
        checked.ggml_backend_graph_compute(self._backend.handle, self._graph)
        return target
