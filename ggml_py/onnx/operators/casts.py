"""Changing a tensor's element type."""

import functools
from typing import Literal

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.creation import in_numpy
from ggml_py.deferred import ml_dtypes
from ggml_py.errors import InvalidArgument
from ggml_py.ir.reference import is_float, is_numpys_own
from ggml_py.onnx.operators.common import widen
from ggml_py.onnx.registry import operator

RoundMode = Literal["up", "down", "nearest"]


def convert(x: Array, dtype: np.dtype, saturate: int = 1, round_mode: RoundMode = "up") -> Array:
    if x.dtype == dtype:
        return x
    if dtype.hasobject:
        return in_numpy(np.frompyfunc(_to_text, 1, 1), _as_builtin(x), shape=x.shape, dtype=object)
    if x.dtype.hasobject:
        wide = xp.uint64 if dtype == xp.uint64 else xp.int64 if dtype.kind in "iu" else xp.float64
        x = in_numpy(functools.partial(_from_text, wide), x, shape=x.shape, dtype=wide)
    x = _as_builtin(x) if x.dtype.itemsize == 1 or dtype.itemsize == 1 else x
    if dtype.name == "float8_e8m0fnu":
        return in_numpy(functools.partial(_to_power_of_two, saturate, round_mode), x, shape=x.shape, dtype=dtype)
    if saturate and dtype.name.startswith("float8"):
        largest = float(ml_dtypes.finfo(dtype).max)
        x = xp.clip(x, -largest, largest)
    return x.astype(dtype)


def _as_builtin(x: Array) -> Array:
    """ml_dtypes' types convert to numpy's own, but not all to each other."""
    return x if is_numpys_own(x.dtype) else widen(x) if is_float(x.dtype) else x.astype(xp.int8)


def _to_text(number: float) -> str:
    if isinstance(number, int):
        return str(int(number))
    return "NaN" if number != number else f"{number:.8g}".replace("inf", "INF")


def _from_text(dtype: type, texts: np.ndarray) -> np.ndarray:
    def parse(text: str) -> float:
        try:
            return dtype(int(text) if text.strip().lstrip("+-").isdigit() else float(text))
        except (ValueError, OverflowError) as error:
            raise InvalidArgument(f"cannot read {text!r} as {np.dtype(dtype)}") from error

    return np.array([parse(text) for text in texts.flat], dtype).reshape(texts.shape)


def _to_power_of_two(saturate: int, round_mode: RoundMode, x: np.ndarray) -> np.ndarray:
    magnitude = np.abs(x.astype(np.float64))
    inside = magnitude.clip(2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(inside)
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    undefined = np.isnan(magnitude) if saturate else magnitude != inside
    return np.where(undefined, np.nan, np.exp2(exponent - 1.0 + rounds_up))


@operator("Cast")
def cast(x: Array, *, to: np.dtype, saturate: int = 1, round_mode: RoundMode = "up") -> Array:
    return convert(x, to, saturate, round_mode)


@operator("CastLike", since=15)
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: RoundMode = "up") -> Array:
    return convert(x, like.dtype, saturate, round_mode)


@operator("BitCast", since=26)
def bit_cast(x: Array, *, to: np.dtype) -> Array:
    return xp.bitcast(x, to)
