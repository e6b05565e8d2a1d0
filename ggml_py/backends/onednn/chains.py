"""Elementwise nodes as oneDNN's post-ops, which a primitive applies to its result before storing it.

oneDNN's own relu, clip, minimum and maximum lose NaN, as does the scalar sigmoid that it uses after convolutions of odd
shapes. With AVX-512 its GELU makes NaN of infinity. Those links are `risky`: their step is watched, and a run that met
such a value is repeated without them.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggml_py.backends.onednn.library import BINARY, Library
from ggml_py.compiler.rewriting import either_order, scalar_value
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import same

MOST_LINKS = 12  # of up to two post-ops each, where oneDNN takes 32
_UNARY = {name: (name, 0.0, 0.0) for name in ("tanh", "abs", "sqrt", "sigmoid", "gelu", "gelu_tanh", "round")}
_UNARY |= {"silu": ("swish", 1.0, 0.0), "negative": ("linear", -1.0, -0.0)}
_RELU = (("elu", 0.0, 0.0), ("abs", 0.0, 0.0))  # the first leaves -0 for what is negative


class Link(NamedTuple):
    """The last of `nodes` as a function of `source`: some eltwise post-ops, or a binary one with an `operand`."""

    name: str
    source: Node
    nodes: tuple[Node, ...]
    post_ops: tuple[tuple[Any, ...], ...] = ()
    operand: Node | None = None
    risky: bool = False

    @property
    def last(self) -> Node:
        return self.nodes[-1]

    def suits(self, channels: int) -> bool:
        """A post-op's operand is one number, a number for each channel, or as large as the result."""
        return self.operand is None or is_per_channel(self.operand, self.last, channels) or self.is_residual

    @property
    def is_residual(self) -> bool:
        return self.operand is not None and same(self.operand.size, self.last.size) and not same(self.last.size, 1)


def is_per_channel(operand: Node, result: Node, channels: int) -> bool:
    return all(same(size, 1) or axis == channels for axis, size in enumerate(operand.shape, result.ndim - operand.ndim))


def _with_number(node: Node, op: str) -> tuple[Node, float] | None:
    pairs = ((x, scalar_value(other)) for x, other in either_order(node, op))
    return next(((x, number) for x, number in pairs if number is not None and math.isfinite(number)), None)


def _hard_swish(node: Node) -> Link | None:
    """x · clip(alpha · x + beta, 0, 1)."""
    for x, gate in either_order(node, "multiply"):
        nodes, numbers = [node], []
        for op in ("minimum", "maximum", "add", "multiply"):
            if found := _with_number(gate, op):
                nodes.insert(0, gate)
                gate = found[0]
                numbers.append(found[1])
        if gate is x and len(numbers) == 4 and numbers[:2] == [1, 0]:
            return Link("hardswish", x, tuple(nodes), (("hardswish", numbers[3], numbers[2]),))
    return None


def _leaky_relu(node: Node) -> Link | None:
    if node.op != "where":
        return None
    negative, scaled, x = node.inputs
    found = _with_number(scaled, "multiply")
    tests_sign = negative.op == "less" and negative.inputs[0] is x and scalar_value(negative.inputs[1]) == 0
    if tests_sign and found and found[0] is x and found[1]:
        return Link("leaky_relu", x, (negative, scaled, node), (("relu", found[1], 0.0),))
    return None


def _saturation(node: Node) -> Link | None:
    """Rounded levels as bytes, with the lowest for NaN. The store converts."""
    if node.op != "cast" or node.dtype not in (np.uint8, np.int8):
        return None
    if node.attrs.get("exact"):
        return Link("cast", node.inputs[0], (node,))
    if (choice := node.inputs[0]).op != "where":
        return None
    (above, capped, lowest), low, high = choice.inputs, float(np.iinfo(node.dtype).min), float(np.iinfo(node.dtype).max)
    found = _with_number(capped, "minimum")
    if not (found and found[1] == high and above.op == "less" and above.inputs[1] is found[0] and _is_whole(found[0])):
        return None
    if scalar_value(lowest) == low and scalar_value(above.inputs[0]) == low:
        return Link("saturate", found[0], (above, capped, choice, node), (("clip", low, high),))
    return None


