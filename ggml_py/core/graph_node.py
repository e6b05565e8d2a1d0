"""A tensor as a graph saw it when the graph was made."""

from __future__ import annotations

import struct
from math import prod
from typing import Any

from ggml_py.core.enums import Op
from ggml_py.core.tensor_base import TensorBase, summary
from ggml_py.raw import ffi, lib

VIEWS = frozenset({Op.VIEW, Op.RESHAPE, Op.PERMUTE, Op.TRANSPOSE})
_DESTINATION_SLOTS = {Op.CPY: 1, Op.SET_ROWS: 2}


class GraphNode:
    """A snapshot, so that adjusting the tensor later cannot slip past the checks."""

    __slots__ = ("base", "ne", "op", "snapshot", "sources", "tensor", "type")

    def __init__(self, tensor: TensorBase) -> None:
        self.tensor = tensor
        self.snapshot = ffi.new("struct ggml_tensor *", tensor.handle[0])
        self.op, self.type, self.ne = tensor.op, tensor.type, tensor.ne
        self.sources: list[Any] = []
        """A `GraphNode` or None for each of ggml's source slots."""
        self.base: GraphNode | None = None
        """The node whose memory a view uses."""

    @property
    def root(self) -> GraphNode:
        return self.base or self

    @property
    def computes(self) -> bool:
        return self.op != Op.NONE and self.op not in VIEWS

    @property
    def destination_slot(self) -> int | None:
        """Which source this node overwrites, if it works in place."""
        return _DESTINATION_SLOTS.get(self.op, 0) if self.base and self.computes else None

    @property
    def operands(self) -> list[GraphNode]:
        return [source for source in self.sources if source is not None and source is not self]

    @property
    def nb(self) -> tuple[int, ...]:
        return tuple(self.snapshot.nb)

    @property
    def size(self) -> int:
        return prod(self.ne)

    @property
    def params(self) -> list[int]:
        return list(self.snapshot.op_params)

    def float_param(self, index: int) -> float:
        return float(struct.unpack_from("f", ffi.buffer(self.snapshot.op_params), 4 * index)[0])

    @property
    def op_name(self) -> str:
        return str(ffi.string(lib.ggml_op_desc(self.snapshot)).decode().lower())

    def __str__(self) -> str:
        operands = ", ".join(summary(operand.snapshot) for operand in self.operands)
        return f"{self.op_name}({operands}) -> {summary(self.snapshot)}" if operands else repr(self.tensor)
