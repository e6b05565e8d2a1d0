"""The nodes that oneDNN runs better than ggml, each with the elementwise nodes that are fused into it."""

import functools
from collections.abc import Sequence

from ggml_py.backends.ggml.integers import in_floats, widens_bytes
from ggml_py.backends.ggml.kernels import Operator
from ggml_py.backends.ggml.lowering import in_rows
from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.attention import attend, matrices
from ggml_py.backends.onednn.blocks import add_block_matmul, add_half_matmul
from ggml_py.backends.onednn.cache import PrimitiveCache
from ggml_py.backends.onednn.causal_attention import add_causal_attention
from ggml_py.backends.onednn.layers import Layers, is_layer, room_after
from ggml_py.backends.onednn.layouts import dense_layout, is_plain, strided_layout
from ggml_py.backends.onednn.pooling import pool
from ggml_py.backends.onednn.post_ops import MAX_POST_OPS, PostOp, post_ops_ending_at, suited_to
from ggml_py.backends.onednn.primitive_lowering import PrimitiveLowering
from ggml_py.backends.onednn.primitives import Descriptor
from ggml_py.backends.onednn.thin_attention import attend_thinly
from ggml_py.backends.weights import WeightStore
from ggml_py.compiler.costs import multiply_adds
from ggml_py.compiler.fusion import FusionRules, fuse
from ggml_py.compiler.modes import Mode
from ggml_py.compiler.quantized import block_weights_of, has_half_weights
from ggml_py.compiler.target import PlacedGraph
from ggml_py.compiler.views import View, new_view
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import Size, hint, same

# Below these, a kernel, and another for each new shape, cost more than oneDNN saves.
SMALLEST_MATMUL = 1 << 19  # multiply-adds of one without weights
SMALLEST_VARYING_CHAIN = 1 << 16  # elements of arithmetic that ggml has too
_IN_GGML = {*dnnl.BINARY, "negative"}


def _room_after(node: Node) -> int:
    return (
        MAX_POST_OPS if has_half_weights(node) or (node.op == "matmul" and block_weights_of(node)) else room_after(node)
    )


