"""A plan in one execution context: the host's nodes and the device's steps, in stages."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ggml_py.backends.memory import DeviceArray, Tensor
from ggml_py.backends.target import Target
from ggml_py.compiler.plan import Plan
from ggml_py.compiler.precision import is_too_faint
from ggml_py.compiler.steps import Stage
from ggml_py.errors import BAD_VALUES, blamed
from ggml_py.ir.node import Node, Trace
from ggml_py.ir.reference import MOVEMENT, REFERENCES
from ggml_py.ir.values import constant_value, resolve_attrs
from ggml_py.runtime.contexts import ExecutionContext
from ggml_py.runtime.executable import Executable
from ggml_py.runtime.explanation import ExplainedStep, Explanation


class Program:
    def __init__(self, plan: Plan, context: ExecutionContext, lock: AbstractContextManager[object]) -> None:
        """`lock` guards the plan and the weights. The caller holds it."""
        self._outputs, self._measures, self._placement = plan.outputs, plan.measures, plan.placement
        self._unscaled = plan.unscaled
        self._stages = [Stage() for _ in range(1 + max(plan.placement.stages.values(), default=0))]
        target = context.targets[plan.where]
        with Trace.resuming(plan.scope).recording():
            self._lower(plan, target)
            self._executable = Executable(target, self._stages, lock)
        self._plan_host(plan.nodes)

    def _lower(self, plan: Plan, target: Target) -> None:
        lowering = target.lowering(plan)
        with target.running():
            for node in plan.placement.schedule:
                lowering.stage, lowering.origin = self._stages[plan.placement.stages[node]], node.origin
                if node in plan.kept and node not in plan.on_host and lowering.grow(node):
                    continue
                if node.op != "input" and node.op not in MOVEMENT:
                    lowering.compute(node)
                if node in plan.kept:
                    lowering.download(node, to_host=node in plan.on_host)
        self._faults = lowering.faults()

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
        self._symbols: list[int] | None = None

    def run(
        self, arguments: Sequence[Tensor], symbols: list[int], explanation: Explanation | None
    ) -> list[Tensor] | None:
        """None if the program's arithmetic could not carry a value."""
        with np.errstate(all="ignore"):
            if any(is_too_faint(np.asarray(arguments[position])) for position in self._unscaled):
                return None
            if symbols != self._symbols:
                self._resize(symbols)
            self._executable.binding.resize(symbols)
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

    def _resize(self, symbols: list[int]) -> None:
        self._symbols = None
        nodes = (*self._per_shape, *(node for stage in self._stages for node in stage.host_nodes))
        self._attrs = {node: resolve_attrs(node, symbols) for node in nodes}
        self._known: dict[Node, Any] = dict(self._constants)
        for node in self._per_shape:
            self._compute(node, self._known)
        self._symbols = symbols

    def _compute(self, node: Node, values: dict[Node, Any]) -> None:
        try:
            result = REFERENCES[node.op](*[values[source] for source in node.inputs], **self._attrs[node])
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
