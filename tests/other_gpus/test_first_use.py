"""The check of known answers finds the faults that are planted in it, and its speeds steer "auto"."""

import math
from weakref import WeakKeyDictionary

import numpy as np
import pytest

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.vulkan import functions, shaders, tiled_matmul
from ggml_py.backends.vulkan.device import Gpu
from ggml_py.backends.vulkan.spirv import Module
from ggml_py.backends.vulkan.values import F16, F32, U32, Value
from ggml_py.compiler.costs import Speeds, assumed_speeds
from ggml_py.runtime import first_use, runtime
from ggml_py.runtime.known_answers import has_feature
from ggml_py.runtime.trials import Times
from tests.compiler.plan_trials import assert_close, assert_matches, steps_of, wide

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
X, Y = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)


@pytest.fixture
def new_process(shared_gpu, own_cache, monkeypatch):
    """Makes the GPU as it is before its first use. The disk cache stays, and no other test meets these kernels."""
    monkeypatch.delenv("GGML_PY_GPU_CHECK")
    monkeypatch.setattr(shaders, "_recent", {})
    if shared_gpu.device.is_software:  # a real GPU's kernels would take it half a minute
        quick = shared_gpu.reported_limits._replace(is_software=True, splits=False, fragments=None)
        monkeypatch.setattr(shared_gpu, "reported_limits", quick)

    def reset():
        monkeypatch.setattr(first_use, "_prepared", WeakKeyDictionary())
        monkeypatch.setattr(shared_gpu, "limits", shared_gpu.reported_limits)
        monkeypatch.setattr(shared_gpu, "speeds", assumed_speeds(shared_gpu.limits.core_count))
        monkeypatch.setattr(shared_gpu, "refusal", "")

    reset()
    return reset


@pytest.fixture
def unused(shared_gpu, new_process):
    return shared_gpu


@pytest.fixture
def with_matrices(unused):
    if not unused.limits.matrix:
        pytest.skip("the GPU has no matrix units")
    return unused


@pytest.fixture
def examinations(monkeypatch):
    found, examine = [], first_use.examine
    monkeypatch.setattr(first_use, "examine", lambda *a, **k: found.append(examine(*a, **k)) or found[-1])
    return found


def failed(outcomes):
    return {each.case for each in outcomes if not each.passed}


def test_a_sound_gpu_passes_in_full(unused):
    findings, outcomes = first_use.examine(unused, in_full=True)
    assert (findings.faulty, findings.refusal, failed(outcomes)) == ([], "", set())
    assumed = assumed_speeds(unused.limits.core_count)
    assert all(0 < seconds < math.inf and seconds != guess for seconds, guess in zip(findings.speeds, assumed))


def test_it_runs_once_for_each_driver(gpu, unused, new_process, examinations, monkeypatch):
    for _ in range(2):
        gg.jit(xp.tanh, device=gpu)
    new_process()
    gg.jit(xp.tanh, device=gpu)
    ((findings, _),) = examinations
    assert unused.speeds == findings.speeds
    new_process()
    monkeypatch.setattr(unused, "driver", unused.driver._replace(version=unused.driver.version + 1))
    gg.jit(xp.tanh, device=gpu)
    assert len(examinations) == 2


def test_the_setting(gpu, unused, examinations, monkeypatch):
    monkeypatch.setenv("GGML_PY_GPU_CHECK", "off")
    assert_close(gg.jit(xp.tanh, device=gpu)(X), np.tanh(wide(X)))
    assert not examinations
    monkeypatch.setenv("GGML_PY_GPU_CHECK", "0")
    with pytest.raises(gg.InvalidArgument, match="GGML_PY_GPU_CHECK is '0'"):
        gg.jit(xp.tanh, device=gpu)


def test_rounding_toward_zero(gpu, with_matrices, new_process, examinations, monkeypatch):
    """As AMD's PackHalf2x16 does."""
    convert = Value.to

    def truncate(x, type_):
        if type_ == F16.times(x.type.lanes):
            x = x.module.vector([(part.bits_as(U32) & 0xFFFFE000).bits_as(F32) for part in x.parts()])
        return convert(x, type_)

    monkeypatch.setattr(Value, "to", truncate)
    for _ in "examined", "from the cache":
        with pytest.warns(RuntimeWarning, match="gives wrong results with matrices"):
            cast = gg.jit(lambda x: x.astype(np.float16), device=gpu)
        assert_matches(cast(X), X, np.float16, rtol=0)
        new_process()
    ((_, outcomes),) = examinations
    assert failed(outcomes) == {"rounding to float16"}


def test_wrong_matrix_results(gpu, with_matrices, monkeypatch):
    emit = Module.emit

    def forgetful(module, name, type_, *operands):
        if name == "CooperativeMatrixMulAddKHR":
            operands = *operands[:2], module.constant(0, type_)
        return emit(module, name, type_, *operands)

    monkeypatch.setattr(Module, "emit", forgetful)
    with pytest.warns(RuntimeWarning, match="gives wrong results with .*matrices"):
        product = gg.jit(xp.matmul, device=gpu, precision="fast", kernels="generated")
    assert_close(product(X, Y), wide(X) @ Y)


def test_wrong_integer_dots(unused, monkeypatch):
    if not unused.limits.has_integer_dots:
        pytest.skip("the GPU has no integer dot products")
    dot_bytes = tiled_matmul.dot_bytes
    monkeypatch.setattr(tiled_matmul, "dot_bytes", lambda a, b: dot_bytes(a[1:], b[1:]))
    findings, outcomes = first_use.examine(unused, in_full=unused.limits.splits)
    assert (findings.faulty, findings.refusal, failed(outcomes)) == (["integer dot products"], "", {"matmul, bytes"})


