"""Compiles models' kernels with Mesa's compilers for other GPUs, and lists those that spill registers.

    python -m tests.other_gpus.count_spills [--target TARGET]... [MODEL[:SIZE]...]

By default it takes every target, the whole zoo at two sizes, and the decoders. It exits with 1 if any kernel spills.
The models run on the CPU, since these drivers compute nothing.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import ggml_py as gg
from benchmarks import zoo
from benchmarks.language_models.decoder import Decoder, some_tokens
from benchmarks.language_models.onnx_twin import write_onnx
from benchmarks.language_models.presets import PRESETS
from benchmarks.language_models.weights import RandomWeights
from ggml_py.backends.vulkan.device import gpu_for
from ggml_py.backends.vulkan.target import GpuTarget
from ggml_py.compiler.pipeline import compile_plan
from ggml_py.compiler.plan import Loop
from ggml_py.runtime.runtime import Runtime
from tests.models import test_small_models as small
from tests.other_gpus import mesa

DECODERS = {"decoder-q4f16": ("135m", "q4f16"), "decoder-q4": ("135m", "q4"), "decoder-head256": ("head256", "q4f16")}


class Count(NamedTuple):
    kernels: int
    is_reported: bool  # by this driver
    spilling: list[str]


def _run_decoder(preset: str, form: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_onnx(RandomWeights(PRESETS[preset]._replace(layers=1, vocabulary=4096)), form, path := Path(folder, "m"))
        decoder = Decoder(path, device="cpu")
        for lengths, steps in ([0], 200), ([500], 1), ([2000], 1), ([300] * 8, 1):
            decoder.start(lengths, room=2048)
            decoder.step(some_tokens(len(lengths), steps))


def _run(name: str) -> None:
    if name in DECODERS:
        return _run_decoder(*DECODERS[name])
    if name in small.MODELS:
        model, feeds = small.model_and_feeds(name)
        all_feeds = [feeds]
    else:
        name, _, size = name.partition(":")
        model, all_feeds = zoo.path(name), [zoo.feeds(name, each) for each in ([size] if size else ["small", "large"])]
    for precision in "exact", "fast":
        session = gg.InferenceSession(model, device="cpu", precision=precision)
        for feeds in all_feeds:
            session.run(None, feeds)


def _count_here(names: Sequence[str]) -> Count:
    gpu, compile_, kernels = gpu_for(gg.find_device("gpu")), Runtime.compile, {}
    # The check at first use may find that split arithmetic is slow.
    targets = [GpuTarget(gpu.device, 1, gpu.limits._replace(splits=each)) for each in {gpu.limits.splits, False}]

    def compile_for_both(runtime, trace, results, mode, resident):
        for target in targets:
            plan = compile_plan(trace, results, mode, resident, lambda _, own=target: own, runtime._options)
            outer = [each for stage in plan.stages for each in stage.dispatches]
            bodies = [each.kernel.body if type(each.kernel) is Loop else [each] for each in outer]
            for dispatch in (each for body in bodies for each in body):
                kernels.setdefault(dispatch.kernel.spirv, (name, dispatch.label, dispatch.kernel.choice))
        return compile_(runtime, trace, results, mode, resident)

    with mock.patch.multiple(Runtime, compile=compile_for_both, identity=lambda _: None), np.errstate(all="ignore"):
        for name in names:
            _run(name)
    spilling = []
    for spirv, (name, label, choice) in kernels.items():
        gpu.pipeline(label, spirv).result()  # a driver that counts nothing may still refuse it
        if spills := gpu.spills(label, spirv):
            spilling.append(f"{name}: {spills} spills in {label}{f', as {choice.configuration}' if choice else ''}")
    return Count(len(kernels), gpu.counts_spills, spilling)


def count_on(target: str, names: Sequence[str]) -> Count:
    command, environment = mesa.python_on(target, ["-m", "tests.other_gpus.count_spills", "--here", *names])
    done = subprocess.run(command, env=environment, cwd=mesa.PROJECT, stdout=subprocess.PIPE, check=True)
    return Count(*json.loads(done.stdout.splitlines()[-1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="MODEL", default=[*DECODERS, *zoo.MODELS])
    parser.add_argument("--target", action="append", choices=mesa.TARGETS)
    parser.add_argument("--here", action="store_true", help="use the GPU that Vulkan finds, and print JSON")
    arguments = parser.parse_args()
    if arguments.here:
        return print(json.dumps(_count_here(arguments.names)))
    if reason := mesa.why_unavailable():
        sys.exit(reason)
    in_zoo = {name.partition(":")[0] for name in arguments.names} - {*DECODERS, *small.MODELS}
    if failures := zoo.fetch(in_zoo):
        sys.exit("\n".join(f"{name}: {error}" for name, error in failures.items()))
    any_fails = False
    for target in arguments.target or mesa.TARGETS:
        try:
            kernels, is_reported, spilling = count_on(target, arguments.names)
        except subprocess.CalledProcessError as error:
            print(f"{target}: failed with status {error.returncode}", flush=True)
            any_fails = True
            continue
        outcome = f"{len(spilling)} spill" if is_reported else "the driver does not count spills"
        print(f"{target}: {kernels:,} kernels, {outcome}", *spilling, sep="\n  ", flush=True)
        any_fails |= bool(spilling)
    sys.exit(any_fails)


if __name__ == "__main__":
    main()
