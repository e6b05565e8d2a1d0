"""ONNX's element types as numpy dtypes, without importing onnx. Strings are Python objects."""

import ml_dtypes
import numpy as np

from ggml_py.errors import Unsupported

# In the order of TensorProto.DataType, which starts at 1.
_ELEMENT_TYPES = {
    "float": np.float32, "uint8": np.uint8, "int8": np.int8, "uint16": np.uint16, "int16": np.int16,
    "int32": np.int32, "int64": np.int64, "string": object, "bool": np.bool_, "float16": np.float16,
    "double": np.float64, "uint32": np.uint32, "uint64": np.uint64, "complex64": np.complex64,
    "complex128": np.complex128, "bfloat16": ml_dtypes.bfloat16, "float8e4m3fn": ml_dtypes.float8_e4m3fn,
    "float8e4m3fnuz": ml_dtypes.float8_e4m3fnuz, "float8e5m2": ml_dtypes.float8_e5m2,
    "float8e5m2fnuz": ml_dtypes.float8_e5m2fnuz, "uint4": ml_dtypes.uint4, "int4": ml_dtypes.int4,
    "float4e2m1": ml_dtypes.float4_e2m1fn, "float8e8m0": ml_dtypes.float8_e8m0fnu, "uint2": ml_dtypes.uint2,
    "int2": ml_dtypes.int2, "float6e2m3": ml_dtypes.float6_e2m3fn, "float6e3m2": ml_dtypes.float6_e3m2fn,
}
DTYPES: dict[int, np.dtype] = dict(enumerate(map(np.dtype, _ELEMENT_TYPES.values()), 1))
TYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}
TYPE_NAMES = dict(zip(DTYPES.values(), _ELEMENT_TYPES))


def to_dtype(number: int) -> np.dtype:
    if number not in DTYPES:
        raise Unsupported(f"element type {number} is not one of ONNX's")
    return DTYPES[number]
