"""Synthetic inputs for the zoo's models. Each function takes a generator and the dimensions that vary."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

Feeds = dict[str, np.ndarray]
Feeder = Callable[..., Feeds]

# fmt: off
# "The quick brown fox." in Piper's and Kokoro's phoneme ids.
PIPER_IDS = [41, 59, 3, 23, 35, 120, 74, 23, 3, 15, 88, 120, 14, 100, 26, 3, 19, 120, 51, 122, 23, 31, 10, 3]
KOKORO_IDS = [81, 83, 16, 53, 65, 156, 102, 53, 16, 44, 123, 156, 43, 135, 56, 16, 48, 156, 69, 158, 53, 61, 4, 16]
# fmt: on


def noise(rng: Generator, *shape: int, scale: float = 1.0) -> np.ndarray:
    return rng.standard_normal(shape, dtype=np.float32) * scale


def table(rng: Generator, rows: int) -> Feeds:
    return {"X": noise(rng, rows, 20)}


def image(name: str, low: float = -1.0, high: float = 1.0) -> Feeder:
    """NCHW images of coloured blocks with some grain, in the range [low, high]."""

    def feed(rng: Generator, batch: int, height: int, width: int) -> Feeds:
        blocks = rng.random((batch, 3, height // 16, width // 16), dtype=np.float32).repeat(16, 2).repeat(16, 3)
        return {name: low + (high - low) * np.clip(blocks + noise(rng, *blocks.shape, scale=0.05), 0, 1)}

    return feed


def sound(rng: Generator, batch: int, samples: int, rate: int = 16000) -> np.ndarray:
    """A harmonic tone per row, swelling four times a second, over faint noise."""
    time = np.arange(samples) / rate
    phase = 2 * np.pi * rng.uniform(110, 260, (batch, 1)) * time
    tone = sum(np.sin(k * phase) / k for k in range(1, 9)) * (0.15 + 0.1 * np.cos(8 * np.pi * time))
    return (tone + noise(rng, batch, samples, scale=0.005)).astype(np.float32)


def text(rng: Generator, batch: int, length: int) -> Feeds:
    """Token ids between BERT's markers; each row has more padding than the one before."""
    lengths: np.ndarray = length - np.arange(batch) * length // (2 * batch)
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(2000, 20000, (batch, length)) * mask
    ids[:, 0], ids[np.arange(batch), lengths - 1] = 101, 102
    return {"input_ids": ids, "attention_mask": mask}


def typed_text(rng: Generator, batch: int, length: int) -> Feeds:
    return text(rng, batch, length) | {"token_type_ids": np.zeros((batch, length), np.int64)}


def causal(layers: int, heads: int, head: int = 64) -> Feeder:
    """`new` tokens following a key/value cache of `past` positions."""

    def feed(rng: Generator, batch: int, new: int, past: int) -> Feeds:
        names = [f"past.{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]
        ids = rng.integers(256, 20000, (batch, new))
        mask: np.ndarray = np.ones((batch, past + new), np.int64)
        tokens = {"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(1)[:, past:] - 1}
        return tokens | {name: noise(rng, batch, heads, past, head, scale=0.5) for name in names}

    return feed


def transcript(rng: Generator, batch: int, length: int) -> Feeds:
    ids = rng.integers(256, 20000, (batch, length))
    ids[:, :4] = 50258, 50259, 50359, 50363  # start, English, transcribe, no timestamps
    audio = noise(rng, batch, 1500, 384)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "encoder_hidden_states": audio}


def piper(_: Generator, repeats: int) -> Feeds:
    """Both noise scales are zero, so the output is repeatable despite the graph's random ops."""
    ids = [1, 0, *(i for phoneme in PIPER_IDS * repeats for i in (phoneme, 0)), 2]
    return {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": np.array([0, 1, 0], "f4")}


def kokoro(rng: Generator, repeats: int) -> Feeds:
    """The style vector is random, not a real voice, so the waveform overshoots [-1, 1]."""
    ids = np.array([[0, *KOKORO_IDS * repeats, 0]])
    return {"input_ids": ids, "style": noise(rng, 1, 256, scale=0.1), "speed": np.ones(1, np.float32)}


def silero(rng: Generator, batch: int) -> Feeds:
    return {"input": sound(rng, batch, 576), "state": np.zeros((2, batch, 128), np.float32), "sr": np.array(16000)}


def spectrogram(rng: Generator, batch: int) -> Feeds:
    return {"input_features": noise(rng, batch, 80, 3000, scale=0.4)}


def file_bytes(rng: Generator, batch: int) -> Feeds:
    return {"bytes": rng.integers(32, 127, (batch, 2048), dtype=np.int32)}


def music(rng: Generator, batch: int) -> Feeds:
    return {"serving_default_input_2:0": sound(rng, batch, 43844, 22050)[..., None]}
