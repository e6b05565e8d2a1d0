"""Quantised weights with their rows interleaved, where ggml has faster kernels for that on this processor."""

import functools
from typing import Any

from ggml_py.backends.ggml.quantized import Interleaved
from ggml_py.backends.memory import Allocation, address_of
from ggml_py.core.device import find_device
from ggml_py.core.weight_memory import Slabs, let_go_of_pages
from ggml_py.ir.node import Node
from ggml_py.ir.values import constant_value
from ggml_py.raw import checked, ffi, lib


@functools.cache
def _buffer_type() -> Any:
    device = find_device("cpu").handle
    registry = lib.ggml_backend_dev_backend_reg(device)
    address = lib.ggml_backend_reg_get_proc_address(registry, b"ggml_backend_dev_get_extra_bufts")
    kinds = ffi.cast("ggml_backend_dev_get_extra_bufts_t", address)(device)
    while kinds[0] and ffi.string(lib.ggml_backend_buft_name(kinds[0])) != b"CPU_REPACK":
        kinds += 1
    return kinds[0]


def interleaved(weights: Node, layout: Interleaved, slabs: Slabs) -> Allocation | None:
    """ggml's buffer only says which kernels to use. The bytes lie in the slabs."""
    if not (buffer_type := _buffer_type()):
        return None
    context = ffi.gc(checked.ggml_init((lib.ggml_tensor_overhead(), ffi.NULL, True)), lib.ggml_free)
    tensor = checked.ggml_new_tensor_2d(context, layout.format, layout.width, int(weights.shape[0]))
    buffer = ffi.gc(checked.ggml_backend_buft_alloc_buffer(buffer_type, 1), lib.ggml_backend_buffer_free)
    tensor.buffer = buffer
    checked.ggml_backend_buffer_init_tensor(buffer, tensor)
    if not tensor.extra:
        return None
    data = constant_value(weights)
    memory = slabs.take(data.nbytes)
    tensor.data = ffi.from_buffer(memory)
    checked.ggml_backend_tensor_set(tensor, ffi.from_buffer(data), 0, data.nbytes)
    let_go_of_pages(data)
    address = address_of(tensor.data)
    return Allocation((buffer, memory), data.nbytes, address, address, address, address_of(buffer), tensor.extra)
