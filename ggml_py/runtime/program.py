"""A plan in one execution context: its commands for the device, and the state of the latest run."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ggml_py.backends.binding import Binding, HostView
from ggml_py.backends.executor import Executor
from ggml_py.backends.host_memory import SMALLEST_POOLED
from ggml_py.backends.memory import AnyArray, DeviceArray
from ggml_py.compiler.checks import check_loud_enough, check_status
from ggml_py.compiler.plan import HostStep, Plan, Stage
from ggml_py.core.weight_memory import reusing_memory
from ggml_py.errors import BAD_VALUES, blamed
from ggml_py.ir.primitives import REFERENCES
from ggml_py.ir.sizes import evaluate
from ggml_py.ir.values import constant_value, resolve_attrs, sizes_in
from ggml_py.runtime.attachments import Attachments
from ggml_py.runtime.explanation import ExplainedStep, Explanation

Lock = AbstractContextManager[object]


class Program:
    def __init__(self, plan: Plan, executor: Executor, symbols: list[int], lock: Lock) -> None:
        """`lock` guards the plan's sizes and the weights. The caller holds it."""
        self._plan, self._binding = plan, Binding(executor.weights, symbols)
        with executor.running(), reusing_memory():
            self._stages = [_DeviceStage(plan, stage, executor, self._binding, lock) for stage in plan.stages]
        self._binding.seal(plan.memory, executor.arenas)
        self._constants: list[Any] = [None] * plan.value_count
        for value, node in plan.constants.items():
            self._constants[value] = constant_value(node)
        steps = [*plan.shape_steps, *(step for stage in plan.stages for step in stage.host_steps)]
        self._attrs = {step.output: step.attrs for step in steps}
        self._sized_steps = [step for step in steps if sizes_in(tuple(step.attrs.values()))]
        self._symbols: list[int] | None = None

    def run(self, arguments: Sequence[AnyArray], symbols: list[int], explanation: Explanation | None) -> list[AnyArray]:
        """Raises `Retry` if the plan's mode could not carry a value."""
        plan = self._plan
        with np.errstate(all="ignore"):
            for position in plan.unscaled:
                check_loud_enough(np.asarray(arguments[position]))
            if symbols != self._symbols:
                self._resize(symbols)
            self._binding.resize(symbols)
            values = self._known.copy()
            for value, position in plan.arguments.items():
                values[value] = arguments[position]
            alive: list[AnyArray] = []
            for stage, on_device in zip(plan.stages, self._stages):
                for step in stage.host_steps:
                    if explanation is not None and step.reason:
                        explanation.append(self._explained(step, values))
                    else:
                        self._compute(step, values)
                if stage.dispatches:
                    on_device.run(values, alive, explanation)
            for value, check in plan.range_checks:
                check.check(values[value])
        # Each result belongs to the caller alone. Nothing writes to a DeviceArray that is shared, so those may be.
        return [
            values[value].copy() if is_borrowed and not isinstance(values[value], DeviceArray) else values[value]
            for value, is_borrowed in zip(plan.outputs, plan.borrowed)
        ]

    def _resize(self, symbols: list[int]) -> None:
        self._symbols = None
        for step in self._sized_steps:
            self._attrs[step.output] = resolve_attrs(step.attrs, symbols)
        self._known = self._constants.copy()
        for step in self._plan.shape_steps:
            self._compute(step, self._known)
        self._symbols = symbols

    def _compute(self, step: HostStep, values: list[Any]) -> None:
        try:
            result = REFERENCES[step.op](*[values[source] for source in step.inputs], **self._attrs[step.output])
            values[step.output] = np.asarray(result).astype(step.dtype, copy=False)
        except BAD_VALUES as error:
            raise blamed(step.origin, error) from error

    def _explained(self, step: HostStep, values: list[Any]) -> ExplainedStep:
        start = time.perf_counter()
        self._compute(step, values)
        what = f"{step.op} -> {step.dtype}{list(values[step.output].shape)}"
        return ExplainedStep("host", what, step.origin, step.reason, time.perf_counter() - start)


class _DeviceStage:
    """Brings a stage's values to the device, runs its commands, and brings the results back."""

    def __init__(self, plan: Plan, stage: Stage, executor: Executor, binding: Binding, lock: Lock) -> None:
        self._plan, self._dispatches = plan, stage.dispatches
        self._executor, self._binding, self._lock = executor, binding, lock
        if not stage.dispatches:
            return
        self._attachments = Attachments(stage, executor, binding)
        self._written, self._read = (
            [(value, HostView(binding, view)) for value, view in transfers if view.buffer.space == "mapped"]
            for transfers in (stage.uploads, stage.downloads)
        )
        self._status = plan.status and HostView(binding, plan.status.view)
        self._commands = executor.commands(stage.dispatches, binding)
        self._version = self._layout_version = -1  # the binding's, when each was last followed

    def run(self, values: list[Any], alive: list[AnyArray], explanation: Explanation | None) -> None:
        executor, binding = self._executor, self._binding
        self._attachments.attach(values, alive)
        with executor.running():
            if self._version != binding.version:
                self._refresh()
            for value, array in self._written_arrays:
                executor.copy(array, np.asarray(values[value]))
            if explanation is not None:  # first, since a step that is repeated out of turn may report a fault
                explanation += self._explained()
            if self._status:
                self._reports[:] = self._no_reports
            self._commands.run()
        if self._plan.status and self._reports.tobytes() != self._no_reports:
            check_status(np.frombuffer(self._reports, np.int64), self._plan.status.origins, self._plan.mode)
        for value, array in self._read_arrays:
            is_pooled = array.nbytes >= SMALLEST_POOLED and array.flags.c_contiguous
            result = executor.results.empty(array.shape, array.dtype) if is_pooled else np.empty_like(array)
            values[value] = executor.copy(result, array)

    def _refresh(self) -> None:
        with self._lock:
            self._commands.refresh()
        if self._layout_version != self._binding.layout_version:
            self._written_arrays = [(value, view.array()) for value, view in self._written]
            self._read_arrays = [(value, view.array()) for value, view in self._read]
            if self._status:
                self._reports = self._status.array().data.cast("B")
                self._no_reports = bytes(len(self._reports))
            self._layout_version = self._binding.layout_version
        self._version = self._binding.version

    def _explained(self) -> list[ExplainedStep]:
        steps = []
        for position, dispatch in enumerate(self._dispatches):
            shape = [evaluate(size, self._binding.symbols) for size in dispatch.shape]
            what = f"{dispatch.label} -> {dispatch.write.dtype}{shape}"
            steps.append(ExplainedStep(self._plan.where, what, dispatch.origin, "", self._commands.time(position)))
        return steps
