"""A node that makes no sense is an error that names the node and the cause."""

import numpy as np
import pytest
from node_trials import ML, f32, i64, run

import ggml_py as gg

MATRIX, IMAGE = np.ones((2, 3), np.float32), np.ones((1, 2, 4, 4), np.float32)
RNN = (np.ones((2, 1, 3), np.float32), np.ones((1, 1, 3), np.float32), np.ones((1, 1, 1), np.float32))
CASES = [
    ("Add", [MATRIX, f32([1, 2])], {}, "do not broadcast"),
    ("Add", [MATRIX, i64(1)], {}, "float32 and int64"),
    ("Div", [i64([1, 2]), i64([1, 0])], {}, "divided by zero"),
    ("Reshape", [MATRIX, i64([4, -1])], {}, "cannot reshape"),
    ("Reshape", [MATRIX, f32([3, 2])], {}, "must be integers"),
    ("Squeeze", [MATRIX, i64([1])], {}, "cannot squeeze"),
    ("Transpose", [MATRIX], {"perm": [0, 0]}, "repeat"),
    ("Slice", [MATRIX, i64([0]), i64([1]), i64([0]), i64([0])], {}, "step cannot be 0"),
    ("Split", [MATRIX, i64([1, 1])], {"axis": 1, "outputs": 2}, "cannot split"),
    ("Pad", [MATRIX, i64([1, 1])], {}, "do not fit 2 axes"),
    ("Pad", [MATRIX, i64([0] * 4)], {"mode": "mirror"}, "mirror"),
    ("Gather", [MATRIX, i64([2])], {}, "out of range"),
    ("GatherElements", [MATRIX, i64([[-3]])], {}, "out of range"),
    ("ScatterND", [MATRIX, i64([[0, 3]]), f32([1])], {}, "out of range"),
    ("TopK", [MATRIX, i64([4])], {"outputs": 2}, "top 4 of 3"),
    ("ReduceSum", [MATRIX, i64([2])], {}, "axis 2"),
    ("ReduceSum", [MATRIX], {"keepdims": 2}, "keepdims=2"),
    ("Range", [f32(0), f32(1), f32(0)], {}, "steps of 0"),
    ("ConstantOfShape", [i64([-1])], {}, "-1"),
    ("Cast", [np.array(["one"], object)], {"to": 1}, "'one'"),
    ("Gemm", [MATRIX, MATRIX.T, np.ones((3, 2, 2), np.float32)], {}, "does not broadcast"),
    ("Einsum", [MATRIX], {"equation": "ijk"}, "ranks"),
    ("Conv", [IMAGE, np.ones((1, 3, 1, 1), np.float32)], {}, "does not fit"),
    ("Conv", [IMAGE, IMAGE], {"strides": [0, 1]}, "strides"),
    ("MaxPool", [IMAGE], {"kernel_shape": [7, 7]}, "larger than"),
    ("Resize", [IMAGE, None, f32([1, 1, -1, 1])], {}, "must be positive"),
    ("Resize", [IMAGE], {}, "4 scales or 4 sizes"),
    ("RoiAlign", [IMAGE, f32([[0, 0, 1, 1]]), i64([1])], {}, "out of range"),
    ("RNN", [*RNN, None, np.array([3], np.int32)], {"hidden_size": 1}, "from 0 to 2, not 3"),
    ("RNN", [*RNN, None, np.array([-1], np.int32)], {"hidden_size": 1}, "from 0 to 2, not -1"),
    ("RNN", RNN, {"hidden_size": 2}, "hidden size 2"),
    ("RNN", RNN, {"activations": ["Cosine"]}, "Cosine"),
    ("RegexFullMatch", [np.array(["a"], object)], {"pattern": "(a"}, "cannot compile"),
    ("StringNormalizer", [np.array(["I"], object)], {"locale": "tr_TR"}, "tr_TR"),
    ("OneHotEncoder", [i64([5])], {"domain": ML, "opset": 1, "cats_int64s": [1], "zeros": 0}, "5 is not one of"),
]


@pytest.mark.parametrize("fed", [lambda position: position == 0, lambda _: True], ids=["constant", "fed"])
@pytest.mark.parametrize(("op", "inputs", "settings", "cause"), CASES, ids=[f"{case[0]} {case[3]}" for case in CASES])
def test_refusal(device, op, inputs, settings, cause, fed):
    with pytest.raises(gg.Error, match=cause) as caught:
        run(device, op, *inputs, fed=fed, **settings)
    assert op in str(caught.value)
