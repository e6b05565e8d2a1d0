"""An index out of range is an error that names the node, wherever the index comes from."""

from typing import Any, NamedTuple

import numpy as np
import pytest
from node_trials import ML, assert_close, f32, i64, one_node, oracle, session_of
from onnx import helper, numpy_helper

import ggml_py as gg

MICROSOFT = "com.microsoft"
SIZE = 5  # of the axis that each case's indices select from


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)


class Case(NamedTuple):
    op: str
    inputs: list  # with `...` for the indices
    indices: np.ndarray
    settings: dict[str, Any]
    from_end: bool = False


TABLE, IMAGES, HEADS, ANGLES = floats(SIZE, 4), floats(SIZE, 1, 4, 4), floats(1, 2, 2, 8), floats(SIZE, 4)
CASES = [
    Case("Gather", [TABLE, ...], i64([1, 4]), {}, True),
    Case("Gather", [TABLE.T, ...], np.int32(3), {"axis": 1}, True),
    Case("Gather", [i64(range(SIZE)), ...], i64([1, 4]), {}, True),
    Case("GatherElements", [TABLE, ...], i64([[1, 4]]), {}, True),
    Case("GatherND", [TABLE.T, ...], i64([[1, 4]]), {}, True),
    Case("GatherND", [TABLE.T, ...], i64([[1], [4], [0], [2]]), {"batch_dims": 1}, True),
    Case("Scatter", [TABLE, ..., floats(1, 2)], i64([[1, 4]]), {"opset": 10}, True),
    Case("ScatterElements", [TABLE, ..., floats(1, 2)], i64([[1, 4]]), {}, True),
    Case("ScatterElements", [TABLE, ..., floats(1, 2)], i64([[1, 4]]), {"reduction": "add"}, True),
    Case("ScatterND", [TABLE, ..., floats(2, 4)], i64([[1], [4]]), {}, True),
    Case("ScatterND", [TABLE.T, ..., floats(1)], i64([[1, 4]]), {"reduction": "max"}, True),
    Case("TensorScatter", [floats(2, SIZE, 3), floats(2, 1, 3), ...], i64([1, 4]), {"opset": 24}),
    Case("MaxUnpool", [floats(1, 1, 2), ...], i64([[[1, 4]]]), {"kernel_shape": [3], "strides": [2]}),
    Case("RoiAlign", [IMAGES, f32([[0, 0, 2, 2]]), ...], i64([4]), {"sampling_ratio": 1}),
    Case("NegativeLogLikelihoodLoss", [TABLE.T, ...], i64([1, 4, 0, 2]), {}),
    Case("SoftmaxCrossEntropyLoss", [TABLE.T, ...], i64([1, 4, 0, 2]), {}),
    Case("RotaryEmbedding", [HEADS, ANGLES, ANGLES, ...], i64([[1, 4]]), {"opset": 23}),
    Case("RotaryEmbedding", [HEADS, ..., ANGLES, ANGLES], i64([[1, 4]]), {"domain": MICROSOFT, "opset": 1}),
    Case(
        "EmbedLayerNormalization",
        [..., None, TABLE, TABLE, None, floats(4), floats(4)],
        np.int32([[1, 4]]),
        {"domain": MICROSOFT, "opset": 1, "outputs": 2},
    ),
    Case("ArrayFeatureExtractor", [TABLE.T, ...], i64([1, 4]), {"domain": ML, "opset": 1}),
]


def model_with(case, index, source):
    """The case with `index` as the last of its indices, which are "constant", "fed" or "computed" from floats."""
    indices, at = np.array(case.indices), next(at for at, each in enumerate(case.inputs) if each is ...)
    indices.flat[-1] = index
    inputs, fed = [indices if each is ... else each for each in case.inputs], source != "constant"
    model, feeds = one_node(case.op, *inputs, fed=lambda place: fed if place == at else place == 0, **case.settings)
    if source == "computed":
        (port,) = (each for each in model.graph.input if each.name == f"x{at}")
        to, port.type.tensor_type.elem_type, port.name = port.type.tensor_type.elem_type, helper.TensorProto.FLOAT, "f"
        feeds["f"] = f32(feeds.pop(f"x{at}") / 2)
        model.graph.initializer.append(numpy_helper.from_array(f32(2), "two"))
        model.graph.node.insert(0, helper.make_node("Cast", ["doubled"], [f"x{at}"], to=to))
        model.graph.node.insert(0, helper.make_node("Mul", ["f", "two"], ["doubled"]))
    return model, feeds


def wrong_indices(case):
    beyond_32_bits = [2**32, -(2**40)] * (case.indices.dtype == np.int64)
    return [SIZE, -SIZE - 1 if case.from_end else -1, *beyond_32_bits]


@pytest.mark.parametrize("source", ["fed", "computed"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_the_run_fails_and_the_next_is_right(device, case, source):
    model, feeds = model_with(case, -SIZE if case.from_end else SIZE - 1, source)
    session, expected = session_of(model, device), oracle(model).run(None, feeds)
    for index in wrong_indices(case):
        with pytest.raises(gg.OutOfRange, match=rf"\({case.op}\): index {index} .* of size {SIZE}"):
            session.run(None, model_with(case, index, source)[1])
        assert_close(session.run(["y0"], feeds)[0], expected[0])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.op)
def test_constant_indices(device, case):
    for index in wrong_indices(case):
        model, feeds = model_with(case, index, "constant")
        with pytest.raises(gg.OutOfRange, match=rf"\({case.op}\): index {index} .* of size {SIZE}"):
            session_of(model, device).run(None, feeds)


def test_an_index_that_is_in_range_of_one_call_only(device):
    model, _ = one_node("Gather", TABLE, i64([1, 4]))
    session = session_of(model, device)
    assert_close(session.run(None, {"x0": TABLE}), [TABLE[[1, 4]]])
    for rows in 4, 1, 0:
        with pytest.raises(gg.OutOfRange, match=f"index 4 .* of size {rows}"):
            session.run(None, {"x0": TABLE[:rows]})


def test_the_largest_unsigned_index_is_not_the_last_element(device):
    with pytest.raises(gg.OutOfRange):
        gg.jit(lambda x, at: x[at], device=device)(TABLE, np.uint64([2**64 - 1]))
