"""Exporters write tied weights twice: as an embedding, and transposed for the last matmul."""

import numpy as np

from ggml_py.ir.constants import ConstantPool
from ggml_py.onnx.loading.protos import pb
from ggml_py.onnx.loading.quantizing import is_large_matrix, matrices_read
from ggml_py.onnx.loading.tensors import TensorReader


def tie_weights(graph: pb.GraphProto, tensors: TensorReader) -> None:
    """Replaces each such copy by a node that transposes the embedding."""
    inputs = {each.name for each in graph.input}
    matrices = {each.name: each for each in graph.initializer if is_large_matrix(each) and each.name not in inputs}
    uses = [use for use in matrices_read(graph) if use[1] in matrices]
    tables = {tuple(matrices[name].dims): name for op, name, _ in uses if op == "Gather"}
    copies = {name: None for _, name, by_columns in uses if by_columns and name not in tables.values()}
    tied = set()
    for name in copies:
        table = tables.get(tuple(matrices[name].dims)[::-1])
        if table and _are_equal(tensors.read(matrices[table]), tensors.read(matrices[name]).T):
            graph.node.insert(0, pb.NodeProto(op_type="Transpose", input=[table], output=[name]))
            tied.add(name)
    for at in reversed([at for at, each in enumerate(graph.initializer) if each.name in tied]):
        del graph.initializer[at]


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    pool = ConstantPool()
    return pool.add(a) is pool.find(b)
