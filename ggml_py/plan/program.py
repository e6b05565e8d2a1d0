"""One trace, planned: the host's nodes and the device's steps, in stages."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ggml_py.errors import BAD_VALUES, Unsupported, blamed
from ggml_py.plan import patterns, simplify
from ggml_py.plan.executable import Executable
from ggml_py.plan.explanation import ExplainedStep
from ggml_py.plan.memory import DeviceArray, Tensor
from ggml_py.plan.placement import Placement
from ggml_py.plan.precision import amplifiers
from ggml_py.plan.rewriting import rewrite
from ggml_py.plan.row_scaling import keep_in_range
from ggml_py.plan.runtime import Runtime
from ggml_py.plan.steps import Stage
from ggml_py.plan.target import Arithmetic
from ggml_py.trace.meaning import MEANINGS, MOVEMENT
from ggml_py.trace.node import Node, Trace, ancestors
from ggml_py.trace.values import check_memory, constant_value, resolve_attrs


class Result(NamedTuple):
    node: Node
    to_host: bool = True  # or else it may stay on the GPU
    reader: str = ""  # what needs it on the host in mid-graph, if anything does
    is_final: bool = True  # or else a later trace or an eager operator goes on from it


def _live(nodes: Sequence[Node]) -> list[Node]:
    return ancestors(nodes, stop_at=lambda node: node.is_constant)


class Program:
    def __init__(self, runtime: Runtime, trace: Trace, results: Sequence[Result], arithmetic: Arithmetic) -> None:
        self._runtime = runtime
        resident = {at for at, argument in enumerate(trace.arguments) if isinstance(argument, DeviceArray)}
        pinned = set(_live(trace.read))  # the host has used its own values of these, so the device must not differ
        outputs = rewrite([result.node for result in results], simplify.RULES, pinned)
        for rules in (patterns.RULES, patterns.LATER_RULES) if runtime.rewrites else ():
            outputs = rewrite(outputs, rules, pinned)
        target = runtime.target_for(_live(outputs), has_resident_inputs=bool(resident))
        outputs, self._measures = keep_in_range(outputs, pinned, target.where, arithmetic)
        arithmetic = "plain" if arithmetic == "decoded" else arithmetic  # they differ only in that rewrite
        measured = [measure.sums for measure in self._measures]
        outputs, results = [*outputs, *measured], [*results, *map(Result, measured)]
        nodes = _live(outputs)
        wide: list[Node] = []
        if arithmetic == "half" and (roundoff := target.half_roundoff()):
            unfinished = {output for output, result in zip(outputs, results) if not result.is_final}
            wide = amplifiers(nodes, outputs, unfinished, roundoff)
        # The rules must leave only attention for which there is a kernel in either arithmetic.
        widest = "split" if any(node.op == "attention" for node in _live(wide)) else arithmetic
        rewritten = rewrite([*outputs, *wide], target.rules(nodes if runtime.rewrites else (), widest), pinned)
        self._outputs = outputs = rewritten[: len(outputs)]
        nodes, wide = _live(outputs), _live(rewritten[len(outputs) :])
        check_memory(nodes, outputs)
        self._placement = placement = Placement(nodes, target.declines, resident, pinned)
        if runtime.forbids_host and target.where == "gpu":
            _refuse_host_steps(placement, results, outputs)

        on_host = {source for node in placement.reasons for source in node.inputs}
        on_host.update(output for output, result in zip(outputs, results) if result.to_host)
        kept = {node for node in (*on_host, *outputs) if node in placement.on_device}
        lowering = target.lowering(nodes, placement, kept, arithmetic, set(wide))
        self._stages = stages = [Stage() for _ in range(1 + max(placement.stages.values(), default=0))]
        with target.running():
            for node in placement.schedule:
                lowering.stage, lowering.origin = stages[placement.stages[node]], node.origin
                if node in kept and node not in on_host and lowering.grow(node):
                    continue
                if node.op != "input" and node.op not in MOVEMENT:
                    lowering.compute(node)
                if node in kept:
                    lowering.download(node, to_host=node in on_host)
        self._faults = lowering.faults()
        self._executable = Executable(target, stages)
        self._plan_host(nodes)

    def _plan_host(self, nodes: Sequence[Node]) -> None:
        """What depends on sizes alone is computed once for each shape."""
        placement = self._placement
        wanted = {*self._outputs, *(node for stage in self._stages for node, _ in stage.uploads)}
        for node in reversed(nodes):
            if node in wanted and not node.is_constant and node not in placement.on_device:
                wanted.update(node.inputs)
        self._arguments = [(node, node.attrs["position"]) for node in nodes if node.op == "input"]
        self._constants = {node: constant_value(node) for node in wanted if node.is_constant}
        self._per_shape: dict[Node, None] = {}
        for node in nodes:
            if node in wanted and node not in placement.on_device and not node.is_constant and node.op != "input":
                if node.attrs.get("varies") or not all(
                    each in self._per_shape or each.is_constant for each in node.inputs
                ):
                    self._stages[placement.stages[node]].host_nodes.append(node)
                else:
                    self._per_shape[node] = None
        self._atoms: list[int] | None = None

    def run(self, arguments: Sequence[Tensor], atoms: list[int]) -> list[Tensor] | None:
        """None if the program's arithmetic could not carry a value."""
        explanation = self._runtime.explanation
        with np.errstate(all="ignore"):
            if atoms != self._atoms:
                self._resize(atoms)
            self._executable.binding.resize(atoms)
            values = self._known.copy()
            for node, position in self._arguments:
                values[node] = arguments[position]
            alive: list[Tensor] = []
            for stage, on_device in zip(self._stages, self._executable.stages):
                for node in stage.host_nodes:
                    start = time.perf_counter()
                    self._compute(node, values)
                    if explanation is not None and node in self._placement.reasons:
                        explanation.append(
                            ExplainedStep(
                                "host",
                                f"{node.op} -> {node.dtype}{list(values[node].shape)}",
                                node.origin,
                                self._placement.reasons[node],
                                time.perf_counter() - start,
                            )
                        )
                if stage.steps:
                    on_device.run(values, alive, explanation)
                    if not self._faults.check():
                        return None
        results = self._results(values)
        for measure in reversed(self._measures):
            if not measure.is_in_range(np.asarray(results.pop())):
                return None
        return results

    def _resize(self, atoms: list[int]) -> None:
        self._atoms = None
        nodes = (*self._per_shape, *(node for stage in self._stages for node in stage.host_nodes))
        self._attrs = {node: resolve_attrs(node, atoms) for node in nodes}
        self._known: dict[Node, Any] = dict(self._constants)
        for node in self._per_shape:
            self._compute(node, self._known)
        self._atoms = atoms

    def _compute(self, node: Node, values: dict[Node, Any]) -> None:
        try:
            result = MEANINGS[node.op](*[values[source] for source in node.inputs], **self._attrs[node])
            values[node] = np.asarray(result).astype(node.dtype, copy=False)
        except BAD_VALUES as error:
            raise blamed(node.origin, error) from error

    def _results(self, values: dict[Node, Any]) -> list[Tensor]:
        """Each belongs to the caller alone. Nothing writes to a DeviceArray, so those may be shared."""
        results, unclaimed = [], self._placement.on_device.intersection(self._outputs)
        for node in self._outputs:
            value = values[node]
            results.append(value if node in unclaimed or isinstance(value, DeviceArray) else value.copy())
            unclaimed.discard(node)
        return results


def _refuse_host_steps(placement: Placement, results: Sequence[Result], outputs: Sequence[Node]) -> None:
    trips = [
        f"{node.origin or node.op} ({reason})"
        for node, reason in placement.reasons.items()
        if placement.leaves_device(node)
    ]
    trips += [
        f"{result.reader} (it needs the values on the host)"
        for result, output in zip(results, outputs)
        if result.reader and output in placement.on_device
    ]
    if trips:
        raise Unsupported(f'host="forbid", but these would leave the GPU: {"; ".join(dict.fromkeys(trips))}')
