"""Integer polynomials in numbered symbols, as plain data."""

from collections.abc import Sequence
from typing import TypeAlias

Monomial: TypeAlias = tuple[int, ...]  # symbols, sorted; () is the constant term
Terms: TypeAlias = dict[Monomial, int]


def value_of(terms: Terms, symbols: Sequence[int]) -> int:
    value = 0
    for monomial, factor in terms.items():
        for symbol in monomial:
            factor *= symbols[symbol]
        value += factor
    return value


def as_text(terms: Terms) -> str:
    """Such as "2*s0*s1 - 1"."""
    parts = []
    for monomial, factor in sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])):
        factors = [f"s{symbol}" for symbol in monomial]
        if abs(factor) != 1 or not factors:
            factors.insert(0, str(abs(factor)))
        parts += ["-" if factor < 0 else "+", "*".join(factors)]
    return "".join([parts[0].strip("+"), " ".join(parts[1:])]) if parts else "0"
