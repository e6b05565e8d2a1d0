"""Products with, and lookups in, weights of a narrow type: ggml's own operators, and then the fused formula."""

from ggml_py.plan.gpu import pointwise
from ggml_py.plan.gpu.lowering import GpuLowering
from ggml_py.plan.quantized import add_narrow_step
from ggml_py.plan.simplify import FLOAT32
from ggml_py.plan.views import new_view
from ggml_py.trace.node import Node
from ggml_py.trace.sizes import same


def narrow(on: GpuLowering, node: Node) -> None:
    formula = on.formula()
    out = formula.out
    is_whole = out.dtype == FLOAT32 and same(out.offset, 0) and out.is_dense()
    result = out if is_whole and len(formula.terms) == 1 else new_view(FLOAT32, node.shape)
    add_narrow_step(on, node, result)
    if result is not out:
        on.pointwise(formula, pointwise.combine_parts, result.broadcast((1, *node.shape)), "sum")
