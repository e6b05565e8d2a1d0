"""Whether memory and handles stay flat over many runs, shapes and sessions.

python -m benchmarks.load --device cpu gpu
"""

import argparse
import gc
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx

import ggml_py as gg
from benchmarks.memory import bytes_of

WIDTH = 64
_RANDOM = np.random.default_rng(0)
_WEIGHTS = {
    name: _RANDOM.standard_normal(shape, np.float32) / 8
    for name, shape in {"table": (100, WIDTH), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}.items()
}


def model(graph: str, **weights: np.ndarray) -> bytes:
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]>\n{graph}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in weights.items())
    return proto.SerializeToString()


NETWORK = model(
    f"""g (int64[batch, length] ids, float[batch, length, {WIDTH}] x) => (float[batch, length, {WIDTH}] y) {{
        rows = Gather(table, ids)
        mixed = Add(rows, x)
        wide = MatMul(mixed, up)
        bent = Tanh(wide)
        narrow = MatMul(bent, down)
        y = Softmax(narrow)
    }}""",
    **_WEIGHTS,
)


def feeds_for(batch: int, length: int, seed: int = 0) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    return {
        "ids": random.integers(0, 100, (batch, length)),
        "x": random.standard_normal((batch, length, WIDTH), np.float32),
    }


def expected(feeds: dict[str, np.ndarray]) -> np.ndarray:
    """What NETWORK computes."""
    table, up, down = _WEIGHTS.values()
    powers = np.exp(np.tanh((table[feeds["ids"]] + feeds["x"]) @ up) @ down)
    return powers / powers.sum(-1, keepdims=True)


def runs(device: str, count: int) -> Iterator[None]:
    """Every other run leaves its result on the device."""
    session, feeds = gg.InferenceSession(NETWORK, device=device), feeds_for(2, 5)
    binding = session.io_binding()
    binding.bind_output("y", "gpu")
    for name, value in feeds.items():
        binding.bind_cpu_input(name, value)
    for number in range(count):
        session.run_with_iobinding(binding) if number % 2 else session.run(None, feeds)
        yield


def shapes(device: str, count: int) -> Iterator[None]:
    """No shape comes twice. The largest comes first, since activations keep the most room that they have needed."""
    session, side = gg.InferenceSession(NETWORK, device=device), int(count**0.5) + 1
    largest, *others = itertools.product(range(side, 0, -1), repeat=2)
    np.random.default_rng(0).shuffle(others)
    for shape in [largest, *others][:count]:
        session.run(None, feeds_for(*shape))
        yield


def loads(device: str, count: int) -> Iterator[None]:
    for _ in range(count):
        with gg.InferenceSession(NETWORK, device=device) as session:
            session.run(None, feeds_for(4, 32))
        yield


WORKLOADS: dict[Callable[[str, int], Iterator[None]], int] = {runs: 100_000, shapes: 5_000, loads: 1_000}


def usage() -> dict[str, int]:
    gc.collect()
    return {
        "resident kB": bytes_of("VmRSS") // 1000,
        "Python blocks": sys.getallocatedblocks(),
        "files": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "mappings": Path("/proc/self/maps").read_text().count("\n"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", nargs="+", default=["cpu", "gpu"])
    print("Each cell holds the figure after a quarter, half, three quarters and all of the work.\n")
    print("| Device | Work |", " | ".join(usage()), "|\n" + "|---" * (2 + len(usage())) + "|")
    for device, (work, count) in itertools.product(parser.parse_args().device, WORKLOADS.items()):
        samples = [usage().values() for done, _ in enumerate(work(device, count), 1) if done % (count // 4) == 0]
        cells = (" ".join(f"{figure:,}" for figure in figures) for figures in zip(*samples))
        print(f"| {device} | {count:,} {work.__name__} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
