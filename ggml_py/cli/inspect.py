"""Show a model's inputs, outputs, operators and weights, what is unsupported, and where each part runs."""

import argparse
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ggml_py.cli.model import NeedsInputs, add_model, complete_feeds, doubting_made_up_inputs, open_session
from ggml_py.cli.report import Report, table, waiting
from ggml_py.errors import Unsupported
from ggml_py.onnx.dtypes import DTYPE_NAMES
from ggml_py.onnx.loading.model import parsed
from ggml_py.onnx.session import InferenceSession

add_arguments = add_model


def main(arguments: argparse.Namespace) -> Report:
    session, unsupported = None, []
    try:
        session = open_session(arguments)
    except Unsupported as error:
        first, *listed = map(str.strip, str(error).splitlines())
        unsupported = listed or [first]
    with parsed(arguments.model, None) as (proto, _):
        facts = _contents(proto)
    facts |= {"unsupported": unsupported} | (_placement(session, arguments) if session else {})
    sections = {
        "Inputs": facts["inputs"].items(),
        "Outputs": facts["outputs"].items(),
        "Opsets": facts["opsets"].items(),
        "Operators": facts["operators"].items(),
        "Weights": [(name, f"{count:,} elements") for name, count in facts["weights"].items()],
        "Unsupported": zip(unsupported),
        "Steps": facts.get("steps", {}).items(),
        "On the host": [each.values() for each in facts.get("host", ())],
        "Where it runs is not known": [[facts["not_run"]]] if "not_run" in facts else [],
    }
    shown = [table(title, rows) for title, section in sections.items() if (rows := list(section))]
    return Report(facts, "\n".join(shown), not unsupported)


def _contents(model: Any) -> dict[str, Any]:
    graph = model.graph
    nodes = list(_nested([*graph.node, *(node for function in model.functions for node in function.node)]))
    attributes = [attribute for node in nodes for attribute in node.attribute]
    tensors = [*graph.initializer, *(tensor for each in attributes for tensor in each.g.initializer)]
    weights: Counter[str] = Counter()
    for tensor in tensors + [each.t for each in attributes if each.HasField("t")]:
        weights[DTYPE_NAMES.get(tensor.data_type, "unknown")] += math.prod(tensor.dims)
    optional = {tensor.name for tensor in graph.initializer}
    return {
        "inputs": {str(each.name): _spelled(each.type) for each in graph.input if each.name not in optional},
        "outputs": {str(each.name): _spelled(each.type) for each in graph.output},
        "opsets": {str(each.domain or "ai.onnx"): each.version for each in model.opset_import},
        "operators": dict(Counter(f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes).most_common()),
        "weights": dict(weights.most_common()),
    }


def _nested(nodes: Any) -> Iterator[Any]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _nested(attribute.g.node)


def _spelled(declared: Any) -> str:
    if not declared.HasField("tensor_type"):
        return (declared.WhichOneof("value") or "undeclared").removesuffix("_type")
    tensor = declared.tensor_type
    axes = ", ".join(str(getattr(axis, axis.WhichOneof("value") or "", "?")) for axis in tensor.shape.dim)
    return DTYPE_NAMES.get(tensor.elem_type, "unknown") + (f"[{axes}]" if tensor.HasField("shape") else "")


def _placement(session: InferenceSession, arguments: argparse.Namespace) -> dict[str, Any]:
    """Placement depends on sizes, so it takes a run."""
    try:
        with waiting("running"), doubting_made_up_inputs(arguments):
            steps = session.explain(complete_feeds(session, arguments))
    except NeedsInputs as error:
        return {"not_run": str(error)}
    on_host = dict.fromkeys((step.origin, step.reason) for step in steps if step.where == "host")
    return {
        "steps": dict(Counter(step.where for step in steps)),
        "host": [{"origin": origin, "reason": reason} for origin, reason in on_host],
    }