def rounded(x):
    return x.exactly().bits_as(U32).opaque().bits_as(F32)


@pytest.fixture
def split_fma(monkeypatch):
    call = Value.call

    def rounding_twice(x, name, *rest, **options):
        return (rounded(x * rest[0]) + rest[1]).exactly() if name == "Fma" else call(x, name, *rest, **options)

    monkeypatch.setattr(Value, "call", rounding_twice)


def test_a_split_fma_is_no_fault(unused, split_fma):
    """Vulkan allows it, and the kernels allow for it."""
    findings, outcomes = first_use.examine(unused, in_full=False)
    assert (findings.faulty, findings.refusal, failed(outcomes)) == ([], "", set())


def test_quotients_that_a_split_fma_spoils(gpu, unused, split_fma, monkeypatch):
    """No feature is to blame, so the generated kernels are not used at all."""

    def divide_by_reciprocal(a, b):
        quotient = rounded(a * (reciprocal := rounded(1 / b)))
        return (-quotient).call("Fma", b, a).call("Fma", reciprocal, quotient)

    monkeypatch.setitem(functions.FUNCTIONS, "divide", divide_by_reciprocal)
    with pytest.raises(gg.DeviceError, match=r"wrong results for exact quotients$"):
        gg.jit(xp.tanh, device=gpu, kernels="generated")
    with pytest.warns(RuntimeWarning, match="uses ggml's slower operators"):
        total = gg.jit(xp.add, device=gpu)
    assert_close(total(X, Y), X + Y)


def test_a_compiler_s_failure_is_not_remembered(gpu, with_matrices, new_process, monkeypatch):
    pipeline = Gpu.pipeline

    def failing(self, name, spirv, **options):
        if "half" in name:
            raise gg.DeviceError("the compiler is out of order")
        return pipeline(self, name, spirv, **options)

    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="matrices"):
        patch.setattr(Gpu, "pipeline", failing)
        gg.jit(xp.tanh, device=gpu)
    assert not has_feature(with_matrices.limits, "matrices")
    new_process()
    gg.jit(xp.tanh, device=gpu)
    assert has_feature(with_matrices.limits, "matrices")


@pytest.mark.parametrize(("split", "is_used"), [(1e-3, True), (3e-3, False)])
def test_what_replaces_slow_split_arithmetic_is_checked(gpu, unused, examinations, monkeypatch, split, is_used):
    limits = unused.limits._replace(matrix=(8, 8, 8), splits=True, has_integer_dots=True)
    monkeypatch.setattr(unused, "reported_limits", limits)
    unused.limits = limits

    def passing(cases, _):
        seconds = {"plain": 2e-3, "split": split}
        times = {case.times: Times(seconds[case.times], 1) for case in cases if case.times in seconds}
        return [first_use.Outcome(case.name, 0, case.tolerance) for case in cases], times

    monkeypatch.setattr(first_use, "_run", passing)
    gg.jit(xp.tanh, device=gpu)
    ((findings, outcomes),) = examinations
    assert (unused.limits.splits, findings.faulty) == (is_used, [])
    assert ({"attention, plain", "matmul, bytes"} <= {each.case for each in outcomes}) != is_used


FAST = Speeds(
    submission=2e-5, dispatch=2e-6, memory=2e-12, transfer=1e-10, plain=2e-13, half=4e-14, split=1e-13, cpu=3e-11
)
TINY = FAST._replace(memory=5e-11, plain=5e-11, half=5e-11, split=5e-11)


@pytest.fixture
def measured(unused, monkeypatch):
    """Gives the check's findings these speeds."""
    monkeypatch.setattr(runtime, "best_device", lambda: unused.device)
    return lambda speeds: monkeypatch.setattr(
        first_use, "examine", lambda *_, **__: (first_use.Findings([], "", speeds), [])
    )


@pytest.mark.parametrize(("split", "arithmetic"), [(1e-13, "split"), (3e-13, "plain")])
def test_split_arithmetic_only_where_it_is_quicker(gpu, with_matrices, measured, pretend, split, arithmetic):
    pretend(splits=True)
    measured(FAST._replace(split=split))
    product = gg.jit(xp.matmul, device=gpu)
    assert_close(product(X, Y), wide(X) @ Y)
    assert any(step.startswith(f"matmul {arithmetic}") for step in steps_of(product, X, Y))


@pytest.mark.parametrize(
    ("speeds", "precision", "places"),
    [
        (FAST, "exact", ["cpu", "gpu", "cpu"]),
        (TINY, "exact", ["cpu"] * 3),
        (TINY._replace(cpu=1e-9), "exact", ["cpu", "gpu", "cpu"]),
        (FAST._replace(transfer=1e-7), "exact", ["cpu"] * 3),
        (FAST._replace(submission=1), "exact", ["cpu"] * 3),
        (TINY._replace(half=1e-13), "exact", ["cpu"] * 3),
        (TINY._replace(half=1e-13), "fast", ["cpu", "gpu", "cpu"]),
    ],
    ids=["fast", "tiny", "beside a slow host", "on a slow bus", "slow to start", "half unused", "half used"],
)
def test_auto_goes_by_the_measured_speeds(measured, speeds, precision, places):
    measured(speeds)
    product, seen = gg.jit(xp.matmul, precision=precision, threads=1), []
    for side in 16, 320, 24:
        x, y = np.random.default_rng(side).integers(-3, 4, (2, side, side)).astype(np.float32)
        assert np.array_equal(product(x, y), x @ y)
        seen += {step.where for step in product.explain(x, y)}
    assert seen == places
