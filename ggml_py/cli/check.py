"""Compare a model's outputs with ONNX Runtime's, and name the first node that diverges."""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ggml_py.cli.model import Feeds, add_model, complete_feeds, open_session
from ggml_py.cli.reference import TOLERANCE, Reference, relative_error
from ggml_py.cli.report import Report, progress, table
from ggml_py.cli.run import named_arrays
from ggml_py.deferred import onnx
from ggml_py.onnx.session import InferenceSession


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "--tolerance", type=float, help="as a share of an output's largest value; default: by precision"
    )


def main(arguments: argparse.Namespace) -> Report:
    tolerance = TOLERANCE[arguments.precision] if arguments.tolerance is None else arguments.tolerance
    with open_session(arguments) as session:
        feeds = complete_feeds(session, arguments)
        errors = _errors(session, arguments.model, feeds, arguments.threads)
    passed = all(error <= tolerance for error in errors.values())
    node = None if passed else _first_to_diverge(arguments, feeds, tolerance)
    if passed:
        verdict = f"All are within {tolerance:g}."
    elif node:
        verdict = "The first to diverge is node {name!r} ({operator!r}), whose output {output!r} is off by {error:.2g}."
        verdict = verdict.format(**node)
        node["error"] = _finite(node["error"])
    else:
        verdict = f"No node is off by over {tolerance:g} when run alone, so a fusion in one runtime is the cause."
    facts = {"passed": passed, "errors": {name: _finite(error) for name, error in errors.items()}, "node": node}
    rows = [(name, f"{error:.2g}") for name, error in errors.items()]
    return Report(facts, f"{table('Differences from ONNX Runtime', rows)}\n{verdict}", passed)


def _errors(session: InferenceSession, model: Any, feeds: Feeds, threads: int | None) -> dict[str, float]:
    outputs, expected = session.run(None, feeds), Reference(model, feeds, threads).run()
    pairs = list(zip(session.get_outputs(), outputs, expected))
    return {port.name: _error(ours, theirs) for port, ours, theirs in progress(pairs, "comparing")}


def _error(actual: Any, expected: Any) -> float:
    ours, theirs = named_arrays({"value": actual}), named_arrays({"value": expected})
    if ours.keys() != theirs.keys():
        return math.inf
    return max((_array_error(ours[name], theirs[name]) for name in ours), default=0.0)


def _array_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if expected.dtype.kind != "f":  # an index or a label is right or wrong, however large
        return 0.0 if np.array_equal(actual, expected) else math.inf
    return float(relative_error(actual, expected))


def _first_to_diverge(arguments: argparse.Namespace, feeds: Feeds, tolerance: float) -> dict[str, Any] | None:
    """Runs a copy of the model that has every value as an output."""
    model = onnx.load(arguments.model, "protobuf")
    makers = {name: node for node in model.graph.node for name in node.output if name}
    declared = {each.name for each in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in makers if name not in declared)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "model.onnx")
        onnx.save(model, copy, save_as_external_data=True, location="weights")
        errors = _errors(open_session(arguments, copy), copy, feeds, arguments.threads)
    for name, node in makers.items():
        if errors[name] > tolerance:
            return {"name": node.name, "operator": node.op_type, "output": name, "error": errors[name]}
    return None


def _finite(error: float) -> float | None:
    """JSON has no infinity."""
    return error if math.isfinite(error) else None
