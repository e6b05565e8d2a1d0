"""From a trace to a plan: passes, placement, lowering and assembly."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ggml_py.compiler import patterns, row_scaling, simplify
from ggml_py.compiler.aliases import updates_in_place
from ggml_py.compiler.assembly import assemble
from ggml_py.compiler.modes import Mode
from ggml_py.compiler.passes import FUSION, PassRunner
from ggml_py.compiler.placement import Placement
from ggml_py.compiler.plan import Plan
from ggml_py.compiler.plan_printing import plan_text
from ggml_py.compiler.precision import ATTENTIONS, amplifiers, may_saturate, unscaled_arguments
from ggml_py.compiler.target import PlacedGraph, Target
from ggml_py.errors import Unsupported
from ggml_py.ir.node import Node, Result, Trace, ancestors
from ggml_py.ir.printing import graph_text
from ggml_py.ir.values import check_memory


class Options(NamedTuple):
    passes: PassRunner
    forbids_host: bool


def compile_plan(
    trace: Trace,
    results: Sequence[Result],
    mode: Mode,
    resident: Collection[int],
    choose_target: Callable[[Sequence[Node]], Target],
    options: Options,
) -> Plan:
    """Call it while `trace` records. `resident` are the arguments that lie on the GPU."""
    passes, outputs = options.passes, [result.node for result in results]
    frozen = set(_live(trace.read))  # the host has used its own values of these, so the device must not differ
    if passes.prints:
        passes.show("traced", graph_text(outputs))
    for group in (simplify.PASSES, patterns.PASSES, patterns.LATER_PASSES):
        outputs = passes.run(group, outputs, frozen, in_steps=True)
    target = choose_target(_live(outputs))
    mode = max(mode, target.fastest_mode)

    outputs = passes.run(target.weight_passes(mode), outputs, frozen)
    range_passes, range_checks = row_scaling.keeping_in_range(_live(outputs), frozen, target.where, mode)
    results = [*results, *(Result(sums) for sums, _ in range_checks)]
    outputs = passes.run(range_passes, [*outputs, *(sums for sums, _ in range_checks)], frozen)

    nodes, wide, watched = _live(outputs), [], []
    if mode == Mode.HALF and (roundoff := target.half_roundoff()):
        unfinished = {output for output, result in zip(outputs, results) if not result.is_final}
        watched = list(filter(target.can_watch, may_saturate(nodes)))
        wide = amplifiers(nodes, outputs, unfinished, roundoff, watched)
        watched = sorted(set(watched).difference(_live(wide)), key=lambda node: node.number)
    # The passes must leave only attention for which there is a kernel in either precision.
    widest = Mode.FULL if any(node.op in (*ATTENTIONS, "scan") for node in _live(wide)) else mode
    own_passes = target.passes(nodes, widest)
    rewritten = iter(passes.run(own_passes, [*outputs, *wide, *watched], frozen, in_steps=target.runs_scans))
    outputs, wide, watched = ([next(rewritten) for _ in each] for each in (outputs, wide, watched))

    nodes = _live(outputs)
    check_memory(nodes, outputs)
    placement = Placement(nodes, target.declines, resident, frozen)
    if options.forbids_host and target.where == "gpu":
        _refuse_host_steps(placement, results, outputs)
    on_host = {source for node in placement.reasons for source in node.inputs}
    on_host.update(output for output, result in zip(outputs, results) if result.to_host)
    kept = {node for node in (*on_host, *outputs) if node in placement.on_device}
    unfused = placement.on_device if FUSION in passes.skipped else kept
    in_place = updates_in_place(nodes, results, outputs, frozen, placement)
    if target.where == "gpu":  # what crosses the bus is a copy anyway
        in_place = {
            node: chain for node, chain in in_place.items() if chain[0] in placement.on_device and node not in on_host
        }
    graph = PlacedGraph(mode, nodes, placement, set(_live(wide)), set(watched), kept, on_host, unfused, in_place)

    uses_float16 = mode == Mode.HALF and target.where == "gpu"
    unscaled = [at for at in unscaled_arguments(nodes) if at not in resident] if uses_float16 else []
    count = len(outputs) - len(range_checks)
    checks = [(sums, check) for sums, (_, check) in zip(outputs[count:], range_checks)]
    plan = assemble(trace, target, graph, target.lower(graph), outputs[:count], unscaled, checks)
    if passes.prints:
        passes.show("plan", plan_text(plan))
    return plan


def _live(nodes: Sequence[Node]) -> list[Node]:
    return ancestors(nodes, stop_at=lambda node: node.is_constant)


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
