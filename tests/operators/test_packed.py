"""Every block format, against onnx's reference evaluator."""

from typing import get_args

import numpy as np
import pytest
from node_trials import assert_close, one_node, session_of
from onnx.reference import ReferenceEvaluator

import ggml_py as gg
from ggml_py.onnx.operators.packed import Format
from ggml_py.raw import lib


@pytest.mark.parametrize("name", get_args(Format))
def test_random_blocks(name):
    size = lib.ggml_row_size(getattr(lib, f"GGML_TYPE_{name[5:].upper()}"), 512)
    payload = np.random.default_rng(0).integers(0, 0x70, size, np.uint8)  # so that no scale is NaN or infinite
    model, feeds = one_node("DequantizePacked", payload, opset=29, format=name, shape=[2, 256])
    session = session_of(model, "cpu")
    assert_close(session.run(None, feeds), ReferenceEvaluator(model).run(None, feeds))
    with pytest.raises(gg.InvalidArgument, match="bytes"):
        session.run(None, {"x0": payload[1:]})
