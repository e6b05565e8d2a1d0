"""Compiles models' kernels on the GPU that Vulkan finds, and prints as JSON those that spill registers.

The models run on the CPU, so the driver need not compute.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

import ggml_py as gg
from benchmarks import zoo
from benchmarks.language_models.decoder import Decoder, some_tokens
from benchmarks.language_models.onnx_twin import write_onnx
from benchmarks.language_models.presets import PRESETS
from benchmarks.language_models.weights import RandomWeights
from ggml_py.backends.vulkan.target import GpuTarget
from ggml_py.compiler.pipeline import compile_plan
from ggml_py.runtime.runtime import Runtime

DECODERS = {"decoder-q4f16": ("135m", "q4f16"), "decoder-q4": ("135m", "q4"), "decoder-head256": ("head256", "q4f16")}


def run_decoder(preset, form):
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(RandomWeights(PRESETS[preset]._replace(layers=1, vocabulary=4096)), form, path := Path(folder, "m"))
        decoder = Decoder(path, device="cpu")
        for lengths, steps in ([0], 200), ([500], 1), ([2000], 1), ([300] * 8, 1):
            decoder.start(lengths, room=2048)
            decoder.step(some_tokens(len(lengths), steps))


def run(name):
    if name in DECODERS:
        return run_decoder(*DECODERS[name])
    name, _, size = name.partition(":")
    for precision in "exact", "fast":
        session = gg.InferenceSession(zoo.path(name), device="cpu", precision=precision)
        for each in [size] if size else ["small", "large"]:
            session.run(None, zoo.feeds(name, each))


def main(names):
    target, compile_, kernels = GpuTarget(gg.find_device("gpu"), 1), Runtime.compile, {}

    def compile_for_both(runtime, trace, results, mode, resident):
        plan = compile_plan(trace, results, mode, resident, lambda _: target, runtime._options)
        for dispatch in (each for stage in plan.stages for each in stage.dispatches):
            kernels.setdefault(dispatch.kernel.spirv, (name, dispatch.label, dispatch.kernel.choice))
        return compile_(runtime, trace, results, mode, resident)

    with mock.patch.multiple(Runtime, compile=compile_for_both, identity=lambda _: None), np.errstate(all="ignore"):
        for name in names:
            run(name)
    counts = {spirv: target.gpu.spills(label, spirv) for spirv, (_, label, _) in kernels.items()}
    spilling = [[count, *kernels[spirv]] for spirv, count in counts.items() if count]
    print(json.dumps({"kernels": len(kernels), "counted": target.gpu.counts_spills, "spilling": spilling}))


if __name__ == "__main__":
    main(sys.argv[1:])
