"""An operand that a kernel computes as it reads it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ggml_py.backends.vulkan import pointwise
from ggml_py.backends.vulkan.epilogue import Term, begin_terms, viewed_terms
from ggml_py.backends.vulkan.kernel import Kernel
from ggml_py.backends.vulkan.values import Value
from ggml_py.compiler.views import View


class Computed(NamedTuple):
    """Elementwise terms, whose root, if they have one, is a rotary embedding."""

    terms: tuple[Term, ...]
    rotated: tuple[View, ...] = ()  # the operands of `rotary`
    pairs: int = 0
    interleaved: bool = False

    @classmethod
    def loading(cls, view: View) -> "Computed":
        return cls((Term("load", view.dtype, detail=view),))

    def viewed(self, change: Callable[[View], View]) -> "Computed":
        return self._replace(terms=viewed_terms(self.terms, change), rotated=tuple(map(change, self.rotated)))

    def read(self, kernel: Kernel, row: Sequence[Any], first: Value, lanes: int) -> list[Value]:
        """Neighbours along the last axis, from a multiple of `lanes`."""
        if self.pairs % lanes:
            return [value for lane in range(lanes) for value in self.read(kernel, row, first + lane, 1)]
        place = pointwise.Place([*row, first], -1, lanes)
        evaluate = begin_terms(kernel, self.terms, lambda view: kernel.dot(place.coordinates, view.strides), -1, lanes)
        if not self.rotated:
            return evaluate(())
        x, cos, sin = self.rotated
        return evaluate(pointwise.rotary(kernel, place, x, cos, sin, self.pairs, self.interleaved))
