"""ONNX's element types as numpy dtypes. Strings are Python objects."""

import functools

import numpy as np

from ggml_py.deferred import ml_dtypes
from ggml_py.errors import Unsupported

# ONNX's name and numpy's, in the order of TensorProto.DataType, which starts at 1.
_ELEMENT_TYPES = {
    "float": "float32", "uint8": "uint8", "int8": "int8", "uint16": "uint16", "int16": "int16", "int32": "int32",
    "int64": "int64", "string": "object", "bool": "bool", "float16": "float16", "double": "float64",
    "uint32": "uint32", "uint64": "uint64", "complex64": "complex64", "complex128": "complex128",
    "bfloat16": "bfloat16", "float8e4m3fn": "float8_e4m3fn", "float8e4m3fnuz": "float8_e4m3fnuz",
    "float8e5m2": "float8_e5m2", "float8e5m2fnuz": "float8_e5m2fnuz", "uint4": "uint4", "int4": "int4",
    "float4e2m1": "float4_e2m1fn", "float8e8m0": "float8_e8m0fnu", "uint2": "uint2", "int2": "int2",
    "float6e2m3": "float6_e2m3fn", "float6e3m2": "float6_e3m2fn",
}  # fmt: skip
DTYPE_NAMES = dict(enumerate(_ELEMENT_TYPES.values(), 1))
_LAST_OF_NUMPY = 15


@functools.cache
def to_dtype(number: int) -> np.dtype:
    if number not in DTYPE_NAMES:
        raise Unsupported(f"element type {number} is not one of ONNX's")
    return np.dtype(DTYPE_NAMES[number] if number <= _LAST_OF_NUMPY else getattr(ml_dtypes, DTYPE_NAMES[number]))


@functools.lru_cache(64)
def type_number(dtype: np.dtype) -> int:
    """0, ONNX's UNDEFINED, if it has no such type."""
    return next((number for number, name in DTYPE_NAMES.items() if name == dtype.name and dtype.isnative), 0)


def type_name(dtype: np.dtype) -> str:
    return list(_ELEMENT_TYPES)[type_number(dtype) - 1]
