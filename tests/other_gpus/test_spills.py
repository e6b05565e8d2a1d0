"""Mesa's compilers for real GPUs, and the choice of kernels that fit their registers."""

import os
import subprocess

import numpy as np
import pytest

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.vulkan.device import gpu_for
from ggml_py.backends.vulkan.registers import Chooser
from tests.other_gpus import mesa
from tests.other_gpus.count_spills import count_on


@pytest.fixture(autouse=True)
def needs_mesa():
    if "ASAN_OPTIONS" in os.environ:
        pytest.skip("the sanitizer's library must be the first to load")
    if reason := mesa.why_unavailable():
        pytest.skip(reason)


def run_on(target, trial):
    call = f"from tests.other_gpus import test_spills; test_spills.{trial.__name__}()"
    command, environment = mesa.python_on(target, ["-c", call])
    return subprocess.run(command, env=environment, cwd=mesa.PROJECT, stdout=subprocess.PIPE, text=True, check=True)


@pytest.mark.parametrize("target", ["amd:phoenix", "intel:bmg"])
def test_no_kernel_spills(target):
    count = count_on(target, ["residual block", "encoder layer", "decoder-q4f16", "decoder-head256"])
    assert count.is_reported and count.kernels > 50
    assert count.spilling == []


def spills_of(function, *arguments):
    gpu = gpu_for(gg.find_device("gpu"))
    gpu._pipelines.clear()
    gg.jit(function, device="gpu")(*arguments)
    return sum(gpu.spills("", spirv) for spirv, _ in list(gpu._pipelines))


def print_spills_without_a_budget():
    gpu = gpu_for(gg.find_device("gpu"))
    gpu.limits = gpu.limits._replace(registers=1 << 16)
    Chooser.rejects_any = lambda *_: False
    print(spills_of(xp.attention, *[np.ones((8, 1024, 128), np.float32)] * 3))


@pytest.mark.parametrize("target", ["amd:phoenix", "intel:bmg"])
def test_the_driver_s_count_is_read(target):
    """Or the test above could not fail. The tiles that suit NVIDIA are too large here."""
    assert int(run_on(target, print_spills_without_a_budget).stdout) > 0


def print_spills_of_a_thin_convolution():
    w = np.arange(32 * 7, dtype=np.float32).reshape(1, 32, 7)
    print(spills_of(lambda x: xp.tanh(xp.conv(x, w, pads=[(3, 3)])), np.ones((1, 32, 4000), np.float32)))


def test_a_thin_convolution_does_not_spill():
    assert int(run_on("intel:tgl", print_spills_of_a_thin_convolution).stdout) == 0
