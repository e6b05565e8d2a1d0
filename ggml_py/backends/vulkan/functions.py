"""The elementwise primitives, on a kernel's values."""

import operator
from collections.abc import Callable

from ggml_py.backends.vulkan import transcendental as real
from ggml_py.backends.vulkan.values import BOOL, F32, I32, Value


def maximum(a: Value, b: Value) -> Value:
    if a.type == F32:
        return ((a > b) | a.differs(a)).select(a, b)
    return a | b if a.type == BOOL else a.at_least(b)


def minimum(a: Value, b: Value) -> Value:
    if a.type == F32:
        return ((a < b) | a.differs(a)).select(a, b)
    return a & b if a.type == BOOL else a.at_most(b)


def ordered(x: Value) -> Value:
    return x.to(I32) if x.type == BOOL else x


def _sign(x: Value) -> Value:
    return (x > 0).select(1, x if x.type.kind == "uint" else (x < 0).select(-1, x))


def _truncating_divide(a: Value, b: Value) -> Value:
    if a.type.kind == "uint":
        return a / b.at_least(1)
    return b.equals(-1).select(-a, a / (b.equals(0) | b.equals(-1)).select(1, b))  # the lowest integer over -1 traps


def _fmod(a: Value, b: Value) -> Value:
    return real.fmod(a, b) if a.type == F32 else a - _truncating_divide(a, b) * b


def _opposes(rest: Value, b: Value) -> Value:
    return rest.differs(0) & ((rest < 0) ^ (b < 0))


def _remainder(a: Value, b: Value) -> Value:
    rest = _fmod(a, b)
    rest = _opposes(rest, b).select(rest + b, rest)
    return rest.equals(0).select(real.with_sign_of(b.like(0), b), rest) if a.type == F32 else rest


def _floor_divide(a: Value, b: Value) -> Value:
    rest = _fmod(a, b)
    if a.type != F32:
        return _truncating_divide(a, b) - _opposes(rest, b).to(a.type)
    return b.equals(0).select(a / b, real.divide(a - rest, b).call("RoundEven") - _opposes(rest, b).to(F32))


def _pow(base: Value, exponent: Value) -> Value:
    if base.type == F32:
        return real.power(base, exponent)
    result = real.whole_power(base, (exponent < 0).select(exponent & 1, exponent), base.type.bits)
    return ((exponent < 0) & abs(base).differs(1)).select(0, result)


def _shift_left(x: Value, by: Value) -> Value:
    return ((by >= 0) & (by < x.type.bits)).select(x << by, 0)


def _shift_right(x: Value, by: Value) -> Value:
    return ((by >= 0) & (by < x.type.bits)).select(x >> by, x >> x.type.bits - 1 >> 1)


def _glsl(name: str) -> Callable[[Value], Value]:
    return lambda x: x.call(name)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{
        name: getattr(real, name)
        for name in (
            "divide", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "asin", "acos", "atan", "atan2",
            "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "sigmoid", "gelu", "gelu_tanh",
        )
    },
    "abs": abs,
    "negative": operator.neg,
    "sign": _sign,
    "floor": _glsl("Floor"),
    "ceil": _glsl("Ceil"),
    "trunc": _glsl("Trunc"),
    "round": _glsl("RoundEven"),
    "silu": lambda x: x * real.sigmoid(x),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "truncating_divide": _truncating_divide,
    "floor_divide": _floor_divide,
    "fmod": _fmod,
    "remainder": _remainder,
    "pow": _pow,
    "maximum": maximum,
    "minimum": minimum,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "less": lambda a, b: ordered(a) < ordered(b),
    "less_equal": lambda a, b: ordered(a) <= ordered(b),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_invert": operator.invert,
    "bitwise_left_shift": _shift_left,
    "bitwise_right_shift": _shift_right,
    "where": Value.select,
}  # fmt: skip
DIVISIONS = ("truncating_divide", "floor_divide", "fmod", "remainder")
