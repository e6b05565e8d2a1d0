"""Pools over images with their channels last."""

import math

import numpy as np

from ggml_py.backends.ggml.integers import widens_bytes
from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.layouts import dense_layout
from ggml_py.backends.onednn.primitive_lowering import PrimitiveLowering
from ggml_py.backends.onednn.primitives import Descriptor
from ggml_py.compiler.rewriting import scalar_value, unmoved
from ggml_py.compiler.views import channels_last
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import product

_LARGEST_WINDOW = 256  # the kernel is unrolled, and sums in float32
_LARGEST_SCALE = 2.0**32


def pool(on: PrimitiveLowering, node: Node) -> bool:
    """oneDNN's maximum loses NaN, and starts from the lowest finite number."""
    (x,), window, pads = node.inputs, node.attrs["window"], node.attrs["pads"]
    is_max, order, source = node.attrs["kind"] == "max", channels_last(node.ndim), on.view(x)
    if not _always_covers(node) or product(window) > _LARGEST_WINDOW or node.ndim > 5:
        return False
    if (is_max and not (on.takes_risks and _is_bounded_below(x))) or not source.is_dense(order):
        return False
    layouts = (dense_layout(FLOAT32, each.shape, order) for each in (x, node))
    geometry = node.attrs["strides"], window, (0,) * len(window), *zip(*pads)
    arguments = dnnl.INFERENCE, dnnl.MAX_POOL if is_max else dnnl.MEAN_POOL, *layouts, *geometry
    post_ops = () if is_max else (("linear", float(product(window)), -0.0),)
    descriptor = Descriptor("pooling_forward", arguments, (dnnl.DST, dnnl.SRC), post_ops)
    return on.run("pool", descriptor, [source], on.output(node, order), risky=is_max)


def _is_bounded_below(node: Node) -> bool:
    """Whether it is never -inf."""
    while (node := unmoved(node)).op == "pool" and node.attrs["kind"] == "max" and _always_covers(node):
        node = node.inputs[0]
    if node.op == "multiply" and abs(scalar_value(node.inputs[1]) or math.inf) < _LARGEST_SCALE:  # dequantised bytes
        levels, *zero = node.inputs[0].inputs if node.inputs[0].op == "subtract" else (node.inputs[0],)
        return widens_bytes(levels) and all(abs(scalar_value(each) or math.inf) < _LARGEST_SCALE for each in zero)
    if node.op == "maximum":
        return any(each.value is not None and np.isfinite(each.value).all() for each in node.inputs)
    return node.op in ("silu", "gelu", "gelu_tanh", "sigmoid", "tanh", "abs")


def _always_covers(pool: Node) -> bool:
    """Whether each window holds an element, and not only padding."""
    window, dilations, pads = (pool.attrs[name] for name in ("window", "dilations", "pads"))
    return max(dilations) == 1 and all(
        isinstance(pad, int) and pad < side for side, pair in zip(window, pads) for pad in pair
    )
