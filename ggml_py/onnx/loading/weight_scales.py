"""Weights beyond the range of ggml's float16 scales: a narrow matrix, times a power of two for each of its rows."""

import numpy as np

from ggml_py.onnx.loading.protos import pb

LARGEST_WEIGHT = 2.0**100  # beyond it, a product could overflow before the factor of the other operand is applied


def factors_for(peaks: np.ndarray, exponent: int) -> np.ndarray:
    """Divided by these powers of two, the peaks lie just below 2 ** `exponent`."""
    return np.ldexp(np.float32(1), np.maximum(np.frexp(peaks)[1] - exponent, -126))


def multiply_by(graph: pb.GraphProto, matrix: pb.TensorProto, factors: np.ndarray, *, by_columns: bool) -> None:
    """The initializer gets a new name, and its old one means its product with the factors."""
    name, dims = matrix.name, (1, len(factors)) if by_columns else (len(factors), 1)
    matrix.name = f"{name} unscaled"
    graph.initializer.add(name=f"{name} scales", data_type=pb.TensorProto.FLOAT, dims=dims, raw_data=factors.tobytes())
    graph.node.add(op_type="Mul", input=[matrix.name, f"{name} scales"], output=[name])
