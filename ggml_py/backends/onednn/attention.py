"""Attention as two products and a softmax, on one head and a block of queries at a time.

A thread takes each block through all three, so the scores never leave its cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggml_py.backends.calls import Calls, Prepare, Relocatable, joined, side_by_side
from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.cache import Family
from ggml_py.backends.onednn.engine import Engine
from ggml_py.backends.onednn.layouts import dense_layout, is_plain, strided_layout
from ggml_py.backends.onednn.primitive_lowering import PrimitiveLowering
from ggml_py.backends.onednn.primitives import Descriptor, Lane, Runnable
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.views import View, new_view
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import Dim, Shape, Size, ceil_div, product, same
from ggml_py.ir.values import sizes_in, substitute

FEWEST_SCORES = 1 << 10  # of all heads together
WORK_FOR_THREADS = 1 << 13  # scores
_LONGEST_SUM = 512  # keys: brg_matmul adds them all in one run, whose rounding grows, and gemm in blocks
BLOCK = 128  # queries
_OUT, _QUERIES, _KEYS, _VALUES, _MASK, _SCORES = 0, 1, 2, 3, 4, -1  # where a step has their addresses


def _matrix(view: View) -> View:
    return view._replace(shape=view.shape[-2:], strides=view.strides[-2:])


def matrices(on: Lowering, view: View, batch: Shape) -> View:
    """An operand of a product, with contiguous rows or columns."""
    last = _matrix(view)
    fits = is_plain(last) and not view.runs_backwards and any(same(stride, 1) for stride in last.strides)
    return (view if fits else on.dense(view)).broadcast(batch + view.shape[-2:])


def _mask_rows(on: Lowering, mask: View) -> View:
    """Dense matrices, or one row for all queries."""
    mask = mask.slice_axis(-2, 0, 1) if same(mask.strides[-2], 0) else mask
    return mask if _matrix(mask).is_dense() else on.dense(mask)


def _descriptors(node: Node, views: Sequence[View], rows: Dim) -> tuple[Descriptor, ...]:
    """For a block of so many queries."""
    out, q, k, v, *mask = map(_matrix, views)
    keys = k.shape[-1]
    scores = dense_layout(FLOAT32, (rows, keys))
    result, queries = (strided_layout(each.slice_axis(0, 0, rows)) for each in (out, q))
    addends = [("add", dense_layout(FLOAT32, (1 if same(each.shape[0], 1) else rows, keys))) for each in mask]
    scaling = ("linear", float(node.attrs["scale"]), 0.0), *addends
    # Where a row of weights should be NaN, oneDNN's has NaN and zeros; and its relu makes NaN zero.
    zeroing = (("relu", 0.0, 0.0),) * node.attrs["zero_nan"]
    softmax, factors = (dnnl.INFERENCE, dnnl.ACCURATE, scores, scores, 1), (dnnl.DST, dnnl.SRC, dnnl.WEIGHTS)
    varies = bool(sizes_in((rows, keys)))  # so that each length adds kernels
    is_long = varies or keys > _LONGEST_SUM
    return (
        Descriptor("matmul", (queries, strided_layout(k), None, scores), factors, scaling, alone=True, compact=varies),
        Descriptor("softmax_forward", softmax, (dnnl.DST, dnnl.SRC), zeroing, alone=True),
        Descriptor("matmul", (scores, strided_layout(v), None, result), factors, alone=True, compact=is_long),
    )


def _one_block(primitives: Sequence[Runnable], lane: Lane) -> Calls:
    operands = (_SCORES, _QUERIES, _KEYS, _MASK), (_SCORES, _SCORES), (_OUT, _SCORES, _VALUES)
    return joined(primitive.at(lane, *each) for primitive, each in zip(primitives, operands))


def attend(on: PrimitiveLowering, node: Node) -> bool:
    """Adds the node's step, or says that it has not."""
    batch, queries, keys = node.shape[:-2], node.shape[-2], node.inputs[1].shape[-2]
    count = product(batch) * queries * keys
    if same(queries, 1) or (not isinstance(count, Size) and count < FEWEST_SCORES):  # a decoder's keys always differ
        return False
    q, k, v = (matrices(on, on.view(each), batch) for each in node.inputs[:3])
    mask = [_mask_rows(on, on.view(each).broadcast((*batch, queries, keys))) for each in node.inputs[3:]]
    heads_inside = (0, node.ndim - 2, *range(1, node.ndim - 2), node.ndim - 1)  # as the next product will want them
    out = new_view(FLOAT32, node.shape, heads_inside if node.ndim > 3 else None)
    scores = new_view(FLOAT32, (on.primitives.team.threads, BLOCK, keys))
    views = [out, q, k.swap_last_axes(), v, *mask]

    blocks = ceil_div(queries, BLOCK)
    last_rows = queries - (blocks - 1) * BLOCK
    descriptors = tuple(
        _descriptors(node, views, rows) for rows in ([last_rows] if same(blocks, 1) else [last_rows, BLOCK])
    )
    row_strides = (out.strides[-2], q.strides[-2], 0, 0, *(each.strides[-2] for each in mask))
    strides = tuple((*view.strides[:-2], stride * BLOCK) for view, stride in zip(views, row_strides))
    loop = (*batch, blocks), (*strides, (0,) * (node.ndim - 1)), count, BLOCK * keys
    sizes = sizes_in((descriptors, loop))
    families: Any = tuple(tuple(on.family(descriptor, sizes) for descriptor in each) for each in descriptors)
    if not all(map(all, families)):
        return False
    on.views[node] = out
    kernel = on.shared((descriptors, loop), AttentionKernel(families, loop, sizes))
    on.add(kernel, [*views[1:], scores], out, "oneDNN attention")
    return True


