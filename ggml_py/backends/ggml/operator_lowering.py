"""The primitives that become the same ggml nodes on every device."""

from collections.abc import Sequence
from typing import Any

from ggml_py.backends.ggml.kernels import Operator, add_operator
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.views import View, reshaped
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.sizes import product, same

BINARY = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}


class OperatorLowering(Lowering):
    """A method that is named after a primitive says whether ggml could take the node."""

    def ggml(self, name: str, reads: Sequence[View], write: View, *parameters: Any) -> bool:
        add_operator(self, Operator(name, parameters), reads, write)
        return True

    def fill_with_zeros(self, view: View) -> None:
        """For a float32 view without gaps."""
        raise NotImplementedError

    def rows(self, node: Node) -> tuple[View, View]:
        """The input and the output as dense matrices."""
        shape = (product(node.shape[:-1]), node.shape[-1])
        return reshaped(self.dense(self.view(node.inputs[0])), shape), reshaped(self.output(node), shape)

    def with_rows(self, view: View) -> View:
        """The view, or a copy of it, with contiguous rows."""
        return view if view.is_contiguous_along(-1) and not view.runs_backwards else self.dense(view)

    def softmax(self, node: Node) -> bool:
        x, out = self.rows(node)
        return self.ggml("soft_max", [x], out)

    def normalize(self, node: Node) -> bool:
        if not node.attrs["epsilon"] >= 0:
            return False
        x, out = self.rows(node)
        return self.ggml("norm" if node.attrs["centre"] else "rms_norm", [x], out, node.attrs["epsilon"])

    def matmul(self, node: Node) -> bool:
        a, b = node.inputs
        columns = ops.swap_last_axes(b)
        b_rows = self.weights(columns) if b.is_constant else self.view(b).swap_last_axes()
        self.multiply(self.view(a), b_rows, self.output(node))
        return True

    def multiply(self, a: View, b: View, out: View) -> None:
        """out = a @ bᵀ. ggml takes two batch axes and contiguous rows, and is fast when `a` has no gaps."""
        batch = out.shape[:-2]
        repeats_rows = same(b.strides[-2], 0) and not same(b.shape[-2], 1)
        b = (self.dense(b) if repeats_rows else self.with_rows(b)).broadcast(batch + b.shape[-2:])
        a = self.dense(a.broadcast(batch + a.shape[-2:]))
        while batch and same(b.strides[len(batch) - 1], 0):  # batches that share `b` are more rows
            batch = batch[:-1]
        b = b._replace(shape=batch + b.shape[-2:], strides=b.strides[: len(batch)] + b.strides[-2:])
        if len(batch) > 2:
            shape = (product(batch[:-1]), *b.shape[-3:])
            b = b.reshape(shape) or reshaped(self.dense(b), shape)
        rows = product(out.shape[len(batch) : -1])
        a, out = (reshaped(each, (*b.shape[:-2], rows, each.shape[-1])) for each in (a, out))
        self.ggml("mul_mat", [b, a], out)
