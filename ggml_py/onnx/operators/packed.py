"""Weights in ggml's own block formats."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from ggml_py.array import Array
from ggml_py.array.base import FLOAT32
from ggml_py.core.enums import Type
from ggml_py.ir import ops
from ggml_py.ir.ops import require
from ggml_py.ir.sizes import product
from ggml_py.onnx.registry import operator
from ggml_py.raw import lib

Format = Literal[
    "gguf:q4_0",
    "gguf:q4_1",
    "gguf:q5_0",
    "gguf:q5_1",
    "gguf:q8_0",
    "gguf:q8_1",
    "gguf:q2_k",
    "gguf:q3_k",
    "gguf:q4_k",
    "gguf:q5_k",
    "gguf:q6_k",
    "gguf:q8_k",
    "gguf:iq2_xxs",
    "gguf:iq2_xs",
    "gguf:iq3_xxs",
    "gguf:iq1_s",
    "gguf:iq4_nl",
    "gguf:iq3_s",
    "gguf:iq2_s",
    "gguf:iq4_xs",
    "gguf:iq1_m",
    "gguf:tq1_0",
    "gguf:tq2_0",
    "gguf:mxfp4",
    "gguf:nvfp4",
    "gguf:q1_0",
    "gguf:q2_0",
]


@operator("DequantizePacked", since=29)
def dequantize_packed(x: Array, *, format: Format, shape: Sequence[int], output_dtype: np.dtype = FLOAT32) -> Array:
    kind = Type[format.removeprefix("gguf:").upper()]
    elements, size = lib.ggml_blck_size(kind), lib.ggml_type_size(kind)
    require(
        len(shape) > 0 and shape[-1] % elements == 0 and x.shape == (product(shape) // elements * size,),
        f"{list(x.shape)} bytes are not shape {list(shape)} in {format}, which has {elements} elements to {size}",
    )
    require(x.dtype == np.uint8, f"its input must be bytes, not {x.dtype}")
    return Array(ops.dequantize([x.node], kind, tuple(shape))).astype(output_dtype)
