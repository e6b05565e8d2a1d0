"""The `scan` primitive. Its step is a graph of its own, which it holds as an attribute.

The operands are the first carry, the arrays whose rows the step reads, and the invariants: whatever else it reads. The
step's values are numbered in that order, and its own nodes follow. `scan_result` picks a last carry or a stacked `y`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ggml_py.ir import ops
from ggml_py.ir.node import Node, ancestors, current_trace, emit
from ggml_py.ir.sizes import Dim, Shape


class Step(NamedTuple):
    """`after` and `ys` follow from the placeholders `carry` and `rows`."""

    carry: Sequence[Node]
    rows: Sequence[Node]
    after: Sequence[Node]
    ys: Sequence[Node]

    def parts(self) -> tuple[list[Node], list[Node]]:
        """The nodes that change from step to step, and the invariants that they read."""
        changing = {*self.carry, *self.rows}
        own, first = [], min(node.number for node in changing)
        for node in ancestors([*self.after, *self.ys], stop_at=lambda node: node.number < first):
            if not changing.isdisjoint(node.inputs):
                changing.add(node)
                own.append(node)
        read = dict.fromkeys([*(source for node in own for source in node.inputs), *self.after, *self.ys])
        return own, [node for node in read if node not in changing]


def placeholder(shape: Shape, dtype: np.dtype) -> Node:
    return emit("row", (), shape, dtype, varies=True)


def scan(first: Sequence[Node], xs: Sequence[Node], step: Step) -> Node:
    ops.require(
        [(x.shape, x.dtype) for x in step.after] == [(x.shape, x.dtype) for x in first],
        "a scan's carry must keep its shapes and dtypes",
    )
    own, invariants = step.parts()
    numbers = {node: at for at, node in enumerate((*step.carry, *step.rows, *invariants, *own))}
    nodes = tuple(
        (node.op, tuple(map(numbers.get, node.inputs)), node.shape, node.dtype, (*node.attrs.items(),), node.origin)
        for node in own
    )
    after, ys = tuple(map(numbers.get, step.after)), tuple((numbers[y], y.shape, y.dtype) for y in step.ys)
    return emit("scan", (*first, *xs, *invariants), (), np.dtype(object), xs=len(xs), nodes=nodes, after=after, ys=ys)


def results_of(node: Node) -> list[Node]:
    kinds = [(first.shape, first.dtype) for first in operands_of(node)[0]]
    kinds += [((length_of(node), *shape), dtype) for _, shape, dtype in node.attrs["ys"]]
    return [emit("scan_result", (node,), *kind, position=at) for at, kind in enumerate(kinds)]


def operands_of(node: Node) -> tuple[Sequence[Node], Sequence[Node], Sequence[Node]]:
    carried = len(node.attrs["after"])
    given = carried + node.attrs["xs"]
    return node.inputs[:carried], node.inputs[carried:given], node.inputs[given:]


def length_of(node: Node) -> Dim:
    return operands_of(node)[1][0].shape[0]


def step_of(node: Node, invariants: Sequence[Node] | None = None) -> Step:
    """As new nodes, which read the scan's invariants or these in their place."""
    (first, xs, own), trace = operands_of(node), current_trace()
    carry, rows = [placeholder(x.shape, x.dtype) for x in first], [placeholder(x.shape[1:], x.dtype) for x in xs]
    values, outer_origin = [*carry, *rows, *(own if invariants is None else invariants)], trace.origin
    for op, inputs, shape, dtype, attrs, trace.origin in node.attrs["nodes"]:
        values.append(emit(op, [values[source] for source in inputs], shape, dtype, **dict(attrs)))
    trace.origin = outer_origin
    return Step(carry, rows, [values[at] for at in node.attrs["after"]], [values[at] for at, *_ in node.attrs["ys"]])
