"""A session's segments, each with its plans. Traces that leave the same remainder go on with the same segment."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from ggml_py.ir.node import Node, Result
from ggml_py.onnx import partition
from ggml_py.onnx.graph import Model, OnnxNode
from ggml_py.onnx.grouping import GROUP, grouped
from ggml_py.onnx.partition import Remainder, Signature
from ggml_py.onnx.streams import RandomStreams
from ggml_py.onnx.tracing import Tracing
from ggml_py.onnx.values import Values
from ggml_py.runtime.function import Argument, Function
from ggml_py.runtime.runtime import Runtime
from ggml_py.runtime.saved_plans import SavedPlans
from ggml_py.runtime.serialization import NotData, has_name

LONGEST_SERIES = 48  # segments: each walks all the nodes that are left, so after this many those are grouped
_FIELDS = [field.name for field in dataclasses.fields(OnnxNode) if field.name != "state"]


class Continuation(NamedTuple):
    """What follows one trace of a segment."""

    streams: tuple[np.random.RandomState, ...]  # first, so that a saved plan asks for them in the trace's order
    tensors: list[int]  # the values that the first results are
    others: Any  # a treedef of the other new values: sequences, optionals and constants
    eager: list[OnnxNode]
    rest: Segment | None


class Segment:
    def __init__(
        self, remainder: Remainder, nodes: Callable[[], Sequence[OnnxNode]], function: Function[Continuation]
    ) -> None:
        self.remainder, self.function, self._nodes = remainder, function, nodes
        self.keeps = {*(remainder.inputs or ()), *remainder.goal.outputs}
        self.has_distinct_outputs = len(set(remainder.goal.outputs)) == len(remainder.goal.outputs)
        self._opened: set[int | None] | None = None

    def arguments(self, values: Values) -> tuple[Signature, list[Any]]:
        return partition.flatten(values, self.remainder.inputs, self._opens)

    def _opens(self, value: int) -> bool:
        if self._opened is None:
            self._opened = set(partition.opened_by(self._nodes()))
        return value in self._opened


class Segments:
    """It also names what a saved plan refers to. Nothing here leads back to a segment's owner, so that a dropped
    session frees its weights at once."""

    def __init__(self, model: Model, runtime: Runtime, streams: RandomStreams) -> None:
        self.has_read_values = False
        self._model, self._runtime, self._streams = model, runtime, streams
        self._alive: WeakValueDictionary[Remainder, Segment] = WeakValueDictionary()
        self._identity = model.digest and (settings := runtime.identity()) and (model.digest, settings)

    def get(self, remainder: Remainder, nodes: Sequence[OnnxNode] | None = None) -> Segment:
        """Without `nodes`, the model's graph is built only once a trace needs it."""
        if segment := self._alive.get(remainder):
            return segment
        nodes_of = functools.cache(functools.partial(self._nodes_of, remainder, nodes))
        saved = None
        if self._identity and _is_the_models(remainder):
            saved = SavedPlans((self._identity, _packed(remainder)), self, self._model.has_its_digest)
        function = Function(self._runtime, functools.partial(self._trace, remainder, nodes_of), saved)
        return self._alive.setdefault(remainder, Segment(remainder, nodes_of, function))

    def _nodes_of(self, remainder: Remainder, nodes: Sequence[OnnxNode] | None) -> Sequence[OnnxNode]:
        body = self._model.body()
        if remainder.nodes is None:
            return partition.needed(body.nodes, remainder.goal.outputs)
        nodes = [body.numbered[number] for number in remainder.nodes] if nodes is None else nodes
        return grouped(nodes, remainder.goal.outputs) if _is_grouped(remainder) else nodes

    def _trace(
        self, remainder: Remainder, nodes: Callable[[], Sequence[OnnxNode]], signature: Signature, argument: Argument
    ) -> tuple[list[Result], Continuation]:
        given, constants = partition.unflatten(signature), self._model.body().constants
        tracing = Tracing(remainder, given, argument, constants, self._streams, self._runtime.scans_on_gpu())
        try:
            tracing.walk(nodes())
        finally:
            self.has_read_values |= tracing.has_read_values
        traced, rest = tracing.finish(), None
        if tracing.rest:
            numbers = tuple(node.number for node in tracing.rest)
            earlier = 1 if _is_grouped(remainder) else remainder.earlier + 1
            rest = self.get(Remainder(remainder.goal, traced.axis_names, numbers, traced.later, earlier), tracing.rest)
        return traced.results, Continuation(tuple(tracing.streams), traced.tensors, traced.others, tracing.eager, rest)

    def name_of(self, value: Any) -> Any:
        if isinstance(value, Node):
            return (name := self._model.weights.name_of(value)) and ("weights", name)
        if isinstance(value, Segment):
            return _named("segment", _packed(value.remainder), _is_the_models(value.remainder))
        if isinstance(value, OnnxNode) and _stands_alone(value):  # so that the graph need not be built for it
            return "operator", {name: getattr(value, name) for name in _FIELDS}
        if isinstance(value, OnnxNode):
            return _named("node", value.number, value.number >= 0)
        if isinstance(value, np.random.RandomState):
            return _named("stream", origin := self._streams.origins[value], origin[0] >= 0)
        return None

    def find(self, name: Any) -> Any:
        match name:
            case "weights", which:
                return self._model.weights.find(which, self._model.body)
            case "segment", (remainder, numbers):
                return self.get(remainder._replace(nodes=tuple(numbers.tolist())))
            case "operator", fields:
                return OnnxNode(**fields)
            case "node", number:
                return self._model.body().numbered[number]
            case "stream", origin:
                return self._streams.of(*origin)


def _packed(remainder: Remainder) -> tuple[Remainder, np.ndarray]:
    """Thousands of numbers are saved faster as an array."""
    return remainder._replace(nodes=remainder.nodes and ()), np.array(remainder.nodes or (), np.int32)


def _stands_alone(node: OnnxNode) -> bool:
    is_named = isinstance(node.function, FunctionType) and has_name(node.function)
    has_plain_attributes = all(isinstance(each, (int, float, str)) for each in node.attributes.values())
    return node.computes_on_host and node.number >= 0 and is_named and has_plain_attributes


def _is_grouped(remainder: Remainder) -> bool:
    return remainder.earlier >= LONGEST_SERIES and len(remainder.nodes or ()) > GROUP


def _is_the_models(remainder: Remainder) -> bool:
    """Nodes that were made later have other numbers in another process."""
    return min(remainder.nodes or (0,)) >= 0


def _named(kind: str, name: Any, is_the_models: bool) -> tuple[str, Any]:
    if not is_the_models:
        raise NotData(f"a {kind} that was made after loading")
    return kind, name
