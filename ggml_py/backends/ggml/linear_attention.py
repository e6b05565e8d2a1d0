"""Linear attention on the CPU: one token in elementary steps, and a prompt in ggml's gated delta rule."""

import math

from ggml_py.backends.ggml.kernels import Operator, add_operator
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.views import dense_strides, new_view
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import same


def one_token(node: Node) -> Node:
    """ggml keeps a state transposed, and turning it there and back takes longer than a step."""
    q, k, v, decay, beta, state = node.inputs
    heads = state.shape[:2]

    def as_rows(x: Node) -> Node:
        return ops.reshape(x, (*heads, x.shape[3] if x is q else 1, x.shape[-1]))

    state = ops.elementwise("multiply", state, ops.swap_last_axes(as_rows(ops.elementwise("exp", decay))))
    update = as_rows(v)
    if node.attrs["retrieves"]:
        update = ops.elementwise("subtract", update, ops.matmul(as_rows(k), state))
    update = ops.elementwise("multiply", update, as_rows(beta))
    state = ops.elementwise("add", state, ops.matmul(ops.swap_last_axes(as_rows(k)), update))
    return ops.concat([ops.reshape(each, (each.size,)) for each in (ops.matmul(as_rows(q), state), state)], 0)


def add_delta_rule(on: Lowering, node: Node) -> bool:
    """Whether ggml has it."""
    q, k, v, *_ = node.inputs
    if not (node.attrs["retrieves"] and same(q.shape[3], 1) and k.shape[-1] == v.shape[-1]):
        return False
    queries, *others, state = map(on.view, node.inputs)
    queries = on.dense(queries)._replace(shape=k.shape, strides=dense_strides(k.shape))
    both, out = new_view(FLOAT32, node.shape), on.output(node)
    reads = [queries, *map(on.dense, (*others, state.swap_last_axes()))]
    add_operator(on, Operator("gated_delta_net_ext", (None, None, None, None, False)), reads, both)
    y, ours = (each.slice_axis(0, 0, v.size) for each in (both, out))
    add_operator(on, Operator("scale", (math.sqrt(int(k.shape[-1])),)), [y], ours)  # which it has divided by
    turned, last = (
        each._replace(shape=state.shape, strides=dense_strides(state.shape), offset=each.offset + v.size)
        for each in (both, out)
    )
    on.copy(turned.swap_last_axes(), last)
    return True
