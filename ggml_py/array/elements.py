"""Elementwise functions. NaN and infinity behave as in numpy."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from ggml_py.array.base import Array, ArrayLike, asarray, elementwise, promote
from ggml_py.ir import ops
from ggml_py.ir.reference import is_float


def _unary(op: str, *, floating: bool = True) -> Callable[[ArrayLike], Array]:
    return lambda x: elementwise(op, x, floating=floating)


def _binary(op: str, *, floating: bool = False) -> Callable[[ArrayLike, ArrayLike], Array]:
    return lambda x1, x2: elementwise(op, x1, x2, floating=floating)


def _rounding(op: str) -> Callable[[ArrayLike], Array]:
    return lambda x: elementwise(op, x) if is_float(asarray(x).dtype) else asarray(x)


abs, negative, sign = (_unary(op, floating=False) for op in ("abs", "negative", "sign"))
floor, ceil, trunc, round = map(_rounding, ("floor", "ceil", "trunc", "round"))
sqrt, exp, expm1, log, log1p, erf = map(_unary, ("sqrt", "exp", "expm1", "log", "log1p", "erf"))
sin, cos, tan, asin, acos, atan = map(_unary, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_unary, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
sigmoid, silu = map(_unary, ("sigmoid", "silu"))
add, subtract, multiply, pow = map(_binary, ("add", "subtract", "multiply", "pow"))
divide, atan2 = (_binary(op, floating=True) for op in ("divide", "atan2"))
floor_divide, remainder, fmod = map(_binary, ("floor_divide", "remainder", "fmod"))
maximum, minimum = map(_binary, ("maximum", "minimum"))
equal, not_equal, less, less_equal = map(_binary, ("equal", "not_equal", "less", "less_equal"))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ("bitwise_and", "bitwise_or", "bitwise_xor"))
bitwise_left_shift, bitwise_right_shift = map(_binary, ("bitwise_left_shift", "bitwise_right_shift"))
bitwise_invert = _unary("bitwise_invert", floating=False)


def astype(x: ArrayLike, dtype: DTypeLike, /) -> Array:
    return asarray(x).astype(dtype)


def bitcast(x: Array, dtype: DTypeLike, /) -> Array:
    """The same bits, read as another type of the same width."""
    return Array(ops.bitcast(x.node, np.dtype(dtype)))


def truncating_divide(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    """C's division: integers round toward zero, and floats divide as usual."""
    a, b = promote(x1, x2)
    return Array(ops.elementwise("divide" if is_float(a.dtype) else "truncating_divide", a, b))


def greater(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    return less(x2, x1)


def greater_equal(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    return less_equal(x2, x1)


def logical_not(x: ArrayLike, /) -> Array:
    return ~astype(x, bool)


def logical_and(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    return astype(x1, bool) & astype(x2, bool)


def logical_or(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    return astype(x1, bool) | astype(x2, bool)


def logical_xor(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    return astype(x1, bool) ^ astype(x2, bool)


def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Array:
    return Array(ops.elementwise("where", astype(condition, bool).node, *promote(x1, x2)))


def clip(x: ArrayLike, /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    x = asarray(x) if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def isnan(x: ArrayLike, /) -> Array:
    return not_equal(x, x)


def isinf(x: ArrayLike, /) -> Array:
    return equal(abs(x), math.inf)


def isfinite(x: ArrayLike, /) -> Array:
    return less(abs(x), math.inf)


def positive(x: ArrayLike, /) -> Array:
    return asarray(x)


def square(x: ArrayLike, /) -> Array:
    return multiply(x, x)


def reciprocal(x: ArrayLike, /) -> Array:
    return divide(1, x)


def log2(x: ArrayLike, /) -> Array:
    return log(x) / math.log(2)


def log10(x: ArrayLike, /) -> Array:
    return log(x) / math.log(10)


def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Array:
    gap = where(equal(x1, x2), 0, abs(subtract(x1, x2)))  # equal infinities have no difference
    return maximum(x1, x2) + log1p(exp(-gap))


def gelu(x: ArrayLike, /, *, tanh: bool = False) -> Array:
    return elementwise("gelu_tanh" if tanh else "gelu", x, floating=True)
