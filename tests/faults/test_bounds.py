"""Nothing grows with the work. These count objects; benchmarks/load.py has the figures for memory."""

import ctypes
import gc
import itertools
import os

import numpy as np
import pytest
from fault_trials import Driver, alone, assert_works, unsanitized
from platforms import WINDOWS, private_bytes, windows_lacks

import ggml_py as gg
from benchmarks import load
from ggml_py.backends.memory import Allocation
from ggml_py.backends.onednn import cache
from ggml_py.backends.vulkan import device as gpu_device
from ggml_py.busy import Job
from ggml_py.core import quotas
from ggml_py.ir.node import Node
from ggml_py.runtime import backoff, plan_cache
from ggml_py.runtime.program import Program


def count(kind):
    gc.collect()
    return sum(type(each) is kind for each in gc.get_objects())


def working(device, path, name, total):
    plan_cache.MAX_REMEMBERED_CALLS = cache.MOST_REMEMBERED = 1  # so that they are full at once
    driver, stretch, samples = Driver(path), total // 5, []
    for done, _ in enumerate(getattr(load, name)(device, total), 1):
        if done % stretch == 0:
            usage = load.usage()
            handles = usage["files"], usage["threads"], driver.objects, driver.bytes, count(Allocation)
            samples.append((count(Program), *handles, len(gc.get_objects())))
    # A new shape may need a new program, and their number has a bound. Nothing else may grow.
    *handles, objects = np.array([step[1:] for step in np.diff(samples, axis=0) if step[0] == 0]).T
    assert np.max(handles) <= 0 and objects.mean() < min(stretch / 2, 200), samples
    assert driver.objects or device == "cpu"


@pytest.mark.parametrize(
    ("work", "total"),
    [
        ("runs", 400),
        ("shapes", 200),
        ("loads", 40),
        *(pytest.param(work.__name__, total, marks=pytest.mark.slow) for work, total in load.WORKLOADS.items()),
    ],
)
def test_objects_and_handles_stay_flat(device, driver, work, total):
    alone(working, device, driver, work, total)


def changing_sizes():
    layer = load.model(
        "g (float[1, 32, H, W] x) => (float[1, 32, H, W] y) { c = Conv<pads = [1, 1, 1, 1]>(x, w)  y = Relu(c) }",
        w=np.ones((32, 32, 3, 3), np.float32),
    )
    megabytes = []
    for _ in range(3):
        with gg.InferenceSession(layer, device="cpu") as session:
            for height, width in np.ndindex(12, 12):
                session.run(None, {"x": np.ones((1, 32, 2 + height, 2 + width), np.float32)})
        gc.collect()
        if not WINDOWS:
            ctypes.CDLL(None).malloc_trim(0)
        megabytes.append(private_bytes() / 1e6)
    assert megabytes[-1] - megabytes[0] < 3, megabytes


@unsanitized
def test_kernels_for_changing_sizes_go_with_their_session():
    """They are oneDNN's own memory, which no count of objects shows."""
    alone(changing_sizes)


def changing_lengths():
    cache.MOST_REMEMBERED, w = 20_000, np.ones((64, 64), np.float32)
    layer, sizes = gg.jit(lambda x: gg.array.attention(x @ w, x, x), device="cpu"), []
    for length, batch in itertools.product(range(200, 40, -1), (3, 2, 1)):
        layer(np.ones((batch, length, 64), np.float32))
        sizes.append(private_bytes())
    assert max(sizes) - sizes[6] < 2 * 1000 * cache.MOST_REMEMBERED, sizes[::40]


@unsanitized
def test_kernels_for_changing_lengths_take_about_the_memory_that_they_are_allowed():
    """Some of oneDNN's kernels are ten times the size of others."""
    alone(changing_lengths)


@pytest.mark.parametrize("how", ["close", "drop"])
def test_a_session_frees_its_memory_without_the_garbage_collector(device, how):
    before = count(Allocation)
    gc.disable()
    try:
        session = gg.InferenceSession(load.NETWORK, device=device)
        assert_works(session, load.feeds_for(4, 40))
        assert sum(type(each) is Allocation for each in gc.get_objects()) > before
        if how == "close":
            session.close()
        else:
            del session
        assert sum(type(each) is Allocation for each in gc.get_objects()) == before
    finally:
        gc.enable()


@pytest.mark.parametrize("differ", [True, False])
def test_constants_go_with_their_traces(device, monkeypatch, differ):
    monkeypatch.setattr(plan_cache, "MAX_PLANS", 2)

    @gg.jit(device=device)
    def project(x):
        return x @ np.full((256, 512), int(x.shape[0]) if differ else 1, np.float32)

    def held_after(sizes):
        for rows in sizes:
            assert project(np.ones((rows, 256), np.float32))[0, 0] == 256 * (rows if differ else 1)
        return count(Allocation), count(Node)

    assert held_after(range(33, 39)) == held_after(range(39, 45))


def test_weights_are_stored_once_for_all_traces(device):
    session = gg.InferenceSession(load.NETWORK, device=device)

    def held_after(batch, length):
        assert_works(session, load.feeds_for(batch, length))
        return sum(each.nbytes for each in gc.get_objects() if type(each) is Allocation and each.nbytes >= 1 << 16)

    assert held_after(40, 40) == held_after(1, 40) == held_after(40, 1)


def test_kernels_beyond_the_bound_are_freed_with_their_programs(gpu, monkeypatch):
    monkeypatch.setattr(gpu_device, "MAX_KERNELS", 2)
    gpu_device.gpu_for.cache_clear()
    before, session = count(Job), gg.InferenceSession(load.NETWORK, device=gpu)
    for _ in range(2):
        assert_works(session, load.feeds_for(2, 5))
    session.close()
    assert count(Job) <= before + 2


def test_safer_arithmetic_is_left_again(gpu, monkeypatch):
    runs, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda self, *arguments: runs.append(self) or run(self, *arguments))
    square = gg.jit(lambda x: x @ x, device=gpu, precision="fast")
    usual, huge = np.eye(64, dtype=np.float32), np.eye(64, dtype=np.float32) * 2**20

    def programs_for(x):
        runs.clear()
        np.testing.assert_array_equal(square(x), x @ x)
        return runs.copy()

    quick = programs_for(usual)
    attempts = [len(programs_for(huge)) for _ in range(60)]
    assert attempts[0] > 1 and sum(each > 1 for each in attempts) == 5
    assert any(programs_for(usual) == quick for _ in range(backoff.LONGEST_BACKOFF + 1))
    assert programs_for(usual) == quick


GROUPS = {
    "version 2, limited above": (
        "0::/pod/box",
        {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000", "pod/box/memory.max": "4096\n"},
        (3, 4096),
    ),
    "version 1, in a container": (
        "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1\n0::/",
        {
            "cpu/cpu.cfs_quota_us": "50000\n",
            "cpu/cpu.cfs_period_us": "100000\n",
            "memory/memory.limit_in_bytes": "8192",
        },
        (1, 8192),
    ),
    "no limits": ("1:cpu:/\n0::/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, (16, None)),
}


@pytest.mark.parametrize("case", GROUPS)
@windows_lacks("control groups")
def test_control_groups_limit_threads_and_memory(case, tmp_path, monkeypatch):
    memberships, files, (threads, memory) = GROUPS[case]
    for name, text in {"memberships": memberships, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(quotas, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(quotas, "_GROUPS", tmp_path)
    for name in ("cores", "memory"):
        monkeypatch.setattr(quotas, name, getattr(quotas, name).__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    assert gg.default_threads() == threads
    assert gg.find_device("cpu").memory.total == (memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
