"""No operator broadcasts where its definition does not: each input gets other shapes, here and in ONNX Runtime."""

import numpy as np
import pytest
from node_trials import assert_close, f32, oracle, run, session_of
from shape_cases import CASES, GROUPED, i32, microsoft, spoiled, x

import ggml_py as gg

# By operator, the inputs whose shapes ONNX Runtime does not fully check. It ignores a part of them, reads beyond them
# or aborts, so it is not asked about a shape that we refuse.
UNCHECKED_THERE = {
    "Attention": "x4 x5",
    "CenterCropPad": "x1",
    "Compress": "x1",
    "DFT": "x0 x2",
    "Dropout": "x2",
    "DynamicQuantizeMatMul": "x4",
    "EmbedLayerNormalization": "x0 x8",
    "GatherND": "x0 x1",
    "GroupNormalization": "x1 x2",
    "GroupQueryAttention": "x7 x9",
    "MatMulBnb4": "x1 x2",
    "MatMulIntegerToFloat": "x6",
    "MaxRoiPool": "x0 x1",
    "MultiHeadAttention": "x2",
    "NegativeLogLikelihoodLoss": "x0 x1",
    "NonMaxSuppression": "x2 x3 x4",
    "ReduceSum": "x0",
    "Resize": "x2 x3",
    "ReverseSequence": "x0",
    "RoiAlign": "x0 x1 x2",
    "STFT": "x0 x2",
    "SkipLayerNormalization": "x0 x1",
    "SkipSimplifiedLayerNormalization": "x0 x1",
    "SoftmaxCrossEntropyLoss": "x0 x1",
    "Squeeze": "x1",
    "Upsample": "x1",
}

# By operator and input, the shapes that have one clear meaning although ONNX Runtime's CPU kernel does not give it.
ONLY_HERE = {
    ("Attention", "x3"): [(2, 4, 1, 5), (2, 4, 3, 1), (1, 12), (3, 1), (1,), (3,), (12,)],  # as the standard allows
    ("GroupQueryAttention", "x0"): [(3, 2, 128)],  # several new steps in each of several rows
    ("GroupQueryAttention", "x7"): [(9, 1)],  # any number of angles
    ("LRN", "x0"): [(3, 4, 5), (2, 3, 4), (1, 2, 3, 4, 5), (2, 2, 3, 4, 5), (2, 3, 4, 5, 1)],
    ("MultiHeadAttention", "x2"): [(2, 4, 5, 1), (2, 4, 5, 9), (2, 4, 5, 16)],  # values of another size than keys
    ("RotaryEmbedding", "x0"): [(2, 4, 3, 11)],  # the odd element stays
    **{(op, "x0"): [(3,), (1, 2, 3), (2, 2, 3)] for op in ("Gemm", "FusedGemm")},  # as from opset 29
    # An empty result:
    **{(op, "x0"): [(2, 3, 1, 5), (2, 3, 4, 1)] for op in ("Conv", "ConvInteger", "QLinearConv")},
    # One scale for each column of a batch of matrices:
    **{(op, "x1"): [(1, 4, 5), (2, 4, 5)] for op in ("MatMulInteger", "MatMulIntegerToFloat")},
    ("DynamicQuantizeMatMul", "x1"): [(1, 8, 5), (2, 8, 5)],
    ("QLinearMatMul", "x3"): [(1, 4, 5), (2, 4, 5)],
    # A scalar for a list of one:
    **{(op, "x0"): [()] for op in ("ConstantOfShape", "OneHot")},
    **{(op, "x1"): [()] for op in ("ReduceSum", "Slice", "Squeeze", "TopK")},
}


def answer_of(session, feeds):
    try:
        return session.run(None, feeds)
    except Exception:  # ONNX Runtime's errors have no common base
        return None


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_what_onnx_runtime_refuses_is_refused(case):
    model, valid = case.model()
    ours, theirs = session_of(model, "cpu"), oracle(model)
    assert_close(ours.run(None, valid), theirs.run(None, valid))
    for names, feeds in spoiled(valid):
        shape = feeds[names[0]].shape
        try:
            actual = ours.run(None, feeds)
        except (gg.InvalidArgument, gg.OutOfRange) as error:
            assert case.op in str(error)
            if names[0] not in UNCHECKED_THERE.get(case.op, "").split():
                assert answer_of(theirs, feeds) is None, f"{names} of shape {shape}: {error}"
            continue
        if shape not in ONLY_HERE.get((case.op, names[0]), ()):
            expected = answer_of(theirs, feeds)
            assert expected is not None, f"{names} of shape {shape} should be refused"
            assert_close(actual, expected)


def test_a_cache_of_another_head_size_is_refused_after_a_good_one(device):
    step, cache = (x(1, 1, 64), x(1, 1, 32), x(1, 1, 32)), x(1, 2, 8, 16)
    inputs = *step, cache, cache, i32([4]), i32(5)
    model, feeds = microsoft("GroupQueryAttention", *inputs, **GROUPED).model()
    session = session_of(model, device)
    session.run(None, feeds)
    message = r"past_key has shape \[1, 2, 8, 1\], and needs \[1, 2, any, 16\] to fit key \[1, 2, 1, 16\]"
    with pytest.raises(gg.InvalidArgument, match=message):
        session.run(None, feeds | {"x3": cache[..., :1], "x4": cache[..., :1]})


@pytest.mark.parametrize(("opset", "expected"), [(23, 2), (24, 1)])
def test_a_mask_of_one_column_is_broadcast_and_later_padded(device, opset, expected):
    q, k, v = np.zeros((1, 1, 1, 1), np.float32), np.zeros((1, 1, 2, 1), np.float32), f32([[[[1], [3]]]])
    assert run(device, "Attention", q, k, v, f32([[0]]), opset=opset).item() == expected
