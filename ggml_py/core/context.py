"""Where tensors are made."""

from collections.abc import Callable, Sequence
from typing import Any, Self
from weakref import ref

import numpy as np

from ggml_py.busy import busy
from ggml_py.core import transfer
from ggml_py.core.arena import NativeGraph
from ggml_py.core.enums import Op, Type
from ggml_py.core.graph import Graph, Precision
from ggml_py.core.node import VIEWS, Node
from ggml_py.core.operators import Operators
from ggml_py.core.quantize import Quantized, as_numbers, as_type, type_of
from ggml_py.core.tensor import Tensor
from ggml_py.errors import Error, InvalidArgument, InvalidType, Unsupported
from ggml_py.raw import checked, ffi, lib

_MOST_GRADIENT_TENSORS_PER_NODE = 16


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
        self._newest_child: Callable[[], Context | None] = lambda: None

    def for_arithmetic(self) -> "Context":
        """Where `+ - * /` put their nodes.

        A context in use may hold weights, and must not grow with each step. So they go to a child, which lives only as
        long as its tensors do, and is allocated and closed with its parent.
        """
        if not self.is_in_use:
            return self
        with busy(), self._lock:
            self.require_open()
            child = self._newest_child()
            if child is None or child.is_in_use:
                child = Context()
                child.parent, self._newest_child = ref(self), ref(child)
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
        forward = Graph(loss)
        nodes = [node.tensor for node in forward.nodes]
        _check_differentiable(loss, parameters, set(nodes))
        _check_nothing_is_overwritten(forward)
        handles = [self._borrow(node) for node in nodes]
        room = _MOST_GRADIENT_TENSORS_PER_NODE * len(nodes)
        originals = [ffi.new("struct ggml_tensor *", handle[0]) for handle in handles]
        seed = self.tensor(1.0)
        try:
            for handle in handles:
                handle.flags = 0
            for parameter in parameters:
                parameter.set_param()
            checked.ggml_set_loss(loss.handle)
            graph = NativeGraph(handles, len(nodes) + room, gradients=True)
            count = lib.ggml_graph_n_nodes(graph.handle)
            with busy(), self._lock:
                self._reserve(room)
                self._calls_left = 0
                checked.ggml_build_backward_expand(self._arena, graph.handle, [ffi.NULL] * (count - 1) + [seed.handle])
        except Error as error:
            raise Unsupported(f"cannot differentiate {loss!r}: {error}") from None
        finally:
            for handle, original in zip(handles, originals):  # ggml flags and names what it visits.
                handle[0] = original[0]
        found = [lib.ggml_graph_get_grad(graph.handle, parameter.handle) for parameter in parameters]
        # ggml gives no gradient to a parameter that reaches the loss only through steps, signs or indices.
        return [
            self.tensor_at(handle) if handle else self.fill(parameter, 0)
            for parameter, handle in zip(parameters, found)
        ]


def _check_differentiable(loss: Tensor, parameters: Sequence[Tensor], nodes: set[Tensor]) -> None:
    if loss.shape != (1,) or loss.type != Type.F32:
        raise InvalidArgument(f"the loss must be one F32 value, not {loss!r}")
    if not isinstance(parameters, Sequence) or not parameters:
        raise InvalidArgument(f"expected a list of parameters, not {parameters!r}")
    for parameter in parameters:
        if not isinstance(parameter, Tensor) or parameter.op != Op.NONE or parameter.type != Type.F32:
            raise InvalidArgument(f"a parameter must be an F32 leaf, not {parameter!r}")
        if parameter not in nodes:
            raise InvalidArgument(f"the loss does not depend on {parameter!r}")


def _check_nothing_is_overwritten(graph: Graph) -> None:
    """The backward pass follows operands, and reads their values after the whole forward pass."""
    last_writes = {node.base: node for node in graph.nodes if node.computes and node.base}
    writes: dict[Node, Node] = {}  # the node whose result each one shows
    for node in graph.nodes:
        writes[node] = writes[node.sources[0]] if node.op in VIEWS else node
        for slot, source in enumerate(node.sources if node.computes else ()):
            last = source and slot != node.destination_slot and last_writes.get(source.root)
            if last and writes[source] is not last:
                raise Unsupported(f"cannot differentiate {node}, since {last} overwrites its operand")
