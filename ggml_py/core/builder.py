"""What every operator method of a `Context` does: check the arguments, find room, call ggml, explain a failure."""

from collections.abc import Sequence
from functools import cache
from operator import call
from types import SimpleNamespace
from typing import Any, Generic, TypeVar

from ggml_py.busy import busy
from ggml_py.core import transfer
from ggml_py.core.arena import Arena
from ggml_py.core.context_base import ContextBase
from ggml_py.core.domains import Domain
from ggml_py.core.signatures import SCALARS
from ggml_py.core.tensor_base import TensorBase, summary
from ggml_py.errors import Error, InvalidArgument, InvalidState, InvalidType, Unsupported
from ggml_py.raw import ffi
from ggml_py.raw.guard import failure, guarded

_MOST_TENSORS_PER_CALL = 16
_FIRST_ARENA, _LARGEST_ARENA = 32, 65536
_ABSENT: Any = SimpleNamespace(owner=None, handle=ffi.NULL)

TensorT = TypeVar("TensorT", bound=TensorBase)


def optional(operand: TensorBase | None) -> Any:
    return _ABSENT if operand is None else operand


def borrow(borrower: ContextBase, operand: TensorBase) -> Any:
    """The handle of a tensor that may be another context's, which then stays alive."""
    if operand is not _ABSENT and operand.owner is not borrower:
        if operand.context.closed:
            raise InvalidState("an operand's context is closed")
        if operand.context is not (borrower.parent() if borrower.parent else borrower):
            borrower._lenders[operand.context] = None
        if operand.owner is not operand.context:
            borrower._lending_children[operand.handle] = operand.owner
    return operand.handle


@cache
def _native(name: str) -> tuple[Any, tuple[Domain, ...]]:
    return guarded(f"ggml_{name}"), tuple(SCALARS.get(name, {}).values())


def _shown(operand: object) -> str:
    return summary(operand.handle) if isinstance(operand, TensorBase) else repr(None if operand is _ABSENT else operand)


def _call_text(name: str, operands: Sequence[Any], scalars: Sequence[Any]) -> str:
    named = (
        f"{key}={getattr(value, 'name', None) or repr(value)}" for key, value in zip(SCALARS.get(name, ()), scalars)
    )
    return f"{name}({', '.join([*map(_shown, operands), *named])})"


def _explained(error: Exception, name: str, operands: Sequence[Any], scalars: Sequence[Any]) -> Error:
    """Runs only after a failure, so it can afford to go over the arguments again to find the culprit."""
    call = _call_text(name, operands, scalars)
    if isinstance(error, Error):
        return type(error)(f"{call}: {error}")
    for operand in operands:
        if operand is not _ABSENT and not isinstance(operand, TensorBase):
            return InvalidType(f"{call}: expected a Tensor, not {type(operand).__name__}")
    for (key, domain), value in zip(SCALARS.get(name, {}).items(), scalars):
        try:
            domain(value)
        except (TypeError, ValueError) as reason:
            return (InvalidType if isinstance(reason, TypeError) else InvalidArgument)(f"{call}: {key}: {reason}")
    return InvalidArgument(f"{call}: {error}")


class Builder(ContextBase, Generic[TensorT]):
    """Makes tensors of the class that it is given, which is defined above the operators since it calls them."""

    def __init__(self, tensor_class: type[TensorT]) -> None:
        super().__init__()
        self._tensor_class = tensor_class
        self._arena: Any = None
        self._calls_left = 0

    def close(self) -> None:
        with busy(), self._lock:
            self._calls_left = 0  # So that the next call goes through `_reserve`, which refuses it.
            super().close()

    def tensor_at(self, handle: Any) -> TensorT:
        """Wrap a `ggml_tensor *` that belongs to this context, or to one that its tensors refer to."""
        return self._tensor_class(self.owner_of(handle), handle)

    def _start_with(self, tensor: TensorT, values: transfer.Values) -> TensorT:
        """Have a new tensor hold a copy of the values as soon as it is given memory."""
        self.initial_values[tensor.handle] = transfer.encode(tensor.handle, values).copy()
        return tensor

    def _reserve(self, tensors: int) -> None:
        self.require_open()
        if not self._arenas or self._arenas[-1].room < tensors:
            capacity = min(2 * self._arenas[-1].capacity, _LARGEST_ARENA) if self._arenas else _FIRST_ARENA
            self._arenas.append(Arena(max(capacity, tensors)))
            self._arena = self._arenas[-1].handle
        self._calls_left = self._arenas[-1].room // _MOST_TENSORS_PER_CALL

    def _build(self, name: str, operands: Sequence[Any], *scalars: Any) -> TensorT:
        function, domains = _native(name)
        try:
            arguments = []
            for operand in operands:
                arguments.append(operand.handle if operand.owner is self else borrow(self, operand))
            if scalars:
                arguments += map(call, domains, scalars)
            with busy(), self._lock:
                if not self._calls_left:
                    self._reserve(_MOST_TENSORS_PER_CALL)
                self._calls_left -= 1
                handle = function(self._arena, *arguments)
        except (AttributeError, TypeError, ValueError, OverflowError, InvalidState) as error:
            raise _explained(error, name, operands, scalars) from None
        if not handle:
            raise failure(_call_text(name, operands, scalars))
        return self._tensor_class(self, handle)

    def _adjust(self, name: str, operands: Sequence[Any], *scalars: Any) -> TensorT:
        """Change a setting of the node that is the first operand, and return that node."""
        function, domains = _native(name)
        node: TensorT = operands[0]
        try:
            node.context.require_open()
            handles = [borrow(node.owner, operand) for operand in operands]
            result = function(*handles, *map(call, domains, scalars))
        except (AttributeError, TypeError, ValueError, OverflowError, InvalidState) as error:
            raise _explained(error, name, operands, scalars) from None
        if ffi.errno:
            raise failure(_call_text(name, operands, scalars))
        if result is False:
            raise Unsupported(f"{_call_text(name, operands, scalars)}: {node.op.name} has no such setting")
        return node
