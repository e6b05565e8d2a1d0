"""The recurrent layers of hybrid language models, in ONNX's domain and in ONNX Runtime's."""

import math
from typing import Literal

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.ir import ops
from ggml_py.ir.ops import require
from ggml_py.onnx.operators.activations import softplus
from ggml_py.onnx.operators.common import along, narrow, require_floats, require_shape, widen
from ggml_py.onnx.operators.microsoft_fused import MICROSOFT
from ggml_py.onnx.registry import operator
from ggml_py.onnx.site import Site

Activation = Literal["none", "silu", "swish"]
UpdateRule = Literal["linear", "gated", "delta", "gated_delta"]


@operator("CausalConvWithState", since=27)
def causal_conv_with_state(
    x: Array,
    w: Array,
    bias: Array | None = None,
    past: Array | None = None,
    *,
    activation: Activation = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    require_shape("input", x, (None, None, None))
    batch, channels, steps = x.shape
    require_shape("weight", w, (channels, 1, None), input=x)
    require(
        dilation > 0 and w.shape[2] > 0, f"the dilation ({dilation}) and the window ({w.shape[2]}) must be positive"
    )
    history = (w.shape[2] - 1) * dilation
    require_shape("bias", bias, (channels,), input=x)
    require_shape("past_state", past, (batch, channels, history), input=x, weight=w)
    whole = xp.concat([xp.zeros((batch, channels, history), dtype=x.dtype) if past is None else past, x], axis=2)
    y = xp.conv(widen(whole), widen(w), dilations=[dilation], groups=int(channels))
    y = y if bias is None else y + along(widen(bias), 1, 3)
    return narrow(y if activation == "none" else xp.silu(y), x.dtype), whole[:, :, steps:]


@operator("CausalConvWithState", domain=MICROSOFT)
def microsoft_causal_conv_with_state(
    x: Array,
    w: Array,
    bias: Array | None = None,
    past: Array | None = None,
    *,
    activation: Activation = "none",
    channels_last: Literal[0] = 0,
    dilation: int = 1,
    ndim: Literal[1] = 1,
    state_window: Literal[0] = 0,
) -> tuple[Array, Array]:
    return causal_conv_with_state(x, w, bias, past, activation=activation, dilation=dilation)


def _by_head(name: str, x: Array, heads: int, count: int) -> Array:
    """As [batch, steps, count, size], with each head repeated if there are fewer."""
    require(heads > 0 and x.shape[2] % heads == 0, f"cannot split {name} {list(x.shape)} into {heads} heads")
    split = xp.reshape(widen(x), (*x.shape[:2], heads, x.shape[2] // heads))
    return split if count == heads else xp.repeat(split, count // heads, axis=2)


def _recurrence(operands: list[Array], state: Array, retrieves: bool) -> tuple[Array, Array]:
    """The outputs by head, and the last state."""
    (q, _, v, *_), nodes = operands, [each.node for each in (*operands, state)]
    shape = (*q.shape[:-1], v.shape[-1])
    if q.shape[1] == 0:
        return xp.zeros(shape), state
    both = Array(ops.linear_attention(nodes, retrieves))
    y, last = xp.split(both, [both.size - state.size, state.size])
    return xp.reshape(y, shape), xp.reshape(last, state.shape)


@operator("LinearAttention", since=27)
def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: UpdateRule = "gated_delta",
    v_num_heads: int = 0,
    site: Site,
) -> tuple[Array, ...]:
    """There is a state for each head of the values. `chunk_size` is only a hint."""
    heads, is_gated, retrieves = v_num_heads or kv_num_heads, "gated" in update_rule, "delta" in update_rule
    require(
        min(heads, q_num_heads, kv_num_heads) > 0
        and heads % kv_num_heads == 0
        and (q_num_heads == kv_num_heads if v_num_heads else q_num_heads % heads == 0),
        f"{q_num_heads} query heads, {kv_num_heads} key heads and {heads} value heads do not go together",
    )
    for name, given, is_needed in ("decay", decay, is_gated), ("beta", beta, retrieves):
        require((given is not None) == is_needed, f"{update_rule} {'needs' if is_needed else 'takes no'} {name}")
    require_floats(query=q, key=k, value=v, past_state=past, decay=decay, beta=beta)
    require_shape("query", q, (None, None, None))
    rows, dtype = q.shape[:2], q.dtype
    for name, x in ("key", k), ("value", v):
        require_shape(name, x, (*rows, None), query=q)
    k, v = _by_head("key", k, kv_num_heads, heads), _by_head("value", v, heads, heads)
    size, sharers = k.shape[3], max(q_num_heads // heads, 1)
    require(size > 0 and v.shape[3] > 0, "its heads are empty")
    require_shape("query", q, (*rows, q_num_heads * size))
    require_shape("decay", decay, (*rows, heads), (*rows, heads * size))
    require_shape("beta", beta, (*rows, heads), (*rows, 1))
    require_shape("past_state", past, (rows[0], heads, size, v.shape[3]))
    q = _by_head("query", q, q_num_heads, heads * sharers) * (scale or 1 / math.sqrt(int(size)))
    operands = [
        xp.reshape(q, (*rows, heads, sharers, size)),
        k,
        v,
        xp.zeros((*rows, heads, 1)) if decay is None else _by_head("decay", decay, heads, heads),
        xp.broadcast_to(xp.ones(()) if beta is None else widen(beta)[..., None], (*rows, heads, 1)),
    ]
    first = xp.zeros((rows[0], heads, size, v.shape[3])) if past is None else widen(past)
    y, last = _recurrence(operands, first, retrieves)
    results = [last]
    if site.is_wanted(2):

        def step(carry: tuple[Array, ...], token: tuple[Array, ...]) -> tuple[list[Array], list[Array]]:
            _, state = _recurrence([each[:, None] for each in token], carry[0], retrieves)
            return [state], [state]

        _, (states,) = xp.scan(step, [first], [xp.moveaxis(each, 1, 0) for each in operands])
        results.append(xp.moveaxis(states, 0, 1))
    return narrow(xp.flatten(y, 2), dtype), *(each.astype(dtype if past is None else past.dtype) for each in results)


@operator("LinearAttention", domain=MICROSOFT)
def microsoft_linear_attention(
    q: Array,
    k: Array,
    v: Array,
    past: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: Literal[0] = 0,
    update_rule: UpdateRule = "gated_delta",
    site: Site,
) -> tuple[Array, ...]:
    """With fewer heads of queries than of values, the keys may have either number."""
    require(q_num_heads > 0 and q.ndim == k.ndim == 3, f"cannot split {list(q.shape)} into {q_num_heads} heads")
    heads = {"q_num_heads": q_num_heads, "kv_num_heads": kv_num_heads}
    if q_num_heads < kv_num_heads and k.shape[2] == q.shape[2]:
        heads |= {"kv_num_heads": q_num_heads, "v_num_heads": kv_num_heads}
    elif q_num_heads < kv_num_heads and kv_num_heads % q_num_heads == 0:
        q = xp.flatten(_by_head("query", q, q_num_heads, kv_num_heads), 2).astype(q.dtype)
        heads["q_num_heads"] = kv_num_heads
    decay, beta = decay if "gated" in update_rule else None, beta if "delta" in update_rule else None
    return linear_attention(q, k, v, past, decay, beta, **heads, scale=scale, update_rule=update_rule, site=site)


@operator("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(a: Array, bias: Array, scale: Array, b: Array | None = None) -> tuple[Array, ...]:
    """The decay, and any beta."""
    require_shape("a", a, (None, None, None))
    for name, x in ("dt_bias", bias), ("decay_scale", scale):
        require_shape(name, x, a.shape[2:], a=a)
    require_shape("b", b, a.shape, a=a)
    decay = narrow(scale * softplus(widen(a) + bias), a.dtype)
    return (decay,) if b is None else (decay, narrow(xp.sigmoid(widen(b)), b.dtype))


@operator("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(
    x: Array,
    scale: Array,
    gate: Array,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Array:
    """Of each stretch of the last axis that is as long as `scale`."""
    require_shape("scale", scale, (None,))
    require_shape("gate", gate, x.shape, X=x)
    size = scale.shape[0]
    require(
        x.ndim > 0 and size > 0 and x.shape[-1] % size == 0, f"cannot normalise {list(x.shape)} in groups of {size}"
    )
    groups, gates = (xp.reshape(widen(each), (*x.shape[:-1], x.shape[-1] // size, size)) for each in (x, gate))
    y = Array(ops.normalize(groups.node, epsilon, False)) * widen(scale)
    return xp.reshape(narrow(y * (xp.sigmoid if activation == "sigmoid" else xp.silu)(gates), x.dtype), x.shape)


@operator("GatedAdd", domain=MICROSOFT)
def gated_add(x: Array, y: Array, gate: Array, gate_weight: None = None) -> Array:
    require_shape("Y", y, x.shape, X=x)
    require_shape("gate", gate, (*x.shape[:-1], 1), X=x)
    return x + y * gate
