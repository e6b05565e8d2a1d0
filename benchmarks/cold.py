"""On the CPU, in a new process with imports aside: the time from loading to the last of some first results, and memory.

    python -m benchmarks.cold
    python -m benchmarks.cold minilm --sentences 500 --converted

Our first process has the disk cache off; for the second, an earlier one has filled it. Loading the native libraries
counts as importing, on both sides. Times are medians. Memory is what the process gained: its own, then with the pages
of mapped files and libraries, then that at its peak.
"""

import argparse
import importlib
import os
import statistics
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
from ggml_py.backends.onednn.library import find_library

LENGTHS = (4, 129)  # of sentences, in tokens


def megabytes(field: str) -> float:
    return bytes_of(field) / 2**20


def on_the_cpu(path: Path) -> gg.InferenceSession:
    return gg.InferenceSession(path, device="cpu")


def without_the_cache(path: Path) -> gg.InferenceSession:
    os.environ["GGML_PY_CACHE"] = "off"
    return on_the_cpu(path)


class Newcomer:
    def __init__(self, variant: Variant) -> None:
        self._open = variant.load
        importlib.import_module(variant.options["module"])
        if variant.options["module"] != "onnxruntime":
            gg.Backend("cpu")
            find_library()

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
    parser.add_argument("models", nargs="*", default=list(zoo.MODELS))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--converted", action="store_true", help="we load a conversion to GGUF")
    parser.add_argument("--sentences", type=int, default=0, help="run this many of random lengths, and not one input")
    parser.add_argument("--weights", help="the narrow type of the converted file")
    arguments = parser.parse_args()
    theirs = Variant("ort", "exact", "", reference_session, {"module": "onnxruntime"})
    first, second = (
        Variant("ggml", "exact", "", load, {"module": "ggml_py.onnx.loading"})
        for load in (without_the_cache, on_the_cpu)
    )
    rows, speedups = [], []
    for model in arguments.models:
        name = zoo.resolve(model, arguments.random_weights)
        with tempfile.TemporaryDirectory() as folder:
            path = ours = zoo.path(name)
            if arguments.converted:
                gg.convert(path, ours := Path(folder, "model.gguf"), arguments.weights)
            in_new_process(second, name, ours, arguments.sentences)  # fills the cache
            turns = (theirs, path), (first, ours), (second, ours)
            runs = [
                [in_new_process(who, name, file, arguments.sentences) for who, file in turns]
                for _ in range(arguments.repeats)
            ]
        medians = np.median(runs, 0) * [1000, 1, 1, 1]
        speedups.append(medians[0, 0] / medians[2, 0])
        cells = ("{:.0f} ms; {:.0f}, {:.0f}, {:.0f}".format(*each) for each in medians)
        rows.append([model, f"{path.stat().st_size / 1e6:.0f}", *cells, f"{speedups[-1]:.2f}×"])
    rows.append(["Geometric mean", "", "", "", "", f"{statistics.geometric_mean(speedups):.2f}×"])
    print(table(["Time; MB own, all, peak", "File MB", "ORT", "First process", "Second", "Second's speed"], rows))


if __name__ == "__main__":
    main()
