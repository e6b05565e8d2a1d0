"""Modules that take most of a second to import, and that most models never need."""

from importlib import import_module
from typing import TYPE_CHECKING, Any


class _Deferred:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(import_module(self._name), attribute)


if TYPE_CHECKING:
    import ml_dtypes
    import onnx
else:
    ml_dtypes, onnx = _Deferred("ml_dtypes"), _Deferred("onnx")

__all__ = ["ml_dtypes", "onnx"]
