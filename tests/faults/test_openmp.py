"""Results do not depend on how many threads OpenMP is willing to give, or on whose OpenMP it is."""

import ctypes
import os
import shutil

import numpy as np
import psutil
import pytest
from fault_trials import alone
from platforms import WINDOWS, mapped_files, needs_interposing, needs_onednn

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.onednn.library import find_library
from ggml_py.ort.denormals import denormals_as_zero
from ggml_py.testing.strategies import Convolution

pytestmark = needs_onednn

THREADS = 4
RANDOM = np.random.default_rng(0)
STFT = Convolution((2, 1, 16000), (256,), (128,), (1,), ((128, 128),), groups=1, out_channels=258)
FILTERS, SIGNAL = (RANDOM.standard_normal(shape, np.float32) for shape in (STFT.weight_shape, STFT.input_shape))
WEIGHTS, ROWS = (RANDOM.standard_normal(shape, np.float32) for shape in ((2304, 128), (300, 2304)))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.nanmax(np.abs(expected)))


class Layers:
    def __init__(self):
        jit = gg.jit(device="cpu", threads=THREADS)
        self.stft = jit(lambda x: xp.conv(x, xp.asarray(FILTERS), strides=STFT.strides, pads=STFT.pads))
        self.dense = jit(lambda x: xp.maximum(x @ WEIGHTS, 0))

    def check(self):
        assert_close(self.stft(SIGNAL), STFT.reference(SIGNAL, FILTERS))
        for count, spoiled in (8, []), (300, []), (300, [0]), (300, []), (300, [150]), (300, []), (300, [299]):
            x = ROWS[:count].copy()
            x[spoiled, 5] = np.nan  # which only the thread that meets it can notice
            assert_close(self.dense(x), np.maximum(x.astype(float) @ WEIGHTS, 0))


def fewer_threads_than_planned():
    process = psutil.Process()
    others = process.num_threads() - 1 if WINDOWS else 0  # the system's own
    layers = Layers()
    layers.check()
    process.cpu_affinity(process.cpu_affinity()[:1])
    layers.check()
    assert find_library().openmp.get_dynamic() == ("OMP_DYNAMIC" in os.environ)
    assert process.num_threads() - others <= int(os.environ.get("OMP_THREAD_LIMIT", THREADS))


@pytest.mark.parametrize(
    "setting", ["OMP_THREAD_LIMIT=1", "OMP_THREAD_LIMIT=3", "OMP_DYNAMIC=true", "OMP_MAX_ACTIVE_LEVELS=0"]
)
def test_openmp_may_be_told_to_hold_threads_back(setting):
    alone(fewer_threads_than_planned, **dict([setting.split("=")]))


@pytest.mark.parametrize("team", [1, 2])
def test_a_call_from_within_another_librarys_parallel_region(team):
    old, errors = Layers(), []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def region(_):
        try:
            old.check()
            Layers().check()
        except Exception as error:
            errors.append(error)

    old.check()
    find_library().openmp.c.GOMP_parallel(region, None, team, 0)
    assert not errors
    old.check()


def make_a_runtime_global(folder):
    gg.Backend("cpu")
    loaded = next(path for path in mapped_files() if "libgomp" in path.name)
    ctypes.CDLL(shutil.copy(loaded, folder), ctypes.RTLD_GLOBAL)


def with_a_global_runtime(folder):
    make_a_runtime_global(folder)
    Layers().check()
    if not (child := os.fork()):
        Layers().check()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@needs_interposing
def test_another_runtime_may_take_the_place_of_ours(tmp_path):
    alone(with_a_global_runtime, str(tmp_path), LD_LIBRARY_PATH="", PYTHONWARNINGS="ignore::DeprecationWarning")


def denormals_with_a_global_runtime(folder):
    make_a_runtime_global(folder)
    dense, x = Layers().dense, np.full_like(ROWS, 1e-40)
    assert dense(x).any()
    with denormals_as_zero(THREADS):
        result = dense(x)
    assert not result.any()


@needs_interposing
def test_denormals_count_as_zero_on_our_threads_though_another_runtime_came_later(tmp_path):
    alone(denormals_with_a_global_runtime, str(tmp_path), LD_LIBRARY_PATH="")


def runtimes():
    Layers().check()
    print(sum("omp" in path.name for path in mapped_files()))


def test_ggml_and_onednn_share_one_runtime():
    assert alone(runtimes, LD_LIBRARY_PATH="") == "1\n"
