"""Each primitive as ggml nodes on Vulkan. `gpu_passes` leaves only what is here, and the host takes the rest."""

import math
from collections.abc import Sequence
from typing import Any

from ggml_py.backends.ggml.convolution import as_image, convolve_directly, innermost_first
from ggml_py.backends.ggml.kernels import Converting, InFloat32, Operator, add_operator
from ggml_py.backends.ggml.operator_lowering import BINARY, OperatorLowering
from ggml_py.backends.memory import ALIGNMENT
from ggml_py.compiler.lowering import order_like
from ggml_py.compiler.rewriting import scalar_value
from ggml_py.compiler.target import PlacedGraph
from ggml_py.compiler.views import Order, View, merge_views, new_view, reshaped
from ggml_py.core.enums import Pool
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.primitives import ELEMENTWISE
from ggml_py.ir.sizes import Dim, divides, hint, product

# ggml's sine, cosine and logarithm are the driver's, which may be right to only 11 bits.
UNARY = {"negative": "neg", "gelu": "gelu_erf", "gelu_tanh": "gelu"} | {
    name: name for name in ("abs", "floor", "ceil", "trunc", "sqrt", "exp", "expm1", "tanh", "sigmoid", "silu")
}
_PRODUCTS = "mul_mat", "conv_2d_direct", "conv_3d_direct"


class VulkanLowering(OperatorLowering):
    def __init__(self, graph: PlacedGraph, shares_memory: bool, tensor_bytes: int) -> None:
        super().__init__(graph)
        self._shares_memory, self._tensor_bytes = shares_memory, tensor_bytes

    def compute(self, node: Node) -> None:
        (self.elementwise if node.op in ELEMENTWISE else getattr(self, node.op))(node)

    def upload(self, node: Node) -> View:
        if node in self.placement.on_device:
            return super().upload(node)
        return self.upload_across_bus(node, stays_mapped=self._shares_memory)

    def download(self, node: Node, *, to_host: bool) -> None:
        self.download_across_bus(node, to_host=to_host, shares_memory=self._shares_memory)

    def dense(self, view: View, order: Order | None = None) -> View:
        """Most of ggml's shaders also need an operand to start where a descriptor can."""
        is_aligned = divides(ALIGNMENT, view.offset * view.dtype.itemsize)
        return view if is_aligned and view.is_dense(order) else self.copy_of(view, order)

    def ggml(self, name: str, reads: Sequence[View], write: View, *parameters: Any) -> bool:
        operator = (InFloat32 if name in _PRODUCTS else Operator)(name, parameters)
        add_operator(self, operator, list(map(self.dense, reads)), write)
        return True

    def _each_element(self, operator: Operator, reads: Sequence[View], write: View) -> None:
        """These shaders follow any forward strides, on four axes. Other axes are looped over."""
        *reads, write = views = merge_views([*reads, write], write.order)
        axes = range(write.ndim)
        looped = [axis for axis in axes if write.ndim > 4 or any(hint(view.strides[axis]) < 0 for view in views)]
        parts: list[tuple[Dim, Dim]]
        if looped:
            axis = min(looped, key=lambda each: hint(write.shape[each]))
            parts = [(at, 1) for at in range(int(write.shape[axis]))]
        elif write.size * write.dtype.itemsize > self._tensor_bytes:  # only a broadcast that is a result can be
            axis, half = 0, int(write.shape[0]) // 2
            parts = [(0, half), (half, int(write.shape[0]) - half)]
        else:
            return add_operator(self, operator, reads, write)
        for part in parts:
            *reads, write = (view.slice_axis(axis, *part) for view in views)
            self._each_element(operator, reads, write)

    def copy(self, source: View, target: View) -> None:
        self._each_element(Operator("dup") if source.dtype == target.dtype else Converting("cpy"), [source], target)

    def fill_with_zeros(self, view: View) -> None:
        self.copy(self.view(ops.scalar(0, FLOAT32)).broadcast(view.shape), view)

    def write_update(self, node: Node, whole: View) -> None:
        update = self.view(node.inputs[1])
        self.copy(update, whole.slice(node.attrs["starts"], (1,) * whole.ndim, update.shape))

    def elementwise(self, node: Node) -> None:
        sources = node.inputs
        if node.op in ("maximum", "minimum"):
            x, bound = sources if scalar_value(sources[0]) is None else sources[::-1]
            limits = (scalar_value(bound), math.inf) if node.op == "maximum" else (-math.inf, scalar_value(bound))
            operator, sources = Operator("clamp", limits), (x,)
        else:
            operator = Converting("cpy") if node.op == "cast" else Operator(BINARY.get(node.op) or UNARY[node.op])
        reads = [self.view(source).broadcast(node.shape) for source in sources]
        out = self.output(node, order_like(reads))
        if node.op not in (*BINARY, "cast"):  # ggml's constructors insist
            reads = [self.dense(reads[0], out.order)]
        self._each_element(operator, reads, out)

    def reduce(self, node: Node) -> None:
        x, axes = self.view(node.inputs[0]), node.attrs["axes"]
        rows = self.dense(x.transpose([*(axis for axis in range(x.ndim) if axis not in axes), *axes]))
        rows = reshaped(rows, (node.size, product(x.shape[axis] for axis in axes)))
        name = "sum_rows" if node.attrs["kind"] == "sum" else "mean"
        self.ggml(name, [rows], reshaped(self.output(node), (node.size, 1)))

    def take(self, node: Node) -> None:
        """With its axis first, each index picks one long row."""
        (x, indices), axis = map(self.view, node.inputs), node.attrs["axis"]
        others = [each for each in range(x.ndim) if each != axis]
        width, picked = product(x.shape[each] for each in others), range(axis, axis + indices.ndim)
        table = reshaped(self.dense(x.transpose([axis, *others])), (x.shape[axis], width))
        order = (*picked, *(each for each in range(node.ndim) if each not in picked))
        out = reshaped(self.output(node, order).transpose(order), (indices.size, width))
        self.ggml("get_rows", [table, reshaped(self.dense(indices), (indices.size,))], out)

    def pool(self, node: Node) -> None:
        x, out = as_image(self.dense(self.view(node.inputs[0]))), as_image(self.output(node))
        pads = [before for before, _ in node.attrs["pads"]]
        geometry = innermost_first((node.attrs["window"], 1), (node.attrs["strides"], 1), (pads, 0))
        self.ggml("pool_2d", [x], out, Pool.MAX.value, *map(int, geometry))

    def conv(self, node: Node) -> None:
        convolve_directly(self, node)

    def attention(self, node: Node) -> None:
        q, k, v, *mask = map(self.view, node.inputs)
        shape = (*node.shape[:-1], k.shape[-2])

        def after(name: str, x: View, *parameters: Any) -> View:
            rows = (product(shape[:-1]), shape[-1])
            self.ggml(name, [reshaped(x, rows)], reshaped(result := new_view(FLOAT32, shape), rows), *parameters)
            return result

        self.multiply(q, k, scores := new_view(FLOAT32, shape))
        if node.attrs["scale"] != 1:
            scores = after("scale", scores, node.attrs["scale"])
        if mask:
            operands, scores = [scores, mask[0].broadcast(shape)], new_view(FLOAT32, shape)
            self._each_element(Operator("add"), operands, scores)
        weights = after("soft_max", scores)
        if node.attrs["zero_nan"]:  # no weight is negative, and ggml's relu makes NaN zero
            weights = after("relu", weights)
        self.multiply(weights, v.swap_last_axes(), self.output(node))
