import os
import resource
import shutil
import signal
import zlib
from pathlib import Path
from unittest import mock

import pytest
from fault_trials import alone, assert_works, finish, start
from hypothesis import given
from hypothesis import strategies as st

import ggml_py as gg
from benchmarks.load import NETWORK, feeds_for
from ggml_py.backends.vulkan import kernel_cache
from ggml_py.backends.vulkan.device import Gpu, gpu_for

NOBODY = 65534


@pytest.fixture
def folder(gpu, tmp_path, monkeypatch):
    gg.Backend(gpu)  # the driver keeps its own cache where it was
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield tmp_path / "ggml_py" / "kernels"
    gpu_for.cache_clear()


def start_afresh():
    """What a new process would give the driver, and how many of those kernels it had to write."""
    gpu_for.cache_clear()
    with (
        mock.patch.object(Gpu, "compile", autospec=True, side_effect=Gpu.compile) as compiled,
        mock.patch("ggml_py.backends.vulkan.shaders.Written", wraps=kernel_cache.Written) as written,
    ):
        assert_works(gg.InferenceSession(NETWORK, device="gpu"), feeds_for(2, 5))
    return [call.args[2] for call in compiled.call_args_list], written.call_count


def with_other_code(content):
    """Still well formed, so that only the seal can tell."""
    return content[:32] + zlib.compress(zlib.decompress(content[32:])[:-4] + b"\xff" * 4)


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
    contents = {file: file.read_bytes() for file in folder.iterdir()}
    assert len(contents) == count > 2
    for (file, content), neighbour in zip(contents.items(), [*list(contents.values())[1:], *contents.values()]):
        file.write_bytes(DAMAGES[damage](content, neighbour))
    assert [start_afresh(), start_afresh()] == [(kernels, count), (kernels, 0)]


@given(st.data())
def test_any_changed_byte_is_a_miss(tmp_path, monkeypatch, data):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    old, new = (kernel_cache.Written(code, 12, [{(): 1, (0, 2): 3}]) for code in (b"\n\0old", b"new"))
    shutil.rmtree(tmp_path / "ggml_py", ignore_errors=True)
    assert kernel_cache.cached("key", lambda: old) == kernel_cache.cached("key", pytest.fail) == old
    (file,) = (tmp_path / "ggml_py/kernels").iterdir()
    content = bytearray(file.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    file.write_bytes(content)
    assert kernel_cache.cached("key", lambda: new) == new


def test_another_versions_kernels_are_not_used_and_the_folder_has_a_bound(folder, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_SLOTS", 1)
    for version in (b"old", b"new"):
        monkeypatch.setattr(kernel_cache, "_GENERATORS", version)
        assert kernel_cache.cached("key", lambda: kernel_cache.Written(version, 8, [])).spirv == version  # noqa: B023
    kernels, count = start_afresh()
    assert len(kernels) == count and len(list(folder.iterdir())) == 1


def test_folders_and_files_in_each_others_places(folder):
    expected = start_afresh()
    for file in list(folder.iterdir()):
        file.unlink()
        file.mkdir()
    assert start_afresh() == expected
    shutil.rmtree(folder)
    folder.touch()
    assert start_afresh() == expected


def without_writing(folder):
    os.chdir(folder)
    os.environ["XDG_CACHE_HOME"] = "."  # the folders above may be closed to other users
    expected, kernels = start_afresh(), Path("ggml_py/kernels")
    shutil.rmtree(kernels)

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # as on a disk that fills up in mid-file
    assert start_afresh() == expected
    assert {file.stat().st_size for file in kernels.iterdir()} == {100}

    written = {file: file.stat().st_mtime_ns for file in kernels.iterdir()}
    Path().chmod(0o755)
    kernels.chmod(0o555)
    if os.geteuid() == 0:  # root may write anywhere
        os.seteuid(NOBODY)
    assert start_afresh() == expected
    assert {file: file.stat().st_mtime_ns for file in kernels.iterdir()} == written


def test_a_full_disk_and_then_a_read_only_folder(gpu, tmp_path):
    alone(without_writing, str(tmp_path), MESA_SHADER_CACHE_DISABLE="true")


def contending_for_slots():
    kernel_cache._SLOTS = 2
    for number in range(1500):
        kernel = kernel_cache.Written(bytes([number % 3]) * 9000, 8, [])
        assert kernel_cache.cached(str(number % 3), lambda: kernel) == kernel  # noqa: B023
    print(hash(tuple(map(zlib.crc32, start_afresh()[0]))))


def test_two_processes_share_a_folder(gpu, tmp_path):
    processes = [start(contending_for_slots, XDG_CACHE_HOME=str(tmp_path)) for _ in range(2)]
    first, second = map(finish, processes)
    assert first == second
