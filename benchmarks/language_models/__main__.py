"""Language models beside llama.cpp and ONNX Runtime, on twin files with the same random weights.

    python -m benchmarks.language_models 135m 1b --device gpu --llama-bench llama.cpp/build/bin/llama-bench
    python -m benchmarks.language_models 135m --device cpu --forms q4 q8 --ort --rows decode prompt memory

Rows:
    decode    tokens a second at each of --depths, with one buffer for past and present
    grow      the same, with a cache that grows and is bound anew on each step
    batch     the same as decode, for 8 rows of unequal length, up to the first of --depths
    prompt    tokens a second, for each of --prompts
    start     seconds from a new process to the first token, with empty disk caches and then with full ones
    memory    peak MB that the process gains, for each of --prompts
    check     the logits' largest difference from ONNX Runtime's on the CPU, as a share of the largest
    profile   for each of decode, grow and batch that is chosen: the host's time in a step, and the kernels by kind

The forms torchscript and dynamo are PyTorch's two exports, whose cache can only grow. The files are written once,
into --folder. With `--rows` and nothing after it, that is all.
"""

import argparse
import statistics
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.accuracy import relative_error
from benchmarks.language_models import first_token
from benchmarks.language_models.contestant import Contestant
from benchmarks.language_models.decoder import Decoder
from benchmarks.language_models.exports import EXPORTERS, write_export
from benchmarks.language_models.gguf_twin import write_gguf
from benchmarks.language_models.llama_bench import LlamaBench
from benchmarks.language_models.onnx_twin import FORMS, write_onnx
from benchmarks.language_models.presets import FOLDER, PRESETS
from benchmarks.language_models.weights import RandomWeights
from benchmarks.peers import Variant
from benchmarks.report import table
from benchmarks.workers import Failure, Worker

ROWS = ["decode", "grow", "batch", "prompt", "start", "memory", "check", "profile"]
BATCH = 8
LARGEST_ERROR = 5e-2  # ONNX Runtime itself rounds activations to 8 or 16 bits


