"""Seconds from a new process to its first result, imports included, and our GPU memory at that point.

    python -m benchmarks.startup resnet50:1 vit-base:32 --device gpu

Each runtime starts twice, since drivers keep compiled kernels on disk. Memory is given as a multiple of what the
model needs: its weights, and the largest set of activations that are alive together.
"""

import argparse
import importlib.util
import os
import time
from typing import Any
from unittest import mock

from benchmarks import peers, zoo
from benchmarks.decoding import ggml_session
from benchmarks.peers import Variant
from benchmarks.report import table
from benchmarks.workers import Worker


class Starter:
    def __init__(self, variant: Variant) -> None:
        self._variant = variant

    def start(self, name: str, size: str) -> float:
        feeds, start = zoo.feeds(name, size), time.perf_counter()
        self._session = self._variant.load(name, feeds, **self._variant.options)
        self._session.run(None, feeds)
        return time.perf_counter() - start

    def memory(self, name: str, size: str) -> float:
        from ggml_py.backends.vulkan.device import Gpu
        from ggml_py.compiler import assembly

        with (
            mock.patch.object(Gpu, "allocate", autospec=True, side_effect=Gpu.allocate) as allocate,
            mock.patch.object(assembly, "shared_layout", side_effect=assembly.shared_layout) as stack,
            mock.patch.dict(os.environ, GGML_PY_CACHE="off"),
        ):
            self.start(name, size)
        live = max(_largest_live_set(call.args[0]) for call in stack.call_args_list)
        return sum(call.args[1] for call in allocate.call_args_list) / (zoo.path(name).stat().st_size + live)


def _largest_live_set(steps: list[list[Any]]) -> int:
    from ggml_py.ir.sizes import hint

    last = {buffer: at for at, buffers in enumerate(steps) for buffer in buffers}
    live: set[Any] = set()
    largest = 0
    for at, buffers in enumerate(steps):
        live = {buffer for buffer in (*live, *buffers) if last[buffer] >= at}
        largest = max(largest, sum(hint(buffer.size) * buffer.dtype.itemsize for buffer in live))
    return largest


def in_new_process(variant: Variant, method: str, *case: str) -> str:
    worker = Worker(variant, 120, Starter)
    try:
        return f"{worker.call(method, *case):.2f}"
    finally:
        worker.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="MODEL[:SIZE]")
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--random-weights", action="store_true")
    arguments = parser.parse_args()
    variants = [Variant("ggml", "exact", "exact", ggml_session, {"device": arguments.device})]
    if importlib.util.find_spec(peers.MODULES["webgpu"]):
        variants.append(Variant("webgpu", "exact", "F32", peers.webgpu_session_of_file, {}))
    rows = []
    for name, _, size in (case.partition(":") for case in arguments.cases):
        case = zoo.resolve(name, arguments.random_weights), size or "small"
        zoo.path(case[0])
        starts = [in_new_process(variant, "start", *case) for variant in variants for _ in range(2)]
        rows.append([":".join(case), *starts, in_new_process(variants[0], "memory", *case)])
    columns = [f"{variant.peer}, {turn}" for variant in variants for turn in ("first", "second")]
    print(table(["Model", *columns, "Our memory"], rows))


if __name__ == "__main__":
    main()
