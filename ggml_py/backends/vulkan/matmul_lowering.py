"""The kernels, and their operands, for matmuls, convolutions and attention."""

from ggml_py.backends.vulkan import pointwise, row_reductions, tiled_matmul
from ggml_py.backends.vulkan.attention import attend
from ggml_py.backends.vulkan.epilogue import Epilogue
from ggml_py.backends.vulkan.lowering import GpuLowering
from ggml_py.backends.vulkan.passes import flash_blocks
from ggml_py.backends.vulkan.quantized_lowering import lower_quantized
from ggml_py.backends.vulkan.repair import weight_scales
from ggml_py.backends.vulkan.samples import sample_of
from ggml_py.backends.vulkan.storage import FLOAT16
from ggml_py.backends.vulkan.tiles import Matrix, Patches, Source
from ggml_py.backends.vulkan.tilings import MOST_THIN_ROWS, arithmetic_for, choose_tiling
from ggml_py.compiler.quantized import quantized_weights_of
from ggml_py.compiler.views import View, channels_last, new_view
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import ceil_div, divides, hint, product, same

_SMALLEST_WEIGHTS = 2.0**-12  # that float16 can carry
_FEWEST_TERMS = 24  # weights other than 0 in a row
_SMALLEST_TILED = 1 << 14  # multiply-adds


def _second_operand(on: GpuLowering, node: Node, arranged: Node) -> View:
    """Weights are stored as arranged."""
    if not arranged.is_constant:
        return on.view(arranged)
    is_half_precision = on.arithmetic_of(node) == "half" and sample_of(arranged).magnitude > _SMALLEST_WEIGHTS
    return on.weights(ops.cast(arranged, FLOAT16) if is_half_precision else arranged)


def matmul(on: GpuLowering, node: Node) -> None:
    if quantized_weights_of(node):
        return lower_quantized(on, node)
    arranged = ops.swap_last_axes(node.inputs[1])
    a, b = on.view(node.inputs[0]), _second_operand(on, node, arranged)
    a, b = (each.broadcast((*node.shape[:-2], *each.shape[-2:])) for each in (a, b))
    rank = node.ndim - 2
    while rank and same(b.strides[rank - 1], 0):  # batches that share `b` are more rows
        rank -= 1
    if product(node.shape[rank:-1]) <= MOST_THIN_ROWS or node.size * a.shape[-1] < _SMALLEST_TILED:
        return _thin_matmul(on, node, a, b)
    b = b._replace(shape=b.shape[:rank] + b.shape[-2:], strides=b.strides[:rank] + b.strides[-2:])
    axes = tiled_matmul.Axes((), tuple(range(rank)), tuple(range(rank, node.ndim - 1)), (node.ndim - 1,))
    _multiply(on, node, on.epilogue(), axes, Matrix(a, rank), Matrix(b, rank), arranged)


def _thin_matmul(on: GpuLowering, node: Node, a: View, b: View) -> None:
    shape = (*node.shape, a.shape[-1])
    a = a._replace(shape=shape, strides=(*a.strides[:-1], 0, a.strides[-1]))
    b = b._replace(shape=shape, strides=(*b.strides[:-2], 0, *b.strides[-2:]))
    plan = row_reductions.RowReduction.choose([a, b], [node.ndim], on.limits)
    may_overflow = FLOAT16 in (a.dtype, b.dtype)
    operands = (plan, "sum", a, b)
    on.launch(
        row_reductions.reduce, on.epilogue(), plan.groups(a), *operands, what="thin matmul", may_overflow=may_overflow
    )


def attention(on: GpuLowering, node: Node) -> None:
    blocks, batch = flash_blocks(node, on.arithmetic_of(node), on.limits), node.shape[:-2]
    assert blocks
    q, k, v = (each.broadcast((*batch, each.shape[-2], int(each.shape[-1]))) for each in map(on.view, node.inputs[:3]))
    mask = on.view(node.inputs[3]).broadcast((*node.shape[:-1], k.shape[-2])) if len(node.inputs) > 3 else None
    groups = product(batch) * ceil_div(node.shape[-2], blocks.queries)
    operands = (blocks, q, k, v, mask, node.attrs["scale"], node.attrs["zero_nan"])
    on.launch(
        attend,
        on.epilogue(),
        groups,
        *operands,
        may_overflow=True,
        matrices=True,
        what=f"attention {blocks.arithmetic}",
    )


