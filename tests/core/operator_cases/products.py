import numpy as np

import ggml_py as gg
from operator_cases.drawing import case, grouped, softmax, tiled, with_inplace


def sides(draw):
    return [draw.choice(1, 3, 12, 40, 64) for _ in range(3)]


@case("mul_mat")
def _(draw):
    batch, (m, n, k) = draw.sizes(2), sides(draw)
    a, b = draw.floats(*draw.divisor_shape(batch), m, k), draw.floats(*batch, n, k)
    return [a, b], b @ grouped(a, batch).swapaxes(2, 3)


@case("mul_mat_id")
def _(draw):
    count, (m, tokens, k) = draw.size(), sides(draw)
    experts, used = draw.floats(count, m, k), draw.size(1, count)
    ids = np.argsort(draw.floats(tokens, count))[:, :used].astype(np.int32)
    x = draw.floats(tokens, draw.choice(1, used), k)
    return [experts, x, ids], (experts[ids] @ x[..., None])[..., 0]


@case("out_prod")
def _(draw):
    batch, (m, n, k) = draw.sizes(2), sides(draw)
    a, b = draw.floats(*draw.divisor_shape(batch), k, m), draw.floats(*batch, k, n)
    return [a, b], b.swapaxes(2, 3) @ grouped(a, batch)


@case("solve_tri")
def _(draw):
    batch, side = draw.sizes(2), draw.choice(1, 5)
    a, b = np.tril(draw.floats(*batch, side, side)) + 4 * np.eye(side), draw.floats(*batch, side, 3)
    return [a, b, True, True, False], np.linalg.solve(a, b)


def attended(q, k, v, mask):
    scores = 0.25 * q @ grouped(k, q.shape).swapaxes(2, 3) + mask
    return (softmax(scores) @ grouped(v, q.shape)).swapaxes(1, 2)


@case("flash_attn_ext")
def _(draw):
    batch, heads, queries, keys = draw.size(1, 2), draw.size(1, 2), draw.choice(1, 9), draw.choice(1, 7, 70)
    q, (k, v) = draw.floats(batch, heads * draw.size(1, 2), queries, 16), draw.floats(2, batch, heads, keys, 16)
    mask = draw.choice(None, draw.halves(queries, keys))
    return [q, k, v, mask, 0.25, 0.0, 0.0], attended(q, k, v, 0 if mask is None else mask)


@case("flash_attn_ext_rows")
def _(draw):
    batch, heads, queries, keys = draw.sizes(4)
    q, (k, v) = draw.floats(batch, heads, queries, 8), draw.floats(2, heads, 6, 8)
    rows, mask = draw.indices(6, batch, keys), draw.halves(batch, 1, queries, keys)
    expected = attended(q, k[:, rows].swapaxes(0, 1), v[:, rows].swapaxes(0, 1), mask)
    return [q, k, v, mask, rows, 0.25, 0.0, 0.0], expected


@case("lightning_indexer")
def _(draw):
    batch, heads, queries, keys = draw.sizes(4)
    q, k = draw.floats(batch, queries, heads, 128), draw.floats(batch, keys, 1, 128)
    weights, mask = draw.floats(batch, 1, queries, heads), draw.halves(batch, 1, queries, keys)
    scores = np.maximum(np.einsum("bqhd,bkd->bqhk", q, k[:, :, 0]), 0)
    return [q, k, weights, mask], np.einsum("bqhk,boqh->boqk", scores, weights) + mask


def rotated(x, angles, interleaved):
    """Rotate the first pairs of each row by `angles`, of shape (tokens, pairs)."""
    pairs, result = angles.shape[1], x.copy()
    halves = (np.s_[..., :pairs], np.s_[..., pairs : 2 * pairs])
    real, imaginary = (np.s_[..., : 2 * pairs : 2], np.s_[..., 1 : 2 * pairs : 2]) if interleaved else halves
    turned = (x[real] + 1j * x[imaginary]) * np.exp(1j * angles[:, None])
    result[real], result[imaginary] = turned.real, turned.imag
    return result


def rope_inputs(draw, base):
    pairs = draw.size(3, 6)
    x = draw.floats(*draw.sizes(3), 2 * (pairs + draw.size(0, 2)))
    return x, pairs, base ** (-np.arange(pairs) / pairs)


@with_inplace("rope")
def _(draw):
    (x, pairs, speeds), mode = rope_inputs(draw, 10000.0), draw.choice(gg.RopeMode.NORMAL, gg.RopeMode.NEOX)
    positions = draw.indices(9, x.shape[1])
    return [x, positions, 2 * pairs, mode], rotated(x, positions[:, None] * speeds, mode == gg.RopeMode.NORMAL)


def register_rope(names, suffix, direction):
    settings = [0, 100.0, 0.5, 0.0, 1.0, 0.0, 0.0]

    @names(f"rope_ext{suffix}")
    def _(draw):
        (x, pairs, speeds), mode = rope_inputs(draw, 100.0), draw.choice(gg.RopeMode.NORMAL, gg.RopeMode.NEOX)
        positions, factors = draw.indices(9, x.shape[1]), draw.floats(pairs, low=1)
        angles = direction * 0.5 * positions[:, None] * speeds / factors
        return [x, positions, factors, 2 * pairs, mode, *settings], rotated(x, angles, mode == gg.RopeMode.NORMAL)

    @names(f"rope_multi{suffix}")
    def _(draw):
        x, pairs, speeds = rope_inputs(draw, 100.0)
        positions, sections = draw.indices(9, 4, x.shape[1]), [pairs - 2, 1, 1, 0]
        angles = direction * 0.5 * positions.repeat(sections, 0).T * speeds
        arguments = [x, positions.ravel(), None, 2 * pairs, sections, gg.RopeMode.MROPE, *settings]
        return arguments, rotated(x, angles, interleaved=False)


register_rope(with_inplace, "", 1)
register_rope(case, "_back", -1)


@case("dsv4_hc_pre")
def _(draw):
    x = draw.floats(draw.size(), 4, draw.size(1, 9))
    weights = draw.floats(*x.shape[:2])
    return [x, weights], (x * weights[..., None]).sum(1)


@case("dsv4_hc_pre_gated")
def _(draw):
    x, gate = draw.floats(2, draw.size(), 4, draw.size(1, 9))
    return [x, gate, 0.5], 0.5 * (x / (1 + np.exp(-gate))).sum(1)


@case("dsv4_hc_post")
def _(draw):
    tokens, width = draw.sizes(2)
    x, residual, post = draw.floats(tokens, width), draw.floats(tokens, 4, width), draw.floats(tokens, 4)
    mixing = draw.choice(None, draw.floats(tokens, 4, 4))
    mixed = residual if mixing is None else mixing.swapaxes(1, 2) @ residual
    return [x, residual, post, mixing], x[:, None] * post[..., None] + mixed


@case("dsv4_hc_comb")
def _(draw):
    mixes, scale, base, rounds = draw.floats(draw.size(), 24), draw.floats(3), draw.floats(24), draw.size()
    mixing = softmax((mixes * scale[2] + tiled(base[None], mixes.shape))[:, 8:].reshape(-1, 4, 4)) + 1e-6
    for axis in [1] + [2, 1] * (rounds - 1):
        mixing = mixing / (mixing.sum(axis, keepdims=True) + 1e-6)
    return [mixes, scale, base, 1e-6, rounds], mixing
