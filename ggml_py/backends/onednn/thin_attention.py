"""Attention of one query for each head, as in decoding. The heads that share keys are the rows of one sgemm.

A thread copies a piece of the cache into float32 in one sweep, which memory serves faster than sgemm's strides, and
multiplies while that is in its own cache. ggml takes the last few keys, so the calls change only once in some steps.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggml_py.backends.calls import UNCHECKED, Calls, SideBySide, add_zeroing, joined, placeholder, row
from ggml_py.backends.ggml.attention import thin_shape
from ggml_py.backends.ggml.kernels import MaskedSoftmax, Operator, SumOfRows, add_operator
from ggml_py.backends.memory import address_of
from ggml_py.backends.onednn import gemm
from ggml_py.backends.onednn.dealing import DealtKernel
from ggml_py.backends.onednn.engine import Engine
from ggml_py.backends.onednn.layouts import Layout, dense_layout
from ggml_py.backends.onednn.primitive_lowering import PrimitiveLowering
from ggml_py.compiler.views import View, new_view, reshaped
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import Size, hint, product, same
from ggml_py.ir.values import sizes_in, substitute
from ggml_py.raw import lib

_STEP = 16  # keys
_PIECE = 1 << 16  # elements of the cache
_WORK_FOR_THREADS = 1 << 14  # the same
_OUT, _LEFT, _CACHE, _COPY = map(placeholder, range(4))


def attend_thinly(on: PrimitiveLowering, node: Node) -> bool:
    """Adds the node's steps, or says that it has not. It takes all that have a float16 cache."""
    if not (shape := thin_shape(node)):
        return False
    (batch, heads, rows), (q, k, v, *mask) = shape, map(on.view, node.inputs)
    if k.dtype == FLOAT32 and (same(rows, 1) or not all(map(_has_dense_rows, (k, v)))):
        return False
    q = reshaped(on.dense(q.broadcast((*node.shape[:-1], q.shape[-1]))), (*shape, q.shape[-1]))
    k, v = (_by_head(on, each, node, (batch, heads)) for each in (k, v))
    keys, threads = k.shape[2], on.primitives.team.threads
    most, parts = (keys - 1) // _STEP * _STEP, threads // math.gcd(threads, hint(heads))
    last_k, last_v = (each.slice_axis(2, most, keys - most) for each in (k, v))
    scores = new_view(FLOAT32, (*shape, most + _STEP)).slice_axis(3, 0, keys)
    last_scores, sums = scores.slice_axis(3, most, keys - most), new_view(FLOAT32, (parts + 1, *shape, v.shape[3]))

    def multiply(left: View, cache: View, out: View, *, sums_keys: bool) -> None:
        loop = (*shape, most, cache.shape[3]), out.strides, left.strides, cache.strides
        piece = max(_PIECE // hint(cache.shape[3]), 1)
        copies = new_view(FLOAT32, (threads, piece * cache.shape[3]))
        kernel = CacheMatmul(sums_keys, cache.dtype, parts, piece, loop, sizes_in(loop))
        label = "oneDNN attention's " + ("values" if sums_keys else "scores")
        on.add(on.shared((sums_keys, cache.dtype, loop), kernel), [left, cache, copies], out, label, out.shape[1:])

    multiply(q, k, scores.broadcast((parts, *scores.shape)), sums_keys=False)
    add_operator(on, Operator("mul_mat"), [last_k, q], last_scores)
    masks = [_regrouped(on, on.with_rows(each.broadcast((*node.shape[:-1], keys))), scores.shape) for each in mask]
    add_operator(on, MaskedSoftmax("soft_max", (node.attrs["scale"],)), [scores, *masks], scores)
    if node.attrs["zero_nan"]:  # no weight is negative, and ggml's relu makes NaN zero
        by_row = reshaped(scores, (product(shape), keys))
        on.ggml("relu", [by_row], by_row)
    last_sums = reshaped(sums.slice_axis(0, parts, 1), sums.shape[1:])
    add_operator(on, Operator("out_prod"), [last_v, last_scores.swap_last_axes()], last_sums)
    add_zeroing(on, sums.slice_axis(0, 0, parts))
    multiply(scores, v, sums.slice_axis(0, 0, parts), sums_keys=True)
    out = reshaped(on.output(node), (node.size,))
    add_operator(on, SumOfRows("repeat_back"), [reshaped(sums, (parts + 1, node.size))], out)
    return True


def _has_dense_rows(cache: View) -> bool:
    return cache._replace(shape=cache.shape[-2:], strides=cache.strides[-2:]).is_dense() and not cache.runs_backwards


def _by_head(on: PrimitiveLowering, cache: View, node: Node, counts: tuple[Any, ...]) -> View:
    cache = cache if _has_dense_rows(cache) else on.dense(cache)
    outer = (*node.shape[:-3], cache.shape[-3])
    return _regrouped(on, cache.broadcast((*outer, *cache.shape[-2:])), (*counts, *cache.shape[-2:]))


def _regrouped(on: PrimitiveLowering, view: View, shape: tuple[Any, ...]) -> View:
    return view.reshape(shape) or reshaped(on.dense(view), shape)


@dataclass(frozen=True, eq=False)
class CacheMatmul(DealtKernel):
    """left @ cacheᵀ, or if it sums over the keys, left @ cache added to the result. Each part has some of the keys."""

    sums_keys: bool
    dtype: np.dtype
    parts: int
    piece: int  # keys
    loop: tuple[Any, ...]
    sizes: tuple[Size, ...]

    def deal(self, engine: Engine, sizes: tuple[int, ...]) -> SideBySide:
        (batch, heads, rows, keys, width), *strides = substitute(self.loop, dict(zip(self.sizes, sizes)).__getitem__)
        out, left, cache = strides
        tasks = list(np.ndindex(batch, heads, self.parts))
        count = engine.threads if batch * heads * keys * width >= _WORK_FOR_THREADS else 1
        lanes: list[dict[int, list[Sequence[int]]]] = [defaultdict(list) for _ in range(count)]
        for at, (item, head, part) in enumerate(tasks):
            lane, stop = at * count // len(tasks), keys * (part + 1) // self.parts
            for start in range(keys * part // self.parts, stop, self.piece):
                offsets = (
                    part * out[0] + item * out[1] + head * out[2] + (0 if self.sums_keys else start),
                    item * left[0] + head * left[1] + (start if self.sums_keys else 0),
                    item * cache[0] + head * cache[1] + start * width,
                    lane * self.piece * width,
                )
                lanes[lane][min(self.piece, stop - start)].append((*offsets, 0))
        lengths = {length for lane in lanes for length in lane}
        templates = {each: self._one_piece(engine, rows, each, width, out[3], left[2]) for each in lengths}
        itemsizes = [FLOAT32.itemsize, FLOAT32.itemsize, self.dtype.itemsize, FLOAT32.itemsize, 0]
        lists = [[(templates[length], np.multiply(each, itemsizes)) for length, each in lane.items()] for lane in lanes]
        return SideBySide(lists, engine.library.entries.on_each_thread)

    def _one_piece(self, engine: Engine, rows: int, keys: int, width: int, out_stride: int, left_stride: int) -> Calls:
        right = dense_layout(FLOAT32, (keys, width)) if self.sums_keys else Layout(FLOAT32, (width, keys), (1, width))
        left = Layout(FLOAT32, (rows, right.shape[0]), (left_stride, 1))
        out = Layout(FLOAT32, (rows, right.shape[1]), (out_stride, 1))
        multiply = gemm.Gemm(engine.library, gemm.descriptor(left, right, out, adds=self.sums_keys))
        widen = lib.ggml_cpu_fp32_to_fp32 if self.dtype == FLOAT32 else lib.ggml_cpu_fp16_to_fp32
        copy = Calls(row(address_of(widen), UNCHECKED, _CACHE, _COPY, keys * width, 0))
        return joined([copy, multiply.at(engine.lanes[0], _OUT, _LEFT, _COPY)])
