"""The IR as text. Sizes appear as expressions in the symbols s0, s1..."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ggml_py.ir.node import Node, ancestors
from ggml_py.ir.polynomials import as_text
from ggml_py.ir.sizes import Shape, Size

_MOST_SHOWN = 4  # elements of a constant


def value_text(value: Any) -> str:
    """Of an attribute, or of a kernel's setting."""
    if isinstance(value, Size):
        return as_text(value.terms)
    if isinstance(value, Node):
        return constant_text(value)
    if isinstance(value, Mapping):
        return " ".join(f"{name}={value_text(each)}" for name, each in value.items())
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(value_text, value))})"
    if callable(value):
        function = getattr(value, "func", value)
        return str(getattr(function, "__name__", type(function).__name__))
    return getattr(value, "name", None) or str(value)


def type_text(dtype: np.dtype, shape: Shape) -> str:
    return f"{dtype}[{', '.join(map(value_text, shape))}]"


def constant_text(node: Node) -> str:
    """Says how a derived one is made."""
    if node.value is not None and node.value.size <= _MOST_SHOWN:
        return f"{node.dtype}({node.value.tolist()!r})"
    steps = [each.op for each in ancestors([node]) if each.inputs]
    return f"weights {type_text(node.dtype, node.shape)}" + (f" by {', '.join(steps)}" if steps else "")


def graph_text(outputs: Sequence[Node]) -> str:
    names: dict[Node, str] = {}
    lines: list[str] = []
    for node in ancestors(outputs, stop_at=lambda node: node.is_constant):
        if node.is_constant:
            names[node] = f"<{constant_text(node)}>"
            continue
        names[node] = f"%{len(lines)}"
        attrs = {name: value for name, value in node.attrs.items() if name not in ("shape", "dtype")}
        call = f"{node.op}({', '.join(names[source] for source in node.inputs)}) {value_text(attrs)}".rstrip()
        lines.append(with_origin(f"{names[node]}: {type_text(node.dtype, node.shape)} = {call}", node.origin))
    return "\n".join([*lines, f"return {', '.join(names[output] for output in outputs)}"])


def with_origin(line: str, origin: str) -> str:
    return f"{line}  # {origin}" if origin else line
