"""Models cut open where they amplify even float32's rounding, so that the reference can go on from our values."""

import onnx
from onnx import helper

from benchmarks import zoo

KOKORO = ["kokoro", "kokoro-int8"]
KOKORO_FRAMES, KOKORO_TONE = "/encoder/Round_output_0", "/decoder/decoder/generator/Concat_3_output_0"


def cuts(name):
    """The tensors at which to cut: those that can be checked, and those that are only given to the reference."""
    nodes = onnx.load(zoo.path(name)).graph.node
    quantised = {node.input[0] for node in nodes if node.op_type.startswith("DynamicQuantize")}
    # Rounding is amplified inside a quantised LSTM, and in the making of Kokoro's source tone.
    given = {node.output[0] for node in nodes if node.op_type == "DynamicQuantizeLSTM"}
    given |= {each for each in quantised if "m_source" in each} | ({KOKORO_TONE} if name in KOKORO else set())
    return quantised - given, given


def exposed(name, tensors):
    """The zoo's model, with these tensors as further outputs."""
    model = onnx.load(zoo.path(name))
    model.graph.output.extend(onnx.ValueInfoProto(name=each) for each in tensors)
    return model.SerializeToString()


def pins(values):
    """The feeds for a pinned model."""
    return {f"pinned{name}": value for name, value in values.items()}


def pinned(model, values):
    """The model still computes these tensors, but goes on from values of such types that it is fed."""
    model = onnx.load_from_string(model)
    for node in model.graph.node:
        node.input[:] = [f"pinned{name}" if name in values else name for name in node.input]
    for name, value in pins(values).items():
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, [None] * value.ndim))
    return model.SerializeToString()