class OneDnnLowering(PrimitiveLowering):
    def __init__(self, graph: PlacedGraph, primitives: PrimitiveCache, store: WeightStore) -> None:
        super().__init__(graph, primitives, store)
        library = primitives.team.library
        post_ops = functools.partial(post_ops_ending_at, library=library, takes_risks=self.takes_risks)
        self._groups = fuse(graph, self.readers, FusionRules(_room_after, post_ops))
        uses_bfloat16 = graph.mode == Mode.HALF and library.has_bfloat16
        self._layers = Layers(self, graph.placement.on_device - graph.wide if uses_bfloat16 else ())

    def compute(self, node: Node) -> None:
        """A group is cut wherever oneDNN has no kernel. That depends on layouts, which are not known until now."""
        if (group := self._groups.get(node)) is None:
            return
        done = 0
        if group.root:
            self.origin = group.root.origin
            done = self._add_root(group.root, group.epilogue)
        while done < len(group.epilogue):
            done += self._add_elementwise(group.epilogue[done : done + MAX_POST_OPS])

    def _add_root(self, node: Node, post_ops: Sequence[PostOp] = ()) -> int:
        """Returns how many of the post-ops its dispatch took in."""
        if is_layer(node) and (count := self._layers.add(node, post_ops)) is not None:
            return count
        matrix = block_weights_of(node) if node.op == "matmul" else None
        if matrix and (count := add_block_matmul(self, node, matrix, post_ops)) is not None:
            return count
        if has_half_weights(node) and (count := add_half_matmul(self, node, post_ops)) is not None:
            return count
        if node.op in ("byte_conv", "byte_matmul"):
            widened, result = in_floats(node)
            self._add_root(widened)
            self._add_root(result)
            self.views[node] = self.view(result)
        elif node.dtype == FLOAT32 and widens_bytes(node):
            self.unwidened[node] = self.view(node.inputs[0])
        else:
            super().compute(node)
        return 0

    def _add_elementwise(self, post_ops: list[PostOp]) -> int:
        """Compute at least the first of these without a root. Returns how many."""
        first = post_ops[0]
        self.origin = first.nodes[0].origin
        stays_in_ggml = self._would_interrupt_ggml(post_ops)
        if (
            stays_in_ggml
            and [each.name for each in post_ops[:2]] == ["silu", "multiply"]
            and self._add_gate(*post_ops[:2])
        ):
            return 2
        if (
            not stays_in_ggml
            and self.is_worth_a_primitive(first.last.size)
            and is_plain(source := self.as_stored(first.source))
        ):
            channels = [axis for axis in source.order if not same(source.shape[axis], 1)][-1]
            suited = suited_to(channels, post_ops)
            repays_its_kernels = not isinstance(source.size, Size) or hint(source.size) >= SMALLEST_VARYING_CHAIN
            beats_ggml = (len(suited) > 1 and repays_its_kernels) or any(each.name not in _IN_GGML for each in suited)
            if (beats_ggml or source.dtype != FLOAT32) and suited and self._add_binary(source, channels, suited):
                return len(suited)
        for node in first.nodes:
            self.origin = node.origin
            super().compute(node)
        return 1

    def _would_interrupt_ggml(self, post_ops: list[PostOp]) -> bool:
        """Whether ggml is at work and has these too. Its threads would have to be stopped and started again."""
        dispatches, first = self.stage.dispatches, post_ops[0]
        is_in_ggml = all(each.name in _IN_GGML or each.name == "silu" for each in post_ops)
        is_small = hint(first.last.size) < SMALLEST_VARYING_CHAIN
        return is_in_ggml and is_small and bool(dispatches) and isinstance(dispatches[-1].kernel, Operator)

    def _add_gate(self, silu: PostOp, multiply: PostOp) -> bool:
        if not (multiply.operand and multiply.is_residual):
            return False
        reads = [self.view(each).broadcast(silu.last.shape) for each in (silu.source, multiply.operand)]
        if not all(each.is_dense() for each in reads):
            return False
        out = self.output(multiply.last)
        views = in_rows([*reads, out], out)
        return bool(views) and self.ggml("swiglu_split", views[:2], views[2])

    def _add_binary(self, source: View, channels: int, post_ops: list[PostOp]) -> bool:
        """The first post-op becomes the primitive if it is binary. Otherwise all follow a multiplication by 1."""
        first, width = post_ops[0], source.shape[channels]
        out = new_view(post_ops[-1].last.dtype, source.shape, source.order)
        has_channels = any(
            each.operand and not each.is_residual and not same(each.operand.size, 1) for each in post_ops
        )
        result = dense_layout(out.dtype, (source.size // width, width) if has_channels else (1, 1, source.size))
        steps = post_ops
        if first.operand is None:
            steps = [PostOp("multiply", first.source, first.nodes, operand=ops.scalar(1, FLOAT32)), *post_ops]
        ((name, operand), *entries), reads = self.describe(steps, out, result)
        arguments = dnnl.BINARY[name], result._replace(dtype=source.dtype), operand, result
        descriptor = Descriptor("binary", arguments, (dnnl.DST, dnnl.SRC, dnnl.SRC_1), tuple(entries))
        return self.finish(None, post_ops, descriptor, [self.dense(source, source.order), *reads], out)

    def matmul(self, node: Node) -> bool:
        size_varies = isinstance(node.inputs[1].size, Size)
        is_small = hint(multiply_adds(node)) < (SMALLEST_MATMUL if size_varies else SMALLEST_MATMUL >> 6)
        is_decoding = size_varies and same(node.shape[-2], 1)  # each call has new sizes
        if node.inputs[1].is_constant or is_small or is_decoding:
            return super().matmul(node)
        a, b = (matrices(self, self.view(each), node.shape[:-2]) for each in node.inputs)
        if not is_plain(a):
            a = self.dense(a)
        out = self.output(node)
        layouts = strided_layout(a), strided_layout(b), None, dense_layout(FLOAT32, node.shape)
        descriptor = Descriptor("matmul", layouts, (dnnl.DST, dnnl.SRC, dnnl.WEIGHTS))
        return self.run("matmul", descriptor, [a, b], out) or super().matmul(node)

    def pool(self, node: Node) -> bool:
        return pool(self, node)

    def attention(self, node: Node) -> bool:
        return attend_thinly(self, node) or attend(self, node) or super().attention(node)

    def causal_attention(self, node: Node) -> bool:
        add_causal_attention(self, node)
        return True
