"""What tests need of the operating system, and marks for those whose subject some system lacks."""

import ctypes
import mmap
import os
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from ggml_py.backends.onednn.library import find_library

WINDOWS = sys.platform == "win32"
WINE = WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")


def _can_link():
    with tempfile.TemporaryDirectory() as folder:
        try:
            os.symlink("target", link := Path(folder, "link"))
        except OSError:
            return False
        return link.is_symlink()


def windows_lacks(what):
    return pytest.mark.skipif(WINDOWS, reason=f"Windows has no {what}")


def wine_differs(how):
    return pytest.mark.skipif(WINE, reason=f"Wine {how}")


only_windows = pytest.mark.skipif(not WINDOWS, reason="only Windows behaves so")
needs_onednn = pytest.mark.skipif(not find_library(), reason="oneDNN is turned off")
needs_fork = windows_lacks("fork")
needs_limits = windows_lacks("setrlimit")
needs_named_pipes = windows_lacks("pipes in folders")
needs_terminal = windows_lacks("pseudo-terminals")
needs_interposing = windows_lacks("symbols that one library can take over from another")
needs_links = pytest.mark.skipif(WINDOWS and not _can_link(), reason="this user cannot make symbolic links")


def private_bytes():
    """This process's memory, but for mapped files."""
    memory = psutil.Process().memory_info()
    return memory.pagefile if WINDOWS else memory.rss - memory.shared


def forbid_page(address):
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    if WINDOWS:
        no_access = 1
        assert ctypes.windll.kernel32.VirtualProtect(*page, no_access, ctypes.byref(ctypes.c_uint32()))
    else:
        assert ctypes.CDLL(None).mprotect(*page, 0) == 0


def open_handles():
    return psutil.Process().num_handles() if WINDOWS else psutil.Process().num_fds()


def mapped_files():
    return {Path(each.path) for each in psutil.Process().memory_maps()}
