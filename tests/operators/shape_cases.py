"""A valid call of each operator whose inputs' shapes depend on each other, and the ways to spoil one."""

from typing import NamedTuple

import numpy as np
from node_trials import f32, i64, one_node

_random = np.random.default_rng(0)


def x(*shape):
    return f32(_random.uniform(0.1, 1, shape))


def u8(*shape):
    return _random.integers(0, 100, shape).astype(np.uint8)


def ids(*shape, dtype=np.int64):
    return _random.integers(0, 2, shape).astype(dtype)


def i32(values):
    return np.array(values, np.int32)


def operand(*shape, each=()):
    """Levels, with their scale and zero point."""
    return u8(*shape), x(*each) / 50, u8(*each)


class Case(NamedTuple):
    op: str
    inputs: tuple
    settings: dict

    def model(self):
        """Every input is fed, and may have any shape."""
        model, feeds = one_node(self.op, *self.inputs, fed=lambda _: True, **self.settings)
        for each in model.graph.input:
            each.type.tensor_type.ClearField("shape")
        return model, feeds


def onnx(op, *inputs, **settings):
    return Case(op, inputs, {"opset": 24} | settings)


def microsoft(op, *inputs, **settings):
    return Case(op, inputs, {"domain": "com.microsoft", "opset": 1} | settings)


def other_shapes(shape):
    resized = [(*shape[:at], n, *shape[at + 1 :]) for at, size in enumerate(shape) for n in (1, size + 1, size * 2)]
    ranks = [(), (1,), shape[1:], shape[:-1], (1, *shape), (2, *shape), (*shape, 1), (int(np.prod(shape)),)]
    return [each for each in dict.fromkeys(resized + ranks) if each != shape]


def spoiled(feeds):
    """The names of some inputs, and feeds in which those have another shape. Keys and values also change together."""
    alike = [
        tuple(name for name in feeds if (feeds[name].shape, feeds[name].dtype) == (value.shape, value.dtype))
        for value in feeds.values()
        if value.ndim
    ]
    for names in dict.fromkeys([*((name,) for name in feeds), *alike]):
        for shape in other_shapes(feeds[names[0]].shape):
            yield names, feeds | {name: np.resize(feeds[name], shape) for name in names}


IMAGE, ROWS, Y = x(2, 3, 4, 5), x(2, 3, 8), operand()[1:]
LENGTHS, STATE = i32([3, 2]), x(2, 2, 4)
BOTH_WAYS = {"direction": "bidirectional", "hidden_size": 4}
QKV = x(2, 3, 32), x(2, 5, 32), x(2, 5, 24)
GROUPED = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
STEP, CACHE = (x(3, 1, 64), x(3, 1, 32), x(3, 1, 32)), (x(3, 2, 5, 16), x(3, 2, 5, 16))
TABLES, TOKENS = (x(9, 8), x(7, 8), x(4, 8), x(8), x(8)), (ids(2, 3, dtype=np.int32), ids(2, 3, dtype=np.int32))
BLOCKS = {"K": 64, "N": 3, "bits": 4, "block_size": 16}

