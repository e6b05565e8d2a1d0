"""Plans as bytes, without pickle.

The form is numbers and strings in JSON, a table of integers, and the bytes of arrays. Each row of the table is a maker
and the rows of its arguments. A maker is one of the few below, or one of this package's record types: a named tuple, a
dataclass or an enum. The package's functions can be named. Reading calls none of them, but running a plan does.
"""

import array
import dataclasses
import enum
import functools
import importlib
import itertools
import json
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any, Protocol

import numpy as np

from ggml_py.deferred import ml_dtypes
from ggml_py.ir.node import SMALL, Node, ancestors, constant, shared_constant
from ggml_py.ir.reference import is_numpys_own
from ggml_py.ir.sizes import Scope, Size
from ggml_py.ir.values import CHEAP, constant_value

MAX_ARRAY_BYTES = 1 << 23
_MOST_COMPUTED_BYTES = 1 << 20
_ATOMS = (int, str, bool, float, type(None))
_IMMUTABLE = (tuple, bytes, np.dtype)  # equal ones share a row
_BUILT_IN_TYPES = {kind.__name__: kind for kind in (*_ATOMS, tuple, list, dict)}


class NotData(Exception):
    """A closure, say, or arrays that are too large to keep."""


class Externals(Protocol):
    """Objects that are saved as a name, such as a model's weights."""

    def name_of(self, value: Any) -> Any:
        """Data, or None if the value is not one of these."""

    def find(self, name: Any) -> Any: ...


def dumps(value: Any, externals: Externals | None = None) -> bytes:
    """Equal plans give equal bytes."""
    writer = _Writer(externals)
    try:
        root = writer.write(value)
    except RecursionError:
        raise NotData("it nests too deeply") from None
    table = array.array("i", itertools.chain(map(len, writer.rows), *writer.rows))
    header = json.dumps([root, writer.atoms, len(writer.rows), len(table)], separators=(",", ":"))
    return b"".join([header.encode(), b"\n", table, *writer.blobs])


def loads(content: bytes, externals: Externals | None = None) -> Any:
    header, _, rest = content.partition(b"\n")
    root, atoms, rows, entries = json.loads(header)
    table = np.frombuffer(rest, np.intc, entries)
    makers = _MAKERS | {"bytes": lambda start, stop: rest[table.nbytes + start : table.nbytes + stop]}
    if externals:
        makers["external"] = externals.find
    objects = [None] * rows + atoms[::-1]  # atoms have negative numbers
    parts = map(objects.__getitem__, table[rows:].data)
    for at, (length, name) in enumerate(zip(table[:rows].data, parts)):
        arguments = tuple(itertools.islice(parts, length - 1))
        if name == "tuple":
            objects[at] = arguments
        else:
            objects[at] = (makers.get(name) or makers.setdefault(name, _record_type(name)))(*arguments)
    return objects[root]


class _Writer:
    def __init__(self, externals: Externals | None) -> None:
        self.atoms: list[Any] = []
        self.rows: list[tuple[int, ...]] = []
        self.blobs: dict[bytes, int] = {}  # with their starts
        self._externals, self._blob_bytes = externals, 0
        self._atoms: dict[tuple[type, Any], int] = {}
        self._immutable: dict[tuple[int, ...], int] = {}
        self._seen: dict[int, tuple[int, Any]] = {}  # by id, with the object, which so keeps its id

    def write(self, value: Any) -> int:
        kind = type(value)
        if kind in _ATOMS:
            key = kind, repr(value) if kind is float else value  # 0.0 and -0.0 are equal
            if (number := self._atoms.get(key)) is None:
                self.atoms.append(value)
                number = self._atoms[key] = -len(self.atoms)
            return number
        if seen := self._seen.get(id(value)):
            return seen[0]
        row = tuple(map(self.write, ("tuple", *value) if kind is tuple else self._parts(value)))
        number = self._immutable.setdefault(row, len(self.rows)) if isinstance(value, _IMMUTABLE) else len(self.rows)
        if number == len(self.rows):
            self.rows.append(row)
        self._seen[id(value)] = number, value
        return number

    def _parts(self, value: Any) -> Sequence[Any]:
        """The name of a maker, and its arguments."""
        kind = type(value)
        if isinstance(value, tuple):
            return _name_of(kind), *value
        if self._externals and (name := self._externals.name_of(value)) is not None:
            return "external", name
        if parts := _PARTS.get(kind):
            return parts(value)
        if kind is Node:
            return self._node(value)
        if kind is bytes:
            if value not in self.blobs:
                self._count(len(value))
                self.blobs[value], self._blob_bytes = self._blob_bytes, self._blob_bytes + len(value)
            return "bytes", self.blobs[value], self.blobs[value] + len(value)
        if isinstance(value, (np.ndarray, np.generic)):
            self._count(value.nbytes)
            elements = tuple(value.ravel().tolist()) if value.dtype.hasobject else value.tobytes()
            return "array" if isinstance(value, np.ndarray) else "scalar", value.dtype, value.shape, elements
        if isinstance(value, np.dtype):
            return ("dtype", value.str) if is_numpys_own(value) else ("ml_dtype", value.name)
        if isinstance(value, enum.Enum):
            return _name_of(kind), value.value
        if dataclasses.is_dataclass(kind):
            return _name_of(kind), *(getattr(value, field.name) for field in dataclasses.fields(kind))
        raise NotData(f"it holds a {kind.__name__}")

    def _node(self, node: Node) -> Sequence[Any]:
        if node.op == "constant":
            self._count(int(node.size) * node.dtype.itemsize * (node.size > SMALL))  # before it is rebuilt
            return "constant", constant_value(node)
        if self._is_worth_computing_now(node):
            return "constant", constant_value(node)
        if not all(id(source) in self._seen for source in node.inputs):  # chains may be too long for recursion
            for source in ancestors(node.inputs, stop_at=lambda each: id(each) in self._seen):
                self.write(source)
        return "node", node.op, node.inputs, node.shape, node.dtype, node.attrs, node.origin, node.is_constant

    def _is_worth_computing_now(self, node: Node) -> bool:
        """A few sums over weights, as quantised layers need, are read much faster than they are added up again."""
        is_few_sums = node.op == "reduce" and node.is_constant and node.size <= CHEAP < node.inputs[0].size
        return is_few_sums and self._blob_bytes < _MOST_COMPUTED_BYTES

    def _count(self, nbytes: int) -> None:
        if self._blob_bytes + nbytes > MAX_ARRAY_BYTES:
            raise NotData("its arrays are too large")


