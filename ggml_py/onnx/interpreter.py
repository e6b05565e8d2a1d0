"""Running a graph: trace as much of it as can be traced, run that, and go on from the values that it gave.

Most graphs are one such segment. Another begins where an operator needs a computed value to know its shape, or is
eager: it runs on values, outside any trace.
"""

from __future__ import annotations

import functools
import itertools
import time
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ggml_py.array import Array, trees
from ggml_py.backends.memory import DeviceArray
from ggml_py.compiler.pipeline import Result
from ggml_py.errors import BAD_VALUES, Error, InvalidModel, InvalidState, InvalidType, Unsupported, blamed
from ggml_py.ir import node as traced
from ggml_py.ir.sizes import Dim, Size, hint
from ggml_py.ir.values import CHEAP, NeedsValue
from ggml_py.onnx.dtypes import type_name
from ggml_py.onnx.graph import Constants, Graph, OnnxNode, forwarding
from ggml_py.onnx.grouping import GROUP, grouped
from ggml_py.onnx.options import RunOptions
from ggml_py.onnx.values import FORMS, TENSOR_TYPES, Values, concrete, each_tensor, is_tensor, owned, symbolic, to_numpy
from ggml_py.runtime.explanation import ExplainedStep
from ggml_py.runtime.function import AxisNames, Function
from ggml_py.runtime.runtime import Runtime

MAX_SIGNATURES = 64
MAX_SEGMENTS = 1024
LONGEST_SERIES = 48  # segments: each walks all the nodes that are left, so after this many those are grouped


class Inline(NamedTuple):
    """What an operator returns to have a subgraph traced in its place."""

    graph: Graph


class Context(NamedTuple):
    """What all the routines of a session share."""

    runtime: Runtime
    constants: Constants
    seeds: np.random.SeedSequence


@dataclass
class Site:
    """Where an operator is being applied. It gets one by having the keyword `site`."""

    node: OnnxNode
    routine: Routine
    values: Values
    options: RunOptions | None = None
    _captured: Values | None = None

    @property
    def opset(self) -> int:
        return self.node.opset

    @property
    def output_count(self) -> int:
        return len(self.node.outputs)

    def call(self, body: Graph, inputs: Sequence[Any]) -> list[Any]:
        """Run a subgraph from an eager operator. Large results stay on the device."""
        if len(inputs) != len(body.inputs):
            raise InvalidModel(f"its body takes {len(body.inputs)} inputs, and gets {len(inputs)}")
        if self._captured is None:  # not by cached_property, whose lock a forked child may find taken
            self._captured = self._capture()
        return self.routine.subroutine(body).run(self._captured | dict(zip(body.inputs, inputs)), self.options)

    def _capture(self) -> Values:
        """The outer values that subgraphs read. Large feeds go to the GPU once, and not on each iteration."""
        runtime = self.routine.context.runtime
        captured = {value: self.values[value] for value in self.node.captures if value in self.values}
        if runtime.device.is_gpu and not runtime.chooses:
            captured |= {
                value: runtime.to_device(content)
                for value, content in captured.items()
                if type(content) is np.ndarray and content.dtype == np.float32 and content.size > CHEAP
            }
        return captured

    def generator(self, seed: float | None) -> np.random.RandomState:
        """The node's own stream of random numbers, from its `seed` attribute or else from the session's seed.

        `RandomState`, because numpy promises never to change its streams.
        """
        if "generator" not in self.node.state:
            if seed is None:
                key: Any = self.routine.context.seeds.spawn(1)[0].generate_state(4)
            else:
                key = int(seed) % 2**32 if float(seed).is_integer() else np.float32(seed).view(np.uint32)
            self.node.state["generator"] = np.random.RandomState(key)
        return self.node.state["generator"]  # type: ignore[no-any-return]