CASES = [
    onnx("Add", x(2, 3), x(3)),
    onnx("AffineGrid", x(4, 2, 3), i64([4, 1, 5, 6])),
    onnx("Attention", x(2, 4, 3, 8), x(2, 2, 5, 8), x(2, 2, 5, 6), x(2, 4, 3, 5)),
    onnx("Attention", x(2, 4, 3, 8), x(2, 2, 5, 8), x(2, 2, 5, 6), None, None, None, i64([5, 4])),
    onnx("Attention", *QKV, x(3, 12), x(2, 4, 7, 8), x(2, 4, 7, 6), q_num_heads=4, kv_num_heads=4, outputs=3),
    onnx("BatchNormalization", IMAGE, *x(4, 3)),
    onnx("BatchNormalization", IMAGE, *x(4, 3), training_mode=1, outputs=3),
    onnx("BatchNormalization", IMAGE, *x(4, 3), opset=7),
    onnx("BatchNormalization", IMAGE, *x(4, 3, 4, 5), opset=7, spatial=0),
    onnx("CenterCropPad", x(3, 4), i64([2, 5])),
    onnx("Clip", x(2, 3), f32(0.3), f32(0.6)),
    onnx("Col2Im", x(2, 12, 6), i64([3, 4]), i64([2, 2])),
    onnx("Compress", x(3, 4), ids(3, dtype=bool), axis=0),
    onnx("Concat", x(2, 3), x(2, 4), axis=1),
    onnx("ConstantOfShape", i64([2, 3])),
    onnx("Conv", IMAGE, x(4, 3, 2, 2), x(4)),
    onnx("ConvInteger", u8(2, 3, 4, 5), u8(4, 3, 2, 2), u8(), u8()),
    onnx("ConvTranspose", IMAGE, x(3, 4, 2, 2), x(4)),
    onnx("CumSum", x(2, 3), i64(1)),
    onnx("DFT", x(2, 6, 2), i64(4), i64(1)),
    onnx("DeformConv", IMAGE, x(6, 3, 2, 2), x(2, 8, 3, 4), x(6), x(2, 4, 3, 4)),
    onnx("DepthToSpace", x(2, 8, 3, 5), blocksize=2),
    onnx("DequantizeLinear", *operand(2, 3, 4, each=(3,))),
    onnx("DequantizeLinear", *operand(2, 6, each=(2, 3)), block_size=2),
    onnx("Det", x(2, 3, 3)),
    onnx("Dropout", x(2, 3), f32(0), np.array(True)),
    onnx("Einsum", x(2, 3, 4), x(2, 4, 5), equation="bij,bjk->bik"),
    onnx("Einsum", x(2, 3, 4), x(2, 4, 5), equation="...ij,...jk->...ik"),
    onnx("Expand", x(3, 1), i64([3, 3])),
    onnx("GRU", x(3, 2, 5), x(2, 12, 5), x(2, 12, 4), x(2, 24), LENGTHS, STATE, **BOTH_WAYS),
    onnx("GatherElements", x(3, 4), ids(2, 4)),
    onnx("GatherND", x(3, 4, 5), ids(3, 2, 1), batch_dims=1),
    onnx("Gemm", x(2, 3), x(3, 4), x(2, 4)),
    onnx("Gemm", x(2, 3), x(3, 4), x(4), beta=0.0),
    onnx("GlobalAveragePool", x(2, 3, 4)),
    onnx("GlobalMaxPool", x(2, 3, 4)),
    onnx("GridSample", IMAGE, x(2, 6, 7, 2)),
    onnx("GroupNormalization", x(2, 6, 4), x(6), x(6), num_groups=3),
    onnx("InstanceNormalization", IMAGE, x(3), x(3)),
    onnx("LRN", IMAGE, size=3),
    onnx("LSTM", x(3, 2, 5), x(2, 16, 5), x(2, 16, 4), x(2, 32), LENGTHS, STATE, STATE, x(2, 12), **BOTH_WAYS),
    onnx("LayerNormalization", IMAGE, x(4, 5), x(4, 5), axis=2),
    onnx("MatMul", x(2, 3, 4), x(2, 4, 5)),
    onnx("MatMulInteger", u8(2, 3, 4), u8(4, 5), u8(), u8(5)),
    onnx("MatMulInteger", u8(2, 3, 4), u8(2, 4, 5), u8(), u8(2, 1, 5)),
    onnx("MaxPool", IMAGE, kernel_shape=[2, 2]),
    onnx("MaxRoiPool", IMAGE, f32([[0, 0, 0, 1, 1], [1, 1, 1, 1, 1]]), pooled_shape=[2, 2], opset=21),
    onnx("MaxUnpool", x(1, 1, 2), i64([[[0, 2]]]), i64([1, 1, 4]), kernel_shape=[2], strides=[2]),
    onnx("NegativeLogLikelihoodLoss", x(2, 3, 4), ids(2, 4), x(3), opset=21),
    onnx("NonMaxSuppression", x(2, 5, 4), x(2, 3, 5), i64([2]), f32([0.5]), f32([0.2])),
    onnx("OneHot", ids(2, 3), i64(4), f32([2, 5])),
    onnx("PRelu", -IMAGE, x(3, 1, 1)),
    onnx("Pad", x(2, 3), i64([1, 0, 0, 1]), f32(2), i64([0, 1])),
    onnx("QLinearConv", *operand(2, 3, 4, 5), u8(4, 3, 2, 2), x(4) / 50, np.uint8([3] * 4), *Y, ids(4, dtype=np.int32)),
    onnx("QLinearMatMul", *operand(2, 3, 4), *operand(4, 5, each=(5,)), *Y),
    onnx("QuantizeLinear", x(2, 3, 4), x(3) / 50, u8(3)),
    onnx("QuantizeLinear", x(2, 6), x(2, 3) / 50, u8(2, 3), block_size=2),
    onnx("RMSNormalization", IMAGE, x(4, 5), axis=2),
    onnx("RNN", x(3, 2, 5), x(2, 4, 5), x(2, 4, 4), x(2, 8), LENGTHS, STATE, **BOTH_WAYS),
    onnx("Range", f32(0), f32(3), f32(1)),
    onnx("ReduceSum", x(2, 3, 4), i64([0, 2])),
    onnx("Reshape", x(2, 3), i64([3, -1])),
    onnx("Resize", IMAGE, None, f32([1, 1, 2, 2])),
    onnx("Resize", IMAGE, None, None, i64([2, 3, 8, 10])),
    onnx("ReverseSequence", x(3, 2, 4), i64([3, 2])),
    onnx("RoiAlign", IMAGE, f32([[0, 0, 2, 2], [1, 1, 3, 3], [0, 1, 2, 3]]), ids(3), opset=21),
    onnx("RotaryEmbedding", x(2, 4, 3, 10), x(7, 5), x(7, 5), ids(2, 3)),
    onnx("RotaryEmbedding", x(2, 3, 20), x(2, 3, 5), x(2, 3, 5), num_heads=2),
    onnx("STFT", x(2, 12, 1), i64(2), x(4), i64(4)),
    onnx("ScatterElements", x(3, 4), ids(1, 4), x(1, 4), reduction="add"),
    onnx("ScatterND", x(3, 4, 5), ids(2, 2), x(2, 5), reduction="add"),
    onnx("SimplifiedLayerNormalization", IMAGE, x(5)),
    onnx("Slice", x(3, 4), i64([0, 1]), i64([2, 3]), i64([0, 1]), i64([1, 1])),
    onnx("SoftmaxCrossEntropyLoss", x(2, 3, 4), ids(2, 4), x(3)),
    onnx("SpaceToDepth", x(2, 3, 4, 6), blocksize=2),
    onnx("Split", x(5, 2), i64([2, 3]), outputs=2),
    onnx("SplitToSequence", x(5, 2), i64([2, 3])),
    onnx("Squeeze", x(1, 3, 1), i64([0, 2])),
    onnx("TensorScatter", x(2, 3, 6, 4), x(2, 3, 2, 4), i64([1, 3])),
    onnx("Tile", x(2, 3), i64([2, 1])),
    onnx("TopK", x(2, 5), i64([2]), outputs=2),
    onnx("Trilu", x(3, 4), i64(1)),
    onnx("Unsqueeze", x(2, 3), i64([0, 2])),
    onnx("Upsample", IMAGE, f32([1, 1, 2, 2]), opset=9),
    onnx("Where", ids(2, 3, dtype=bool), x(3), x(2, 1)),
    microsoft("Attention", ROWS, x(8, 48), x(48), 1 - ids(2, 3, dtype=np.int32), None, x(2, 4, 3, 3), num_heads=4),
    microsoft("Attention", ROWS, x(8, 48), x(48), i32([7, 6]), x(2, 2, 4, 5, 4), num_heads=4, outputs=2),
    microsoft("Attention", ROWS, x(8, 48), x(48), ids(2, 3, 3, dtype=np.int32) + 1, num_heads=4),
    microsoft("BiasGelu", ROWS, x(8)),
    microsoft(
        "DynamicQuantizeLSTM", x(3, 2, 5), u8(2, 5, 16), u8(2, 4, 16), x(2, 32), LENGTHS, STATE, STATE, x(2, 12),
        x(2, 16) / 99, np.full((2, 16), 50, np.uint8), x(2) / 99, np.uint8([50, 50]), **BOTH_WAYS,
    ),
    microsoft("DynamicQuantizeMatMul", ROWS, *operand(8, 5, each=(5,)), x(5)),
    microsoft("EmbedLayerNormalization", *TOKENS, *TABLES, TOKENS[0] * 0 + 1, TOKENS[1], outputs=2),
    microsoft("FastGelu", ROWS, x(8)),
    microsoft("FusedConv", IMAGE, x(6, 3, 2, 2), x(6), x(2, 6, 3, 4), activation="Relu"),
    microsoft("FusedGemm", x(2, 3), x(3, 4), x(4), activation="Relu"),
    microsoft("FusedMatMul", x(2, 3, 4), x(2, 5, 4), transB=1),
    microsoft("FusedMatMul", x(3, 2, 4), x(2, 4, 5), transBatchA=1),
    microsoft("GatherBlockQuantized", u8(5, 32), ids(3), x(5, 4), u8(5, 2), block_size=16),
    microsoft("GatherBlockQuantized", u8(5, 32), ids(3), x(5, 2), u8(5, 2), block_size=16, bits=8),
    microsoft("GroupQueryAttention", *STEP, *CACHE, i32([5, 4, 3]), i32(6), **GROUPED),
    microsoft("GroupQueryAttention", *STEP, *CACHE, i32([3, 3, 2]), i32(4), **GROUPED),
    microsoft("GroupQueryAttention", x(3, 1, 128), None, None, *CACHE, i32([5, 5, 5]), i32(6), **GROUPED),
    microsoft(
        "GroupQueryAttention", x(3, 5, 64), x(3, 5, 32), x(3, 5, 32), None, None, i32([4, 4, 4]), i32(5),
        x(9, 8), x(9, 8), None, x(3, 4, 5, 5), x(4), do_rotary=1, **GROUPED,
    ),
    microsoft(
        "GroupQueryAttention", *STEP, *CACHE, i32([5, 5, 5]), i32(6), *x(2, 9, 8), ids(3, 1), do_rotary=1, **GROUPED
    ),
    microsoft("MatMulBnb4", x(2, 5, 64), u8(96), x(12), K=64, N=3, block_size=16, quant_type=1),
    microsoft("MatMulIntegerToFloat", u8(2, 3, 4), u8(4, 5), x(), x(5), u8(), u8(5), x(5)),
    microsoft("MatMulNBits", x(2, 5, 64), u8(3, 4, 8), x(3, 4), u8(3, 2), **BLOCKS),
    microsoft("MatMulNBits", x(2, 5, 64), u8(3, 4, 8), x(3, 4), x(3, 4), ids(64, dtype=np.int32), **BLOCKS),
    microsoft("MultiHeadAttention", *QKV, x(88), ids(2, 5, dtype=np.int32) + 1, x(2, 4, 3, 5), num_heads=4),
    microsoft("MultiHeadAttention", *QKV, None, ids(2, 3, 5, dtype=np.int32) + 1, num_heads=4),
    microsoft("MultiHeadAttention", QKV[0], x(2, 4, 5, 8), x(2, 4, 5, 8), None, i32([5, 4]), num_heads=4),
    microsoft("MultiHeadAttention", *x(3, 2, 3, 32), None, None, None, *x(2, 2, 4, 5, 8), num_heads=4, outputs=3),
    microsoft("QAttention", u8(2, 3, 8), u8(8, 48), x(48), Y[0], x(48) / 99, i32([3, 2]), u8(), u8(48), num_heads=4),
    microsoft(
        "QEmbedLayerNormalization", *TOKENS, *(u8(*each.shape) for each in TABLES), TOKENS[0] * 0 + 1, *x(5), *u8(5),
        outputs=2,
    ),
    microsoft("QGemm", *operand(3, 4), *operand(4, 5, each=(5,)), ids(3, 5, dtype=np.int32), *Y),
    microsoft("QLinearAdd", *operand(2, 3), *operand(3), *Y),
    microsoft("QLinearAveragePool", *operand(2, 2, 4, 5), *Y, kernel_shape=[2, 2]),
    microsoft("QLinearConcat", *Y, *operand(3, 2), *operand(4, 2), axis=0),
    microsoft("QLinearGlobalAveragePool", *operand(2, 2, 4), *Y),
    microsoft("QLinearLeakyRelu", *operand(3, 2), *Y),
    microsoft("QLinearSigmoid", *operand(3, 2), *Y),
    microsoft("QLinearWhere", ids(3, 2, dtype=bool), *operand(3, 2), *operand(2), *Y),
    microsoft("RotaryEmbedding", x(2, 3, 20), ids(2, 3), x(7, 5), x(7, 5)),
    microsoft("RotaryEmbedding", x(2, 4, 3, 10), i64([1]), x(7, 2), x(7, 2), num_heads=4, rotary_embedding_dim=4),
    microsoft("SkipLayerNormalization", ROWS, x(2, 3, 8), *x(3, 8)),
    microsoft("SkipSimplifiedLayerNormalization", ROWS, x(2, 3, 8), *x(2, 8)),
]  # fmt: skip
