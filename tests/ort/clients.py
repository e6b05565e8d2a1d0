"""Libraries that call onnxruntime, each at its real work. It prints the result and the times as JSON.

python tests/ort/clients.py NAME                       on ONNX Runtime
python -m ggml_py.ort tests/ort/clients.py NAME        on ggml_py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks import zoo

SENTENCE = "Good morning, we will walk to the river today."
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPEATS = 3


def gather(folder, repository, *files):
    for file in files:
        (folder / Path(file).name).symlink_to(hf_hub_download(repository, file))


def piper(folder):
    from piper import PiperVoice, SynthesisConfig

    repository, file = zoo.PIPER
    gather(folder, repository, file, file + ".json")
    voice, steady = PiperVoice.load(folder / Path(file).name), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda: np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(SENTENCE, steady)]).tolist()


def speech(folder):
    """Piper's sentence at 16 kHz, between two seconds of silence. Kept, so that both runtimes hear the same."""
    kept = zoo.location("speech").with_suffix(".npy")
    if not kept.exists():
        sound = np.array(piper(folder)())
        sound = np.fft.irfft(np.fft.rfft(sound), len(sound) * 16000 // 22050) * 0.7
        np.save(kept, np.pad(sound, 16000).astype(np.float32))
    return np.load(kept)


def rapidocr(_):
    import rapidocr
    from PIL import Image, ImageDraw, ImageFont

    page = Image.new("RGB", (640, 240), "white")
    ImageDraw.Draw(page).text((20, 20), "Invoice 2041\nTwelve apples\nTotal 7.50", "black", ImageFont.load_default(44))
    models = Path(rapidocr.__file__).with_name("models")
    paths = {f"{part}.model_path": str(next(models.glob(f"*_{part.lower()}_*.onnx"))) for part in ("Det", "Cls", "Rec")}
    engine = rapidocr.RapidOCR(params=paths)

    def read():
        found = engine(np.asarray(page))
        return [found.txts, found.scores, found.boxes.tolist()]

    return read


def silero(folder):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    return partial(get_speech_timestamps, torch.from_numpy(speech(folder)), load_silero_vad(onnx=True))


def magika(_):
    from magika import Magika

    model, files = Magika(), [Path(json.__file__).read_bytes(), Path("/bin/sh").read_bytes(), SENTENCE.encode() * 9]
    return lambda: [[str(found.output.label), found.score] for found in map(model.identify_bytes, files)]


def kokoro(folder):
    from kokoro_onnx import Kokoro

    np.savez(folder / "voices.npz", v=np.random.default_rng(0).normal(0, 0.1, (510, 1, 256)).astype(np.float32))
    model = Kokoro(str(zoo.path("kokoro")), str(folder / "voices.npz"))
    # A made-up voice gives noise that rounding alters, so only its length can be compared.
    return lambda: len(model.create("Good morning.", "v", trim=False)[0])


def fastembed(folder, **parallelism):
    from fastembed import TextEmbedding

    settings = "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
    gather(folder, zoo.MINILM, "onnx/model.onnx", *settings)
    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=str(folder))
    texts = [f"{SENTENCE} It is {hour} o'clock." for hour in range(16)]
    return lambda: [vector.tolist() for vector in model.embed(texts, **parallelism)]


def onnx_asr(folder):
    from onnx_asr import load_model

    sound, models = speech(folder), ("onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx")
    gather(folder, "Xenova/whisper-tiny", *models)
    gather(folder, "openai/whisper-tiny", "config.json", "vocab.json", "added_tokens.json")
    return partial(load_model("whisper", folder).recognize, sound, language="en")


def optimum(_, use_io_binding):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    exported = zoo.location("smollm2-optimum").with_suffix("")
    if not exported.exists():
        export = ["export", "onnx", "-m", SMOLLM2, "--task", "text-generation-with-past", exported]
        subprocess.run([Path(sys.executable).with_name("optimum-cli"), *export], check=True)
    model = ORTModelForCausalLM.from_pretrained(exported, use_io_binding=use_io_binding)
    tokenizer = AutoTokenizer.from_pretrained(exported)
    prompt = tokenizer("The days of the week are Monday,", return_tensors="pt")
    return lambda: tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])


CLIENTS = {client.__name__: client for client in (rapidocr, piper, silero, magika, kokoro, fastembed, onnx_asr)} | {
    "fastembed_parallel": partial(fastembed, parallel=2, batch_size=8),
    "optimum": partial(optimum, use_io_binding=False),
    "optimum_bound": partial(optimum, use_io_binding=True),
}

if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        work, seconds = CLIENTS[sys.argv[1]](Path(scratch)), []
        for _ in range(1 if sys.argv[1].endswith("parallel") else REPEATS):
            start = time.perf_counter()
            result = work()
            seconds.append(time.perf_counter() - start)
    print(json.dumps({"result": result, "first": seconds[0], "best": min(seconds)}))
