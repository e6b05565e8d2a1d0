"""Rewrites into what ggml's CPU operators can do."""

import functools

from ggml_py.backends.ggml import integers
from ggml_py.backends.onednn.library import Library
from ggml_py.compiler.patterns import unfused_attention
from ggml_py.compiler.rewriting import Rule, either_order
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.sizes import same


def attention(node: Node) -> Node | None:
    return unfused_attention(node) if node.op == "attention" and node.ndim > 5 else None


def residual_before_reshape(node: Node) -> Node | None:
    """Exporters flatten the rows around a Gemm. A residual that is added to them flat can join the product."""
    for moved, residual in either_order(node, "add"):
        if moved.op == "reshape" and ops.same_shape(moved.shape, residual.shape) and not residual.is_constant:
            flat = moved.inputs[0]
            has_product = any(each.op == "matmul" for each in (flat, *flat.inputs * (flat.op == "add")))
            if has_product and flat.ndim == 2 and node.ndim > 2 and same(flat.shape[-1], node.shape[-1]):
                return ops.reshape(ops.elementwise("add", flat, ops.reshape(residual, flat.shape)), node.shape)
    return None


def rules_for(onednn: Library | None) -> list[Rule]:
    largest = 128 if onednn and onednn.has_vnni else 64  # without VNNI, pairs of products are added in 16 bits
    of_bytes = [functools.partial(rule, largest) for rule in (integers.byte_product, integers.dequantized_product)]
    in_floats = [integers.integer_product, integers.skip_integers, integers.centred_in_floats]
    return [attention, *(of_bytes if onednn else ()), *in_floats, residual_before_reshape]