@dataclass(frozen=True, eq=False)
class AttentionKernel:
    """Deals the blocks out to the threads. Layers that differ only in their addresses do that once for each shape."""

    families: tuple[tuple[Family, ...], ...]  # for each head's last block of queries, and for any others
    loop: tuple[Any, ...]
    sizes: tuple[Size, ...]

    def bind(self, engine: Engine, _: Sequence[int]) -> Prepare:
        def prepare(addresses: Sequence[int], sizes: tuple[int, ...]) -> Calls:
            dealt_for, lanes = engine.state.get(self, (None, None))
            if dealt_for != sizes:
                _, lanes = engine.state[self] = sizes, self._deal(engine, sizes)
            starts = np.array(addresses)
            return side_by_side([lane.at(starts) for lane in lanes], engine.library.entries.on_each_thread)

        return prepare

    def _deal(self, engine: Engine, sizes: tuple[int, ...]) -> list[Relocatable]:
        counts, strides, work, own_scores = substitute(self.loop, dict(zip(self.sizes, sizes)).__getitem__)
        indices = np.indices(counts).reshape(len(counts), -1, counts[-1])
        offsets = np.einsum("ahb,oa->hbo", indices, strides) * FLOAT32.itemsize
        lasts, others = offsets[:, -1], offsets[:, :-1].reshape(-1, len(strides))
        count, lanes = engine.threads if work >= WORK_FOR_THREADS else 1, []
        for lane in range(count):
            # A lane that gets fewer of one kind of block gets more of the other.
            portions = _share(lasts, lane, count), _share(others, count - 1 - lane, count)
            parts = []
            for families, portion in zip(self.families, portions):
                if len(portion):
                    portion[:, _SCORES] = lane * own_scores * FLOAT32.itemsize
                    primitives = [engine.primitives.get(family, sizes)[0] for family in families]
                    parts.append((_one_block(primitives, engine.lanes[lane]), portion))
            lanes.append(Relocatable(parts, engine.library.entries.point))
        return lanes


def _share(rows: np.ndarray, at: int, count: int) -> np.ndarray:
    return rows[len(rows) * at // count : len(rows) * (at + 1) // count]
