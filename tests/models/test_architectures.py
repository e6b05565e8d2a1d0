"""Small models of architectures that the zoo lacks, through both of torch's exporters, at sizes not traced."""

import numpy as np
import pytest

import ggml_py as gg
from benchmarks import feeds
from benchmarks.accuracy import TOLERANCE, model_error, reference_session
from benchmarks.random_weights import save_checkpoint
from benchmarks.sources import Export

pytestmark = pytest.mark.slow

PIXELS, SEQUENCE = feeds.image("pixel_values"), "batch sequence"
LAYERS = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def speech(rng, batch, samples):
    return {"input_values": feeds.sound(rng, batch, samples)}


# For each: its configuration, its dynamic axes, its inputs, the sizes that are traced, and those that are run.
# fmt: off
ARCHITECTURES = {
    "SwinForImageClassification": (
        {"image_size": 64, "embed_dim": 16, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4},
        "batch", PIXELS, (2, 64, 64), [(1, 64, 64), (3, 64, 64)]),
    "ConvNextV2ForImageClassification": (
        {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 2, 1]},
        "batch - height width", PIXELS, (2, 64, 96), [(1, 96, 64), (3, 128, 128)]),
    "SegformerForSemanticSegmentation": (
        {"hidden_sizes": [8, 16, 40, 32], "depths": [1, 1, 1, 1], "decoder_hidden_size": 16, "num_labels": 5},
        "batch - height width", PIXELS, (2, 128, 160), [(1, 96, 128), (3, 160, 128)]),
    "MobileViTForImageClassification": (
        {"image_size": 128, "hidden_sizes": [16, 16, 16], "neck_hidden_sizes": [8, 8, 8, 16, 16, 16, 32]},
        "batch", PIXELS, (2, 128, 128), [(1, 128, 128), (3, 128, 128)]),
    "Wav2Vec2ForCTC": (
        LAYERS | {"conv_dim": [16] * 7}, SEQUENCE, speech, (2, 4000), [(1, 3000), (3, 7001)]),
    "DebertaV2ForTokenClassification": (
        LAYERS | {"vocab_size": 20000, "relative_attention": True, "position_buckets": 8,
                  "pos_att_type": ["p2c", "c2p"]},
        SEQUENCE, feeds.text, (2, 9), [(1, 5), (3, 40)]),
    "Gemma2ForCausalLM": (
        LAYERS | {"vocab_size": 20000, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 6,
                  "use_cache": False},
        SEQUENCE, feeds.text, (2, 9), [(1, 5), (3, 40)]),
}
# fmt: on


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture(scope="module", params=["torchscript", "dynamo"])
def file(request, architecture, tmp_path_factory):
    configuration, axes, feed, traced, _ = ARCHITECTURES[architecture]
    folder, example = tmp_path_factory.mktemp(architecture), feed(np.random.default_rng(0), *traced)
    save_checkpoint(folder, architecture, configuration, example)
    Export(str(folder), architecture, axes, dynamo=request.param == "dynamo").write(folder / "model.onnx", example)
    return folder / "model.onnx"


# With this scope, both devices take their turn before the next export.
@pytest.mark.parametrize("device", ["cpu", "gpu"], indirect=True, scope="function")
def test_matches_onnx_runtime(device, architecture, file):
    _, _, feed, _, sizes = ARCHITECTURES[architecture]
    reference = reference_session(file)
    with gg.InferenceSession(file, device=device) as session:
        for size in sizes:
            inputs = feed(np.random.default_rng(1), *size)
            assert (
                model_error(architecture, session.run(None, inputs), reference.run(None, inputs)) <= TOLERANCE["exact"]
            )
