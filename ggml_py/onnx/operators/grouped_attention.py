"""ONNX Runtime's GroupQueryAttention, and the forms of its cache. An input annotated `None` is one that we refuse."""

import math
from typing import Any, Literal

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.indexing import update_rows, update_slice
from ggml_py.errors import InvalidModel, Unsupported
from ggml_py.ir import ops
from ggml_py.ir.ops import require
from ggml_py.ir.sizes import Dim, same
from ggml_py.onnx.operators.attention import (
    as_bias,
    attend_causally,
    require_heads,
    require_tables,
    rotate,
    soft_capped,
    split_heads,
)
from ggml_py.onnx.operators.common import along, extremes, require_shape, rows_of, size, widen
from ggml_py.onnx.operators.microsoft_attention import mixed, require_score_bias, scores_of
from ggml_py.onnx.operators.microsoft_fused import MICROSOFT, plus
from ggml_py.onnx.registry import Flag, operator
from ggml_py.onnx.site import Site

Quantization = Literal["NONE", "PER_TENSOR", "PER_CHANNEL"]
Places = Array | Dim  # one for each row, as [batch, 1, 1, 1]; or one for all


def _at_least_zero(x: Places) -> Any:
    return xp.maximum(x, 0) if isinstance(x, Array) else max(x, 0)


def _as_array(x: Places) -> Array:
    return x if isinstance(x, Array) else xp.full((1, 1, 1, 1), x)


def _written_at(cache: Array, new: Array, starts: Array, capacity: Dim) -> Array:
    """Each row's cache up to its start, then its new steps, then zeros."""
    offsets = xp.arange(capacity)[:, None] - starts
    old = xp.pad(cache, [(0, 0), (0, 0), (0, capacity - cache.shape[2]), (0, 0)])
    placed = xp.take_along_axis(new, xp.clip(offsets, 0, new.shape[2] - 1), axis=2)
    return xp.where(offsets < 0, old, xp.where(offsets < new.shape[2], placed, 0))


def _written_in_place(cache: Array, new: Array, starts: Places) -> Array:
    """The same, but that what lies after the new steps stays."""
    if isinstance(starts, Array):
        return update_rows(cache, new, xp.flatten(starts), axis=2)
    return update_slice(cache, new, (0, 0, starts, 0))


def _written(cache: Array, new: Array, starts: Places, total: Dim, is_shared: bool) -> Array:
    """With room for `total` positions at least."""
    batch, heads, room, width = cache.shape
    if is_shared and new.shape[2] <= total <= room:
        return _written_in_place(cache, new, starts)
    if not isinstance(starts, Array) and starts == room:
        return xp.concat([cache, new], axis=2)
    if isinstance(starts, Array) or total > room:
        return _written_at(cache, new, _as_array(starts), max(total, room))
    end = starts + new.shape[2]
    zeros = xp.zeros((batch, heads, room - end, width), dtype=cache.dtype)
    return update_slice(_written_in_place(cache, new, starts), zeros, (0, 0, end, 0))


def _evicted(length: Places, room: Dim, window: int) -> Any:
    """The positions that a windowed cache has dropped. Once it is full, all go that the next step will not see."""
    gap = room - window + 1
    return (_at_least_zero(length - room) + gap - 1) // gap * gap


def _moved_up(cache: Array, by: Places, room: Dim) -> Array:
    if isinstance(by, Array):
        return xp.take_along_axis(cache, xp.minimum(xp.arange(room)[:, None] + by, cache.shape[2] - 1), axis=2)
    kept = cache[:, :, by : by + room]
    return xp.pad(kept, [(0, 0), (0, 0), (0, room - kept.shape[2]), (0, 0)])


