"""Graphs as text and as pictures."""

import html
import shutil
import subprocess
from collections.abc import Sequence

from ggml_py.core.enums import Op
from ggml_py.core.graph_node import GraphNode
from ggml_py.core.tensor_base import summary


def _role(node: GraphNode) -> str:
    return "leaf" if node.op == Op.NONE else node.op_name


def _name(node: GraphNode) -> str:
    """Names come from files, so they must not carry control characters to a terminal."""
    return "".join(character if character.isprintable() else "?" for character in node.tensor.name.strip())


def table(nodes: Sequence[GraphNode], outputs: Sequence[GraphNode]) -> str:
    numbers = {node: f"%{number}" for number, node in enumerate(nodes)}
    rows = [("node", "operator", "operands", "type[ne]", "name")]
    for node in nodes:
        operands = ", ".join(numbers[operand] for operand in node.operands)
        rows.append(
            (numbers[node] + "*" * (node in outputs), _role(node), operands, summary(node.snapshot), _name(node))
        )
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def dot(nodes: Sequence[GraphNode], outputs: Sequence[GraphNode]) -> str:
    numbers = {node: number for number, node in enumerate(nodes)}
    lines = ["digraph {", '  node [shape=box, style="rounded,filled", fontname="sans-serif"];']
    for node, number in numbers.items():
        texts = (_name(node), _role(node), summary(node.snapshot))
        label = "<br/>".join(html.escape(text).replace("\\", "\\\\") for text in texts if text)
        colour = "palegreen" if node in outputs else "lightblue" if node.op == Op.NONE else "white"
        lines.append(f"  {number} [label=<{label}>, fillcolor={colour}];")
        lines += [f"  {numbers[operand]} -> {number};" for operand in node.operands]
    return "\n".join([*lines, "}\n"])


def svg(dot_text: str) -> str | None:
    """None without Graphviz, and then a notebook shows the table."""
    if shutil.which("dot") is None:
        return None
    return subprocess.run(["dot", "-Tsvg"], input=dot_text, check=True, capture_output=True, encoding="utf-8").stdout
