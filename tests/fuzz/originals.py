"""The small, valid files that the fuzzer damages."""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from hypothesis import HealthCheck, given, settings
from onnx import helper, numpy_helper

import ggml_py as gg

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("operators", "session")]
from drawn_models import drawn_models
from small_models import model, normal
from test_random_graphs import graphs

DRAWS = 12

# What the tests of single operators do not draw. Each takes some of INPUTS.
INPUTS = {"x": normal(2, 64), "image": normal(1, 2, 4, 4), "n": np.array(3), "ids": np.array([1, 0])}
BODIES = [
    "h = MatMul(x, w) y = Gather(w, ids) z = Gemm<transB = 1>(h, w)",
    "t = local.Scale<by = 2.0>(x) y = local.Twice(t) z = local.Twice(image)",
    """y, z = Loop(n, , x) <body = b (int64 i, bool c, float[2,64] s) => (bool c, float[2,64] r, float[64] row) {
        r = MatMul(s, w) row = Gather(w, i) }>""",
    """c = Cast<to = 9>(n) z = Size(x) y = If(c) <then_branch = t () => (float p) { p = MatMul(x, w) },
        else_branch = e () => (float q) { q = local.Twice(x) }>""",
    """y, z = Scan<num_scan_inputs = 1, scan_input_axes = [1], body = b (float s, float e)
        => (float r, float o) { r = Neg(s) o = Abs(e) }>(x, image)""",
    """s = SplitToSequence<axis = 1>(x, n) t = SequenceInsert(s, x, n) u = SequenceErase(t, n) y = SequenceAt(u, n)
        m = SequenceMap(u) <body = b (float e) => (float r) { r = Relu(e) }> z = ConcatFromSequence<axis = 1>(m)""",
    """e = SequenceEmpty() s = SequenceConstruct(x, x) l = SequenceLength(s) o = Optional(l)
        y = OptionalHasElement(o) z = OptionalGetElement(o)""",
    """s = Shape(x) t = Mul(s, n) c = ConstantOfShape(t) y = ReduceSum(c) p = ReduceProd<keepdims = 0>(t)
        z = Range(n, p, n)""",
    "r = RandomNormal<shape = [2, 64]>() u = RandomUniformLike(x) y = Bernoulli(u) z = Multinomial<sample_size = 2>(r)",
    "y, z = SoftmaxCrossEntropyLoss(x, ids)",
    "y = NegativeLogLikelihoodLoss(x, ids) z = Det(image)",
    """p, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(image) z = MeanVarianceNormalization(image)
        y = MaxUnpool<kernel_shape = [2, 2], strides = [2, 2]>(p, i)""",
    """k = Constant<value_strings = ["a b", "C"]>() t = Gather(k, ids) y = StringNormalizer<stopwords = ["C"]>(t)
        z = Add(x, sparse)""",
]
FUNCTIONS = """
<domain: "local", opset_import: ["": 21]>
Scale <by> (a) => (b) { k = Constant<value_float: float = @by>() b = Mul(a, k) }
<domain: "local", opset_import: ["": 21, "local": 1]>
Twice (a) => (b) { t = local.Scale<by = 1.0>(a) b = Add(t, t) }
"""


class Original(NamedTuple):
    content: bytes
    runs: list[dict]  # feeds


def originals(folder):
    """By kind. External data is written to the folder."""
    composed = [_composed(body) for body in BODIES]
    runs = [INPUTS, INPUTS | {"x": normal(2, 64, seed=1), "image": normal(3, 2, 4, 4), "n": np.array(2)}]
    kinds = {
        "operator": [Original(proto.SerializeToString(), [feeds]) for proto, feeds in drawn_models(DRAWS)],
        "graph": _graphs(),
        "composed": [Original(proto.SerializeToString(), runs) for proto in composed],
        "gguf": [],
    }
    for weights in None, "f16", "q8_0", "q4_0":
        for proto in composed[0], composed[2]:
            gg.convert(proto, folder / "converted", weights)
            kinds["gguf"].append(Original((folder / "converted").read_bytes(), runs))
    metadata = {"name": "a", "names": ["a", "bc"], "general.alignment": 32, "floats": np.ones(3), "flag": True}
    gg.write_gguf(folder / "plain", {"a": normal(2, 3), "b": gg.quantize(normal(1, 256), gg.Type.Q4_K)}, metadata)
    kinds["gguf"].append(Original((folder / "plain").read_bytes(), runs))
    onnx.save(composed[0], folder / "outside", save_as_external_data=True, location="weights")
    kinds["composed"].append(Original((folder / "outside").read_bytes(), runs))
    return kinds


def _composed(body):
    ports = "(float[2,64] x, float[b,2,4,4] image, int64 n, int64[k] ids) => (float y, float z)"
    proto = model(f"g {ports} {{ {body} }}{FUNCTIONS * ('local' in body)}", 21)
    if " w)" in body or "(w," in body:
        proto.graph.initializer.append(numpy_helper.from_array(normal(64, 64), "w"))
    if "sparse" in body:
        parts = numpy_helper.from_array(normal(2), "sparse"), numpy_helper.from_array(np.array([1, 5]))
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 64]))
    return proto


def _graphs():
    drawn = []

    @settings(max_examples=50, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(graphs())
    def draw(case):
        drawn.append(Original(case[0].SerializeToString(), case[1][:2]))

    draw()
    return drawn