def has_name(named: type | FunctionType) -> bool:
    """Whether another process can find it: it is this package's, and no closure or lambda."""
    return named.__module__.startswith("ggml_py.") and "<" not in named.__qualname__


def _name_of(named: type | FunctionType) -> str:
    if not has_name(named):
        raise NotData(f"it holds {named.__qualname__}")
    return f"{named.__module__}:{named.__qualname__}"


def _named(name: str) -> Any:
    module, _, attribute = name.partition(":")
    found = getattr(importlib.import_module(module), attribute, None) if module.startswith("ggml_py.") else None
    if getattr(found, "__module__", None) != module:
        raise NotData(f"there is no {name}")
    return found


def _record_type(name: str) -> type:
    kind = _named(name)
    if not (isinstance(kind, type) and (issubclass(kind, (tuple, enum.Enum)) or dataclasses.is_dataclass(kind))):
        raise NotData(f"{name} is no record")
    return kind


def _function_parts(function: FunctionType) -> Sequence[Any]:
    if _named(name := _name_of(function)) is not function:
        raise NotData(f"{name} names something else")
    return "name", name


def _method_parts(method: MethodType) -> Sequence[Any]:
    if vars(type(method.__self__)).get(method.__name__) is not method.__func__:
        raise NotData(f"{method.__qualname__} is inherited")
    return "method", method.__self__, method.__name__


def _array(dtype: np.dtype, shape: tuple[int, ...], elements: Any) -> np.ndarray:
    flat = np.array(elements, object) if dtype.hasobject else np.frombuffer(elements, dtype).copy()
    return flat.reshape(shape)


def _node(op: str, inputs: Any, shape: Any, dtype: np.dtype, attrs: Any, origin: str, is_constant: bool) -> Node:
    node = Node(op, inputs, shape, dtype, attrs)
    node.origin = origin
    return shared_constant(node) if is_constant else node


_PARTS: dict[type, Callable[[Any], Sequence[Any]]] = {
    list: lambda value: ("list", *value),
    frozenset: lambda value: ("frozenset", *sorted(value)),
    dict: lambda value: ("dict", tuple(value), *value.values()),
    Size: lambda size: ("size", size.scope, tuple(size.terms), *size.terms.values()),
    Scope: lambda scope: ("scope", tuple(scope.hints)),
    type: lambda kind: ("type", kind.__name__) if kind in _BUILT_IN_TYPES.values() else ("name", _name_of(kind)),
    FunctionType: _function_parts,
    MethodType: _method_parts,
    functools.partial: lambda partial: ("partial", partial.func, partial.args, partial.keywords),
}
_MAKERS: dict[str, Any] = {
    "list": lambda *parts: list(parts),
    "frozenset": lambda *parts: frozenset(parts),
    "dict": lambda keys, *values: dict(zip(keys, values)),
    "size": lambda scope, monomials, *factors: scope.polynomial(dict(zip(monomials, factors))),
    "scope": Scope,
    "type": _BUILT_IN_TYPES.__getitem__,
    "name": _named,
    "method": lambda owner, name: MethodType(vars(type(owner))[name], owner),
    "partial": lambda function, arguments, keywords: functools.partial(function, *arguments, **keywords),
    "array": _array,
    "scalar": lambda *arguments: _array(*arguments)[()],
    "dtype": np.dtype,
    "ml_dtype": lambda name: np.dtype(getattr(ml_dtypes, name)),
    "constant": constant,
    "node": _node,
}
