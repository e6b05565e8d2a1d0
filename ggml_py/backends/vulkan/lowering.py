"""What all kernels share: where results go and in which type, the fused epilogue, and the launch."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np

from ggml_py.backends.vulkan import pointwise
from ggml_py.backends.vulkan.appending import appending_concats, corner_for
from ggml_py.backends.vulkan.arithmetic import ON_MATRICES, Arithmetic, arithmetic_in
from ggml_py.backends.vulkan.decoding_steps import DecodingSteps
from ggml_py.backends.vulkan.epilogue import Epilogue, Term
from ggml_py.backends.vulkan.functions import DIVISIONS
from ggml_py.backends.vulkan.fusion import FUSION_RULES
from ggml_py.backends.vulkan.half_storage import after_rounding, reached_from, rounded_already, rounded_anyway
from ggml_py.backends.vulkan.kernel import THREADS, Limits
from ggml_py.backends.vulkan.passes import flash_tilings, has_float16_keys
from ggml_py.backends.vulkan.prologues import is_bias_for, is_norm_for_matvecs, is_scaling_for_conv, nodes_of
from ggml_py.backends.vulkan.registers import Chooser
from ggml_py.backends.vulkan.shaders import shader_for
from ggml_py.backends.vulkan.storage import FLOAT16
from ggml_py.backends.vulkan.thin_attention import Parts
from ggml_py.backends.vulkan.tuning import Candidate, Choice
from ggml_py.compiler.costs import multiply_adds
from ggml_py.compiler.fusion import Group, Operation, fuse
from ggml_py.compiler.lowering import Lowering, order_like, part_of
from ggml_py.compiler.simplify import was_float16
from ggml_py.compiler.target import PlacedGraph
from ggml_py.compiler.views import Order, View, channels_last
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import Dim, Shape, ceil_div, divides, same


class GpuLowering(Lowering):
    group: Group[Operation]  # the one that is being lowered

    def __init__(
        self,
        graph: PlacedGraph,
        limits: Limits,
        rules: Iterable[Callable[..., None]],
        prefetch: Callable[[str, bytes], object],
        chooser: Chooser,
    ) -> None:
        """`rules` are functions of a lowering and a node, each named after its primitive.

        `prefetch` hears of each shader as soon as it is written, so that a driver can start on it.
        """
        super().__init__(graph)
        self.limits, self.arithmetic, self._prefetch = limits, arithmetic_in(graph.mode), prefetch
        self._chooser = chooser
        self._choice: Choice | None = None  # of the current group
        self.multiply_adds: Dim = 0  # of the current group's root, until its first kernel has them
        self._rules = {rule.__name__: rule for rule in rules}
        self.groups = fuse(graph, self.readers, FUSION_RULES)
        self._inexact = after_rounding(graph, self._rounds)
        self._half_precision = rounded_anyway(graph, self.readers, self._rounds)
        self._half_precision |= (narrowed := rounded_already(graph, self.readers, self._inexact))
        self._after_narrowing = reached_from(narrowed, graph)
        self._destination: Epilogue | None = None  # of the current group's result, where that is given
        self.unmerged: dict[Node, Parts] = {}  # what only matrix-vector products read
        self.places: dict[Node, View] = {}  # dense ones, for results that must go there
        self.scan_results: dict[Node, list[View]] = {}
        self._appending = appending_concats(graph)
        self.decoding = DecodingSteps(graph, self.readers, self.groups, {*self._in_place, *self._appending})

    def for_body(self, graph: PlacedGraph) -> "GpuLowering":
        inner = GpuLowering(graph, self.limits, self._rules.values(), self._prefetch, self._chooser)
        inner.share_resources(self)
        return inner

    def arithmetic_of(self, node: Node) -> Arithmetic:
        """For a matmul, a convolution or attention."""
        if node.dtype != FLOAT32 or self.arithmetic == "plain":
            return "plain"
        if (node.inputs[1].is_constant and was_float16(node.inputs[1])) or has_float16_keys(node):
            return "half"
        return "split" if node in self.graph.wide else self.arithmetic

    def _rounds(self, layer: Node) -> bool:
        return self.arithmetic_of(layer) == "half"

    def is_watched(self, node: Node) -> bool:
        """Whether its kernel must report an operand so large that the rounding before it would show."""
        return node in self.graph.watched and node in self._inexact

    def was_rounded(self, node: Node) -> bool:
        """Whether "fast" has rounded it, or something that it was made from."""
        return self.arithmetic == "half" and (node in self._inexact or self.view(node).dtype != node.dtype)

    def storage(self, node: Node) -> np.dtype:
        return FLOAT16 if node in self._half_precision else node.dtype

    def extend_in_place(self, node: Node) -> bool:
        if (appends := self._appending.get(node) is node) and node in self.decoding.unwritten:
            self.output(node)
        elif appends:
            self.concat(node)
        return appends

    def upload(self, node: Node) -> View:
        if node in self._appending:
            return corner_for(self, node, self._appending[node])
        if node in self.placement.on_device:
            return super().upload(node)
        is_one_index = same(node.size, 1) and all(each.op == "take" for each in self.readers[node])
        return self.upload_across_bus(node, stays_mapped=self.limits.shares_memory or is_one_index)

    def download(self, node: Node, *, to_host: bool) -> None:
        self.download_across_bus(node, to_host=to_host, shares_memory=self.limits.shares_memory)

    def output(self, node: Node, order: Order | None = None) -> View:
        if node in self._appending:
            return corner_for(self, node, node)
        if node in self.places:
            return self.views.setdefault(node, self.places[node])
        return super().output(node, self._order_for_readers(node) if order is None or node.op == "pad" else order)

    def slot_in(self, concat: Node, position: int, order: Order | None) -> View:
        return part_of(concat, self.views.get(concat) or self.output(concat, order), position)

    def reshapable(self, view: View, reshape: Node) -> View:
        """An enlarged image is repeated straight into its concatenation."""
        is_image = reshape.ndim > 2 and same(view.strides[1], 1) and view.dtype == self.storage(reshape)
        slot = self._slot_for(reshape, channels_last(reshape.ndim)) if is_image else None
        if slot and (target := slot.reshape(view.shape)):
            self.copy(view, target)
            return target
        return super().reshapable(view, reshape)

    def _order_for_readers(self, node: Node) -> Order | None:
        """Convolutions want channels last. Rows about to be shuffled, as attention's heads are, are written so."""
        if any(
            each.op == "conv" and each.inputs[0] is node and divides(4, node.shape[1]) for each in self.readers[node]
        ):
            return channels_last(node.ndim)
        if len(readers := self.readers[node]) == 1 and readers[0].op == "transpose":
            axes = readers[0].attrs["axes"]
            return axes if axes[-1] == node.ndim - 1 else None
        return None

    def compute(self, node: Node) -> None:
        is_left_to_reader = (
            node in self.decoding.uncomputed or self._is_written_in_place(node) or self.prologue_of(node)
        )
        if node in self.groups and not is_left_to_reader:
            self._lower_group(self.groups[node])

    def _is_written_in_place(self, node: Node) -> bool:
        """Whether its kernel waits for the update that reads it, to write straight into the argument."""
        group, readers = self.groups.get(node), self.readers[node]
        if not group or (group.root and group.root.op != "rotary") or node in self.graph.unfused or len(readers) != 1:
            return False
        is_update = readers[0] in self._in_place and readers[0].inputs[1] is node
        return is_update and readers[0].inputs.count(node) == 1 and readers[0] not in self.decoding.unwritten

    def prologue_of(self, node: Node) -> Group[Operation] | None:
        """Its group, if the kernels that read it compute it."""
        group, readers, stages = self.groups.get(node), self.readers[node], self.placement.stages
        if not group or node in self.graph.unfused or any(map(self.is_watched, nodes_of(group))):
            return None
        if is_norm_for_matvecs(group, readers):
            x = group.root and group.root.inputs[0]
            return None if x in self._half_precision or x in self._after_narrowing else group
        is_beside = all(stages[each] == stages[node] for each in readers)
        return group if is_beside and (is_scaling_for_conv(group, readers) or self._is_bias(group)) else None

    def _is_bias(self, group: Group[Operation]) -> bool:
        node = group.last
        if len(self.readers[node]) == 1 and (move := self.readers[node][0]).op == "reshape":
            node = move
        if len(self.readers[node]) != 1 or node in self.graph.unfused:
            return False
        (reader,), stages = self.readers[node], self.placement.stages
        if reader.op != "attention" or reader.inputs[3:] != (node,) or node in reader.inputs[:3]:
            return False
        is_beside = stages[reader] == stages[group.last]
        return (
            is_beside
            and is_bias_for(group, reader)
            and bool(flash_tilings(reader, self.arithmetic_of(reader), self.limits))
        )

    def _lower_group(self, group: Group[Operation]) -> None:
        self.group, node = group, group.last
        if group.root:
            self.origin = group.root.origin
            self.multiply_adds = _steps_of(group.root)
            self._rules[group.root.op](self, group.root)
            self._choice, self.multiply_adds = None, 0
        else:
            sources = sorted(group.loads, key=lambda each: each.number)
            loads = [self.view(source).broadcast(node.shape) for source in sources]
            self.pointwise(self.epilogue(order_like(loads) if loads else None))

    def epilogue(self, order: Order | None = None) -> Epilogue:
        """The current group's elementwise nodes, and the place for its result."""
        terms = self.terms_of(self.group)
        if self._destination:
            return self._destination._replace(terms=terms)
        return Epilogue(terms, self.output(self.group.last, order))

    def terms_of(self, group: Group[Operation]) -> tuple[Term, ...]:
        terms = {node: Term(op, node.dtype) for op, node in (("root", group.root), ("twin", group.twin)) if node}
        for node in nodes_of(group):
            for source in node.inputs:
                if source in group.loads:
                    terms.setdefault(source, Term("load", source.dtype, detail=self.view(source).broadcast(node.shape)))
                elif source not in terms:
                    assert source.value is not None
                    terms[source] = Term("number", source.dtype, detail=source.value.tobytes())
            bounds = (node.attrs["size"], node.attrs["from_end"]) if node.op == "check_index" else None
            inputs = tuple(map(list(terms).index, node.inputs))
            terms[node] = Term(node.op, node.dtype, inputs, bounds, self.is_watched(node))
        return tuple(terms.values())

    def choose(self, problem: str, candidates: Sequence[Candidate]) -> Candidate:
        """The configuration for the group's next kernel. A timed winner serves all problems of the same name."""
        chosen, self._choice = self._chooser.choose(self.group.last, problem, candidates)
        return chosen

    def launch(
        self,
        generator: Callable[..., None],
        first: Epilogue | View,
        groups: Dim,
        *arguments: Any,
        may_overflow: bool = False,
        arithmetic: Arithmetic = "plain",
        what: str = "",
    ) -> None:
        """A kernel that `may_overflow` can meet a value that its arithmetic cannot carry."""
        checks_range = may_overflow = may_overflow and self.arithmetic != "plain"  # nothing is safer
        out, names, status = first, [what or generator.__name__], None
        if isinstance(first, Epilogue):
            out = first.out
            names += [term.op for term in first.terms if term.inputs]
            if first.can_raise:
                checks = [each for each in nodes_of(self.group) if each.op in ("check_index", *DIVISIONS)]
                status = self.report(checks[-1].origin)
            may_overflow |= first.stores_half or any(term.is_watched for term in first.terms)
        if may_overflow and status is None:
            status = self.range_report()
        assert isinstance(out, View)
        what = " + ".join(name for name in names if name != "pointwise") or "copy"
        shader, (write, *reads) = shader_for(
            self.limits, out, groups, generator, (first, *arguments), status, arithmetic in ON_MATRICES, checks_range
        )
        self._prefetch(what, shader.spirv)
        if isinstance(first, View) or any(term.op == "root" for term in first.terms):
            if not same(self.multiply_adds, 0):
                shader.work[arithmetic], self.multiply_adds = self.multiply_adds, 0
            if self._choice:
                self._chooser.note(self.group.last, what, shader.spirv)
                shader = shader._replace(choice=self._choice)
        self.add(shader, reads, write, what, out.shape)

    def pointwise(
        self,
        epilogue: Epilogue,
        root: Callable[..., Any] | None = None,
        *operands: Any,
        lane_axes: Collection[int] | None = None,
        may_overflow: bool = False,
    ) -> None:
        """`lane_axes` are those along which the root can give several results at once."""
        if root is None:
            epilogue = epilogue.merged()
        out = epilogue.out
        order = tuple(axis for axis in out.order if not same(out.shape[axis], 1))
        lanes = epilogue.lanes(order[-1]) if order and (lane_axes is None or order[-1] in lane_axes) else 1
        self.launch(
            pointwise.pointwise,
            epilogue,
            ceil_div(out.size, THREADS * lanes),
            order,
            lanes,
            root,
            *operands,
            what=root.__name__ if root else "",
            may_overflow=may_overflow,
        )

    def copy(self, source: View, target: View) -> None:
        self.pointwise(Epilogue.copying(source, target))

    def by_row(self, node: Node, shape: Shape) -> View:
        """A vector along the first axis of this shape."""
        view = self.view(node)
        return view._replace(shape=shape, strides=(*view.strides, *[0] * (len(shape) - 1)))

    def write_update(self, node: Node, whole: View) -> None:
        if node in self.decoding.unwritten:
            return
        _, update, *shifts = node.inputs
        block = whole.slice(node.attrs["starts"], (1,) * whole.ndim, update.shape)
        self._destination = Epilogue((), block)
        if shifts:
            by_row = self.by_row(shifts[0], block.shape)
            self._destination = Epilogue((), block, by_row, whole.strides[node.attrs["axis"]])
        if self._is_written_in_place(update):
            self._lower_group(self.groups[update])
        else:
            self.pointwise(self._destination._replace(terms=Epilogue.copying(self.view(update), block).terms))
        self._destination = None


def _steps_of(root: Node) -> Dim:
    """Its multiply-adds, or as many other steps, where they outnumber its elements."""
    if root.op == "pool":
        return root.size * math.prod(root.attrs["window"])
    return root.size * root.shape[-1] if root.op == "argsort" else multiply_adds(root)
