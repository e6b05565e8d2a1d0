"""The kernel, and its operands, for each primitive that is not a matmul, a convolution or attention."""

from collections.abc import Callable
from typing import Any

from ggml_py.backends.vulkan import pointwise, row_reductions
from ggml_py.backends.vulkan.block_matrices import look_up
from ggml_py.backends.vulkan.epilogue import Epilogue
from ggml_py.backends.vulkan.kernel import THREADS, is_aligned
from ggml_py.backends.vulkan.linear_attention import recur, team_size
from ggml_py.backends.vulkan.lowering import GpuLowering
from ggml_py.backends.vulkan.moments import partial_moments, parts_for, whole_moments
from ggml_py.backends.vulkan.stored_weights import as_stored, block_matrix, has_short_floats, in_blocks
from ggml_py.compiler.views import View, dense_strides, new_view, reshaped
from ggml_py.ir.node import Node
from ggml_py.ir.sizes import ceil_div, product, same

LARGEST_SEARCH = 1 << 24  # comparisons that a scatter may spend to apply repeated indices in order


def iota(on: GpuLowering, node: Node) -> None:
    on.pointwise(on.epilogue(), pointwise.iota)


def take(on: GpuLowering, node: Node) -> None:
    if in_blocks(node.inputs[0]) and node.attrs["axis"] == 0:
        ids = on.view(node.inputs[1])
        ids = ids._replace(shape=node.shape, strides=(*ids.strides, 0))
        return on.pointwise(on.epilogue(), look_up, block_matrix(on, node.inputs[0]), ids, lane_axes=())
    (source, picks), axis = node.inputs, node.attrs["axis"]
    x, indices = on.view(as_stored(source) if has_short_floats(source) else source), on.view(picks)
    before, after = x.strides[:axis], x.strides[axis + 1 :]
    table = x._replace(shape=node.shape, strides=(*before, *[0] * indices.ndim, *after))
    indices = indices._replace(shape=node.shape, strides=(*[0] * axis, *indices.strides, *[0] * len(after)))
    on.pointwise(on.epilogue(x.order if x.ndim == node.ndim else None), pointwise.take, table, indices, x.strides[axis])


def rotary(on: GpuLowering, node: Node) -> None:
    x, *tables = (view.broadcast((*node.shape[:-1], int(view.shape[-1]))) for view in map(on.view, node.inputs))
    pairs, interleaved = node.attrs["pairs"], node.attrs["interleaved"]
    lane_axes = (node.ndim - 1,) if pairs % 8 == 0 else ()
    on.pointwise(on.epilogue(), pointwise.rotary, x, *tables, pairs, interleaved, lane_axes=lane_axes)


def pad(on: GpuLowering, node: Node) -> None:
    (x, value), pads = map(on.view, node.inputs), node.attrs["pads"]
    whole = [axis for axis, padded in enumerate(pointwise.is_padded(pads)) if not padded]
    on.pointwise(on.epilogue(x.order), pointwise.pad, x, value, pads, lane_axes=whole)


def pool(on: GpuLowering, node: Node) -> None:
    x = on.view(node.inputs[0])
    windows = pointwise.Windows(*(node.attrs[name] for name in pointwise.Windows._fields))
    on.pointwise(on.epilogue(x.order), pointwise.pool, x, node.attrs["kind"], windows, lane_axes=(0, 1))


def scatter(on: GpuLowering, node: Node) -> None:
    x, indices, updates = map(on.view, node.inputs)
    out = on.output(node)
    if node.size * indices.size <= LARGEST_SEARCH:
        on.pointwise(
            Epilogue.storing(out, node.dtype),
            pointwise.scatter_by_search,
            x,
            indices,
            updates,
            node.attrs["kind"],
            lane_axes=(),
        )
    else:
        on.copy(x, out)
        on.launch(pointwise.scatter_rows, out, ceil_div(updates.size, THREADS), indices, updates)


