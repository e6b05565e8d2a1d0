"""Tokens a second from `gg.LanguageModel`, beside a plain loop through IO binding and beside onnxruntime-genai.

python -m benchmarks.generation FOLDER_OR_FILE [--device gpu] [--threads 2]

onnxruntime-genai runs, on the CPU, if it is installed and the folder is one that its builder wrote. The contestants
take turns, and each figure is the median of the rounds.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import ggml_py as gg
from benchmarks.language_models.decoder import Decoder, room_for, some_tokens

SAMPLING: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.7},
    "top_p": {"temperature": 0.7, "top_p": 0.9},
    "top_k, top_p": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "top_k, top_p, penalty": {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
}
UNFILTERED = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
Contestant = Callable[[list[int], int], Iterator[int]]


def ours(model: gg.LanguageModel, settings: dict[str, Any], prompt: list[int], count: int) -> Iterator[int]:
    return model.generate(prompt, max_tokens=count, ignore_eos=True, seed=0, **UNFILTERED | settings)


def loop(decoder: Decoder, shares: bool, prompt: list[int], count: int) -> Iterator[int]:
    decoder.start(room=room_for(len(prompt) + count) if shares else 0)
    tokens = np.array([prompt])
    for _ in range(count):
        tokens = decoder.step(tokens)[:, -1:].argmax(-1)
        yield int(tokens[0, 0])


def genai_contestants(folder: Path, threads: int) -> dict[str, Contestant]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def generate(settings: dict[str, Any], prompt: list[int], count: int) -> Iterator[int]:
        parameters, length = genai.GeneratorParams(model), len(prompt) + count
        parameters.set_search_options(max_length=length, min_length=length, **settings)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return {
        "onnxruntime-genai, greedy": partial(generate, {"do_sample": False}),
        "onnxruntime-genai, top_k, top_p": partial(generate, {"do_sample": True, **SAMPLING["top_k, top_p"]}),
    }


def timed(contestant: Contestant, prompt: list[int], count: int) -> tuple[float, float]:
    """The seconds until the first token, and the later tokens a second."""
    start = time.perf_counter()
    first, *later = [time.perf_counter() for _ in contestant(prompt, count)]
    return first - start, len(later) / (later[-1] - first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=gg.default_threads())
    parser.add_argument("--prompt", type=int, default=128, help="tokens")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    settings = {"device": arguments.device, "threads": arguments.threads}
    model = gg.LanguageModel(arguments.model, **settings)
    cache = model._decoder._states[0]
    plain = Decoder(model.path, **settings)
    plain._head = cache.shape[-1]  # which the builder's files leave open
    contestants: dict[str, Contestant] = {"loop through IO binding": partial(loop, plain, cache.is_shared)}
    contestants |= {name: partial(ours, model, each) for name, each in SAMPLING.items()}
    if (arguments.model / "genai_config.json").exists() and find_spec("onnxruntime_genai"):
        contestants |= genai_contestants(arguments.model, arguments.threads)

    times: dict[str, list[tuple[float, float]]] = {name: [] for name in contestants}
    for round_ in range(arguments.rounds + 1):  # the first compiles
        for at, (name, contestant) in enumerate(contestants.items()):
            prompt = some_tokens(1, arguments.prompt, seed=round_ * len(contestants) + at)[0].tolist()
            times[name].append(timed(contestant, prompt, arguments.tokens))  # a new prompt, so that none is cached
    print("| | First token, ms | Tokens a second |\n|---|--:|--:|")
    for name, rounds in times.items():
        first, speed = map(statistics.median, zip(*rounds[1:]))
        print(f"| {name} | {first * 1e3:.1f} | {speed:.1f} |")


if __name__ == "__main__":
    main()
