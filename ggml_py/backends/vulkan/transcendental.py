"""float32 functions to a few units in the last place. Vulkan promises far less of its own, and nothing at the edges."""

import math
from collections.abc import Callable, Iterable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from ggml_py.backends.vulkan.spirv import Variable
from ggml_py.backends.vulkan.values import F32, I32, I64, U32, U64, Value

_SIGN = 0x80000000


def _polynomial(x: Value, coefficients: Iterable[float]) -> Value:
    """Lowest power first."""
    *lower, highest = coefficients
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = total.call("Fma", x, coefficient)
    return total


def with_sign_of(magnitude: Value, source: Value) -> Value:
    return (magnitude.bits_as(U32) ^ source.bits_as(U32) & _SIGN).bits_as(F32)


def is_finite(x: Value) -> Value:
    return (x.bits_as(U32) & 0x7FFFFFFF) < 0x7F800000


def exp(x: Value) -> Value:
    return x.call("Exp")


def _decomposed(x: Value) -> tuple[Value, Value]:
    """An integer of 24 bits and an exponent, such that |x| = integer · 2^exponent. For a finite x other than zero.

    A driver may take a subnormal for zero in arithmetic, so this only reads its bits.
    """
    bits = x.bits_as(I32) & 0x7FFFFFFF
    is_subnormal = bits < 0x800000
    bits = is_subnormal.select(bits.to(F32).bits_as(I32), bits)
    return bits & 0x7FFFFF | 0x800000, (bits >> 23) - is_subnormal.select(150 + 149, 150, I32)


def _times_power_of_two(x: Value, exponent: Value) -> Value:
    """In two steps, since 2^exponent may be out of range where the result is not."""
    exponent = exponent.at_least(-252).at_most(252)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        x = (x * (part + 127 << 23).bits_as(F32)).exactly()
    return x


def _is_ordinary(x: Value) -> Value:
    """Neither zero, infinite nor NaN."""
    return (x.bits_as(U32) & 0x7FFFFFFF) - 1 < 0x7F7FFFFF


def divide(a: Value, b: Value) -> Value:
    """Exact quotients come out exact, which rounding relies on.

    GPUs multiply by a reciprocal, and Fma may round twice, so the remainder that corrects them is found in integers.
    """
    (a_digits, a_exponent), (b_digits, b_exponent) = _decomposed(a), _decomposed(b)
    reciprocal = 1 / b_digits.to(F32)
    rough = (a_digits.to(F32) * 2**23 * reciprocal).to(I32)
    remainder = (a_digits << 23) - rough * b_digits  # small, though both terms wrap around
    quotient = (rough.to(F32) + (remainder.to(F32) * reciprocal).exactly()).exactly()
    size = _times_power_of_two(quotient, a_exponent - b_exponent - 23)
    # With a zero, an infinity or a NaN, only the other's sign counts.
    a_kind, b_kind = (_is_ordinary(x).select(with_sign_of(x.like(1), x), x) for x in (a, b))
    return (_is_ordinary(a) & _is_ordinary(b)).select(with_sign_of(with_sign_of(size, a), b), a_kind / b_kind)


def sqrt(x: Value) -> Value:
    """Exact roots come out exact, as in `divide`."""
    digits, exponent = _decomposed(x)
    shift = 24 - (exponent & 1)  # leaves an even exponent, and a root of 24 bits
    square = _times_power_of_two(digits.to(F32), shift)
    inverse = square.call("InverseSqrt")
    rough = (square * inverse).to(I32)
    remainder = (digits << shift) - rough * rough
    root = (rough.to(F32) + (remainder.to(F32) * 0.5 * inverse).exactly()).exactly()
    result = _is_ordinary(x).select(_times_power_of_two(root, exponent - shift >> 1), x)
    return (x.bits_as(U32) > _SIGN).select(math.nan, result)


def expm1(x: Value) -> Value:
    return (abs(x) < 0.5).select(x * _polynomial(x, (1 / math.factorial(n) for n in range(1, 9))), exp(x) - 1.0)


def _twice_atanh(s: Value) -> Value:
    """For |s| up to 0.2."""
    return s * _polynomial(s * s, (2 / n for n in range(1, 11, 2)))


