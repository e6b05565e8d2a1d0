"""onnx's own cases for each operator, through the `onnx.backend` adapter, at the suite's tolerances.

A case passes, unless it is unreachable or refused for an opset newer than ours: `-rx` lists those with their reasons.
Choose some by name, as in `-k "cpu and conv"`.
"""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

import ggml_py as gg
from ggml_py.onnx import backend
from ggml_py.onnx.registry import NEWEST_OPSETS

# Cases whose expected values no correct runtime can be held to, by a pattern for their whole names.
UNREACHABLE = {
    r"bernoulli.*": "the expected values are one draw of numpy's global generator",
    r"logsoftmax_small_log_probability_float(32|64).*_expanded(_ver18)?": (
        "the expanded graph computes log(1 + tiny) in a type in which 1 + tiny is 1"
    ),
    r"dft_inverse(_opset19)?": "the expected values have numpy's rounding error, 1.9e-7, where the answer is 0",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the expected values count cells beyond the padding, unlike ONNX Runtime's"
    ),
}

with warnings.catch_warnings(action="ignore"):
    CASES = collect_testcases()


def as_values(values):
    return [
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
        if isinstance(value, np.generic)
        else value
        for value in values
    ]


def check(case, device):
    try:
        model = backend.prepare(case.model, device)
        with model.session:
            results = [model.run(as_values(inputs)) for inputs, _ in case.data_sets]
    except gg.Unsupported as refusal:
        if all(each.version <= NEWEST_OPSETS.get(each.domain, each.version) for each in case.model.opset_import):
            raise
        pytest.xfail(" ".join(str(refusal).split()))
    for pattern, reason in UNREACHABLE.items():
        if re.fullmatch(pattern, name_of(case)):
            pytest.xfail(reason)
    for outputs, (_, expected) in zip(results, case.data_sets, strict=True):
        assert_similar(list(outputs), as_values(expected), case)


def assert_similar(actual, expected, case):
    """The suite's comparison, which by itself would overlook a sequence's length."""
    if isinstance(expected, list):
        assert isinstance(actual, list)
        for pair in zip(actual, expected, strict=True):
            assert_similar(*pair, case)
    elif expected is None:
        assert actual is None
    else:
        Runner.assert_similar_outputs([expected], [actual], case.rtol, case.atol)


def name_of(case):
    return case.name.removeprefix("test_")


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_node_case(device, case):
    check(case, device)
