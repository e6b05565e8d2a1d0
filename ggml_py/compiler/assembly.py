"""The last step of compiling: the host's nodes become steps on numbered values, and the buffers get their places."""

from collections import defaultdict
from collections.abc import Sequence

from ggml_py.compiler.barriers import buffers_between_barriers, with_fewest_barriers
from ggml_py.compiler.checks import RangeCheck
from ggml_py.compiler.memory_planning import MemoryLayout, shared_layout, unshared_layout
from ggml_py.compiler.plan import Alias, HostStep, Plan, Stage, Transfer
from ggml_py.compiler.target import Lowered, PlacedGraph, Target
from ggml_py.compiler.views import Buffer
from ggml_py.ir.node import Node, Trace, ancestors


def assemble(
    trace: Trace,
    target: Target,
    graph: PlacedGraph,
    lowered: Lowered,
    outputs: Sequence[Node],
    unscaled: Sequence[int],
    range_checks: Sequence[tuple[Node, RangeCheck]],
) -> Plan:
    needed = [*outputs, *(sums for sums, _ in range_checks)]
    needed += [node for stage in lowered.stages for node, _ in stage.uploads]
    needed += [alias.input for stage in lowered.stages for alias in stage.aliases]
    host = _HostSide(graph, needed)
    stages = tuple(
        Stage(
            tuple(host.steps[number]),
            tuple(Transfer(host.value(node), view) for node, view in stage.uploads),
            tuple(
                Alias(kind, host.value(node), host.value(source), node.shape, store)
                for kind, node, source, store in stage.aliases
            ),
            tuple(with_fewest_barriers(stage.dispatches) if target.overlaps_dispatches else stage.dispatches),
            tuple(Transfer(host.value(node), view) for node, view in stage.downloads),
        )
        for number, stage in enumerate(lowered.stages)
    )
    first_uses = {node: at for at, node in reversed(list(enumerate(outputs))) if node in graph.placement.on_device}
    return Plan(
        where=target.where,
        mode=graph.mode,
        hints=tuple(trace.scope.hints),
        guards=tuple(trace.scope.guards),
        steering=tuple(node.attrs["position"] for node in ancestors(trace.read) if node.op == "input"),
        arguments=host.arguments,
        constants=host.constants,
        shape_steps=tuple(host.shape_steps),
        stages=stages,
        memory=_memory(stages),
        outputs=tuple(map(host.value, outputs)),
        borrowed=tuple(first_uses.get(node) != at for at, node in enumerate(outputs)),
        status=lowered.status,
        unscaled=tuple(unscaled),
        range_checks=tuple((host.value(sums), check) for sums, check in range_checks),
        value_count=len(host.values),
    )


class _HostSide:
    """All that the host must have or compute to give these nodes."""

    def __init__(self, graph: PlacedGraph, needed: Sequence[Node]) -> None:
        self.values: dict[Node, int] = {}
        self.arguments: dict[int, int] = {}
        self.constants: dict[int, Node] = {}
        self.shape_steps: list[HostStep] = []
        self.steps: dict[int, list[HostStep]] = defaultdict(list)  # by stage
        placement = graph.placement
        known_by_shape: set[Node] = set()
        for node in ancestors(needed, stop_at=lambda node: node.is_constant or node in placement.on_device):
            if node.is_constant:
                self.constants[self.value(node)] = node
                known_by_shape.add(node)
            elif node.op == "input":
                self.arguments[self.value(node)] = node.attrs["position"]
            elif node not in placement.on_device:
                inputs, reason = tuple(map(self.value, node.inputs)), placement.reasons.get(node, "")
                step = HostStep(node.op, inputs, self.value(node), node.dtype, node.attrs, node.origin, reason)
                if known_by_shape.issuperset(node.inputs) and not node.attrs.get("varies"):
                    self.shape_steps.append(step)
                    known_by_shape.add(node)
                else:
                    self.steps[placement.stages[node]].append(step)

    def value(self, node: Node) -> int:
        return self.values.setdefault(node, len(self.values))


def _memory(stages: Sequence[Stage]) -> dict[str, MemoryLayout]:
    moments: list[list[Buffer]] = []
    for stage in stages:
        # A buffer that the host reads when a stage ends must outlive the stage's dispatches.
        moments += [*buffers_between_barriers(stage.dispatches), [view.buffer for _, view in stage.downloads]]

    def in_space(space: str) -> list[list[Buffer]]:
        return [[buffer for buffer in buffers if buffer.space == space] for buffers in moments]

    # The host fills and reads mapped buffers outside the dispatches, so none of them can share.
    layouts = {"arena": shared_layout(in_space("arena")), "mapped": unshared_layout(in_space("mapped"))}
    return {space: layout for space, layout in layouts.items() if layout.buffers}
