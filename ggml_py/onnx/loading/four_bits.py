"""MatMulNBits' weights as ggml's blocks, with their levels unchanged."""

import numpy as np

from ggml_py.core.enums import Type
from ggml_py.core.quantize import Quantized
from ggml_py.onnx.loading.functions import opsets_of
from ggml_py.onnx.loading.protos import integer_attribute, messages_in, pb
from ggml_py.onnx.loading.tensors import SMALLEST_QUANTIZED, TensorReader
from ggml_py.onnx.loading.weight_scales import LARGEST_WEIGHT, factors_for, multiply_by
from ggml_py.onnx.registry import NEWEST_OPSETS

_BLOCK = 32  # elements of Q4_0 and Q5_0
_Q4_ZERO, _Q5_ZERO = 8, 16  # their levels that stand for zero
_INT8_ACTIVATIONS = 4  # an accuracy_level
_ATTRIBUTES = {"K", "N", "accuracy_level", "bits", "block_size"}
_SCALE_EXPONENT = 11  # 16 levels of a smaller scale stay within float16
_SMALLEST_SCALE = 2.0**-14  # float16's smallest with all its bits


def keep_four_bits(model: pb.ModelProto, tensors: TensorReader, *, always: bool) -> None:
    """ggml rounds the other operand to 8 bits, so the user or the node must have allowed that."""
    graph = model.graph
    nodes = [
        node
        for node in graph.node
        if (node.op_type, node.domain) == ("MatMulNBits", "com.microsoft")
        and (always or integer_attribute(node, "accuracy_level") == _INT8_ACTIVATIONS)
    ]
    if not nodes:
        return
    operands, inputs = {name for node in nodes for name in node.input[1:4]}, {each.name for each in graph.input}
    initializers = {each.name: each for each in graph.initializer if each.name not in inputs}
    for node in nodes:
        _make_plain_product(graph, node, initializers, tensors)
    if "" not in opsets_of(model):
        model.opset_import.add(domain="", version=NEWEST_OPSETS[""])
    operands -= {name for node in messages_in(graph, pb.NodeProto) for name in node.input}
    operands -= inputs | {each.name for inner in messages_in(graph, pb.GraphProto) for each in inner.output}
    for at in reversed([at for at, each in enumerate(graph.initializer) if each.name in operands]):
        del graph.initializer[at]


def _make_plain_product(
    graph: pb.GraphProto, node: pb.NodeProto, initializers: dict[str, pb.TensorProto], tensors: TensorReader
) -> None:
    """If its levels can move into Q4_0 or Q5_0 blocks unchanged."""
    depth, width, block = (integer_attribute(node, name) for name in ("K", "N", "block_size"))
    a, packed, scales, zeros, order, bias = (*node.input, *[""] * 6)[:6]
    given = [packed, scales, *[zeros] * bool(zeros)]
    is_plain = integer_attribute(node, "bits", 4) == 4 and {each.name for each in node.attribute} <= _ATTRIBUTES
    has_blocks = (
        block > 0 and block % _BLOCK == depth % block == 0 and depth > 0 and depth * width >= SMALLEST_QUANTIZED
    )
    if order or len(node.output) != 1 or not (is_plain and has_blocks and initializers.keys() >= set(given)):
        return
    stored = _four_bit_blocks(width, depth, block, *(tensors.read(initializers[name]) for name in given))
    if stored is None:
        return
    (blocks, factors), name = stored, f"{node.output[0]} weights"
    matrix = graph.initializer.add(name=name, data_type=pb.TensorProto.FLOAT, dims=[depth, width])
    tensors.hold(matrix, blocks, "columns")
    if factors is not None:
        multiply_by(graph, matrix, factors, by_columns=True)
    if bias and not (bias in initializers and list(initializers[bias].dims) == [width]):
        bias = _checked_bias(graph, node)
    node.op_type, node.domain, node.input[:] = "Gemm" if bias else "MatMul", "", [a, name, *[bias] * bool(bias)]
    del node.attribute[:]


def _checked_bias(graph: pb.GraphProto, node: pb.NodeProto) -> str:
    """Gemm would broadcast a bias of the wrong shape. The operator itself, with empty weights, refuses it."""
    name, nothing = f"{node.output[0]} bias", f"{node.output[0]} no weights"
    graph.initializer.add(name=nothing, data_type=pb.TensorProto.UINT8, dims=[0])
    check = graph.node.add()
    check.CopyFrom(node)
    check.input[1], check.input[3], check.output[0] = nothing, "", name
    return name


def _four_bit_blocks(
    rows: int, depth: int, block: int, packed: np.ndarray, scales: np.ndarray, zeros: np.ndarray | None = None
) -> tuple[Quantized, np.ndarray | None] | None:
    """The scales are rounded to float16, after division by a factor for each row if they are beyond its range.

    A level less its zero point takes 5 bits. Q4_1 would need only 4, but rounds its offset and the activations' sum, so
    that a weight of zero lets a large activation through.

    None if an operand has another form, or a scale would not survive.
    """
    count = depth // block
    if (packed.dtype, packed.shape) != (np.uint8, (rows, count, block // 2)):
        return None
    if not _is_table(scales, np.float32, rows, count):
        return None
    scales, factors = scales.reshape(rows, count), None
    if not np.abs(scales).max() < LARGEST_WEIGHT:
        return None
    if not _suit_float16(scales):
        factors = factors_for(np.abs(scales).max(1), _SCALE_EXPONENT)
        if not _suit_float16(scales, factors[:, None]):
            return None
        scales = scales / factors[:, None]
    kind, levels = Type.Q4_0, _nibbles(packed.reshape(rows, -1, _BLOCK // 2))
    fields = [scales[..., None].astype(np.float16).repeat(block // _BLOCK, 1).view(np.uint8)]
    if zeros is not None:
        if not _is_table(zeros, np.uint8, rows, (count + 1) // 2):
            return None
        zeros = _nibbles(zeros.reshape(rows, -1))[:, :count, None]
        if (zeros != _Q4_ZERO).any():
            kind, levels = Type.Q5_0, levels + (_Q5_ZERO - zeros).repeat(block // _BLOCK, 1)
            fields.append(np.packbits(levels >> 4, -1, bitorder="little"))
    fields.append(levels[..., : _BLOCK // 2] & 15 | levels[..., _BLOCK // 2 :] << 4)
    return Quantized(kind, np.concatenate(fields, -1).reshape(rows, -1)), factors


def _is_table(values: np.ndarray, dtype: type, rows: int, columns: int) -> bool:
    return values.dtype == dtype and values.shape in ((rows, columns), (rows * columns,))


def _suit_float16(scales: np.ndarray, factors: np.ndarray | float = 1) -> bool:
    sizes = np.abs(scales) / factors
    return bool(((scales == 0) | ((sizes >= _SMALLEST_SCALE) & (sizes < 2**_SCALE_EXPONENT))).all())


def _nibbles(packed: np.ndarray) -> np.ndarray:
    return np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
