"""What must hold of a call for a trace to serve it. Guards are checked in order, and some define further symbols."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from ggml_py.ir.polynomials import Terms, as_text, value_of

RELATIONS = {"==": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
OPPOSITES = {"==": "!=", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


class Guard(Protocol):
    def holds(self, symbols: list[int], arguments: Sequence[Any]) -> bool:
        """Appends the symbols that it defines."""

    @property
    def defines(self) -> int:
        """How many those are."""


class Comparison(NamedTuple):
    """Of a size with 0."""

    size: Terms
    relation: str
    outcome: bool

    @property
    def defines(self) -> int:
        return 0

    def holds(self, symbols: list[int], arguments: Sequence[Any]) -> bool:
        return RELATIONS[self.relation](value_of(self.size, symbols), 0) == self.outcome

    def __str__(self) -> str:
        varying = {monomial: factor for monomial, factor in self.size.items() if monomial}
        relation = self.relation if self.outcome else OPPOSITES[self.relation]
        return f"{as_text(varying)} {relation} {-self.size.get((), 0)}"


class Quotient(NamedTuple):
    dividend: Terms
    divisor: Terms

    @property
    def defines(self) -> int:
        return 1

    def holds(self, symbols: list[int], arguments: Sequence[Any]) -> bool:
        divisor = value_of(self.divisor, symbols)
        symbols.append(value_of(self.dividend, symbols) // (divisor or 1))
        return divisor != 0

    def __str__(self) -> str:
        return f"({as_text(self.dividend)}) // ({as_text(self.divisor)})"


class Product(NamedTuple):
    """One that is too long to expand."""

    left: Terms
    right: Terms
    bound: int

    @property
    def defines(self) -> int:
        return 1

    def holds(self, symbols: list[int], arguments: Sequence[Any]) -> bool:
        symbols.append(value_of(self.left, symbols) * value_of(self.right, symbols))
        return abs(symbols[-1]) <= self.bound

    def __str__(self) -> str:
        return f"({as_text(self.left)}) * ({as_text(self.right)})"


def bind(guards: Iterable[Guard], arguments: Sequence[Any]) -> list[int] | None:
    """The value of every symbol on this call, or None if a guard fails. The first are the arguments' sizes."""
    symbols = [size for argument in arguments for size in argument.shape]
    for guard in guards:
        if not guard.holds(symbols, arguments):
            return None
    return symbols
