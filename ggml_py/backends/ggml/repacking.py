"""Narrow weights with their rows interleaved, where ggml has faster kernels for that on this processor."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from ggml_py.backends.binding import address_of
from ggml_py.backends.memory import Allocation
from ggml_py.compiler.quantized import Blocks, Repacked
from ggml_py.compiler.views import Buffer, View, dense_strides
from ggml_py.core.backend import Backend
from ggml_py.ir.node import Node
from ggml_py.ir.values import constant_value
from ggml_py.raw import checked, ffi, lib


def _extra_buffer_types(backend: Backend) -> Iterator[Any]:
    device = lib.ggml_backend_get_device(backend.handle)
    registry = lib.ggml_backend_dev_backend_reg(device)
    address = lib.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
    kinds = ffi.cast("ggml_backend_dev_get_extra_bufts_t", address)(device)
    while kinds[0]:
        yield kinds[0]
        kinds += 1


class Repacker:
    def __init__(self, backend: Backend) -> None:
        kinds = _extra_buffer_types(backend)
        self._kind = next(
            (each for each in kinds if ffi.string(lib.ggml_backend_buft_name(each)) == b"CPU_REPACK"), None
        )
        self._done: WeakKeyDictionary[Node, Repacked | None] = WeakKeyDictionary()

    def __call__(self, blocks: Blocks) -> Repacked | None:
        if self._kind and blocks.data not in self._done:
            self._done[blocks.data] = self._repack(blocks)
        return self._done.get(blocks.data)

    def _repack(self, blocks: Blocks) -> Repacked | None:
        data = constant_value(blocks.data)
        context = ffi.gc(checked.ggml_init((lib.ggml_tensor_overhead(), ffi.NULL, True)), lib.ggml_free)
        tensor = checked.ggml_new_tensor_2d(context, blocks.type, blocks.width, len(data))
        buffer = ffi.gc(checked.ggml_backend_buft_alloc_buffer(self._kind, data.nbytes), lib.ggml_backend_buffer_free)
        checked.ggml_backend_tensor_alloc(buffer, tensor, lib.ggml_backend_buffer_get_base(buffer))
        if not tensor.extra:
            return None
        checked.ggml_backend_tensor_set(tensor, ffi.from_buffer(data), 0, data.nbytes)
        allocation = Allocation(buffer, data.nbytes, address_of(buffer), address_of(tensor.data))
        stored = Buffer(data.dtype, data.size, "weight", allocation)
        return Repacked(View(stored, data.shape, dense_strides(data.shape)), tensor.extra)
