"""All that differs between operating systems: libraries, processes, memory maps and files.

Most functions are here twice, and the POSIX one has the description. Of the POSIX systems only Linux is tested.
"""

import ctypes
import errno
import mmap
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

IS_WINDOWS = sys.platform == "win32"
IS_ARM = sys.platform != "win32" and os.uname().machine in ("aarch64", "arm64")
LIBRARY_SUFFIX = ".dll" if IS_WINDOWS else ".so"
OPENMP = "libgomp-1.dll" if IS_WINDOWS else "libgomp.so.1"
VULKAN_LOADER = "vulkan-1.dll" if IS_WINDOWS else "libvulkan.so.1"

NativeCall = tuple[Any, int, int, int]  # a C function and its arguments


def cache_folder() -> Path:
    """$XDG_CACHE_HOME moves it on every system."""
    if given := os.environ.get("XDG_CACHE_HOME"):
        return Path(given, "ggml_py")
    import platformdirs  # 5 ms, which a process without a session is spared

    return platformdirs.user_cache_path("ggml_py", appauthor=False)


def _make_durable(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())  # some file systems report a full disk only now


if sys.platform == "win32":
    import msvcrt
    import time
    from ctypes import wintypes

    import filelock
    import psutil

    HAS_HUGE_PAGES = False  # they need a privilege

    _GENERIC_READ, _SHARE_ALL, _INVALID_HANDLE, _FILE_BASIC_INFO = 1 << 31, 7, wintypes.HANDLE(-1).value, 0
    _NANOSECONDS_PER_TICK = 100
    _REPLACE_TRIES, _REPLACE_PAUSE = 100, 0.05  # seconds
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.ReOpenFile.argtypes = wintypes.HANDLE, wintypes.DWORD, wintypes.DWORD, wintypes.DWORD
    _kernel.ReOpenFile.restype = wintypes.HANDLE
    _kernel.GetFileInformationByHandleEx.argtypes = wintypes.HANDLE, ctypes.c_int, wintypes.LPVOID, wintypes.DWORD
    # Pages that were not locked leave the working set. The third argument is there to match `NativeCall`.
    _UNLOCK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(("VirtualUnlock", _kernel))

    def global_symbols() -> ctypes.CDLL | None:
        return None

    def at_fork(**handlers: Callable[[], Any]) -> None:
        """There is no fork."""

    def usable_cores() -> int:
        return len(psutil.Process().cpu_affinity()) or psutil.cpu_count()  # none, with threads in two groups

    def private_pages(nbytes: int, *, huge: bool = False) -> mmap.mmap:
        return mmap.mmap(-1, nbytes)

    def discard_pages(pages: mmap.mmap, start: int, length: int) -> None:
        _UNLOCK(ctypes.addressof(ctypes.c_char.from_buffer(pages, start)), length, 0)

    def paging_out(address: int, length: int) -> NativeCall:
        return _UNLOCK, address, length, 0

    def read_at(descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
        # Every read moves its handle's position, even one at a given offset.
        handle = _kernel.ReOpenFile(msvcrt.get_osfhandle(descriptor), _GENERIC_READ, _SHARE_ALL, 0)
        if handle == _INVALID_HANDLE:
            raise ctypes.WinError(ctypes.get_last_error())
        with open(msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT), "rb") as file:
            file.seek(offset)
            return sum(map(file.readinto, buffers))

    def change_time(descriptor: int) -> int:
        # Here `st_ctime` is when the file was made.
        times, handle = (ctypes.c_int64 * 5)(), msvcrt.get_osfhandle(descriptor)
        if not _kernel.GetFileInformationByHandleEx(handle, _FILE_BASIC_INFO, times, ctypes.sizeof(times)):
            raise ctypes.WinError(ctypes.get_last_error())
        return int(times[3]) * _NANOSECONDS_PER_TICK

    def open_without_waiting(path: str, flags: int) -> int:
        return os.open(path, flags)  # no pipe lies in a folder

    def names_a_plain_file(path: str) -> bool:
        # "C:x" and "x:y" are a file on a drive and a stream, and "NUL" or "COM1.bin" is a device in any folder.
        return ":" not in path and not os.path.abspath(os.path.join("C:\\", path)).startswith("\\\\.\\")

    def output_encoding() -> str | None:
        # A console takes Unicode, but a pipe or a file would get a code page that lacks most scripts.
        return None if os.environ.get("PYTHONIOENCODING") else "utf-8"

    def is_broken_pipe(error: OSError) -> bool:
        return error.errno in (errno.EPIPE, errno.EINVAL)

    @contextmanager
    def drafting(target: Path, label: str) -> Iterator[BinaryIO]:
        # An open file cannot be renamed, so the lock is another.
        draft = target.with_name(f".ggml_py-{label}.partial")
        with filelock.FileLock(draft.with_suffix(".lock")):
            try:
                draft.unlink(missing_ok=True)
                with draft.open("xb") as file:
                    yield file
                    _make_durable(file)
                _replace(draft, target)
            finally:
                with suppress(PermissionError):  # the next writer removes it
                    draft.unlink(missing_ok=True)

    def _replace(draft: Path, target: Path) -> None:
        """Any handle on the target is in the way, even the brief one of `os.stat` or of a virus scanner."""
        for _ in range(_REPLACE_TRIES):
            with suppress(PermissionError):
                return os.replace(draft, target)
            time.sleep(_REPLACE_PAUSE)
        reason = "it is read-only, or a program has it open, such as this one in a session or a GGUF"
        raise PermissionError(errno.EACCES, reason)

