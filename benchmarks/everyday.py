"""The CPU beside ONNX Runtime's, on the files and inputs that people have: changing sizes, int8, float16, tables.

    python -m benchmarks.everyday                    # every group
    python -m benchmarks.everyday static tables

A pass is one call at each of a case's sizes. The first follows the loading, in a new process, and for sentences
includes it. The runtimes then take turns, and a later pass is the median. Each group counts once in the last mean.
"""

import argparse
import itertools
import statistics
import time
from contextlib import ExitStack, closing
from typing import NamedTuple

import numpy as np

from benchmarks import peers, zoo
from benchmarks.accuracy import model_error
from benchmarks.memory import bytes_of
from benchmarks.report import table
from benchmarks.sources import STATIC_FORMS
from benchmarks.workers import SETTLE, Worker

ROUNDS = 5


class Case(NamedTuple):
    model: str
    sizes: tuple[str, ...] = ("small",)

    def __str__(self) -> str:
        return f"{self.model}, {self.sizes[0] if len(self.sizes) == 1 else f'{len(self.sizes)} sizes'}"


def _shuffled(sizes: list[str]) -> tuple[str, ...]:
    return tuple(np.random.default_rng(0).permutation(sizes).tolist())


def _at_both_sizes(*models: str) -> list[Case]:
    return [Case(model, (size,)) for model in models for size in ("small", "large")]


_IMAGES = _shuffled([f"1x{height}x{width}" for height, width in itertools.product(range(352, 641, 32), repeat=2)])
_LINES = _shuffled([f"1x48x{width}" for width in range(160, 800, 16)])
_SENTENCES = tuple(f"1x{length}" for length in np.random.default_rng(0).integers(4, 129, 500))
GROUPS = {
    "sizes": [Case("yolov8n", _IMAGES), Case("ocr-det", _IMAGES), Case("ocr-rec", _LINES)],
    "sentences": [Case("minilm", _SENTENCES)],
    "static": [Case(f"{model}-{form}") for model in ("resnet50", "mobilenet-v2", "yolov8n") for form in STATIC_FORMS],
    "dynamic": _at_both_sizes("minilm-int8", "kokoro-int8"),
    "half": _at_both_sizes("minilm-f16", "minilm-f16-q4"),
    "tables": [Case(model) for model in ("forest", "boosting", "logistic", "ridge")],
    "zoo": _at_both_sizes(*(model for model in zoo.MODELS if not model.endswith("int8"))),
}


class Passes:
    def __init__(self, variant: peers.Variant) -> None:
        self._variant = variant

    def first(self, name: str, sizes: tuple[str, ...]) -> tuple[float, float]:
        """The seconds to load, and for a pass."""
        self._calls = [zoo.feeds(name, size) for size in sizes]
        self._variant.load("silero-vad", {}, **self._variant.options)  # for the imports and the libraries
        self._before, start = bytes_of("VmRSS"), time.perf_counter()
        self._run = self._variant.load(name, self._calls[0], **self._variant.options)
        return time.perf_counter() - start, self._pass()

    def later(self, seconds: float) -> list[float]:
        time.sleep(SETTLE)
        times = [self._pass()]
        while sum(times) < seconds:
            times.append(self._pass())
        return times[1:] or times

    def outcome(self) -> tuple[list[np.ndarray], float]:
        """The last call's outputs, and the MB that the process has gained at its peak."""
        return self._run(self._calls[-1]), (bytes_of("VmHWM") - self._before) / 1e6

    def _pass(self) -> float:
        start = time.perf_counter()
        for feeds in self._calls:
            self._run(feeds)
        return time.perf_counter() - start


def measure(case: Case, variants: list[peers.Variant], seconds: float) -> tuple[dict[str, list[float]], list[str]]:
    """Each runtime's seconds for each kind of pass, and the last cells of the case's rows."""
    name = zoo.resolve(case.model)
    for each in (name, "silero-vad"):
        zoo.path(each)
    with ExitStack() as stack:
        workers = [stack.enter_context(closing(Worker(variant, 600, Passes))) for variant in variants]
        loads, firsts = zip(*(worker.call("first", name, case.sizes) for worker in workers))
        later: list[list[float]] = [[] for _ in workers]
        for _, (worker, times) in itertools.product(range(ROUNDS), zip(workers, later)):
            if sum(times) < seconds:
                times += worker.call("later", seconds / ROUNDS)
        outputs, peaks = zip(*(worker.call("outcome") for worker in workers))
    passes = {"": list(map(statistics.median, later))}
    if case.sizes is _SENTENCES:
        passes = {", freshly loaded": np.add(loads, firsts).tolist()}
    elif len(case.sizes) > 1:
        passes[", first pass"] = list(firsts)
    return passes, [*(f"{peak:.0f}" for peak in peaks), f"{model_error(name, *outputs):.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=f"{', '.join(GROUPS)}; or a model of the zoo")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each runtime's later passes")
    given = parser.parse_args()
    ours = peers.Variant("ggml", "exact", "", peers.ggml, {"device": "cpu", "threads": given.threads})
    variants = [ours, peers.Variant("ort", "exact", "", peers.onnxruntime_cpu, {"threads": given.threads or 0})]
    header = ["Case", "Ours, ms", "ORT, ms", "Times faster", "Our peak, MB", "ORT's peak, MB", "Difference"]
    print(table(header, []), flush=True)
    ratios: dict[str, list[float]] = {group: [] for group in given.groups}
    for group in given.groups:
        model, _, size = group.partition(":")
        for case in GROUPS.get(group) or [Case(model, (size or "small",))]:
            passes, cells = measure(case, variants, given.seconds)
            for which, (mine, theirs) in passes.items():
                ratios[group].append(theirs / mine)
                times = [f"{1000 * each / len(case.sizes):.3g}" for each in (mine, theirs)]
                print(f"| {' | '.join([f'{case}{which}', *times, f'{theirs / mine:.2f}', *cells])} |", flush=True)
    means = {group: statistics.geometric_mean(each) for group, each in ratios.items()}
    rows = [[group, f"{mean:.2f}", f"{min(ratios[group]):.2f}"] for group, mean in means.items()]
    rows.append(["All", f"{statistics.geometric_mean(means.values()):.2f}", f"{min(map(min, ratios.values())):.2f}"])
    print("", table(["Times ORT's speed", "Geometric mean", "Worst"], rows), sep="\n")


if __name__ == "__main__":
    main()
