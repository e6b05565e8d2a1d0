"""From nodes to dispatches: the part that every back end shares."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ggml_py.compiler.checks import STATUS_WORDS
from ggml_py.compiler.plan import Dispatch, Status
from ggml_py.compiler.rewriting import unmoved
from ggml_py.compiler.target import Lowered, LoweredAlias, LoweredStage, PlacedGraph
from ggml_py.compiler.views import Buffer, MemorySpace, Order, View, channels_last, dense_strides, new_view
from ggml_py.ir.node import Node
from ggml_py.ir.ops import INT64, same_shape
from ggml_py.ir.primitives import MOVEMENT
from ggml_py.ir.sizes import Dim, Shape, agree, hint, same


class Lowering:
    """Walks the device's nodes in order. Each gets a view, and those that compute get dispatches."""

    def __init__(self, graph: PlacedGraph) -> None:
        self.graph, self.placement, self.kept = graph, graph.placement, graph.kept
        self.views: dict[Node, View] = {}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for source in dict.fromkeys(node.inputs):
                self.readers[source].append(node)
        self._overwritten = {chain[0]: result for result, chain in graph.in_place.items()}  # by argument
        self._in_place = {node for chain in graph.in_place.values() for node in chain[1:]}
        self.stage, self.origin = LoweredStage(), ""
        self.weight_buffers: dict[tuple[Node, Hashable], Buffer] = {}
        self._first_writers: dict[Buffer, LoweredStage] = {}
        self._status = Buffer(INT64, 0, "mapped")
        self._origins: list[str] = []  # of the reports in it
        self._range_report: View | None = None

    def lower(self) -> Lowered:
        stages = [LoweredStage() for _ in range(1 + max(self.placement.stages.values(), default=0))]
        for node in self.placement.schedule:
            self.stage, self.origin = stages[self.placement.stages[node]], node.origin
            to_host = node in self.graph.on_host
            if node in self.kept and not to_host and self.extend_in_place(node):
                continue
            if node.op == "update_slice":
                self.update_slice(node)
            elif node.op != "input" and node.op not in MOVEMENT:
                self.compute(node)
            if node in self.kept and node not in self.graph.in_place:
                self.download(node, to_host=to_host)
        status = Status(View(self._status, (self._status.size,), (1,)), tuple(self._origins))
        return Lowered(stages, status if self._origins else None)

    def share_resources(self, outer: "Lowering") -> None:
        """Of the lowering whose loop this one makes the body of."""
        self.weight_buffers, self._status, self._origins = outer.weight_buffers, outer._status, outer._origins

    def compute(self, node: Node) -> None:
        """Add the node's dispatches and give it a view, unless a later node's dispatch takes it in."""
        raise NotImplementedError

    def copy(self, source: View, target: View) -> None:
        """The shapes are equal."""
        raise NotImplementedError

    def write_update(self, node: Node, whole: View) -> None:
        """Put the second operand of an `update_slice` in its place."""
        raise NotImplementedError

    def upload(self, node: Node) -> View:
        """A view of an argument or of something that the host computed."""
        view = new_view(node.dtype, node.shape, space="mapped" if self.is_copied(node) else "input")
        self.stage.uploads.append((node, view))
        return view

    def download(self, node: Node, *, to_host: bool) -> None:
        self.download_into("mapped" if self.is_copied(node) else "output", node)

    def upload_across_bus(self, node: Node, *, stays_mapped: bool) -> View:
        """A copy crosses the bus once, however many kernels read it, but costs a barrier."""
        mapped = new_view(node.dtype, node.shape, space="mapped")
        self.stage.uploads.append((node, mapped))
        return mapped if stays_mapped else self.copy_of(mapped)

    def download_across_bus(self, node: Node, *, to_host: bool, shares_memory: bool) -> None:
        if not to_host or shares_memory:
            return self.download_into("mapped" if to_host else "output", node)
        mapped = new_view(node.dtype, node.shape, space="mapped")
        self.copy(self.dense(self.view(node)), mapped)
        self.stage.downloads.append((node, mapped))

    def download_into(self, space: MemorySpace, node: Node) -> None:
        view = self.view(node)
        # A result gets its memory when its stage begins, which is too late for a buffer that an earlier one writes.
        is_its_own = self._first_writers.get(view.buffer, self.stage) is self.stage and _fills_buffer(view)
        if view.buffer.space == "arena" and view.dtype == node.dtype and is_its_own:
            view.buffer.space = space
        else:
            view, source = new_view(node.dtype, node.shape, space=space), view
            self.copy(source, view)
        self.stage.downloads.append((node, view))

    def extend_in_place(self, node: Node) -> bool:
        """Instead of computing and downloading a result that the host does not read, append to an argument."""
        return False

    def is_copied(self, node: Node) -> bool:
        """Whether an argument or a result passes through a buffer that stays where it is."""
        return False

    def add(
        self, kernel: Any, reads: Sequence[View], write: View, label: str, shape: Shape | None = None, work: Dim = 0
    ) -> None:
        shape = write.shape if shape is None else shape
        self.note_written(write.buffer)
        self.stage.dispatches.append(Dispatch(kernel, tuple(reads), write, label, shape, work, self.origin))

    def note_written(self, buffer: Buffer) -> None:
        self._first_writers.setdefault(buffer, self.stage)

    def weights(self, node: Node, layout: Hashable = None) -> View:
        """A constant's elements in row-major order, or in a layout that only the back end knows."""
        if (node, layout) not in self.weight_buffers:
            self.weight_buffers[node, layout] = Buffer(node.dtype, int(node.size), "weight", node, layout)
        return View(self.weight_buffers[node, layout], node.shape, dense_strides(node.shape))

    def report(self, origin: str) -> View:
        """Where one kernel reports a fault."""
        self._origins.append(origin)
        self._status.size += STATUS_WORDS
        return View(self._status, (STATUS_WORDS,), (1,), self._status.size - STATUS_WORDS)

    def range_report(self) -> View:
        """Kernels that can only meet a value out of range share one."""
        self._range_report = self._range_report or self.report("")
        return self._range_report

    def view(self, node: Node) -> View:
        moves = []
        while node not in self.views and node.op in MOVEMENT and not (node.is_constant and node.op == "slice"):
            moves.append(node)
            (node,) = node.inputs
        if node not in self.views:
            self.views[node] = self.weights(node) if node.is_constant else self.upload(node)
        view = self.views[node]
        for move in reversed(moves):
            moved = view.moved(move) or (
                self.weights(move) if move.is_constant else self.reshapable(view, move).moved(move)
            )
            assert moved
            view = self.views[move] = moved
        return view

    def reshapable(self, view: View, reshape: Node) -> View:
        """A copy of a view that cannot take the new shape as it lies. An image keeps its channels last."""
        is_image = min(view.ndim, reshape.ndim) > 2 and same(view.strides[1], 1)
        keeps_channels = is_image and same_shape(view.shape[:2], reshape.shape[:2])
        return self.dense(view, channels_last(view.ndim) if keeps_channels else None)

    def output(self, node: Node, order: Order | None = None) -> View:
        """Where the node's result goes. A part of a concatenation may be written straight into it."""
        self.views[node] = self._slot_for(node, order) or new_view(self.storage(node), node.shape, order)
        return self.views[node]

    def _slot_for(self, node: Node, order: Order | None) -> View | None:
        stages, on_device = self.placement.stages, self.placement.on_device
        for whole in self.readers[node] if node not in self.kept else ():
            is_beside = whole.op == "concat" and whole in on_device and stages[whole] == stages[node]
            fits = is_beside and self.storage(whole) == self.storage(node)
            if fits and (slot := self.slot_in(whole, whole.inputs.index(node), order)):
                return slot
        return None

    def slot_in(self, concat: Node, position: int, order: Order | None) -> View | None:
        """Its place in the concatenation, if kernels can write a result of this order there."""
        return None

    def storage(self, node: Node) -> np.dtype:
        return node.dtype

    def dense(self, view: View, order: Order | None = None) -> View:
        """The view itself if it has this order and no gaps, or else a copy that does."""
        return view if view.is_dense(order) else self.copy_of(view, order)

    def copy_of(self, view: View, order: Order | None = None) -> View:
        copy = new_view(view.dtype, view.shape, order)
        self.copy(view, copy)
        return copy

    def concat(self, node: Node) -> None:
        parts = [self.view(part) for part in node.inputs]
        whole = self.views.get(node) or self.output(node, order_like(parts))
        for position, part in enumerate(parts):
            slot = part_of(node, whole, position)
            if slot.buffer is not part.buffer or not same(slot.offset, part.offset):
                self.copy(part, slot)

    def pad(self, node: Node) -> None:
        x, value = map(self.view, node.inputs)
        whole = self.output(node, x.order)
        self.copy(value.broadcast(whole.shape), whole)
        self.copy(x, whole.slice(tuple(before for before, _ in node.attrs["pads"]), (1,) * x.ndim, x.shape))

    def update_slice(self, node: Node) -> None:
        if result := self._overwritten.get(source := node.inputs[0]):
            self.views[source] = new_view(source.dtype, source.shape, space="input")
            self.stage.aliases.append(LoweredAlias("update", result, source, self.views[source]))
        x = self.view(source)
        if node in self._in_place or self._may_overwrite(node):
            self.views[node] = x
        else:
            self.copy(x, self.output(node, tuple(range(x.ndim)) if node in self.kept else x.order))
        self.write_update(node, self.views[node])

    def _may_overwrite(self, node: Node) -> bool:
        """Whether the first operand fills an arena buffer that nothing else reads, through any view.

        Earlier readers count too, since fusion may have put their dispatches off.
        """
        x, update = map(self.view, node.inputs[:2])
        if x.buffer.space != "arena" or x.buffer is update.buffer or x.dtype != self.storage(node):
            return False
        # A back end may hand out a reordered or converted copy again.
        root = unmoved(node.inputs[0])
        if root.op == "cast" or root not in self.views or self.views[root].buffer is not x.buffer:
            return False
        holders = {each for each, view in self.views.items() if view.buffer is x.buffer}
        readers = {reader for each in holders for reader in self.readers[each]}
        return readers - holders == {node} and holders.isdisjoint(self.kept) and _fills_buffer(x, x.order)


def _fills_buffer(view: View, order: Order | None = None) -> bool:
    return same(view.offset, 0) and agree(view.size, view.buffer.size) and view.is_dense(order)


def part_of(concat: Node, whole: View, position: int) -> View:
    axis = concat.attrs["axis"]
    start: Dim = sum(part.shape[axis] for part in concat.inputs[:position])
    return whole.slice_axis(axis, start, concat.inputs[position].shape[axis])


def order_like(views: Sequence[View]) -> Order:
    """The order of the view with the most distinct elements, so that a result is laid out like its main input."""

    def distinct_elements(view: View) -> int:
        return int(np.prod([hint(size) for size, stride in zip(view.shape, view.strides) if not same(stride, 0)]))

    return max(views, key=distinct_elements).order