class Routine:
    """Computes `outputs` from the values that `run` is given.

    Those in `to_host` come back as numpy arrays, and any other may be on the device. All belong to the caller, unless
    `to_host` is None, as for a subgraph: then one may be an input, or a constant's own read-only array.
    """

    def __init__(
        self,
        context: Context,
        nodes: Sequence[OnnxNode],
        outputs: Sequence[int],
        to_host: Collection[int] | None = None,
        axis_names: dict[int, AxisNames] | None = None,
    ) -> None:
        self.context, self.constants, self.outputs, self.to_host = context, context.constants, outputs, to_host
        self.has_read_values = False
        # Its parts refer to it weakly, so that a dropped session frees its weights at once.
        self.segment = functools.lru_cache(MAX_SEGMENTS)(functools.partial(_Segment, weakref.proxy(self)))
        self._first = _Segment(weakref.proxy(self), _needed(nodes, outputs), 0, (axis_names or {}).items())
        self._subroutines: dict[Graph, Routine] = {}

    def run(self, values: Values, options: RunOptions | None = None) -> list[Any]:
        """Takes over `values`."""
        segment: _Segment | None = self._first
        fresh: set[int] = set()  # arrays that a program made for this run
        while segment:
            if options is not None and options.terminate:
                raise InvalidState("the run was stopped by RunOptions.terminate")
            segment = segment.advance(values, fresh, options)
        results = []
        for output in self.outputs:
            if output in fresh:
                fresh.remove(output)
                results.append(values[output])
            else:
                result = concrete(self.lookup(values, output))
                if self.to_host is not None:
                    result = owned(to_numpy(result) if output in self.to_host else result)
                results.append(result)
        return results

    def prepare(self, values: Values) -> None:
        """Plan the first segment for values of such shapes."""
        function, tensors = self._first.function_for(values)
        try:
            function.prepare(tensors)
        except Error:
            if not self.has_read_values:  # otherwise the made-up values may be at fault, and the first run plans
                raise

    def lookup(self, values: Values, value: int) -> Any:
        return values[value] if value in values else self.constants[value].node

    def subroutine(self, graph: Graph) -> Routine:
        if graph not in self._subroutines:
            self._subroutines[graph] = Routine(self.context, graph.nodes, graph.outputs)
        return self._subroutines[graph]


class _Ending(NamedTuple):
    """What follows one trace of a segment."""

    tensors: list[int]  # the values that the first results are
    others: Hashable  # a treedef of the other new values: sequences, optionals and constants
    eager: list[OnnxNode]
    rest: _Segment | None


_MOST_AXES = 64
_SEALED = "sealed"  # in a treedef: a sequence or map that the trace does not look into


class _Segment:
    def __init__(
        self, routine: Routine, nodes: Sequence[OnnxNode], earlier: int, axis_names: Iterable[tuple[int, AxisNames]]
    ) -> None:
        if earlier >= LONGEST_SERIES and len(nodes) > GROUP:
            nodes, earlier = grouped(nodes, routine.outputs), 0
        self.routine = routine
        self.reads = {value for node in nodes for value in node.reads}
        self.keeps = self.reads | set(routine.outputs)
        # A sequence stays sealed unless arithmetic reads it, so that one trace serves a loop in which it grows.
        self.opens = set(_opened_by(nodes))
        self._function = functools.lru_cache(MAX_SIGNATURES)(
            functools.partial(_new_function, routine, nodes, earlier, dict(axis_names))
        )

    def advance(self, values: Values, fresh: set[int], options: RunOptions | None) -> _Segment | None:
        function, tensors = self.function_for(values)
        results, ending = function(tensors)
        values.update(zip(ending.tensors, results))
        fresh.update(ending.tensors)
        if ending.others:
            values.update(trees.unflatten(ending.others, iter(results[len(ending.tensors) :])))
        for node in ending.eager:
            try:
                self.run_eagerly(node, values, options)
            except BAD_VALUES as error:
                raise blamed(node.label, error) from error
        for value in values.keys() - ending.rest.keeps if ending.rest else ():
            del values[value]
        return ending.rest

    def run_eagerly(self, node: OnnxNode, values: Values, options: RunOptions | None) -> None:
        runtime, start = self.routine.context.runtime, time.perf_counter()
        inputs = [None if value is None else concrete(self.routine.lookup(values, value)) for value in node.inputs]
        if runtime.forbids_host and _computes_on_host(node) and DeviceArray in map(type, inputs):
            raise Unsupported('host="forbid", but it needs values from the GPU on the host')
        _store(values, node, _call(node, inputs, Site(node, self.routine, values, options)))
        if _computes_on_host(node) and (explanation := runtime.explanation) is not None:
            what, reason = node.function.__name__.strip("_"), "the operator works on values, between two plans"
            explanation.append(ExplainedStep("host", what, node.label, reason, time.perf_counter() - start))

    def function_for(self, values: Values) -> tuple[Function[_Ending], list[Any]]:
        """A treedef has a number for each tensor, and a pair of number and treedef for any other value."""
        tensors: list[Any] = []
        treedef: list[Hashable] = []
        reads = self.reads
        for value, content in values.items():
            if value not in reads:
                continue
            if type(content) in TENSOR_TYPES:
                tensors.append(content)
                treedef.append(value)
            elif type(content) is dict or (type(content) is list and value not in self.opens):
                treedef.append((value, _SEALED))
            else:
                treedef.append((value, trees.flatten(content, is_tensor, tensors)))
        return self._function(tuple(treedef)), tensors


