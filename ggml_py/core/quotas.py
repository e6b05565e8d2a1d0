"""What this process may use. In a container that is less than the machine that the kernel shows it."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from ggml_py import system
from ggml_py.errors import OutOfMemory

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_HEADROOM = 32 << 20  # bytes


def _settings(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each enclosing group that sets a limit. Version 2 has the controller ""."""
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents) if controller in controllers.split(",") else ():
                with suppress(OSError):
                    words = " ".join((_GROUPS / controller / folder / file).read_text() for file in files).split()
                    if words and all(map(str.isdigit, words)):  # no limit is "max" or -1
                        yield list(map(int, words))


@cache
def cores() -> float:
    """How many cores' worth of time."""
    quotas = (*_settings("", "cpu.max"), *_settings("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return min((quota / period for quota, period in quotas), default=math.inf)


@cache
def memory() -> int:
    """In bytes."""
    limits = (*_settings("", "memory.max"), *_settings("memory", "memory.limit_in_bytes"))
    return min((limit for (limit,) in limits), default=sys.maxsize)


def check_memory(nbytes: int) -> None:
    """The kernel would grant more than the limit, and kill the process when the memory is touched."""
    if nbytes > memory():
        raise OutOfMemory(f"there is no room for {nbytes:,} bytes: this process's control group allows {memory():,}")


def check_headroom() -> None:
    """Call this before a compiler. Once one has met the end of memory, oneDNN's fails for good and LLVM aborts."""
    try:
        system.private_pages(_HEADROOM).close()
    except OSError:
        raise OutOfMemory("the host has no room to compile a kernel") from None
