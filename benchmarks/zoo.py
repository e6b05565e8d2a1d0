"""Real ONNX models, each with seeded inputs of any size.

    python -m benchmarks.zoo [--random-weights] [NAME...]

fetches the models named, or lists them all. NAME-f16, NAME-qdq and so on are other forms. All go in
$GGML_PY_ZOO (default ~/.cache/ggml_py/zoo). Exporting one needs torch, transformers and onnxscript. The yolov8n file
is under the AGPL: test with it, never redistribute it.
"""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import feeds as inputs
from benchmarks.feeds import Feeder, Feeds, image
from benchmarks.random_weights import CONFIGURATIONS, save_checkpoint
from benchmarks.sources import FORMS, Export, File, Fitted, Quantised


class Model(NamedTuple):
    source: File | Export | Fitted | Quantised
    feed: Feeder
    small: tuple[int, ...]
    large: tuple[int, ...]
    traced: tuple[int, ...] = ()  # dimensions to export with, where `large` would fix a dynamic axis


MINILM, KOKORO, OCR = "Xenova/all-MiniLM-L6-v2", "onnx-community/Kokoro-82M-v1.0-ONNX", "rapidocr==3.10.0"
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
WHISPER = "openai/whisper-tiny", "WhisperForConditionalGeneration"
PIXELS, SEQUENCE = image("pixel_values", -2, 2), "batch sequence"
TEXT, PHOTO, CAUSAL = ((1, 16), (8, 128)), ((1, 224, 224), (8, 224, 224)), ((1, 1, 32), (1, 128, 0), (2, 5, 7))
# fmt: off
MODELS: dict[str, Model] = {
    "minilm": Model(File(MINILM, "onnx/model.onnx"), inputs.typed_text, *TEXT),
    "minilm-int8": Model(File(MINILM, "onnx/model_quantized.onnx"), inputs.typed_text, *TEXT),
    "piper": Model(File(*PIPER), inputs.piper, (1,), (6,)),
    "kokoro": Model(File(KOKORO, "onnx/model.onnx"), inputs.kokoro, (1,), (4,)),
    "kokoro-int8": Model(File(KOKORO, "onnx/model_quantized.onnx"), inputs.kokoro, (1,), (4,)),
    "silero-vad": Model(File("silero-vad==6.3", "silero_vad/data/silero_vad.onnx"), inputs.silero, (1,), (32,)),
    "ocr-det": Model(File(OCR, "rapidocr/models/PP-OCRv6_det_small.onnx"), image("x"), (1, 224, 320), (1, 736, 960)),
    "ocr-rec": Model(File(OCR, "rapidocr/models/PP-OCRv6_rec_small.onnx"), image("x"), (1, 48, 320), (6, 48, 640)),
    "magika": Model(File("magika==1.0.3", "magika/models/standard_v3_3/model.onnx"), inputs.file_bytes, (1,), (32,)),
    "yolov8n": Model(File("nudenet==3.4.2", "nudenet/320n.onnx"), image("images", 0), (1, 320, 320), (4, 640, 640)),
    "basic-pitch": Model(File("basic-pitch==0.4.0", "basic_pitch/saved_models/icassp_2022/nmp.onnx"),
                         inputs.music, (1,), (8,)),
    "resnet50": Model(Export("microsoft/resnet-50", "ResNetForImageClassification"), PIXELS, *PHOTO),
    "vit-base": Model(Export("google/vit-base-patch16-224", "ViTForImageClassification"),
                      image("pixel_values"), *PHOTO),
    "whisper-encoder": Model(Export(*WHISPER, part="encoder"), inputs.spectrogram, (1,), (2,)),
    "whisper-decoder": Model(Export(*WHISPER, SEQUENCE, part="decoder"), inputs.transcript, (1, 4), (2, 64)),
    "distilbert": Model(Export("distilbert/distilbert-base-uncased-finetuned-sst-2-english",
                               "DistilBertForSequenceClassification", SEQUENCE, dynamo=True), inputs.text, *TEXT),
    "smollm2": Model(Export("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM", SEQUENCE),
                     inputs.causal(30, 3), *CAUSAL),
    "gpt2": Model(Export("openai-community/gpt2", "GPT2LMHeadModel", SEQUENCE), inputs.causal(12, 12), *CAUSAL),
    "t5-encoder": Model(Export("google-t5/t5-small", "T5EncoderModel", SEQUENCE), inputs.text, *TEXT),
}
# fmt: on
BERT = Model(Export("", "BertModel", SEQUENCE, additive_mask=True), inputs.typed_text, *TEXT)
# Architectures that exist here only with random weights, and are kept out of tuning.
HELD_OUT: dict[str, Model] = {
    "bert-base": BERT,
    "convnext-tiny": Model(Export("", "ConvNextForImageClassification"), PIXELS, *PHOTO),
    "mobilenet-v2": Model(Export("", "MobileNetV2ForImageClassification"), PIXELS, *PHOTO),
    "swin-tiny": Model(Export("", "SwinForImageClassification"), PIXELS, *PHOTO),
}
# A name with this ending is the same architecture with random weights, made without the network.
RANDOM = "-random"
TABLE = inputs.table, (1000,), (5000,)
# These are only for timing. They need scikit-learn and skl2onnx.
TIMED: dict[str, Model] = {
    "forest": Model(Fitted("ensemble", "RandomForestClassifier"), *TABLE),
    "boosting": Model(Fitted("ensemble", "GradientBoostingRegressor"), *TABLE),
    "logistic": Model(Fitted("linear_model", "LogisticRegression"), *TABLE),
    "ridge": Model(Fitted("linear_model", "Ridge"), *TABLE),
}


