import gc
import os
import shutil
import signal
import zlib
from pathlib import Path
from unittest import mock

import pytest
import zstandard
from fault_trials import alone, assert_works, finish, start
from hypothesis import given
from hypothesis import strategies as st
from platforms import WINDOWS, needs_limits

import ggml_py as gg
from benchmarks.load import NETWORK, feeds_for
from ggml_py import disk_cache
from ggml_py.backends.vulkan import shaders
from ggml_py.backends.vulkan.device import Gpu, gpu_for
from ggml_py.backends.vulkan.kernel import Kernel

NOBODY = 65534


@pytest.fixture
def folder(gpu, tmp_path, monkeypatch):
    gg.Backend(gpu)  # the driver keeps its own cache where it was
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield tmp_path / "ggml_py" / "compiled"
    gpu_for.cache_clear()


def files_in(folder):
    return list(folder.glob("*/*"))


def start_afresh():
    """What a new process would give the driver, and how many of those kernels it had to write."""
    gpu_for.cache_clear()
    shaders._recent.clear()
    gc.collect()
    with (
        mock.patch.object(Gpu, "_compile", autospec=True, side_effect=Gpu._compile) as compiled,
        mock.patch.object(Kernel, "finish", autospec=True, side_effect=Kernel.finish) as written,
    ):
        assert_works(gg.InferenceSession(NETWORK, device="gpu"), feeds_for(2, 5))
    return sorted(call.args[2] for call in compiled.call_args_list), written.call_count


def with_other_code(content):
    """Still well formed, so that only the seal can tell."""
    return content[:32] + zstandard.compress(zstandard.decompress(content[32:])[:-4] + b"\xff" * 4)


DAMAGES = {
    "emptied": lambda content, _: b"",
    "cut short": lambda content, _: content[:-1],
    "zeroed": lambda content, _: bytes(len(content)),
    "swapped": lambda _, neighbour: neighbour,
    "altered": lambda content, _: with_other_code(content),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_kernels_never_reach_the_driver_and_are_mended(folder, damage):
    kernels, count = start_afresh()
    contents = {file: file.read_bytes() for file in files_in(folder)}
    assert len(contents) == count > 2
    for (file, content), neighbour in zip(contents.items(), [*list(contents.values())[1:], *contents.values()]):
        file.write_bytes(DAMAGES[damage](content, neighbour))
    assert [start_afresh(), start_afresh()] == [(kernels, count), (kernels, 0)]


@given(st.data())
def test_any_changed_byte_is_a_miss(tmp_path, monkeypatch, data):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shutil.rmtree(tmp_path / "ggml_py", ignore_errors=True)
    disk_cache.write(b"key", b"\n\0old")
    assert disk_cache.read(b"key") == b"\n\0old"
    (file,) = files_in(tmp_path / "ggml_py/compiled")
    content = bytearray(file.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    file.write_bytes(content)
    assert disk_cache.read(b"key") is None


def test_another_versions_files_are_not_used(folder, monkeypatch):
    disk_cache.write(b"key", b"old")
    monkeypatch.setattr(disk_cache, "_SOURCES", b"new")
    assert disk_cache.read(b"key") is None


@pytest.mark.parametrize(("bound", "value"), [("MOST_FILES", 3), ("MOST_BYTES", 3500)])
def test_the_files_that_were_used_least_lately_make_room(folder, monkeypatch, bound, value):
    monkeypatch.setattr(disk_cache, "_FOLDERS", 1)
    monkeypatch.setattr(disk_cache, bound, value)
    for key in (b"a", b"b", b"c", b"d", b"e"):
        disk_cache.write(key, os.urandom(1000))
        for file in files_in(folder):  # a file system's clock is coarse
            os.utime(file, ns=(0, file.stat().st_mtime_ns - 10**9))
        assert disk_cache.read(b"a")
    assert [key for key in b"abcde" if disk_cache.read(bytes([key]))] == list(b"ade")
    assert WINDOWS or folder.stat().st_mode & 0o077 == 0


def without_the_cache():
    assert not disk_cache._SOURCES
    del os.environ["GGML_PY_CACHE"]
    assert not disk_cache.is_on()


def test_sources_are_not_hashed_for_a_cache_that_is_off():
    alone(without_the_cache, GGML_PY_CACHE="off")


def test_the_cache_can_be_turned_off(folder, monkeypatch):
    monkeypatch.setenv("GGML_PY_CACHE", "off")
    assert start_afresh() == start_afresh() and not folder.exists()


def test_folders_and_files_in_each_others_places(folder):
    expected = start_afresh()
    for file in files_in(folder):
        file.unlink()
        file.mkdir()
    assert start_afresh() == expected
    shutil.rmtree(folder)
    folder.touch()
    assert start_afresh() == expected


def without_writing(folder):
    import resource

    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = "."  # the folders above may be closed to other users
    expected, kernels = start_afresh(), Path("ggml_py/compiled")
    shutil.rmtree(kernels)

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # as on a disk that fills up in mid-file
    assert start_afresh() == expected
    assert {file.stat().st_size for file in files_in(kernels)} == {100}

    written = {file: file.stat().st_mtime_ns for file in files_in(kernels)}
    Path().chmod(0o755)
    for each in (*kernels.iterdir(), kernels):
        each.chmod(0o555)
    if os.geteuid() == 0:  # root may write anywhere
        os.seteuid(NOBODY)
    assert start_afresh() == expected
    assert {file: file.stat().st_mtime_ns for file in files_in(kernels)} == written


@needs_limits
def test_a_full_disk_and_then_a_read_only_folder(gpu, tmp_path):
    alone(without_writing, str(tmp_path), MESA_SHADER_CACHE_DISABLE="true")


def contending_for_slots():
    disk_cache._FOLDERS, disk_cache.MOST_FILES = 1, 2
    for number in range(1500):
        key, content = bytes([number % 3]), bytes([number % 3]) * 9000
        assert disk_cache.read(key) in (None, content)
        disk_cache.write(key, content)
    print(hash(tuple(map(zlib.crc32, start_afresh()[0]))))


def test_two_processes_share_a_folder(gpu, tmp_path):
    processes = [start(contending_for_slots, XDG_CACHE_HOME=str(tmp_path)) for _ in range(2)]
    first, second = map(finish, processes)
    assert first == second
