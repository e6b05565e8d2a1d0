"""Models from ONNX's text syntax, and comparing a session with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime

import ggml_py as gg


def model(text, opset=18, **initializers):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "ai.onnx.ml": 3]>\n'
    proto = onnx.parser.parse_model(header + text)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in initializers.items())
    return proto


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def assert_same(actual, expected):
    if isinstance(expected, list):
        assert isinstance(actual, list)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert actual is None
    else:
        assert type(actual) is np.ndarray
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


def assert_agrees(proto, device, *runs, **settings):
    """Plays the runs on one session, and compares them all after the last."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    reference = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    session = gg.InferenceSession(proto, device=device, **settings)
    assert_same([session.run(None, feeds) for feeds in runs], [reference.run(None, feeds) for feeds in runs])
    return session
