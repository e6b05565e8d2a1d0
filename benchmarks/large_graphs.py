"""Processor time and memory from a file to its first result, and the time of a later run, for large graphs.

    python -m benchmarks.large_graphs --nodes 7000 70000

Each graph runs in a new process, after a small one of its form has loaded the libraries.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node

import ggml_py as gg
from benchmarks.memory import bytes_of
from benchmarks.report import table

WIDTH = 16
Nodes = Iterator[onnx.NodeProto]


def _constant(name: str, value: object, dtype: type = np.float32) -> onnx.NodeProto:
    return make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(np.array(value, dtype)))


def _in_series(block: str) -> Callable[[int], Nodes]:
    """A block from `a` to `b`, over and over. Each copy's `w` is a matrix of its own."""

    def nodes(count: int) -> Nodes:
        body, random = onnx.parser.parse_graph(f"g () => () {{ {block} }}").node, np.random.default_rng(0)
        copies = count // len(body)
        for at in range(copies):
            names = {"a": f"b{at - 1}" if at else "x", "x": "x"}
            if any("w" in node.input for node in body):
                yield _constant(f"w{at}", random.normal(size=(WIDTH, WIDTH)) / WIDTH)
            for node in body:
                inputs, outputs = (
                    [names.get(name, f"{name}{at}") for name in each] for each in (node.input, node.output)
                )
                yield onnx.NodeProto(op_type=node.op_type, input=inputs, output=outputs, attribute=node.attribute)
        yield make_node("Identity", [f"b{copies - 1}"], ["y"])

    return nodes


def _side_by_side(join: str, **attributes: int) -> Callable[[int], Nodes]:
    def nodes(count: int) -> Nodes:
        for at in range(count):
            yield from (_constant(f"k{at}", np.arange(WIDTH) + at), make_node("Mul", ["x", f"k{at}"], [f"v{at}"]))
        yield make_node(join, [f"v{at}" for at in range(count)], ["y"], **attributes)

    return nodes


FORMS = {
    "chain": _in_series("t = Tanh(a) b = Add(t, x)"),
    "weights": _in_series("p = MatMul(a, w) b = Relu(p)"),
    "shapes": _in_series("s = Shape(a) t = Transpose(a) r = Reshape(t, s) b = Softmax(r)"),
    "sum": _side_by_side("Sum"),
    "concat": _side_by_side("Concat", axis=1),
    "branches": _in_series(
        """m = ReduceMax(a) c = Cast<to = 9>(m) t = Tanh(a) u = If(c) <
            then_branch = yes () => (float p) { p = Abs(x) }, else_branch = no () => (float q) { q = Neg(x) }>
        b = Add(t, u)"""
    ),
    "breaks": _in_series("u = Unique(a) m = ReduceMax(u) t = Tanh(a) b = Add(t, m)"),
}


def write(path: Path, form: str, count: int) -> Path:
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> g (float[n, {WIDTH}] x) => (float y) {{}}'
    )
    model.graph.node.extend(FORMS[form](count))
    onnx.save(model, path)
    return path


def _megabytes(field: str) -> float:
    return bytes_of(field) / 1024 / 1000


def measure(small: Path, large: Path, device: str) -> str:
    feeds = {"x": np.linspace(0, 1, 2 * WIDTH, dtype=np.float32).reshape(2, WIDTH)}
    gg.InferenceSession(small, device=device, threads=1).run(None, feeds)
    start, before = time.process_time(), _megabytes("VmRSS")
    session = gg.InferenceSession(large, device=device, threads=1)
    session.run(None, feeds)
    seconds, megabytes = time.process_time() - start, _megabytes("VmHWM") - before
    again = min(timeit.repeat(lambda: session.run(None, feeds), timer=time.process_time, repeat=3, number=1))
    return f"{seconds:.1f} s, {megabytes:.0f} MB, {again * 1e3:.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, nargs="+", default=[7000, 70000], help="not counting constants")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    rows = []
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        for form in arguments.forms:
            rows.append([form])
            for count in arguments.nodes:
                files = write(Path(folder, "small.onnx"), form, 8), write(Path(folder, "large.onnx"), form, count)
                rows[-1].append(pool.submit(measure, *files, arguments.device).result())
            print(*rows[-1], sep="; ", file=sys.stderr)
    print(table(["Form", *(f"{count:,} nodes" for count in arguments.nodes)], rows))


if __name__ == "__main__":
    main()