else:
    import fcntl

    HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE")

    _MADVISE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )

    def global_symbols() -> ctypes.CDLL | None:
        """Those that the loader prefers to a library's own dependencies."""
        return ctypes.CDLL(None)

    def at_fork(**handlers: Callable[[], Any]) -> None:
        os.register_at_fork(**handlers)

    def usable_cores() -> int:
        return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

    def private_pages(nbytes: int, *, huge: bool = False) -> mmap.mmap:
        """A forked child gets its own copy."""
        pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
        if huge and HAS_HUGE_PAGES:
            with suppress(OSError):  # a kernel without them
                pages.madvise(mmap.MADV_HUGEPAGE)
        return pages

    def discard_pages(pages: mmap.mmap, start: int, length: int) -> None:
        with suppress(OSError):  # they are locked
            pages.madvise(mmap.MADV_DONTNEED, start, length)

    def paging_out(address: int, length: int) -> NativeCall:
        """Takes a mapped file's pages out of the process, until they are next read."""
        return _MADVISE, address, length, mmap.MADV_DONTNEED

    def read_at(descriptor: int, buffers: Sequence[memoryview], offset: int) -> int:
        """Leaves the file's position alone, so threads may share the descriptor."""
        return os.preadv(descriptor, buffers, offset)

    def change_time(descriptor: int) -> int:
        """When the file's content or status last changed, in nanoseconds. `os.utime` cannot set it."""
        return os.fstat(descriptor).st_ctime_ns

    def open_without_waiting(path: str, flags: int) -> int:
        """Even if it is a pipe."""
        return os.open(path, flags | os.O_NONBLOCK)

    def names_a_plain_file(path: str) -> bool:
        """Whether a relative path has no other meaning to the system."""
        return True

    def output_encoding() -> str | None:
        """For standard output. None leaves it as Python chose."""
        return None

    def is_broken_pipe(error: OSError) -> bool:
        """Of a failed write to standard output."""
        return error.errno == errno.EPIPE

    @contextmanager
    def drafting(target: Path, label: str) -> Iterator[BinaryIO]:
        """A file beside `target` that then takes its place, or is removed. Writers of one label take turns."""
        mode = target.stat().st_mode if target.exists() else None
        draft = target.with_name(f".ggml_py-{os.geteuid()}-{label}.partial")  # another user's could not be opened
        with _claimed(draft) as descriptor, open(descriptor, "wb", closefd=False) as file:
            if mode is not None:
                os.fchmod(descriptor, mode | stat.S_IWUSR)  # the next writer must be able to open it
            yield file
            _make_durable(file)
            draft.replace(target)
            if mode is not None:
                os.fchmod(descriptor, mode)

    @contextmanager
    def _claimed(draft: Path) -> Iterator[int]:
        """An empty file of this name. Only who holds its lock may write, rename or remove it."""
        while True:
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                try:
                    # The writer before may have renamed or removed it, or have been killed and left its bytes.
                    if _is_named(descriptor, draft) and not os.fstat(descriptor).st_size:
                        yield descriptor
                        return
                finally:
                    if _is_named(descriptor, draft):
                        draft.unlink()
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it to a forked child
            finally:
                os.close(descriptor)

    def _is_named(descriptor: int, path: Path) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), path.lstat())
        except FileNotFoundError:
            return False


def skip_inherited_exit_handlers() -> None:
    """In a forked child: once Python has finished, flush C's streams and leave, as multiprocessing's workers do."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)  # the last to register runs first
