"""What a user sees, with real weights on real inputs: labels, detections, text and perplexity."""

import argparse
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageDraw, ImageFont
from tokenizers import Tokenizer

import ggml_py as gg
from benchmarks import zoo
from benchmarks.accuracy import perplexity_of, reference_session
from benchmarks.sources import cache_names

EXAMPLES = Path(__file__).parents[2] / "examples"
slow = pytest.mark.slow


@pytest.fixture(params=["exact", "fast"])
def load(request, device):
    return lambda name: gg.InferenceSession(zoo.path(name), device=device, precision=request.param)


def reference(name):
    return reference_session(zoo.path(name))


def tokenizer_of(name):
    return Tokenizer.from_file(hf_hub_download(zoo.model(name).source.origin, "tokenizer.json"))


def pixels(image):
    return np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 255


def portrait(side):
    """Grace Hopper, in uniform."""
    return pixels(Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((side, side)))


def example(script, device):
    command = [sys.executable, EXAMPLES / script, "--device", device]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()


def test_sentences_are_ranked_by_meaning(device):
    _, best, *_, last = example("rank_sentences.py", device)
    assert best.endswith("Profile the code, then optimise its slowest loop.")
    assert last.startswith(f"Ran on {device}")


@slow
def test_whisper_transcribes_piper(device):
    heard = example("speak_and_transcribe.py", device)[-1]
    assert " ".join(re.findall(r"\w+", heard.lower())) == "whisper heard good morning we will walk to the river today"


@slow
@pytest.mark.parametrize("name", ["resnet50", "vit-base"])
def test_a_photograph_is_labelled(load, name):
    feeds, military_uniform = {"pixel_values": (portrait(224) - 0.45) / (0.225 if name == "resnet50" else 0.5)}, 652
    (logits,), (expected,) = load(name).run(None, feeds), reference(name).run(None, feeds)
    assert logits.argmax() == expected.argmax() == military_uniform


@slow
def test_a_face_is_detected(load):
    def detections(session):
        (candidates,) = session.run(None, {"images": portrait(320)})[0]
        found = candidates[:, candidates[4:].max(axis=0) > 0.5]
        return found[:4], found[4:].argmax(axis=0).tolist()

    (boxes, labels), (expected_boxes, expected_labels) = detections(load("yolov8n")), detections(reference("yolov8n"))
    assert labels == expected_labels != []
    assert abs(boxes - expected_boxes).max() < 1  # pixel


@slow
def test_printed_text_is_read(load):
    image, session = Image.new("RGB", (320, 48), "white"), load("ocr-rec")
    ImageDraw.Draw(image).text((8, 4), "Vulkan2026", "black", ImageFont.load_default(34))
    alphabet = ["", *session.get_modelmeta().custom_metadata_map["character"].splitlines(), " "]
    best = session.run(None, {"x": pixels(image) * 2 - 1})[0][0].argmax(axis=1)
    assert "".join(alphabet[now] for before, now in zip([0, *best], best) if now != before) == "Vulkan2026"


@slow
def test_sentiment(load):
    tokenizer = tokenizer_of("minilm")  # BERT's vocabulary, which DistilBERT shares
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(["A dull film, and far too long.", "I loved it."])
    feeds = {"input_ids": [row.ids for row in rows], "attention_mask": [row.attention_mask for row in rows]}
    assert load("distilbert").run(None, feeds)[0].argmax(axis=1).tolist() == [0, 1]


def predict(session, ids, cache):
    """The logits after each of `ids`, and the cache with them added."""
    past = next(iter(cache.values())).shape[2]
    positions = np.arange(past + len(ids))[None]
    feeds = {"input_ids": [ids], "attention_mask": np.ones_like(positions), "position_ids": positions[:, past:]}
    logits, *present = session.run(None, feeds | cache)
    return logits[0], dict(zip(cache, present))


@slow
def test_a_language_model_has_the_same_perplexity_and_continues_alike(load):
    tokenizer, blank = tokenizer_of("smollm2"), zoo.feeds("smollm2", "1x1x0")
    ids = tokenizer.encode("We met on a grey afternoon and listed the days of the week: Monday, Tuesday,").ids

    def read_and_continue(session):
        logits, cache = predict(session, ids, {name: blank[name] for name in cache_names(blank)})
        perplexity, written = perplexity_of(logits, ids), [logits[-1].argmax()]
        for _ in range(4):
            logits, cache = predict(session, written[-1:], cache)
            written.append(logits[-1].argmax())
        return perplexity, tokenizer.decode(written)

    (perplexity, text), expected = read_and_continue(load("smollm2")), read_and_continue(reference("smollm2"))
    assert text == expected[1] == " Wednesday, Thursday, Friday"
    assert perplexity == pytest.approx(expected[0], rel=1e-2)


@slow
@pytest.mark.parametrize("name", ["smollm2", "gpt2"])
def test_q8_0_weights_keep_the_perplexity(name):
    blank, ids = zoo.feeds(name, "1x1x0"), tokenizer_of(name).encode(argparse.__doc__).ids

    def perplexity(session):
        logits, _ = predict(session, ids, {name: blank[name] for name in cache_names(blank)})
        return perplexity_of(logits, ids)

    actual, expected = (
        perplexity(gg.InferenceSession(zoo.path(name), device="cpu", weights="q8_0")),
        perplexity(reference(name)),
    )
    print(f"{name}: {actual:.3f} against {expected:.3f} over {len(ids)} tokens")
    assert actual == pytest.approx(expected, rel=1e-2)
