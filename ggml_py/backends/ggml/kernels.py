"""ggml's operators as a plan names them. Each builds its node from tensors for the dispatch's operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ggml_py.backends.ggml.graphs import Tensors, as_tensor
from ggml_py.compiler.lowering import Lowering
from ggml_py.compiler.plan import Dispatch
from ggml_py.compiler.views import View
from ggml_py.core.enums import Prec, Type
from ggml_py.ir.sizes import hint
from ggml_py.raw import checked, ffi, lib

_CHUNK_ROWS = 4  # of a mul_mat's parameters
_SWEEP = 1 << 19  # bytes of weights: with fewer at a time, memory does not get up to speed
_MOST_VECTORS = 3  # with more, ggml has tiles


@dataclass(frozen=True)
class Operator:
    name: str
    parameters: tuple[Any, ...] = ()

    def node(self, tensors: Tensors, dispatch: Dispatch) -> Any:
        return tensors.place(self._build(tensors, *map(tensors.new, dispatch.reads)), dispatch.write)

    def _build(self, tensors: Tensors, *sources: Any) -> Any:
        parameters = (ffi.NULL if each is None else each for each in self.parameters)
        return getattr(checked, f"ggml_{self.name}")(tensors.context, *sources, *parameters)


@dataclass(frozen=True)
class InFloat32(Operator):
    """A matmul or a convolution. Left to itself, Vulkan rounds their operands and sums to float16."""

    def _build(self, tensors: Tensors, *sources: Any) -> Any:
        node = super()._build(tensors, *sources)
        lib.ggml_prec_set_acc(node, Prec.F32)
        lib.ggml_prec_set_src(node, Prec.F32, 1)
        return node


@dataclass(frozen=True)
class MaskedSoftmax(Operator):
    def _build(self, tensors: Tensors, *sources: Any) -> Any:
        (scores, *_), (scale,) = sources, self.parameters
        # ggml's constructor insists on dense operands, but the operator follows strides.
        node = checked.ggml_soft_max_ext(
            tensors.context, lib.ggml_dup_tensor(tensors.context, scores), ffi.NULL, scale, 0
        )
        for position, source in enumerate(sources):
            node.src[position] = source
        return node


@dataclass(frozen=True)
class FlashAttention(Operator):
    """After queries, keys and values may come a mask, and then each key's place, or -1 for one that is unused."""

    def _build(self, tensors: Tensors, *sources: Any) -> Any:
        node = checked.ggml_flash_attn_ext(tensors.context, *sources[:3], ffi.NULL, *self.parameters, 0, 0)
        for position, source in zip((3, 5), sources[3:]):  # the operator follows their strides
            node.src[position] = source
        return node


@dataclass(frozen=True)
class Converting(Operator):
    """A copy into another type. Bytes stand for Q8_0: each row is then one block, in the source too."""

    def node(self, tensors: Tensors, dispatch: Dispatch) -> Any:
        (source,), target = map(tensors.new, dispatch.reads), tensors.new(dispatch.write)
        for tensor in source, target:
            if tensor.type == lib.GGML_TYPE_I8:
                tensor.type, tensor.ne[0], tensor.nb[0] = Type.Q8_0, lib.ggml_blck_size(Type.Q8_0), tensor.ne[0]
        target.op, target.src[0], target.src[1] = lib.GGML_OP_CPY, source, target
        return target


@dataclass(frozen=True)
class SetRows(Operator):
    def node(self, tensors: Tensors, dispatch: Dispatch) -> Any:
        node = checked.ggml_set_rows(tensors.context, *map(tensors.new, (dispatch.write, *dispatch.reads)))
        return tensors.place(node, dispatch.write)


@dataclass(frozen=True)
class SumOfRows(Operator):
    def _build(self, tensors: Tensors, *sources: Any) -> Any:
        return super()._build(tensors, sources[0], lib.ggml_new_tensor_1d(tensors.context, Type.F32, sources[0].ne[0]))


@dataclass(frozen=True)
class ChannelsLastDepthwise(Operator):
    def _build(self, tensors: Tensors, *sources: Any) -> Any:
        kernel = sources[0]
        kernel.nb[2] = kernel.nb[3]  # ggml looks for the channels' stride on this axis of length 1
        return super()._build(tensors, *sources)


@dataclass(frozen=True)
class QuantizedOperator(Operator):
    """mul_mat or get_rows, whose first operand is the bytes of a matrix of this type and width."""

    format: Type = Type.Q8_0
    width: int = 0

    def node(self, tensors: Tensors, dispatch: Dispatch) -> Any:
        (matrix, second), multiplies = map(tensors.new, dispatch.reads), self.name == "mul_mat"
        matrix.type, matrix.ne[0], matrix.nb[0] = self.format, self.width, lib.ggml_type_size(self.format)
        matrix.extra = tensors.binding.weights(dispatch.reads[0].buffer).tensor_extra or ffi.NULL
        second.type = Type.F32 if multiplies else Type.I32  # of a 64-bit index, ggml reads the lower half
        node = self._build(tensors, matrix, second)
        if multiplies and (vectors := hint(dispatch.write.shape[-2])) <= _MOST_VECTORS:
            node.op_params[_CHUNK_ROWS] = _SWEEP // (vectors * matrix.nb[1])  # each further vector finds them in cache
        return tensors.place(node, dispatch.write)


@dataclass(frozen=True)
class ExpertOperator(QuantizedOperator):
    def node(self, tensors: Tensors, dispatch: Dispatch) -> Any:
        matrices, rows, ids = map(tensors.new, dispatch.reads)
        matrices.type, matrices.ne[0], matrices.nb[0] = self.format, self.width, lib.ggml_type_size(self.format)
        return tensors.place(self._build(tensors, matrices, rows, ids), dispatch.write)


def add_operator(on: Lowering, operator: Operator, reads: Sequence[View], write: View, detail: str = "") -> None:
    work = sum(view.size for view in (*reads, write))
    label = f"ggml {operator.name} {detail}".rstrip()
    on.add(operator, [as_tensor(view) for view in reads], as_tensor(write), label, write.shape, work)
