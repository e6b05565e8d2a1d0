"""`weights=`: the large float32 and float16 matrices of matmuls and embeddings, in one of ggml's narrow types."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ggml_py.compiler.quantized import LARGEST_WEIGHT, factors_for
from ggml_py.core.enums import Type
from ggml_py.core.quantize import QUANTIZED_TYPES, Quantized, dtype_of, quantize
from ggml_py.core.weight_memory import Slabs
from ggml_py.errors import InvalidArgument
from ggml_py.ir.constants import ConstantPool, row_major
from ggml_py.ir.node import Node
from ggml_py.onnx.loading.functions import domain_of
from ggml_py.onnx.loading.protos import integer_attribute, pb
from ggml_py.onnx.loading.tensors import QUANTIZABLE, SMALLEST_QUANTIZED, WEIGHT_TYPES, Held, TensorReader
from ggml_py.onnx.loading.weight_scales import multiply_by
from ggml_py.raw import lib

Progress = Callable[[list[Any]], Iterable[Any]]  # such as tqdm
_LOWEST_PEAK, _HIGHEST_PEAK = 2.0**-6, 2.0**15  # of a row that float16, as a value or a block's scale, serves well
_SCALED_EXPONENT = 12


def weight_type(weights: Any) -> Type | None:
    name = weights.name if isinstance(weights, Type) else weights
    if name is not None and not (isinstance(name, str) and name.lower() in WEIGHT_TYPES):
        raise InvalidArgument(f"weights must be None or one of {', '.join(WEIGHT_TYPES)}, not {weights!r}")
    return None if name is None else Type[name.upper()]


def quantize_weights(model: pb.ModelProto, tensors: TensorReader, kind: Type | None, progress: Progress = iter) -> None:
    """Makes initializers refer to narrow values that `tensors` holds."""
    if kind is None:
        return
    graph = model.graph
    initializers = {each.name: each for each in graph.initializer}
    matrices = [
        (tensor, by_columns, fitting)
        for name, by_columns in {name: by_columns for _, name, by_columns in matrices_read(graph)}.items()
        if (tensor := initializers.get(name)) and is_large_matrix(tensor)
        if (fitting := _fitting(kind, tensor.dims[not by_columns]))
    ]
    held: dict[tuple[Type, Node], Held] = {}
    slabs, pool = Slabs(), ConstantPool()
    for tensor, by_columns, fitting in progress(matrices):
        value = tensors.read(tensor)
        rows, name = row_major(value.T if by_columns else value).astype(np.float32, copy=False), tensor.name
        peaks = _finite_peaks(rows)
        if fitting != Type.BF16 and ((peaks > _HIGHEST_PEAK) | ((peaks > 0) & (peaks < _LOWEST_PEAK))).any():
            if peaks.max() > LARGEST_WEIGHT:
                continue
            factors = factors_for(peaks, _SCALED_EXPONENT, value.dtype)
            rows = rows / factors[:, None]
            multiply_by(graph, tensor, factors, by_columns=by_columns)
        data = _encoded(rows, fitting, name)
        if (twin := pool.find(data)) is None or (fitting, twin) not in held:
            twin = pool.add(data := slabs.copy(data))
            held[fitting, twin] = Quantized(fitting, data) if fitting in QUANTIZED_TYPES else data
        tensors.hold(tensor, held[fitting, twin], "columns" if by_columns else "rows")


def matrices_read(graph: pb.GraphProto) -> Iterator[tuple[str, str, bool]]:
    """Each matmul or lookup: its operator, the matrix's name, and whether it reads that column by column."""
    nodes = [node for node in graph.node if not domain_of(node) and node.input and node.output]
    aliases = {node.output[0]: node for node in nodes if node.op_type in ("Identity", "Transpose")}
    for node in nodes:
        if node.op_type == "Gather" and integer_attribute(node, "axis") == 0:
            name, by_columns = node.input[0], False
        elif node.op_type in ("MatMul", "Gemm") and len(node.input) > 1:
            name, by_columns = node.input[1], not integer_attribute(node, "transB")
        else:
            continue
        if alias := aliases.get(name):
            swaps = alias.op_type == "Transpose" and all(list(each.ints) != [0, 1] for each in alias.attribute)
            name, by_columns = alias.input[0], by_columns != swaps
        yield node.op_type, name, by_columns


def is_large_matrix(tensor: pb.TensorProto) -> bool:
    is_matrix = tensor.data_type in QUANTIZABLE and len(tensor.dims) == 2
    return (
        is_matrix and tensor.dims[0] * tensor.dims[1] >= SMALLEST_QUANTIZED and not TensorReader.quantized_along(tensor)
    )


def _fitting(kind: Type, width: int) -> Type | None:
    """Rows are whole blocks. Where those of `kind` are too long, Q8_0's may fit."""
    return next((each for each in (kind, Type.Q8_0) if width % lib.ggml_blck_size(each) == 0), None)


def _finite_peaks(rows: np.ndarray) -> np.ndarray:
    peaks = np.maximum(rows.max(1), -rows.min(1))
    return peaks if np.isfinite(peaks).all() else _finite_peaks(np.where(np.isfinite(rows), rows, 0))


def _encoded(rows: np.ndarray, kind: Type, name: str) -> np.ndarray:
    try:
        if kind in QUANTIZED_TYPES:
            return quantize(rows, kind).data
        with np.errstate(over="raise"):
            return rows.astype(dtype_of(kind))
    except (InvalidArgument, FloatingPointError) as error:
        raise InvalidArgument(f"initializer {name!r} cannot be stored as {kind.name}: {error}") from error