def log(x: Value) -> Value:
    digits, exponent = _decomposed(x)
    is_high = digits > int(math.sqrt(2) * 2**23)
    mantissa = digits.to(F32) * is_high.select(2**-24, 2**-23)  # between √½ and √2
    exponent = exponent + is_high.select(24, 23, I32)
    result = exponent.to(F32) * math.log(2) + _twice_atanh((mantissa - 1.0) / (mantissa + 1.0))
    result = _is_ordinary(x).select(result, x.equals(0).select(-math.inf, x))
    return (x.bits_as(U32) > _SIGN).select(math.nan, result)


def log1p(x: Value) -> Value:
    return (abs(x) < 0.3).select(_twice_atanh(x / (x + 2.0)), log(x + 1.0))


def sigmoid(x: Value) -> Value:
    return 1 / (1.0 + exp(-x))


def tanh(x: Value) -> Value:
    small = expm1(abs(x) * -2)
    return with_sign_of(abs(small) / (small + 2.0), x)


def _half_exp(x: Value) -> Value:
    """Finite a little past where exp(x) is not."""
    return (x * math.log2(math.e) - 1.0).call("Exp2")


def sinh(x: Value) -> Value:
    grown = expm1(abs(x))
    return with_sign_of((abs(x) < 20).select((grown + grown / (grown + 1.0)) * 0.5, _half_exp(abs(x))), x)


def cosh(x: Value) -> Value:
    return _half_exp(abs(x)) + _half_exp(-abs(x))


def asinh(x: Value) -> Value:
    size = abs(x)
    modest = log1p(size + size * size / (1.0 + sqrt(size * size + 1.0)))
    return with_sign_of((size < 1e9).select(modest, log(size) + math.log(2)), x)


def acosh(x: Value) -> Value:
    above = x - 1.0
    return (x < 1).select(math.nan, (x < 1e9).select(log1p(above + sqrt(above * (x + 1.0))), log(x) + math.log(2)))


def atanh(x: Value) -> Value:
    return (log1p(x) - log1p(-x)) * 0.5


def _fit(function: Callable[[float], float], degree: int, high: float) -> list[float]:
    series = Chebyshev.interpolate(np.vectorize(function), degree, [0, high])
    return [float(coefficient) for coefficient in series.convert(kind=Polynomial).coef]


_LOG2_ERFC_OVER_X = _fit(lambda x: math.log2(math.erfc(x)) / x, 11, 4)
_ATAN_OVER_X = _fit(lambda square: math.atan(math.sqrt(square)) / math.sqrt(square), 8, 1)


def _erfc(size: Value) -> Value:
    """For a size that is not negative. Past 4 the result is below float32's step at 1."""
    return (size * _polynomial(size.at_most(4), _LOG2_ERFC_OVER_X)).call("Exp2")


def erf(x: Value) -> Value:
    series = (2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6))
    return (abs(x) < 0.5).select(x * _polynomial(x * x, series), with_sign_of(1.0 - _erfc(abs(x)), x))


def gelu(x: Value) -> Value:
    tail = _erfc(abs(x) * math.sqrt(0.5)) * 0.5
    return x * (x < 0).select(tail, 1.0 - tail)


def gelu_tanh(x: Value) -> Value:
    return x * sigmoid((x + x * x * x * 0.044715) * (2 * math.sqrt(2 / math.pi)))


