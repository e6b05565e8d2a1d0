"""Each fused group of nodes as a kernel."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from ggml_py.plan.gpu import attention, pointwise, products, teams
from ggml_py.plan.gpu.device import Gpu
from ggml_py.plan.gpu.faults import GpuFaults
from ggml_py.plan.gpu.formula import Formula, Term
from ggml_py.plan.gpu.functions import DIVISIONS
from ggml_py.plan.gpu.fusion import Group, fuse
from ggml_py.plan.gpu.kernel import THREADS
from ggml_py.plan.gpu.launches import launch
from ggml_py.plan.gpu.rules import flash_blocks
from ggml_py.plan.gpu.storage import FLOAT16
from ggml_py.plan.gpu.tiles import Matrix, Patches, Source
from ggml_py.plan.gpu.tilings import MOST_THIN_ROWS, arithmetic_for, choose_tiling
from ggml_py.plan.lowering import Lowering, order_like, slot_in
from ggml_py.plan.placement import Placement
from ggml_py.plan.simplify import FLOAT32
from ggml_py.plan.target import Arithmetic
from ggml_py.plan.views import Order, View, channels_last, new_view
from ggml_py.plan.weights import Weights
from ggml_py.trace import ops
from ggml_py.trace.meaning import MOVEMENT
from ggml_py.trace.node import Node
from ggml_py.trace.sizes import Dim, ceil_div, divides, product, same

LARGEST_SEARCH = 1 << 24  # comparisons that a scatter may spend to apply repeated indices in order
_SMALLEST_TILED = 1 << 14  # multiply-adds


class GpuLowering(Lowering):
    def __init__(
        self, gpu: Gpu, weights: Weights, nodes: Sequence[Node], placement: Placement, kept: Collection[Node],
        arithmetic: Arithmetic,
    ) -> None:
        super().__init__(weights, nodes, placement, kept)
        self.gpu, self.limits, self.arithmetic = gpu, gpu.limits, arithmetic
        self._faults = GpuFaults(gpu)
        self._groups = fuse(nodes, self.readers, kept, placement.on_device.__contains__)
        self._halved = self._product_operands() if arithmetic == "half" else set()
        self._group: Group | None = None

    def _product_operands(self) -> set[Node]:
        """The nodes worth keeping in 16 bits: a product would round them anyway, and nobody outside sees them."""
        feeds, seen = set(), set(self.kept)
        for node in reversed(self.nodes):
            for reader in self.readers[node]:
                passes_on = reader.op in (*MOVEMENT, "concat", "pad", "pool")
                if (reader.op in ("matmul", "conv", "attention") and node in reader.inputs[:3]) or (passes_on and reader in feeds):
                    feeds.add(node)
                if passes_on and reader in seen:
                    seen.add(node)
        return {node for node in feeds - seen if node.dtype == FLOAT32}

    def storage(self, node: Node) -> np.dtype:
        return FLOAT16 if node in self._halved else node.dtype

    def faults(self) -> GpuFaults:
        self._faults.allocate()
        return self._faults

    def upload(self, node: Node) -> View:
        if node in self.placement.on_device:
            return super().upload(node)
        mapped, view = new_view(node.dtype, node.shape, home="mapped"), new_view(node.dtype, node.shape)
        self.stage.uploads.append((node, mapped))
        self.copy(mapped, view)  # the bus is crossed once, however many kernels read it
        return view

    def download(self, node: Node, *, to_host: bool) -> None:
        if not to_host:
            return super().download(node, to_host=False)
        mapped = new_view(node.dtype, node.shape, home="mapped")
        self.copy(self.dense(self.view(node)), mapped)
        self.stage.downloads.append((node, mapped))

    def output(self, node: Node, order: Order | None = None) -> View:
        """A part of a concatenation is written straight into it."""
        order = order or self._order_for_readers(node)
        whole = next((each for each in self.readers[node] if each.op == "concat" and each in self.placement.on_device), None)
        if whole is None or node in self.kept or self.storage(whole) != self.storage(node):
            return super().output(node, order)
        self.views[node] = slot_in(whole, self.views.get(whole) or self.output(whole, order), whole.inputs.index(node))
        return self.views[node]

    def _order_for_readers(self, node: Node) -> Order | None:
        """Where rows are about to be shuffled, as attention's heads are, they may as well be written so."""
        if len(readers := self.readers[node]) == 1 and readers[0].op == "transpose":
            axes = readers[0].attrs["axes"]
            return axes if axes[-1] == node.ndim - 1 else None
        return None

    def compute(self, node: Node) -> None:
        self._group = group = self._groups.get(node)
        if group is None:
            getattr(self, node.op)(node)
        elif group.last is node and group.root:
            self.origin = group.root.origin
            getattr(self, group.root.op)(group.root)
        elif group.last is node:
            loads = [self.view(each).broadcast(node.shape) for each in sorted(group.loads, key=lambda each: each.number)]
            self.pointwise(self.formula(order_like(loads) if loads else None))

    def formula(self, order: Order | None = None) -> Formula:
        """The current group's elementwise nodes, and the place for its result."""
        assert self._group
        group, terms = self._group, {}
        for node in reversed(group.nodes):
            for source in node.inputs if node is not group.root else ():
                if source in group.loads:
                    terms.setdefault(source, Term("load", source.dtype, detail=self.view(source).broadcast(node.shape)))
                elif source not in terms:
                    terms[source] = Term("number", source.dtype, detail=source.value.tobytes())  # type: ignore[union-attr]
            inputs = () if node is group.root else tuple(map(list(terms).index, node.inputs))
            terms[node] = Term(node.op if inputs else "root", node.dtype, inputs, node.attrs.get("size") if inputs else None)
        return Formula(tuple(terms.values()), self.output(group.last, order))

    def launch(
        self, generator: Callable[..., None], first: Formula | View, groups: Dim, *arguments: Any,
        narrow: bool = False, uses_matrices: bool = False, what: str = "",
    ) -> None:
        """A `narrow` kernel may meet a value that its arithmetic cannot carry."""
        out, names, status = first, [what or generator.__name__], None
        if isinstance(first, Formula):
            out = first.out
            names += [term.op for term in first.terms if term.inputs]
            if self._group and first.can_raise:
                status = self._faults.status(next(each.origin for each in self._group.nodes if each.op in ("check_index", *DIVISIONS)))
            narrow |= first.narrows
        status = status or (self._faults.status(None) if narrow else None)
        assert isinstance(out, View)
        what = " + ".join(name for name in names if name != "pointwise") or "copy"
        self.add(launch(self.gpu, what, out, groups, generator, (first, *arguments), status, uses_matrices))

    def pointwise(
        self, formula: Formula, root: Callable[..., Any] | None = None, *operands: Any,
        lane_axes: Collection[int] | None = None, narrow: bool = False,
    ) -> None:
        """`lane_axes` are those along which the root can give several results at once."""
        if root is None:
            formula = formula.merged()
        out = formula.out
        order = tuple(axis for axis in out.order if not same(out.shape[axis], 1))
        lanes = formula.lanes(order[-1]) if order and (lane_axes is None or order[-1] in lane_axes) else 1
        self.launch(pointwise.pointwise, formula, ceil_div(out.size, THREADS * lanes), order, lanes, root, *operands,
                    what=root.__name__ if root else "", narrow=narrow)

    def copy(self, source: View, target: View) -> None:
        self.pointwise(Formula.copying(source, target))

    def iota(self, node: Node) -> None:
        self.pointwise(self.formula(), pointwise.iota)

    def take(self, node: Node) -> None:
        (x, indices), axis = map(self.view, node.inputs), node.attrs["axis"]
        before, after = x.strides[:axis], x.strides[axis + 1:]
        table = x._replace(shape=node.shape, strides=(*before, *[0] * indices.ndim, *after))
        indices = indices._replace(shape=node.shape, strides=(*[0] * axis, *indices.strides, *[0] * len(after)))
        self.pointwise(self.formula(x.order if x.ndim == node.ndim else None), pointwise.take, table, indices, x.strides[axis])

    def pad(self, node: Node) -> None:
        (x, value), pads = map(self.view, node.inputs), node.attrs["pads"]
        whole = [axis for axis, padded in enumerate(pointwise.is_padded(pads)) if not padded]
        self.pointwise(self.formula(x.order), pointwise.pad, x, value, pads, lane_axes=whole)

    def pool(self, node: Node) -> None:
        x = self.view(node.inputs[0])
        windows = pointwise.Windows(*(node.attrs[name] for name in pointwise.Windows._fields))
        self.pointwise(self.formula(x.order), pointwise.pool, x, node.attrs["kind"], windows, lane_axes=(0, 1))

    def scatter(self, node: Node) -> None:
        x, indices, updates = map(self.view, node.inputs)
        out = self.output(node)
        if node.size * indices.size <= LARGEST_SEARCH:
            self.pointwise(Formula.storing(out, node.dtype), pointwise.scatter_by_search, x, indices, updates,
                           node.attrs["kind"], lane_axes=())
        else:
            self.copy(x, out)
            self.launch(pointwise.scatter_rows, out, ceil_div(updates.size, THREADS), indices, updates)

    def cumsum(self, node: Node) -> None:
        x, axis = self.view(node.inputs[0]), node.attrs["axis"]
        order = (*(each for each in x.order if each != axis), axis)
        out = self.output(node, x.order).transpose(order)
        self.launch(pointwise.cumsum, out, ceil_div(product(out.shape[:-1]), THREADS), x.transpose(order))

    def argsort(self, node: Node) -> None:
        x = self.view(node.inputs[0])
        self.launch(pointwise.argsort, self.output(node), ceil_div(x.size, THREADS), x, node.attrs["descending"])

    def reduce(self, node: Node) -> None:
        x, kind = self.view(node.inputs[0]), node.attrs["kind"]
        plan = teams.Teams.choose([x], node.attrs["axes"], self.limits)
        generator = teams.find if kind.startswith("arg") else teams.reduce
        self.launch(generator, self.formula(x.order), plan.groups(x), plan, kind, x, what=kind)

    def softmax(self, node: Node) -> None:
        self._along_rows(teams.softmax, node)

    def normalize(self, node: Node) -> None:
        self._along_rows(teams.normalize, node, node.attrs["epsilon"], node.attrs["centre"])

    def _along_rows(self, generator: Callable[..., None], node: Node, *settings: Any) -> None:
        x = self.view(node.inputs[0])
        plan = teams.Teams.choose([x], [x.ndim - 1], self.limits)
        self.launch(generator, self.formula(x.order), plan.groups(x), plan, x, *settings)

    def _packed(self, weights: Node) -> View:
        """A product's operand in exactly this node's layout."""
        if not weights.is_constant:
            return self.view(weights)
        halved = self.arithmetic == "half" and weights.dtype == FLOAT32
        return self.weights.dense(ops.cast(weights, FLOAT16) if halved else weights)

    def matmul(self, node: Node) -> None:
        a = self.view(node.inputs[0])
        b = self._packed(ops.swap_last_axes(node.inputs[1])) if node.inputs[1].is_constant else self.view(node.inputs[1]).swap_last_axes()
        a, b = (each.broadcast((*node.shape[:-2], *each.shape[-2:])) for each in (a, b))
        rank = node.ndim - 2
        while rank and same(b.strides[rank - 1], 0):  # batches that share `b` are more rows
            rank -= 1
        if product(node.shape[rank:-1]) <= MOST_THIN_ROWS or node.size * a.shape[-1] < _SMALLEST_TILED:
            return self._thin_product(node, a, b)
        b = b._replace(shape=b.shape[:rank] + b.shape[-2:], strides=b.strides[:rank] + b.strides[-2:])
        axes = products.Axes((), tuple(range(rank)), tuple(range(rank, node.ndim - 1)), (node.ndim - 1,))
        self._multiply(node, self.formula(), axes, Matrix(a, rank), Matrix(b, rank))

    def _thin_product(self, node: Node, a: View, b: View) -> None:
        shape = (*node.shape, a.shape[-1])
        a = a._replace(shape=shape, strides=(*a.strides[:-1], 0, a.strides[-1]))
        b = b._replace(shape=shape, strides=(*b.strides[:-2], 0, *b.strides[-2:]))
        plan = teams.Teams.choose([a, b], [node.ndim], self.limits)
        self.launch(teams.reduce, self.formula(), plan.groups(a), plan, "sum", a, b, what="thin matmul",
                    narrow=FLOAT16 in (a.dtype, b.dtype))

    def attention(self, node: Node) -> None:
        blocks, batch = flash_blocks(node, self.arithmetic, self.limits), node.shape[:-2]
        assert blocks
        q, k, v = (view.broadcast((*batch, view.shape[-2], int(view.shape[-1]))) for view in map(self.view, node.inputs[:3]))
        masks = [self.view(mask).broadcast((*node.shape[:-1], k.shape[-2])) for mask in node.inputs[3:]]
        self.launch(attention.attend, self.formula(), product(batch) * ceil_div(node.shape[-2], blocks.queries), blocks,
                    q, k, v, next(iter(masks), None), node.attrs["scale"], node.attrs["zero_nan"],
                    narrow=True, uses_matrices=True, what=f"attention {blocks.arithmetic}")

    def conv(self, node: Node) -> None:
        x, w = node.inputs
        groups, (filters, channels, *window) = node.attrs["groups"], map(int, w.shape)
        windows = pointwise.Windows(tuple(window), *(node.attrs[name] for name in pointwise.Windows._fields[1:]))
        last, signal = channels_last(node.ndim), self.view(x)
        if divides(4, x.shape[1]) and not same(signal.strides[1], 1):
            signal, scattered = new_view(self.storage(x), x.shape, last), signal
            self.copy(scattered, signal)
        if filters // groups < 4:
            taps = ops.reshape(ops.transpose(w, (*last[1:], 0)), (product(window), channels, filters))
            depthwise = filters == groups and channels == 1
            weights = self.weights.dense(taps) if w.is_constant else self.view(taps)
            return self.pointwise(self.formula(last), pointwise.thin_conv, signal, weights, groups, windows,
                                  lane_axes=(1,) if depthwise else ())
        weights = self._packed(ops.reshape(ops.transpose(w, last), (groups, filters // groups, product(window) * channels)))
        patches = Patches(_grouped(signal, groups).transpose((1, 0, *range(3, node.ndim + 1), 2)), windows, node.shape[2:])
        axes = products.Axes((), (1,), (0, *range(3, node.ndim + 1)), (2,))
        self._multiply(node, self.formula(last).viewed(lambda view: _grouped(view, groups)), axes, patches, Matrix(weights, 1))

    def _multiply(self, node: Node, formula: Formula, axes: products.Axes, a: Source, b: Source) -> None:
        out = formula.out
        batch = product(out.shape[axis] for axis in axes.batch)
        arithmetic = arithmetic_for(self.arithmetic, self.limits, out.size * a.depth) if node.dtype == FLOAT32 else "plain"
        tiling = choose_tiling(arithmetic, self.limits, batch, a.rows, b.rows, a.depth)
        first = formula
        if tiling.parts > 1:
            parts = new_view(node.dtype, (tiling.parts, *out.shape), (0, *(axis + 1 for axis in out.order)))
            first, axes = Formula.storing(parts, node.dtype), products.Axes((0,), *(tuple(axis + 1 for axis in each) for each in axes[1:]))
        self.launch(products.multiply, first, tiling.groups(batch, a.rows, b.rows), axes, tiling, a, b,
                    narrow=products.is_narrow(arithmetic, a, b), uses_matrices=arithmetic != "plain",
                    what=f"{node.op} {arithmetic} {tiling.rows}x{tiling.columns}")
        if tiling.parts > 1:
            self.pointwise(formula, pointwise.combine_parts, parts, "sum")


def _grouped(view: View, groups: int) -> View:
    """[batch, channels, ...] as [batch, groups, channels of a group, ...]."""
    stride, each = view.strides[1], view.shape[1] // groups
    return view._replace(shape=(view.shape[0], groups, each, *view.shape[2:]),
                         strides=(view.strides[0], stride * each if groups > 1 else 0, stride, *view.strides[2:]))
