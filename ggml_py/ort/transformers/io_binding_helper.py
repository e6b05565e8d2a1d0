from functools import cache
from importlib import import_module
from typing import Any

from ggml_py.deferred import onnx
from ggml_py.errors import InvalidArgument
from ggml_py.onnx.dtypes import to_dtype


class TypeHelper:
    """From spellings such as "tensor(float)". optimum asks about every input on every call."""

    @staticmethod
    @cache
    def ort_type_to_onnx_type(ort_type: str) -> int:
        try:
            return onnx.TensorProto.DataType.Value(ort_type.removeprefix("tensor(").removesuffix(")").upper())
        except ValueError:
            raise InvalidArgument(f"{ort_type!r} is no tensor type") from None

    @staticmethod
    @cache
    def ort_type_to_numpy_type(ort_type: str) -> type:
        return to_dtype(TypeHelper.ort_type_to_onnx_type(ort_type)).type

    @staticmethod
    @cache
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return getattr(import_module("torch"), TypeHelper.ort_type_to_numpy_type(ort_type).__name__)