def conv(on: GpuLowering, node: Node) -> None:
    x, w = node.inputs
    groups, (filters, channels, *window) = node.attrs["groups"], map(int, w.shape)
    windows = pointwise.Windows(tuple(window), *(node.attrs[name] for name in pointwise.Windows._fields[1:]))
    last, signal = channels_last(node.ndim), on.view(x)
    if divides(4, x.shape[1]) and not same(signal.strides[1], 1):
        signal, scattered = new_view(on.storage(x), x.shape, last), signal
        on.copy(scattered, signal)
    if filters // groups < 4:
        taps = ops.reshape(ops.transpose(w, (*range(2, w.ndim), 0, 1)), (product(window), filters, channels))
        weights = on.weights(taps) if w.is_constant else on.view(taps)
        lane_axes = (1,) if filters == groups and channels == 1 else ()
        return on.pointwise(
            on.epilogue(last), pointwise.thin_conv, signal, weights, groups, windows, lane_axes=lane_axes
        )
    rows = ops.reshape(ops.transpose(w, last), (groups, filters // groups, product(window) * channels))
    spatial = range(3, node.ndim + 1)
    patches = Patches(_grouped(signal, groups).transpose((1, 0, *spatial, 2)), windows, node.shape[2:])
    epilogue = on.epilogue(last).viewed(lambda view: _grouped(view, groups))
    axes = tiled_matmul.Axes((), (1,), (0, *spatial), (2,))
    _multiply(on, node, epilogue, axes, patches, Matrix(_second_operand(on, node, rows), 1), rows)


def _grouped(view: View, groups: int) -> View:
    """[batch, channels, ...] as [batch, groups, channels of a group, ...]."""
    stride, each = view.strides[1], view.shape[1] // groups
    strides = (view.strides[0], stride * each if groups > 1 else 0, stride, *view.strides[2:])
    return view._replace(shape=(view.shape[0], groups, each, *view.shape[2:]), strides=strides)


def _scaled(on: GpuLowering, b: Matrix, weights: Node, addend: View | None, axes: tiled_matmul.Axes) -> Matrix:
    """`b`, a dense view of `weights`, with its rows' scales and biases."""
    shape = b.view.shape
    scales = on.weights(ops.host(weight_scales, [weights], (*weights.shape[:-1], 1), FLOAT32, (), False))
    strides = (stride // shape[-1] for stride in b.view.strides[:-1])
    b = b._replace(scales=scales._replace(shape=shape, strides=(*strides, 0)))
    if addend is None or not all(same(addend.strides[axis], 0) for axis in axes.rows):
        return b
    strides = (addend.strides[axis] for axis in axes.batch + axes.columns)
    return b._replace(biases=addend._replace(shape=shape, strides=(*strides, 0)))


def _multiply(
    on: GpuLowering, node: Node, epilogue: Epilogue, axes: tiled_matmul.Axes, a: Source, b: Matrix, arranged: Node
) -> None:
    """`b` is a view of `arranged`."""
    out, wanted = epilogue.out, on.arithmetic_of(node)
    if wanted != "plain" and arranged.is_constant:
        magnitude, density = sample_of(arranged)
        if magnitude <= _SMALLEST_WEIGHTS:
            wanted = "split"
        # Many sums of a permutation or a filter bank are tiny or 0. Each would have to be repaired.
        is_sparse = density < 0.5 and density * hint(b.depth) < _FEWEST_TERMS and not epilogue.addend
        if wanted == "split" and is_sparse:
            wanted = "plain"
    arithmetic = arithmetic_for(wanted, on.limits, out.size * a.depth)
    if arithmetic == "split" and arranged.is_constant and b.along_depth:
        b = _scaled(on, b, arranged, epilogue.addend, axes)
    batch = product(out.shape[axis] for axis in axes.batch)
    tiling = choose_tiling(arithmetic, on.limits, batch, a.rows, b.rows, a.depth)
    first = epilogue
    if tiling.split_k > 1:
        partial_sums = new_view(node.dtype, (tiling.split_k, *out.shape), (0, *(axis + 1 for axis in out.order)))
        first = Epilogue.storing(partial_sums, node.dtype)
        axes = tiled_matmul.Axes((0,), *(tuple(axis + 1 for axis in each) for each in axes[1:]))
    on.launch(
        tiled_matmul.multiply,
        first,
        tiling.groups(batch, a.rows, b.rows),
        axes,
        tiling,
        a,
        b,
        may_overflow=tiled_matmul.may_overflow(arithmetic, a, b),
        matrices=arithmetic != "plain",
        what=f"{node.op} {arithmetic} {tiling.rows}x{tiling.columns}",
    )
    if tiling.split_k > 1:
        on.pointwise(epilogue, pointwise.combine_parts, partial_sums, "sum")


RULES = (matmul, attention, conv)
