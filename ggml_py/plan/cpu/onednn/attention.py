"""Attention as two products and a softmax, on a few heads at a time so that their scores stay in the cache."""

from collections.abc import Callable, Sequence

import numpy as np

from ggml_py.plan.cpu.calls import Calls, joined
from ggml_py.plan.cpu.onednn import library as dnnl
from ggml_py.plan.cpu.onednn.layouts import dense_layout, is_plain, strided_layout
from ggml_py.plan.cpu.onednn.packing import Makers
from ggml_py.plan.cpu.onednn.primitives import Recipe
from ggml_py.plan.lowering import Lowering
from ggml_py.plan.simplify import FLOAT32
from ggml_py.plan.steps import AddressStep
from ggml_py.plan.views import Order, View, new_view
from ggml_py.trace.node import Node
from ggml_py.trace.sizes import Shape, Size, hint, product, same
from ggml_py.trace.values import substitute, symbols_in

FEWEST_SCORES = 1 << 10  # of all heads together
_CACHED_SCORES = 1 << 19


def _inner(view: View, axis: int) -> View:
    return view._replace(shape=view.shape[axis:], strides=view.strides[axis:])


def matrices(on: Lowering, view: View, batch: Shape) -> View:
    """An operand of a product, with contiguous rows or columns."""
    last = _inner(view, -2)
    fits = is_plain(last) and not view.runs_backwards and any(same(stride, 1) for stride in last.strides)
    return (view if fits else on.dense(view)).broadcast(batch + view.shape[-2:])


def _mask_rows(on: Lowering, mask: View) -> View:
    """Dense matrices, or one row for all queries."""
    mask = mask.narrow(-2, 0, 1) if same(mask.strides[-2], 0) else mask
    return mask if _inner(mask, -2).is_dense() else on.dense(mask)


def attend(on: Lowering, makers: Makers, node: Node, operands: Sequence[View]) -> bool:
    """Adds the node's step, or says that it has not. `operands` are the queries, keys and values, of one type."""
    # The next product will want each query's heads side by side.
    heads_inside = (0, node.ndim - 2, *range(1, node.ndim - 2), node.ndim - 1)
    return (node.ndim > 3 and _attend(on, makers, node, operands, heads_inside)) or _attend(
        on, makers, node, operands, None
    )


def _attend(on: Lowering, makers: Makers, node: Node, operands: Sequence[View], order: Order | None) -> bool:
    batch, queries, keys = node.shape[:-2], node.shape[-2], node.inputs[1].shape[-2]
    count = product(batch) * queries * keys
    if same(queries, 1) or (
        not isinstance(count, Size) and count < FEWEST_SCORES
    ):  # a decoder's keys are new each time
        return False
    q, k, v = (matrices(on, each, batch) for each in operands)
    mask = [_mask_rows(on, on.view(each).broadcast((*batch, queries, keys))) for each in node.inputs[3:]]
    out = new_view(FLOAT32, node.shape, order)
    views = [out, q, k.swap_last_axes(), v, *mask]

    def has_one_mask(axis: int) -> bool:
        return all(same(stride, 0) for each in mask for stride in each.strides[axis:-2])

    def fits_one_call(axis: int) -> bool:
        fits_mask = has_one_mask(axis) or (same(mask[0].shape[-2], queries) and _inner(mask[0], axis).is_dense())
        fits_cache = hint(product(batch[axis:]) * queries * keys) <= _CACHED_SCORES
        return fits_mask and fits_cache and all(is_plain(_inner(each, axis)) for each in (q, k, v))

    looped = next(filter(fits_one_call, range(len(batch))), len(batch))
    scores = new_view(FLOAT32, (*batch[looped:], queries, keys))
    weights = scores if v.dtype == FLOAT32 else new_view(v.dtype, scores.shape)
    shares = dense_layout(v.dtype, scores.shape)
    table, result = dense_layout(FLOAT32, scores.shape), strided_layout(_inner(out, looped))
    left, right, values = (strided_layout(_inner(view, looped)) for view in views[1:4])
    masks = (1,) * (scores.ndim - 2) if has_one_mask(looped) else batch[looped:]
    addends = [("add", dense_layout(FLOAT32, masks + each.shape[-2:])) for each in mask]
    # Where a row of weights should be NaN, oneDNN's has NaN and zeros; and its relu makes NaN zero.
    zeroing = (("relu", 0.0, 0.0),) * node.attrs["zero_nan"]
    softmax = dnnl.INFERENCE, dnnl.ACCURATE, table, shares, scores.ndim - 1
    factors = dnnl.DST, dnnl.SRC, dnnl.WEIGHTS
    recipes = (
        Recipe("matmul", (left, right, None, table), factors, (("linear", float(node.attrs["scale"]), 0.0), *addends)),
        Recipe("softmax_forward", softmax, (dnnl.DST, dnnl.SRC), zeroing),
        Recipe("matmul", (shares, values, None, result), factors),
    )
    loop = (batch[:looped], *(tuple(each * view.dtype.itemsize for each in view.strides[:looped]) for view in views))
    symbols = symbols_in((recipes, loop))
    found = [make for recipe in recipes if (make := makers.find(recipe, symbols))]
    if len(found) < len(recipes):
        return False

    def prepare(addresses: Sequence[int], sizes: tuple[int, ...]) -> Callable[[], object]:
        compare, normalize, mix = (make(sizes)[0] for make in found)
        counts, *strides = substitute(loop, dict(zip(symbols, sizes)).__getitem__)
        *starts, table, shares = addresses
        calls: list[Calls] = []
        for index in np.ndindex(counts):
            offsets = (sum(at * stride for at, stride in zip(index, each)) for each in strides)
            out, q, k, v, *mask = (start + offset for start, offset in zip(starts, offsets))
            calls += compare.at(table, q, k, *mask), normalize.at(shares, table), mix.at(out, shares, v)
        return joined(calls)

    on.views[node] = out
    on.add(AddressStep("oneDNN attention", [*views[1:], scores, weights], out, prepare, symbols))
    return True
