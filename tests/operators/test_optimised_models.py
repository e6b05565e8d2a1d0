"""Small networks, after ONNX Runtime's own optimiser and quantisers have rewritten them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from node_trials import assert_close, f32, oracle, session_of
from onnx import numpy_helper, parser
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

HEADER = '<ir_version: 10, opset_import: ["": 21]>'
VISION = """
vision (float[batch, 3, 12, 12] x) => (float[batch, 5] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, stem, stem_bias)
    b = Relu (a)
    c = Conv <group = 8, pads = [1, 1, 1, 1]> (b, depthwise)
    d = LeakyRelu <alpha = 0.1> (c)
    e = Add (b, d)
    gate = Sigmoid (e)
    gated = Mul (e, gate)
    joined = Concat <axis = 1> (gated, d)
    f = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (joined)
    g = AveragePool <kernel_shape = [3, 3]> (f)
    h = GlobalAveragePool (g)
    features = Flatten (h)
    hidden = Gemm <transB = 1> (features, dense, dense_bias)
    positive = Relu (hidden)
    y = MatMul (positive, head)
}"""
TEXT = """
text (int64[batch, steps] x) => (float[batch, steps, 32] y)
<float half = {0.5}, float one = {1}, float root_2 = {1.4142135}, float root_32 = {5.656854}> {
    e = Gather (table, x)
    q = MatMul (e, query)
    keys = Transpose <perm = [0, 2, 1]> (e)
    raw = MatMul (q, keys)
    scores = Div (raw, root_32)
    weights = Softmax (scores)
    mixed = MatMul (weights, e)
    sum = Add (mixed, e)
    normal = LayerNormalization (sum, gain, shift)
    wide = MatMul (normal, up)
    u = Add (wide, up_bias)
    scaled = Div (u, root_2)
    erf = Erf (scaled)
    raised = Add (erf, one)
    product = Mul (u, raised)
    gelu = Mul (product, half)
    y = MatMul (gelu, down)
}"""
RECURRENT = """
recurrent (float[steps, batch, 6] x) => (float[steps, 2, batch, 4] y) {
    y = LSTM <direction = "bidirectional", hidden_size = 4> (x, w, r, b)
}"""
# fmt: off
NETWORKS = {
    "vision": (VISION, (3, 3, 12, 12), {"stem": (8, 3, 3, 3), "stem_bias": (8,), "depthwise": (8, 1, 3, 3),
                                        "dense": (7, 16), "dense_bias": (7,), "head": (7, 5)}),
    "text": (TEXT, (2, 7), {"table": (50, 32), "query": (32, 32), "gain": (32,), "shift": (32,), "up": (32, 64),
                            "up_bias": (64,), "down": (64, 32)}),
    "recurrent": (RECURRENT, (5, 2, 6), {"w": (2, 16, 6), "r": (2, 16, 4), "b": (2, 32)}),
}
# fmt: on
# Without VNNI, ONNX Runtime saturates on signed weights of more than 7 bits.
SIGNED_WEIGHTS = {"weight_type": QuantType.QInt8, "reduce_range": True}


def feeds_of(name, seed=0):
    random, shape = np.random.default_rng(seed), NETWORKS[name][1]
    return {"x": random.integers(0, 50, shape) if name == "text" else f32(random.standard_normal(shape))}


@pytest.fixture
def file(name, tmp_path):
    text, _, shapes = NETWORKS[name]
    model, random = parser.parse_model(HEADER + text), np.random.default_rng(0)
    for key, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(f32(random.normal(0, 0.4, shape)), key))
    for number, node in enumerate(model.graph.node):
        node.name = f"node{number}"
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def optimise(file):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(file.with_name("optimised.onnx"))
    onnxruntime.InferenceSession(file, options)
    return onnx.load(options.optimized_model_filepath)


def check(model, operators, name, device):
    assert set(operators.split()) <= {node.op_type for node in model.graph.node}
    feeds = feeds_of(name)
    assert_close(session_of(model, device).run(None, feeds), oracle(model).run(None, feeds))


@pytest.mark.parametrize(
    ("name", "operators"),
    [("vision", "FusedConv FusedGemm QuickGelu"), ("text", "FusedMatMul SkipLayerNormalization BiasGelu")],
)
def test_optimised(device, file, name, operators):
    check(optimise(file), operators, name, device)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("name", "operators", "once_optimised"),
    [
        ("vision", "DynamicQuantizeLinear ConvInteger MatMulInteger", "DynamicQuantizeMatMul"),
        ("text", "DequantizeLinear MatMulInteger", "DynamicQuantizeMatMul"),
        ("recurrent", "DynamicQuantizeLSTM", ""),
    ],
)
def test_quantised_dynamically(device, file, name, operators, once_optimised, per_channel):
    quantization.quantize_dynamic(file, file, per_channel=per_channel, **SIGNED_WEIGHTS)
    check(onnx.load(file), operators, name, device)
    check(optimise(file), once_optimised, name, device)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, name):
        self.feeds = (feeds_of(name, seed) for seed in range(1, 4))

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(
    ("name", "form", "activations", "operators"),
    [
        ("vision", QuantFormat.QDQ, QuantType.QInt8, "QuantizeLinear DequantizeLinear"),
        ("text", QuantFormat.QDQ, QuantType.QUInt8, "QuantizeLinear DequantizeLinear"),
        ("vision", QuantFormat.QOperator, QuantType.QUInt8,
         "QLinearConv QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearConcat QLinearAveragePool "
         "QLinearGlobalAveragePool QGemm QLinearMatMul"),
        ("text", QuantFormat.QOperator, QuantType.QUInt8, "QLinearMatMul QLinearSoftmax QLinearAdd"),
    ],
)  # fmt: skip
def test_quantised_statically(device, file, name, form, activations, operators):
    settings = {"quant_format": form, "activation_type": activations, "per_channel": True, **SIGNED_WEIGHTS}
    quantization.quantize_static(file, file, Samples(name), **settings)
    check(onnx.load(file), operators, name, device)


@pytest.mark.parametrize("name", ["text"])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("bits", "form", "kinds", "operators"),
    [
        (4, QuantFormat.QOperator, ("MatMul", "Gather"), "MatMulNBits GatherBlockQuantized"),
        (8, QuantFormat.QOperator, ("MatMul",), "MatMulNBits"),
        (4, QuantFormat.QDQ, ("MatMul",), "DequantizeLinear"),
    ],
)
def test_weights_quantised_in_blocks(device, file, name, symmetric, bits, form, kinds, operators):
    settings = DefaultWeightOnlyQuantConfig(16, symmetric, quant_format=form, op_types_to_quantize=kinds, bits=bits)
    quantiser = MatMulNBitsQuantizer(onnx.load(file), algo_config=settings)
    quantiser.process()
    check(quantiser.model.model, operators, name, device)
