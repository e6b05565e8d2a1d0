"""Every model of the zoo against ONNX Runtime, on synthetic inputs."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ggml_py as gg
from benchmarks import zoo
from benchmarks.accuracy import TOLERANCE, model_error, reference_session, relative_error

QUICK = ["minilm", "silero-vad", "yolov8n"]
# These must run on the GPU from end to end, at both sizes.
CORE = ["minilm", "resnet50", "vit-base", "whisper-encoder", "yolov8n", "smollm2"]
# These amplify rounding so much that ONNX Runtime differs from itself, with its optimiser off, by more than 1e-4.
SENSITIVE = ["minilm-int8", "piper"]
KOKORO = ["kokoro", "kokoro-int8"]
KOKORO_DURATIONS = "/encoder/Div_output_0"
# Its text features, pitch, energy, and the vocoder's input. The vocoder's phase comes after them.
KOKORO_TENSORS = [
    "/encoder/bert_encoder/Add_output_0",
    "/encoder/F0_proj/Conv_output_0",
    "/encoder/N_proj/Conv_output_0",
    "/decoder/decoder/decode.3/Div_4_output_0",
]


def cases(names):
    for name in names:
        for device, size in [
            ("cpu", "small"),
            ("cpu", "large"),
            ("gpu", "small"),
            *[("gpu", "large")] * (name in CORE),
        ]:
            yield pytest.param(
                name, size, device, marks=[] if name in QUICK and size == "small" else [pytest.mark.slow]
            )


def over(names):
    return pytest.mark.parametrize(("name", "size", "device"), list(cases(names)), indirect=["device"])


def outputs(model, feeds, device, **settings):
    with gg.InferenceSession(model, device=device, **settings) as session:
        return session.run(None, feeds)


@over(name for name in zoo.MODELS if name not in SENSITIVE + KOKORO)
def test_exact(name, size, device):
    file, feeds = zoo.path(name), zoo.feeds(name, size)
    actual = outputs(file, feeds, device, host="forbid" if name in CORE and device == "gpu" else "allow")
    assert model_error(name, actual, reference_session(file).run(None, feeds)) <= TOLERANCE["exact"]


@pytest.mark.slow
@pytest.mark.parametrize("name", CORE)
def test_fast(name, device):
    file, feeds = zoo.path(name), zoo.feeds(name)
    actual = outputs(file, feeds, device, precision="fast")
    assert model_error(name, actual, reference_session(file).run(None, feeds)) <= TOLERANCE["fast"]


def nudged(model, seed):
    """The model with each float weight moved by its last bit, as another order of summing would move a result."""
    model, random = onnx.load_from_string(model), np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and np.prod(tensor.dims) > 8:  # smaller ones are settings
            values = numpy_helper.to_array(tensor)
            moved = np.nextafter(values, values * random.choice(np.float32([0, 2]), values.shape))
            tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
    return model.SerializeToString()


def check_within_own_spread(model, names, feeds, actual):
    """Each output may be twice as far from ONNX Runtime as that is from itself with its optimiser off.

    In an int8 model, the two agree to the last bit or differ by a few percent, as one value happens to round to the
    next level or not. So that luck does not set the bound, the weights are also nudged.
    """
    expected = reference_session(model).run(names, feeds)
    variants = (nudged(model, seed) if seed else model for seed in range(4))
    others = [reference_session(variant, optimise=False).run(names, feeds) for variant in variants]
    for name, ours, theirs, *their_others in zip(names, actual, expected, *others, strict=True):
        spread = max(relative_error(other, theirs) for other in their_others)
        print(f"{name}: {relative_error(ours, theirs):.1e} from ONNX Runtime, which is {spread:.1e} from itself")
        assert relative_error(ours, theirs) <= max(TOLERANCE["exact"], 2 * spread) < 1, name


@over(SENSITIVE)
def test_sensitive(name, size, device):
    model, feeds = zoo.path(name).read_bytes(), zoo.feeds(name, size)
    names = [output.name for output in reference_session(model).get_outputs()]
    check_within_own_spread(model, names, feeds, outputs(model, feeds, device))


def with_durations(model, frames):
    """Kokoro, with the rounding of its durations replaced by this result."""
    model = onnx.load_from_string(model)
    rounding = next(node for node in model.graph.node if node.input[:1] == [KOKORO_DURATIONS])
    rounding.CopyFrom(helper.make_node("Constant", [], rounding.output, value=numpy_helper.from_array(frames)))
    return model.SerializeToString()


@over(KOKORO)
def test_kokoro(name, size, device):
    """Its waveform differs from run to run of ONNX Runtime by its whole size, so only its length is compared.

    In int8 even a duration may round the other way, so the reference is given ours, once they are found close.
    """
    model, feeds, names = onnx.load(zoo.path(name)), zoo.feeds(name, size), [KOKORO_DURATIONS, *KOKORO_TENSORS]
    model.graph.output.extend(onnx.ValueInfoProto(name=each) for each in names)
    model = model.SerializeToString()
    waveform, *actual = outputs(model, feeds, device)
    if name == "kokoro-int8":
        model = with_durations(model, np.rint(actual[0]))
    (expected,) = reference_session(model).run(["waveform"], feeds)
    assert waveform.shape == expected.shape
    assert waveform.std() == pytest.approx(expected.std(), rel=0.2)
    check_within_own_spread(model, names, feeds, actual)
