"""Fixed-size `ggml_context`s, which describe tensors and graphs but hold no data."""

from collections.abc import Sequence
from typing import Any

from ggml_py.raw import checked, ffi, lib


def address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


class Arena:
    def __init__(self, tensors: int, extra_bytes: int = 0) -> None:
        self.capacity = tensors
        size = tensors * lib.ggml_tensor_overhead() + extra_bytes
        self.handle = ffi.gc(checked.ggml_init((size, ffi.NULL, True)), lib.ggml_free)
        start = address(lib.ggml_get_mem_buffer(self.handle))
        self.addresses = range(start, start + size)

    @property
    def room(self) -> int:
        """How many more tensors fit."""
        return int(self.capacity - lib.ggml_used_mem(self.handle) // lib.ggml_tensor_overhead())

    def handles(self) -> list[Any]:
        found, handle = [], lib.ggml_get_first_tensor(self.handle)
        while handle:
            found.append(handle)
            handle = lib.ggml_get_next_tensor(self.handle, handle)
        return found


class NativeGraph:
    """A `ggml_cgraph`. Each tensor must follow its operands, which keeps ggml's recursion one level deep."""

    def __init__(self, handles: Sequence[Any], capacity: int, *, gradients: bool = False) -> None:
        self._arena = Arena(0, lib.ggml_graph_overhead_custom(capacity, gradients))
        self.handle = lib.ggml_new_graph_custom(self._arena.handle, capacity, gradients)
        for handle in handles:
            checked.ggml_build_forward_expand(self.handle, handle)
