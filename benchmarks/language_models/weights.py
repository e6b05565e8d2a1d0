"""Random weights that every file format holds exactly: 4-bit levels in blocks of 32, with float16 scales."""

import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

from benchmarks.language_models.presets import Preset

BLOCK = 32
_ELEMENTS_PER_JOB = 1 << 20
_POOL = ThreadPoolExecutor(os.cpu_count())


class Blocks(NamedTuple):
    """A weight is its level less 8, times its block's scale."""

    packed: np.ndarray  # [rows, blocks, 16]: neighbouring levels, with the first in the low half of a byte
    scales: np.ndarray  # [rows, blocks]

    def levels(self) -> np.ndarray:
        levels = np.empty((*self.scales.shape, BLOCK), np.uint8)
        levels[..., 0::2], levels[..., 1::2] = self.packed & 15, self.packed >> 4
        return levels

    def converted(self, convert: Callable[["Blocks"], np.ndarray]) -> np.ndarray:
        """Converts some rows at a time, on every core."""
        rows, blocks = self.scales.shape
        step = max(1, _ELEMENTS_PER_JOB // (blocks * BLOCK))
        sample = convert(self.rows(slice(1)))
        result = np.empty((rows, *sample.shape[1:]), sample.dtype)

        def fill(start: int) -> None:
            result[start : start + step] = convert(self.rows(slice(start, start + step)))

        list(_POOL.map(fill, range(0, rows, step)))
        return result

    def rows(self, which: Any) -> "Blocks":
        return Blocks(self.packed[which], self.scales[which])

    def dense(self, dtype: type) -> np.ndarray:
        def decode(part: Blocks) -> np.ndarray:
            values = (part.levels() - np.float32(8)) * part.scales.astype(np.float32)[..., None]
            return values.reshape(len(values), -1).astype(dtype)

        return self.converted(decode)


class Weights(Protocol):
    """Tensors by their names in `Preset.tensors`."""

    preset: Preset

    def blocks(self, name: str) -> Blocks: ...

    def dense(self, name: str, dtype: type) -> np.ndarray: ...


class RandomWeights:
    def __init__(self, preset: Preset) -> None:
        self.preset, self._shapes = preset, preset.tensors()

    def blocks(self, name: str) -> Blocks:
        (rows, depth), random = self._shapes[name], _generator(name)
        packed = random.integers(0, 1 << 64, (rows, depth // BLOCK, 2), np.uint64).view(np.uint8)
        scales = random.random(packed.shape[:2], np.float32) * 0.5 + 0.75
        scales *= random.integers(0, 2, scales.shape, np.int8) * 2 - 1  # or the weights' mean would not be 0
        deviation_of_levels = 4.64
        return Blocks(packed, (scales / (deviation_of_levels * depth**0.5)).astype(np.float16))

    def dense(self, name: str, dtype: type) -> np.ndarray:
        if len(shape := self._shapes[name]) == 2:
            return self.blocks(name).dense(dtype)
        return (1 + 0.1 * _generator(name).standard_normal(shape)).astype(np.float16).astype(dtype)


def _generator(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))
