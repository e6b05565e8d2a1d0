"""What attention for a single query takes into its kernel: the query's rotation, and the newest key and value.

In a decoder each of these would be a brief kernel of its own, and the wait for it costs more than its work.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ggml_py.backends.vulkan.prologues import nodes_of
from ggml_py.backends.vulkan.stored_weights import is_matvec
from ggml_py.backends.vulkan.thin_attention import SHORT
from ggml_py.compiler.fusion import Group, Operation, Readers
from ggml_py.compiler.precision import ATTENTIONS
from ggml_py.compiler.rewriting import in_same_order
from ggml_py.compiler.target import PlacedGraph
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.reference import is_float
from ggml_py.ir.sizes import Dim, Size, agree, same


class CacheWrite(NamedTuple):
    """Of one step, along the axis of the keys."""

    cache: Node
    update: Node
    place: Dim
    shifts: Node | None


class DecodingStep(NamedTuple):
    query: Node | None  # which the attention's first operand only reshapes
    writes: tuple[CacheWrite, ...]  # for the keys and the values, or for neither


class DecodingSteps:
    def __init__(
        self, graph: PlacedGraph, readers: Readers, groups: Mapping[Node, Group[Operation]], caches: Collection[Node]
    ) -> None:
        """`caches` are the updates and concatenations that lie in their first operand's memory."""
        self._graph, self._readers, self._groups, self._caches = graph, readers, groups, caches
        self.steps = {
            node: self._step(node)
            for node in graph.nodes
            if node.op in ATTENTIONS and node in graph.placement.on_device and same(node.shape[-2], 1)
        }
        writes = [write for step in self.steps.values() for write in step.writes]
        self.unwritten = {write.cache for write in writes}
        operands = [step.query for step in self.steps.values() if step.query] + [write.update for write in writes]
        self.uncomputed = set(filter(self._is_computable, operands))

    def merging_operand(self, attention: Node) -> Node | None:
        """Its result as the single row of matrix-vector products, if nothing else reads it and it has few keys.

        Those then merge the parts of several workgroups as they load the row, which takes no kernel of its own.
        """
        node, graph, stages = attention, self._graph, self._graph.placement.stages
        if node not in self.steps or node not in self._groups or isinstance(node.size, Size) or node.shape[-1] % 8:
            return None
        while node not in graph.unfused:
            readers = self._readers[node]
            if all(is_matvec(each) and each in graph.placement.on_device for each in readers):
                is_beside = all(stages[each] == stages[attention] for each in readers)
                is_row = same(node.size, node.shape[-1]) and in_same_order(node) is attention
                return node if is_beside and is_row and attention.inputs[1].shape[-2] <= SHORT else None
            if len(readers) > 1 or readers[0].op not in ("reshape", "transpose"):
                return None
            (node,) = readers
        return None

    def _step(self, attention: Node) -> DecodingStep:
        query, key, value = (self._source(attention, position) for position in range(3))
        query = query if query and self._is_computable(query) else None
        first, second = (self._write(each, attention) for each in (key, value))
        if first and second and first.shifts is second.shifts and agree(first.place, second.place):
            return DecodingStep(query, (first, second))
        return DecodingStep(query, ())

    def _source(self, attention: Node, position: int) -> Node | None:
        """What an operand is a reshape of, or the first rows of, if nothing else reads that."""
        node = attention.inputs[position]
        if attention.inputs.count(node) > 1:
            return None
        while len(self._readers[node]) == 1:
            if not _keeps_rows(node, may_cut=position > 0) or node in self._graph.unfused:
                return node
            (node,) = node.inputs
        return None

    def _is_computable(self, node: Node) -> bool:
        group = self._groups.get(node)
        if not group or node in self._graph.unfused or len(self._readers[node]) > 1:
            return False
        nodes = nodes_of(group)
        cannot_fail = all(is_float(each.dtype) for each in nodes) and self._graph.watched.isdisjoint(nodes)
        return cannot_fail and (group.root is None or group.root.op == "rotary")

    def _write(self, cache: Node | None, attention: Node) -> CacheWrite | None:
        stages = self._graph.placement.stages
        if cache is None or cache not in self._caches or cache.ndim < 2 or stages[cache] != stages[attention]:
            return None
        (old, update, *others), axis = cache.inputs, cache.ndim - 2
        is_one_step = ops.same_shape(update.shape, (*cache.shape[:axis], 1, cache.shape[-1]))
        if old.op != "input" or not is_one_step or cache.attrs.get("axis", axis) != axis:
            return None
        if cache.op == "concat":
            return None if others else CacheWrite(cache, update, old.shape[axis], None)
        return CacheWrite(cache, update, cache.attrs["starts"][axis], next(iter(others), None))


def _keeps_rows(node: Node, *, may_cut: bool) -> bool:
    """Whether it only regroups the leading axes, or drops the last rows."""
    if node.op == "reshape":
        return ops.same_shape(node.shape[-2:], node.inputs[0].shape[-2:])
    if node.op != "slice" or not may_cut or set(node.attrs["steps"]) != {1}:
        return False
    whole = node.inputs[0].shape
    is_corner = all(same(start, 0) for start in node.attrs["starts"])
    return is_corner and ops.same_shape((*node.shape[:-2], node.shape[-1]), (*whole[:-2], whole[-1]))
