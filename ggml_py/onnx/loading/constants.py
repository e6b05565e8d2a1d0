"""A graph's tensors as constants. Equal large ones become one, and each gets a name that another process can find."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from blake3 import blake3

from ggml_py.ir import ops
from ggml_py.ir.constants import ConstantPool
from ggml_py.ir.node import Node, constant
from ggml_py.onnx.loading.protos import pb
from ggml_py.onnx.loading.tensors import TensorReader
from ggml_py.onnx.loading.wire import Span
from ggml_py.onnx.weights import NamedWeights

_LARGEST_UNNAMED = 1 << 12  # elements in the protobuf: a saved plan has its own copy, and so needs no graph


class Stub(NamedTuple):
    """A tensor whose bytes lie outside the protobuf."""

    data_type: int
    dims: tuple[int, ...]
    span: Span | None
    external_data: tuple[tuple[Any, Any], ...]


class Listed(NamedTuple):
    stub: Stub
    twin: int | None = None  # an earlier entry that has the same elements
    is_transposed: bool = False


class ConstantReader:
    def __init__(self, tensors: TensorReader) -> None:
        self.tensors, self.weights = tensors, NamedWeights()
        self.listed: list[Listed] = []
        self.is_all_listed = True  # of what was read from outside the protobuf
        self._known: dict[Hashable, Node] = {}
        self._outside, self._inside = ConstantPool(), ConstantPool()

    def read(self, tensor: pb.TensorProto | pb.SparseTensorProto) -> np.ndarray:
        parts = [tensor] if isinstance(tensor, pb.TensorProto) else [tensor.values, tensor.indices]
        self.is_all_listed &= not any(map(self.tensors.lies_outside, parts))
        return self.tensors.read(tensor)

    def constant(self, tensor: pb.TensorProto | pb.SparseTensorProto) -> Node:
        if not isinstance(tensor, pb.TensorProto):
            return constant(self.read(tensor))
        if self.tensors.lies_outside(tensor):
            entries = tuple((entry.key, entry.value) for entry in tensor.external_data)
            is_external = tensor.data_location == pb.TensorProto.EXTERNAL
            stub = Stub(
                tensor.data_type, tuple(tensor.dims), None if is_external else self.tensors.span_of(tensor), entries
            )
            return self._known.get(stub) or self._list(stub, tensor)
        if math.prod(tensor.dims) <= _LARGEST_UNNAMED:
            return constant(self.read(tensor))
        if (key := blake3(tensor.SerializeToString()).digest()) not in self._known:
            value = self.read(tensor)
            self._known[key] = self._inside.find(value) or self._inside.add(value)
            self.weights.add("graph", self._known[key])
        return self._known[key]

    def _list(self, stub: Stub, tensor: pb.TensorProto) -> Node:
        entry = Listed(stub)
        if self.tensors.stays_packed(tensor):
            node = self.tensors.packed_constant(tensor)
        elif twin := self._outside.find(value := self.tensors.read(tensor)):
            node, name = twin, self.weights.name_of(twin.inputs[0] if twin.inputs else twin)
            assert name
            entry = Listed(stub, name[1], bool(twin.inputs))
        else:
            node = self._outside.add(value)
        return self._keep(entry, node)

    def _keep(self, entry: Listed, node: Node) -> Node:
        self.listed.append(entry)
        self.weights.add("file", node)
        self._known[entry.stub] = node
        return node

    def read_listed(self, listed: Sequence[Listed]) -> None:
        """All that an earlier load of this file found, so that the graph can be built later, without the file."""
        for entry in listed:
            if entry.twin is not None:
                node = self._known[listed[entry.twin].stub]
                self._keep(entry, ops.swap_last_axes(node) if entry.is_transposed else node)
            elif self.tensors.stays_packed(tensor := self._tensor(entry.stub)):
                self._keep(entry, self.tensors.packed_constant(tensor))
            else:
                self._keep(entry, constant(self.tensors.read(tensor)))

    def _tensor(self, stub: Stub) -> pb.TensorProto:
        tensor = pb.TensorProto(data_type=stub.data_type, dims=stub.dims)
        if stub.span:
            tensor.raw_data = self.tensors.key_of(stub.span)
        else:
            tensor.data_location = pb.TensorProto.EXTERNAL
        for key, value in stub.external_data:
            tensor.external_data.add(key=key, value=value)
        return tensor
