"""Models of one node, random choices for them, and comparison with ONNX Runtime."""

import zlib

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import ggml_py as gg

I64_MIN, I64_MAX = -(2**63), 2**63 - 1
INTEGERS = (np.int8, np.uint8, np.int32, np.int64)
ML = "ai.onnx.ml"

onnxruntime.set_default_logger_severity(4)


def f32(values):
    return np.array(values, np.float32)


def i64(values):
    return np.array(values, np.int64)


def declared_shape(x):
    """Symbolic, except for a list of sizes, whose length ONNX Runtime needs at load."""
    return x.shape if x.ndim == 1 and x.dtype == np.int64 else [None] * x.ndim


def model_of(nodes, feeds, outputs, constants, opset, domain=""):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), declared_shape(x))
        for name, x in feeds.items()
    ]
    graph = helper.make_graph(
        nodes,
        "test",
        inputs,
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(x, name) for name, x in constants.items()],
    )
    opsets = [helper.make_opsetid(*each) for each in ({"": 21} | {domain: opset}).items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def one_node(op, *inputs, opset=21, outputs=1, domain="", fed=lambda position: position == 0, **attributes):
    """A model and its feeds. An input or attribute that is None is absent."""
    names = ["" if x is None else f"x{position}" for position, x in enumerate(inputs)]
    names = " ".join(names).rstrip().split(" ") if names else []
    given = {name: np.asarray(x) for name, x in zip(names, inputs) if name}
    feeds = {name: given.pop(name) for position, name in enumerate(names) if name and fed(position)}
    node = helper.make_node(op, names, [f"y{position}" for position in range(outputs)], domain=domain, **attributes)
    return model_of([node], feeds, node.output, given, opset, domain), feeds


def oracle(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.add_session_config_entry("mlas.disable_kleidiai", "1")  # on Arm, which quantises each row by itself
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def session_of(model, device, **settings):
    return gg.InferenceSession(model.SerializeToString(), device=device, **settings)


def run(device, op, *inputs, **settings):
    """The node's only output, or all of them."""
    model, feeds = one_node(op, *inputs, **settings)
    results = session_of(model, device).run(None, feeds)
    return results[0] if len(results) == 1 else results


def assert_close(actual, expected, terms=0):
    """Floats within 1e-4 of each value and 1e-5 of the largest, or within rounding if narrower. All else exactly."""
    if isinstance(expected, (list, dict)):
        assert type(actual) is type(expected) and len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_close(actual[key], expected[key], terms)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if "float" not in expected.dtype.name:
        return np.testing.assert_array_equal(actual, expected)
    rtol, atol = {"float16": (2e-3, 1e-3), "bfloat16": (1.6e-2, 8e-3)}.get(expected.dtype.name, (1e-4, 1e-5))
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_allclose(actual, expected, rtol, atol * abs(expected[np.isfinite(expected)]).max(initial=terms))


class Trial:
    """One draw of a property test."""

    def __init__(self, device, seed):
        self.device, self.random = device, np.random.default_rng(seed)

    def int(self, low, high):
        return int(self.random.integers(low, high, endpoint=True))

    def ints(self, count, low, high):
        return [self.int(low, high) for _ in range(count)]

    def pick(self, *choices):
        return choices[self.int(0, len(choices) - 1)]

    def maybe(self, value):
        return self.pick(None, value)

    def shape(self, lowest=1, highest=5, *, empty=False):
        shape = self.ints(self.int(lowest, highest), 1, 4)
        if empty and shape and self.int(0, 5) == 0:
            shape[self.int(0, len(shape) - 1)] = 0
        return shape

    def axis(self, rank):
        return self.int(-rank, rank - 1)

    def axes(self, rank, fewest=1):
        return [int(axis) - self.pick(0, rank) for axis in self.random.permutation(rank)[: self.int(fewest, rank)]]

    def broadcasts_to(self, shape):
        return [self.pick(size, size, 1) for size in shape[self.pick(0, self.int(0, len(shape))) :]]

    def floats(self, *shape, special=False):
        """`special` ones are NaN, infinite or zero now and then."""
        values = self.random.standard_normal(shape)
        odd = self.random.choice([np.nan, np.inf, -np.inf, 0], shape)
        return f32(np.where(self.random.random(shape) < 0.2 * special, odd, values))

    def between(self, low, high, *shape, dtype=np.int64):
        return np.asarray(
            self.random.integers(low, high, shape, np.uint64 if high > I64_MAX else np.int64, True), dtype
        )

    def anything(self, *shape):
        """Of a dtype that data movement must carry exactly."""
        dtype = self.pick(np.float32, np.float32, np.float16, np.float64, np.bool_, *INTEGERS)
        if np.dtype(dtype).kind in "iu":
            return self.between(np.iinfo(dtype).min, np.iinfo(dtype).max, *shape, dtype=dtype)
        return self.between(0, 1, *shape, dtype=bool) if dtype is np.bool_ else self.floats(*shape).astype(dtype)

    def check(self, op, *inputs, expected=None, terms=0, grow=(), **settings):
        """Against `expected`, or else ONNX Runtime. Each input but the first is either fed or a constant.

        `terms` is the size of the terms, for a result in which they may cancel. The session runs twice more with
        the first input grown along the axes in `grow`.
        """
        model, feeds = one_node(op, *inputs, fed=lambda position: position == 0 or self.pick(0, 1), **settings)
        try:
            session = session_of(model, self.device)
            for _ in range(3 if grow else 1):
                assert_close(session.run(None, feeds), expected or oracle(model).run(None, feeds), terms)
                if grow:
                    sizes = enumerate(feeds["x0"].shape)
                    feeds["x0"] = self.floats(*(size + self.int(0, 3) * (axis in grow) for axis, size in sizes))
        except Exception as error:
            error.add_note(f"{onnx.printer.to_text(model)}\n{feeds}")
            raise


def trials(count):
    """Runs a test on this many trials on the CPU and a third as many on the GPU; under `slow`, on 20 times more."""

    def decorate(test):
        @pytest.mark.parametrize("factor", [1, pytest.param(20, marks=pytest.mark.slow)], ids=["few", "many"])
        def on_each_trial(device, factor):
            for number in range(count * factor // (1 if device == "cpu" else 3)):
                test(Trial(device, [zlib.crc32(test.__name__.encode()), factor, number]))

        on_each_trial.on_one_trial = test
        return on_each_trial

    return decorate
