"""The nodes that compute some tensors, in order and checked."""

from typing import Any, Literal

from ggml_py.core import display
from ggml_py.core.graph_node import GraphNode
from ggml_py.core.rules import check
from ggml_py.core.tensor_base import TensorBase
from ggml_py.errors import InvalidArgument, InvalidState, InvalidType

Precision = Literal["exact", "fast"]


def _in_order(outputs: tuple[TensorBase, ...]) -> dict[Any, GraphNode]:
    """By handle, in ggml's order: depth first, operands left to right. Not recursive, since graphs can be deep."""
    done: dict[Any, GraphNode] = {}
    begun: dict[Any, GraphNode] = {}
    stack = list(reversed(outputs))
    while stack:
        tensor = stack[-1]
        handle = tensor.handle
        if handle in done:
            stack.pop()
        elif handle in begun:
            node = done[handle] = begun.pop(handle)
            node.sources = [done[source] if source else None for source in node.snapshot.src]
            node.base = done[handle.view_src] if handle.view_src else None
        else:
            begun[handle] = GraphNode(tensor)
            # A cast lists itself as its destination.
            needed = [source for source in (*handle.src, handle.view_src) if source and source != handle]
            if any(source in begun for source in needed):
                raise InvalidArgument(f"{tensor!r} depends on itself")
            for source in reversed(needed):
                if source not in done:
                    stack.append(type(tensor)(tensor.owner.owner_of(source), source))
    return done


class Graph:
    def __init__(self, *outputs: TensorBase, precision: Precision = "exact") -> None:
        if not outputs or not all(isinstance(output, TensorBase) for output in outputs):
            raise InvalidType(f"a graph is made from one or more tensors, not {outputs!r}")
        if precision not in ("exact", "fast"):
            raise InvalidArgument(f'precision must be "exact" or "fast", not {precision!r}')
        nodes = _in_order(outputs)
        self.precision = precision
        self.nodes = list(nodes.values())
        self.outputs = [nodes[output.handle] for output in outputs]
        self.contexts = {node.tensor.context for node in self.nodes}
        self.require_open()
        for node in self.nodes:
            check(node)
        for context in self.contexts:
            context.is_in_use = True

    def require_open(self) -> None:
        if any(context.closed for context in self.contexts):
            node = next(node for node in self.nodes if node.tensor.context.closed)
            raise InvalidState(f"the graph needs {node}, whose context is closed")

    def __len__(self) -> int:
        return len(self.nodes)

    def __repr__(self) -> str:
        return display.table(self.nodes, self.outputs)

    def dot(self) -> str:
        """The graph in Graphviz's language."""
        return display.dot(self.nodes, self.outputs)

    def _repr_svg_(self) -> str | None:
        return display.svg(self.dot())


def require_graph(graph: Graph) -> None:
    if not isinstance(graph, Graph):
        raise InvalidType(f"expected a Graph, as from Context.graph(tensor), not {graph!r}")
    graph.require_open()