def _new_function(
    routine: Routine,
    nodes: Sequence[OnnxNode],
    earlier: int,
    axis_names: dict[int, AxisNames],
    treedef: tuple[Any, ...],
) -> Function[_Ending]:
    positions = itertools.count()
    given: Values = {}  # with the position of an argument in place of each tensor
    for entry in treedef:
        if isinstance(entry, int):
            given[entry] = next(positions)
        else:
            given[entry[0]] = _SEALED if entry[1] is _SEALED else trees.unflatten(entry[1], positions)
    names = {given[value]: axis_names[value] for value in treedef if value in axis_names}
    return Function(
        routine.context.runtime,
        lambda argument: _Tracing(routine, given, argument).trace(nodes, earlier, axis_names),
        names,
    )


class _Tracing:
    """One walk over a segment's nodes."""

    def __init__(self, routine: Routine, given: Values, argument: Callable[[int], traced.Node]) -> None:
        self.routine, self.given, self.recording = routine, given, traced.current_trace()
        self.fill_in = each_tensor(lambda leaf: Array(argument(leaf) if isinstance(leaf, int) else leaf))
        self.values: Values = {}
        self.eager: list[OnnxNode] = []
        self.blocked: list[OnnxNode] = []
        self.rest: list[OnnxNode] = []

    def trace(
        self, nodes: Sequence[OnnxNode], earlier: int, axis_names: dict[int, AxisNames]
    ) -> tuple[list[Result], _Ending]:
        try:
            self.walk(nodes)
        finally:
            self.routine.has_read_values |= self.recording.scope.reads_values
        return self.finish(earlier, axis_names)

    def walk(self, nodes: Sequence[OnnxNode]) -> None:
        constants = self.routine.constants
        for node in nodes:
            reads = node.reads
            if not all(value in self.values or value in self.given or value in constants for value in reads):
                self.rest.append(node)
                continue
            self.recording.origin = node.label
            sealed = node.structural and any(self.given.get(value) is _SEALED for value in reads)
            try:
                result = (self.apply_eagerly if node.eager or sealed else self.apply)(node)
            except BAD_VALUES as error:
                raise blamed(node.label, error) from error
            if isinstance(result, Inline):
                self.walk([*result.graph.nodes, _passing_on(node, result.graph)])

    def get(self, value: int | None) -> Any:
        if value is None:
            return None
        if value in self.given and value not in self.values:  # only now, so that unread inputs leave no guards
            if self.given[value] is _SEALED:
                raise InvalidModel("it is given a map where it needs a tensor")
            self.values[value] = self.fill_in(self.given[value])
        return self.values[value] if value in self.values else self.routine.constants[value]

    def apply(self, node: OnnxNode) -> Inline | None:
        inputs = [self.get(value) for value in node.inputs]
        # Waiting gains nothing if all that the node reads is already computed.
        self.recording.reads_anything = all(
            value not in self.values or value in self.given or _is_constant(self.values[value]) for value in node.reads
        )
        try:
            result = _call(node, inputs, Site(node, self.routine, {}))
        except NeedsValue:
            self.blocked.append(node)
            self.rest.append(node)
            return None
        if isinstance(result, Inline):
            return result
        _store(self.values, node, symbolic(result) if node.structural else result)
        return None

    def apply_eagerly(self, node: OnnxNode) -> None:
        if node.wants_site or any(value in self.given or not _is_constant(self.get(value)) for value in node.reads):
            self.eager.append(node)
            return
        inputs = [self.get(value) for value in node.inputs]
        if node.state.get("folded from") != _nodes(inputs):  # once, so that all traces share the constants
            result = _call(node, concrete(inputs), Site(node, self.routine, {}))
            if _holds_map(result):
                self.eager.append(node)
                return
            node.state.update({"folded from": _nodes(inputs), "folded": symbolic(result)})
        _store(self.values, node, node.state["folded"])

    def finish(self, earlier: int, axis_names: dict[int, AxisNames]) -> tuple[list[Result], _Ending]:
        waiting = (*self.eager, *self.blocked, *filter(_computes_on_host, self.eager))  # the last reader decides
        readers = {value: node for node in waiting for value in node.reads}
        read_later = {*readers, *(value for node in self.rest for value in node.reads)}
        wanted = {*self.routine.outputs, *read_later}
        produced = {
            value: _nodes(content)
            for value, content in self.values.items()
            if value in wanted and value not in self.given
        }
        tensors = {value: content for value, content in produced.items() if _is_computed(content)}
        others = {value: content for value, content in produced.items() if value not in tensors}
        results = []
        for value, content in (tensors | others).items():
            leaves: list[traced.Node] = []
            trees.flatten(content, _is_computed, leaves)
            is_final = value not in read_later and self.routine.to_host is not None  # a subgraph's is never
            results += [self.result(value, leaf, readers.get(value))._replace(is_final=is_final) for leaf in leaves]
        names = {value: tuple(axes) for value, axes in axis_names.items() if value in wanted} | _varying(tensors)
        for node in filter(_computes_on_host, self.eager):  # its values decide its shapes
            names |= {
                value: tuple((value, axis) for axis in range(_MOST_AXES)) for value in node.outputs if value is not None
            }
        rest = self.routine.segment(tuple(self.rest), earlier + 1, tuple(names.items())) if self.rest else None
        treedef = trees.flatten(others, _is_computed, []) if others else None
        return results, _Ending(list(tensors), treedef, self.eager, rest)

    def result(self, value: int, leaf: traced.Node, reader: OnnxNode | None) -> Result:
        """The host gets what it has to look at, and the outputs that it asked for."""
        steers = reader in self.blocked and value in reader.inputs  # and is not just read by one of its branches
        if reader and (_computes_on_host(reader) or (steers and hint(leaf.size) <= CHEAP)):
            return Result(leaf, True, reader.label)
        return Result(leaf, value in (self.routine.to_host or ()) or hint(leaf.size) <= 1)


