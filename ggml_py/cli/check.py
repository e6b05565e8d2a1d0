"""Compare a model's outputs with ONNX Runtime's, and name the pass or the first node behind a difference."""

import argparse
import bisect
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
from ggml_py.runtime.pass_names import OPTIONAL_PASSES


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
        with waiting("running on both runtimes"):
            reference = Reference(arguments.model, feeds, arguments.threads)
            outputs, expected = session.run(None, feeds), reference.run()
        errors = _errors(session, outputs, expected)
    passed = all(error <= tolerance for error in errors.values())
    faulty_pass = None if passed else _faulty_pass(arguments, feeds, expected, tolerance)
    node = None if passed else _first_to_diverge(arguments, feeds, tolerance)
    verdicts = [f"All are within {tolerance:g}."] if passed else []
    if faulty_pass:
        verdicts.append(f"The difference appears with the compiler's pass {faulty_pass!r}.")
    if node:
        verdict = "The first to diverge is node {name!r} ({operator!r}), whose output {output!r} is off by {error:.2g}."
        verdicts.append(verdict.format(**node))
        node["error"] = _finite(node["error"])
    verdict = " ".join(verdicts) or f"No node is off by over {tolerance:g} when run alone, and no pass is the cause."
    facts = {"passed": passed, "errors": {name: _finite(error) for name, error in errors.items()}}
    facts |= {"pass": faulty_pass, "node": node}
    rows = [(name, f"{error:.2g}") for name, error in errors.items()]
    return Report(facts, f"{table('Differences from ONNX Runtime', rows)}\n{verdict}", passed)


def _errors(session: InferenceSession, outputs: list[Any], expected: list[Any]) -> dict[str, float]:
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


def _faulty_pass(arguments: argparse.Namespace, feeds: Feeds, expected: list[Any], tolerance: float) -> str | None:
    """Bisects: the results are right with the passes before it alone, and wrong once it joins them."""
    passes = [name for name in OPTIONAL_PASSES if name not in arguments.skip_pass]

    def is_wrong_with(count: int) -> bool:
        skipped = [*arguments.skip_pass, *passes[count:]]
        with open_session(arguments, skip_passes=skipped, print_passes=False) as session:
            with waiting("looking for the pass"):
                outputs = session.run(None, feeds)
            return not all(error <= tolerance for error in _errors(session, outputs, expected).values())

    if not passes or is_wrong_with(0):
        return None
    return passes[bisect.bisect_left(range(1, len(passes)), True, key=is_wrong_with)]


def _first_to_diverge(arguments: argparse.Namespace, feeds: Feeds, tolerance: float) -> dict[str, Any] | None:
    """Runs a copy of the model that has every value as an output."""
    model = _with_weights(Path(arguments.model))
    makers = {name: node for node in model.graph.node for name in node.output if name}
    declared = {each.name for each in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in makers if name not in declared)
    # Windows cannot delete a file that is mapped, and a traceback may keep it so.
    with (
        writing("a copy of the model to the temporary folder"),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        copy = Path(folder, "model.onnx")
        # onnx refuses a location that exists in the working directory.
        onnx.save(model, copy, save_as_external_data=True, location=f"{copy.parent.name}.data")
        with open_session(arguments, copy, print_passes=False) as session, waiting("looking for the node"):
            errors = _errors(session, session.run(None, feeds), Reference(copy, feeds, arguments.threads).run())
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
