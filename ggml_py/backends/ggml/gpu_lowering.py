"""Each primitive as ggml nodes on Vulkan. `gpu_passes` leaves only what is here, and the host takes the rest."""

import math
from collections.abc import Sequence
from typing import Any

from ggml_py.backends.ggml.convolution import convolve_directly
from ggml_py.backends.ggml.kernels import Converting, InFloat32, Lookup, Operator, add_operator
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
from ggml_py.ir.sizes import divides, hint, product

# ggml's sine, cosine and logarithm are the driver's, which may be right to only 11 bits.
UNARY = {"negative": "neg", "gelu": "gelu_erf", "gelu_tanh": "gelu"} | {
    name: name for name in ("abs", "floor", "ceil", "trunc", "sqrt", "exp", "expm1", "tanh", "sigmoid", "silu")
}
_PRODUCTS = "mul_mat", "conv_2d_direct", "conv_3d_direct"


class VulkanLowering(OperatorLowering):
    def __init__(self, graph: PlacedGraph, shares_memory: bool) -> None:
        super().__init__(graph)
        self._shares_memory = shares_memory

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
        """These shaders follow any strides, on four axes. Further ones are looped over."""
        *reads, write = views = merge_views([*reads, write], write.order)
        if write.ndim <= 4:
            return add_operator(self, operator, reads, write)
        axis = min(range(write.ndim), key=lambda each: hint(write.shape[each]))
        for at in range(int(write.shape[axis])):
            *reads, write = (view.slice_axis(axis, at, 1) for view in views)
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
        add_operator(self, Lookup("get_rows"), [table, reshaped(self.dense(indices), (indices.size,))], out)

    def pool(self, node: Node) -> None:
        x, out = (
            reshaped(each, (*each.shape[:2], *(1,) * (4 - node.ndim), *each.shape[2:]))
            for each in (self.dense(self.view(node.inputs[0])), self.output(node))
        )
        window, pads = node.attrs["window"], [before for before, _ in node.attrs["pads"]]
        lists = (window, 1), (node.attrs["strides"], 1), (pads, 0)
        geometry = [int(n) for values, absent in lists for n in (*values[::-1], absent)[:2]]
        if node.attrs["kind"] == "max":
            self.ggml("pool_2d", [x], out, Pool.MAX.value, *geometry)
        else:
            self.ggml("pool_2d", [x], means := new_view(FLOAT32, out.shape), Pool.AVG.value, *geometry)
            self.ggml("scale", [means], out, float(int(product(window))))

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
