"""What an object holds at one moment, so that `jit` notices when a constant argument has been changed in place."""

import hashlib
import pickle
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any

from ggml_py.array.base import Array, from_foreign_array, is_foreign_array
from ggml_py.errors import InvalidType
from ggml_py.runtime.function import Function
from ggml_py.runtime.runtime import Runtime

_BY_IDENTITY = (type, FunctionType, ModuleType, Array, Runtime, Function)


@dataclass(frozen=True)
class Snapshot:
    digest: object
    identified: list[Any] = field(compare=False)  # kept alive, since the digest has their addresses


class _Pickler(pickle.Pickler):
    def __init__(self) -> None:
        self.hash, self.identified = hashlib.sha256(), list[Any]()
        super().__init__(SimpleNamespace(write=self.hash.update), pickle.HIGHEST_PROTOCOL)

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, _BY_IDENTITY):
            return None
        self.identified.append(value)
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        if is_foreign_array(value):
            with suppress(InvalidType):  # as for a tensor that needs gradients, which can still be pickled
                return type(value), (from_foreign_array(value),)
        if isinstance(value, MappingProxyType):
            return dict, (), None, None, iter(value.items())
        try:
            parts = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:  # locks, files and pointers each refuse in their own way
            parts = None
        if isinstance(parts, tuple):  # with its attributes, which a __getstate__ may leave out
            return *parts[:2], (parts[2:3], getattr(value, "__dict__", None)), *parts[3:5]
        self.identified.append(value)
        return type(value), (id(value),)


def snapshot(value: Any) -> Snapshot:
    """Equal for equal contents. Functions, classes and whatever else pickle cannot look into count by identity."""
    pickler = _Pickler()
    try:
        pickler.dump(value)
    except RecursionError:  # too deep to read, so it may have changed
        return Snapshot(object(), [])
    return Snapshot(pickler.hash.digest(), pickler.identified)
