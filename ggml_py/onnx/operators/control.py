"""Branches and loops."""

from ggml_py.array import Array
from ggml_py.onnx.graph import Graph
from ggml_py.onnx.interpreter import Inline
from ggml_py.onnx.registry import operator


@operator("If")
def if_(condition: Array, *, then_branch: Graph, else_branch: Graph) -> Inline:
    return Inline(then_branch if condition else else_branch)
