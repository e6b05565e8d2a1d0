"""Running a graph: trace as much of it as can be traced, run that, and go on from the values that it gave.

Most graphs are one such segment. Another begins where an operator needs a computed value to know its shape, or is
eager: it runs on values, outside any trace.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ggml_py.array import Array, trees
from ggml_py.errors import Error, InvalidModel, OutOfMemory
from ggml_py.onnx.graph import Constants, Graph, Node
from ggml_py.plan.function import AxisNames, Function
from ggml_py.plan.memory import DeviceArray
from ggml_py.plan.program import Result
from ggml_py.plan.runtime import Runtime
from ggml_py.trace import node as traced
from ggml_py.trace.sizes import hint
from ggml_py.trace.values import CHEAP, NeedsValue, constant_value

MAX_SIGNATURES = 64

# A value is a tensor, a list (ONNX's sequence) or None (an empty optional). Between segments a tensor is a numpy
# array, a DeviceArray, or a constant's trace node; within one it is an Array.
Values = dict[int, Any]


class Inline(NamedTuple):
    """What an operator returns to have a subgraph traced in its place."""

    graph: Graph


@dataclass
class Site:
    """Where an operator is being applied. It gets one by having the keyword `site`."""

    node: Node
    routine: Routine
    values: Values

    @property
    def opset(self) -> int:
        return self.node.opset

    @property
    def output_count(self) -> int:
        return len(self.node.outputs)

    def call(self, body: Graph, inputs: Sequence[Any]) -> list[Any]:
        """Run a subgraph from an eager operator. Large results stay on the device."""
        routine = self.routine.subroutine(body)
        captured = {value: self.values[value] for value in self.node.captures if value in self.values}
        return routine.run(captured | dict(zip(body.inputs, inputs, strict=True)))


class Routine:
    """Computes `outputs` from the values that `run` is given. Those in `to_host` come back as numpy arrays."""

    def __init__(
        self, runtime: Runtime, constants: Constants, nodes: Sequence[Node], outputs: Sequence[int],
        to_host: Collection[int] = (), axis_names: dict[int, AxisNames] | None = None,
    ) -> None:
        self.runtime, self.constants, self.outputs, self.to_host = runtime, constants, outputs, to_host
        self._first = _Segment(self, _needed(nodes, outputs), axis_names or {})
        self._segments: dict[tuple[Node, ...], _Segment] = {}
        self._subroutines: dict[Graph, Routine] = {}

    def run(self, values: Values) -> list[Any]:
        """Takes over `values`. A result may be one of the inputs, or a constant's own read-only array."""
        segment: _Segment | None = self._first
        while segment:
            segment = segment.advance(values)
        return [_concrete(self.lookup(values, output)) for output in self.outputs]

    def prepare(self, values: Values) -> None:
        """Plan the first segment for such values."""
        function, tensors = self._first.function_for(values)
        function.prepare(tensors)

    def lookup(self, values: Values, value: int) -> Any:
        return values[value] if value in values else self.constants[value].node

    def segment(self, nodes: tuple[Node, ...]) -> _Segment:
        return self._segments.get(nodes) or self._segments.setdefault(nodes, _Segment(self, nodes, {}))

    def subroutine(self, graph: Graph) -> Routine:
        if graph not in self._subroutines:
            self._subroutines[graph] = Routine(self.runtime, self.constants, graph.nodes, graph.outputs)
        return self._subroutines[graph]


class _Ending(NamedTuple):
    """What follows one trace of a segment."""

    produced: Hashable  # an outline of the new values
    eager: list[Node]
    rest: _Segment | None


class _Segment:
    def __init__(self, routine: Routine, nodes: Sequence[Node], axis_names: dict[int, AxisNames]) -> None:
        self.routine, self.nodes, self.axis_names = routine, nodes, axis_names
        self.reads = {value for node in nodes for value in node.reads}
        self.keeps = self.reads | set(routine.outputs)
        self._function = functools.lru_cache(MAX_SIGNATURES)(self._new_function)

    def advance(self, values: Values) -> _Segment | None:
        function, tensors = self.function_for(values)
        results, ending = function(tensors)
        values.update(trees.unflatten(ending.produced, iter(results)))
        for node in ending.eager:
            inputs = [None if value is None else _concrete(self.routine.lookup(values, value)) for value in node.inputs]
            with _blaming(node):
                _store(values, node, _call(node, inputs, Site(node, self.routine, values)))
        for value in values.keys() - ending.rest.keeps if ending.rest else ():
            del values[value]
        return ending.rest

    def function_for(self, values: Values) -> tuple[Function[_Ending], list[Any]]:
        tensors: list[Any] = []
        outline = tuple([(value, trees.flatten(content, _is_tensor, tensors), len(tensors))
                         for value, content in values.items() if value in self.reads])
        return self._function(outline), tensors

    def _new_function(self, outline: tuple[Any, ...]) -> Function[_Ending]:
        names = {end - 1: self.axis_names[value] for value, _, end in outline if value in self.axis_names}
        return Function(self.routine.runtime, lambda argument: _Tracing(self, outline, argument).finish(), names)