def cumsum(on: GpuLowering, node: Node) -> None:
    x, axis = on.view(node.inputs[0]), node.attrs["axis"]
    order = (*(each for each in x.order if each != axis), axis)
    out = on.output(node, x.order).transpose(order)
    on.launch(pointwise.cumsum, out, ceil_div(product(out.shape[:-1]), THREADS), x.transpose(order))


def linear_attention(on: GpuLowering, node: Node) -> None:
    operands = [view._replace(shape=(*view.shape[:-1], int(view.shape[-1]))) for view in map(on.view, node.inputs)]
    (q, _, v, *_, state), out = operands, on.output(node)
    y, last = (
        out._replace(shape=shape, strides=dense_strides(shape), offset=out.offset + start)
        for shape, start in (((*q.shape[:-1], v.shape[-1]), 0), (state.shape, out.size - state.size))
    )
    threads = product(state.shape[:2]) * v.shape[-1] * team_size(on.limits)
    on.launch(recur, y, ceil_div(threads, THREADS), last, tuple(operands), node.attrs["retrieves"], what=node.op)


def argsort(on: GpuLowering, node: Node) -> None:
    x = on.view(node.inputs[0])
    on.launch(pointwise.argsort, on.output(node), ceil_div(x.size, THREADS), x, node.attrs["descending"])


def reduce(on: GpuLowering, node: Node) -> None:
    x, kind = on.view(node.inputs[0]), node.attrs["kind"]
    plan = row_reductions.RowReduction.choose([x], node.attrs["axes"], on.limits)
    generator = row_reductions.find if kind.startswith("arg") else row_reductions.reduce
    on.launch(generator, on.epilogue(x.order), plan.groups(x), plan, kind, x, what=kind)


def softmax(on: GpuLowering, node: Node) -> None:
    _along_rows(on, row_reductions.softmax, node)


def normalize(on: GpuLowering, node: Node) -> None:
    checks = on.was_rounded(node.inputs[0])
    _along_rows(on, row_reductions.normalize, node, node.attrs["epsilon"], node.attrs["centre"], checks, checks=checks)


def moments(on: GpuLowering, node: Node) -> None:
    (x, scale), groups, checks = map(on.view, node.inputs), node.attrs["groups"], on.was_rounded(node.inputs[0])
    batch, channels, has_channels_last = x.shape[0], int(x.shape[1]), same(x.strides[1], 1)
    lanes = next(width for width in (16 // x.dtype.itemsize, 4, 1) if width == 1 or is_aligned(x, 1, width))
    planes = [x]
    if parts := parts_for(x, groups, lanes, on.limits):
        partial = new_view(node.dtype, (3, batch, channels, parts), (0, 1, 3, 2) if has_channels_last else None)
        on.launch(partial_moments, partial, ceil_div(batch * channels * parts, THREADS * lanes), x, lanes)
        planes = [reshaped(partial.slice_axis(0, at, 1), partial.shape[1:]) for at in range(3)]

    def grouped(view: View, axis: int = 1) -> View:
        return reshaped(view, (*view.shape[:axis], groups, channels // groups, *view.shape[axis + 1 :]))

    planes = [grouped(each) for each in planes]
    plan = row_reductions.RowReduction.choose(planes, range(2, planes[0].ndim), on.limits)
    operands = plan, tuple(planes), grouped(scale.broadcast((batch, channels))), node.attrs["epsilon"], checks
    on.launch(whole_moments, grouped(on.output(node), 2), plan.groups(planes[0]), *operands, may_overflow=checks)


def _along_rows(
    on: GpuLowering, generator: Callable[..., None], node: Node, *settings: Any, checks: bool = False
) -> None:
    x = on.view(node.inputs[0])
    plan = row_reductions.RowReduction.choose([x], [x.ndim - 1], on.limits)
    on.launch(generator, on.epilogue(x.order), plan.groups(x), plan, x, *settings, may_overflow=checks)


RULES = (
    iota,
    take,
    rotary,
    pad,
    pool,
    scatter,
    cumsum,
    linear_attention,
    argsort,
    reduce,
    softmax,
    normalize,
    moments,
    GpuLowering.concat,
)
