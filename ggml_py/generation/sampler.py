"""The host's share of sampling: the feeds of `sampling.py`, and each row's random numbers."""

from collections.abc import Sequence

import numpy as np

from ggml_py.errors import InvalidModel
from ggml_py.generation import sampling
from ggml_py.generation.batch import Batch
from ggml_py.generation.options import GenerationOptions
from ggml_py.generation.session import NOISE, RANKS, REDRAWN, REJECTED, SEEN, SETTINGS, TOKEN, WEIGHTS
from ggml_py.ir.sizes import round_up

_DRAWS = 2  # that are tried against top_p in one run
_RANKS_STEP, _SEEN_STEP = 32, 512  # sizes are rounded up, so that one plan serves many
_TINY, _HUGE = 1e-30, 1e30  # which float32 holds, with room to multiply


class Sampler:
    def __init__(self, options: GenerationOptions, vocabulary: int, prompts: Sequence[Sequence[int]]) -> None:
        self._generators = [np.random.default_rng(options.seed) for _ in prompts]  # so no row depends on the others
        self._seen = [dict.fromkeys(each) for each in prompts] if options.repetition_penalty != 1 else None
        self._feeds: dict[str, np.ndarray] = {}
        self._noise_shape: tuple[int, int] | None = None
        self._rejects, self._vocabulary = False, vocabulary
        if not options.is_greedy or self._seen:
            sharpness = 1 / max(options.temperature, _TINY)
            settings = [sharpness, options.top_p, options.min_p, options.repetition_penalty]
            self._feeds[SETTINGS] = np.clip(settings, _TINY, _HUGE).astype(np.float32)
        if options.is_greedy:
            return
        if 0 < options.top_k < vocabulary:
            places = min(int(round_up(options.top_k, _RANKS_STEP)), vocabulary)
            self._feeds[RANKS] = (np.arange(places) < options.top_k).astype(np.float32)
            self._noise_shape = 1, places
        else:
            self._rejects = options.top_p < 1
            self._noise_shape = _DRAWS if self._rejects else 1, sampling.BLOCK - vocabulary // -sampling.BLOCK

    def keep(self, rows: Sequence[int]) -> None:
        self._generators = [self._generators[row] for row in rows]
        self._seen = self._seen and [self._seen[row] for row in rows]
        self._feeds.pop(SEEN, None)

    def step(self, batch: Batch, tokens: list[int]) -> list[int]:
        """Run the model on a token for each row, and choose the next ones."""
        feeds = self._feeds
        if self._seen:
            self._note_seen(self._seen, tokens)
        if self._noise_shape:
            feeds[NOISE] = self._noise(range(len(tokens)))
        chosen, *weights = batch.run([[token] for token in tokens], feeds, TOKEN, WEIGHTS if self._rejects else None)
        tokens = chosen.numpy().tolist()
        if self._vocabulary in tokens:
            raise InvalidModel("the model's logits are NaN or infinite; if it is in float16, it may have overflowed")
        while weights and (rows := [row for row, token in enumerate(tokens) if token < 0]):
            rejected = np.maximum(-1 - np.array(tokens), 0)[:, None]
            again = {WEIGHTS: weights[0], SETTINGS: feeds[SETTINGS], NOISE: self._noise(rows), REJECTED: rejected}
            (redrawn,) = batch.session.run([REDRAWN], again)
            tokens = [int(new) if old < 0 else old for old, new in zip(tokens, redrawn)]
        return tokens

    def _noise(self, rows: Sequence[int]) -> np.ndarray:
        assert self._noise_shape
        noise = np.zeros((len(self._generators), *self._noise_shape), np.float32)
        for row in rows:
            self._generators[row].standard_exponential(dtype=np.float32, out=noise[row])
        return np.maximum(noise, _TINY, out=noise)

    def _note_seen(self, seen: list[dict[int, None]], tokens: list[int]) -> None:
        """A row of the feed has each of its tokens, and then the first over again."""
        for row, token in zip(seen, tokens):
            row[token] = None
        most = max(map(len, seen))
        if SEEN not in self._feeds or most > self._feeds[SEEN].shape[1]:
            width = int(round_up(most, _SEEN_STEP))
            self._feeds[SEEN] = np.array([[*row, *[next(iter(row))] * (width - len(row))] for row in seen])
        for row, feed in zip(seen, self._feeds[SEEN]):
            feed[len(row) - 1] = next(reversed(row))
