"""Where tensors are made."""

from collections.abc import Callable, Sequence
from typing import Any, Self
from weakref import ref

import numpy as np

from ggml_py.busy import busy
from ggml_py.core import transfer
from ggml_py.core.enums import Op, Type
from ggml_py.core.gradients import differentiate
from ggml_py.core.graph import Graph, Precision
from ggml_py.core.operators import Operators
from ggml_py.core.quantize import Quantized, as_numbers, as_type, type_of
from ggml_py.core.tensor import Tensor
from ggml_py.errors import InvalidArgument, InvalidType
from ggml_py.raw import lib


def natural_type(values: transfer.Values) -> Type:
    """The type of an array or of quantised values. Python's own numbers become F32 or I32."""
    if isinstance(values, Quantized):
        return values.type
    if isinstance(values, np.ndarray | np.generic | Tensor):
        return type_of(values.dtype)
    return Type.F32 if as_numbers(values).dtype.kind == "f" else Type.I32


class Context(Operators):
    """Makes tensors, and owns the memory that they are given. It grows as needed.

    Closing frees the memory at once. Otherwise it goes when the context and its tensors do.
    """

    def __init__(self) -> None:
        super().__init__()
        self.memory: list[object] = []
        """Whatever keeps the tensors' memory alive."""
        self.initial_values: dict[Any, np.ndarray] = {}
        """By handle, what tensors are to hold once they have memory."""
        self.functions: dict[Any, Callable[..., transfer.Values]] = {}
        """By handle, what computes each custom node."""
        self.is_in_use = False
        """Whether it has been allocated, or a graph has been made of its tensors."""

    def for_arithmetic(self) -> "Context":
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

    def close(self) -> None:
        with busy(), self._lock:
            self.closed, self.is_in_use, self._calls_left = True, True, 0
            self.memory, self.initial_values, self.functions = [], {}, {}
            for child in self._children:
                child.close()

    def __enter__(self) -> Self:
        self.require_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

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
        self.initial_values[tensor.handle] = transfer.encode(tensor.handle, values).copy()
        return tensor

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
        handles = [self._borrow(operand) for operand in operands]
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
