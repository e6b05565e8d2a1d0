"""Convolutions on ggml's own operators, for where oneDNN is absent or the weights are computed."""

from ggml_py.backends.calls import add_zeroing
from ggml_py.backends.ggml.kernels import ChannelsLastDepthwise, Operator, add_operator
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.views import View, channels_last, new_view, reshaped
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import Size, divides, product, same

_VECTOR = 8  # ggml's tiled matmul needs a depth that is a multiple of this


def _arranged(on: Lowering, w: Node, axes: tuple[int, ...]) -> View:
    """Transposed and dense. A constant is stored so."""
    return on.weights(ops.transpose(w, axes)) if w.is_constant else on.dense(on.view(w).transpose(axes))


def _padded(on: Lowering, x: View, pads: ops.Pads) -> View:
    starts = (0, 0, *(before for before, _ in pads))
    shape = (*x.shape[:2], *(size + sum(pad) for size, pad in zip(x.shape[2:], pads)))
    if ops.same_shape(shape, x.shape):
        return x
    whole = new_view(FLOAT32, shape, x.order)
    add_zeroing(on, whole)
    on.copy(x, whole.slice(starts, (1,) * x.ndim, x.shape))
    return whole


def _unfolded(on: Lowering, node: Node) -> bool:
    """One matmul of patches, with channels last. ggml's own convolution gathers them an element at a time."""
    (x, w), order = node.inputs, channels_last(node.ndim)
    signal = _padded(on, on.dense(on.view(x), order), node.attrs["pads"]).transpose(order)
    first, *inner, last = signal.strides
    steps = (a * b for name in ("strides", "dilations") for a, b in zip(inner, node.attrs[name]))
    shape = (x.shape[0], *node.shape[2:], *w.shape[2:], x.shape[1])
    strides = tuple(0 if same(size, 1) else stride for size, stride in zip(shape, (first, *steps, last)))
    patches, depth = on.dense(signal._replace(shape=shape, strides=strides)), product(w.shape[1:])
    kernel = _arranged(on, w, order)
    out, rows = on.output(node, order).transpose(order), product(shape[: node.ndim - 1])
    reads = [reshaped(kernel, (w.shape[0], depth)), reshaped(patches, (rows, depth))]
    add_operator(on, Operator("mul_mat"), reads, reshaped(out, (rows, w.shape[0])))
    return True


def convolve(on: Lowering, node: Node) -> bool:
    x, w = node.inputs
    if node.attrs["groups"] == 1 and (node.ndim > 4 or divides(_VECTOR, w.shape[1])):
        return _unfolded(on, node)
    if node.ndim > 4:
        return False
    strides, dilations, pads, groups = (node.attrs[name] for name in ("strides", "dilations", "pads", "groups"))
    signal = on.view(x)
    if not all(same(before, after) and not isinstance(before, Size) for before, after in pads):
        signal, pads = _padded(on, signal, pads), [(0, 0)] * len(pads)
    is_depthwise = w.shape[1] == 1 and w.shape[0] == groups
    geometry = [
        n
        for values, absent in ((strides, 1), ([pad for pad, _ in pads], 0), (dilations, 1))
        for n in (*values[::-1], absent)[:2]
    ]
    # ggml tells that channels are last by the strides, which axes of length 1 would leave in doubt.
    if (
        is_depthwise
        and w.is_constant
        and node.ndim == 4
        and all(size > 1 for size in (*signal.shape[1:], *w.shape[2:]))
    ):
        taps = _arranged(on, w, (1, 2, 3, 0))
        reads = [taps.transpose((3, 0, 1, 2)), on.dense(signal, channels_last(4))]
        out = on.output(node, channels_last(4))
        add_operator(on, ChannelsLastDepthwise("conv_2d_dw_direct", tuple(geometry)), reads, out)
        return True
    kernel = _arranged(on, w, tuple(range(w.ndim)))
    signal, kernel, out = (
        reshaped(each, (*each.shape[:2], *(1,) * (4 - node.ndim), *each.shape[2:]))
        for each in (on.dense(signal), kernel, on.output(node))
    )
    if is_depthwise:
        add_operator(on, Operator("conv_2d_dw_direct", tuple(geometry)), [kernel, signal], out)
        return True
    for group in range(groups):
        filters, channels = w.shape[0] // groups, w.shape[1]
        part = out if groups == 1 else new_view(FLOAT32, (out.shape[0], filters, *out.shape[2:]))
        reads = [
            kernel.slice_axis(0, group * filters, filters),
            on.dense(signal.slice_axis(1, group * channels, channels)),
        ]
        add_operator(on, Operator("conv_2d_direct", tuple(geometry)), reads, part)
        if part is not out:
            on.copy(part, out.slice_axis(1, group * filters, filters))
    return True
