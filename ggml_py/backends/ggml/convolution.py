"""Convolutions on ggml's own operators, for where oneDNN is absent or the weights are computed."""

from collections.abc import Sequence

from ggml_py.backends.ggml.kernels import ChannelsLastDepthwise, add_operator
from ggml_py.backends.ggml.operator_lowering import OperatorLowering
from ggml_py.compiler.views import View, channels_last, new_view, reshaped
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import Dim, Size, divides, product, same

_VECTOR = 8  # ggml's tiled matmul needs a depth that is a multiple of this


def _arranged(on: OperatorLowering, w: Node, axes: tuple[int, ...]) -> View:
    """Transposed and dense. A constant is stored so."""
    return on.weights(ops.transpose(w, axes)) if w.is_constant else on.dense(on.view(w).transpose(axes))


def _padded(on: OperatorLowering, x: View, pads: ops.Pads) -> View:
    starts = (0, 0, *(before for before, _ in pads))
    shape = (*x.shape[:2], *(size + sum(pad) for size, pad in zip(x.shape[2:], pads)))
    if ops.same_shape(shape, x.shape):
        return x
    whole = new_view(FLOAT32, shape, x.order)
    on.fill_with_zeros(whole)
    on.copy(x, whole.slice(starts, (1,) * x.ndim, x.shape))
    return whole


def _unfolded(on: OperatorLowering, node: Node) -> bool:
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
    return on.ggml("mul_mat", reads, reshaped(out, (rows, w.shape[0])))


def as_image(view: View) -> View:
    """A signal becomes an image of one row."""
    return reshaped(view, (*view.shape[:2], *(1,) * (4 - view.ndim), *view.shape[2:]))


def innermost_first(*lists: tuple[Sequence[Dim], int]) -> list[Dim]:
    """Each list of a value for each axis, as ggml takes them. With each comes the value for a signal's missing axis."""
    return [n for values, absent in lists for n in (*values[::-1], absent)[: max(2, len(values))]]


def can_pad(pads: Sequence[tuple[Dim, Dim]]) -> bool:
    """ggml pads both ends of an axis alike, by a fixed amount."""
    return all(same(before, after) and not isinstance(before, Size) for before, after in pads)


def _signal_and_geometry(on: OperatorLowering, node: Node) -> tuple[View, list[Dim]]:
    """Strides, pads and dilations, as ggml lists them. It pads both ends alike, so others are padded beforehand."""
    signal, pads = on.view(node.inputs[0]), node.attrs["pads"]
    if not can_pad(pads):
        signal, pads = _padded(on, signal, pads), [(0, 0)] * len(pads)
    lists = (node.attrs["strides"], 1), ([pad for pad, _ in pads], 0), (node.attrs["dilations"], 1)
    return signal, innermost_first(*lists)


def _is_depthwise(node: Node) -> bool:
    return node.ndim <= 4 and node.inputs[1].shape[:2] == (node.attrs["groups"], 1)


def convolve_on_cpu(on: OperatorLowering, node: Node) -> bool:
    x, w = node.inputs
    if node.attrs["groups"] == 1 and (node.ndim > 4 or divides(_VECTOR, w.shape[1])):
        return _unfolded(on, node)
    if node.ndim > 4:
        return False
    # ggml tells that channels are last by the strides, which axes of length 1 would leave in doubt.
    if _is_depthwise(node) and w.is_constant and node.ndim == 4 and all(n > 1 for n in (*x.shape[1:], *w.shape[2:])):
        signal, geometry = _signal_and_geometry(on, node)
        taps = _arranged(on, w, (1, 2, 3, 0))
        reads = [taps.transpose((3, 0, 1, 2)), on.dense(signal, channels_last(4))]
        out = on.output(node, channels_last(4))
        add_operator(on, ChannelsLastDepthwise("conv_2d_dw_direct", tuple(geometry)), reads, out)
        return True
    return convolve_directly(on, node)


def convolve_directly(on: OperatorLowering, node: Node) -> bool:
    """Over at most three axes, with channels first."""
    w, groups = node.inputs[1], node.attrs["groups"]
    signal, geometry = _signal_and_geometry(on, node)
    signal, kernel, out = map(as_image, (on.dense(signal), _arranged(on, w, tuple(range(w.ndim))), on.output(node)))
    if _is_depthwise(node):
        return on.ggml("conv_2d_dw_direct", [kernel, signal], out, *geometry)
    filters, channels = w.shape[0] // groups, w.shape[1]
    for group in range(groups):
        part = out if groups == 1 else new_view(FLOAT32, (out.shape[0], filters, *out.shape[2:]))
        reads = [
            kernel.slice_axis(0, group * filters, filters),
            on.dense(signal.slice_axis(1, group * channels, channels)),
        ]
        if node.ndim == 5:
            *reads, volumes = (reshaped(each, (product(each.shape[:2]), *each.shape[2:])) for each in (*reads, part))
            on.ggml("conv_3d_direct", reads, volumes, *geometry, int(channels), int(out.shape[0]), int(filters))
        else:
            on.ggml("conv_2d_direct", reads, part, *geometry)
        if part is not out:
            on.copy(part, out.slice_axis(1, group * filters, filters))
    return True