class _Tracing:
    """One walk over a segment's nodes."""

    def __init__(self, segment: _Segment, outline: tuple[Any, ...], argument: Callable[[int], traced.Node]) -> None:
        self.routine, self.argument, self.trace = segment.routine, argument, traced.current_trace()
        starts = [0, *(end for _, _, end in outline)]
        self.given = {value: (part, range(start, end)) for (value, part, end), start in zip(outline, starts)}
        self.values: Values = {}
        self.eager: list[Node] = []
        self.blocked: list[Node] = []
        self.rest: list[Node] = []
        self.trace.reads_anything = False
        self.walk(segment.nodes)

    def walk(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if not all(value in self.values or value in self.given or value in self.routine.constants
                       for value in node.reads):
                self.rest.append(node)
                continue
            self.trace.origin = node.label
            with _blaming(node):
                result = self.apply_eagerly(node) if node.eager else self.apply(node)
            if isinstance(result, Inline):
                self.walk([*result.graph.nodes, _forwarding(node, result.graph)])

    def get(self, value: int | None) -> Any:
        if value is None:
            return None
        if value in self.given and value not in self.values:  # only now, so that unread inputs leave no guards
            outline, positions = self.given[value]
            self.values[value] = _symbolic(trees.unflatten(outline, map(self.argument, positions)))
        return self.values[value] if value in self.values else self.routine.constants[value]

    def apply(self, node: Node) -> Inline | None:
        inputs = [self.get(value) for value in node.inputs]
        # Waiting gains nothing if all that the node reads is already computed.
        self.trace.reads_anything = all(
            value not in self.values or value in self.given or _is_constant(self.values[value]) for value in node.reads)
        try:
            result = _call(node, inputs, Site(node, self.routine, {}))
        except NeedsValue:
            self.blocked.append(node)
            self.rest.append(node)
            return None
        if isinstance(result, Inline):
            return result
        _store(self.values, node, result)
        return None

    def apply_eagerly(self, node: Node) -> None:
        if node.wants_site or any(value in self.given or not _is_constant(self.get(value)) for value in node.reads):
            self.eager.append(node)
            return
        inputs = [_concrete(self.get(value)) for value in node.inputs]
        _store(self.values, node, _symbolic(_call(node, inputs, Site(node, self.routine, {}))))

    def finish(self) -> tuple[list[Result], _Ending]:
        readers = {value: node for node in (*self.blocked, *self.eager) for value in node.reads}
        wanted = {*self.routine.outputs, *readers, *(value for node in self.rest for value in node.reads)}
        produced = {value: _nodes(content) for value, content in self.values.items()
                    if value in wanted and value not in self.given}
        results = []
        for value, content in produced.items():
            leaves: list[traced.Node] = []
            trees.flatten(content, _is_computed, leaves)
            results += [self.result(value, leaf, readers.get(value)) for leaf in leaves]
        rest = self.routine.segment(tuple(self.rest)) if self.rest else None
        return results, _Ending(trees.flatten(produced, _is_computed, []), self.eager, rest)

    def result(self, value: int, leaf: traced.Node, reader: Node | None) -> Result:
        if reader and ((reader.eager and not reader.wants_site) or hint(leaf.size) <= CHEAP):
            return Result(leaf, True, "" if reader.eager and reader.wants_site else reader.label)
        return Result(leaf, value in self.routine.to_host or hint(leaf.size) <= 1)


def _needed(nodes: Sequence[Node], outputs: Sequence[int]) -> list[Node]:
    wanted: set[int | None] = set(outputs)
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]


def _forwarding(node: Node, graph: Graph) -> Node:
    """A node that passes an inlined graph's outputs on as `node`'s."""
    forward = Node(node.label, lambda *values: values, list(graph.outputs), node.outputs, {}, node.opset)
    return node.state.setdefault(graph, forward)  # type: ignore[no-any-return]


def _call(node: Node, inputs: list[Any], site: Site) -> Any:
    if node.wants_site:
        return node.function(*inputs, **node.attributes, site=site)
    return node.function(*(map(to_numpy, inputs) if node.eager else inputs), **node.attributes)


def _store(values: Values, node: Node, result: Any) -> None:
    """An operator returns a tuple for several outputs, and may return more than the node takes."""
    results = result if isinstance(result, tuple) else (result,)
    if len(results) < len(node.outputs):
        raise InvalidModel(f"it has {len(node.outputs)} outputs, and the operator gives {len(results)}")
    for value, content in zip(node.outputs, results):
        if value is not None:
            values[value] = np.asarray(content) if isinstance(content, np.generic) else content


@contextmanager
def _blaming(node: Node) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{node.label}: {error}") from error
    except MemoryError as error:
        raise OutOfMemory(f"{node.label}: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InvalidModel(f"{node.label}: its inputs or attributes do not fit together: {error}") from error


def _each_tensor(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Extends a conversion of tensors to sequences and optionals."""
    @functools.wraps(convert)
    def on_value(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(map(on_value, value))
        return None if value is None else convert(value)

    return on_value


@_each_tensor
def to_numpy(tensor: Any) -> Any:
    return np.asarray(tensor) if isinstance(tensor, DeviceArray) else tensor


@_each_tensor
def _concrete(tensor: Any) -> Any:
    tensor = tensor.node if isinstance(tensor, Array) else tensor
    return constant_value(tensor) if isinstance(tensor, traced.Node) else tensor


@_each_tensor
def _symbolic(tensor: Any) -> Array:
    return Array(tensor if isinstance(tensor, traced.Node) else traced.constant(np.asarray(tensor)))


@_each_tensor
def _nodes(array: Array) -> traced.Node:
    return array.node


def _is_tensor(value: Any) -> bool:
    return isinstance(value, (np.ndarray, DeviceArray))


def _is_computed(value: Any) -> bool:
    return isinstance(value, traced.Node) and not value.is_constant


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, list) else value is None or value.node.is_constant
