"""Cutting a long list of nodes into subgraphs that run one after another."""

from collections.abc import Collection, Sequence
from typing import Any

from ggml_py.onnx.graph import Graph, OnnxNode

GROUP = 128  # nodes


def grouped(nodes: Sequence[OnnxNode], outputs: Collection[int]) -> list[OnnxNode]:
    """Eager nodes that give the same `outputs`."""
    wanted, groups = set(outputs), []
    for start in reversed(range(0, len(nodes), GROUP)):
        body = list(nodes[start : start + GROUP])
        made = {value for node in body for value in node.outputs if value is not None}
        reads = {value for node in body for value in node.reads} - made
        graph = Graph(body, [], sorted(made & wanted))
        group = OnnxNode("", _run, [], list(graph.outputs), {"body": graph}, captures=sorted(reads))
        group.eager = group.wants_site = True
        groups.append(group)
        wanted |= reads
    return groups[::-1]


def _run(*, body: Graph, site: Any) -> tuple[Any, ...]:
    return tuple(site.call(body, []))
