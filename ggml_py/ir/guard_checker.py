"""A plan's guards in a form that is quick to check. A decoder has hundreds, and a new shape on every call."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ggml_py.ir.guards import OPPOSITES, Comparison, Guard
from ggml_py.ir.polynomials import Monomial, Terms, value_of


class GuardChecker:
    """Most guards say that an argument's size is fixed, or equal to another. Those are checked all at once. Given them,
    the other comparisons are about few polynomials, and each of those gets one range."""

    def __init__(self, guards: Sequence[Guard], input_symbols: int) -> None:
        self._fixed: dict[int, int] = {}
        self._equal: dict[int, int] = {}  # a symbol, and a lower one with its value
        others = [guard for guard in guards if not self._note_equality(guard, input_symbols)]
        self._pick_fixed, self._values = _picker(self._fixed), tuple(self._fixed.values())
        self._pick_left, self._pick_right = _picker(self._equal), _picker(self._equal.values())
        self._ranges: dict[frozenset[tuple[Monomial, int]], _Range] = {}
        self._checks: list[Callable[[list[int], Sequence[Any]], bool]] = []
        for guard in others:
            if isinstance(guard, Comparison):
                self._add_comparison(guard)
            else:
                self._checks.append(guard.holds)

    def bind(self, shapes: Iterable[Sequence[int]], arguments: Sequence[Any]) -> list[int] | None:
        """As `guards.bind`. `shapes` are the arguments'."""
        symbols = list(itertools.chain.from_iterable(shapes))
        if self._pick_fixed(symbols) != self._values or self._pick_left(symbols) != self._pick_right(symbols):
            return None
        for holds in self._checks:
            if not holds(symbols, arguments):
                return None
        return symbols

    def _note_equality(self, guard: Guard, input_symbols: int) -> bool:
        if not (isinstance(guard, Comparison) and guard.relation == "==" and guard.outcome):
            return False
        constant = guard.size.get((), 0)
        match sorted(term for term in guard.size.items() if term[0]):
            case [((symbol,), 1)] if symbol < input_symbols and symbol not in self._fixed:
                self._fixed[symbol] = -constant
                return True
            case [((low,), a), ((high,), b)] if a == -b and not constant and high < input_symbols:
                return self._equal.setdefault(high, low) == low
        return False

    def _add_comparison(self, guard: Comparison) -> None:
        terms = self._simplified(guard.size)
        constant, relation = terms.pop((), 0), guard.relation if guard.outcome else OPPOSITES[guard.relation]
        divisor = math.gcd(*terms.values()) or 1
        terms = {monomial: factor // divisor for monomial, factor in terms.items()}
        if (key := frozenset(terms.items())) not in self._ranges:
            self._ranges[key] = _Range(terms)
            self._checks.append(self._ranges[key].holds)
        self._ranges[key].narrow(relation, -constant, divisor)

    def _simplified(self, terms: Terms) -> Terms:
        result: Counter[Monomial] = Counter()
        for monomial, factor in terms.items():
            symbols = [self._equal.get(symbol, symbol) for symbol in monomial]
            factor *= math.prod([self._fixed.get(symbol, 1) for symbol in symbols])
            result[tuple(sorted([symbol for symbol in symbols if symbol not in self._fixed]))] += factor
        return {monomial: factor for monomial, factor in result.items() if factor}


@dataclass(slots=True)
class _Range:
    terms: Terms
    lowest: float = -math.inf
    highest: float = math.inf
    excluded: set[int] = field(default_factory=set)

    def narrow(self, relation: str, dividend: int, divisor: int) -> None:
        """To the integers that stand in this relation to a fraction."""
        floor, ceiling = dividend // divisor, -(-dividend // divisor)
        self.lowest = max(self.lowest, {">": floor + 1, ">=": ceiling, "==": ceiling}.get(relation, -math.inf))
        self.highest = min(self.highest, {"<": ceiling - 1, "<=": floor, "==": floor}.get(relation, math.inf))
        if relation == "!=" and floor == ceiling:
            self.excluded.add(floor)

    def holds(self, symbols: list[int], arguments: Sequence[Any]) -> bool:
        value = value_of(self.terms, symbols)
        return self.lowest <= value <= self.highest and value not in self.excluded


def _picker(positions: Iterable[int]) -> Callable[[Sequence[int]], tuple[int, ...]]:
    """`itemgetter` gives a tuple only for two or more."""
    if len(positions := list(positions)) > 1:
        return operator.itemgetter(*positions)
    return lambda values: tuple([values[at] for at in positions])
