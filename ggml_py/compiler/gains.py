"""Noise gains: how much a graph's weights enlarge independent errors on the way to each nonlinearity."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ggml_py.compiler.quantized import block_weights_of, quantized_weights_of
from ggml_py.compiler.rewriting import either_order, scalar_value
from ggml_py.ir.node import Node
from ggml_py.ir.primitives import MOVEMENT
from ggml_py.ir.reference import is_float
from ggml_py.ir.sizes import hint
from ggml_py.ir.values import constant_value

_KEEP_SIZE = {*MOVEMENT, "cast", "negative", "pad", "pool", "reduce"}
# Kept for later traces, since a device that has packed the weights lets the originals go.
_products: WeakKeyDictionary[Node, dict[bytes, np.ndarray]] = WeakKeyDictionary()
_edge_shares: WeakKeyDictionary[Node, float] = WeakKeyDictionary()
_FILTERS_READ, _EDGE_RESPONSE = 128, 1 / 16  # the latter is the power of a flat image's result, where noise gives 1


class Power(NamedTuple):
    """Mean squares, by channel or one for all, had the last norm, activation or argument been noise of size 1."""

    channels: np.ndarray
    is_normalized: bool = False  # so that the size is indeed 1

    @property
    def gain(self) -> float:
        """Without a norm before it, one channel's large weights may only make up for its small inputs."""
        return math.sqrt(self.channels.max() if self.is_normalized else self.channels.mean())


class Powers:
    """Worked out on demand, so that only the weights that lead to a nonlinearity are read."""

    def __init__(self) -> None:
        self._known: dict[Node, Power] = {}

    def __getitem__(self, node: Node) -> Power:
        pending = [node]
        while node not in self._known:  # chains may be too long for recursion
            if missing := [each for each in _sources(pending[-1]) if each not in self._known]:
                pending.append(missing[0])
            else:
                last = pending.pop()
                self._known[last] = self._of(last)
        return self._known[node]

    def of_scores(self, attention: Node) -> float:
        """The gain of its sharpest head."""
        q, k = (self[each].channels for each in attention.inputs[:2])
        head = hint(attention.inputs[0].shape[-1])
        terms = q * k if len(q) == len(k) and len(q) % head == 0 else np.full(head, q.mean() * k.mean())
        return math.sqrt(terms.reshape(-1, head).sum(1).max()) * abs(float(attention.attrs["scale"]))

    def is_large_shift(self, node: Node, limit: float) -> bool:
        """Whether it adds or subtracts a constant of more than `limit` times its operand's size, which may cancel."""
        if node.op not in ("add", "subtract"):
            return False
        x, shift = sorted(node.inputs, key=lambda each: each.is_constant)
        return shift.is_constant and not self[shift].gain <= limit * min(self[x].gain, 1)

    def _of(self, node: Node) -> Power:
        if node.is_constant:
            return Power(_squares(node))
        if not _sources(node):
            return Power(np.ones(1), node.op == "normalize")
        parts = [self[each] for each in _sources(node)]
        channels = [part.channels for part in parts]
        if has_weights(node):
            channels = [_product(node, channels[0])]
        elif node.op == "matmul":
            channels = [channels[0].mean(keepdims=True) * channels[1].mean() * hint(node.inputs[0].shape[-1])]
        elif len({len(each) for each in channels} - {1}) > 1:
            channels = [each.mean(keepdims=True) for each in channels]
        combine = {"multiply": np.multiply, "divide": np.divide}.get(node.op, np.maximum)
        return Power(functools.reduce(combine, channels), any(part.is_normalized for part in parts))


def has_weights(node: Node) -> bool:
    return node.op in ("matmul", "conv") and node.inputs[1].is_constant


def share_of_edge_filters(conv: Node) -> float:
    """Those whose taps cancel. They take an offset away, but not its rounding."""
    weights = conv.inputs[1]
    if weights not in _edge_shares:
        w = constant_value(weights)[:: max(hint(weights.shape[0]) // _FILTERS_READ, 1)]
        w = w.reshape(*w.shape[:2], math.prod(w.shape[2:])).astype(np.float32)
        are_edges = np.square(w.sum(2)).sum(1) < _EDGE_RESPONSE * np.square(w).sum((1, 2))
        _edge_shares[weights] = are_edges.sum() / max(len(w), 1)
    return _edge_shares[weights]


def is_leaky_relu(node: Node) -> bool:
    """where(x < 0, slope · x, x) compares, but does not jump."""
    if node.op != "where":
        return False
    test, scaled, x = node.inputs
    tests_sign = test.op == "less" and test.inputs[0] is x and scalar_value(test.inputs[1]) == 0
    return tests_sign and any(a is x and b.is_constant for a, b in either_order(scaled, "multiply"))


def _sources(node: Node) -> Sequence[Node]:
    """The inputs from whose power the node's follows. None, where it starts afresh."""
    if node.is_constant or not is_float(node.dtype) or is_leaky_relu(node):
        return ()
    if not all(hint(each.size) for each in node.inputs):
        return ()
    if node.op in _KEEP_SIZE or has_weights(node):
        return node.inputs[:1]
    if node.op == "where":
        return [each for each in node.inputs[1:] if not each.is_constant]
    is_linear = node.op in ("add", "subtract", "multiply", "matmul", "concat")
    return node.inputs if is_linear or (node.op == "divide" and node.inputs[1].is_constant) else ()


def _squares(constant: Node) -> np.ndarray:
    """A table, such as a mask or one of positions, counts as noise."""
    if hint(constant.size) > max(map(hint, constant.shape), default=1):
        return np.ones(1)
    return np.square(constant_value(constant).ravel(), dtype=float)


def _product(layer: Node, x: np.ndarray) -> np.ndarray:
    if quantized_weights_of(layer) or block_weights_of(layer):  # reading them would take as long as a run
        return np.full(1, np.inf)
    known = _products.setdefault(layer.inputs[1], {})
    if (key := layer.op.encode() + x.tobytes()) not in known:
        w = constant_value(layer.inputs[1])
        w = w.reshape(len(w), w.shape[1], -1) if layer.op == "conv" else w.reshape(-1, *w.shape[-2:]).T
        x = x if len(x) == w.shape[1] else np.full(w.shape[1], x.mean())
        sums = np.einsum("oit,oit,i->o", w, w, x.astype(np.float32)).astype(float)
        known[key] = sums if layer.op == "conv" else sums / w.shape[2]
    return known[key]
