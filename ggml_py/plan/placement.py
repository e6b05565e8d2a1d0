"""Which nodes run on the host, and why; and the stages that follow from it."""

from collections.abc import Callable, Collection, Sequence

from ggml_py.plan.rewriting import unmoved
from ggml_py.trace.meaning import MOVEMENT, is_float
from ggml_py.trace.node import Node
from ggml_py.trace.values import CHEAP

LARGEST_PREPARED = 1 << 17  # elements
PREPARES = "prepares inputs"


class Placement:
    """A node that only moves elements has no place of its own: whichever side reads it makes the view."""

    def __init__(
        self,
        nodes: Sequence[Node],
        declines: Callable[[Node], str | None],
        resident: Collection[int],
        pinned: Collection[Node],
    ) -> None:
        self.reasons: dict[Node, str] = {}  # for each node that the host computes
        self.on_device: set[Node] = set()  # the nodes whose elements lie there
        self.stages: dict[Node, int] = {}
        self._prepared: set[Node] = set()  # masks, positions and the like: made from integers and sizes alone
        for node in nodes:
            if not node.is_constant:
                self._place(node, declines, resident, pinned)

    def _place(
        self,
        node: Node,
        declines: Callable[[Node], str | None],
        resident: Collection[int],
        pinned: Collection[Node],
    ) -> None:
        inputs = [source for source in node.inputs if not source.is_constant]
        from_integers = all(source in self._prepared for source in inputs)
        if node.op == "input":
            on_device = node.attrs["position"] in resident
        elif node.op in MOVEMENT:
            on_device = any(source in self.on_device for source in inputs)
        else:
            prepares = node in pinned or node.op == "sizes" or (from_integers and _is_light(node))
            if reason := PREPARES if prepares else declines(node):
                self.reasons[node] = reason
            on_device = not reason
        if on_device:
            self.on_device.add(node)
        elif not is_float(node.dtype) or (from_integers and node.op not in ("input", "host")):
            self._prepared.add(node)
        self.stages[node] = max(
            (self.stages[source] + (not on_device and source in self.on_device) for source in inputs), default=0
        )

    def leaves_device(self, node: Node) -> bool:
        return node in self.reasons and any(source in self.on_device for source in node.inputs)


def _is_weights(node: Node) -> bool:
    """Quantised ones too."""
    holds_numbers = is_float(node.dtype) or node.dtype.name in ("int8", "uint8")
    return node.is_constant and holds_numbers and unmoved(node).size > CHEAP


def _is_light(node: Node) -> bool:
    reads_weights = any(map(_is_weights, node.inputs))
    looks_up_vectors = node.op == "take" and is_float(node.dtype) and node.ndim > node.inputs[1].ndim
    return (
        node.op not in ("matmul", "byte_matmul", "conv", "attention", "host")
        and not reads_weights
        and not looks_up_vectors
        and node.size <= LARGEST_PREPARED
    )
