"""Matrix products."""

import numpy as np

from ggml_py.array import Array
from ggml_py.array.creation import in_numpy
from ggml_py.ir.ops import require
from ggml_py.onnx.operators.common import require_broadcast, rounds_once
from ggml_py.onnx.registry import operator


@operator("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return a @ b


def scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * (int(factor) if float(factor).is_integer() else factor)


@operator("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    require(a.ndim > 0 and b.ndim == 2, f"cannot multiply {list(a.shape)} and {list(b.shape)}")
    y = scaled((a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b), alpha)
    require_broadcast("C", c, y)
    if c is not None and beta != 0:
        y = y + scaled(c, beta)
    return y.astype(a.dtype)


@operator("Det", since=11)
@rounds_once
def determinant(x: Array) -> Array:
    require(x.ndim >= 2 and x.shape[-1] == x.shape[-2], f"needs square matrices, not shape {list(x.shape)}")
    return in_numpy(np.linalg.det, x, shape=x.shape[:-2], dtype=x.dtype)
