"""Which nodes share a kernel: an epilogue of elementwise operations, and the root that they follow, if any."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ggml_py.compiler.target import PlacedGraph
from ggml_py.ir import ops
from ggml_py.ir.node import Node

Readers = Mapping[Node, Sequence[Node]]
# Following a rootless operation may save a kernel. That ranks below a place after a root, whose kernel runs anyway.
_ROOTLESS = 0.5


@dataclass
class Operation:
    """Elementwise nodes that a kernel computes as one step of its epilogue."""

    nodes: tuple[Node, ...]  # in order: the last is the result
    sources: tuple[Node, ...]  # the inputs that the same kernel may compute


Op = TypeVar("Op", bound=Operation)


@dataclass
class FusionRules(Generic[Op]):
    """What a back end's kernels can take in."""

    room_after: Callable[[Node], int]  # for how many operations, in the kernel of a root; 0 for any other node
    operations_ending_at: Callable[[Node], Iterable[Op]]  # the best first
    max_operations: float = math.inf  # in one group. A back end that sets none cuts long groups as it lowers them.
    max_loads: float = math.inf
    are_twins: Callable[[Node, Node], bool] | None = None  # whether a root's kernel can make a second one too
    overlaps: bool = False  # whether independent kernels run at once


@dataclass
class Group(Generic[Op]):
    """The nodes of one kernel. Nothing else reads any but the last."""

    last: Node
    root: Node | None = None
    twin: Node | None = None
    epilogue: list[Op] = field(default_factory=list)
    loads: set[Node] = field(default_factory=set)  # the epilogue's sources that are read from memory

    def loads_with(self, operation: Op) -> set[Node]:
        return self.loads.difference(operation.nodes).union(operation.sources)


def fuse(graph: PlacedGraph, readers: Readers, rules: FusionRules[Op]) -> dict[Node, Group[Op]]:
    """Put each of the device's nodes in a group. A node that fuses with nothing is the root of its own.

    Groups are keyed by their last nodes. That is where each is lowered, since all its operands are ready by then.
    """
    nodes = [node for node in graph.nodes if node in graph.placement.on_device]
    operations = _choose_operations(nodes, graph, readers, rules)
    groups: dict[Node, Group[Op]] = {}
    group_of: dict[Node, Group[Op]] = {}  # for the nodes in epilogues
    operation_of: dict[Node, Op] = {}

    depths: dict[Node, int] = {}  # in roots
    for node in nodes if rules.overlaps else ():
        depths[node] = max((depths.get(each, 0) for each in node.inputs), default=0) + (rules.room_after(node) > 0)

    def has_later_rival(root: Node, group: Group[Op]) -> bool:
        """The root of a longer branch should take the epilogue, so that this one need not wait for that branch."""
        return any(
            depths.get(other, 0) > depths[root]
            and other.number < root.number
            and (other in operations or rules.room_after(other) > 0)
            and len(readers[other]) == 1
            and other not in graph.unfused
            and ops.same_shape(other.shape, root.shape)
            for other in group.loads
        )

    def can_join(node: Node, group: Group[Op]) -> bool:
        if not all(group_of.get(reader) is group and node in operation_of[reader].sources for reader in readers[node]):
            return False
        if node in operations:
            loads = group.loads_with(operations[node])
            fits = len(group.epilogue) < rules.max_operations and len(loads) <= rules.max_loads
        elif group.root:
            fits = not group.twin and rules.are_twins is not None and rules.are_twins(group.root, node)
        else:
            fits = rules.room_after(node) > 0 and not (rules.overlaps and has_later_rival(node, group))
        return fits and ops.same_shape(node.shape, group.last.shape)

    for node in reversed(nodes):
        if node in group_of:
            continue
        group = group_of.get(readers[node][0]) if readers[node] and node not in graph.unfused else None
        if group is None or not can_join(node, group):
            group = groups[node] = Group(node)
        if operation := operations.get(node):
            group.loads = group.loads_with(operation)
            group.epilogue.append(operation)
            for each in operation.nodes:
                group_of[each], operation_of[each] = group, operation
        else:
            group.root, group.twin = node, group.root
            group.loads.discard(node)
    for group in groups.values():
        group.epilogue.reverse()  # it grew backwards
    return groups


def _choose_operations(
    nodes: Sequence[Node], graph: PlacedGraph, readers: Readers, rules: FusionRules[Op]
) -> dict[Node, Op]:
    """For each node, the largest operation that ends at it. Between equals, the one with most room after its source."""
    chosen: dict[Node, Op] = {}
    room: dict[Node, float] = {}  # after each node that may be fused into its readers

    def only_feeds(node: Node, operation: Op) -> bool:
        return node in room and all(reader in operation.nodes for reader in readers[node])

    for node in nodes:
        best_size, best_room = 0, 0.0
        for operation in rules.operations_ending_at(node):
            offered = max((room[each] for each in operation.sources if only_feeds(each, operation)), default=0)
            is_better = (len(operation.nodes), offered) > (best_size, best_room)
            if is_better and all(only_feeds(inner, operation) for inner in operation.nodes[:-1]):
                chosen[node], best_size, best_room = operation, len(operation.nodes), offered
        if node in graph.unfused:
            continue
        if node in chosen:
            room[node] = best_room - 1 if best_room >= 1 else _ROOTLESS
        else:
            room[node] = rules.room_after(node)
    return chosen
