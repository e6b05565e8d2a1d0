"""From nodes to steps: the part that every target shares."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ggml_py.backends.weights import Weights
from ggml_py.compiler.plan import Plan
from ggml_py.compiler.steps import Stage, Step
from ggml_py.compiler.views import MemorySpace, Order, View, new_view
from ggml_py.ir.node import Node
from ggml_py.ir.reference import MOVEMENT
from ggml_py.ir.sizes import Dim, agree, hint, same


class Faults:
    """What a device could not raise by itself, looked at after it has run."""

    def check(self) -> bool:
        """Raises for bad values. False if the arithmetic could not carry one."""
        return True


class Lowering:
    """Walks the device's nodes in order. Each gets a view, and those that compute get steps."""

    def __init__(self, weights: Weights, plan: Plan) -> None:
        self.weights, self.nodes, self.placement, self.kept = weights, plan.nodes, plan.placement, plan.kept
        self.views: dict[Node, View] = {}
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        for node in plan.nodes:
            for source in dict.fromkeys(node.inputs):
                self.readers[source].append(node)
        self.stage = Stage()
        self.origin = ""

    def compute(self, node: Node) -> None:
        """Add the node's steps and give it a view, unless a later node's step takes it in."""
        raise NotImplementedError

    def copy(self, source: View, target: View) -> None:
        """The shapes are equal."""
        raise NotImplementedError

    def upload(self, node: Node) -> View:
        """A view of an argument or of something that the host computed."""
        view = new_view(node.dtype, node.shape, space="mapped" if self.is_copied(node) else "input")
        self.stage.uploads.append((node, view))
        return view

    def download(self, node: Node, *, to_host: bool) -> None:
        view = self.view(node)
        fills_buffer = same(view.offset, 0) and agree(view.size, view.buffer.size) and view.is_dense()
        space: MemorySpace = "mapped" if self.is_copied(node) else "output"
        if view.buffer.space == "arena" and view.dtype == node.dtype and fills_buffer:
            view.buffer.space = space
        else:
            view, source = new_view(node.dtype, node.shape, space=space), view
            self.copy(source, view)
        self.stage.downloads.append((node, view))

    def grow(self, node: Node) -> bool:
        """Instead of computing and downloading a result that the host does not read, append to an argument."""
        return False

    def is_copied(self, node: Node) -> bool:
        """Whether an argument or a result passes through a buffer that stays where it is."""
        return False

    def faults(self) -> Faults:
        return Faults()

    def add(self, step: Step) -> None:
        step.origin = self.origin
        self.stage.steps.append(step)

    def view(self, node: Node) -> View:
        moves = []
        while node not in self.views and node.op in MOVEMENT and not (node.is_constant and node.op == "slice"):
            moves.append(node)
            (node,) = node.inputs
        if node not in self.views:
            self.views[node] = self.weights.dense(node) if node.is_constant else self.upload(node)
        view = self.views[node]
        for move in reversed(moves):
            moved = view.moved(move) or (
                self.weights.dense(move) if move.is_constant else self.reshapable(view, move).moved(move)
            )
            assert moved
            view = self.views[move] = moved
        return view

    def reshapable(self, view: View, reshape: Node) -> View:
        """A copy of a view that cannot take the new shape as it lies."""
        return self.dense(view)

    def output(self, node: Node, order: Order | None = None) -> View:
        self.views[node] = new_view(self.storage(node), node.shape, order)
        return self.views[node]

    def storage(self, node: Node) -> np.dtype:
        return node.dtype

    def dense(self, view: View, order: Order | None = None) -> View:
        """The view itself if it has this order and no gaps, or else a copy that does."""
        if view.is_dense(order):
            return view
        copy = new_view(view.dtype, view.shape, order)
        self.copy(view, copy)
        return copy

    def concat(self, node: Node) -> None:
        parts = [self.view(part) for part in node.inputs]
        whole = self.views.get(node) or self.output(node, order_like(parts))
        for position, part in enumerate(parts):
            slot = slot_in(node, whole, position)
            if slot.buffer is not part.buffer or not same(slot.offset, part.offset):
                self.copy(part, slot)

    def pad(self, node: Node) -> None:
        x, value = map(self.view, node.inputs)
        whole = self.output(node, x.order)
        self.copy(value.broadcast(whole.shape), whole)
        self.copy(x, whole.slice(tuple(before for before, _ in node.attrs["pads"]), (1,) * x.ndim, x.shape))


def slot_in(concat: Node, whole: View, position: int) -> View:
    axis = concat.attrs["axis"]
    start: Dim = sum(part.shape[axis] for part in concat.inputs[:position])
    return whole.slice_axis(axis, start, concat.inputs[position].shape[axis])


def order_like(views: Sequence[View]) -> Order:
    """The order of the view with the most distinct elements, so that a result is laid out like its main input."""

    def distinct_elements(view: View) -> int:
        return int(np.prod([hint(size) for size, stride in zip(view.shape, view.strides) if not same(stride, 0)]))

    return max(views, key=distinct_elements).order
