"""Networks beside the best that CUDA offers: PyTorch replaying a CUDA graph.

    python -m benchmarks.cuda                          # the standard cases
    python -m benchmarks.cuda unet:2 regnety_032:8     # NAME:BATCH; an unknown name is timm's

It needs PyTorch, transformers, timm and diffusers. Every case is exported and compiled at once, each in its own
process; then they take turns at the GPU. Errors are against PyTorch's float32 result.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks.accuracy import TOLERANCE
from benchmarks.cuda.contestants import Contestant, cuda, ours
from benchmarks.cuda.networks import CASES, FOLDER, RECURRENT, exported
from benchmarks.peers import Variant
from benchmarks.report import table
from benchmarks.workers import Failure, Worker

EXACT, F32 = Variant("ggml", "exact", "Exact", ours, {}), Variant("cuda", "exact", "CUDA F32", cuda, {})
FAST, F16 = Variant("ggml", "fast", "Fast", ours, {}), Variant("cuda", "fast", "CUDA F16", cuda, {})


class Timing(NamedTuple):
    on_device: float
    through_numpy: float
    error: float


Timings = dict[tuple[str, str], Timing]  # by case and setting


def measure(given: argparse.Namespace, variants: list[Variant]) -> Timings:
    entries = [(case, Worker(variant, given.timeout, Contestant)) for case in given.cases for variant in variants]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        by_length = sorted(entries, key=lambda entry: entry[1].variant != F16)  # torch.compile takes the longest
        loads = {worker: pool.submit(worker.call, "load", case, given.folder) for case, worker in by_length}
    timings: Timings = {}
    for case, worker in entries:
        with closing(worker):
            try:
                error = loads[worker].result()
                timings[case, worker.variant.setting] = timing = Timing(*worker.call("time", given.seconds), error)
                print(f"{case} {worker.variant.setting}: {timing[0]:.3f} ms, {timing[1]:.3f} ms, error {error:.1e}")
                if given.explain and worker.variant.peer == "ggml":
                    print(worker.call("explain"))
            except Failure as failure:
                print(f"{case} {worker.variant.setting} failed: {' '.join(str(failure).split())[:200]}")
    return timings


def times_table(timings: Timings, cases: list[str], variants: list[Variant], field: str) -> str:
    def cell(timing: Timing | None, variant: Variant) -> str:
        if not timing:
            return "failed"
        return f"{getattr(timing, field):.2f}" + (" (wrong)" if timing.error > TOLERANCE[variant.precision] else "")

    rows = ([case, *(cell(timings.get((case, each.setting)), each) for each in variants)] for case in cases)
    return table([f"Median ms, {field.replace('_', ' ')}", *(each.setting for each in variants)], rows)


def means_table(timings: Timings, cases: list[str]) -> str:
    """Without recurrent networks, and what CUDA cannot capture or runs more slowly in float16 than in float32."""
    rows = []
    for mine, theirs, field in (EXACT, F32, "on_device"), (FAST, F16, "on_device"), (FAST, F16, "through_numpy"):
        ratios = []
        for case in (each for each in cases if not each.startswith(RECURRENT)):
            our, their, wide = (timings.get((case, each.setting)) for each in (mine, theirs, F32))
            if our and their and not (wide and their.on_device > wide.on_device):
                ratios.append(getattr(their, field) / getattr(our, field))
        if ratios:
            name = f"{mine.setting} against {theirs.setting}, {field.replace('_', ' ')}"
            rows.append([name, str(len(ratios)), f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"])
    return table(["Times CUDA's speed", "Cases", "Geometric mean", "Worst"], rows)


def first_result(case: str, variant: Variant, given: argparse.Namespace) -> float:
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=cache),
        closing(Worker(variant, given.timeout, Contestant)) as worker,
    ):
        return worker.call("first_result", case, given.folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("cases", nargs="*", default=CASES, metavar="NAME:BATCH")
    add("--precision", nargs="+", choices=list(TOLERANCE), default=list(TOLERANCE))
    add("--alone", action="store_true", help="leave CUDA out")
    add("--first", nargs="+", default=[], metavar="NAME:BATCH", help="also time these to a first result, with no cache")
    add("--explain", action="store_true", help="also print our steps and their times")
    add("--folder", type=Path, default=FOLDER, help="where the exports are kept")
    add("--seconds", type=float, default=0.25, help="for each figure")
    add("--timeout", type=float, default=400, help="seconds that a runtime may take to load and compile")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for job in [pool.submit(exported, case, given.folder) for case in dict.fromkeys(given.cases + given.first)]:
            job.result()

    variants = [each for each in (EXACT, F32, FAST, F16) if each.precision in given.precision]
    mine = [each for each in variants if each.peer == "ggml"]
    variants = mine if given.alone else variants
    timings = measure(given, variants)
    tables = [times_table(timings, given.cases, variants, field) for field in Timing._fields[:2]]
    tables += [] if given.alone else [means_table(timings, given.cases)]
    if firsts := [[case, *(f"{first_result(case, each, given):.1f}" for each in mine)] for case in given.first]:
        tables.append(table(["Seconds to a first result", *(each.setting for each in mine)], firsts))
    print("", *tables, sep="\n\n")
    errors = [(timings.get((case, each.setting)), TOLERANCE[each.precision]) for case in given.cases for each in mine]
    raise SystemExit(not all(timing and timing.error <= bound for timing, bound in errors))


if __name__ == "__main__":
    main()
