"""How soon tiny files that ask for terabytes are refused, in a process that may grow by 512 MiB.

python -m benchmarks.refusals --device cpu
"""

import argparse
import multiprocessing
import resource
import struct
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import ggml_py as gg
from benchmarks.memory import bytes_of
from benchmarks.report import table

SPARE_MEMORY = 512 << 20
TERA = 1 << 40
FEEDS = {"x": np.ones((1, 1, 2, 2), np.float32), "n": np.array([TERA])}
LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def _model(body: str, functions: str = "") -> onnx.ModelProto:
    """`k` is a constant and `n` a feed, both 2⁴⁰. `wide` is a shape with that size."""
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21, "local": 1, "ai.onnx.ml": 3]>
        g (float[1, 1, h, w] x, int64[1] n) => (float y)
        <int64[1] k = {{{TERA}}}, int64 count = {{{TERA}}}, int64 one = {{1}}, int64[4] wide = {{1, 1, 1, {TERA}}}>
        {{ {body} }} {functions}""")


def _repeated(first: str, step: str, last: str, times: int = 45) -> str:
    """`step` makes `$b` of `$a`. `first` makes `a0`, and `last` reads `$a`."""
    steps = [step.replace("$a", f"a{at}").replace("$b", f"a{at + 1}") for at in range(times)]
    return " ".join([first, *steps, last.replace("$a", f"a{times}")])


def _tower(height: int, leaf: str) -> onnx.ModelProto:
    """2**height calls of `leaf`, which may use the graph `@g`."""
    many = _repeated("a0 = Neg(x)", "$b = Neg($a)", "r = Neg($a)", 2000)
    twice = "t = local.F{0}<g: graph = @g>(a) b = local.F{0}<g: graph = @g>(t)"
    functions = [f"{LOCAL} F{at + 1} <g> (a) => (b) {{ {twice.format(at)} }}" for at in range(height)]
    return _model(
        f"y = local.F{height}<g = body () => (float r) {{ {many * ('@g' in leaf) or 'r = Neg(x)'} }}>(x)",
        f"{' '.join(functions)} {LOCAL} F0 <g> (a) => (b) {{ {leaf} }}",
    )


def _with_weight(weight: onnx.TensorProto | onnx.SparseTensorProto) -> onnx.ModelProto:
    model = _model("y = Add(x, weight)")
    (model.graph.initializer if isinstance(weight, onnx.TensorProto) else model.graph.sparse_initializer).append(weight)
    return model


def _gguf(tensors: int, keys: int, rest: bytes = b"") -> bytes:
    return struct.pack("<4sIqq", b"GGUF", 3, tensors, keys) + rest + bytes(64)


def greedy_files() -> Iterator[tuple[str, onnx.ModelProto | bytes]]:
    million = 1 << 20
    bodies = {
        "ConstantOfShape": "y = ConstantOfShape(k)",
        "ConstantOfShape of a feed": "y = ConstantOfShape(n)",
        "a sum that would store nothing": "e = Expand(x, s) s = Concat<axis = 0>(n, t) t = Shape(x) y = ReduceSum(e)",
        "a size that overflows": "s = Concat<axis = 0>(n, n, n) y = ConstantOfShape(s)",
        "an empty array that overflows": "z = Sub(n, n) s = Concat<axis = 0>(z, n, n) y = ConstantOfShape(s)",
        "Tile": "y = Tile(x, wide)",
        "Range": "y = Range(one, count, one)",
        "Range of floats": "a = Cast<to = 1>(one) b = Cast<to = 1>(n) y = Range(a, b, a)",
        "Pad": "p = Concat<axis = 0>(wide, wide) y = Pad(x, p)",
        "Pad by reflection": 'p = Concat<axis = 0>(wide, wide) y = Pad<mode = "reflect">(x, p)',
        "Resize": 'y = Resize<mode = "cubic">(x, , , wide)',
        "OneHot": "v = Constant<value_floats = [0.0, 1.0]>() y = OneHot(x, n, v)",
        "RandomNormal": f"y = RandomNormal<shape = [{TERA}]>()",
        "HannWindow": "y = HannWindow(count)",
        "MelWeightMatrix": "f = Constant<value_float = 0.0>() y = MelWeightMatrix(one, count, one, f, f)",
        "Split": f"y = Split<num_outputs = {TERA}>(x)",
        "NonZero": "c = ConstantOfShape(n) y = NonZero(c)",
        "a window's pads": f"y = MaxPool<kernel_shape = [{TERA}, 1], pads = [{TERA}, 0, 0, 0]>(x)",
        "a convolution's pads": f"y = Conv<pads = [{million}, {million}, 0, 0]>(x, x)",
        "ConvTranspose": f"y = ConvTranspose<strides = [{million}, {million}]>(x, x)",
        "RoiAlign": """r = Constant<value = float[1, 4] {0, 0, 1, 1}>() i = Sub(k, k)
            y = RoiAlign<sampling_ratio = 60000, output_height = 1000, output_width = 1000>(x, r, i)""",
        "a shape of a billion axes": "s = Constant<value_ints = [1000000000]>() t = Expand(one, s) y = Reshape(x, t)",
        "a feed, doubled": _repeated("a0 = Neg(x)", "$b = Concat<axis = 0>($a, $a)", "y = ReduceSum($a)"),
        "a constant, doubled": _repeated("a0 = Neg(k)", "$b = Concat<axis = 0>($a, $a)", "y = ReduceSum($a)"),
        "a string, doubled": _repeated(
            'a0 = Constant<value_string = "a">()', "$b = StringConcat($a, $a)", "y = Size($a)"
        ),
        "a size, squared": _repeated(
            "s = Shape(x) a0 = ReduceSum(s)", "$b = Mul($a, $a)", "t = Add($a, n) y = ConstantOfShape(t)", 100
        ),
        "many large constants": _repeated(
            "s = Constant<value_ints = [4000000000]>() c = ConstantOfShape(s) a0 = ReduceSum<keepdims = 0>(x)",
            "$ac = Constant<value_float = 1.0>() $ad = Add(c, $ac) $b = Add($a, $ad)",
            "y = ReduceSum($a)",
        )
        .replace("1.0", "{}.0")
        .format(*range(45)),
    }
    yield from ((name, _model(body)) for name, body in bodies.items())
    yield "functions that call each other twice", _tower(40, "b = Neg(a)")
    yield "functions with a long list of inputs", _tower(17, f"b = Sum({', '.join('a' * 5000)})")
    yield "functions that pass a graph on", _tower(17, "b = If<then_branch: graph = @g, else_branch: graph = @g>(a)")
    yield "a weight", _with_weight(onnx.TensorProto(name="weight", data_type=1, dims=[TERA], raw_data=bytes(4)))
    parts = onnx.numpy_helper.from_array(np.ones(1, np.float32), "weight"), onnx.numpy_helper.from_array(np.array([0]))
    yield "a sparse weight", _with_weight(onnx.helper.make_sparse_tensor(*parts, [TERA]))
    name = struct.pack("<q1s", 1, b"a")
    yield "GGUF's count of tensors", _gguf(TERA, 0)
    yield "GGUF's count of keys", _gguf(0, TERA)
    yield "a GGUF key", _gguf(0, 1, struct.pack("<q", TERA))
    yield "a GGUF array", _gguf(0, 1, name + struct.pack("<iiq", 9, 6, TERA))
    yield "a GGUF array of strings", _gguf(0, 1, name + struct.pack("<iiq", 9, 8, TERA))
    yield "a GGUF tensor", _gguf(1, 0, name + struct.pack("<iqiq", 1, TERA, 0, 0))


class Refusal(NamedTuple):
    name: str
    file_bytes: int
    seconds: float  # of processor time
    error: gg.Error | None


def _refusals(device: str) -> list[Refusal]:
    gg.InferenceSession(_model("y = Neg(x)"), device=device).run(None, FEEDS)
    cap = bytes_of("VmSize") + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, file) in enumerate(greedy_files()):
            path = Path(folder, str(number))
            size = path.write_bytes(file if isinstance(file, bytes) else file.SerializeToString())
            start, refusal = time.process_time(), None
            try:
                gg.InferenceSession(path, device=device).run(None, FEEDS)
            except gg.Error as error:
                refusal = type(error)(str(error))  # its traceback would hold on to memory
            results.append(Refusal(name, size, time.process_time() - start, refusal))
    return results


def refusals(device: str) -> list[Refusal]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_refusals, device).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    rows = [
        [name, f"{size:,}", f"{seconds:.3f}", repr(error)]
        for name, size, seconds, error in refusals(parser.parse_args().device)
    ]
    print(table(["What asks", "Bytes", "Seconds", "Error"], rows))


if __name__ == "__main__":
    main()
