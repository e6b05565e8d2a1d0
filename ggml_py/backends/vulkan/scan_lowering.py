"""A scan as a loop of dispatches.

Its step is lowered once, on stand-in buffers for what moves. Those then become views with cursors.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ggml_py.backends.vulkan.fusion import MAX_LOADS, MAX_OPERATIONS
from ggml_py.backends.vulkan.lowering import GpuLowering
from ggml_py.compiler.barriers import with_fewest_barriers
from ggml_py.compiler.modes import Mode
from ggml_py.compiler.placement import Placement
from ggml_py.compiler.plan import Cursor, Dispatch, Loop
from ggml_py.compiler.target import PlacedGraph
from ggml_py.compiler.views import Buffer, View, dense_strides, new_view
from ggml_py.ir import ops, scans
from ggml_py.ir.node import Node
from ggml_py.ir.primitives import MOVEMENT, PRIMITIVES
from ggml_py.ir.sizes import Dim, divides, round_up

_ALIGNMENT = 8  # elements: kernels count on it at the start of a buffer


# The same nodes serve each lowering, since the choice of a kernel that spills is remembered by its node.
_steps: WeakKeyDictionary[Node, tuple[scans.Step, list[Node]]] = WeakKeyDictionary()


def _step_of(node: Node) -> tuple[scans.Step, list[Node]]:
    """And what stands for its invariants. No rule can look through those into the graph outside."""
    if node not in _steps:
        invariants = scans.operands_of(node)[2]
        stand_ins = [each if each.is_constant else scans.placeholder(each.shape, each.dtype) for each in invariants]
        _steps[node] = scans.step_of(node, stand_ins), stand_ins
    return _steps[node]


def why_on_host(node: Node, declines: Callable[[Node], str | None]) -> str | None:
    own, _ = (step := _step_of(node)[0]).parts()
    if any(size == 0 for each in (*node.inputs, *own) for size in each.shape):
        return "it has an empty operand"
    for each in (*step.carry, *step.rows, *step.ys, *own):
        if PRIMITIVES[each.op].kind == "host" or each.op == "scan":
            return f"its step has a {each.op} node"
        if reason := declines(each):
            return reason
    return None


class _Moving(NamedTuple):
    buffer: Buffer
    first: Dim  # the offset on the first step
    cursor: Cursor


class _Rows:
    """Room for so many arrays of one kind."""

    def __init__(self, count: Dim, like: Node) -> None:
        self._shape, self.stride = like.shape, round_up(like.size, _ALIGNMENT)
        self.buffer = Buffer(like.dtype, count * self.stride)

    def row(self, at: Dim) -> View:
        return View(self.buffer, self._shape, dense_strides(self._shape), at * self.stride)

    def rows(self, first: int, count: Dim) -> View:
        whole = View(self.buffer, (first + count, *self._shape), (self.stride, *dense_strides(self._shape)))
        return whole.slice_axis(0, first, count)


class _Body:
    def __init__(self, on: GpuLowering, node: Node) -> None:
        self._on, self._count = on, scans.length_of(node)
        self._moving: dict[Buffer, _Moving] = {}
        self._targets: list[tuple[Node, View]] = []  # the step's results
        first, xs, invariants = scans.operands_of(node)
        step, stand_ins = _step_of(node)
        self._step = step
        self._given = {new: on.view(old) for new, old in zip(stand_ins, invariants) if new is not old}
        self._given |= {row: self._row_of(on.view(x), row) for row, x in zip(step.rows, xs)}
        self._stacks: dict[Node, View] = {}
        last = [self._carried(*each) for each in zip(first, step.carry, step.after)]
        self.results = [*last, *map(self._stacked, step.ys)]
        self._is_fused = node not in on.graph.unfused

    def _stand_in(self, like: Node, rows: _Rows, first: int, cursor: Cursor) -> View:
        view = new_view(like.dtype, like.shape)
        self._moving[view.buffer] = _Moving(rows.buffer, first * rows.stride, cursor)
        self._on.note_written(rows.buffer)
        return view

    def _row_of(self, x: View, like: Node) -> View:
        if not divides(_ALIGNMENT, x.strides[0]):
            self._on.copy(x, x := _Rows(self._count, like).rows(0, self._count))
        row = View(Buffer(x.dtype, x.buffer.size), x.shape[1:], x.strides[1:], x.offset)
        self._moving[row.buffer] = _Moving(x.buffer, 0, Cursor(x.strides[0]))
        return row

    def _carried(self, first: Node, before: Node, after: Node) -> View:
        """The last value. One that is stacked anyway is read from its stack; any other alternates between two rows."""
        is_stacked = after in self._step.ys and after not in self._stacks
        rows = _Rows(self._count + 1 if is_stacked else 2, first)
        self._on.copy(self._on.view(first), rows.row(0))
        self._given[before] = self._stand_in(before, rows, 0, Cursor(rows.stride, not is_stacked))
        cursor = Cursor(rows.stride) if is_stacked else Cursor(-rows.stride, alternates=True)
        self._targets.append((after, self._stand_in(after, rows, 1, cursor)))
        if is_stacked:
            self._stacks[after] = rows.rows(1, self._count)
        return rows.row(self._count if is_stacked else self._count % 2)

    def _stacked(self, y: Node) -> View:
        if y not in self._stacks:
            rows = _Rows(self._count, y)
            self._targets.append((y, self._stand_in(y, rows, 0, Cursor(rows.stride))))
            self._stacks[y] = rows.rows(0, self._count)
        return self._stacks[y]

    def _lowered(self) -> list[Dispatch]:
        own, _ = self._step.parts()
        nodes, results = [*self._given, *own], {node for node, _ in self._targets}
        placement, unfused = Placement(nodes, lambda _: None, (), ()), results if self._is_fused else set(nodes)
        mode = max(self._on.graph.mode, Mode.FULL)
        inner = self._on.for_body(
            PlacedGraph(mode, nodes, placement, set(), set(), {*results, *self._given}, set(), unfused, {})
        )
        inner.views |= self._given
        inner.places = {node: view for node, view in self._targets if node in own and node.op not in MOVEMENT}
        if self._is_fused:
            _recompute(inner, results)
        for node in (each for each in own if each.op not in MOVEMENT):
            inner.origin = node.origin
            (inner.update_slice if node.op == "update_slice" else inner.compute)(node)
        for node, target in self._targets:
            if (view := inner.view(node)).buffer is not target.buffer:
                inner.copy(view, target)
        return list(with_fewest_barriers(inner.stage.dispatches))

    def loop(self) -> tuple[Loop, list[View]]:
        """And the memory that outlives a step."""
        body: list[Dispatch] = []
        cursors = []
        for dispatch in self._lowered():
            (write, *reads), own = zip(*map(self._placed, (dispatch.write, *dispatch.reads)))
            body.append(dispatch._replace(write=write, reads=tuple(reads), barrier=dispatch.barrier or not body))
            cursors.append(own)
        buffers = [each.buffer for each in self._moving.values()]
        buffers += [each.buffer for each in self._given.values() if each.buffer not in self._moving]
        return Loop(self._count, tuple(body), tuple(cursors)), [View(each, (each.size,), (1,)) for each in buffers]

    def _placed(self, span: View) -> tuple[View, Cursor]:
        if not (moving := self._moving.get(span.buffer)):
            return span, Cursor()
        return span._replace(buffer=moving.buffer, offset=span.offset + moving.first), moving.cursor


def _recompute(inner: GpuLowering, results: Collection[Node]) -> None:
    """An elementwise result that reads another works that out again, as an LSTM's output does its cell, and need not
    wait for it."""
    for group in (inner.groups[node] for node in sorted(results, key=lambda node: node.number) if node in inner.groups):
        for source in sorted(group.loads.intersection(results), key=lambda node: node.number):
            other = inner.groups.get(source)
            if not other or group.root or other.root or not ops.same_shape(source.shape, group.last.shape):
                continue
            loads, epilogue = group.loads - {source} | other.loads, other.epilogue + group.epilogue
            is_apart = not any(each in other.epilogue for each in group.epilogue)
            if len(loads) <= MAX_LOADS and len(epilogue) <= MAX_OPERATIONS and is_apart and loads.isdisjoint(results):
                group.loads, group.epilogue = loads, epilogue


def scan(on: GpuLowering, node: Node) -> None:
    body = _Body(on, node)
    loop, (write, *reads) = body.loop()
    on.add(loop, reads, write, f"loop of {len(loop.body)} kernels", (loop.steps,))
    on.scan_results[node] = body.results


def scan_result(on: GpuLowering, node: Node) -> None:
    on.views[node] = on.scan_results[node.inputs[0]][node.attrs["position"]]


RULES = (scan, scan_result)
