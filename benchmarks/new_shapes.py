"""What a shape that was never seen costs, over the same shape seen again.

python -m benchmarks.new_shapes --device gpu
"""

import argparse
import statistics
import time
from typing import Any

import numpy as np

import ggml_py as gg
from benchmarks import zoo
from benchmarks.accuracy import TOLERANCE
from benchmarks.feeds import Feeds
from benchmarks.report import table

# The model, its sizes with the growing one left open, and where that starts.
CASES = [("minilm", "1x{}", 8), ("smollm2", "1x1x{}", 32), ("smollm2", "1x1x{}", 1000)]
REPEATS = 3


def milliseconds(session: Any, feeds: Feeds) -> float:
    start = time.perf_counter()
    session.run(None, feeds)
    return 1000 * (time.perf_counter() - start)


def first_and_again(session: Any, feeds: Feeds) -> tuple[float, float]:
    return milliseconds(session, feeds), statistics.median(milliseconds(session, feeds) for _ in range(REPEATS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=["minilm", "smollm2"], default=["minilm", "smollm2"])
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", choices=list(TOLERANCE), default="exact")
    parser.add_argument("--shapes", type=int, default=40, help="how many new shapes to try in each case")
    parser.add_argument("--random-weights", action="store_true")
    arguments = parser.parse_args()
    rows = []
    for model, pattern, start in (case for case in CASES if case[0] in arguments.models):
        name = zoo.resolve(model, arguments.random_weights)
        sizes = [pattern.format(start + step) for step in range(arguments.shapes + 1)]
        with gg.InferenceSession(zoo.path(name), device=arguments.device, precision=arguments.precision) as session:
            # The very first run also traces the model and uploads its weights.
            first, again = np.transpose([first_and_again(session, zoo.feeds(name, size)) for size in sizes][1:])
        extra = first - again
        figures = (f"{figure:.2f}" for figure in (np.median(again), np.median(extra), extra.max()))
        rows.append([f"{name}, {sizes[1]} to {sizes[-1]}", *figures, sizes[1 + extra.argmax()]])
    print(table(["ms", "Seen before", "Median extra", "Worst extra", "Worst at"], rows))


if __name__ == "__main__":
    main()
