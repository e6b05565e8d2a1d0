"""`Context` and `Tensor`. They share a file, since a context makes tensors and their arithmetic calls it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Real
from weakref import ref

import numpy as np

from ggml_py.busy import busy
from ggml_py.core import transfer
from ggml_py.core.builder import borrow
from ggml_py.core.enums import Op, Type
from ggml_py.core.gradients import differentiate
from ggml_py.core.graph import Graph, Precision
from ggml_py.core.operators import Operators
from ggml_py.core.quantize import Quantized, as_numbers, as_type, type_of
from ggml_py.core.tensor_base import TensorBase
from ggml_py.errors import InvalidArgument, InvalidType
from ggml_py.raw import lib


def natural_type(values: transfer.Values) -> Type:
    """The type of an array or of quantised values. Python's own numbers become F32 or I32."""
    if isinstance(values, Quantized):
        return values.type
    if isinstance(values, np.ndarray | np.generic | Tensor):
        return type_of(values.dtype)
    return Type.F32 if as_numbers(values).dtype.kind == "f" else Type.I32


class Tensor(TensorBase):
    """Made by a `Context`, which it keeps alive."""

    __slots__ = ()
    __array_priority__ = 100  # So that `array * tensor` builds a node.

    context: Context
    owner: Context

    def _combine(self, operator: str, other: Operand, *, reflected: bool = False) -> Tensor:
        # The younger context gets the node, so that a context of weights does not grow with each graph.
        if isinstance(other, Tensor):
            context = (other.context if other.context.serial > self.context.serial else self.context).for_arithmetic()
        elif isinstance(other, Real | np.ndarray):
            context = self.context.for_arithmetic()
            other = context.tensor(other, Type.F32)
        else:
            return NotImplemented
        a, b = (other, self) if reflected else (self, other)
        # ggml broadcasts only the second operand.
        if not lib.ggml_can_repeat(b.handle, a.handle):
            a = context.repeat_4d(a, *(second if first == 1 else first for first, second in zip(a.ne, b.ne)))
        return context._build(operator, (a, b))

    def __add__(self, other: Operand) -> Tensor:
        return self._combine("add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self._combine("sub", other)

    def __mul__(self, other: Operand) -> Tensor:
        return self._combine("mul", other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self._combine("div", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Tensor:
        return self._combine("sub", other, reflected=True)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self._combine("div", other, reflected=True)

    def __neg__(self) -> Tensor:
        return self.context.for_arithmetic().neg(self)


Operand = Tensor | float | np.ndarray


class Context(Operators[Tensor]):
    """Makes tensors, and owns the memory that they are given. It grows as needed.

    Closing frees the memory at once. Otherwise it goes when the context and its tensors do.
    """

    def __init__(self) -> None:
        super().__init__(Tensor)

    def for_arithmetic(self) -> Context:
        """Where one `+ - * /` puts its nodes.

        A context in use may hold weights, and must not grow with each step. So they go to a new child, which lives only
        as long as its tensors do, and is allocated and closed with its parent.
        """
        if not self.is_in_use:
            return self
        with busy(), self._lock:
            self.require_open()
            child = Context()
            child.parent = ref(self)
            self._children.add(child)
            return child

    @property
    def tensors(self) -> list[Tensor]:
        with busy(), self._lock:
            owners = [self, *sorted(self._children, key=lambda child: child.serial)]
            return [Tensor(owner, handle) for owner in owners for arena in owner._arenas for handle in arena.handles()]

    def new_tensor(self, type: Type, *ne: int) -> Tensor:
        """A tensor of up to four sizes, innermost first."""
        if len(ne) > 4:
            raise InvalidArgument(f"a ggml tensor has at most four dimensions, not the {len(ne)} of {list(ne)}")
        return self.new_tensor_4d(type, *(*ne, 1, 1, 1, 1)[:4])

    def tensor(self, values: transfer.Values, type: Type | None = None, *, name: str = "") -> Tensor:
        """A tensor of the values' shape, which will hold a copy of them as soon as it is given memory."""
        kind = natural_type(values) if type is None else as_type(type)
        values = values if isinstance(values, Quantized) else as_numbers(values)
        tensor = self.new_tensor(kind, *values.shape[::-1])
        tensor.name = name
        return self._start_with(tensor, values)

    def view_tensor(self, src: Tensor) -> Tensor:
        """A view of the whole tensor. ggml's own passes for a leaf, which hides it from gradients and from ordering."""
        view = super().view_tensor(src)
        view.handle.op, view.handle.src[0] = Op.RESHAPE, src.handle
        return view

    def custom(
        self,
        function: Callable[..., transfer.Values],
        *operands: Tensor,
        type: Type | None = None,
        ne: Sequence[int] | None = None,
    ) -> Tensor:
        """A node that Python computes: `function` gets each operand as an array, and returns the node's values.

        The type and sizes default to the first operand's. It works on every device, through the host.
        """
        if not callable(function) or not all(isinstance(operand, Tensor) for operand in operands):
            raise InvalidType(f"custom takes a function and then tensors, not {(function, *operands)!r}")
        if len(operands) > lib.GGML_MAX_SRC or (not operands and (type is None or ne is None)):
            raise InvalidArgument(f"custom takes 1 to {lib.GGML_MAX_SRC} operands, or none but a type and ne")
        handles = [borrow(self, operand) for operand in operands]
        node = self.new_tensor(operands[0].type if type is None else type, *(operands[0].ne if ne is None else ne))
        node.handle.op = Op.CUSTOM
        node.handle.src[0 : len(handles)] = handles
        self.functions[node.handle] = function
        return node

    def graph(self, *outputs: Tensor, precision: Precision = "exact") -> Graph:
        """The nodes that compute `outputs`. With `precision="fast"`, a GPU may round F32 operands to 16 bits."""
        self.require_open()
        return Graph(*outputs, precision=precision)

    def gradients(self, loss: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
        """New nodes for the gradient of a scalar with respect to each parameter, which must be a leaf."""
        return differentiate(self, loss, parameters)
