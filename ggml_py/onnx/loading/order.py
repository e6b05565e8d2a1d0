"""Putting nodes in an order in which they can run."""

from ggml_py.errors import InvalidModel
from ggml_py.onnx.graph import OnnxNode


def in_order(nodes: list[OnnxNode]) -> list[OnnxNode]:
    """Each node after those that it reads. Nodes that are in order already stay as they are."""
    makers = {value: node for node in nodes for value in node.outputs}
    placed: dict[OnnxNode, None] = {}
    for start in nodes:
        path = {} if start in placed else {start: iter(start.reads)}
        while path:
            node, reads = path.popitem()
            maker = next((makers[value] for value in reads if value in makers and makers[value] not in placed), None)
            if maker is None:
                placed[node] = None
            elif maker is node or maker in path:
                raise InvalidModel(f"the graph has a cycle: {maker.label} depends on its own output")
            else:
                path[node], path[maker] = reads, iter(maker.reads)
    return list(placed)
