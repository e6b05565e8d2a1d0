"""Running a graph: a segment's plan, then the eager operators that it has fed, then the next segment."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ggml_py.array import trees
from ggml_py.backends.memory import DeviceArray
from ggml_py.errors import BAD_VALUES, Error, InvalidModel, InvalidState, Unsupported, blamed
from ggml_py.ir.values import CHEAP
from ggml_py.onnx.calling import call, store
from ggml_py.onnx.graph import Graph, Model, OnnxNode
from ggml_py.onnx.options import RunOptions
from ggml_py.onnx.partition import Goal, Remainder, needed
from ggml_py.onnx.segments import Segment, Segments
from ggml_py.onnx.site import Site
from ggml_py.onnx.streams import RandomStreams
from ggml_py.onnx.values import Values, concrete, is_tensor, owned, to_numpy
from ggml_py.runtime.runtime import Runtime


class Interpreter:
    def __init__(self, model: Model, runtime: Runtime, seeds: np.random.SeedSequence) -> None:
        self._model, self._runtime, self._streams = model, runtime, RandomStreams(seeds)
        self.segments = Segments(model, runtime, self._streams)
        self._bodies: dict[Graph, Segment] = {}

    def run(self, first: Segment, values: Values, options: RunOptions | None = None) -> list[Any]:
        """Takes over `values`."""
        segment: Segment | None = first
        new: set[int] = set()  # arrays that a plan made for this run
        while segment:
            if options is not None and options.terminate:
                raise InvalidState("the run was stopped by RunOptions.terminate")
            segment = self._advance(segment, values, new, options)
        results, (outputs, to_host, _) = [], first.remainder.goal
        if first.has_distinct_outputs and new.issuperset(outputs):
            return [values[output] for output in outputs]
        for output in outputs:
            if output in new:
                new.remove(output)
                results.append(values[output])
            else:
                result = self._value(values, output)
                if to_host is not None:
                    result = owned(to_numpy(result) if output in to_host else result)
                results.append(result)
        return results

    def prepare(self, first: Segment, values: Values) -> None:
        """Plan the first segment for values of such shapes."""
        try:
            first.function.prepare(*first.arguments(values))
        except Error:
            if not self.segments.has_read_values:  # otherwise the made-up values may be at fault, and a run plans
                raise

    def _advance(self, segment: Segment, values: Values, new: set[int], options: RunOptions | None) -> Segment | None:
        results, (_, tensors, others, eager, rest) = segment.function(*segment.arguments(values))
        values.update(zip(tensors, results))
        new.update(tensors)
        if others:
            values.update(trees.unflatten(others, iter(results[len(tensors) :])))
        for node in eager:
            try:
                self._run_eagerly(node, values, options)
            except BAD_VALUES as error:
                raise blamed(node.label, error) from error
        for value in values.keys() - rest.keeps if rest else ():
            del values[value]
        if eager and rest:
            self._unshare(rest, eager, values)
        return rest

    def _unshare(self, rest: Segment, eager: Sequence[OnnxNode], values: Values) -> None:
        """An eager operator may have passed its operand on, so a later plan must overwrite a copy."""
        for _, source in rest.remainder.goal.shared:
            if is_tensor(values.get(source)) and any(source in node.reads for node in eager):
                content = values[source]
                is_on_gpu = isinstance(content, DeviceArray)
                values[source] = self._runtime.to_device(np.asarray(content)) if is_on_gpu else content.copy()

    def _value(self, values: Values, value: int) -> Any:
        return concrete(values[value] if value in values else self._model.body().constants[value])

    def _run_eagerly(self, node: OnnxNode, values: Values, options: RunOptions | None) -> None:
        start = time.perf_counter()
        inputs = [None if value is None else self._value(values, value) for value in node.inputs]
        if self._runtime.forbids_host and node.computes_on_host and DeviceArray in map(type, inputs):
            raise Unsupported('host="forbid", but it needs values from the GPU on the host')
        captured: list[Values] = []

        def run_graph(body: Graph, arguments: Sequence[Any]) -> list[Any]:
            if len(arguments) != len(body.inputs):
                raise InvalidModel(f"its body takes {len(body.inputs)} inputs, and gets {len(arguments)}")
            if not captured:
                captured.append(self._captured(node, values))
            return self.run(self._first_segment(node, body), captured[0] | dict(zip(body.inputs, arguments)), options)

        store(values, node, call(Site(node, self._streams.of, run_graph), inputs))
        if node.computes_on_host:
            self._runtime.explain_eager(node.function.__name__.strip("_"), node.label, time.perf_counter() - start)

    def _captured(self, node: OnnxNode, values: Values) -> Values:
        """The outer values that its subgraphs read. Large feeds go to the GPU once, and not on each iteration."""
        runtime = self._runtime
        captured = {value: values[value] for value in node.captures if value in values}
        if runtime.device.is_gpu and not runtime.chooses:
            captured |= {
                value: runtime.to_device(content)
                for value, content in captured.items()
                if type(content) is np.ndarray and content.dtype == np.float32 and content.size > CHEAP
            }
        return captured

    def _first_segment(self, node: OnnxNode, body: Graph) -> Segment:
        if (segment := self._bodies.get(body)) is None:
            nodes = needed(body.nodes, body.outputs)
            numbers, reads = tuple(each.number for each in nodes), {value for each in nodes for value in each.reads}
            inputs = frozenset(reads.intersection([*body.inputs, *node.captures]))
            remainder = Remainder(Goal(tuple(body.outputs)), (), numbers, inputs)
            segment = self._bodies[body] = self.segments.get(remainder, nodes)
        return segment
