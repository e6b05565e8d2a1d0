"""Fourier transforms, windows and mel filters. A last axis of 2 holds a real and an imaginary part."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import FLOAT32, normalize_axis
from ggml_py.array.creation import in_numpy
from ggml_py.ir.limits import check_array
from ggml_py.ir.ops import require
from ggml_py.ir.sizes import Dim
from ggml_py.onnx.operators.common import rounds_once, size
from ggml_py.onnx.registry import Flag, operator

LONGEST_PRODUCT = 2048  # samples: a longer transform is numpy's FFT, since its matrix would be too large
_TRACE = 2.0**-60  # below the rounding of float64


def _fft(inverse: int, onesided: int, x: np.ndarray, length: int) -> np.ndarray:
    """Along the last axis but one."""
    if inverse and onesided:
        return np.fft.irfft(x[..., 0] + 1j * x[..., 1], length)[..., None]
    signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
    y = (np.fft.ifft if inverse else np.fft.rfft if onesided else np.fft.fft)(signal, length)
    return np.stack([y.real, y.imag], -1)


@functools.lru_cache(8)
def _matrix(inverse: int, onesided: int, samples: int, parts: int, length: int, dtype: np.dtype) -> Array:
    """The transform is linear, so its matrix is the transform of the identity."""
    rows = _fft(inverse, onesided, np.eye(samples * parts).reshape(samples * parts, samples, parts), length)
    rows = np.where(abs(rows) < 1e-14, 0, rows)
    # A real signal's first and middle bins are real. Exported vocoders take a phase as atan(imaginary / real), and only
    # ONNX Runtime's rounding keeps that from 0 / 0. So these get a trace of the signal too.
    rows[:, ~rows.any(0)] = _TRACE * np.arange(1, len(rows) + 1)[:, None] / len(rows)
    return xp.asarray(rows, dtype=dtype)


def _transform(x: Array, length: Dim, inverse: int, onesided: int) -> Array:
    real_result = inverse and onesided
    require(
        length > 0 and x.shape[-1] in (((2,) if inverse else (1,)) if onesided else (1, 2)),
        f"cannot transform {length} samples of {x.shape[-1]} part(s) with onesided={onesided}, inverse={inverse}",
    )
    x = x[..., : length // 2 + 1 if real_result else length, :]
    shape = (*x.shape[:-2], length // 2 + 1 if onesided and not inverse else length, 1 if real_result else 2)
    if length > LONGEST_PRODUCT:
        return in_numpy(functools.partial(_fft, inverse, onesided), x, shape=shape, dtype=x.dtype, sizes=[length])
    matrix = _matrix(inverse, onesided, int(x.shape[-2]), int(x.shape[-1]), int(length), x.dtype)
    y = xp.flatten(x, -2) @ xp.flatten(matrix, 1)
    if x.shape[-1] == 1 and not inverse:
        y = y + y[..., 1:2]  # the trace, since any bin of a steady signal may cancel to 0
    return xp.reshape(y, shape)


@operator("DFT", since=17)
@rounds_once
def dft_17(x: Array, length: Array | None = None, *, axis: int = 1, inverse: Flag = 0, onesided: Flag = 0) -> Array:
    require(normalize_axis(axis, x.ndim) < x.ndim - 1, "the last axis holds real and imaginary parts, not a signal")
    whole = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    y = _transform(xp.moveaxis(x, axis, -2), whole if length is None else size(length), inverse, onesided)
    return xp.moveaxis(y, -2, axis)


@operator("DFT", since=20)
def dft(
    x: Array,
    length: Array | None = None,
    axis: Array | None = None,
    *,
    inverse: Flag = 0,
    onesided: Flag = 0,
) -> Array:
    return dft_17(x, length, axis=-2 if axis is None else int(size(axis)), inverse=inverse, onesided=onesided)


@operator("STFT", since=17)
@rounds_once
def stft(
    x: Array,
    step: Array,
    window: Array | None = None,
    length: Array | None = None,
    *,
    onesided: Flag = 1,
) -> Array:
    x = x[..., None] if x.ndim == 2 else x  # as torch exports a real signal
    require(x.ndim == 3, f"the signal has shape {list(x.shape)}, and needs a batch, samples and their parts")
    hop, span = size(step), size(length) if length is not None else x.shape[1] if window is None else window.size
    require(
        hop > 0 and 0 < span <= x.shape[1] and (window is None or window.shape == (span,)),
        f"frames of {span} samples, {hop} apart, do not fit the window or the signal {list(x.shape)}",
    )
    frames = x[:, xp.arange(0, x.shape[1] - span + 1, hop)[:, None] + xp.arange(span)]
    return _transform(frames if window is None else frames * window[:, None], span, 0, onesided)


def _cosine_window(length: Array, periodic: int, output_datatype: np.dtype, coefficients: Sequence[float]) -> Array:
    def window(count: int) -> np.ndarray:
        angles = np.arange(count) * (2 * math.pi) / (count if periodic else count - 1)
        return np.cos(np.outer(angles, range(len(coefficients)))) @ coefficients

    return in_numpy(window, shape=[size(length)], dtype=output_datatype, sizes=[size(length)])


@operator("HannWindow", since=17)
def hann_window(length: Array, *, output_datatype: np.dtype = FLOAT32, periodic: Flag = 1) -> Array:
    return _cosine_window(length, periodic, output_datatype, (0.5, -0.5))


@operator("BlackmanWindow", since=17)
def blackman_window(length: Array, *, output_datatype: np.dtype = FLOAT32, periodic: Flag = 1) -> Array:
    return _cosine_window(length, periodic, output_datatype, (0.42, -0.5, 0.08))


@operator("HammingWindow", since=17)
def hamming_window_17(length: Array, *, output_datatype: np.dtype = FLOAT32, periodic: Flag = 1) -> Array:
    return _cosine_window(length, periodic, output_datatype, (25 / 46, -21 / 46))


@operator("HammingWindow", since=29)
def hamming_window(
    length: Array,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: np.dtype = FLOAT32,
    periodic: Flag = 1,
) -> Array:
    return _cosine_window(length, periodic, output_datatype, (alpha, -beta))


@operator("MelWeightMatrix", since=17, eager=True)
def mel_weight_matrix(
    bands: np.ndarray,
    length: np.ndarray,
    rate: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    *,
    output_datatype: np.dtype = FLOAT32,
) -> np.ndarray:
    require(all(each.size == 1 for each in (bands, length, rate, low, high)), "its inputs must be scalars")
    require(
        all(each.dtype.kind in "iu" and each.item() >= 0 for each in (bands, length)),
        f"the numbers of bands and of samples must be counts, not {bands} and {length}",
    )
    require(0 <= low.item() <= high.item() <= rate.item() / 2, f"{low} to {high} Hz cannot be sampled at {rate} Hz")
    check_array([length.item() // 2 + 1, bands.item()], np.dtype(float))
    lowest, highest = math.log1p(low.item() / 700), math.log1p(high.item() / 700)
    hertz = 700 * np.expm1(np.linspace(lowest, highest, bands.item() + 2, False))
    edges, bins = (length.item() + 1) * hertz // rate.item(), np.arange(length.item() // 2 + 1)[:, None]
    widths = np.maximum(np.diff(edges), 1)
    slopes = np.minimum(1 + (bins - edges[1:-1]) / widths[:-1], 1 - (bins - edges[1:-1]) / widths[1:])
    return slopes.clip(0).astype(output_datatype)
