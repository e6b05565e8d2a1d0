"""Every model of the zoo against ONNX Runtime, on synthetic inputs."""

import numpy as np
import onnx
import pytest
from cut_models import KOKORO, KOKORO_FRAMES, KOKORO_TONE, cuts, exposed, pinned, pins
from onnx import numpy_helper

import ggml_py as gg
from benchmarks import zoo
from benchmarks.accuracy import TOLERANCE, model_error, reference_session, relative_error

QUICK = ["minilm", "silero-vad", "yolov8n"]
# These must run on the GPU from end to end, at both sizes.
CORE = ["minilm", "resnet50", "vit-base", "whisper-encoder", "yolov8n", "smollm2"]
# These amplify rounding so much that ONNX Runtime differs from itself, with its optimiser off, by more than 1e-4.
SENSITIVE = ["minilm-int8", "piper"]
# Kokoro's text features, durations, pitch, energy, and the vocoder's input.
KOKORO_TENSORS = [
    "/encoder/bert_encoder/Add_output_0",
    "/encoder/Div_output_0",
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


def expected_of(name, size):
    feeds = zoo.feeds(name, size)
    if name != "whisper-encoder":
        return reference_session(zoo.path(name)).run(None, feeds)
    # On these inputs ONNX Runtime itself can be 1.4e-4 from the truth, so the reference is PyTorch in float64.
    import torch

    module = zoo.model(name).source.module(list(feeds)).double()
    return [module(torch.from_numpy(feeds["input_features"]).double())[0].detach().numpy()]


@over(name for name in zoo.MODELS if name not in SENSITIVE + KOKORO)
def test_exact(name, size, device):
    file, feeds = zoo.path(name), zoo.feeds(name, size)
    actual = outputs(file, feeds, device, host="forbid" if name in CORE and device == "gpu" else "allow")
    assert model_error(name, actual, expected_of(name, size)) <= TOLERANCE["exact"]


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
    """Each output may be twice as far from ONNX Runtime as that is from itself with its optimiser off,
    both at the worst element and on average.

    In an int8 model, the two agree to the last bit or differ by a few percent, as one value happens to round to the
    next level or not. So that luck does not set the bound, the weights are also nudged.
    """
    expected = reference_session(model).run(names, feeds)
    variants = (nudged(model, seed) if seed else model for seed in range(8))
    others = [reference_session(variant, optimise=False).run(names, feeds) for variant in variants]
    for name, ours, theirs, *their_others in zip(names, actual, expected, *others, strict=True):
        spread = max(relative_error(other, theirs) for other in their_others)
        print(f"{name}: {relative_error(ours, theirs):.1e} from ONNX Runtime, which is {spread:.1e} from itself")
        assert relative_error(ours, theirs) <= max(TOLERANCE["exact"], 2 * spread) < np.inf, name
        typical = max(abs(other - theirs).mean() for other in their_others)
        assert abs(ours - theirs).mean() <= max(TOLERANCE["exact"] * abs(theirs).mean(), 2 * typical), name


@over(SENSITIVE)
def test_sensitive(name, size, device):
    model, feeds = zoo.path(name).read_bytes(), zoo.feeds(name, size)
    names = [output.name for output in reference_session(model).get_outputs()]
    check_within_own_spread(model, names, feeds, outputs(model, feeds, device))


@over(KOKORO)
def test_kokoro(name, size, device):
    """The phases of its source tone jump by 2π at the least rounding, and the whole waveform changes with them.

    So the reference is given our phases. In int8 a duration may round the other way, so it is given those too.
    """
    model, feeds = exposed(name, [*KOKORO_TENSORS, KOKORO_FRAMES, KOKORO_TONE]), zoo.feeds(name, size)
    *actual, frames, tone = outputs(model, feeds, device)
    given = {KOKORO_TONE: tone} | ({KOKORO_FRAMES: frames} if name == "kokoro-int8" else {})
    check_within_own_spread(pinned(model, given), ["waveform", *KOKORO_TENSORS], feeds | pins(given), actual)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["minilm-int8", "kokoro-int8"])
def test_int8_layer_by_layer(name, device):
    """The reference goes on from our values wherever it quantises, so nothing is amplified and 1e-4 holds."""
    checked, given = cuts(name)
    tensors, feeds = sorted(checked | given), zoo.feeds(name)
    model = exposed(name, tensors)
    result, *actual = outputs(model, feeds, device)
    ours = dict(zip(tensors, actual))
    expected_result, *expected = reference_session(pinned(model, ours), False).run(None, feeds | pins(ours))
    errors = {tensor: relative_error(*pair) for tensor, *pair in zip(tensors, actual, expected) if tensor not in given}
    errors["the result"] = relative_error(result, expected_result)
    assert {tensor: error for tensor, error in errors.items() if error > TOLERANCE["exact"]} == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "operators"),
    [
        ("float32", "EmbedLayerNormalization Attention SkipLayerNormalization BiasGelu"),
        ("int4", "MatMulNBits Attention"),
        ("int8", "QAttention MatMulInteger"),
    ],
    ids=["float32", "int4", "int8"],
)
def test_minilm_after_the_transformer_optimiser(device, form, operators, tmp_path):
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from onnxruntime.transformers.optimizer import optimize_model

    optimised = optimize_model(str(zoo.path("minilm")), "bert", num_heads=12, hidden_size=384, opt_level=0)
    optimised.save_model_to_file(str(tmp_path / "float32.onnx"))
    model = onnx.load(tmp_path / "float32.onnx")
    if form == "int4":
        (quantiser := MatMulNBitsQuantizer(model, block_size=32)).process()
        model = quantiser.model.model
    elif form == "int8":
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(model, tmp_path / "int8.onnx", reduce_range=True, extra_options=options)
        model = onnx.load(tmp_path / "int8.onnx")
    assert set(operators.split()) <= {node.op_type for node in model.graph.node}
    model, feeds = model.SerializeToString(), zoo.feeds("minilm", "3x24")
    check_within_own_spread(model, ["last_hidden_state"], feeds, outputs(model, feeds, device))
