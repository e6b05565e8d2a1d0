"""Weights on their way to the GPU. Large ones are laid out and copied on other threads, while the driver compiles."""

import functools
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from ggml_py.backends.memory import Allocation, aligned
from ggml_py.backends.vulkan.device import Gpu
from ggml_py.backends.weights import WeightStore
from ggml_py.busy import Job
from ggml_py.core.weight_memory import let_go_of_pages
from ggml_py.ir.constants import row_major
from ggml_py.ir.node import Node, ancestors
from ggml_py.ir.values import constant_value

_SLAB = 1 << 20  # bytes: small weights share allocations, of which a device has only so many
_PIECE = 1 << 23  # and ggml's staging buffer, where it needs one, grows to this
_LARGEST_DERIVED = 1 << 27  # that a thread rearranges or rounds: several are in memory at once


class GpuWeights:
    """Its callers hold the runtime's lock."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._store = gpu, WeightStore()
        self._slab_used = _SLAB
        self._pending: list[tuple[Node, Job[None]]] = []

    def get(self, weights: Node) -> Allocation:
        """Call it within `uploading`."""
        return self._store.get(weights, None, self._upload)

    @contextmanager
    def uploading(self) -> Iterator[None]:
        """At its end, all that was asked for is on the device."""
        try:
            yield
        finally:
            self._wait()

    def _upload(self, weights: Node) -> Allocation:
        if (nbytes := int(weights.size) * weights.dtype.itemsize) <= _SLAB // 4:
            return self._in_slab(row_major(constant_value(weights)))
        allocation = self._gpu.allocate(nbytes)

        def derive_and_write() -> None:
            for write in self._writes(allocation, weights):
                write()

        is_in_numpy = all(each.inputs or each.value is not None for each in ancestors([weights]))
        is_derived = weights.value is None and is_in_numpy and nbytes <= _LARGEST_DERIVED
        for work in [derive_and_write] if is_derived else self._writes(allocation, weights):
            self._pending.append((weights, self._gpu.uploaders.submit(work)))
        return allocation

    def _writes(self, allocation: Allocation, weights: Node) -> list[Callable[[], None]]:
        data = row_major(constant_value(weights)).reshape(-1).view(np.uint8)
        starts = range(0, data.size, _PIECE)
        return [functools.partial(self._write, allocation, data[start : start + _PIECE], start) for start in starts]

    def _in_slab(self, array: np.ndarray) -> Allocation:
        if self._slab_used + array.nbytes >= _SLAB:
            self._slab, self._slab_used = self._gpu.allocate(_SLAB), 0
        start, self._slab_used = self._slab_used, self._slab_used + aligned(array.nbytes)
        self._gpu.write(self._slab, array, start)
        return self._slab.part(start, array.nbytes)

    def _write(self, allocation: Allocation, piece: np.ndarray, start: int) -> None:
        piece[:: mmap.PAGESIZE].max()  # a mapped file is paged in here, since ggml stages one copy at a time
        self._gpu.write(allocation, piece, start)
        let_go_of_pages(piece)

    def _wait(self) -> None:
        errors = []
        while self._pending:
            weights, job = self._pending[-1]  # it stays listed, in case Ctrl-C ends the wait
            if error := job.wait():
                self._store.forget(weights)
                errors.append(error)
            self._pending.pop()
        if errors:
            raise errors[-1]
