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

from ggml_py import system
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


def _once(load: Callable[[], Any]) -> Callable[[], Any]:
    cached = cache(load)

    @wraps(load)
    def locked() -> Any:
        with busy(), _loading:
            return cached()

    return locked


def library_path(name: str) -> Path:
    return LIBRARIES / f"lib{name}{system.LIBRARY_SUFFIX}"


def _for_good(path: Path) -> Any:
    """cffi would close a library at exit, while finalisers may still call it. ctypes never does."""
    ctypes.CDLL(str(path))
    return ffi.dlopen(str(path))


def _open(name: str) -> Any:
    try:
        return _for_good(path := library_path(name))
    except OSError as error:
        raise InvalidState(f"cannot load {path.name}; build it with ./build_ggml.sh or pip install ({error})") from None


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


@_once
@_brief_spinning()
def _openmp() -> ctypes.CDLL | None:
    """The system's, which other libraries share, or else the wheel's spare. Windows has none of its own."""
    paths = [LIBRARIES / system.OPENMP] if system.IS_WINDOWS else [system.OPENMP, LIBRARIES / "spare" / system.OPENMP]
    for path in paths:
        with suppress(OSError):
            loaded = ctypes.CDLL(str(path))
            system.at_fork(before=partial(_pause_openmp, loaded))
            return loaded
    return None


def openmp() -> Any:
    """As the loader does, prefer one that the process has made global: a preloaded libiomp5, or PyTorch's libgomp."""
    process = system.global_symbols()
    return process if hasattr(process, "GOMP_parallel") else _openmp()


def _pause_openmp(loaded: ctypes.CDLL) -> None:
    """A forked child would wait for ever on its parent's pool of threads. A global runtime may hold that pool."""
    for runtime in (loaded, system.global_symbols()):
        if pause := getattr(runtime, "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_SOFT)


def _inherit_vulkan() -> None:
    global vulkan_is_inherited
    vulkan_is_inherited = True
    system.skip_inherited_exit_handlers()  # Mesa's joins threads that a child lacks, and crashes


def check_vulkan_is_ours() -> None:
    """A driver's threads do not survive a fork, so using it there would hang."""
    if vulkan_is_inherited:
        raise DeviceError(
            "this process was forked after Vulkan had started, so it cannot use the GPU; "
            'start workers with multiprocessing.get_context("spawn") or "forkserver"'
        )


@_once
def shim() -> Any:
    _openmp()
    # Otherwise ggml takes over std::terminate, and forks a debugger when it aborts.
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    return _open("ggml-shim")


@_once
def base() -> Any:
    discard_log = ffi.addressof(shim(), "ggml_py_discard_log")
    library = _open("ggml-py-base")
    version = ffi.string(library.ggml_version()).decode()
    if version != _declarations.GGML_VERSION:
        raise InvalidState(f"{LIBRARIES} holds ggml {version}, but this binding is for {_declarations.GGML_VERSION}")
    library.ggml_log_set(_log_callback(), ffi.NULL)
    atexit.register(library.ggml_log_set, discard_log, ffi.NULL)
    return library


@_once
def _registry() -> Any:
    base()
    return _open("ggml")


def _register(path: Path) -> Any:
    """The back end's library, or None if it cannot run here."""
    registry = _registry()
    try:
        library = _for_good(path)  # first, since on Windows ggml would look for its dependencies in the working folder
    except OSError as error:
        _logger.error("cannot load %s: %s", path.name, error)
        return None
    return library if registry.ggml_backend_load(os.fsencode(path)) else None


@_once
def cpu() -> Any:
    """The variant of the CPU back end that makes the most of this processor."""
    base()
    variants = sorted(LIBRARIES.glob(library_path("ggml-cpu-*").name))
    library = variants and _register(max(variants, key=lambda path: ctypes.CDLL(str(path)).ggml_backend_score()))
    if not library:
        raise DeviceError(f"no CPU back end in {LIBRARIES} runs on this processor")
    return library


@_once
def vulkan() -> Any:
    """The Vulkan back end, or None on a machine with no Vulkan loader or driver."""
    if library := _register(library_path("ggml-vulkan")):
        system.at_fork(after_in_child=_inherit_vulkan)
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
