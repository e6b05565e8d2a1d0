"""Timing one dispatch, for `explain`."""

import time
from collections.abc import Callable

_REPEATS = 16
_SHORT = 1e-3  # seconds


def seconds_for(run: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 and sum(times) < 20 * _SHORT:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def seconds_without_start(repeated: Callable[[int], Callable[[], object]]) -> float:
    """`repeated` gives what runs the dispatch so many times in one go."""
    once = seconds_for(repeated(1))
    return once if once >= _SHORT else max(seconds_for(repeated(1 + _REPEATS)) - once, 0) / _REPEATS
