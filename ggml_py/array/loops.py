"""Recurrences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggml_py.array.base import Array
from ggml_py.array.creation import on_host
from ggml_py.array.shaping import stack
from ggml_py.ir import ops
from ggml_py.ir.node import Node, ancestors, current_trace, emit
from ggml_py.ir.reference import REFERENCES
from ggml_py.ir.sizes import Size, evaluate
from ggml_py.ir.values import resolve_attrs

Arrays = tuple[Array, ...]
Step = Callable[..., tuple[Sequence[Array], Sequence[Array]]]
LONGEST_UNROLLED = 16


def scan(step: Step, carry: Sequence[Array], xs: Sequence[Array], *shared: Any) -> tuple[Arrays, Arrays]:
    """`carry, y = step(carry, x, *shared)` for each row `x` of the `xs`. Gives the last carry and the stacked `y`.

    The carry keeps its shapes and dtypes. A short scan of fixed length is unrolled; any other loops on the host.
    """
    length = xs[0].shape[0]
    ops.require(all(x.shape[0] == length for x in xs), "the scanned arrays differ in length")
    if not isinstance(length, Size) and 0 < length <= LONGEST_UNROLLED:
        rows = []
        for at in range(length):
            carry, row = step(tuple(carry), tuple(x[at] for x in xs), *shared)
            rows.append(row)
        return tuple(carry), tuple(map(stack, zip(*rows)))

    state = tuple(Array(emit("row", (), x.shape, x.dtype, varies=True)) for x in carry)
    row = tuple(Array(emit("row", (), x.shape[1:], x.dtype, varies=True)) for x in xs)
    after, ys = step(state, row, *shared)
    ops.require(
        [(x.shape, x.dtype) for x in after] == [(x.shape, x.dtype) for x in carry],
        "a scan's carry must keep its shapes and dtypes",
    )
    loop = _Loop(*([x.node for x in each] for each in (state, row, after, ys)))
    scope = current_trace().scope
    results = on_host(
        loop,
        *carry,
        *xs,
        *map(Array, loop.invariants),
        shape=(),
        dtype=object,
        sizes=[scope.symbol(number) for number in range(len(scope.hints))],
    )
    kinds = [(x.shape, x.dtype) for x in carry] + [((length, *y.shape), y.dtype) for y in ys]
    parts = tuple(
        on_host(lambda held, at=at: held.item()[at], results, shape=shape, dtype=dtype)
        for at, (shape, dtype) in enumerate(kinds)
    )
    return parts[: len(carry)], parts[len(carry) :]


class _Loop:
    """One traced step, repeated in numpy. What does not change from step to step is computed outside."""

    def __init__(self, state: list[Node], row: list[Node], after: list[Node], ys: list[Node]) -> None:
        self._state, self._row, self._after, self._ys = state, row, after, ys
        changing = {*state, *row}
        self._body, first = [], min(node.number for node in changing)
        for node in ancestors([*after, *ys], stop_at=lambda node: node.number < first):
            if not changing.isdisjoint(node.inputs):
                changing.add(node)
                self._body.append(node)
        read = dict.fromkeys([*(source for node in self._body for source in node.inputs), *after, *ys])
        self.invariants = [node for node in read if node not in changing]

    def __call__(self, *arguments: Any) -> np.ndarray:
        given = [*self._state, *self._row, *self.invariants]
        values, symbols = dict(zip(given, arguments)), arguments[len(given) :]
        xs = [values[node] for node in self._row]
        body = [(node, REFERENCES[node.op], resolve_attrs(node, symbols)) for node in self._body]
        ys = [np.empty((len(xs[0]), *(evaluate(size, symbols) for size in y.shape)), y.dtype) for y in self._ys]
        for at in range(len(xs[0])):
            values.update((node, x[at, ...]) for node, x in zip(self._row, xs))
            for node, function, attrs in body:
                values[node] = np.asarray(function(*[values[source] for source in node.inputs], **attrs), node.dtype)
            for y, node in zip(ys, self._ys):
                y[at] = values[node]
            values.update(zip(self._state, [values[node] for node in self._after]))
        held = np.empty((), object)
        held[()] = [*(values[node] for node in self._state), *ys]
        return held