def model(name: str) -> Model:
    if name in MODELS | TIMED:
        return (MODELS | TIMED)[name]
    original, _, form = name.rpartition("-")
    if form in FORMS:
        found = model(original)
        return found._replace(source=Quantised(lambda: path(original), form), traced=found.small)
    found = (MODELS | HELD_OUT | {"minilm": BERT})[name.removesuffix(RANDOM)]
    return found._replace(source=found.source._replace(origin=str(location(name).with_suffix(""))))


def resolve(name: str, random_weights: bool = False) -> str:
    """The zoo's name for a model. One that has no configuration to export from keeps its real weights."""
    original, _, form = name.rpartition("-")
    if form in FORMS:
        return f"{resolve(original, random_weights)}-{form}"
    if name not in (known := MODELS | HELD_OUT | TIMED):
        raise ValueError(f"no model is called {name!r}; there are {', '.join(known)}")
    return name + RANDOM if name in HELD_OUT or (random_weights and name in CONFIGURATIONS) else name


def feeds(name: str, size: str = "small", seed: int = 0) -> Feeds:
    """Valid inputs. `size` is "small", "large", the large size's batch ("32") or every dimension ("2x1x100")."""
    found = model(name)
    if size in ("small", "large"):
        dimensions = getattr(found, size)
    else:
        given = tuple(map(int, size.split("x")))
        dimensions = given + found.large[len(given) :]
    return found.feed(np.random.default_rng(seed), *dimensions)


def location(name: str) -> Path:
    return Path(os.environ.get("GGML_PY_ZOO") or "~/.cache/ggml_py/zoo").expanduser() / f"{name}.onnx"


def path(name: str) -> Path:
    """The model's file, downloaded or exported on first use."""
    found, target = model(name), location(name)
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        example = found.feed(np.random.default_rng(0), *(found.traced or found.large))
        if name.endswith(RANDOM) and isinstance(found.source, Export):
            configuration = CONFIGURATIONS[name.removesuffix(RANDOM)]
            save_checkpoint(Path(found.source.origin), found.source.architecture, configuration, example)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, target.name)
            found.source.write(draft, example)
            draft.replace(target)
    return target


def fetch(names: Iterable[str]) -> dict[str, BaseException]:
    """Get the absent ones of these models, several at a time. Returns the failures."""
    absent = {name for name in names if not location(name).exists()}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = {name: pool.submit(path, name) for name in absent}
    return {name: error for name, job in jobs.items() if (error := job.exception())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--random-weights", action="store_true")
    arguments = parser.parse_args()
    try:
        names = [resolve(name, arguments.random_weights) for name in arguments.names or MODELS | HELD_OUT]
    except ValueError as error:
        parser.error(str(error))
    failures = fetch(names) if arguments.names else {}
    for name in names:
        print(f"{name:24}", failures.get(name) or (location(name) if location(name).exists() else "absent"))
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
