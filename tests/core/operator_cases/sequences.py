"""Recurrent layers. Each result holds the outputs and then the final state."""

import numpy as np

from operator_cases.drawing import case


def scanned(state, tokens, step):
    """`step(state, token)` gives (output, state), for all sequences at once."""
    outputs = []
    for token in range(tokens):
        output, state = step(state, token)
        outputs.append(output)
    return np.concatenate([np.stack(outputs, 1).ravel(), state.ravel()])


def outer(a, b):
    return a[..., None] * b[..., None, :]


def applied(matrix, vector):
    return (matrix * vector[..., None, :]).sum(-1)


def heads_of_64(draw, count):
    """Operands of shape (sequences, tokens, heads, 64), and a state."""
    sequences, tokens, heads = draw.sizes(3, 1, 3)
    operands = draw.floats(count, sequences, tokens, heads, 64, low=-0.5, high=0.5)
    return operands, draw.floats(sequences, heads, 64, 64), tokens


def flat(*operands):
    return [operand.reshape(-1, *operand.shape[2:]) for operand in operands]


def packed(state, result):
    return state.reshape(len(state), -1), result.reshape(-1, 64 * state.shape[1])


@case("rwkv_wkv6")
def _(draw):
    (k, v, r, decay), state, tokens = heads_of_64(draw, 4)
    bonus = draw.floats(*k.shape[2:])

    def step(state, t):
        new = outer(k[:, t], v[:, t])
        return applied((state + bonus[..., None] * new).mT, r[:, t]), state * decay[:, t, ..., None] + new

    state, expected = packed(state, scanned(state, tokens, step))
    return [*flat(k, v, r), bonus, *flat(decay), state], expected


@case("gated_linear_attn")
def _(draw):
    (k, v, q, gate), state, tokens = heads_of_64(draw, 4)

    def step(state, t):
        state = state * gate[:, t, ..., None] + outer(k[:, t], v[:, t])
        return applied(state.mT, 0.5 * q[:, t]), state

    state, expected = packed(state, scanned(state, tokens, step))
    return [*flat(k, v, q, gate), state, 0.5], expected


@case("rwkv_wkv7")
def _(draw):
    (r, w, k, v, a, b), state, tokens = heads_of_64(draw, 6)

    def step(state, t):
        state = state * w[:, t, :, None] + outer(v[:, t], k[:, t]) + outer(applied(state, a[:, t]), b[:, t])
        return applied(state, r[:, t]), state

    state, expected = packed(state, scanned(state, tokens, step))
    return [*flat(r, w, k, v, a, b), state], expected


def register_delta_net(name, *settings):
    @case(name)
    def _(draw):
        sequences, tokens, heads = draw.sizes(3, 1, 3)
        q, k, v = draw.floats(3, sequences, tokens, heads, 16, low=-0.5, high=0.5)
        gate, beta = draw.floats(2, sequences, tokens, heads, 1, low=0, high=0.5)
        state = draw.floats(sequences, heads, 16, 16)

        def step(state, t):
            state = state * np.exp(-gate[:, t, ..., None])
            state = state + outer((v[:, t] - applied(state, k[:, t])) * beta[:, t], k[:, t])
            return applied(state, q[:, t]) / 4, state

        return [q, k, v, -gate, beta, state, *settings], scanned(state, tokens, step).reshape(-1, 16 * heads)


register_delta_net("gated_delta_net", 1)
register_delta_net("gated_delta_net_ext", None, None, None, None, False)


@case("ssm_conv")
def _(draw):
    kernel = draw.floats(*draw.sizes(2))
    x = draw.floats(draw.size(), len(kernel), draw.size(4, 9))
    return [x, kernel], np.einsum(
        "sctk,ck->stc", np.lib.stride_tricks.sliding_window_view(x, kernel.shape[1], 2), kernel
    )


@case("ssm_scan")
def _(draw):
    sequences, tokens, heads = draw.sizes(3, 1, 3)
    states, ids = draw.floats(3, heads, 16, 128), draw.indices(3, sequences)
    x, delta = draw.floats(sequences, tokens, heads, 16), draw.floats(sequences, tokens, heads)
    decay, (b, c) = draw.floats(heads, 1, high=0), draw.floats(2, sequences, tokens, 1, 128)

    def step(state, t):
        rate = np.log1p(np.exp(delta[:, t, :, None]))
        state = state * np.exp(rate * decay)[..., None] + outer(x[:, t] * rate, b[:, t])
        return applied(state, c[:, t]), state

    return [states, x, delta, decay, b, c, ids, 1], scanned(states[ids], tokens, step)
