"""The kernels, and their operands, for attention."""

import functools

from ggml_py.backends.vulkan import thin_attention
from ggml_py.backends.vulkan.attention import attend
from ggml_py.backends.vulkan.attention_tilings import AttentionTiling
from ggml_py.backends.vulkan.computed import Computed
from ggml_py.backends.vulkan.epilogue import viewed_terms
from ggml_py.backends.vulkan.lowering import GpuLowering
from ggml_py.backends.vulkan.masks import Bias, Causal, FlashMask, Mask
from ggml_py.backends.vulkan.passes import flash_tilings
from ggml_py.backends.vulkan.plain_attention import PlainTiling, attend_plainly
from ggml_py.backends.vulkan.prologues import bias_axes
from ggml_py.backends.vulkan.storage import FLOAT16
from ggml_py.compiler.views import View, new_view, reshaped
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import Shape, ceil_div, hint, product


def attention(on: GpuLowering, node: Node) -> None:
    tilings, mask = flash_tilings(node, on.arithmetic_of(node), on.limits), next(iter(node.inputs[3:]), None)
    if tilings:
        return _attend(on, node, tilings, _bias(on, node, mask) if mask else None)
    _attend_thinly(on, node, _for_each_score(on.view(mask), node) if mask else None)


def causal_attention(on: GpuLowering, node: Node) -> None:
    shifts = on.view(node.inputs[3]).broadcast((*node.shape[:-2], 1, 1)) if node.inputs[3:] else None
    mask = Causal(node.attrs["offset"], min(node.attrs["window"], 1 << 29), shifts)
    if tilings := flash_tilings(node, on.arithmetic_of(node), on.limits):
        return _attend(on, node, tilings, mask)
    _attend_thinly(on, node, mask)


def _bias(on: GpuLowering, node: Node, mask: Node) -> Bias:
    source = mask.inputs[0] if mask.op == "reshape" else mask
    if (group := on.prologue_of(source)) and (axes := bias_axes(source.shape, node)):
        return Bias(on.terms_of(group), *axes)
    return Bias(Computed.loading(_for_each_score(on.view(mask), node)).terms, node.ndim - 2, node.ndim - 1)


def _for_each_score(mask: View, node: Node) -> View:
    return mask.broadcast((*node.shape[:-1], node.inputs[1].shape[-2]))


def _attend(on: GpuLowering, node: Node, tilings: list[AttentionTiling | PlainTiling], mask: FlashMask) -> None:
    batch, scale, is_watched = node.shape[:-2], node.attrs["scale"], on.is_watched(node)
    q, k, v = (_batched(on.view(each), batch) for each in node.inputs[:3])
    tilings = [each for each in tilings if isinstance(each, AttentionTiling)] if is_watched else tilings
    tiling = on.choose(_problem(node, tilings[0]), tilings)
    epilogue, groups = on.epilogue(), product(batch) * tiling.parts * ceil_div(node.shape[-2], tiling.queries)
    if isinstance(tiling, PlainTiling):
        operands = tiling, q, k, v, mask, scale, node.attrs.get("zero_nan", False)
        may_overflow = FLOAT16 in (q.dtype, k.dtype, v.dtype)
        return on.launch(attend_plainly, epilogue, groups, *operands, may_overflow=may_overflow, what="attention plain")
    if (parts := tiling.parts) > 1:
        q, k = (_for_each_part(view, parts) for view in (q, k))
        v, epilogue = _in_parts(v, parts), epilogue.viewed(lambda view: _in_parts(view, parts))
        mask = mask and _mask_for_each_part(mask, parts)
    on.launch(
        attend,
        epilogue,
        groups,
        *(tiling, q, k, v, mask, scale, node.attrs.get("zero_nan", True), is_watched),
        may_overflow=True,
        arithmetic=tiling.arithmetic,
        what=f"attention {tiling.arithmetic}",
    )


def _problem(node: Node, best_tiling: object) -> str:
    """A name that attentions of like sizes share."""
    q, k, v, *_ = node.inputs
    counts = [1 << (hint(size) - 1).bit_length() for size in (product(node.shape[:-2]), q.shape[-2], k.shape[-2])]
    return f"{node.op} {best_tiling} {k.dtype} {[*counts, hint(k.shape[-1]), hint(v.shape[-1])]}"


