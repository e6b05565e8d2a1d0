"""A prompt's attention. Each block of queries meets only the keys up to its own, so half of the work is left out."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ggml_py.backends.calls import Calls, SideBySide, joined, placeholder
from ggml_py.backends.onednn import gemm
from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.attention import BLOCK, WORK_FOR_THREADS, heads_inside, matrices, softmax_of
from ggml_py.backends.onednn.dealing import DealtKernel
from ggml_py.backends.onednn.engine import Engine
from ggml_py.backends.onednn.layouts import Layout, dense_layout
from ggml_py.backends.onednn.primitive_lowering import PrimitiveLowering
from ggml_py.backends.onednn.primitives import Descriptor, Lane
from ggml_py.compiler.views import new_view
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import Size
from ggml_py.ir.values import sizes_in, substitute

_OUT, _QUERIES, _KEYS, _VALUES, _SCORES = map(placeholder, range(5))
_FUTURE = np.triu(np.full((BLOCK, BLOCK), -np.inf, np.float32), 1)


def add_causal_attention(on: PrimitiveLowering, node: Node) -> None:
    """For one without shifts, in which each query sees all the keys up to its own."""
    batch, queries, offset = node.shape[:-2], node.shape[-2], node.attrs["offset"]
    out = on.views[node] = heads_inside(node)
    operands = [matrices(on, on.view(each), batch) for each in node.inputs]
    scores = new_view(FLOAT32, (on.primitives.team.threads, BLOCK * (offset + queries)))
    loop = batch, queries, offset, tuple((view.shape[-1], view.strides) for view in (out, *operands))
    kernel = CausalAttention(float(node.attrs["scale"]), loop, sizes_in(loop))
    on.add(on.shared((kernel.scale, loop), kernel), [*operands, scores], out, "oneDNN causal attention")


@dataclass(frozen=True, eq=False)
class CausalAttention(DealtKernel):
    scale: float
    loop: tuple[Any, ...]
    sizes: tuple[Size, ...]

    def deal(self, engine: Engine, sizes: tuple[int, ...]) -> SideBySide:
        batch, queries, offset, operands = substitute(self.loop, dict(zip(self.sizes, sizes)).__getitem__)
        steps = np.array([strides[:-2] for _, strides in operands] + [(0,) * len(batch)] * 2)
        heads = np.array(list(np.ndindex(batch))) @ steps.T * FLOAT32.itemsize
        count = engine.threads if len(heads) * queries * (offset + queries) >= WORK_FOR_THREADS else 1
        lists: list[list[tuple[Calls, np.ndarray]]] = [[] for _ in range(count)]
        # The heads' blocks go round the threads in turn, since later ones are the longer.
        for (number, start), lane in itertools.product(enumerate(range(0, queries, BLOCK)), range(count)):
            if len(own := heads[(lane - number * len(heads)) % count :: count].copy()):
                own[:, len(operands)] = lane * BLOCK * (offset + queries) * FLOAT32.itemsize  # its room for scores
                rows = min(BLOCK, queries - start)
                lists[lane].append(
                    (self._one_block(engine, engine.lanes[lane], operands, start, rows, offset + start), own)
                )
        return SideBySide(lists, engine.library.entries.on_each_thread)

    def _one_block(self, engine: Engine, lane: Lane, operands: Any, start: int, rows: int, past: int) -> Calls:
        """`past` keys are visible to all of its queries."""
        keys, size = past + rows, FLOAT32.itemsize
        (_, out_strides), (width, q_strides), (_, k_strides), (v_width, v_strides) = operands
        q, v = Layout(FLOAT32, (rows, width), q_strides[-2:]), Layout(FLOAT32, (keys, v_width), v_strides[-2:])
        out = Layout(FLOAT32, (rows, v_width), out_strides[-2:])
        out_at, q_at = _OUT + start * out_strides[-2] * size, _QUERIES + start * q_strides[-2] * size
        scores = dense_layout(FLOAT32, (rows, keys))

        def calls(descriptor: Descriptor, *addresses: int) -> Calls:
            return engine.primitives.of(descriptor).at(lane, *addresses)

        def scoring(first: int, count: int, *, adds: bool) -> Calls:
            columns = Layout(FLOAT32, (width, count), (k_strides[-1], k_strides[-2]))
            descriptor = gemm.descriptor(q, columns, scores._replace(shape=(rows, count)), self.scale, adds=adds)
            return calls(descriptor, _SCORES + first * size, q_at, _KEYS + first * k_strides[-2] * size)

        squares = tuple(Layout(FLOAT32, (rows, rows), (stride, 1)) for stride in (BLOCK, keys))
        masking = Descriptor("reorder", squares, (dnnl.DST, dnnl.SRC), alone=True)
        return joined(
            [
                *([scoring(0, past, adds=False)] if past else ()),
                calls(masking, _SCORES + past * size, _FUTURE.ctypes.data),
                scoring(past, rows, adds=True),
                calls(softmax_of(scores), _SCORES, _SCORES),
                calls(gemm.descriptor(scores, v, out), out_at, _SCORES, _VALUES),
            ]
        )
