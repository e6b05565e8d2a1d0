"""Noticing a NaN that a kernel may have lost.

A minimum, a maximum or an ordering of a NaN raises the processor's flag for invalid operations, as does making one.
"""

import ctypes

from ggml_py.backends.calls import UNCHECKED, Calls, row, shim_function
from ggml_py.backends.onednn.library import Library
from ggml_py.compiler.lowering import Faults


class Watch(Faults):
    def __init__(self, library: Library) -> None:
        self._on_each_thread = library.entries.on_each_thread
        self._note = shim_function("ggml_py_note_invalid")
        self._during, self._before = ctypes.c_int32(), ctypes.c_int32()

    def around(self, calls: Calls, threads: int) -> Calls:
        """Each thread has a flag of its own, which stays up until it is noted."""
        before, after = (
            row(self._on_each_thread, UNCHECKED, self._note, flag, threads, 0)
            if threads > 1
            else row(self._note, UNCHECKED, flag, 0, 0, 0)
            for flag in map(ctypes.addressof, (self._before, self._during))
        )
        return Calls(before + calls.rows + after, calls)

    def check(self) -> bool:
        met_nan, self._during.value = self._during.value, 0
        return not met_nan
