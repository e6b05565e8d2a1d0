"""Which layers keep float32 under precision="fast": all that come before a node that amplifies their rounding.

One layer's rounding is small, and hundreds add up slowly. What breaks the bound is an amplifier further on, and often
only on rare inputs. So the rule reads the graph and its weights, and not values, and what it does not know amplifies.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from ggml_py.compiler.gains import Powers, has_weights, is_leaky_relu, share_of_edge_filters
from ggml_py.compiler.quantized import quantized_weights_of
from ggml_py.compiler.rewriting import factors, scalar_value, unmoved
from ggml_py.ir.node import Node, ancestors
from ggml_py.ir.primitives import of_kind
from ggml_py.ir.reference import is_float
from ggml_py.ir.sizes import product, same

FLOAT16_ROUNDOFF, BFLOAT16_ROUNDOFF = 2.0**-11, 2.0**-8
ATTENTIONS = ("attention", "causal_attention")
LAYERS = ("matmul", "conv", *ATTENTIONS)

# Fitted to the errors of trained models on real inputs: see docs/precision.md.
_GAIN_BUDGET = 0.06  # roundoff · gain²
_TERMS_BUDGET = 0.03  # roundoff · a result's gain
_DEPTH_BUDGET = 0.025  # roundoff · √layers
_CONVOLUTION = 16  # layers that one counts for: neighbours are alike, so the terms under a window cancel
_DEPTHWISE = 320  # the same for a depthwise one, which has no other channels' terms to add
_MOST_EDGE_FILTERS = 1 / 3  # of a layer's. A fifth of random depthwise ones count as such.
_OUTLIER = 4  # a neuron's gain. Past it, a token on its threshold amplifies too much even for float16.
_UNNORMALIZED = 1.5  # the margin on a gain whose inputs are of unknown size
_FEWEST_VALUES = 16  # of one sample's result. Fewer may all be near 0, where the error is no smaller.
LARGEST_WATCHED = 32  # a logit or a score: about the largest that the gain budget allows in float16

_HARMLESS = {*of_kind("movement", "copy"), "add", "negative", "pool", "normalize", "multiply", "where"}
_ACTIVATIONS = {"maximum", "minimum", "abs", "tanh", "erf", "silu", "gelu", "gelu_tanh", "sigmoid", "softmax"}
_SATURATING = {"tanh", "erf", "sigmoid", "softmax"}


def amplifiers(
    nodes: Sequence[Node],
    outputs: Sequence[Node],
    unfinished: Collection[Node],
    roundoff: float,
    watched: Collection[Node],
) -> list[Node]:
    """These nodes, and all that they depend on, stay in float32. Nothing is known of what reads the `unfinished`.

    The kernels of the `watched` will report if an argument is large enough to saturate them.
    """
    judge, found = _Judge(nodes, outputs, roundoff, set(may_saturate(nodes)).difference(watched)), []
    wide: set[Node] = set()
    layers_left = (_DEPTH_BUDGET / roundoff) ** 2
    with np.errstate(all="ignore"):
        for node in reversed(nodes):
            if node in judge.rounded and node not in wide:
                layers_left -= _layers_in(node)
                if node in unfinished or (has_weights(node) and layers_left < 0) or judge.amplifies(node):
                    found.append(node)
                    wide.add(node)
            if node in wide:
                wide.update(node.inputs)
    return found


def _layers_in(node: Node) -> int:
    if node.op != "conv":
        return has_weights(node)
    return _DEPTHWISE if same(node.inputs[1].shape[1], 1) else _CONVOLUTION


def may_saturate(nodes: Sequence[Node]) -> list[Node]:
    """The saturating functions, attention among them, of what grows with an argument."""
    unscaled = _unscaled_in(nodes)
    return [
        node for node in nodes if node.op in (*ATTENTIONS, *_SATURATING) and not unscaled.isdisjoint(node.inputs[:2])
    ]


def unscaled_arguments(nodes: Sequence[Node]) -> list[int]:
    """The positions of those that a layer reads with no norm before it."""
    unscaled = _of_unknown_size(nodes)
    operands = [each for node in nodes if node.op in LAYERS for each in node.inputs[:3] if each in unscaled]
    sources = ancestors(operands, stop_at=lambda node: node not in unscaled)
    return [node.attrs["position"] for node in sources if node.op == "input" and is_float(node.dtype)]


def _holds_measurements(dtype: np.dtype) -> bool:
    return is_float(dtype) or (dtype.kind in "iu" and dtype.itemsize <= 2)  # pixels, or samples of sound


def _of_unknown_size(nodes: Sequence[Node]) -> set[Node]:
    """Arguments that hold measurements, and what grows with them. Longer integers are taken for ids and masks."""
    found = {node for node in nodes if node.op == "input" and _holds_measurements(node.dtype)}
    for node in nodes:
        sources = node.inputs[2:3] if node.op in ATTENTIONS else node.inputs[:1] if node.op == "take" else node.inputs
        if node.dtype.kind != "b" and node.op not in ("normalize", *_SATURATING) and not found.isdisjoint(sources):
            found.add(node)
    return found


def _rounded_in(nodes: Sequence[Node]) -> set[Node]:
    """What may carry a layer's rounding."""
    found: set[Node] = set()
    for node in nodes:
        if not node.is_constant and (node.op in (*LAYERS, "scan") or not found.isdisjoint(node.inputs)):
            found.add(node)
    return found


