"""Lowering a result that appends to an argument on the GPU, so that both are corners of one store."""

from ggml_py.backends.growing import room_for
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.target import LoweredAlias, PlacedGraph
from ggml_py.compiler.views import View, new_view
from ggml_py.ir.node import Node
from ggml_py.ir.sizes import Size


def appending_concats(graph: PlacedGraph) -> dict[Node, Node]:
    """Each such concatenation, under itself and under the argument with which it begins."""
    found: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.op != "concat" or node not in graph.kept or node in graph.on_host:
            continue
        start = node.inputs[0]
        is_resident = start.op == "input" and start in graph.placement.on_device
        if is_resident and start not in found and isinstance(start.shape[node.attrs["axis"]], Size):
            found[start] = found[node] = node
    return found


def corner_for(on: Lowering, node: Node, concat: Node) -> View:
    """The view of the concatenation or of its argument. The first stage to need either gets the store."""
    if concat not in on.views:
        start, axis = concat.inputs[0], concat.attrs["axis"]
        store = new_view(concat.dtype, room_for(concat.shape, axis), space="output")
        on.stage.aliases.append(LoweredAlias("append", concat, start, store))
        for each in (start, concat):
            on.views[each] = store.slice_axis(axis, 0, each.shape[axis])
    return on.views[node]
