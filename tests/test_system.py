"""What differs between operating systems."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from platforms import WINDOWS, windows_lacks

import ggml_py as gg
from ggml_py import system

LIKE_MACOS = """
import importlib, mmap, os, pkgutil, sys
import cffi, hypothesis, numpy, onnx, tqdm

sys.platform = "darwin"
del os.sched_getaffinity, os.sched_setaffinity, os.posix_fadvise, mmap.MADV_HUGEPAGE, mmap.MAP_POPULATE
vars(os).pop("memfd_create", None)  # some builds for Linux lack it too
import ggml_py

for module in pkgutil.walk_packages(ggml_py.__path__, "ggml_py."):
    importlib.import_module(module.name)
print(ggml_py.system.cache_folder(), ggml_py.system.usable_cores(), len(ggml_py.system.private_pages(5, huge=True)))
"""


@windows_lacks("POSIX calls, which macOS shares with Linux")
def test_every_module_imports_without_the_calls_that_macos_lacks():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "XDG_CACHE_HOME": ""}
    printed = subprocess.check_output([sys.executable, "-c", LIKE_MACOS], env=environment, text=True)
    assert printed == f"{Path.home()}/Library/Caches/ggml_py {os.cpu_count()} 5\n"


def test_only_one_module_makes_calls_that_some_system_lacks():
    calls = r"sys\.platform|\b(fcntl|msvcrt|psutil|madvise)\b|mmap\.MA[DP]|CDLL\(None|signal\.SIG(?!INT)"
    calls += r"|os\.(sched_|register_at_fork|pread|pwrite|gete?[ug]id|fchmod|uname|sysconf|RTLD_|O_NO)"
    sources = Path(gg.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if re.search(calls, path.read_text("utf-8"))] == ["system.py"]


def test_the_cache_is_where_the_system_keeps_caches_unless_it_is_moved(tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    usual = Path(os.environ["LOCALAPPDATA"], "ggml_py/Cache") if WINDOWS else Path.home() / ".cache/ggml_py"
    assert system.cache_folder() == usual
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert system.cache_folder() == tmp_path / "ggml_py"


def test_threads_read_one_file_at_once_and_leave_its_position(tmp_path):
    content = os.urandom(1 << 16)
    (tmp_path / "file").write_bytes(content)

    def read(offset):
        buffers = memoryview(bytearray(10)), memoryview(bytearray(1000))
        count = system.read_at(file.fileno(), buffers, offset)
        return b"".join(buffers)[:count]

    offsets = range(0, len(content) + 500, 311)
    with open(tmp_path / "file", "rb", buffering=0) as file, ThreadPoolExecutor(4) as pool:
        file.seek(7)
        assert list(pool.map(read, offsets)) == [content[offset : offset + 1010] for offset in offsets]
        assert file.tell() == 7
