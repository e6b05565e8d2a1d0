"""What every operator method of a `Context` does: check the arguments, find room, call ggml, explain a failure."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from functools import cache
from operator import call
from types import SimpleNamespace
from typing import Any
from weakref import WeakSet, ref

from ggml_py.busy import busy
from ggml_py.core.arena import Arena, address
from ggml_py.core.domains import Domain
from ggml_py.core.signatures import SCALARS
from ggml_py.core.tensor import Tensor, summary
from ggml_py.errors import Error, InvalidArgument, InvalidState, InvalidType, Unsupported
from ggml_py.raw import ffi
from ggml_py.raw.guard import failure, guarded

_MOST_TENSORS_PER_CALL = 16
_FIRST_ARENA, _LARGEST_ARENA = 32, 65536
_ABSENT: Any = SimpleNamespace(owner=None, handle=ffi.NULL)
_serials = itertools.count()


def optional(operand: Tensor | None) -> Any:
    return _ABSENT if operand is None else operand


@cache
def _native(name: str) -> tuple[Any, tuple[Domain, ...]]:
    return guarded(f"ggml_{name}"), tuple(SCALARS.get(name, {}).values())


def _shown(operand: object) -> str:
    return summary(operand.handle) if isinstance(operand, Tensor) else repr(None if operand is _ABSENT else operand)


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
        if operand is not _ABSENT and not isinstance(operand, Tensor):
            return InvalidType(f"{call}: expected a Tensor, not {type(operand).__name__}")
    for (key, domain), value in zip(SCALARS.get(name, {}).items(), scalars):
        try:
            domain(value)
        except (TypeError, ValueError) as reason:
            return (InvalidType if isinstance(reason, TypeError) else InvalidArgument)(f"{call}: {key}: {reason}")
    return InvalidArgument(f"{call}: {error}")


class Builder:
    """Holds the descriptions of tensors. They last as long as this object, so no pointer to one ever dangles."""

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.closed = False
        self._arenas: list[Arena] = []
        self._arena: Any = None
        self._calls_left = 0
        self.parent: ref[Any] | None = None
        """Of a child. It is weak, since the parent's nodes may hold the child: whoever holds a child holds both."""
        self._children: WeakSet[Any] = WeakSet()
        self._lenders: dict[Builder, None] = {}  # Other contexts whose tensors ours refer to.
        self._lending_children: dict[Any, Builder] = {}  # By handle, since a loop may leave thousands.
        self._lock = threading.RLock()

    def require_open(self) -> None:
        if self.closed:
            raise InvalidState("the context is closed")

    def tensor_at(self, handle: Any) -> Tensor:
        """Wrap a `ggml_tensor *` that belongs to this context, or to one that its tensors refer to."""
        where = address(handle)
        for context in self._known():
            if handle in context._lending_children:
                return Tensor(context._lending_children[handle], handle)  # type: ignore[arg-type]
            for arena in context._arenas:
                if where in arena.addresses:
                    return Tensor(context, handle)  # type: ignore[arg-type]
        raise InvalidArgument(f"the tensor at {where:#x} belongs to no context known to this one")

    def _known(self) -> Iterator["Builder"]:
        """This context and those that it refers to. Children come last, so that a graph's operands never need them."""
        contexts, seen = [self], {self}
        for with_children in False, True:
            for context in contexts:
                yield context
                near = [context.parent and context.parent(), *context._lenders]
                if with_children:
                    with busy(), context._lock:
                        near += context._children
                contexts += [each for each in near if each and each not in seen]
                seen.update(contexts[len(seen) :])

    def _reserve(self, tensors: int) -> None:
        self.require_open()
        if not self._arenas or self._arenas[-1].room < tensors:
            capacity = min(2 * self._arenas[-1].capacity, _LARGEST_ARENA) if self._arenas else _FIRST_ARENA
            self._arenas.append(Arena(max(capacity, tensors)))
            self._arena = self._arenas[-1].handle
        self._calls_left = self._arenas[-1].room // _MOST_TENSORS_PER_CALL

    def _borrow(self, operand: Tensor) -> Any:
        """The handle of a tensor that may be another context's, which then stays alive."""
        if operand is not _ABSENT and operand.owner is not self:
            if operand.context.closed:
                raise InvalidState("an operand's context is closed")
            if operand.context is not (self.parent() if self.parent else self):
                self._lenders[operand.context] = None
            if operand.owner is not operand.context:
                self._lending_children[operand.handle] = operand.owner
        return operand.handle

    def _build(self, name: str, operands: Sequence[Any], *scalars: Any) -> Tensor:
        function, domains = _native(name)
        try:
            arguments = []
            for operand in operands:
                arguments.append(operand.handle if operand.owner is self else self._borrow(operand))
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
        return Tensor(self, handle)  # type: ignore[arg-type]

    def _adjust(self, name: str, operands: Sequence[Any], *scalars: Any) -> Tensor:
        """Change a setting of the node that is the first operand, and return that node."""
        function, domains = _native(name)
        node: Tensor = operands[0]
        try:
            node.context.require_open()
            handles = [node.owner._borrow(operand) for operand in operands]
            result = function(*handles, *map(call, domains, scalars))
        except (AttributeError, TypeError, ValueError, OverflowError, InvalidState) as error:
            raise _explained(error, name, operands, scalars) from None
        if ffi.errno:
            raise failure(_call_text(name, operands, scalars))
        if result is False:
            raise Unsupported(f"{_call_text(name, operands, scalars)}: {node.op.name} has no such setting")
        return node
