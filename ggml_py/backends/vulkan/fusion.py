"""Which nodes share a kernel: a tree of elementwise nodes, and at most one other node that feeds it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ggml_py.compiler.rewriting import scalar_value
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.reference import ELEMENTWISE

ROOTS = {"matmul", "conv", "attention", "pool", "reduce", "softmax", "normalize", "take", "pad", "iota"}
MAX_LOADS = 5  # with a root's operands, the result and the status, as many addresses as a node has room for
MAX_NODES = 48


def _is_built_in(source: Node, reader: Node) -> bool:
    """A single number is written into the kernel. Not so a zero in arithmetic: drivers fold x·0 and x/0 wrongly."""
    number = scalar_value(source)
    return number is not None and (number != 0 or reader.op in ("maximum", "minimum", "where", *ops.COMPARISONS))


@dataclass
class Group:
    last: Node
    root: Node | None = None
    nodes: list[Node] = field(default_factory=list)  # last first
    loads: set[Node] = field(default_factory=set)

    def loads_with(self, node: Node) -> set[Node]:
        inputs = node.inputs if node.op in ELEMENTWISE else ()
        return (self.loads - {node}) | {source for source in inputs if not _is_built_in(source, node)}

    def accepts(self, node: Node) -> bool:
        return (
            (node.op in ELEMENTWISE or (node.op in ROOTS and self.root is None))
            and ops.same_shape(node.shape, self.last.shape)
            and len(self.nodes) < MAX_NODES
            and len(self.loads_with(node)) <= MAX_LOADS
        )

    def add(self, node: Node) -> None:
        self.loads = self.loads_with(node)
        self.nodes.append(node)
        self.root = self.root if node.op in ELEMENTWISE else node


def fuse(
    nodes: Sequence[Node],
    readers: Mapping[Node, Sequence[Node]],
    unfused: Collection[Node],
    on_device: Callable[[Node], bool],
) -> dict[Node, Group]:
    """A node joins a group when that group's elementwise nodes are its only readers."""
    groups: dict[Node, Group] = {}
    for node in reversed(nodes):
        if not on_device(node) or not (node.op in ELEMENTWISE or node.op in ROOTS):
            continue
        group = groups.get(readers[node][0]) if readers[node] and node not in unfused else None
        if not (
            group
            and all(groups.get(each) is group and each.op in ELEMENTWISE for each in readers[node])
            and group.accepts(node)
        ):
            group = Group(node)
        group.add(node)
        groups[node] = group
    return groups
