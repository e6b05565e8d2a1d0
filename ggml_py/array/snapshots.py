"""What an object holds at one moment, so that `jit` notices when a constant argument has been changed in place."""

import hashlib
import pickle
from dataclasses import dataclass, field
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from ggml_py.array.base import from_foreign_array, is_foreign_array
from ggml_py.plan.runtime import Runtime

_BY_IDENTITY = (type, FunctionType, ModuleType, Runtime)


@dataclass(frozen=True)
class Snapshot:
    digest: bytes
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
            return type(value), (from_foreign_array(value),)
        try:
            parts = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        except Exception:  # locks, files and pointers each refuse in their own way
            parts = None
        if isinstance(parts, tuple):
            return parts
        self.identified.append(value)
        return type(value), (id(value),)


def snapshot(value: Any) -> Snapshot:
    """Equal for equal contents. Functions, classes and whatever else pickle cannot look into count by identity."""
    pickler = _Pickler()
    pickler.dump(value)
    return Snapshot(pickler.hash.digest(), pickler.identified)
