"""Recurrences."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggml_py.array.base import Array
from ggml_py.array.creation import in_numpy
from ggml_py.array.shaping import stack
from ggml_py.ir import ops
from ggml_py.ir.node import Node, ancestors, current_trace, emit
from ggml_py.ir.primitives import REFERENCES
from ggml_py.ir.sizes import Shape, Size, evaluate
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
    loop, invariants = _loop(*([x.node for x in each] for each in (state, row, after, ys)))
    scope = current_trace().scope
    results = in_numpy(
        loop,
        *carry,
        *xs,
        *map(Array, invariants),
        shape=(),
        dtype=object,
        sizes=[scope.symbol(number) for number in range(len(scope.hints))],
    )
    kinds = [(x.shape, x.dtype) for x in carry] + [((length, *y.shape), y.dtype) for y in ys]
    parts = tuple(
        in_numpy(functools.partial(_part, at), results, shape=shape, dtype=dtype)
        for at, (shape, dtype) in enumerate(kinds)
    )
    return parts[: len(carry)], parts[len(carry) :]


def _part(at: int, held: np.ndarray) -> np.ndarray:
    return held.item()[at]


def _loop(state: list[Node], row: list[Node], after: list[Node], ys: list[Node]) -> tuple["_Loop", list[Node]]:
    """And the nodes that do not change from step to step, which are computed outside."""
    changing = {*state, *row}
    body, first = [], min(node.number for node in changing)
    for node in ancestors([*after, *ys], stop_at=lambda node: node.number < first):
        if not changing.isdisjoint(node.inputs):
            changing.add(node)
            body.append(node)
    read = dict.fromkeys([*(source for node in body for source in node.inputs), *after, *ys])
    invariants = [node for node in read if node not in changing]
    numbers = {node: at for at, node in enumerate((*state, *row, *invariants, *body))}
    steps = [(node.op, [numbers[source] for source in node.inputs], node.attrs, node.dtype) for node in body]
    results = [(numbers[y], y.shape, y.dtype) for y in ys]
    return _Loop(
        len(row), len(state) + len(row) + len(invariants), steps, [numbers[node] for node in after], results
    ), invariants


@dataclass(frozen=True, eq=False)
class _Loop:
    """One traced step, repeated in numpy. Its values are numbered: the carry, the rows, the invariants, and its own."""

    row_count: int
    input_count: int
    steps: list[tuple[str, list[int], dict[str, Any], np.dtype]]
    after: list[int]
    ys: list[tuple[int, Shape, np.dtype]]

    def __call__(self, *arguments: Any) -> np.ndarray:
        given, symbols = list(arguments[: self.input_count]), arguments[self.input_count :]
        carried = len(self.after)
        state, xs, invariants = (
            given[:carried],
            given[carried : carried + self.row_count],
            given[carried + self.row_count :],
        )
        steps = [
            (REFERENCES[op], inputs, resolve_attrs(attrs, symbols), dtype) for op, inputs, attrs, dtype in self.steps
        ]
        ys = [
            np.empty((len(xs[0]), *(evaluate(size, symbols) for size in shape)), dtype) for _, shape, dtype in self.ys
        ]
        for at in range(len(xs[0])):
            values = [*state, *[x[at, ...] for x in xs], *invariants]
            for function, inputs, attrs, dtype in steps:
                values.append(np.asarray(function(*[values[source] for source in inputs], **attrs), dtype))
            for y, (value, _, _) in zip(ys, self.ys):
                y[at] = values[value]
            state = [values[value] for value in self.after]
        held = np.empty((), object)
        held[()] = [*state, *ys]
        return held
