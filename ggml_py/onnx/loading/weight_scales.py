"""Weights beyond the range of ggml's float16 scales: a narrow matrix, times a power of two for each of its rows."""

import numpy as np

from ggml_py.onnx.loading.protos import pb
from ggml_py.onnx.loading.tensors import QUANTIZABLE, TensorReader


def operands_of(name: str) -> tuple[str, str]:
    """The initializers whose product stands for a matrix."""
    return f"{name} unscaled", f"{name} scales"


def multiply_by(graph: pb.GraphProto, matrix: pb.TensorProto, factors: np.ndarray, *, by_columns: bool) -> None:
    """The initializer gets a new name, and its old one means its product with the factors."""
    name, dims = matrix.name, (1, len(factors)) if by_columns else (len(factors), 1)
    matrix.name, scales = operands_of(name)
    graph.initializer.add(name=scales, data_type=matrix.data_type, dims=dims, raw_data=factors.tobytes())
    if all(each.name != name for each in graph.input):  # no node may define an input: see `scaled_inputs`
        graph.node.add(op_type="Mul", input=[matrix.name, scales], output=[name])


def scaled_inputs(graph: pb.GraphProto) -> list[str]:
    """Inputs that, unless they are fed, are the product of their `operands_of`."""
    floats = {each.name: each for each in graph.initializer if each.data_type in QUANTIZABLE}
    return [
        each.name
        for each in graph.input
        if floats.keys() >= set(names := operands_of(each.name)) and TensorReader.quantized_along(floats[names[0]])
    ]