class Report:
    """Prints each row as it comes, so that a run which is cut short has still told something."""

    def __init__(self) -> None:
        self.is_right = True
        self._speedups: dict[tuple[str, str], list[float]] = defaultdict(list)
        print(table(["Model", "Row", "ggml_py", "llama.cpp", "ONNX Runtime", "Notes"], []), flush=True)

    def row(self, *cells: str) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)

    def rates(
        self, model: str, row: str, ours: float | None, llama: float | None, ort: float | None, *notes: str
    ) -> None:
        for peer, theirs in (("llama.cpp", llama), ("ONNX Runtime", ort)):
            if ours and theirs:
                self._speedups[row, peer].append(ours / theirs)
                notes += (f"{ours / theirs:.2f}× {peer}",)
        self.row(model, row, *(f"{rate:.1f}" if rate else "–" for rate in (ours, llama, ort)), "; ".join(notes))

    def summary(self) -> None:
        rows = [
            [*key, f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"]
            for key, ratios in self._speedups.items()
        ]
        if rows:
            print("", table(["Times faster", "Than", "Geometric mean", "Worst"], rows), sep="\n")


class Comparison(ExitStack):
    """Of one file."""

    def __init__(self, path: Path, twin: Path | None, given: argparse.Namespace, report: Report) -> None:
        super().__init__()
        self._name, self._given, self._report = path.stem.replace("-", " "), given, report
        self._llama = twin and LlamaBench(given.llama_bench, twin, given.device != "cpu", given.threads)
        ours = {
            "device": given.device,
            "precision": given.precision,
            "threads": given.threads,
            "weights": given.weights,
        }
        self._path, self._settings = path, {"ggml": ours, "ort": {"reference": True, "threads": given.threads}}
        self._workers: dict[str, Worker] = {}

    def run(self) -> None:
        given, rows = self._given, self._given.rows
        if "start" in rows:  # first, while nothing else holds the device
            self._start()
        for length in given.prompts if "memory" in rows else ():
            self._memory(length)
        if "check" in rows:
            self._check()
        if {"decode", "grow", "batch"}.intersection(rows):
            self._decoding()
        if "prompt" in rows:
            llama = self._llama.prompts(given.prompts) if self._llama else {}
            for length in given.prompts:
                ours, ort = self._both("prompt", length, given.seconds)
                self._report.rates(self._name, f"prompt of {length}", ours, llama.get(length), ort)

    def _decoding(self) -> None:
        given, single = self._given, {}
        kinds = [kind for kind in ("decode", "grow") if kind in given.rows]
        llama = self._llama.decoding(given.depths, given.steps) if self._llama and kinds else {}
        for depth in given.depths:
            for kind in kinds:
                ours, ort = self._both("decoding", [depth], kind == "decode", given.steps, given.seconds)
                single[kind, depth] = ours
                notes = [f"{1e3 / ours:.3f} ms"] if ours else []
                self._report.rates(self._name, f"{kind} at {depth}", ours, llama.get(depth), ort, *notes)
                self._profile([depth], kind == "decode")
        if "batch" in given.rows:
            lengths = _unequal(depth := given.depths[0])
            ours, ort = self._both("decoding", lengths, True, given.steps, given.seconds)
            alone = single.get(("decode", depth))
            notes = [f"{ours / alone:.2f}× one row"] if ours and alone else []
            self._report.rates(self._name, f"{BATCH} rows up to {depth}", ours, None, ort, *notes)
            self._profile(lengths, True)

    def _profile(self, lengths: list[int], is_shared: bool) -> None:
        if "profile" in self._given.rows:
            print(self._ask("ggml", "profile", lengths, is_shared, self._given.steps, self._given.seconds), flush=True)

    def _check(self) -> None:
        cases = {
            "shared buffer": ("logits", True, 75),
            "growing cache": ("logits", False, 75),
            f"{BATCH} rows": ("logits_of_rows", _unequal(self._given.depths[0])),
        }
        for name, request in cases.items():
            ours, theirs = (self._ask(peer, *request) for peer in ("ggml", "ort"))
            error = np.inf if ours is None or theirs is None else relative_error(ours, theirs)
            self._report.is_right &= error <= LARGEST_ERROR
            verdict = "" if error <= LARGEST_ERROR else "WRONG"
            self._report.row(self._name, f"error, {name}", f"{error:.1e}", "–", "–", verdict)

    def _start(self) -> None:
        first_token.compile_packages()
        with tempfile.TemporaryDirectory() as folder:
            for turn in ("empty caches", "second process"):
                try:
                    ours, *ort = (
                        first_token.in_new_process(self._path, self._settings[peer], folder) for peer in self._peers()
                    )
                except subprocess.CalledProcessError as error:
                    self._fail("start", error)
                    return
                cells = f"{ours['first token']:.2f}", "–", f"{ort[0]['first token']:.2f}" if ort else "–"
                notes = ", ".join(f"{phase} {seconds:.2f}" for phase, seconds in ours.items())
                self._report.row(self._name, f"first token, {turn}", *cells, notes)

    def _memory(self, length: int) -> None:
        ours, ort = self._both("memory", length)
        self.close()  # a peak stays with its process
        self._workers.clear()
        cells = [f"{peaks[0] / 1e6:.0f}" if peaks else "–" for peaks in (ours, None, ort)]
        notes = f"{ours[1] / 1e6:.0f} on the GPU" if ours and ours[1] else ""
        self._report.row(self._name, f"peak MB, prompt of {length}", *cells, notes)

    def _peers(self) -> list[str]:
        return ["ggml", "ort"] if self._given.ort else ["ggml"]

    def _both(self, *request: Any) -> tuple[Any, Any]:
        return self._ask("ggml", *request), self._ask("ort", *request) if self._given.ort else None

    def _ask(self, peer: str, method: str, *arguments: Any) -> Any:
        """None if it fails."""
        if peer not in self._workers:
            variant = Variant(peer, "", "", Decoder, {"path": self._path, **self._settings[peer]})
            self._workers[peer] = self.enter_context(closing(Worker(variant, self._given.timeout, Contestant)))
        try:
            return self._workers[peer].call(method, *arguments)
        except Failure as failure:
            self._fail(f"{peer} {method}", failure)
            return None

    def _fail(self, what: str, error: Exception) -> None:
        self._report.is_right = False
        print(f"{self._name}: {what} failed: {str(error)[:300]}", flush=True)


def _files(model: str, given: argparse.Namespace) -> Iterator[tuple[Path, Path | None]]:
    """Each ONNX file, and any twin for llama.cpp."""
    if model not in PRESETS:
        yield Path(model), None
        return
    weights = RandomWeights(PRESETS[model])
    for form in given.forms:
        path, kind = given.folder / f"{model}-{form}.onnx", FORMS.get(form, FORMS["f32"]).gguf
        if not path.exists():
            write_export(weights.preset, form, path) if form in EXPORTERS else write_onnx(weights, form, path)
        twin = given.folder / f"{model}-{kind}.gguf" if given.llama_bench and not weights.preset.experts else None
        if twin and not twin.exists():
            write_gguf(weights, kind, twin)
        yield path, twin


def _unequal(longest: int) -> list[int]:
    return [longest * row // BATCH for row in range(BATCH, 0, -1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("models", nargs="+", help=f"{', '.join(PRESETS)}; or a decoder's ONNX file, which has no twin")
    add("--forms", nargs="+", choices=[*FORMS, *EXPORTERS], default=["q4f16"])
    add("--rows", nargs="*", choices=ROWS, default=ROWS[:-1])
    add("--folder", type=Path, default=FOLDER)
    add("--llama-bench", type=Path, help="the program; without it, llama.cpp is left out")
    add("--ort", action="store_true", help="also time ONNX Runtime's CPU provider")
    add("--device", default="gpu")
    add("--precision", default="exact")
    add("--weights", help="the session's narrow type, for the forms f16 and f32")
    add("--threads", type=int)
    add("--depths", nargs="+", type=int, default=[512, 7680], help="tokens in the cache")
    add("--prompts", nargs="+", type=int, default=[512, 4096])
    add("--steps", type=int, default=128, help="tokens to decode")
    add("--seconds", type=float, default=2, help="after which a row stops early")
    add("--timeout", type=float, default=120, help="seconds that a runtime may take over one row")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    report = Report()
    for model in given.models:
        for path, twin in _files(model, given):
            with Comparison(path, twin, given, report) as comparison:
                comparison.run()
    report.summary()
    raise SystemExit(not report.is_right)


if __name__ == "__main__":
    main()
