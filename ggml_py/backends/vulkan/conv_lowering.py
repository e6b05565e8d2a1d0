"""The kernels, and their operands, for convolutions."""

import functools
import itertools

from ggml_py.backends.vulkan import depthwise, pointwise, tiled_matmul
from ggml_py.backends.vulkan.epilogue import Epilogue, Term, viewed_terms
from ggml_py.backends.vulkan.kernel import THREADS
from ggml_py.backends.vulkan.lowering import GpuLowering
from ggml_py.backends.vulkan.matmul_lowering import multiply, second_operand, thin_matmul
from ggml_py.backends.vulkan.pointwise import Windows
from ggml_py.backends.vulkan.prologues import is_one_pixel, is_tiled_conv
from ggml_py.backends.vulkan.tiles import Matrix, Patches
from ggml_py.compiler.views import View, channels_last, new_view, reshaped
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import ceil_div, divides, hint, product, same

_FEWEST_PIXELS = 1 << 10  # for phases, which have more weights to read


def conv(on: GpuLowering, node: Node) -> None:
    x, w = node.inputs
    windows = Windows(tuple(map(int, w.shape[2:])), *(node.attrs[name] for name in Windows._fields[1:]))
    if is_one_pixel(node):
        return _one_pixel(on, node)
    if not is_tiled_conv(node):
        return _thin_conv(on, node, _with_channels_last(on, on.view(x)), windows)
    epilogue = on.epilogue(channels_last(node.ndim))
    if small := _doubled_image(on, node, windows):
        return _in_phases(on, node, epilogue, _with_channels_last(on, on.view(small)))
    signal, prologue = _with_root(on.terms_of(group)) if (group := on.prologue_of(x)) else (on.view(x), ())
    _tiled(on, node, epilogue, _with_channels_last(on, signal), w, windows, prologue)


def _with_channels_last(on: GpuLowering, signal: View) -> View:
    if not divides(4, signal.shape[1]) or same(signal.strides[1], 1):
        return signal
    on.copy(signal, copy := new_view(signal.dtype, signal.shape, channels_last(signal.ndim)))
    return copy


def _with_root(terms: tuple[Term, ...]) -> tuple[View, tuple[Term, ...]]:
    """The largest of their loads, and the terms with that as their root."""
    loads = [term for term in terms if term.op == "load"]
    main = max(loads, key=lambda term: sum(not same(stride, 0) for stride in term.detail.strides))
    return main.detail, tuple(Term("root", term.dtype) if term is main else term for term in terms)


def _one_pixel(on: GpuLowering, node: Node) -> None:
    def as_matrix(view: View) -> View:
        return view._replace(shape=view.shape[:2], strides=view.strides[:2])

    x, w = (as_matrix(on.view(each)) for each in node.inputs)
    thin_matmul(on, on.epilogue().viewed(as_matrix), x, w)


def _thin_conv(on: GpuLowering, node: Node, signal: View, windows: Windows) -> None:
    w, groups, epilogue = node.inputs[1], node.attrs["groups"], on.epilogue(channels_last(node.ndim))
    filters, channels = map(int, w.shape[:2])
    taps = ops.reshape(ops.transpose(w, (*range(2, w.ndim), 0, 1)), (product(windows.window), filters, channels))
    weights, is_depthwise = on.weights(taps) if w.is_constant else on.view(taps), filters == groups and channels == 1
    has_lanes = is_depthwise and node.dtype == FLOAT32 and epilogue.lanes(1) >= depthwise.LANES
    if has_lanes and (pixels := depthwise.pixels_for(node.shape, windows, on.limits)) > 1:
        count = ceil_div(product(depthwise.grid_of(node.shape, pixels)), THREADS)
        return on.launch(
            depthwise.depthwise, epilogue, count, signal, reshaped(weights, taps.shape[:2]), windows, pixels
        )
    on.pointwise(epilogue, pointwise.thin_conv, signal, weights, groups, windows, lane_axes=(1,) * is_depthwise)


def _tiled(
    on: GpuLowering,
    node: Node,
    epilogue: Epilogue,
    signal: View,
    w: Node,
    windows: Windows,
    prologue: tuple[Term, ...] = (),
) -> None:
    groups, spatial = node.attrs["groups"], range(3, node.ndim + 1)
    rows = ops.reshape(
        ops.transpose(w, channels_last(w.ndim)), (groups, int(w.shape[0]) // groups, int(product(w.shape[1:])))
    )

    def arranged(view: View) -> View:
        return _grouped(view, groups).transpose((1, 0, *spatial, 2))

    patches = Patches(arranged(signal), windows, epilogue.out.shape[2:], viewed_terms(prologue, arranged))
    epilogue, axes = (
        epilogue.viewed(lambda view: _grouped(view, groups)),
        tiled_matmul.Axes((), (1,), (0, *spatial), (2,)),
    )
    multiply(on, node, epilogue, axes, patches, Matrix(second_operand(on, node, rows), 1), rows)


def _grouped(view: View, groups: int) -> View:
    """[batch, channels, ...] as [batch, groups, channels of a group, ...]."""
    stride, each = view.strides[1], view.shape[1] // groups
    strides = (view.strides[0], stride * each if groups > 1 else 0, stride, *view.strides[2:])
    return view._replace(shape=(view.shape[0], groups, each, *view.shape[2:]), strides=strides)


def _doubled_image(on: GpuLowering, node: Node, windows: Windows) -> Node | None:
    """Of a 3 × 3 convolution that keeps its size: the image whose pixels it reads twice across and twice down."""
    x, w = node.inputs
    is_plain = windows[:3] == ((3, 3), (1, 1), (1, 1)) and all(same(pad, 1) for pair in windows.pads for pad in pair)
    if not (is_plain and w.is_constant and x.op == "reshape" and x.inputs[0].op == "broadcast"):
        return None
    (copies,), (spread,) = x.inputs, x.inputs[0].inputs
    if spread.op != "reshape" or (image := spread.inputs[0]).ndim != 4 or on.arithmetic_of(node) == "plain":
        return None
    batch, channels, height, width = image.shape
    shapes = *((batch, channels, height, n, width, n) for n in (1, 2)), (batch, channels, 2 * height, 2 * width)
    is_doubled = all(ops.same_shape(each.shape, shape) for each, shape in zip((spread, copies, x), shapes))
    return image if is_doubled and hint(batch * height * width) >= _FEWEST_PIXELS else None


def _in_phases(on: GpuLowering, node: Node, epilogue: Epilogue, image: View) -> None:
    """Nine taps fall on only four of the small image's pixels, in a way that depends on the result's parities."""
    shape = (*node.shape[:2], *image.shape[2:])
    for phase in itertools.product(range(2), repeat=2):
        w = node.inputs[1]
        for axis, parity in enumerate(phase, 2):
            first, middle, last = (ops.slice_axis(w, axis, tap, 1) for tap in range(3))
            both = ops.elementwise("add", middle, first if parity else last)
            w = ops.concat([both, last] if parity else [first, both], axis)
        windows = Windows((2, 2), (1, 1), (1, 1), tuple((1 - parity, parity) for parity in phase))
        part = epilogue.viewed(functools.partial(View.slice, starts=(0, 0, *phase), steps=(1, 1, 2, 2), shape=shape))
        on.multiply_adds = 4 * product(shape) * w.shape[1]
        _tiled(on, node, part, image, w, windows)


RULES = (conv,)
