"""Matrices kept in one of ggml's narrow types. To a trace each is a float32 constant; ggml reads it as it is stored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ggml_py.backends.binding import Binding
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.simplify import FLOAT32
from ggml_py.compiler.steps import GraphStep
from ggml_py.compiler.views import View, new_view, reshaped
from ggml_py.core.enums import Type
from ggml_py.core.quantize import QUANTIZED_TYPES, Quantized, dtype_of
from ggml_py.ir import ops
from ggml_py.ir.node import Node, constant
from ggml_py.ir.sizes import divides, product
from ggml_py.raw import checked, ffi, lib

SMALLEST_QUANTIZED = 1 << 12  # elements
_ALIGNMENT = 64  # elements: no Vulkan device needs an operand to start at a multiple of more than 256 bytes
# Given activations in bytes, ggml's GPU kernels centre these types' levels by way of a block's sum in float16, so that
# a weight of zero lets a large activation through.
_CENTRED_BY_SUM = (Type.Q4_0, Type.Q5_0)
WEIGHT_TYPES = ("f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl", "q6_k", "q5_k", "q4_k", "q3_k", "q2_k")


@dataclass(frozen=True)
class Blocks:
    type: Type
    data: Node  # a constant of uint8, with a row of bytes for each row of the matrix

    def __call__(self, data: np.ndarray) -> np.ndarray:
        if self.type in QUANTIZED_TYPES:
            return Quantized(self.type, data).dequantize()
        return data.view(dtype_of(self.type)).astype(FLOAT32)

    @property
    def width(self) -> int:
        return int(self.data.shape[1]) // lib.ggml_type_size(self.type) * lib.ggml_blck_size(self.type)

    def retyped(self, tensor: Any) -> Any:
        """A ggml tensor of the bytes, made one of the matrix."""
        tensor.type, tensor.ne[0], tensor.nb[0] = self.type, self.width, lib.ggml_type_size(self.type)
        return tensor


class Repacked(NamedTuple):
    """The bytes in another order, for products only."""

    view: View
    kernels: Any  # what ggml keeps in a tensor's `extra`


def quantized_matrix(kind: Type, data: np.ndarray) -> Node:
    blocks = Blocks(kind, constant(data))
    node = Node("host", (blocks.data,), (len(data), blocks.width), FLOAT32, {"function": blocks, "sizes": ()})
    node.is_constant = True
    return node


def quantized_weights_of(node: Node) -> Blocks | None:
    """Those whose rows the node multiplies by, or looks up."""
    if node.op == "matmul" and node.inputs[1].is_constant:
        matrix = ops.swap_last_axes(node.inputs[1])
    elif node.op == "take" and node.attrs["axis"] == 0 and node.inputs[1].dtype.itemsize >= 4:
        matrix = node.inputs[0]
    else:
        return None
    function = matrix.attrs.get("function")
    return function if isinstance(function, Blocks) else None


def add_quantized_step(
    on: Lowering, node: Node, out: View, repack: Callable[[Blocks], Repacked | None] | None = None
) -> None:
    """For a node that has narrow weights. `out` is dense."""
    blocks, multiplies = quantized_weights_of(node), node.op == "matmul"
    assert blocks
    source = node.inputs[not multiplies]
    operand, rows = on.view(source), product(node.shape[:-1])
    if not (operand.dtype == source.dtype and divides(_ALIGNMENT, operand.offset) and operand.is_dense()):
        operand, scattered = new_view(source.dtype, source.shape), operand
        on.copy(scattered, operand)
    repacked = repack(blocks) if repack and multiplies else None
    reads = [
        repacked.view if repacked else on.weights.dense(blocks.data),
        reshaped(operand, (rows, *source.shape[-1:] * multiplies)),
    ]
    result, name = reshaped(out, (rows, node.shape[-1])), "mul_mat" if multiplies else "get_rows"

    def build(binding: Binding) -> Any:
        matrix, second = map(binding.tensor, reads)
        second.type = Type.F32 if multiplies else Type.I32  # of a 64-bit index, ggml reads the lower half
        matrix.extra = repacked.kernels if repacked else ffi.NULL
        step = getattr(checked, f"ggml_{name}")(binding.context, blocks.retyped(matrix), second)
        checked.ggml_prec_set_acc(step, lib.GGML_PREC_F32)
        if multiplies and blocks.type in _CENTRED_BY_SUM:
            checked.ggml_prec_set_src(step, lib.GGML_PREC_F16, 1)
        return binding.place(step, result)

    on.add(GraphStep(f"ggml {name} {blocks.type.name.lower()}", reads, result, build))
