"""Weights in ggml's own block formats."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import FLOAT32
from ggml_py.onnx.registry import operator
from ggml_py.raw import ffi, lib
from ggml_py.trace.ops import require
from ggml_py.trace.sizes import product

Format = Literal[
    "gguf:q4_0", "gguf:q4_1", "gguf:q5_0", "gguf:q5_1", "gguf:q8_0", "gguf:q8_1", "gguf:q2_k", "gguf:q3_k", "gguf:q4_k",
    "gguf:q5_k", "gguf:q6_k", "gguf:q8_k", "gguf:iq2_xxs", "gguf:iq2_xs", "gguf:iq3_xxs", "gguf:iq1_s", "gguf:iq4_nl",
    "gguf:iq3_s", "gguf:iq2_s", "gguf:iq4_xs", "gguf:iq1_m", "gguf:tq1_0", "gguf:tq2_0", "gguf:mxfp4", "gguf:nvfp4",
    "gguf:q1_0", "gguf:q2_0",
]
# ggml uses these two only inside its products, and has no decoder for them.
_LAYOUTS = {"gguf:q8_1": np.dtype("<f2, <f2, (32,)i1"), "gguf:q8_k": np.dtype("<f4, (0,)i1, (256,)i1, (16,)<i2")}


@operator("DequantizePacked", since=29)
def dequantize_packed(x: Array, *, format: Format, shape: Sequence[int], output_dtype: np.dtype = FLOAT32) -> Array:
    traits = lib.ggml_get_type_traits(getattr(lib, f"GGML_TYPE_{format.removeprefix('gguf:').upper()}"))
    require(len(shape) > 0 and shape[-1] % traits.blck_size == 0 and x.dtype == xp.uint8
            and x.shape == (product(shape) // traits.blck_size * traits.type_size,),
            f"{x.dtype}{list(x.shape)} is not shape {list(shape)} in {format}, "
            f"whose blocks hold {traits.blck_size} elements in {traits.type_size} bytes")

    def decode(payload: np.ndarray) -> np.ndarray:
        payload, values = payload.copy(), np.empty(shape, np.float32)  # a copy is contiguous and aligned
        if format in _LAYOUTS:
            blocks = payload.view(_LAYOUTS[format])
            return (blocks["f0"].astype(np.float32)[:, None] * blocks["f2"]).reshape(shape)
        traits.to_float(ffi.from_buffer(payload), ffi.from_buffer("float[]", values), values.size)
        return values

    return xp.on_host(decode, x, shape=shape, dtype=output_dtype)
