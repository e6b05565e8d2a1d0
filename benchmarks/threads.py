"""Threads that share a session: their throughput, and a small request's wait behind a large one.

python -m benchmarks.threads minilm:1x128 resnet50:1 --device cpu --callers 4 8 --threads 4 0
"""

import argparse
import functools
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ggml_py as gg
from benchmarks import zoo
from benchmarks.accuracy import reference_session
from benchmarks.feeds import Feeds
from benchmarks.report import table

ROUNDS = 3
SMALL, LARGE = "1x12", "32x256"
Call = Callable[[], object]


def calls_per_second(calls: Sequence[Call], seconds: float) -> float:
    """Each is repeated on a thread of its own."""

    def repeat(call: Call) -> int:
        count = 0
        while time.perf_counter() < start + seconds:
            call()
            count += 1
        return count

    with ThreadPoolExecutor(len(calls)) as pool:
        start = time.perf_counter()
        return sum(pool.map(repeat, calls)) / (time.perf_counter() - start)


def throughputs(name: str, feeds: Feeds, device: str, callers: int, threads: int, seconds: float) -> list[float]:
    """Of one session, of the same under a lock, of a session for each caller, and of one of ONNX Runtime's."""
    sessions = [gg.InferenceSession(zoo.path(name), device=device, threads=threads or None) for _ in range(callers)]
    own = [functools.partial(session.run, None, feeds) for session in sessions]
    theirs, lock = (
        functools.partial(reference_session(zoo.path(name), threads=threads).run, None, feeds),
        threading.Lock(),
    )

    def in_turn() -> None:
        with lock:
            own[0]()

    ways: list[Sequence[Call]] = [own[:1] * callers, [in_turn] * callers, own, [theirs] * callers]
    for call in own:
        call()
    rounds = [[calls_per_second(calls, seconds / ROUNDS) for calls in ways] for _ in range(1 + ROUNDS)]
    return [statistics.median(figures) for figures in zip(*rounds[1:])]  # the first makes the contexts


def wait_behind_a_large_request(session: Any, name: str) -> float:
    """Median milliseconds."""
    small, large, times = zoo.feeds(name, SMALL), zoo.feeds(name, LARGE), []
    for feeds in (small, large):
        session.run(None, feeds)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(8):
            running = pool.submit(session.run, None, large)
            time.sleep(0.005)
            start = time.perf_counter()
            session.run(None, small)
            times.append(1000 * (time.perf_counter() - start))
            running.result()
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="MODEL:SIZE")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--callers", type=int, nargs="+", default=[4])
    parser.add_argument("--threads", type=int, nargs="+", default=[0], help="for each count of callers; 0: the default")
    parser.add_argument("--seconds", type=float, default=3, help="for each way of calling")
    parser.add_argument("--random-weights", action="store_true")
    arguments = parser.parse_args()
    rows = []
    for case in arguments.cases:
        model, _, size = case.partition(":")
        name = zoo.resolve(model, arguments.random_weights)
        for callers, threads in zip(arguments.callers, arguments.threads, strict=True):
            figures = throughputs(name, zoo.feeds(name, size), arguments.device, callers, threads, arguments.seconds)
            rows.append([case, str(callers), str(threads or "default"), *(f"{figure:.0f}" for figure in figures)])
    print(table(["Calls a second", "Callers", "Threads", "One session", "In turn", "A session each", "ORT"], rows))
    name = zoo.resolve("minilm", arguments.random_weights)
    sessions = gg.InferenceSession(zoo.path(name), device=arguments.device), reference_session(zoo.path(name))
    waits = [f"{wait_behind_a_large_request(session, name):.1f}" for session in sessions]
    print("\n" + table(["ms", "Ours", "ORT"], [[f"minilm:{SMALL} during {LARGE}", *waits]]))


if __name__ == "__main__":
    main()