def _varying(tensors: dict[int, traced.Node]) -> dict[int, tuple[Hashable, ...]]:
    """Names for their symbolic axes, so that the next segment need not be traced twice to learn that those vary."""
    names: dict[Dim, Hashable] = {}
    return {
        value: tuple(
            names.setdefault(size, (value, axis)) if isinstance(size, Size) else None
            for axis, size in enumerate(node.shape)
        )
        for value, node in tensors.items()
    }


def _needed(nodes: Sequence[OnnxNode], outputs: Sequence[int]) -> list[OnnxNode]:
    wanted: set[int | None] = set(outputs)
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]


def _computes_on_host(node: OnnxNode) -> bool:
    return node.eager and not node.wants_site


def _opened_by(nodes: Sequence[OnnxNode]) -> Iterator[int | None]:
    for node in nodes:
        if not (node.eager or node.structural):
            yield from node.inputs
            for branch in node.attributes.values():
                yield from _opened_by(branch.nodes) if isinstance(branch, Graph) else ()


def _passing_on(node: OnnxNode, graph: Graph) -> OnnxNode:
    """A node that passes an inlined graph's outputs on as `node`'s."""
    if graph not in node.state:
        if len(graph.outputs) < len(node.outputs):
            raise InvalidModel(f"{node.label} has {len(node.outputs)} outputs, and its graph {len(graph.outputs)}")
        pairs = [pair for pair in zip(graph.outputs, node.outputs) if pair[1] is not None]
        node.state[graph] = forwarding(node.label, [pair[0] for pair in pairs], [pair[1] for pair in pairs])
    return node.state[graph]  # type: ignore[no-any-return]


def _call(node: OnnxNode, inputs: list[Any], site: Site) -> Any:
    _check_inputs(node, inputs)
    if node.wants_site:
        return node.function(*inputs, **node.attributes, site=site)
    return node.function(*(map(to_numpy, inputs) if node.eager else inputs), **node.attributes)


def _check_inputs(node: OnnxNode, inputs: list[Any]) -> None:
    for position, value in enumerate(inputs if node.accepts else ()):
        form, (allowed, refused_kinds) = FORMS[type(value)], node.accepts[min(position, len(node.accepts) - 1)]
        if form not in allowed:
            raise InvalidType(f"its input {position} is {form} where it needs {' or '.join(sorted(allowed))}")
        if form == "a tensor" and value.dtype.kind in refused_kinds:
            raise InvalidType(f"its input {position} cannot be of type {type_name(value.dtype)}")


def _store(values: Values, node: OnnxNode, result: Any) -> None:
    """An operator returns a tuple for several outputs, and may return more than the node takes."""
    results = result if isinstance(result, tuple) else (result,)
    if any(value is not None for value in node.outputs[len(results) :]):
        raise InvalidModel(f"it has {len(node.outputs)} outputs, and the operator gives {len(results)}")
    for value, content in zip(node.outputs, results):
        if value is not None:
            values[value] = np.asarray(content) if isinstance(content, np.generic) else content


@each_tensor
def _nodes(array: Array) -> traced.Node:
    return array.node


def _is_computed(value: Any) -> bool:
    return isinstance(value, traced.Node) and not value.is_constant


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, list) else value is None or value.node.is_constant


def _holds_map(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, (list, tuple)) and any(map(_holds_map, value)))
