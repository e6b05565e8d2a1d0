"""Copying to and from the memory that the GPU can reach. One core cannot keep up with the bus."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ggml_py.core.device import default_threads

_BYTES_PER_THREAD = 1 << 20
_MAX_THREADS = 8


@functools.cache
def _workers(_process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS - 1, "ggml_py copy")


def copy_array(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    count = min(source.nbytes // _BYTES_PER_THREAD, _MAX_THREADS)
    if count < 2 or not source.flags.c_contiguous:
        target[...] = source
        return target
    count = min(count, default_threads())
    mine, *others = zip(np.array_split(target.reshape(-1), count), np.array_split(source.reshape(-1), count))
    pending = [_workers(os.getpid()).submit(np.copyto, *pair) for pair in others]
    np.copyto(*mine)
    for copy in pending:
        copy.result()
    return target
