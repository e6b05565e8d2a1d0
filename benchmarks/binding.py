"""What the binding costs: building a node, moving values, and importing. ggml-python is timed too, if installed.

Usage: python benchmarks/binding.py
"""

import ctypes
import importlib.util
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

NODES = 5000
SIZES = {"1 MiB": 2**18, "64 MiB": 2**24}


def best_times(*functions, rounds=30):
    """The least processor time of each, taken in turns so that all meet the same load."""
    best = [float("inf")] * len(functions)
    for _ in range(rounds):
        for index, function in enumerate(functions):
            start = time.thread_time()
            function()
            best[index] = min(best[index], time.thread_time() - start)
    return best


def report_nodes(builders):
    for label, seconds in zip(builders, best_times(*builders.values())):
        print(f"  {label:42} {seconds / NODES * 1e6:6.2f} µs a node")


def report_transfers(label, values, write, read):
    other = values.copy()

    def memcpy():
        ctypes.memmove(other.ctypes.data, values.ctypes.data, values.nbytes)

    reference, writing, reading = best_times(memcpy, lambda: write(values), lambda: read(other))
    rate = values.nbytes / reference / 1e9
    print(f"  {label:42} set {reference / writing:4.0%}, get {reference / reading:4.0%} of memcpy's {rate:.1f} GB/s")


def report_import(module):
    code = f"import numpy, time, sys; t = time.thread_time(); import {module}; print(time.thread_time() - t)"
    # With compiled bytecode, as an installed package has.
    with tempfile.TemporaryDirectory() as bytecode:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
        seconds = min(float(subprocess.check_output([sys.executable, "-c", code], env=environment)) for _ in range(10))
    print(f"  {'import, after numpy':42} {seconds * 1e3:6.1f} ms")


def ours():
    import ggml_py as gg
    from ggml_py.raw import ffi, lib

    def chain(step):
        ctx = gg.Context()
        x = ctx.new_tensor(gg.Type.F32, 8, 8)
        for _ in range(NODES):
            x = step(ctx, x)
        return x

    def raw_chain():
        ctx = lib.ggml_init(((NODES + 1) * lib.ggml_tensor_overhead(), ffi.NULL, True))
        x = lib.ggml_new_tensor_2d(ctx, lib.GGML_TYPE_F32, 8, 8)
        for _ in range(NODES):
            x = lib.ggml_add(ctx, x, x)
        lib.ggml_free(ctx)

    built = chain(lambda ctx, x: ctx.add(x, x))
    builders = {
        "ctx.add(x, x)": lambda: chain(lambda ctx, x: ctx.add(x, x)),
        "ctx.mul_mat(x, x)": lambda: chain(lambda ctx, x: ctx.mul_mat(x, x)),
        "ctx.norm(x, eps)": lambda: chain(lambda ctx, x: ctx.norm(x, 1e-5)),
        "ctx.reshape_2d(x, 8, 8)": lambda: chain(lambda ctx, x: ctx.reshape_2d(x, 8, 8)),
        "ctx.conv_2d_direct(x, x, six integers)": lambda: chain(
            lambda ctx, x: ctx.conv_2d_direct(x, x, 1, 1, 0, 0, 1, 1)
        ),
        "x + x": lambda: chain(lambda _, x: x + x),
        "lib.ggml_add": raw_chain,
        "ordering and checking a graph": lambda: gg.Graph(built),
        "placing it and allocating its memory": lambda: gg.GraphAllocator(gg.Backend()).alloc(graph),
    }
    graph = gg.Graph(built)
    report_nodes(builders)
    for label, size in SIZES.items():
        tensor = gg.Context().new_tensor(gg.Type.F32, size)
        gg.Backend("cpu").alloc(tensor.context)
        report_transfers(label, np.ones(size, np.float32), tensor.set, lambda out, t=tensor: t.numpy(out=out))
    report_import("ggml_py")


def ggml_python():
    import ggml
    from ggml.utils import to_numpy

    def chain():
        ctx = ggml.ggml_init(ggml.ggml_init_params((NODES + 1) * ggml.ggml_tensor_overhead(), None, True))
        x = ggml.ggml_new_tensor_2d(ctx, ggml.GGML_TYPE_F32, 8, 8)
        for _ in range(NODES):
            x = ggml.ggml_add(ctx, x, x)
        ggml.ggml_free(ctx)

    report_nodes({"ggml.ggml_add": chain})
    for label, size in SIZES.items():
        ctx = ggml.ggml_init(ggml.ggml_init_params(4 * size + 1024, None, False))
        tensor = ggml.ggml_new_tensor_1d(ctx, ggml.GGML_TYPE_F32, size)
        write, read = (lambda x, t=tensor: np.copyto(to_numpy(t), x)), (lambda x, t=tensor: np.copyto(x, to_numpy(t)))
        report_transfers(label, np.ones(size, np.float32), write, read)
    report_import("ggml")


if __name__ == "__main__":
    if sys.argv[1:] == ["ggml-python"]:
        ggml_python()
    else:
        print("ggml_py")
        ours()
        if importlib.util.find_spec("ggml"):
            print("ggml-python", flush=True)
            # In a process of its own, since it brings another libggml.
            subprocess.run([sys.executable, __file__, "ggml-python"], check=True)
