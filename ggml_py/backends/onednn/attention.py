"""Attention as two matmuls and a softmax, on one head and a block of queries at a time.

A thread takes each block through all three, so the scores never leave its cache.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggml_py.backends.calls import Calls, SideBySide, joined, placeholder
from ggml_py.backends.onednn import gemm
from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.cache import Family
from ggml_py.backends.onednn.dealing import DealtKernel
from ggml_py.backends.onednn.engine import Engine
from ggml_py.backends.onednn.layouts import Layout, dense_layout, is_plain, strided_layout
from ggml_py.backends.onednn.primitive_lowering import PrimitiveLowering
from ggml_py.backends.onednn.primitives import Descriptor, Lane, Runnable
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.views import View, new_view
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import Dim, Shape, Size, ceil_div, product, round_up, same
from ggml_py.ir.values import sizes_in, substitute

FEWEST_SCORES = 1 << 10  # of all heads together
WORK_FOR_THREADS = 1 << 13  # scores
_LONGEST_SUM = 512  # keys: brg_matmul adds them all in one run, whose rounding grows, and gemm in blocks
BLOCK = 128  # queries
_STEP = gemm.MOST_SPARE_COLUMNS
_OUT, _SCORES, _QUERIES, _KEYS, _VALUES, _MASK = range(6)  # where a dispatch has their addresses
_OPERANDS = (_SCORES, _QUERIES, _KEYS, _MASK), (_SCORES, _SCORES), (_OUT, _SCORES, _VALUES)  # of the three steps
_PLACEHOLDERS = [[placeholder(operand) for operand in step] for step in _OPERANDS]
Families = tuple[tuple[Family, ...], ...]  # for each head's last block of queries, and for any others


def _matrix(view: View) -> View:
    return view._replace(shape=view.shape[-2:], strides=view.strides[-2:])


def matrices(on: Lowering, view: View, batch: Shape) -> View:
    """An operand of a matmul, with contiguous rows or columns."""
    last = _matrix(view)
    fits = is_plain(last) and not view.runs_backwards and any(same(stride, 1) for stride in last.strides)
    return (view if fits else on.dense(view)).broadcast(batch + view.shape[-2:])


def _mask_rows(on: Lowering, mask: View) -> View:
    """Dense matrices, or one row for all queries."""
    mask = mask.slice_axis(-2, 0, 1) if same(mask.strides[-2], 0) else mask
    return mask if _matrix(mask).is_dense() else on.dense(mask)


def heads_inside(node: Node) -> View:
    """For its result, as the next matmul will want it."""
    order = (0, node.ndim - 2, *range(1, node.ndim - 2), node.ndim - 1)
    return new_view(FLOAT32, node.shape, order if node.ndim > 3 else None)


def softmax_of(scores: Layout, post_ops: tuple[Any, ...] = ()) -> Descriptor:
    arguments = dnnl.INFERENCE, dnnl.ACCURATE, scores, scores, 1
    return Descriptor("softmax_forward", arguments, (dnnl.DST, dnnl.SRC), post_ops, alone=True)


def _descriptors(node: Node, views: Sequence[View], rows: Dim, *, for_any_length: bool) -> tuple[Descriptor, ...]:
    """For a block of so many queries. Kernels made for one length are faster, but take a millisecond to make."""
    out, q, k, v, *mask = map(_matrix, views)
    keys = k.shape[-1]
    scores = dense_layout(FLOAT32, (rows, keys))
    result, queries = (strided_layout(each.slice_axis(0, 0, rows)) for each in (out, q))
    scale, k_layout, v_layout = float(node.attrs["scale"]), strided_layout(k), strided_layout(v)
    addends = [dense_layout(FLOAT32, (1 if same(each.shape[0], 1) else rows, keys)) for each in mask]
    factors = dnnl.DST, dnnl.SRC, dnnl.WEIGHTS
    padded = scores
    if for_any_length and scale:  # an sgemm by zero reads nothing, and would lose a NaN
        if mask and same(mask[0].shape[0], 1):  # so that neighbouring lengths share a softmax
            padded = dense_layout(FLOAT32, (round_up(rows, _STEP), round_up(keys, _STEP)))
            scores = padded._replace(shape=scores.shape)
        scoring = gemm.descriptor(queries, k_layout, padded, scale, *addends)
    else:
        post_ops = ("linear", scale, 0.0), *(("add", addend) for addend in addends)
        scoring = Descriptor("matmul", (queries, k_layout, None, scores), factors, post_ops, alone=True)
    # Where a row of weights should be NaN, oneDNN's has NaN and zeros; and its relu makes NaN zero.
    zeroing = (("relu", 0.0, 0.0),) * node.attrs["zero_nan"]
    softmax = softmax_of(padded, zeroing)
    if for_any_length or (not isinstance(keys, Size) and keys > _LONGEST_SUM):
        return scoring, softmax, gemm.descriptor(scores, v_layout, result)
    return scoring, softmax, Descriptor("matmul", (scores, v_layout, None, result), factors, alone=True)


def _one_block(primitives: Sequence[Runnable], lane: Lane) -> Calls:
    return joined([primitive.at(lane, *addresses) for primitive, addresses in zip(primitives, _PLACEHOLDERS)])


def _families(on: PrimitiveLowering, descriptors: Sequence[Sequence[Descriptor]]) -> Families | None:
    families: Any = tuple(tuple(on.family(each, sizes_in(each)) for each in three) for three in descriptors)
    return families if all(map(all, families)) else None


def attend(on: PrimitiveLowering, node: Node) -> bool:
    """Adds the node's step, or says that it has not."""
    batch, queries, keys = node.shape[:-2], node.shape[-2], node.inputs[1].shape[-2]
    count = product(batch) * queries * keys
    if same(queries, 1) or (not isinstance(count, Size) and count < FEWEST_SCORES):  # a decoder's keys always differ
        return False
    q, k, v = (matrices(on, on.view(each), batch) for each in node.inputs[:3])
    mask = [_mask_rows(on, on.view(each).broadcast((*batch, queries, keys))) for each in node.inputs[3:]]
    out = heads_inside(node)
    own_scores = round_up(BLOCK, _STEP) * (keys + _STEP)
    scores = new_view(FLOAT32, (on.primitives.team.threads, own_scores))
    views = [out, q, k.swap_last_axes(), v, *mask]

    blocks = ceil_div(queries, BLOCK)
    last_rows = queries - (blocks - 1) * BLOCK
    row_counts = [last_rows] if same(blocks, 1) else [last_rows, BLOCK]
    descriptors = tuple(
        tuple(_descriptors(node, views, rows, for_any_length=each) for rows in row_counts)
        for each in ((False, True) if sizes_in((queries, keys)) else (False,))
    )
    row_strides = (out.strides[-2], q.strides[-2], 0, 0, *(each.strides[-2] for each in mask))
    strides = tuple((*view.strides[:-2], stride * BLOCK) for view, stride in zip(views, row_strides))
    zeros = (0,) * (node.ndim - 1)
    columns = (strides[0], zeros, *strides[1:], zeros)  # as SideBySide takes its offsets
    steps = tuple(stride * FLOAT32.itemsize for axis in zip(*columns) for stride in axis)
    loop = (*batch, blocks), steps, count, own_scores, keys
    families = [_families(on, each) for each in descriptors]
    first, later = families[0], families[-1]
    if not (first and later):
        return False
    on.views[node] = out
    kernel = on.shared((descriptors, loop), AttentionKernel(first, later, loop, sizes_in((descriptors, loop))))
    on.add(kernel, [scores, *views[1:]], out, "oneDNN attention")
    return True


