"""Libraries that call onnxruntime, each at its real work. It prints the result and the times as JSON.

python -m benchmarks.clients NAME CALLS                       on ONNX Runtime
python -m ggml_py.ort -m benchmarks.clients NAME CALLS        on ggml_py
"""

import json
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks import zoo

# Each call takes the next, since real work brings a new shape nearly every time.
SENTENCES = (
    "Good morning, we will walk to the river today.",
    "The train leaves at noon.",
    "Please bring twelve apples and a loaf of bread from the market.",
    "It rained all night, and the road was wet.",
    "Nobody knew where the old map had gone.",
    "After dinner she played the piano for an hour or more.",
    "Turn left at the second bridge.",
    "The children built a small house out of sticks and leaves.",
)
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

Work = Callable[[str], Any]  # from a sentence


def gather(folder: Path, repository: str, *files: str) -> None:
    for file in files:
        (folder / Path(file).name).symlink_to(hf_hub_download(repository, file))


def piper(folder: Path) -> Work:
    from piper import PiperVoice, SynthesisConfig

    repository, file = zoo.PIPER
    gather(folder, repository, file, file + ".json")
    voice, steady = PiperVoice.load(folder / Path(file).name), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    return lambda text: np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, steady)])


def speech(folder: Path) -> dict[str, np.ndarray]:
    """Piper's sentences at 16 kHz, between two seconds of silence. Kept, so that both runtimes hear the same."""
    kept = zoo.location("speech").with_suffix(".npz")
    if not kept.exists():
        spoken = map(piper(folder), SENTENCES)
        sounds = [np.fft.irfft(np.fft.rfft(sound), len(sound) * 16000 // 22050) * 0.7 for sound in spoken]
        np.savez(kept, *(np.pad(sound, 16000).astype(np.float32) for sound in sounds))
    return dict(zip(SENTENCES, np.load(kept).values(), strict=True))


def rapidocr(_: Path) -> Work:
    import rapidocr
    from PIL import Image, ImageDraw, ImageFont

    models = Path(rapidocr.__file__).with_name("models")
    paths = {f"{part}.model_path": str(next(models.glob(f"*_{part.lower()}_*.onnx"))) for part in ("Det", "Cls", "Rec")}
    engine = rapidocr.RapidOCR(params=paths)

    def read(text: str) -> list[Any]:
        lines = textwrap.wrap(text, 20)
        page = Image.new("RGB", (520 + 3 * len(text), 80 + 54 * len(lines)), "white")
        ImageDraw.Draw(page).text((20, 20), "\n".join(lines), "black", ImageFont.load_default(44))
        found = engine(np.asarray(page))
        return [found.txts, found.scores, found.boxes.tolist()]

    return read


def silero(folder: Path) -> Work:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    sounds, model = speech(folder), load_silero_vad(onnx=True)
    return lambda text: get_speech_timestamps(torch.from_numpy(sounds[text]), model)


def magika(_: Path) -> Work:
    from magika import Magika

    model, files = Magika(), [Path(json.__file__).read_bytes(), Path("/bin/sh").read_bytes()]
    return lambda text: [
        [str(found.output.label), found.score] for found in map(model.identify_bytes, [*files, text.encode() * 9])
    ]


def kokoro(folder: Path) -> Work:
    from kokoro_onnx import Kokoro

    np.savez(folder / "voices.npz", v=np.random.default_rng(0).normal(0, 0.1, (510, 1, 256)).astype(np.float32))
    model = Kokoro(str(zoo.path("kokoro")), str(folder / "voices.npz"))
    # A made-up voice gives noise that rounding alters, so only its length can be compared.
    return lambda text: len(model.create(text, "v", trim=False)[0])


def fastembed(folder: Path, **parallelism: int) -> Work:
    from fastembed import TextEmbedding

    settings = "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
    gather(folder, zoo.MINILM, "onnx/model.onnx", *settings)
    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=str(folder))
    return lambda text: list(model.embed([f"{text} It is {hour} o'clock." for hour in range(16)], **parallelism))


def onnx_asr(folder: Path) -> Work:
    from onnx_asr import load_model

    sounds, models = speech(folder), ("onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx")
    gather(folder, "Xenova/whisper-tiny", *models)
    gather(folder, "openai/whisper-tiny", "config.json", "vocab.json", "added_tokens.json")
    model = load_model("whisper", folder)
    return lambda text: model.recognize(sounds[text], language="en")


def optimum(_: Path, use_io_binding: bool) -> Work:
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    exported = zoo.location("smollm2-optimum").with_suffix("")
    if not exported.exists():
        export = ["export", "onnx", "-m", SMOLLM2, "--task", "text-generation-with-past", exported]
        subprocess.run([Path(sys.executable).with_name("optimum-cli"), *export], check=True)
    model = ORTModelForCausalLM.from_pretrained(exported, use_io_binding=use_io_binding)
    tokenizer = AutoTokenizer.from_pretrained(exported)
    twelve = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
    return lambda text: tokenizer.decode(model.generate(**tokenizer(text, return_tensors="pt"), **twelve)[0])


class Client(NamedTuple):
    module: str  # imported before the clock starts
    load: Callable[[Path], Work]


CLIENTS = {
    "piper": Client("piper", piper),
    "rapidocr": Client("rapidocr.main", rapidocr),
    "silero": Client("silero_vad", silero),
    "magika": Client("magika", magika),
    "kokoro": Client("kokoro_onnx", kokoro),
    "fastembed": Client("fastembed", fastembed),
    "fastembed-parallel": Client("fastembed", partial(fastembed, parallel=2, batch_size=8)),
    "onnx-asr": Client("onnx_asr", onnx_asr),
    "optimum": Client("optimum.onnxruntime.modeling_decoder", partial(optimum, use_io_binding=False)),
    "optimum-bound": Client("optimum.onnxruntime.modeling_decoder", partial(optimum, use_io_binding=True)),
}


def measure(name: str, calls: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        import_module(CLIENTS[name].module)
        moments = [time.perf_counter()]
        work = CLIENTS[name].load(Path(folder))
        for sentence in SENTENCES[:calls]:
            result = work(sentence)
            moments.append(time.perf_counter())
    return {"result": result, "seconds": np.diff(moments).tolist()}


def outcome(name: str, calls: int, device: str | None = None, **variables: str) -> dict[str, Any]:
    """From a new process: on ggml_py if a device is given, or else on ONNX Runtime. The first time includes loading."""
    launcher = ["-m", "ggml_py.ort", "--device", device] if device else []
    command = [sys.executable, *launcher, "-m", "benchmarks.clients", name, str(calls)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=os.environ | variables, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{name} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1]) | {"log": done.stderr}


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2])), default=np.ndarray.tolist))
