"""From a trace to a plan: its nodes rewritten for one device, and each given a place."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ggml_py.backends.memory import DeviceArray
from ggml_py.backends.target import Target
from ggml_py.compiler import patterns, simplify
from ggml_py.compiler.modes import Arithmetic
from ggml_py.compiler.placement import Placement
from ggml_py.compiler.plan import Plan
from ggml_py.compiler.precision import amplifiers, unscaled_arguments
from ggml_py.compiler.rewriting import rewrite
from ggml_py.compiler.row_scaling import keep_in_range
from ggml_py.errors import Unsupported
from ggml_py.ir.node import Node, Trace, ancestors
from ggml_py.ir.values import check_memory
from ggml_py.runtime.runtime import Runtime


class Result(NamedTuple):
    node: Node
    to_host: bool = True  # or else it may stay on the GPU
    reader: str = ""  # what needs it on the host in mid-graph, if anything does
    is_final: bool = True  # or else a later trace or an eager operator goes on from it


def _live(nodes: Sequence[Node]) -> list[Node]:
    return ancestors(nodes, stop_at=lambda node: node.is_constant)


def compile_plan(
    runtime: Runtime, targets: Mapping[str, Target], trace: Trace, results: Sequence[Result], arithmetic: Arithmetic
) -> Plan:
    resident = {at for at, argument in enumerate(trace.arguments) if isinstance(argument, DeviceArray)}
    pinned = set(_live(trace.read))  # the host has used its own values of these, so the device must not differ
    outputs = rewrite([result.node for result in results], simplify.RULES, pinned)
    for rules in (patterns.RULES, patterns.LATER_RULES) if runtime.rewrites else ():
        outputs = rewrite(outputs, rules, pinned)
    target = targets[runtime.place_for(_live(outputs), has_resident_inputs=bool(resident))]
    outputs, measures = keep_in_range(outputs, pinned, target.where, arithmetic)
    arithmetic = "plain" if arithmetic == "decoded" else arithmetic  # they differ only in that rewrite
    measured = [measure.sums for measure in measures]
    outputs, results = [*outputs, *measured], [*results, *map(Result, measured)]
    nodes = _live(outputs)
    wide: list[Node] = []
    if arithmetic == "half" and (roundoff := target.half_roundoff()):
        unfinished = {output for output, result in zip(outputs, results) if not result.is_final}
        wide = amplifiers(nodes, outputs, unfinished, roundoff)
    # The rules must leave only attention for which there is a kernel in either arithmetic.
    widest = "split" if any(node.op == "attention" for node in _live(wide)) else arithmetic
    rewritten = rewrite([*outputs, *wide], target.rules(nodes if runtime.rewrites else (), widest), pinned)
    outputs = rewritten[: len(outputs)]
    nodes, wide = _live(outputs), _live(rewritten[len(outputs) :])
    check_memory(nodes, outputs)
    placement = Placement(nodes, target.declines, resident, pinned)
    if runtime.forbids_host and target.where == "gpu":
        _refuse_host_steps(placement, results, outputs)

    on_host = {source for node in placement.reasons for source in node.inputs}
    on_host.update(output for output, result in zip(outputs, results) if result.to_host)
    kept = {node for node in (*on_host, *outputs) if node in placement.on_device}
    uses_float16 = arithmetic == "half" and target.where == "gpu"
    unscaled = [at for at in unscaled_arguments(nodes) if at not in resident] if uses_float16 else []
    unfused = kept if runtime.rewrites else placement.on_device
    return Plan(
        target.where,
        arithmetic,
        trace.scope,
        nodes,
        outputs,
        measures,
        unscaled,
        placement,
        set(wide),
        kept,
        on_host,
        unfused,
    )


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
