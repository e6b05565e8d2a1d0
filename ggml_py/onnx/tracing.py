"""One walk over what is left of a graph, which records IR for every node that can be traced."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggml_py.array import Array, trees
from ggml_py.compiler.rewriting import unmoved
from ggml_py.errors import BAD_VALUES, InvalidModel, blamed
from ggml_py.ir.limits import MAX_AXES
from ggml_py.ir.node import Node, Result, current_trace
from ggml_py.ir.sizes import Dim, Size, hint
from ggml_py.ir.values import CHEAP, NeedsValue
from ggml_py.onnx.calling import call, store
from ggml_py.onnx.graph import Constants, Graph, OnnxNode, forwarding
from ggml_py.onnx.operators.control import loop
from ggml_py.onnx.operators.traced_loops import TRACED, NotTraceable
from ggml_py.onnx.partition import SEALED, Goal, Remainder, needed
from ggml_py.onnx.site import Inline, Site
from ggml_py.onnx.streams import RandomStreams
from ggml_py.onnx.values import Values, concrete, each_tensor, symbolic
from ggml_py.runtime.function import Argument


class Traced(NamedTuple):
    results: list[Result]
    tensors: list[int]  # the values that the first results are
    others: Any  # a treedef of the other new values
    later: frozenset[int]  # the values that later segments read
    axis_names: tuple[tuple[int, tuple[Hashable | None, ...]], ...]  # for those


class Tracing:
    def __init__(
        self,
        remainder: Remainder,
        given: Values,
        argument: Argument,
        constants: Constants,
        streams: RandomStreams,
        runs_on_gpu: Callable[[Node], bool] | None,
    ) -> None:
        """`given` has the position of an argument in place of each tensor. Without `runs_on_gpu`, loops stay eager."""
        self._runs_on_gpu = runs_on_gpu
        self.eager: list[OnnxNode] = []  # these run when the trace has
        self.rest: list[OnnxNode] = []  # and these wait for a later segment
        self.streams: list[np.random.RandomState] = []
        self._goal, self._axis_names = remainder.goal, dict(remainder.axis_names)
        self._given, self._argument, self._constants, self._streams = given, argument, constants, streams
        self._trace = current_trace()
        self._values: Values = {}
        self._blocked: list[OnnxNode] = []  # those of the rest that need a value

    @property
    def has_read_values(self) -> bool:
        return self._trace.scope.reads_values

    def walk(self, nodes: Sequence[OnnxNode]) -> None:
        for node in nodes:
            reads = node.reads
            if not all(value in self._values or value in self._given or value in self._constants for value in reads):
                self.rest.append(node)
                continue
            self._trace.origin = node.label
            if node.eager and node.function in TRACED and self._apply_as_scan(node):
                continue
            is_sealed = node.structural and any(self._given.get(value) is SEALED for value in reads)
            try:
                result = self._apply_eagerly(node) if node.eager or is_sealed else self._apply(node)
            except BAD_VALUES as error:
                raise blamed(node.label, error) from error
            if result:
                self.walk([*result.graph.nodes, _passing_on(node, result.graph)])

    def _get(self, value: int | None) -> Any:
        if value is None:
            return None
        if value in self._given and value not in self._values:  # only now, so that unread inputs leave no guards
            self._values[value] = self._filled_in(value)
        return self._values[value] if value in self._values else self._constants[value]

    def _filled_in(self, value: int) -> Any:
        if (given := self._given[value]) is SEALED:
            raise InvalidModel("it is given a map where it needs a tensor")
        if isinstance(given, int):
            return Array(self._argument(given, self._axis_names.get(value)))
        return each_tensor(lambda leaf: Array(self._argument(leaf) if isinstance(leaf, int) else leaf))(given)

    def _stream(self, node: int, seed: float | None) -> np.random.RandomState:
        self.streams.append(self._streams.of(node, seed))
        return self.streams[-1]

    def _apply(self, node: OnnxNode) -> Inline | None:
        inputs = [self._get(value) for value in node.inputs]
        # Waiting gains nothing if all that the node reads is already computed.
        self._trace.reads_anything = all(
            value not in self._values or value in self._given or _is_constant(self._values[value])
            for value in node.reads
        )
        try:
            result = call(Site(node, self._stream, shared=self._goal.shared), inputs)
        except NeedsValue:
            self._blocked.append(node)
            self.rest.append(node)
            return None
        if isinstance(result, Inline):
            return result
        store(self._values, node, symbolic(result) if node.structural else result)
        return None

    def _apply_as_scan(self, node: OnnxNode) -> bool:
        if not self._runs_on_gpu or any(self._given.get(value) is SEALED for value in node.reads):
            return False
        inputs = [self._get(value) for value in node.inputs]
        optional = 2 if node.function is loop else 0
        if not all(isinstance(each, Array) or (each is None and at < optional) for at, each in enumerate(inputs)):
            return False
        self._trace.reads_anything = False
        try:
            results = TRACED[node.function](functools.partial(self._traced_body, node), *inputs, **node.attributes)
        except (NotTraceable, NeedsValue, *BAD_VALUES):
            return False
        if not results or len(results) < len(node.outputs):
            return False
        if not self._runs_on_gpu(unmoved(results[0].node)):
            return False
        store(self._values, node, results)
        return True

    def _traced_body(self, node: OnnxNode, body: Graph, inputs: Sequence[Array]) -> list[Array]:
        inner = Tracing(Remainder(Goal(tuple(body.outputs))), {}, self._argument, self._constants, self._streams, None)
        inner._values = {value: self._get(value) for value in node.captures} | dict(
            zip(body.inputs, inputs, strict=True)
        )
        inner.walk(needed(body.nodes, body.outputs))
        self._trace.origin = node.label
        if inner.eager or inner.rest or inner.streams:
            raise NotTraceable
        results = [inner._get(value) for value in body.outputs]
        if not all(isinstance(each, Array) for each in results):
            raise NotTraceable
        return results

    def _apply_eagerly(self, node: OnnxNode) -> Inline | None:
        if node.wants_site or any(value in self._given or not _is_constant(self._get(value)) for value in node.reads):
            self.eager.append(node)
            return None
        inputs = [self._get(value) for value in node.inputs]
        if node.state.get("folded from") != _nodes(inputs):  # once, so that all traces share the constants
            result = call(Site(node, self._stream), concrete(inputs))
            if _holds_map(result):
                self.eager.append(node)
                return None
            node.state.update({"folded from": _nodes(inputs), "folded": symbolic(result)})
        store(self._values, node, node.state["folded"])
        return None

    def finish(self) -> Traced:
        on_host = [node for node in self.eager if node.computes_on_host]
        readers = {value: node for node in (*self.eager, *self._blocked, *on_host) for value in node.reads}  # the last
        read_by_rest = {value for node in self.rest for value in node.reads}
        read_later = read_by_rest.union(readers)
        wanted = read_later.union(self._goal.outputs)
        produced = {
            value: _nodes(content)
            for value, content in self._values.items()
            if value in wanted and value not in self._given
        }
        tensors = {value: content for value, content in produced.items() if _is_computed(content)}
        others = {value: content for value, content in produced.items() if value not in tensors}
        given_up = {
            output: position
            for output, source in self._goal.shared
            if source not in wanted and isinstance(position := self._given.get(source), int)
        }
        results = []
        for value, content in (tensors | others).items():
            leaves: list[Node] = []
            trees.flatten(content, _is_computed, leaves)
            is_final = value not in read_later and self._goal.to_host is not None  # a subgraph's is never
            overwrites = given_up.get(value) if value in tensors else None
            for leaf in leaves:
                result = self._result(value, leaf, readers.get(value))
                results.append(result._replace(is_final=is_final, overwrites=overwrites))

        names = {value: axes for value, axes in self._axis_names.items() if value in wanted} | _varying(tensors)
        for node in on_host:  # its values decide its shapes
            for output in (value for value in node.outputs if value is not None):
                names[output] = tuple((output, axis) for axis in range(MAX_AXES))
        known = {*self._given, *produced, *(value for node in self.eager for value in node.outputs)}
        treedef = trees.flatten(others, _is_computed, []) if others else None
        return Traced(results, list(tensors), treedef, frozenset(read_by_rest & known), tuple(names.items()))

    def _result(self, value: int, leaf: Node, reader: OnnxNode | None) -> Result:
        """The host gets what it has to look at, and the outputs that it asked for."""
        steers = reader in self._blocked and value in reader.inputs  # and is not just read by one of its branches
        if reader and (reader.computes_on_host or (steers and hint(leaf.size) <= CHEAP)):
            return Result(leaf, True, reader.label)
        return Result(leaf, value in (self._goal.to_host or ()) or hint(leaf.size) <= 1)


def _varying(tensors: dict[int, Node]) -> dict[int, tuple[Hashable | None, ...]]:
    """Names for their symbolic axes, so that the next segment need not be traced twice to learn that those vary."""
    names: dict[Dim, Hashable] = {}
    return {
        value: tuple(
            names.setdefault(size, (value, axis)) if isinstance(size, Size) else None
            for axis, size in enumerate(node.shape)
        )
        for value, node in tensors.items()
    }


def _passing_on(node: OnnxNode, graph: Graph) -> OnnxNode:
    """A node that passes an inlined graph's outputs on as `node`'s."""
    if graph not in node.state:
        if len(graph.outputs) < len(node.outputs):
            raise InvalidModel(f"{node.label} has {len(node.outputs)} outputs, and its graph {len(graph.outputs)}")
        pairs = [pair for pair in zip(graph.outputs, node.outputs) if pair[1] is not None]
        node.state[graph] = forwarding(node.label, [pair[0] for pair in pairs], [pair[1] for pair in pairs])
    return node.state[graph]


@each_tensor
def _nodes(array: Array) -> Node:
    return array.node


def _is_computed(value: Any) -> bool:
    return isinstance(value, Node) and not value.is_constant


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, list) else value is None or value.node.is_constant


def _holds_map(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, (list, tuple)) and any(map(_holds_map, value)))
