"""Sizes as expressions of the input sizes.

A `Size` behaves as the integer that it is on this call, so shape code reads as plain Python. Each decision that is
taken on one (a comparison, `int()`, `range()`) leaves a guard in its `Scope`, and the trace serves every later call
on which the guards hold.
"""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, overload

import numpy as np

from ggml_py.ir.guards import RELATIONS, Comparison, Guard, Product, Quotient
from ggml_py.ir.polynomials import Monomial, Terms, value_of

MAX_TERMS, MAX_DEGREE = 256, 16  # of a product: beyond these it becomes a symbol, or squaring could grow it without end
_LIBRARIES = sys.stdlib_module_names | {"numpy"}


class Scope:
    """The symbols of one trace (input sizes, quotients, long products, values read from inputs) and their guards."""

    is_exposed = False  # whether a user's code sees its sizes

    def __init__(self, input_sizes: Iterable[int] = ()) -> None:
        self.hints = list(input_sizes)
        self.reads_values = False
        self.products: dict[tuple[Size, Dim], Dim] = {}  # the same few are asked for at every layer
        self.guards: list[Guard] = []
        self._sizes: dict[frozenset[tuple[Monomial, int]], Size] = {}
        self._quotients: dict[tuple[Dim, Dim], Dim] = {}
        self._guarded: set[tuple[Size, str]] = set()

    def symbol(self, number: int) -> Dim:
        return self.polynomial({(number,): 1})

    def polynomial(self, terms: Terms) -> Dim:
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if terms.keys() <= {()}:
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._sizes:
            self._sizes[key] = Size(self, terms)
        return self._sizes[key]

    def derive(self, hints: Sequence[int], guard: Guard) -> list[Dim]:
        """New symbols, which `guard` defines on later calls."""
        self.guards.append(guard)
        self.hints += hints
        return [self.symbol(number) for number in range(len(self.hints) - len(hints), len(self.hints))]

    def quotient(self, dividend: Dim, divisor: Dim) -> Dim:
        if (dividend, divisor) not in self._quotients:
            guard = Quotient(terms_of(dividend), terms_of(divisor))
            (self._quotients[dividend, divisor],) = self.derive([hint(dividend) // hint(divisor)], guard)
        return self._quotients[dividend, divisor]

    def opaque_product(self, a: Dim, b: Dim) -> Dim:
        value = hint(a) * hint(b)
        return self.derive([value], Product(terms_of(a), terms_of(b), max(abs(value), 1 << 63)))[0]

    def decide(self, size: Size, relation: str) -> bool:
        """Whether `size` stands in `relation` to 0, now and on every call that reuses the trace."""
        outcome = RELATIONS[relation](size.hint, 0)
        if (size, relation) not in self._guarded:
            self._guarded.add((size, relation))
            self.guards.append(Comparison(size.terms, relation, outcome))
        return outcome


def _by_value(operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """An operator whose result is no polynomial, and which so fixes each size."""
    if not (isinstance(left, numbers.Number) and isinstance(right, numbers.Number)):
        return NotImplemented
    return operation(*(int(each) if isinstance(each, Size) else each for each in (left, right)))


def _methods_by_value(operation: Callable[[Any, Any], Any]) -> tuple[Callable[[Size, Any], Any], ...]:
    """An operator's method, and its reflected one."""
    return lambda size, other: _by_value(operation, size, other), lambda size, other: _by_value(operation, other, size)


def _is_asked_by_user() -> bool:
    """Whether the method that calls this was called from outside the package, perhaps through a library."""
    frame = sys._getframe(2)
    while (package := frame.f_globals.get("__name__", "").partition(".")[0]) in _LIBRARIES and frame.f_back:
        frame = frame.f_back
    return bool(package != "ggml_py")


@numbers.Integral.register
class Size:
    """A polynomial in a scope's symbols. Equal polynomials are one object."""

    __slots__ = ("hint", "scope", "terms")

    def __init__(self, scope: Scope, terms: Terms) -> None:
        self.scope, self.terms = scope, terms
        self.hint = self.evaluate(scope.hints)

    def evaluate(self, symbols: Sequence[int]) -> int:
        return value_of(self.terms, symbols)

    def __add__(self, other: Dim) -> Dim:
        if type(other) is int and other == 0:
            return self
        if not _is_dim(other):
            return _by_value(operator.add, self, other)
        terms = dict(self.terms)
        for monomial, factor in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return self.scope.polynomial(terms)

    def __mul__(self, other: Dim) -> Dim:
        if not _is_dim(other):
            return _by_value(operator.mul, self, other)
        if (self, other) not in self.scope.products:
            self.scope.products[self, other] = self._times(other)
        return self.scope.products[self, other]

    def _times(self, other: Dim) -> Dim:
        if isinstance(other, Size) and (
            len(self.terms) * len(other.terms) > MAX_TERMS
            or max(map(len, self.terms)) + max(map(len, other.terms)) > MAX_DEGREE
        ):
            return self.scope.opaque_product(self, other)
        return _expanded(self.scope, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __abs__(self) -> Dim:
        return -self if self < 0 else self

    def __sub__(self, other: Dim) -> Dim:
        return self + -other if _is_dim(other) else _by_value(operator.sub, self, other)

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self.scope, self, other) if _is_dim(other) else _by_value(operator.floordiv, self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(self.scope, other, self) if _is_dim(other) else other // int(self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other if _is_dim(other) else _by_value(operator.mod, self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self if _is_dim(other) else other % int(self)

    __truediv__, __rtruediv__ = _methods_by_value(operator.truediv)
    __divmod__, __rdivmod__ = _methods_by_value(divmod)
    __pow__, __rpow__ = _methods_by_value(pow)
    __lshift__, __rlshift__ = _methods_by_value(operator.lshift)
    __rshift__, __rrshift__ = _methods_by_value(operator.rshift)
    __and__, __rand__ = _methods_by_value(operator.and_)
    __or__, __ror__ = _methods_by_value(operator.or_)
    __xor__, __rxor__ = _methods_by_value(operator.xor)

    def __pos__(self) -> Dim:
        return self

    def __invert__(self) -> Dim:
        return -self - 1

    def __round__(self, digits: int = 0) -> int:
        return round(int(self), digits)

    def bit_length(self) -> int:
        return int(self).bit_length()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """For a user, numpy computes on the value. The package's own arrays of sizes stay symbolic."""
        convert = int if _is_asked_by_user() else lambda size: np.array(size, object)
        return getattr(ufunc, method)(*(convert(x) if isinstance(x, Size) else x for x in inputs), **options)

    def _compare(self, other: Any, relation: str) -> bool:
        if not _is_dim(other):
            return _by_value(RELATIONS[relation], self, other)  # type: ignore[no-any-return]
        gap = self - other
        return self.scope.decide(gap, relation) if isinstance(gap, Size) else RELATIONS[relation](gap, 0)

    def __eq__(self, other: object) -> bool:
        return self is other or self._compare(other, "==")

    def __lt__(self, other: Dim) -> bool:
        return self._compare(other, "<")

    def __le__(self, other: Dim) -> bool:
        return self._compare(other, "<=")

    def __gt__(self, other: Dim) -> bool:
        return self._compare(other, ">")

    def __ge__(self, other: Dim) -> bool:
        return self._compare(other, ">=")

    def __hash__(self) -> int:
        """A user's `size in {1, 2}` depends on the value. The package's own tables go by identity."""
        return hash(int(self)) if self.scope.is_exposed and _is_asked_by_user() else id(self) >> 4

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Fix this size: the trace will serve only calls on which it has today's value."""
        self._compare(self.hint, "==")
        return self.hint

    def __repr__(self) -> str:
        return str(int(self) if _is_asked_by_user() else self.hint)

    def __format__(self, specification: str) -> str:
        return format(int(self) if _is_asked_by_user() else self.hint, specification)


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def _is_dim(value: object) -> bool:
    return isinstance(value, (int, Size)) or (hasattr(value, "__index__") and not hasattr(value, "__len__"))


def terms_of(size: Dim) -> Terms:
    return size.terms if isinstance(size, Size) else {(): operator.index(size)}


def _expanded(scope: Scope, first: Dim, second: Dim) -> Dim:
    terms: Terms = {}
    for left, a in terms_of(first).items():
        for right, b in terms_of(second).items():
            monomial = tuple(sorted(left + right))
            terms[monomial] = terms.get(monomial, 0) + a * b
    return scope.polynomial(terms)


def _divide(scope: Scope, dividend: Dim, divisor: Dim) -> Dim:
    """Long division, so that (2·b·s + 2·b) // (s + 1) is 2·b. What does not divide becomes a symbol."""
    divisor = divisor if isinstance(divisor, Size) else operator.index(divisor)
    if not divisor:
        raise ZeroDivisionError("a size is divided by zero")
    lead, lead_factor = max(terms_of(divisor).items(), key=lambda term: (len(term[0]), term[0]))
    whole: Dim = 0
    for _ in range(MAX_TERMS):
        for monomial, factor in terms_of(dividend).items():
            if factor and factor % lead_factor == 0 and all(monomial.count(a) >= lead.count(a) for a in lead):
                rest = list(monomial)
                for symbol in lead:
                    rest.remove(symbol)
                part = scope.polynomial({tuple(rest): factor // lead_factor})
                whole, dividend = whole + part, dividend - _expanded(scope, part, divisor)
                break
        else:
            break
    if isinstance(dividend, Size) or (dividend and isinstance(divisor, Size)):
        return whole + scope.quotient(dividend, divisor)
    return whole + hint(dividend) // hint(divisor)


def hint(size: Dim) -> int:
    """The value on this call, with no guard: for choices that change speed and never the result."""
    return size.hint if isinstance(size, Size) else size


def evaluate(size: Dim, symbols: Sequence[int]) -> int:
    return size.evaluate(symbols) if isinstance(size, Size) else size


def same(a: Dim, b: Dim) -> bool:
    """Whether two sizes are equal on every call. Leaves no guard."""
    return a is b or (not isinstance(a, Size) and not isinstance(b, Size) and a == b)


def agree(a: Dim, b: Dim) -> bool:
    """Equality for a shortcut: taking it is guarded, and missing it is always safe."""
    return hint(a) == hint(b) and a == b


def divides(divisor: int, size: Dim) -> bool:
    """Whether `size` is a multiple of `divisor` on every call. Leaves no guard."""
    return all(factor % divisor == 0 for factor in terms_of(size).values())


def product(sizes: Iterable[Dim]) -> Dim:
    return math.prod(sizes)  # type: ignore[arg-type]


def total(sizes: Iterable[Dim]) -> Dim:
    """As `sum`, without making each partial sum."""
    terms: Counter[Monomial] = Counter()
    scope = None
    for size in sizes:
        terms.update(terms_of(size))
        scope = size.scope if isinstance(size, Size) else scope
    return scope.polynomial(terms) if scope else terms[()]


@overload
def ceil_div(size: int, by: int) -> int: ...
@overload
def ceil_div(size: Dim, by: Dim) -> Dim: ...
def ceil_div(size: Dim, by: Dim) -> Dim:
    return (size + by - 1) // by


def round_up(size: Dim, step: Dim) -> Dim:
    return ceil_div(size, step) * step
