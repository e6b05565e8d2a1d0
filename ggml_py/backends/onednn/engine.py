"""One execution context's use of oneDNN, and the kernel that runs one primitive."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from ggml_py.backends.calls import UNCHECKED, Calls, Prepare, row, shim_function
from ggml_py.backends.memory import Allocation
from ggml_py.backends.onednn.cache import Family, PrimitiveCache
from ggml_py.backends.onednn.library import Library
from ggml_py.backends.onednn.primitives import Lane, Primitive
from ggml_py.busy import Helpers
from ggml_py.ir.node import Node
from ggml_py.ir.sizes import Size

_MOST_COMPILERS = 4
_UNREAD = ctypes.c_int32()


class Engine:
    def __init__(self, primitives: PrimitiveCache) -> None:
        self.primitives, (self.library, self.threads) = primitives, primitives.team
        self.lanes = [Lane(self.library) for _ in range(self.threads)]
        self.state: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()  # of the kernels that keep any
        self.compilers: Helpers | None = None

    @contextmanager
    def compiling_ahead(self) -> Iterator[None]:
        """Other threads generate the code of the kernels that are bound inside."""
        if self.threads == 1:
            yield
            return
        with closing(Helpers(min(self.threads - 1, _MOST_COMPILERS), "compiler")) as self.compilers:
            try:
                yield
            finally:
                self.compilers = None


@dataclass(frozen=True)
class PrimitiveKernel:
    """The dispatch's views are the primitive's operands, apart from `packed` weights.

    One that is `watched` may lose a NaN. It reports a fault in the last view if it meets one.
    """

    family: Family
    packed: Node | None = None
    watched: bool = False

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.family.sizes

    def bind(self, engine: Engine, symbols: Sequence[int]) -> Prepare:
        primitives, held = engine.primitives, dict[int | None, Allocation]()  # the weights, by layout

        def weights_in(layout: Any) -> list[int]:
            if self.packed and layout.value not in held:
                held[layout.value] = primitives.packer.packed(self.packed, layout)
            return [held[layout.value].address] if self.packed else []

        def prepare(addresses: Sequence[int], sizes: tuple[int, ...]) -> Calls:
            primitive, layout = primitives.get(self.family, sizes)
            out, *operands = addresses[:-1] if self.watched else addresses
            calls = primitive.at(engine.lanes[0], out, *weights_in(layout), *operands)
            return _watched(engine.library, calls, primitive.threads, addresses[-1]) if self.watched else calls

        # Now, so that a session that is planned ahead has the weights ready, and code is generated meanwhile.
        primitive, layout = primitives.get(self.family, tuple([size.evaluate(symbols) for size in self.sizes]))
        if engine.compilers and isinstance(primitive, Primitive):
            primitive.compile_on(engine.compilers)
        weights_in(layout)
        return prepare


def _watched(library: Library, calls: Calls, threads: int, status: int) -> Calls:
    """A minimum, a maximum or an ordering of a NaN raises the processor's flag for invalid operations, as does making
    one. Each thread has a flag of its own. Noting one that is up lowers it, and writes a 1: a range fault."""
    note = shim_function("ggml_py_note_invalid")
    before, after = (
        row(library.entries.on_each_thread, UNCHECKED, note, flag, threads, 0)
        if threads > 1
        else row(note, UNCHECKED, flag, 0, 0, 0)
        for flag in (ctypes.addressof(_UNREAD), status)
    )
    return Calls(before + calls.rows + after, calls)
