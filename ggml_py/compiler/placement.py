"""Which nodes run on the host, and why; and the stages that follow from it."""

from collections.abc import Callable, Collection, Sequence

from ggml_py.compiler.rewriting import unmoved
from ggml_py.ir.node import Node
from ggml_py.ir.primitives import MOVEMENT, PRIMITIVES
from ggml_py.ir.reference import is_float
from ggml_py.ir.values import CHEAP

LARGEST_PREPARED = 1 << 17  # elements
PREPARES = "prepares inputs"


class Placement:
    """A node that only moves elements has no place of its own: whichever side reads it makes the view."""

    def __init__(
        self,
        nodes: Sequence[Node],
        declines: Callable[[Node], str | None],
        resident: Collection[int],
        frozen: Collection[Node],
    ) -> None:
        self.reasons: dict[Node, str] = {}  # for each node that the host computes
        self.on_device: set[Node] = set()  # the nodes whose elements lie there
        self.stages: dict[Node, int] = {}
        self._prepared: set[Node] = set()  # masks, positions and the like: made from integers and sizes alone
        for node in nodes:
            if not node.is_constant:
                self._place(node, declines, resident, frozen)
        self.schedule = self._scheduled(nodes)

    def _place(
        self,
        node: Node,
        declines: Callable[[Node], str | None],
        resident: Collection[int],
        frozen: Collection[Node],
    ) -> None:
        inputs = [source for source in node.inputs if not source.is_constant]
        from_integers = all(source in self._prepared for source in inputs)
        if node.op == "row":  # only a step that runs on the device is placed
            on_device = True
        elif node.op == "input":
            on_device = node.attrs["position"] in resident
        elif node.op in MOVEMENT:
            on_device = any(source in self.on_device for source in inputs)
        elif node.op == "scan_result" and node.inputs[0] in self.reasons:
            self.reasons[node], on_device = self.reasons[node.inputs[0]], False
        else:
            prepares = node in frozen or node.op == "sizes" or (from_integers and _is_light(node))
            if reason := PREPARES if prepares else _only_in_numpy(node) or declines(node):
                self.reasons[node] = reason
            on_device = not reason
        if on_device:
            self.on_device.add(node)
        elif not is_float(node.dtype) or (from_integers and node.op not in ("input", "host", "scan_result")):
            self._prepared.add(node)
        self.stages[node] = max(
            (self.stages[source] + (not on_device and source in self.on_device) for source in inputs), default=0
        )

    def _scheduled(self, nodes: Sequence[Node]) -> list[Node]:
        """The device's nodes in order. Weights that are decoded on each run wait until they are read."""
        from_weights: set[Node] = set()
        for node in nodes:
            needs_no_feed = all(source.is_constant or source in from_weights for source in node.inputs)
            if needs_no_feed and node.inputs and node in self.on_device:
                from_weights.add(node)
        turns: dict[Node, tuple[int, int]] = {}
        for node in reversed([node for node in nodes if node in self.stages]):
            turn = turns.setdefault(node, (self.stages[node], node.number))
            self.stages[node] = turn[0]
            for source in from_weights.intersection(node.inputs):
                wanted = turn if node in self.on_device else (self.stages[source], source.number)
                turns[source] = min(turns.get(source, wanted), wanted)
        return sorted(self.on_device, key=lambda node: (turns[node], node.number))

    def leaves_device(self, node: Node) -> bool:
        return node in self.reasons and any(source in self.on_device for source in node.inputs)


def _only_in_numpy(node: Node) -> str | None:
    return "it is written in numpy" if PRIMITIVES[node.op].kind == "host" else None


def _is_weights(node: Node) -> bool:
    """Quantised ones too."""
    holds_numbers = is_float(node.dtype) or node.dtype.name in ("int8", "uint8")
    return node.is_constant and holds_numbers and unmoved(node).size > CHEAP


def _is_light(node: Node) -> bool:
    reads_weights = any(map(_is_weights, node.inputs))
    looks_up_vectors = node.op == "take" and is_float(node.dtype) and node.ndim > node.inputs[1].ndim
    primitive = PRIMITIVES[node.op]
    is_heavy = primitive.kind == "host" or node.op == "scan_result" or primitive.multiply_adds is not None
    return not (is_heavy or reads_weights or looks_up_vectors) and node.size <= LARGEST_PREPARED