def _two_over_pi(bits: int) -> int:
    """2/π in fixed point, by Machin's epilogue."""
    one = 1 << 2 * bits
    pi = sum(
        (-1) ** k * (16 * one // 5 ** (2 * k + 1) - 4 * one // 239 ** (2 * k + 1)) // (2 * k + 1) for k in range(bits)
    )
    return (2 * one << bits) // pi


_TWO_OVER_PI = [_two_over_pi(192) >> shift & 0xFFFFFFFF for shift in range(192, -1, -32)]  # a word of zeros first


def _quarter_turns(size: Value) -> tuple[Value, Value]:
    """The nearest multiple of π/2, modulo 4, and what is left; exactly, however large the angle (Payne and Hanek)."""
    bits = size.bits_as(U32)
    skipped = (bits >> 23).at_least(126) - 120  # leading bits of the table that only add whole turns
    words = []
    for first in range(3):
        word = size.module.constant(0, U64)
        for at in range(5):
            high, low = (*_TWO_OVER_PI, 0)[at + first : at + first + 2]
            word = (skipped >> 5).equals(at).select(high << 32 | low, word)
        words.append(word << (skipped & 31).to(U64) >> 32)
    mantissa = (bits & 0x7FFFFF | 0x800000).to(U64)
    turns = (mantissa * words[0] << 32) + mantissa * words[1] + (mantissa * words[2] >> 32)  # 62 fractional bits
    nearest = (turns + (1 << 61)) >> 62
    rest = (turns - (nearest << 62)).bits_as(I64).to(F32) * (math.pi / 2**63)
    small = size < 0.75
    return small.select(0, nearest.to(U32)), small.select(size, is_finite(size).select(rest, math.nan))


def _sine(quarters: Value, rest: Value) -> Value:
    odd = rest * _polynomial(rest * rest, ((-1) ** n / math.factorial(2 * n + 1) for n in range(5)))
    even = _polynomial(rest * rest, ((-1) ** n / math.factorial(2 * n) for n in range(6)))
    return with_sign_of((quarters & 1).equals(0).select(odd, even), quarters << 30)


def sin(x: Value) -> Value:
    return with_sign_of(_sine(*_quarter_turns(abs(x))), x)


def cos(x: Value) -> Value:
    quarters, rest = _quarter_turns(abs(x))
    return _sine(quarters + 1, rest)


def tan(x: Value) -> Value:
    quarters, rest = _quarter_turns(abs(x))
    return with_sign_of(_sine(quarters, rest) / _sine(quarters + 1, rest), x)


def atan2(y: Value, x: Value) -> Value:
    steep = abs(y) > abs(x)
    low, high = steep.select(abs(x), abs(y)), steep.select(abs(y), abs(x))
    ratio = low.equals(high).select((low > 0).to(F32), divide(low, high))
    angle = ratio * _polynomial(ratio * ratio, _ATAN_OVER_X)
    angle = steep.select(math.pi / 2 - angle, angle)
    return with_sign_of((x.bits_as(I32) < 0).select(math.pi - angle, angle), y)


def atan(x: Value) -> Value:
    return atan2(x, x.like(1))


def asin(x: Value) -> Value:
    return atan2(x, sqrt((1.0 - x).exactly() * (1.0 + x)))


def acos(x: Value) -> Value:
    return atan2(sqrt((1.0 - x).exactly() * (1.0 + x)), x)


def whole_power(base: Value, exponent: Value, bits: int) -> Value:
    """By the low bits of an integer exponent."""
    result, square = Variable(base.like(1)), Variable(base)
    for bit in base.module.loop(0, bits):
        result.set((exponent >> bit.to(exponent.type) & 1).differs(0).select(result.get() * square.get(), result.get()))
        square.set(square.get() * square.get())
    return result.get()


def power(base: Value, exponent: Value) -> Value:
    size, whole = abs(base), exponent.call("Trunc").equals(exponent)
    product = whole_power((exponent < 0).select(divide(size.like(1), size), size), abs(exponent).at_most(31).to(I32), 5)
    result = (whole & (abs(exponent) < 32)).select(product, size.equals(1).select(1, exp(exponent * log(size))))
    odd = whole & (exponent * 0.5).call("Trunc").differs(exponent * 0.5)
    return (~whole & (base < 0) & is_finite(base)).select(math.nan, odd.select(with_sign_of(result, base), result))


def fmod(a: Value, b: Value) -> Value:
    """Exact: long division of the mantissas."""
    (a_digits, a_exponent), (b_digits, b_exponent) = _decomposed(a), _decomposed(b)
    rest = Variable(a_digits % b_digits)
    for done in a.module.loop(0, a_exponent - b_exponent, 7):
        rest.set((rest.get() << (a_exponent - b_exponent - done).at_most(7)) % b_digits)
    result = with_sign_of(_times_power_of_two(rest.get().to(F32), b_exponent), a)
    a_size, b_size = (x.bits_as(U32) & 0x7FFFFFFF for x in (a, b))  # in order, subnormals too
    return (is_finite(a) & b.equals(b) & (b_size > 0)).select((a_size < b_size).select(a, result), math.nan)
