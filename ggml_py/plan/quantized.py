"""Matrices kept in one of ggml's narrow types. To a trace each is a float32 constant; ggml reads it as it is stored."""

from typing import Any, NamedTuple

import numpy as np

from ggml_py.core.enums import Type
from ggml_py.core.quantize import QUANTIZED_TYPES, Quantized, dtype_of
from ggml_py.plan.binding import Binding
from ggml_py.plan.simplify import FLOAT32
from ggml_py.plan.steps import GraphStep
from ggml_py.plan.views import View
from ggml_py.raw import checked, lib
from ggml_py.trace.node import Node, constant


class Blocks(NamedTuple):
    type: Type
    data: Node  # a constant of uint8, with a row of bytes for each row of the matrix

    def __call__(self, data: np.ndarray) -> np.ndarray:
        if self.type in QUANTIZED_TYPES:
            return Quantized(self.type, data).dequantize()
        return data.view(dtype_of(self.type)).astype(FLOAT32)

    @property
    def width(self) -> int:
        return int(self.data.shape[1]) // lib.ggml_type_size(self.type) * lib.ggml_blck_size(self.type)

    def tensor(self, binding: Binding, stored: View) -> Any:
        tensor = binding.tensor(stored)
        tensor.type, tensor.ne[0], tensor.nb[0] = self.type, self.width, lib.ggml_type_size(self.type)
        return tensor

    def step(self, name: str, stored: View, operand: View, out: View) -> GraphStep:
        """`name` is "mul_mat" with a matrix of float32, or "get_rows" with a vector of int32."""

        def build(binding: Binding) -> Any:
            second = binding.tensor(operand)
            second.type = Type.F32 if operand.dtype == FLOAT32 else Type.I32
            node = getattr(checked, f"ggml_{name}")(binding.context, self.tensor(binding, stored), second)
            if name == "mul_mat":
                checked.ggml_prec_set_acc(node, lib.GGML_PREC_F32)
            return binding.place(node, out)

        return GraphStep(f"ggml {name} {self.type.name.lower()}", [stored, operand], out, build)


def narrow_matrix(kind: Type, data: np.ndarray) -> Node:
    blocks = Blocks(kind, constant(data))
    shape = (len(data), blocks.width)
    node = Node("host", (blocks.data,), shape, FLOAT32, {"function": blocks, "sizes": ()})
    node.is_constant = True
    return node


def blocks_of(node: Node) -> Blocks | None:
    function = node.attrs.get("function")
    return function if isinstance(function, Blocks) else None
