"""Compare a model's outputs with ONNX Runtime's, and name the first node that diverges."""

import argparse
import math
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ggml_py.cli.model import Feeds, add_model, complete_feeds, doubting_made_up_inputs, open_session
from ggml_py.cli.reference import TOLERANCE, Reference, relative_error
from ggml_py.cli.report import Report, progress, table, waiting
from ggml_py.cli.run import named_arrays
from ggml_py.deferred import onnx
from ggml_py.files import writing
from ggml_py.onnx.loading.protos import messages_in
from ggml_py.onnx.loading.tensors import TensorReader
from ggml_py.onnx.session import InferenceSession


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    explanation = "as a share of an output's largest value; default: by precision"
    parser.add_argument("--tolerance", type=_tolerance, help=explanation)


def _tolerance(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more, such as 1e-3")


def main(arguments: argparse.Namespace) -> Report:
    tolerance = TOLERANCE[arguments.precision] if arguments.tolerance is None else arguments.tolerance
    with open_session(arguments) as session, doubting_made_up_inputs(arguments):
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
    with waiting("running on both runtimes"):
        reference = Reference(model, feeds, threads)
        outputs, expected = session.run(None, feeds), reference.run()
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
    model = _with_weights(Path(arguments.model))
    makers = {name: node for node in model.graph.node for name in node.output if name}
    declared = {each.name for each in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in makers if name not in declared)
    with writing("a copy of the model to the temporary folder"), tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "model.onnx")
        # onnx refuses a location that exists in the working directory.
        onnx.save(model, copy, save_as_external_data=True, location=f"{copy.parent.name}.data")
        errors = _errors(open_session(arguments, copy), copy, feeds, arguments.threads)
    for name, node in makers.items():
        if errors[name] > tolerance:
            return {"name": node.name, "operator": node.op_type, "output": name, "error": errors[name]}
    return None


def _with_weights(path: Path) -> Any:
    """onnx's own reader of external data refuses the links in a Hugging Face cache."""
    model, tensors = onnx.load(path, "protobuf", load_external_data=False), TensorReader(folder=path.parent)
    for tensor in filter(tensors.lies_outside, messages_in(model, onnx.TensorProto)):
        tensor.raw_data = tensors.bytes_of(tensor).tobytes()
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
    return model


def _finite(error: float) -> float | None:
    """JSON has no infinity."""
    return error if math.isfinite(error) else None
