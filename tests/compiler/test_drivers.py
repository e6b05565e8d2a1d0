"""Results that must not depend on the latitude that Vulkan gives a driver."""

import numpy as np
import pytest
from plan_trials import assert_matches, wide

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.vulkan import shaders
from ggml_py.backends.vulkan.device import Gpu, gpu_for
from ggml_py.backends.vulkan.values import F32, I32, U32, Value

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def rounded(x):
    return x.exactly().bits_as(U32).opaque().bits_as(F32)


@pytest.fixture(params=[-2, 0, 2], ids="{:+} ulp".format)
def loose_gpu(request, gpu, monkeypatch, tmp_path):
    """Its Fma rounds twice, it divides by a reciprocal, and its reciprocals and roots are some last places off."""
    call, divide = Value.call, Value.__truediv__

    def nudged(x):
        is_ordinary = (abs(x) > 1e-37) & (abs(x) < 1e38)
        return is_ordinary.select((rounded(x).bits_as(I32) + request.param).bits_as(F32), x)

    def loose_call(x, name, *rest, **options):
        if name == "Fma":
            return (rounded(x * rest[0]) + rest[1]).exactly()
        result = call(x, name, *rest, **options)
        return nudged(result) if name in ("Sqrt", "InverseSqrt") else result

    def loose_divide(a, b):
        return (a * nudged(divide(a.like(1), b))).exactly() if a.type == F32 else divide(a, b)

    monkeypatch.setattr(Value, "call", loose_call)
    monkeypatch.setattr(Value, "__truediv__", loose_divide)
    monkeypatch.setattr(Value, "__rtruediv__", lambda b, a: loose_divide(b.like(a), b))
    # Other tests must not meet these kernels.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(shaders, "_recent", {})
    shared = gpu_for(gg.find_device(gpu))
    monkeypatch.setattr(shared, "_pipelines", type(shared._pipelines)())
    return gpu


@pytest.mark.parametrize("function", [xp.divide, xp.floor_divide])
def test_exact_quotients_stay_exact(loose_gpu, function):
    quotients, divisors = np.mgrid[-500:501, 1:501].astype(np.float32)
    assert_matches(gg.jit(function, device=loose_gpu)(quotients * divisors, divisors), quotients, rtol=0)


def test_quotients_are_right_over_the_whole_range(loose_gpu):
    a, b = np.float32(2 ** np.random.default_rng(0).uniform(-126, 127.9, (2, 20000)))
    assert_matches(gg.jit(xp.divide, device=loose_gpu)(a, b), wide(a) / b, rtol=1.2e-7)


def test_exact_roots_stay_exact(loose_gpu):
    roots = np.float32(np.arange(4096) * 2.0 ** np.array([[-60], [-1], [0], [51]]))
    assert_matches(gg.jit(xp.sqrt, device=loose_gpu)(roots * roots), roots, rtol=0)


def test_the_mean_of_equal_integers_is_that_integer(loose_gpu):
    x = np.float32(np.arange(1, 2000))[:, None].repeat(167, 1)
    assert_matches(gg.jit(lambda x: xp.mean(x, axis=1), device=loose_gpu)(x), x[:, 0], rtol=0)


@pytest.mark.parametrize("name", ["log", "sqrt"])
def test_a_subnormal_has_a_logarithm_and_a_root(device, name):
    x = np.float32([1e-45, 3e-42, 1e-39, 1.1e-38, -1e-40, -0.0])
    assert_matches(gg.jit(getattr(xp, name), device=device)(x), getattr(np, name)(wide(x)), rtol=1e-6)


def test_a_subnormal_divides(device):
    a, b = np.float32([1e-10, 0, -3e-39]), np.float32([3e-39, 3e-39, 1e-40])
    assert_matches(gg.jit(xp.fmod, device=device)(a, b), np.fmod(a, b))
    assert_matches(gg.jit(xp.divide, device=device)(a, b), a / b)


@pytest.mark.parametrize("has_float16", [True, False])
def test_casts_to_float16_round_to_nearest_even(gpu, monkeypatch, has_float16):
    if not has_float16:
        shared = gpu_for(gg.find_device(gpu))
        monkeypatch.setattr(shared, "limits", shared.limits._replace(matrix=None, splits=False))
    steps = np.append(np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32), np.float32(65536))
    ties = (steps[:-1] + steps[1:]) / 2
    x = np.concatenate([steps, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e-40, 3e38, np.inf, np.nan]])
    x = np.float32([x, -x])
    actual, expected = gg.jit(lambda x: x.astype(np.float16), device=gpu)(x), x.astype(np.float16)
    assert_matches(actual, expected, np.float16, rtol=0)
    assert np.array_equal(np.signbit(actual[:, :-1]), np.signbit(expected[:, :-1]))


def test_the_hardware_profile_takes_a_real_gpu_s_paths(gpu, monkeypatch):
    monkeypatch.setenv("GGML_PY_GPU_PROFILE", "hardware")
    limits = Gpu(gg.find_device(gpu)).limits
    assert (limits.is_software, limits.splits) == (False, limits.matrix is not None)
    monkeypatch.setenv("GGML_PY_GPU_PROFILE", "hardwear")
    with pytest.raises(gg.InvalidArgument, match="GGML_PY_GPU_PROFILE is 'hardwear'"):
        Gpu(gg.find_device(gpu))
