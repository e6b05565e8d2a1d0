"""Attention as two products and a softmax, on one head and a block of queries at a time.

A thread takes each block through all three, so the scores never leave its cache.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggml_py.plan.cpu.calls import Calls, joined, repeated, side_by_side
from ggml_py.plan.cpu.onednn import library as dnnl
from ggml_py.plan.cpu.onednn.layouts import dense_layout, is_plain, strided_layout
from ggml_py.plan.cpu.onednn.packing import Makers
from ggml_py.plan.cpu.onednn.primitives import Recipe
from ggml_py.plan.lowering import Lowering
from ggml_py.plan.simplify import FLOAT32
from ggml_py.plan.steps import AddressStep
from ggml_py.plan.views import View, new_view
from ggml_py.trace.node import Node
from ggml_py.trace.sizes import Dim, Shape, Size, ceil_div, product, same
from ggml_py.trace.values import substitute, symbols_in

FEWEST_SCORES = 1 << 10  # of all heads together
WORK_FOR_THREADS = 1 << 11  # scores
BLOCK = 128  # queries
_OUT, _QUERIES, _KEYS, _VALUES, _MASK, _SCORES, _SHARES = 0, 1, 2, 3, 4, -2, -1  # columns of addresses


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


def _recipes(node: Node, views: Sequence[View], rows: Dim) -> list[Recipe]:
    """For a block of so many queries."""
    out, q, k, v, *mask = (_inner(view, -2) for view in views)
    shape = rows, k.shape[-1]
    scores, shares = dense_layout(FLOAT32, shape), dense_layout(v.dtype, shape)
    result, queries = (strided_layout(each.narrow(0, 0, rows)) for each in (out, q))
    addends = [("add", dense_layout(FLOAT32, (1 if same(each.shape[0], 1) else rows, shape[1]))) for each in mask]
    scaling = ("linear", float(node.attrs["scale"]), 0.0), *addends
    # Where a row of weights should be NaN, oneDNN's has NaN and zeros; and its relu makes NaN zero.
    zeroing = (("relu", 0.0, 0.0),) * node.attrs["zero_nan"]
    softmax, factors = (dnnl.INFERENCE, dnnl.ACCURATE, scores, shares, 1), (dnnl.DST, dnnl.SRC, dnnl.WEIGHTS)
    return [
        Recipe("matmul", (queries, strided_layout(k), None, scores), factors, scaling, alone=True),
        Recipe("softmax_forward", softmax, (dnnl.DST, dnnl.SRC), zeroing, alone=True),
        Recipe("matmul", (shares, strided_layout(v), None, result), factors, alone=True),
    ]


def _block(primitives: Sequence[Any], lane: int) -> Calls:
    compare, normalize, mix = primitives
    return joined(
        [
            compare.at(_SCORES, _QUERIES, _KEYS, _MASK, lane=lane),
            normalize.at(_SHARES, _SCORES, lane=lane),
            mix.at(_OUT, _SHARES, _VALUES, lane=lane),
        ]
    )


def attend(on: Lowering, makers: Makers, node: Node, operands: Sequence[View]) -> bool:
    """Adds the node's step, or says that it has not. `operands` are the queries, keys and values, of one type."""
    batch, queries, keys = node.shape[:-2], node.shape[-2], node.inputs[1].shape[-2]
    count, threads = product(batch) * queries * keys, makers.engine.threads
    if same(queries, 1) or (not isinstance(count, Size) and count < FEWEST_SCORES):  # a decoder's keys always differ
        return False
    q, k, v = (matrices(on, each, batch) for each in operands)
    mask = [_mask_rows(on, on.view(each).broadcast((*batch, queries, keys))) for each in node.inputs[3:]]
    # The next product will want each query's heads side by side.
    out = new_view(
        FLOAT32, node.shape, (0, node.ndim - 2, *range(1, node.ndim - 2), node.ndim - 1) if node.ndim > 3 else None
    )
    views = [out, q, k.swap_last_axes(), v, *mask]
    scores = new_view(FLOAT32, (threads, BLOCK, keys))
    shares = scores if v.dtype == FLOAT32 else new_view(v.dtype, scores.shape)

    whole_blocks = ceil_div(queries, BLOCK) - 1  # before the last, which may be short
    recipes = [
        _recipes(node, views, rows)
        for rows in (queries - whole_blocks * BLOCK, BLOCK)[: 1 + (not same(whole_blocks, 0))]
    ]
    skips = (out.strides[-2], q.strides[-2], 0, 0, *(each.strides[-2] for each in mask))
    strides = tuple(
        tuple(stride * view.dtype.itemsize for stride in (*view.strides[:-2], skip * BLOCK))
        for view, skip in zip(views, skips)
    )
    loop = (
        (*batch, whole_blocks + 1),
        strides,
        count,
        tuple(BLOCK * keys * each.dtype.itemsize for each in (scores, shares)),
    )
    symbols = symbols_in((*map(tuple, recipes), loop))
    found = [[makers.find(recipe, symbols) for recipe in each] for each in recipes]
    if not all(map(all, found)):
        return False

    entries = makers.engine.library.entries

    def prepare(addresses: Sequence[int], sizes: tuple[int, ...]) -> Callable[[], object]:
        counts, steps, work, own_bytes = substitute(loop, dict(zip(symbols, sizes)).__getitem__)
        blocks = np.tensordot(np.indices(counts), np.array([*steps, *[[0] * len(counts)] * 2]), (0, 1)) + addresses
        lanes: list[list[Calls]] = [[] for _ in range(threads if work >= WORK_FOR_THREADS else 1)]
        for made, part, order in zip(found, (blocks[..., -1, :], blocks[..., :-1, :]), (-1, 1)):
            portions = np.array_split(part.reshape(-1, len(addresses)), len(lanes))[::order]
            for lane, portion in enumerate(portions):
                if len(portion):
                    portion[:, -2:] += lane * np.array(own_bytes)
                    lanes[lane].append(
                        repeated(_block([make(sizes)[0] for make in made if make], lane), entries.point, portion)
                    )
        return side_by_side([joined(lane) for lane in lanes], entries.on_each_thread)

    on.views[node] = out
    on.add(AddressStep("oneDNN attention", [*views[1:], scores, shares], out, prepare, symbols))
    return True
