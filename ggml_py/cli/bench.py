"""Time a model, beside ONNX Runtime if that is installed, and profile it node by node."""

import argparse
import json
import statistics
import timeit
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from ggml_py.cli.model import add_model, complete_feeds, doubting_made_up_inputs, files_read, open_session, positive
from ggml_py.cli.reference import Reference, ReferenceFailed
from ggml_py.cli.report import Report, one_line, progress, table
from ggml_py.cli.targets import check_target
from ggml_py.files import replacing
from ggml_py.runtime.explanation import Explanation

NODES_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--runs", type=positive, default=20, help="default: 20")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="write one run's steps as JSON, for ui.perfetto.dev")


def main(arguments: argparse.Namespace) -> Report:
    if not arguments.trace:
        return _measured(arguments)[0]
    check_target(arguments.trace, "trace", files_read(arguments))
    with replacing(arguments.trace) as file:
        report, steps = _measured(arguments)
        file.write(json.dumps(_trace(steps)).encode())
    return report


def _measured(arguments: argparse.Namespace) -> tuple[Report, Explanation]:
    session = open_session(arguments)
    feeds = complete_feeds(session, arguments)
    # One after the other, since each runtime's idle threads spin on the cores that the other needs.
    with doubting_made_up_inputs(arguments):
        times = {"ggml_py": _timed(partial(session.run, None, feeds), arguments.runs, "ggml_py")}
    steps, note = session.explain(feeds), ""
    try:
        reference = Reference(arguments.model, feeds, arguments.threads)
        times["onnxruntime"] = _timed(reference.run, arguments.runs, "onnxruntime")
    except ReferenceFailed as error:
        note = one_line(error)
    nodes = _by_node(steps)
    rows = [(name, *(f"{kind} {ms:.3f}" for kind, ms in each.items())) for name, each in times.items()]
    costly = [(f"{node['ms']:.3f}", node["where"], node["origin"]) for node in nodes[:NODES_SHOWN]]
    text = [table(f"Milliseconds a run, on {session.device.name} (ONNX Runtime: cpu)", rows), note]
    text.append(table("Costliest nodes, in milliseconds", costly))
    facts = {"device": session.device.name, "ms": times, "nodes": nodes, "note": note}
    return Report(facts, "\n".join(filter(None, text))), steps


def _timed(run: Callable[[], object], runs: int, name: str) -> dict[str, float]:
    first, *rest = (timeit.timeit(run, number=1) * 1e3 for _ in progress(range(runs + 1), name))
    return {"first": first, "median": statistics.median(rest), "best": min(rest)}


def _by_node(steps: Explanation) -> list[dict[str, Any]]:
    totals: dict[tuple[str, str], float] = defaultdict(float)
    for step in steps:
        totals[step.origin or step.what, step.where] += step.seconds * 1e3
    ranked = sorted(totals.items(), key=lambda each: -each[1])
    return [{"origin": origin, "where": where, "ms": ms} for (origin, where), ms in ranked]


def _trace(steps: Explanation) -> dict[str, Any]:
    """In Chrome's trace event format, with the steps laid end to end."""
    lengths = [max(1, round(step.seconds * 1e6)) for step in steps]  # whole microseconds, so that none overlap
    events = [
        {"name": step.what, "cat": step.where, "ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": length}
        | {"args": {"origin": step.origin, "reason": step.reason}}
        for step, start, length in zip(steps, accumulate(lengths, initial=0), lengths)
    ]
    return {"traceEvents": events}
