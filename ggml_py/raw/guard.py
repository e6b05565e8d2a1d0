"""Calls through the shim, which turns ggml's failed assertions and C++ exceptions into `gg.Error`s."""

import errno
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from ggml_py.errors import DeviceError, Error, InvalidArgument, OutOfMemory
from ggml_py.raw.libraries import ffi, resolve, shim

_ERRORS = {errno.EINVAL: InvalidArgument, errno.ENOMEM: OutOfMemory, errno.EIO: DeviceError}


@cache
def guarded(name: str) -> Any:
    """The C function `name`, which leaves `ffi.errno` at zero unless it failed."""
    target = resolve(name)
    if not callable(target):
        raise AttributeError(f"{name} is not a function")
    address = shim().ggml_py_guard(name.encode(), target)
    if not address:
        raise AttributeError(f"{name} has no checked form; call it through `lib`")
    return ffi.cast(ffi.typeof(target), address)


def failure(subject: str) -> Error:
    """The error for the guarded call that has just failed on this thread."""
    kind = _ERRORS[ffi.errno]
    reason = ffi.string(shim().ggml_py_last_error()).decode(errors="replace").strip()
    reason = re.sub(r"^\S*?([\w.-]+:\d+): (.*)", r"\2 (\1)", reason)
    reason = re.sub(r"GGML_ASSERT\((.*)\) failed", r"ggml requires \1", reason)
    if "ErrorDeviceLost" in reason:
        return kind(f"the GPU was lost, and only a new process can use it again ({subject}: {reason})")
    return kind(f"{subject}: {reason}")


class Checked:
    """ggml's functions. Failed assertions, C++ exceptions, failing statuses and null buffers raise."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = guarded(name)

        def call(*arguments: Any) -> Any:
            result = function(*arguments)
            if ffi.errno:
                raise failure(name)
            return result

        call.__name__ = call.__qualname__ = name
        setattr(self, name, call)
        return call


checked: Any = Checked()
