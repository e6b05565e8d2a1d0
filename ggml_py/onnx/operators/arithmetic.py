"""Elementwise arithmetic, comparisons and logic."""

import functools
from collections.abc import Callable
from typing import Literal

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.errors import InvalidType
from ggml_py.ir.reference import is_float
from ggml_py.onnx.operators.common import rounds_once, scalar, widen
from ggml_py.onnx.registry import Flag, operator

FLOAT32_MAX = 3.4028234663852886e38


def _one_type(*operands: Array) -> None:
    """ONNX never promotes."""
    if len(dtypes := dict.fromkeys(str(x.dtype) for x in operands)) > 1:
        raise InvalidType(f"its inputs must have one type, not {' and '.join(dtypes)}")


def _unary(name: str, function: Callable[[Array], Array], since: int = 1) -> None:
    @operator(name, since=since)
    def unary(x: Array) -> Array:
        return function(x)


def _binary(name: str, function: Callable[[Array, Array], Array], since: int = 1) -> None:
    @operator(name, since=since)
    def binary(a: Array, b: Array) -> Array:
        _one_type(a, b)
        return function(a, b)


def _variadic(name: str, function: Callable[[Array, Array], Array]) -> None:
    @operator(name)
    def variadic(first: Array, *others: Array) -> Array:
        _one_type(first, *others)
        return functools.reduce(function, others, first)


for _name in ("Abs", "Acos", "Asin", "Atan", "Ceil", "Cos", "Exp", "Floor", "Log", "Reciprocal", "Sin", "Sqrt", "Tan"):
    _unary(_name, getattr(xp, _name.lower()))
for _name in ("Acosh", "Asinh", "Atanh", "Cosh", "IsNaN", "Sign", "Sinh"):
    _unary(_name, getattr(xp, _name.lower()), since=9)
_unary("Neg", xp.negative)
_unary("Not", xp.logical_not)
_unary("Erf", lambda x: xp.erf(x).astype(x.dtype), since=9)
_unary("Round", xp.round, since=11)
_unary("BitwiseNot", xp.bitwise_invert, since=18)
_unary("Expm1", xp.expm1, since=29)
_unary("Log1p", xp.log1p, since=29)

_binary("Add", xp.add)
_binary("Sub", xp.subtract)
_binary("Mul", xp.multiply)
_binary("Div", xp.truncating_divide)
_binary("Equal", xp.equal)
_binary("Less", xp.less)
_binary("Greater", xp.greater)
_binary("LessOrEqual", xp.less_equal, since=12)
_binary("GreaterOrEqual", xp.greater_equal, since=12)
_binary("And", xp.logical_and)
_binary("Or", xp.logical_or)
_binary("Xor", xp.logical_xor)
_binary("BitwiseAnd", xp.bitwise_and, since=18)
_binary("BitwiseOr", xp.bitwise_or, since=18)
_binary("BitwiseXor", xp.bitwise_xor, since=18)

_variadic("Max", xp.maximum)
_variadic("Min", xp.minimum)
_variadic("Sum", xp.add)


@operator("Mean")
@rounds_once
def mean(first: Array, *others: Array) -> Array:
    return sum(others, first) / (1 + len(others))


@operator("Mod", since=10)
def mod(a: Array, b: Array, *, fmod: Flag = 0) -> Array:
    _one_type(a, b)
    return xp.fmod(a, b) if fmod else a % b


@operator("Pow")
def power(base: Array, exponent: Array) -> Array:
    if exponent.node.is_constant and exponent.size == 1 and exponent.ndim <= base.ndim:
        match exponent.value().item():
            case 1:
                return base
            case 2:
                return base * base
            case 3:
                return (widen(base) * base * base).astype(base.dtype)
            case 0.5 if is_float(base.dtype):
                return xp.sqrt(base)
    if is_float(base.dtype):
        return xp.pow(widen(base), exponent).astype(base.dtype)
    wide = xp.float64 if is_float(exponent.dtype) else xp.int64
    return xp.pow(base.astype(wide), exponent.astype(wide)).astype(base.dtype)


@operator("BitShift", since=11)
def bit_shift(x: Array, by: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    _one_type(x, by)
    return x << by if direction == "LEFT" else x >> by


@operator("IsInf", since=10)
def is_inf(x: Array, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Array:
    x = widen(x)
    return xp.isinf(x) & xp.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("Where", since=9)
def where(condition: Array, a: Array, b: Array) -> Array:
    _one_type(a, b)
    return xp.where(condition, a, b)


@operator("Clip")
def clip_6(x: Array, *, min: float = -FLOAT32_MAX, max: float = FLOAT32_MAX) -> Array:
    return xp.clip(x, min, max)


@operator("Clip", since=11)
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    bounds = [None if bound is None else scalar(bound) for bound in (low, high)]
    _one_type(x, *(bound for bound in bounds if bound is not None))
    return xp.clip(x, *bounds)
