"""On the CPU, in a new process with imports aside: the time from loading to the last of some first results, and memory.

    python -m benchmarks.cold resnet50 smollm2
    python -m benchmarks.cold minilm --sentences 500

We load both the ONNX file and its conversion to GGUF. Memory is what the process gained: its own, then with the
pages of mapped files and libraries, then that at its peak.
"""

import argparse
import importlib
import tempfile
import time
from pathlib import Path

import numpy as np

import ggml_py as gg
from benchmarks import zoo
from benchmarks.accuracy import reference_session
from benchmarks.memory import bytes_of
from benchmarks.peers import Variant
from benchmarks.report import table
from benchmarks.workers import Worker

LENGTHS = (4, 129)  # of sentences, in tokens
REPEATS = 2


def megabytes(field: str) -> float:
    return bytes_of(field) / 2**20


def on_the_cpu(path: Path) -> gg.InferenceSession:
    return gg.InferenceSession(path, device="cpu")


class Newcomer:
    def __init__(self, variant: Variant) -> None:
        self._open = variant.load
        importlib.import_module(variant.options["module"])

    def start(self, name: str, path: Path, sentences: int) -> tuple[float, ...]:
        sizes = [f"1x{length}" for length in np.random.default_rng(0).integers(*LENGTHS, sentences)] or ["small"]
        calls = [zoo.feeds(name, size) for size in sizes]
        own, before, start = megabytes("RssAnon"), megabytes("VmRSS"), time.perf_counter()
        session = self._open(path)
        for feeds in calls:
            session.run(None, feeds)
        seconds = time.perf_counter() - start
        return seconds, megabytes("RssAnon") - own, megabytes("VmRSS") - before, megabytes("VmHWM") - before


def in_new_process(variant: Variant, *arguments: object) -> tuple[float, ...]:
    worker = Worker(variant, 300, Newcomer)
    try:
        return worker.call("start", *arguments)
    finally:
        worker.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--sentences", type=int, default=0, help="run this many of random lengths, and not one input")
    parser.add_argument("--weights", help="the narrow type of the converted file")
    arguments = parser.parse_args()
    ours = Variant("ggml", "exact", "", on_the_cpu, {"module": "ggml_py.onnx.loading"})
    theirs = Variant("ort", "exact", "", reference_session, {"module": "onnxruntime"})
    rows = []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            gg.convert(path := zoo.path(name), converted := Path(folder, "model.gguf"), arguments.weights)
            turns = [(theirs, path), (ours, path), (ours, converted)]
            runs = [
                [in_new_process(who, name, file, arguments.sentences) for who, file in turns] for _ in range(REPEATS)
            ]
        rows.append([name, *("{:.2f} s; {:.0f}, {:.0f}, {:.0f}".format(*min(each)) for each in zip(*runs))])
    print(table(["Time; MB own, all, peak", "ort", "ggml from ONNX", "ggml from GGUF"], rows))


if __name__ == "__main__":
    main()