def _is_whole(node: Node) -> bool:
    """oneDNN rounds where numpy truncates."""
    if node.op in ("add", "reshape"):
        return all(map(_is_whole, node.inputs))
    if (number := scalar_value(node)) is not None:
        return number.is_integer()
    return node.op == "round" or (node.op == "cast" and node.inputs[0].dtype.kind in "iu")


def _clip(node: Node) -> Link | None:
    """A minimum or a maximum with a number, or the two together."""
    nodes: list[Node] = []
    bounds, source = {"maximum": -math.inf, "minimum": math.inf}, node
    for op in ("minimum", "maximum"):
        if found := _with_number(source, op):
            nodes.insert(0, source)
            source, bounds[op] = found
    low, high = bounds.values()
    name, post_op = ("relu", ("relu", 0.0, 0.0)) if (low, high) == (0, math.inf) else ("clip", ("clip", low, high))
    return Link(name, source, tuple(nodes), (post_op,), risky=True) if nodes and low <= high else None


def _links_ending_at(node: Node, library: Library) -> Iterator[Link]:
    """The best first."""
    yield from filter(None, (_hard_swish(node), _leaky_relu(node), _saturation(node), _clip(node)))
    if node.op in _UNARY:
        risky = node.op == "sigmoid" or (node.op == "gelu" and library.has_avx512)
        yield Link(node.op, node.inputs[0], (node,), (_UNARY[node.op],), risky=risky)
    elif (found := _with_number(node, "maximum")) and found[1] == 0:
        yield Link("relu", found[0], (node,), _RELU)
    elif found := _with_number(node, "multiply"):
        yield Link("multiply", found[0], (node,), (("linear", found[1], -0.0),))
    elif found := _with_number(node, "add"):
        yield Link("add", found[0], (node,), (("linear", 1.0, found[1]),))
    elif node.op == "subtract" and (number := scalar_value(node.inputs[1])) is not None:
        yield Link("subtract", node.inputs[0], (node,), (("linear", 1.0, -number),))
    elif (node.op == "multiply" and len(set(node.inputs)) == 1) or (
        node.op == "pow" and scalar_value(node.inputs[1]) == 2
    ):
        yield Link("square", node.inputs[0], (node,), (("square", 0.0, 0.0),))
    elif node.op in BINARY and len(set(node.inputs)) == 2:
        for x, other in either_order(node, node.op)[: 2 if node.op in ("add", "multiply") else 1]:
            yield Link(node.op, x, (node,), operand=other)


class Chains:
    """Hands out runs of links, each node to one run."""

    def __init__(
        self,
        nodes: Sequence[Node],
        readers: Mapping[Node, Sequence[Node]],
        unfused: Collection[Node],
        library: Library,
        *,
        takes_risks: bool,
    ) -> None:
        self.taken: set[Node] = set()
        self.heads: dict[Node, list[Link]] = {}  # by their first node, longest first
        self._after: dict[Node, Link] = {}  # for a node that nothing else reads

        def only_feeds(node: Node, link: Link) -> bool:
            return node not in unfused and all(reader in link.nodes for reader in readers[node])

        links = (link for node in reversed(nodes) for link in _links_ending_at(node, library))
        for link in (link for link in links if takes_risks or not link.risky):
            fits = link.source.dtype == FLOAT32 and ops.same_shape(link.source.shape, link.last.shape)
            if fits and all(only_feeds(inner, link) for inner in link.nodes[:-1]):
                self.heads.setdefault(min(link.nodes, key=lambda node: node.number), []).append(link)
                if only_feeds(link.source, link):
                    self._after.setdefault(link.source, link)

    def release(self, nodes: Sequence[Node]) -> None:
        """The first of these will go without the links that follow it."""
        self.taken.difference_update(nodes)
        self._after.pop(nodes[0], None)

    def after(self, node: Node, channels: int) -> list[Link]:
        """The links that can follow a node whose axis `channels` is innermost in memory."""
        links: list[Link] = []
        while (link := self._after.get(node)) and link.suits(channels) and self.taken.isdisjoint(link.nodes):
            links.append(link)
            node = link.last
            if len(links) == MOST_LINKS:
                break
        return links