def _unscaled_in(nodes: Sequence[Node]) -> set[Node]:
    """A lone layer is all that there is to make fast, and its operands are the caller's to judge."""
    is_lone = sum(node.op in (*LAYERS, "normalize", *_SATURATING) for node in _rounded_in(nodes)) == 1
    return set() if is_lone else _of_unknown_size(nodes)


class _Judge:
    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node], roundoff: float, saturated: set[Node]) -> None:
        self._powers, self._largest_gain = Powers(), math.sqrt(_GAIN_BUDGET / roundoff)
        self._outputs, self._largest_terms = set(outputs), _TERMS_BUDGET / roundoff
        self.rounded, self._unscaled, self._saturated = _rounded_in(nodes), _unscaled_in(nodes), saturated
        self._last = set(outputs)  # what reaches a result through no layer
        self._decisive = set(outputs)  # what does more than to pick a side of a leaky ReLU
        for node in reversed(nodes):
            if node in self._last and node.op not in LAYERS:
                self._last.update(node.inputs)
            self._decisive.update(node.inputs[is_leaky_relu(node) :])

    def amplifies(self, node: Node) -> bool:
        if node in self._outputs and self._may_cancel(node):
            return True
        if self._meets_raw_input(node):
            return True
        if node.op in ("sigmoid", "softmax") and node in self._last:  # the error of a large logit becomes a factor
            return True
        is_gate = node.op == "multiply" and self.rounded.issuperset(node.inputs)
        if node.op in _ACTIVATIONS or is_leaky_relu(node) or is_gate:
            return not all(self._is_moderate(each) for each in node.inputs if each in self.rounded)
        if node.op in ATTENTIONS:
            return not self._powers.of_scores(node) <= self._largest_gain
        return not self._is_harmless(node)

    def _meets_raw_input(self, node: Node) -> bool:
        """An argument may be of any size, which saturates, and have any offset, which the first layer takes away."""
        if has_weights(node):
            return node.inputs[0] in self._unscaled and node.inputs[0] not in self.rounded
        return node in self._saturated

    def _is_moderate(self, node: Node) -> bool:
        power = self._powers[node]
        if power.is_normalized:
            return power.gain <= min(self._largest_gain, _OUTLIER)
        return power.gain * _UNNORMALIZED <= self._largest_gain

    def _may_cancel(self, result: Node) -> bool:
        """Whether the result may be far smaller than the terms of its sums."""
        if product(result.shape[result.ndim > 1 :]) < _FEWEST_VALUES:
            return True
        if (power := self._powers[result]).is_normalized and not power.gain <= self._largest_terms:
            return True  # as in a language model's logits
        return self._powers.is_large_shift(unmoved(result), self._largest_gain)

    def _is_harmless(self, node: Node) -> bool:
        match node.op:
            case "conv":  # a filter bank has quiet channels, which later layers turn up
                finds_edges = has_weights(node) and share_of_edge_filters(node) > _MOST_EDGE_FILTERS
                return not finds_edges and not same(node.inputs[0].shape[1], 1)
            case "matmul":
                return not quantized_weights_of(node)
            case "subtract":  # two such may be nearly equal
                return not self.rounded.issuperset(node.inputs)
            case "divide":
                return node.inputs[1] not in self.rounded or _is_length(node.inputs[1])
            case "sqrt":
                return _is_length(node)
            case "pow":
                return scalar_value(node.inputs[1]) in (2, 3)
            case "reduce":
                return node.attrs["kind"] in ("sum", "mean", "max", "min")
            case "cast":
                return is_float(node.dtype) and node.dtype.itemsize > 1
            case "less":
                return node not in self._decisive
            case "not_equal":  # a test for NaN
                return node.inputs[0] is node.inputs[1]
        return node.op in _HARMLESS


def _is_length(node: Node) -> bool:
    """The root of a sum of squares, perhaps kept from 0, as where an embedding is scaled to length 1."""
    node = unmoved(node)
    if node.op in ("add", "maximum") and node.inputs[1].is_constant:
        node = unmoved(node.inputs[0])
    if node.op != "sqrt" or (total := unmoved(node.inputs[0])).op != "reduce":
        return False
    return list(factors(total.inputs[0], 1)[1].values()) == [2]
