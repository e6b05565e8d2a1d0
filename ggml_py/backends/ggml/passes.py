"""Rewrites into what ggml's CPU operators can do."""

import functools

import numpy as np

from ggml_py.backends.ggml import experts, integers
from ggml_py.backends.ggml.attention import causal_attention, half_cache
from ggml_py.backends.ggml.blocks import ggml_blocks
from ggml_py.backends.ggml.linear_attention import one_token
from ggml_py.backends.numpy.byte_range import byte_range
from ggml_py.backends.onednn.library import Library
from ggml_py.compiler.expansions import in_query_blocks, unfused_attention, unfused_rotary
from ggml_py.compiler.modes import Mode
from ggml_py.compiler.passes import Pass
from ggml_py.compiler.rewriting import either_order
from ggml_py.compiler.simplify import unwidened
from ggml_py.ir import ops
from ggml_py.ir.node import Node, emit
from ggml_py.ir.sizes import same


def rotary(node: Node) -> Node:
    """In three steps, if the pairs are a row's two halves. The tables are the same nodes for every layer."""
    (x, cos, sin), pairs, last = node.inputs, node.attrs["pairs"], node.ndim - 1
    if node.attrs["interleaved"] or not same(x.shape[-1], 2 * pairs):
        return unfused_rotary(node)

    def halves(table: Node) -> list[Node]:
        starts = (0, 0) if table.shape[-1] == pairs else (0, pairs)
        return [ops.slice_axis(table, table.ndim - 1, start, pairs) for start in starts]

    first, second = halves(sin)
    tables = (
        ops.concat(halves(cos), cos.ndim - 1),
        ops.concat([second, ops.elementwise("negative", first)], sin.ndim - 1),
    )
    shape = (*x.shape[:-1], 2, pairs)
    straight, crossed = (ops.reshape(ops.elementwise("multiply", x, table), shape) for table in tables)
    swapped = ops.slice_(crossed, (*[0] * last, 1, 0), (*[1] * last, -1, 1), shape)
    return ops.reshape(ops.elementwise("add", straight, swapped), x.shape)


def expand(node: Node, *, has_onednn: bool) -> Node | None:
    if node.op == "rotary":
        return rotary(node)
    if node.op == "linear_attention" and same(node.inputs[0].shape[1], 1):
        return one_token(node)
    if node.op == "expert_matmul" and node.dtype == ops.FLOAT32:
        return experts.for_ggml(node)
    if node.op == "causal_attention":
        return causal_attention(node, has_onednn=has_onednn)
    if node.op == "attention" and node.ndim > 5:
        return in_query_blocks(node, unfused_attention)
    return in_query_blocks(node, lambda block: block) if node.op == "attention" and not has_onednn else None


def residual_before_reshape(node: Node) -> Node | None:
    """Exporters flatten the rows around a Gemm. A residual that is added to them flat can join the matmul."""
    for moved, residual in either_order(node, "add"):
        if moved.op == "reshape" and ops.same_shape(moved.shape, residual.shape) and not residual.is_constant:
            flat = moved.inputs[0]
            has_matmul = any(each.op == "matmul" for each in (flat, *flat.inputs * (flat.op == "add")))
            if has_matmul and flat.ndim == 2 and node.ndim > 2 and same(flat.shape[-1], node.shape[-1]):
                return ops.reshape(ops.elementwise("add", flat, ops.reshape(residual, flat.shape)), node.shape)
    return None


def unrounded(node: Node) -> Node | None:
    """ggml computes in float32, so a detour through float16 only costs two steps."""
    return (
        node.inputs[0].inputs[0]
        if node.op == "cast" and node.dtype == ops.FLOAT32 and "optional" in node.inputs[0].attrs
        else None
    )


def half_weights(node: Node) -> Node | None:
    """A float16 matrix is widened as it is read, and so takes half the memory and half the time."""
    if node.op != "matmul" or not (weights := node.inputs[1]).is_constant or weights.ndim != 2:
        return None
    stored = unwidened(weights)
    return emit("matmul", [node.inputs[0], stored], node.shape, node.dtype) if stored.dtype == np.float16 else None


def largest_byte_weight(library: Library) -> int:
    """That oneDNN's matmuls of bytes can take. Without VNNI, pairs are added in 16 bits."""
    return 128 if library.has_vnni else 64


def weight_passes(mode: Mode, library: Library | None) -> list[Pass]:
    rule = functools.partial(ggml_blocks, mode=mode, library=library)
    rounds_to_bfloat16 = mode == Mode.HALF and library and library.has_bfloat16  # and so packs a copy as small
    return [
        Pass("unrounded", unrounded),
        Pass("ggml_blocks", rule),
        *(
            [Pass("float_sums", functools.partial(integers.float_sums, largest_byte_weight(library)))]
            if library
            else ()
        ),
        *(() if rounds_to_bfloat16 else [Pass("half_weights", half_weights)]),
    ]


def passes_for(largest_weight: int | None) -> list[Pass]:
    """`largest_weight` is what oneDNN's matmuls of bytes can take, or None without oneDNN."""
    for_onednn = [
        Pass("half_cache", half_cache),
        Pass("byte_matmul", functools.partial(integers.byte_matmul, largest_weight or 0)),
        Pass("qdq_matmul", functools.partial(integers.qdq_matmul, largest_weight or 0)),
    ]
    return [
        Pass("expand", functools.partial(expand, has_onednn=bool(largest_weight))),
        *(for_onednn if largest_weight else ()),
        Pass("byte_range", byte_range),
        Pass("integer_matmul", integers.integer_matmul),
        Pass("skip_integers", integers.skip_integers),
        Pass("centred_in_floats", integers.centred_in_floats),
        Pass("residual_before_reshape", residual_before_reshape),
    ]


OPTIONAL = (
    "unrounded",
    "ggml_blocks",
    "float_sums",
    "half_weights",
    *(each.name for each in passes_for(64) if each.name != "expand"),
)