def _as_cached(name: str, x: Array, cache: Array, kind: Quantization, scale: Array | None) -> Array:
    """Rounded, as later steps will find it."""
    if kind == "NONE":
        require(cache.dtype == x.dtype, f"past_{name} is {cache.dtype}, and the {name} {x.dtype}")
        return widen(x).astype(x.dtype)
    if cache.dtype != np.int8:
        raise Unsupported(f"a quantised cache of {cache.dtype}")
    if scale is None:
        raise InvalidModel(f"a quantised {name} needs its scale")
    return xp.clip(xp.round(widen(x) / scale), -128, 127).astype(np.int8)


def _scale_for(name: str, scale: Array | None, kind: Quantization, x: Array) -> Array | None:
    if scale is None or kind == "NONE":
        return None
    shape = (1, 1, 1, 1) if kind == "PER_TENSOR" else (1, x.shape[1], 1, x.shape[3])
    require(scale.size == shape[1] * shape[3], f"{name} has shape {list(scale.shape)}, and needs {list(shape)}")
    return xp.reshape(widen(scale), shape)


def _normalized(name: str, x: Array, weight: Array, epsilon: float) -> Array:
    require_shape(name, weight, x.shape[3:])
    return (Array(ops.normalize(widen(x).node, epsilon, False)) * widen(weight)).astype(x.dtype)


