"""A model over 100 image sizes in random order, in a first process with an empty cache and in a second.

    python -m benchmarks.image_sizes yolov8n --device gpu

"Changing" is the mean time of a call on a later pass. "Repeated" is the same where each size follows itself.
"""

import argparse
import itertools
import os
import statistics
import tempfile
from unittest import mock

import numpy as np

from benchmarks import zoo
from benchmarks.decoding import ggml_session
from benchmarks.new_shapes import milliseconds
from benchmarks.peers import Variant
from benchmarks.report import table
from benchmarks.workers import Worker

SIDES = range(352, 641, 32)
SLOW = 50  # milliseconds
PASSES = 3


class Viewer:
    def __init__(self, variant: Variant) -> None:
        self._variant = variant

    def view(self, name: str, seed: int) -> list[str]:
        sizes = np.random.default_rng(seed).permutation(list(itertools.product(SIDES, SIDES)))
        images = [zoo.feeds(name, f"1x{height}x{width}") for height, width in sizes]
        session = self._variant.load(name, images[0], **self._variant.options)
        first, *later = (milliseconds(session, feeds) for feeds in images)
        changing = min(statistics.mean(milliseconds(session, feeds) for feeds in images) for _ in range(PASSES))
        # Each call has an array of its own here too, made long before, so that the host's caches are as cold.
        copies = [[{key: value.copy() for key, value in feeds.items()} for _ in range(PASSES + 1)] for feeds in images]
        repeated = statistics.mean(
            statistics.median([milliseconds(session, feeds) for feeds in each][1:]) for each in copies
        )
        slow = sum(each > SLOW for each in later)
        return [f"{first:.0f}", f"{max(later):.0f}", str(slow), f"{changing:.2f}", f"{repeated:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    variant, rows = Variant("ggml", "exact", "", ggml_session, {"device": arguments.device}), []
    folder = str(zoo.path(arguments.model).parent)
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache, GGML_PY_ZOO=folder):
        for seed, turn in enumerate(("First process", "Second, in another order")):
            worker = Worker(variant, 600, Viewer)
            rows.append([turn, *worker.call("view", arguments.model, seed)])
            worker.close()
    print(table(["ms", "First call", "Worst after it", f"Calls over {SLOW}", "Changing", "Repeated"], rows))


if __name__ == "__main__":
    main()
