"""ONNX's element types as numpy dtypes, without importing onnx. Strings are Python objects."""

import ml_dtypes
import numpy as np

from ggml_py.errors import Unsupported

DTYPES: dict[int, np.dtype] = dict(enumerate(map(np.dtype, (
    np.float32, np.uint8, np.int8, np.uint16, np.int16, np.int32, np.int64, object, np.bool_, np.float16, np.float64,
    np.uint32, np.uint64, np.complex64, np.complex128, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2, ml_dtypes.float8_e5m2fnuz, ml_dtypes.uint4, ml_dtypes.int4,
    ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu, ml_dtypes.uint2, ml_dtypes.int2, ml_dtypes.float6_e2m3fn,
    ml_dtypes.float6_e3m2fn,
)), start=1))


def to_dtype(number: int) -> np.dtype:
    if number not in DTYPES:
        raise Unsupported(f"element type {number} is not one of ONNX's")
    return DTYPES[number]