def _softmax_with_sink(scores: Array, sink: Array | None) -> Array:
    """A sink is one more score for each head, whose weight goes to no value."""
    if sink is None:
        return xp.softmax(scores)
    column = xp.broadcast_to(along(widen(sink), 1, 4), (*scores.shape[:-1], 1))
    return xp.softmax(xp.concat([scores, column], axis=-1))[..., :-1]


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    q: Array,
    k: Array | None,
    v: Array | None,
    past_k: Array | None,
    past_v: Array | None,
    last_positions: Array,
    total_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    query_seqlens: None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: Flag = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: Quantization = "NONE",
    kv_cache_bit_width: Literal[0, 8] = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: Flag = 0,
    scale: float = 0.0,
    sliding_window_cache: Flag = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Quantization = "NONE",
    site: Site,
) -> tuple[Array, ...]:
    """Rows may differ in length: a prompt is padded on the right, and the cache may have room to spare.

    That room is zeroed, unless past and present share a buffer. With keys of no steps, the cache is another layer's,
    already has this call's, and is returned as it is.
    """
    require((k is None) == (v is None), "key and value must be given together")
    if k is None or v is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = xp.split(split_heads(q, sum(counts)), counts, axis=1)
    else:
        require_shape("key", k, (*q.shape[:2], None), (*q.shape[:1], 0, None), query=q)
        require_shape("value", v, k.shape, key=k)
        q, k, v = split_heads(q, num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    require_heads(q, k, v, past_k, past_v)
    require(q.shape[3] > 0, "its heads are empty")
    require(past_k is not None or k_quant_type == v_quant_type == "NONE", "a quantised cache needs its past")
    past_k, past_v = (new[:, :, :0] if old is None else old for old, new in ((past_k, k), (past_v, v)))
    (batch, _, steps, _), total, room, window = q.shape, size(total_length), past_k.shape[2], local_window_size
    is_borrowed = steps > 0 and k.shape[2] == 0
    require(last_positions.size == batch, f"seqlens_k has shape {list(last_positions.shape)}, and needs [{batch}]")
    require_shape("head_sink", head_sink, (num_heads,))
    require_score_bias(attention_bias, q, total)
    shortest, longest = (position + 1 for position in extremes(last_positions))
    require(
        shortest > 0 and longest <= total and (sliding_window_cache == 1 or total <= room + k.shape[2]),
        f"lengths of {shortest} to {longest} and a total of {total} do not fit {room} cached and {k.shape[2]} new",
    )
    lengths: Places = shortest
    if steps > shortest or not (same(batch, 1) or shortest == longest):
        lengths = along(xp.flatten(last_positions).astype(xp.int64), 0, 4)
        starts: Places = lengths + (1 - steps) if steps <= shortest else _at_least_zero(lengths + (1 - steps))
        lengths = lengths + 1
    else:
        starts = shortest - steps

    require(
        (q_norm_weight is None) == (k_norm_weight is None), "q_norm_weight and k_norm_weight must be given together"
    )
    if q_norm_weight is not None and k_norm_weight is not None:
        q_epsilon, k_epsilon = (qk_norm_epsilon if own is None else own for own in (q_norm_epsilon, k_norm_epsilon))
        q = _normalized("q_norm_weight", q, q_norm_weight, q_epsilon)
        k = _normalized("k_norm_weight", k, k_norm_weight, k_epsilon)
    if do_rotary:
        if cos is None or sin is None:
            raise InvalidModel("do_rotary needs cos_cache and sin_cache")
        require_tables(cos, sin, None)
        require_shape("position_ids", positions, (batch, steps), query=q)
        turns = _as_array(starts)[:, 0, 0] + xp.arange(steps) if positions is None else positions
        cosines, sines = (rows_of(table, turns)[:, None] for table in (cos, sin))
        q = rotate(q, cosines, sines, rotary_interleaved).astype(q.dtype)
        k = k if is_borrowed else rotate(k, cosines, sines, rotary_interleaved).astype(k.dtype)
    scales = [_scale_for("k_scale", k_scale, k_quant_type, k), _scale_for("v_scale", v_scale, v_quant_type, v)]
    new = _as_cached("key", k, past_k, k_quant_type, scales[0]), _as_cached("value", v, past_v, v_quant_type, scales[1])

    # From here on, positions count from the first that the cache holds.
    is_shared, dropped = site.shares_buffer(1, 3) and site.shares_buffer(2, 4), None
    if sliding_window_cache:
        require(0 < window <= room, f"a windowed cache of {room} cannot hold a window of {window}")
        if attention_bias is not None or site.is_wanted(3):
            raise Unsupported("a windowed cache together with attention_bias or qk_output")
        if is_borrowed:  # its owner may have dropped keys that these queries see
            raise Unsupported("a windowed cache that is another layer's")
        evicted = _evicted(starts, room, window)
        starts, dropped = starts - evicted, _evicted(lengths, room, window) - evicted
        total = room + k.shape[2] if isinstance(starts, Array) else starts + steps
    caches = [past_k, past_v]
    if not is_borrowed:
        caches = [_written(cache, each, starts, total, is_shared) for cache, each in zip(caches, new)]
    seen = [cache[:, :, :total] for cache in caches]
    keys, values = (x if by is None else x.astype(np.float32) * by for x, by in zip(seen, scales))
    present = caches if dropped is None or total <= room else [_moved_up(cache, dropped, room) for cache in caches]

    has_sink = head_sink is not None or smooth_softmax == 1
    if not (softcap > 0 or has_sink or attention_bias is not None or site.is_wanted(3) or window == 0):
        offset, shifts = (0, xp.flatten(starts)) if isinstance(starts, Array) else (starts, None)
        y = attend_causally(q, keys, values, scale or 1 / math.sqrt(int(q.shape[-1])), offset, shifts, max(window, 0))
        return xp.flatten(y, 2).astype(q.dtype), *present
    if isinstance(starts, Array) or starts + steps < total:  # the room may hold NaN
        is_used = xp.arange(total)[:, None] < _as_array(starts) + steps
        keys, values = (xp.where(is_used, each, 0) for each in (keys, values))
    behind = _as_array(starts) + xp.arange(steps)[:, None] - xp.arange(total)
    visible = (behind >= 0) & (behind < window) if window >= 0 else behind >= 0
    masked = soft_capped(scores_of(q, keys, scale), softcap) + plus(as_bias(visible), attention_bias)
    weights = _softmax_with_sink(masked, xp.zeros(1) if head_sink is None and has_sink else head_sink)
    shown = weights if qk_output == 2 else xp.where(visible, masked, 0)
    return mixed(weights, values).astype(q.dtype), *present, shown.astype(q.dtype)
