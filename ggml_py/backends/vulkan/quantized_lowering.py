"""Matmuls with, and lookups in, quantised weights: ggml's own operators, and then the fused epilogue."""

from ggml_py.backends.ggml.quantized import add_quantized
from ggml_py.backends.vulkan import pointwise
from ggml_py.backends.vulkan.lowering import GpuLowering
from ggml_py.compiler.views import new_view
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import same


def lower_quantized(on: GpuLowering, node: Node) -> None:
    epilogue = on.epilogue()
    out = epilogue.out
    is_whole = out.dtype == FLOAT32 and same(out.offset, 0) and out.is_dense()
    result = out if is_whole and len(epilogue.terms) == 1 else new_view(FLOAT32, node.shape)
    add_quantized(on, node, result)
    if result is not out:
        on.pointwise(epilogue, pointwise.combine_parts, result.broadcast((1, *node.shape)), "sum")
