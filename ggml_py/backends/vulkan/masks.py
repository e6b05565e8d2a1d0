"""Which keys an attention kernel's query sees."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ggml_py.backends.vulkan.kernel import Kernel
from ggml_py.backends.vulkan.values import I32, Value
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import Dim


class Causal(NamedTuple):
    """The attributes of `causal_attention`, and its shifts with the result's batch axes."""

    offset: Dim
    window: int
    shifts: View | None

    def last_key(self, kernel: Kernel, batch: Sequence[Any], query: Any) -> Value:
        """It may lie outside the keys. `batch` are coordinates."""
        last = kernel.value(query + kernel.size(self.offset))
        if self.shifts:
            (shift,) = kernel.read(self.shifts, kernel.dot(batch, self.shifts.strides))
            return last + shift.at_least(-(1 << 30)).at_most(1 << 30).to(I32)
        return last

    def keys_seen(self, last: Value, count: Any) -> tuple[Value, Value]:
        """The first, and the one after the last."""
        return (last - (self.window - 1)).at_least(0) if self.window else last.like(0), (last + 1).at_most(count)


Mask = View | Causal | None  # a view is added to the scores