@dataclass(frozen=True, eq=False)
class AttentionKernel(DealtKernel):
    first: Families  # for the first sizes that it meets: many programs have no others, and sgemm takes 30 ms to start
    later: Families
    loop: tuple[Any, ...]
    sizes: tuple[Size, ...]

    def deal(self, engine: Engine, sizes: tuple[int, ...]) -> SideBySide:
        value_of = dict(zip(self.sizes, sizes)).__getitem__
        counts, steps, work, own_scores, keys = substitute(self.loop, value_of)
        offsets = _indices(counts) @ np.array(steps).reshape(len(counts), -1)
        lasts, others = offsets[:, -1], offsets[:, :-1].reshape(-1, offsets.shape[-1])
        count, lanes = engine.threads if work >= WORK_FOR_THREADS else 1, []
        is_first = engine.primitives.first_sizes.setdefault(self, sizes) == sizes and keys <= _LONGEST_SUM
        kinds = [
            [engine.primitives.get(family, tuple(map(value_of, family.sizes)))[0] for family in families]
            for families in (self.first if is_first else self.later)[: counts[-1]]
        ]
        for lane in range(count):
            # A lane that gets fewer of one kind of block gets more of the other.
            portions = _share(lasts, lane, count), _share(others, count - 1 - lane, count)
            parts = []
            for primitives, portion in zip(kinds, portions):
                if len(portion):
                    portion[:, _SCORES] = lane * own_scores * FLOAT32.itemsize
                    parts.append((_one_block(primitives, engine.lanes[lane]), portion))
            lanes.append(parts)
        return SideBySide(lanes, engine.library.entries.on_each_thread)


@functools.lru_cache(4)
def _indices(counts: tuple[int, ...]) -> np.ndarray:
    """For each head and each block, its position on every axis."""
    return np.moveaxis(np.indices(counts), 0, -1).reshape(-1, counts[-1], len(counts))


def _share(rows: np.ndarray, at: int, count: int) -> np.ndarray:
    return rows[len(rows) * at // count : len(rows) * (at + 1) // count]