def _in_parts(view: View, parts: int) -> View:
    """The parts of its last axis become a last batch axis."""
    (*batch, rows, length), (*strides, down, along) = view.shape, view.strides
    length = int(length) // parts
    return view._replace(shape=(*batch, parts, rows, length), strides=(*strides, along * length, down, along))


def _for_each_part(view: View, parts: int, at: int = -2) -> View:
    shape, strides = view.shape, view.strides
    return view._replace(shape=(*shape[:at], parts, *shape[at:]), strides=(*strides[:at], 0, *strides[at:]))


def _mask_for_each_part(mask: Bias | Causal, parts: int) -> Bias | Causal:
    if isinstance(mask, Causal):
        return mask._replace(shifts=mask.shifts and _for_each_part(mask.shifts, parts))
    terms = viewed_terms(mask.terms, functools.partial(_for_each_part, parts=parts, at=mask.first_query))
    return Bias(terms, mask.first_query + 1, mask.first_key + 1)


def _batched(view: View, batch: Shape) -> View:
    return view.broadcast((*batch, view.shape[-2], int(view.shape[-1])))


def _attend_thinly(on: GpuLowering, node: Node, mask: Mask) -> None:
    (q, k, v, *_), batch = node.inputs, node.shape[:-2]
    query, writes = on.decoding.steps.get(node, (None, ()))
    newest = None
    if writes:
        key, value = (_computed(on, write.update, each, batch) for write, each in zip(writes, (k, v)))
        cache, _, place, shifts = writes[0]
        by_row = _regrouped(on, on.by_row(shifts, (*cache.shape[:-2], 1, 1)), k, batch) if shifts else None
        newest = thin_attention.Newest(key, value, place, by_row)
    operands = thin_attention.Operands(
        (*node.shape[:-1], int(node.shape[-1])),
        _computed(on, query, q, batch) if query else Computed.loading(_batched(on.view(q), batch)),
        _batched(on.view(k), batch),
        _batched(on.view(v), batch),
        mask,
        node.attrs["scale"],
        node.attrs.get("zero_nan", False),
        newest,
    )
    merging = on.decoding.merging_operand(node)
    tilings = thin_attention.thin_tilings(on.limits, operands, reader_merges=merging is not None)
    tiling = on.choose(_problem(node, tilings[0]), tilings)
    view = new_view(FLOAT32, (tiling.parts, *node.shape[:-1], operands.shape[-1] + thin_attention.STATISTICS))
    on.launch(
        thin_attention.attend_thinly,
        view if tiling.parts > 1 or merging else on.epilogue(),
        product(thin_attention.grid_for(tiling, node.shape)),
        tiling,
        operands,
        what="cache write + " * bool(writes) + "thin attention",
    )
    parts = thin_attention.Parts(view, isinstance(mask, Causal), operands.zero_nan)
    if merging:
        on.unmerged[merging] = parts
    elif tiling.parts > 1:
        on.pointwise(on.epilogue(), thin_attention.merge_parts, parts, lane_axes=())


def _computed(on: GpuLowering, node: Node, operand: Node, batch: Shape) -> Computed:
    """A single row for each of the batch, grouped as an operand of the attention is."""
    if node not in on.decoding.uncomputed:
        computed = Computed.loading(on.view(node))
    elif root := (group := on.groups[node]).root:
        rotated = tuple(view.broadcast((*node.shape[:-1], view.shape[-1])) for view in map(on.view, root.inputs))
        computed = Computed(on.terms_of(group), rotated, root.attrs["pairs"], root.attrs["interleaved"])
    else:
        computed = Computed(on.terms_of(group))
    return computed.viewed(lambda view: _regrouped(on, view, operand, batch))


def _regrouped(on: GpuLowering, view: View, operand: Node, batch: Shape) -> View:
    shape = (*operand.shape[:-2], 1, view.shape[-1])
    return _batched(view.reshape(shape) or reshaped(on.dense(view), shape), batch)


RULES = (attention, causal_attention)
