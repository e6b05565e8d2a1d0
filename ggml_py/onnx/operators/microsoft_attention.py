"""ONNX Runtime's attention operators. An input annotated `None` is one that we refuse."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.ir.ops import require
from ggml_py.ir.sizes import Dim, Shape
from ggml_py.onnx.operators.attention import (
    as_bias,
    merge_heads,
    require_heads,
    require_tables,
    rotary_embedding,
    share_heads,
    split_heads,
)
from ggml_py.onnx.operators.common import along, require_shape, rows_of, scalar, widen
from ggml_py.onnx.operators.microsoft_fused import MICROSOFT, plus
from ggml_py.onnx.registry import Flag, operator

MASK_FILTER = -10000.0


def scores_of(q: Array, k: Array, scale: float) -> Array:
    return widen(q) @ widen(share_heads(k, q.shape[1])).mT * (scale or 1 / math.sqrt(int(q.shape[-1])))


def mixed(weights: Array, v: Array) -> Array:
    return merge_heads(weights @ widen(share_heads(v, weights.shape[1]))).astype(v.dtype)


def _sum(*biases: Array | None) -> Array | None:
    given = [widen(bias) for bias in biases if bias is not None]
    return sum(given[1:], given[0]) if given else None


def require_score_bias(bias: Array | None, q: Array, keys: Dim) -> None:
    batch, heads, queries, _ = q.shape
    require_shape("attention_bias", bias, *((b, h, queries, keys) for b in (batch, 1) for h in (heads, 1)), query=q)


def _require_mask(name: str, mask: Array | None, q: Array, keys: Dim, *others: Shape) -> None:
    batch, _, queries, _ = q.shape
    require_shape(name, mask, (batch, keys), (batch, queries, keys), (batch,), (3 * batch + 2,), *others, query=q)


def _unpadded(mask: Array, batch: Dim, keys: Dim) -> Array:
    """Which keys count, from a mask of 0 and 1; or from each row's end, which may be followed by each row's start."""
    if mask.ndim > 1:
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    before_end = xp.arange(keys) < along(mask[:batch], 0, 4)
    return before_end & (xp.arange(keys) >= along(mask[batch:], 0, 4)) if mask.shape[0] == 2 * batch else before_end


def _masked_scores(
    q: Array,
    k: Array,
    past: Dim,
    mask: Array | None,
    bias: Array | None,
    causal: int,
    filter_value: float,
    scale: float,
) -> Array:
    """Padding lowers a score by `filter_value`, so a row that is all padding still has weights."""
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    require_score_bias(bias, q, keys)
    padding = None if mask is None else xp.where(_unpadded(mask, batch, keys), 0.0, filter_value)
    future = as_bias(xp.arange(keys) <= xp.arange(queries)[:, None] + past) if causal and queries > 1 else None
    return plus(scores_of(q, k, scale), _sum(padding, future, bias))


def require_projection(x: Array, w: Array, bias: Array | None) -> None:
    require_shape("the input", x, (None, None, None))
    require_shape("weights", w, (x.shape[2], None), input=x)
    require_shape("bias", bias, w.shape[1:], weights=w)


def packed_attention(
    projected: Array,
    widths: Sequence[int] | None,
    heads: int,
    mask: Array | None,
    past: Array | None,
    bias: Array | None,
    causal: int,
    filter_value: float,
    scale: float,
) -> Array | tuple[Array, Array]:
    """Self-attention, from queries, keys and values that lie side by side on the last axis."""
    q, k, v = (split_heads(part, heads) for part in xp.split(projected, widths or 3, axis=-1))
    if past is not None:
        require_shape("past", past, (2, *k.shape[:2], None, k.shape[3]), key=k)
        k, v = xp.concat([past[0], k], axis=2), xp.concat([past[1], v], axis=2)
    _require_mask("mask_index", mask, q, k.shape[2], (2 * q.shape[0],), (q.shape[0], 1), (1, 1))
    scores = _masked_scores(q, k, k.shape[2] - q.shape[2], mask, bias, causal, filter_value, scale)
    y = mixed(xp.softmax(scores), v)
    return (y, xp.stack([k, v])) if k.shape == v.shape else y


@operator("Attention", domain=MICROSOFT)
def attention(
    x: Array,
    w: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_sequence_length: None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = MASK_FILTER,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: Sequence[int] | None = None,
    rotary_embedding_dim: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> Array | tuple[Array, Array]:
    require_projection(x, w, bias)
    return packed_attention(
        plus(x @ w, bias),
        qkv_hidden_sizes,
        num_heads,
        mask,
        past,
        attention_bias,
        unidirectional,
        mask_filter_value,
        scale,
    )


def _as_heads(q: Array, k: Array | None, v: Array | None, bias: Array | None, heads: int) -> list[Array]:
    """[batch, heads, steps, size], from any of MultiHeadAttention's layouts."""
    parts = [part for part in (q, k, v) if part is not None]
    if parts[-1].ndim == 5:
        parts[-1:] = (xp.flatten(part, 2) for part in xp.unstack(parts[-1], axis=3))
    require(len(parts) == 3, "needs a query, a key and a value, apart or packed")
    q, k, v = parts
    require_shape("query", q, (None, None, None))
    batch, _, width = q.shape
    require_shape("key", k, (batch, None, width), (batch, heads, None, None), query=q)
    require_shape("value", v, (*k.shape[:-1], None), key=k)
    require_shape("bias", bias, (2 * width + v.shape[-1] * (heads if v.ndim == 4 else 1),), query=q, value=v)
    # Keys and values that come as heads were projected earlier, bias and all.
    biases = [None] * 3 if bias is None else [bias[:width], bias[width : 2 * width], bias[2 * width :]]
    return [part if part.ndim == 4 else split_heads(plus(part, own), heads) for part, own in zip(parts, biases)]


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    q: Array,
    k: Array | None = None,
    v: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    attention_bias: Array | None = None,
    past_k: Array | None = None,
    past_v: Array | None = None,
    past_sequence_length: None = None,
    cache_indirection: None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASK_FILTER,
    scale: float = 0.0,
    unidirectional: Flag = 0,
) -> tuple[Array, Array, Array, Array]:
    q, k, v = _as_heads(q, k, v, bias, num_heads)
    require_heads(q, k, v, past_k, past_v)
    past: Dim = 0
    if past_k is not None and past_v is not None:
        past, k, v = past_k.shape[2], xp.concat([past_k, k], axis=2), xp.concat([past_v, v], axis=2)
    _require_mask("key_padding_mask", mask, q, k.shape[2])
    scores = _masked_scores(q, k, past, mask, attention_bias, unidirectional, mask_filter_value, scale)
    return mixed(xp.softmax(scores), v), k, v, scores.astype(q.dtype)


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: Flag = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """A lone position is that of the first step. `scale` has no effect in ONNX Runtime either."""
    require(
        x.ndim in (3, 4) and cos.ndim == 2 and cos.shape[1] > 0,
        f"cannot turn {list(x.shape)} by a table of {list(cos.shape)}",
    )
    if positions.ndim < 2:
        positions = xp.broadcast_to(scalar(positions) + xp.arange(x.shape[-2]), (x.shape[0], x.shape[-2]))
    heads = num_heads if rotary_embedding_dim else int(x.shape[-1] // (2 * cos.shape[1]))
    return rotary_embedding(
        x, cos, sin, positions, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=rotary_embedding_dim
    )


@operator("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    mrope_section: Sequence[int],
    interleaved: Flag = 0,
    is_packed_batching: Literal[0] = 0,
    mrope_layout: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """A token has three positions. Each angle follows one: by sections, or with layout 1 in turn."""
    require_tables(cos, sin, None)
    pairs = int(cos.shape[1])
    require(x.ndim in (3, 4) and pairs > 0, f"cannot turn {list(x.shape)} by a table of {list(cos.shape)}")
    require_shape("position_ids", positions, (3, x.shape[0], x.shape[-2]), input=x)
    require(
        len(mrope_section) == 3 and min(mrope_section) >= 0 and sum(mrope_section) == pairs,
        f"mrope_section {list(mrope_section)} must be three counts that add up to {pairs}",
    )
    follows = np.repeat(np.arange(3), mrope_section)
    if mrope_layout:
        turn, round_ = np.arange(pairs) % 3, np.arange(pairs) // 3
        follows = np.where(round_ < np.array(mrope_section)[turn], turn, 0)

    def angles(table: Array) -> Array:
        time, height, width = xp.unstack(widen(rows_of(table, positions)))
        return xp.where(follows == 0, time, xp.where(follows == 1, height, width)) * scale

    heads = num_heads if rotary_embedding_dim else int(x.shape[-1] // (2 * pairs))
    settings = {"interleaved": interleaved, "num_heads": heads, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(x, angles(cos), angles(sin), **settings)  # type: ignore[arg-type]
