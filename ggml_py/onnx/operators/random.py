"""Random draws. Each node has a generator of its own, which goes on from run to run."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import RandomState

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import FLOAT32
from ggml_py.array.creation import in_numpy
from ggml_py.ir.ops import require
from ggml_py.ir.sizes import Dim
from ggml_py.onnx.operators.common import rounds_once, scalar
from ggml_py.onnx.registry import operator
from ggml_py.onnx.site import Site

INT32 = np.dtype(np.int32)


def _draw(
    site: Site,
    seed: float | None,
    shape: Sequence[Dim],
    dtype: np.dtype | type,
    sample: Callable[..., np.ndarray],
) -> Array:
    require(np.dtype(dtype).kind not in "Oc", "it can draw only real numbers")
    return in_numpy(functools.partial(sample, site.generator(seed)), shape=shape, dtype=dtype, sizes=shape, varies=True)


def _sample_uniform(low: float, high: float, dtype: np.dtype, generator: RandomState, *sizes: int) -> np.ndarray:
    drawn = np.asarray(generator.uniform(low, high, sizes)).astype(dtype)
    return np.where(drawn == dtype.type(high), dtype.type(low), drawn)  # rounding may reach the open end


def _sample_normal(mean: float, scale: float, generator: RandomState, *sizes: int) -> np.ndarray:
    return mean + scale * generator.normal(size=sizes)


def _sample_gumbel(generator: RandomState, *sizes: int) -> np.ndarray:
    return generator.gumbel(size=sizes)


def _uniform(site: Site, seed: float | None, shape: Sequence[Dim], dtype: np.dtype, low: float, high: float) -> Array:
    require(math.isfinite(high - low), f"cannot draw between {low} and {high}")
    return _draw(site, seed, shape, dtype, functools.partial(_sample_uniform, low, high, dtype))


def _normal(site: Site, seed: float | None, shape: Sequence[Dim], dtype: np.dtype, mean: float, scale: float) -> Array:
    return _draw(site, seed, shape, dtype, functools.partial(_sample_normal, mean, scale))


def _like(x: Array, dtype: np.dtype | None) -> np.dtype:
    return x.dtype if dtype is None else dtype


@operator("RandomUniform")
def random_uniform(
    *,
    shape: Sequence[int],
    dtype: np.dtype = FLOAT32,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    site: Site,
) -> Array:
    return _uniform(site, seed, shape, dtype, low, high)


@operator("RandomUniformLike")
def random_uniform_like(
    x: Array,
    *,
    dtype: np.dtype | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    site: Site,
) -> Array:
    return _uniform(site, seed, x.shape, _like(x, dtype), low, high)


@operator("RandomNormal")
def random_normal(
    *,
    shape: Sequence[int],
    dtype: np.dtype = FLOAT32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    site: Site,
) -> Array:
    return _normal(site, seed, shape, dtype, mean, scale)


@operator("RandomNormalLike")
def random_normal_like(
    x: Array,
    *,
    dtype: np.dtype | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    site: Site,
) -> Array:
    return _normal(site, seed, x.shape, _like(x, dtype), mean, scale)


def _chances(site: Site, seed: float | None, shape: Sequence[Dim], beside: Array) -> Array:
    return _uniform(site, seed, shape, xp.result_type(beside, FLOAT32), 0, 1)


@operator("Bernoulli", since=15)
def bernoulli(p: Array, *, dtype: np.dtype | None = None, seed: float | None = None, site: Site) -> Array:
    return (_chances(site, seed, p.shape, p) < p).astype(_like(p, dtype))


@operator("Multinomial")
def multinomial(
    logits: Array,
    *,
    dtype: np.dtype = INT32,
    sample_size: int = 1,
    seed: float | None = None,
    site: Site,
) -> Array:
    require(logits.ndim == 2, f"needs [batch, classes], not shape {list(logits.shape)}")
    wide = logits.astype(xp.result_type(logits, FLOAT32))
    noise = _draw(site, seed, (logits.shape[0], sample_size, logits.shape[1]), wide.dtype, _sample_gumbel)
    return xp.argmax(wide[:, None] + noise, axis=-1).astype(dtype)


@operator("Dropout")
def dropout_7(x: Array, *, ratio: float = 0.5, site: Site) -> tuple[Array, Array]:
    """It cannot be told to train, so it drops nothing."""
    return x, xp.ones_like(x, dtype=x.dtype if site.opset < 10 else bool)


@operator("Dropout", since=12)
@rounds_once
def dropout(
    x: Array,
    ratio: Array | None = None,
    training: Array | None = None,
    *,
    seed: int | None = None,
    site: Site,
) -> tuple[Array, Array]:
    if training is None or not scalar(training):
        return x, xp.ones_like(x, dtype=bool)
    share = 0.5 if ratio is None else scalar(ratio).value().item()
    require(0 <= share < 1, f"the ratio must be at least 0 and below 1, not {share}")
    kept = _chances(site, seed, x.shape, x) >= share
    return x * kept / (1 - share), kept
