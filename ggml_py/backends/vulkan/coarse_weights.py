"""A float32 model's prompts at float16's speed, where its weights allow the other operand to be rounded."""

import math

import numpy as np

from ggml_py.backends.vulkan.stored_weights import in_blocks, is_matvec, rows_of
from ggml_py.compiler.quantized import SMALLEST_SCALE
from ggml_py.compiler.row_scaling import row_factors
from ggml_py.compiler.solid_blocks import solid_blocks
from ggml_py.ir import ops
from ggml_py.ir.blocks import BlockFormat
from ggml_py.ir.node import Node, emit
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.values import constant_value


def coarse_in_float16(node: Node) -> Node | None:
    """Each row is brought into float16's range. That loses only blocks which are far quieter than its loudest, and
    those do not count unless the weights ignore the loud one."""
    if node.op != "matmul" or node.dtype != FLOAT32 or not node.inputs[1].is_constant:
        return None
    x, matrix = node.inputs[0], rows_of(node)
    if not in_blocks(matrix) or not matrix.attrs["is_coarse"] or matrix.attrs["is_half"] or is_matvec(node):
        return None
    if _has_faint_row(matrix) or not solid_blocks(matrix).all():
        return None
    factors = row_factors(x, ops.scalar(math.nan, FLOAT32))
    rounded = emit("dequantize", matrix.inputs, matrix.shape, FLOAT32, **matrix.attrs | {"is_half": True})
    y = ops.matmul(ops.elementwise("divide", x, factors), ops.swap_last_axes(rounded))
    return ops.elementwise("multiply", y, factors)


def _has_faint_row(matrix: Node) -> bool:
    """The loader has scaled such rows of ggml's types. Weights that are too large are noticed in the run."""
    if not isinstance(matrix.attrs["format"], BlockFormat):
        return False
    scales = constant_value(matrix.inputs[1])
    peaks = np.maximum(scales.max(1), -scales.min(1))
    return bool(peaks[peaks < SMALLEST_SCALE].any())
