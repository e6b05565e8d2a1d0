"""Choosing the next token, traced into the model's own plan. No step sorts the whole vocabulary.

A draw is an exponential race: of weights divided by exponential noise, each is the largest in proportion to its weight.
A race among blocks of tokens, and then one within the winning block, needs little noise.
"""

import itertools

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.indexing import take_by_row

BLOCK = 256  # tokens
_FAN = 16  # scores that one stands for, at each level of the search for the largest


def next_token(
    logits: Array, settings: Array | None, noise: Array | None, ranks: Array | None, seen: Array | None
) -> tuple[Array, Array]:
    """Each row's token, and what `redraw` needs if there are several draws, which are tried against top_p.

    `settings` are 1 / temperature, top_p, min_p and the repetition penalty. `noise` is [rows, draws, n], or None for
    greedy. `ranks` is 1 for each of the top_k places, and then 0. `seen` has the tokens to penalise.

    A row whose largest logit is not finite gets the size of the vocabulary, which is no token.
    """
    scores = (logits[:, -1] if logits.ndim == 3 else logits).astype(xp.float32)
    token, weights = _choose(scores, settings, noise, ranks, seen)
    return xp.where(xp.isfinite(xp.max(scores, axis=1)), token, int(scores.shape[1])), weights


def _choose(
    scores: Array, settings: Array | None, noise: Array | None, ranks: Array | None, seen: Array | None
) -> tuple[Array, Array]:
    if settings is None:
        return xp.argmax(scores, axis=1), scores
    sharpness, top_p, min_p, penalty = xp.unstack(settings)
    if seen is not None:
        repeated = xp.take_along_axis(scores, seen)
        scores = xp.put_along_axis(scores, seen, xp.where(repeated < 0, repeated * penalty, repeated / penalty), axis=1)
    if noise is None:
        return xp.argmax(scores, axis=1), scores
    if ranks is not None:
        scores, tokens = _largest(scores, int(ranks.shape[0]))
        weights = xp.exp((scores - scores[:, :1]) * sharpness) * ranks
        sums = xp.cumulative_sum(weights, axis=1)
        is_kept = ((sums - weights) / sums[:, -1:] < top_p) & (weights >= min_p)
        winner = xp.argmax(xp.where(is_kept, weights / noise[:, 0], 0), axis=1, keepdims=True)
        return take_by_row(tokens, winner)[:, 0], weights
    weights = xp.exp((scores - xp.max(scores, axis=1, keepdims=True)) * sharpness)
    eligible = weights * (weights >= min_p)
    if noise.shape[1] == 1:
        return _draw(eligible, noise)[:, 0], weights
    return _within_top_p(_draw(eligible, noise), weights, top_p), weights


def redraw(weights: Array, settings: Array, noise: Array, rejected: Array) -> Array:
    """Again, among the tokens that outweigh one which top_p has rejected."""
    floor = xp.take_along_axis(weights, rejected)
    return _within_top_p(_draw(weights * (weights > floor), noise), weights, settings[1])


def _within_top_p(drawn: Array, weights: Array, top_p: Array) -> Array:
    """Rejection sampling: the first drawn token that is in the nucleus. If none is, -1 - the first."""
    is_heavier = weights[:, None] > take_by_row(weights, drawn)[..., None]
    is_rejected = xp.sum(weights[:, None] * is_heavier, axis=2) >= top_p * xp.sum(weights, axis=1, keepdims=True)
    token = -1 - drawn[:, 0]
    for draw in reversed(range(int(drawn.shape[1]))):
        token = xp.where(is_rejected[:, draw], token, drawn[:, draw])
    return token


def _draw(weights: Array, noise: Array) -> Array:
    """[rows, draws] tokens."""
    blocks = xp.reshape(_padded(weights, BLOCK, 0), (weights.shape[0], -1, BLOCK))
    block = xp.argmax(xp.sum(blocks, axis=2)[:, None] / noise[..., BLOCK:], axis=2)
    return block * BLOCK + xp.argmax(take_by_row(blocks, block) / noise[..., :BLOCK], axis=2)


def _largest(scores: Array, count: int) -> tuple[Array, Array]:
    """Each row's largest scores in falling order, and their places. They lie in the groups with the largest maxima."""
    depth = next(each for each in itertools.count() if scores.shape[1] <= count * _FAN ** (each + 1))
    levels = [_padded(scores, _FAN**depth, -xp.inf)]
    for _ in range(depth):
        levels.append(xp.max(xp.reshape(levels[-1], (scores.shape[0], _FAN, -1)), axis=1))
    candidates = levels[-1]
    best = order = xp.argsort(candidates, descending=True)[:, :count]
    for level in reversed(levels[:-1]):
        places = xp.flatten(best[:, None] + xp.arange(_FAN)[:, None] * (level.shape[1] // _FAN), 1)
        candidates = take_by_row(level, places)
        order = xp.argsort(candidates, descending=True)[:, :count]
        best = take_by_row(places, order)
    return take_by_row(candidates, order), best


def _padded(x: Array, multiple: int, value: float) -> Array:
    missing = -int(x.shape[1]) % multiple
    return xp.pad(x, [(0, 0), (0, missing)], value=value) if missing else x
