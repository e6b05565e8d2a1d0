"""Rewrites into what ggml's CPU operators can do."""

import functools

from ggml_py.backends.ggml import integers
from ggml_py.backends.numpy.byte_range import byte_range
from ggml_py.compiler.expansions import masked_attention, unfused_attention, unfused_rotary
from ggml_py.compiler.passes import Pass
from ggml_py.compiler.rewriting import either_order
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.sizes import same


def expand(node: Node) -> Node | None:
    if node.op == "rotary":
        return unfused_rotary(node)
    if node.op == "causal_attention":
        return masked_attention(node)
    return unfused_attention(node) if node.op == "attention" and node.ndim > 5 else None


def residual_before_reshape(node: Node) -> Node | None:
    """Exporters flatten the rows around a Gemm. A residual that is added to them flat can join the matmul."""
    for moved, residual in either_order(node, "add"):
        if moved.op == "reshape" and ops.same_shape(moved.shape, residual.shape) and not residual.is_constant:
            flat = moved.inputs[0]
            has_matmul = any(each.op == "matmul" for each in (flat, *flat.inputs * (flat.op == "add")))
            if has_matmul and flat.ndim == 2 and node.ndim > 2 and same(flat.shape[-1], node.shape[-1]):
                return ops.reshape(ops.elementwise("add", flat, ops.reshape(residual, flat.shape)), node.shape)
    return None


def passes_for(largest_weight: int | None) -> list[Pass]:
    """`largest_weight` is what oneDNN's matmuls of bytes can take, if there are any."""
    of_bytes = [
        Pass("byte_matmul", functools.partial(integers.byte_matmul, largest_weight or 0)),
        Pass("qdq_matmul", functools.partial(integers.qdq_matmul, largest_weight or 0)),
    ]
    return [
        Pass("expand", expand),
        *(of_bytes if largest_weight else ()),
        Pass("byte_range", byte_range),
        Pass("integer_matmul", integers.integer_matmul),
        Pass("skip_integers", integers.skip_integers),
        Pass("centred_in_floats", integers.centred_in_floats),
        Pass("residual_before_reshape", residual_before_reshape),
    ]


OPTIONAL = tuple(each.name for each in passes_for(64) if each.name != "expand")
