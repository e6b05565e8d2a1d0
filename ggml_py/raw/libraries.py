"""Loads ggml's shared libraries, each on first use, and finds a C name in whichever one has it."""

import atexit
import ctypes
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

from ggml_py.busy import busy
from ggml_py.errors import DeviceError, InvalidState, printable
from ggml_py.raw import _declarations

ffi: Any = _declarations.ffi

LIBRARIES = Path(__file__).parent.parent / "lib"

_logger = logging.getLogger("ggml_py")
_logger.addHandler(logging.NullHandler())
_LOG_LEVELS = {2: logging.INFO, 3: logging.WARNING, 4: logging.ERROR}
_loading = threading.RLock()
_SPINS = 5000  # about 0.1 ms: long enough to bridge the Python between two steps
_OMP_PAUSE_SOFT = 1
vulkan_is_inherited = False
_FOR_GOOD = os.RTLD_NOW | os.RTLD_NODELETE  # cffi closes a library at exit, while finalisers may still call it


def _once(load: Callable[[], Any]) -> Callable[[], Any]:
    cached = cache(load)

    @wraps(load)
    def locked() -> Any:
        with busy(), _loading:
            return cached()

    return locked


def _open(name: str) -> Any:
    try:
        return ffi.dlopen(str(LIBRARIES / name), _FOR_GOOD)
    except OSError as error:
        raise InvalidState(f"cannot load {name}; build it with ./build_ggml.sh or pip install ({error})") from None


def _log(level: int, text: Any, _: Any) -> None:
    _logger.log(
        _LOG_LEVELS.get(level, logging.DEBUG), "%s", printable(ffi.string(text).decode(errors="replace").rstrip())
    )


@_once
def _log_callback() -> Any:
    return ffi.callback("ggml_log_callback", _log)


@contextmanager
def _brief_spinning() -> Iterator[None]:
    """OpenMP reads this once, as it loads. By default its idle threads spin for milliseconds, and on a busy machine
    that keeps the thread that they wait for off its core."""
    is_ours = not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
    if is_ours:
        os.environ["GOMP_SPINCOUNT"] = str(_SPINS)
    try:
        yield
    finally:
        if is_ours:
            del os.environ["GOMP_SPINCOUNT"]


@_brief_spinning()
def _load_openmp() -> None:
    """The system's, which other libraries share, or else the wheel's spare."""
    for name in ("libgomp.so.1", LIBRARIES / "spare" / "libgomp.so.1"):
        with suppress(OSError):
            os.register_at_fork(before=partial(_pause_openmp, ctypes.CDLL(str(name))))
            return


def _pause_openmp(loaded: ctypes.CDLL) -> None:
    """A forked child would wait for ever on its parent's pool of threads. A global runtime may hold that pool."""
    for runtime in (loaded, ctypes.CDLL(None)):
        if hasattr(runtime, "omp_pause_resource_all"):
            runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _inherit_vulkan() -> None:
    global vulkan_is_inherited
    vulkan_is_inherited = True
    # Mesa's exit handler joins threads that a child lacks, and crashes. So once Python has finished, flush C's streams
    # and leave without the inherited handlers, as multiprocessing's workers do. The last to register runs first.
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)
    libc["__cxa_atexit"](libc.fflush, None, None)


def check_vulkan_is_ours() -> None:
    """A driver's threads do not survive a fork, so using it there would hang."""
    if vulkan_is_inherited:
        raise DeviceError(
            "this process was forked after Vulkan had started, so it cannot use the GPU; "
            'start workers with multiprocessing.get_context("spawn") or "forkserver"'
        )


@_once
def shim() -> Any:
    _load_openmp()
    # Otherwise ggml takes over std::terminate, and forks a debugger when it aborts.
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    return _open("libggml-shim.so")


@_once
def base() -> Any:
    discard_log = ffi.addressof(shim(), "ggml_py_discard_log")
    library = _open("libggml-py-base.so")
    version = ffi.string(library.ggml_version()).decode()
    if version != _declarations.GGML_VERSION:
        raise InvalidState(f"{LIBRARIES} holds ggml {version}, but this binding is for {_declarations.GGML_VERSION}")
    library.ggml_log_set(_log_callback(), ffi.NULL)
    atexit.register(library.ggml_log_set, discard_log, ffi.NULL)
    return library


@_once
def _registry() -> Any:
    base()
    return _open("libggml.so")


def _register(path: Path) -> Any:
    """The back end's library, or None if it cannot run here."""
    return ffi.dlopen(str(path), _FOR_GOOD) if _registry().ggml_backend_load(os.fsencode(path)) else None


@_once
def cpu() -> Any:
    """The variant of the CPU back end that makes the most of this processor."""
    base()
    variants = sorted(LIBRARIES.glob("libggml-cpu-*.so"))
    library = variants and _register(max(variants, key=lambda path: ctypes.CDLL(str(path)).ggml_backend_score()))
    if not library:
        raise DeviceError(f"no CPU back end in {LIBRARIES} runs on this processor")
    return library


@_once
def vulkan() -> Any:
    """The Vulkan back end, or None on a machine with no Vulkan loader or driver."""
    if library := _register(LIBRARIES / "libggml-vulkan.so"):
        os.register_at_fork(after_in_child=_inherit_vulkan)
    return library


def _load_all() -> Any:
    """The registry, once it lists every device."""
    cpu()
    vulkan()
    return _registry()


def resolve(name: str) -> Any:
    """The function or constant `name`. Back ends take time to load, so those not needed stay unloaded."""
    for load in (base, cpu, _load_all, vulkan):
        if (library := load()) is not None:
            with suppress(ffi.error):
                return getattr(library, name)
    raise DeviceError(f"{name} needs the Vulkan back end, which found no loader or driver")


class Library:
    """All of ggml's functions and constants."""

    def __getattr__(self, name: str) -> Any:
        value = resolve(name)
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        return [name for name in dir(base()) if not name.startswith("ggml_py_")]


lib: Any = Library()
