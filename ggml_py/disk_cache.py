"""What was compiled, kept for later processes. A cache that is damaged, stale, full or read-only costs only time."""

import contextlib
import os
from pathlib import Path

import zstandard
from blake3 import blake3

from ggml_py import system

_FOLDERS = 256
MOST_FILES, MOST_BYTES = 128, 4 << 20  # in each of those: the files that were used least lately go first
_SEAL = 32  # bytes


def _sources_digest() -> bytes:
    """Empty for a package that has only compiled files, as in a frozen program."""
    package = Path(__file__).parent
    folders = "array", "backends", "compiler", "core", "generation", "ir", "onnx", "raw", "runtime"
    sources = sorted([*package.glob("*.py"), *(each for name in folders for each in (package / name).rglob("*.py"))])
    return blake3(b"".join([blake3(each.read_bytes()).digest() for each in sources])).digest() if sources else b""


def _is_wanted() -> bool:
    return os.environ.get("GGML_PY_CACHE") != "off"


# Now, while the files are those that were imported: an upgrade may replace them.
_SOURCES = _sources_digest() if _is_wanted() else b""


def is_on() -> bool:
    return bool(_SOURCES) and _is_wanted()


def digest(content: bytes) -> bytes:
    return blake3(content).digest()


def last_use(key: bytes) -> int:
    """0 if there is no such file."""
    try:
        return os.stat(_place(key)[1]).st_mtime_ns
    except OSError:
        return 0


def read(key: bytes) -> bytes | None:
    """A file's seal covers the key and the content, so one that is another's, or half written, is a miss."""
    if not is_on():
        return None
    key, path = _place(key)
    with contextlib.suppress(OSError), open(path, "rb", opener=system.open_without_waiting) as file:
        sealed = file.read(MOST_BYTES) or b""
        if sealed[:_SEAL] == blake3(key + sealed[_SEAL:]).digest():
            with contextlib.suppress(OSError):
                os.utime(path)
            return zstandard.decompress(sealed[_SEAL:])
    return None


def write(key: bytes, content: bytes) -> None:
    if not is_on():
        return
    (key, path), packed = _place(key), zstandard.compress(content, 1)
    if (size := _SEAL + len(packed)) > MOST_BYTES:
        return
    with contextlib.suppress(OSError):
        path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)  # plans hold parts of models
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)  # so as not to write through a link
        _make_room(path.parent, size)
        with path.open("xb") as file:
            file.write(blake3(key + packed).digest() + packed)


def _place(key: bytes) -> tuple[bytes, Path]:
    key = blake3(_SOURCES + key).digest()
    return key, system.cache_folder() / f"compiled/{key[0] % _FOLDERS:02x}/{key[1:17].hex()}"


def _make_room(folder: Path, size: int) -> None:
    with os.scandir(folder) as entries:
        files = [(entry.stat(follow_symlinks=False), entry.path) for entry in entries]
    files.sort(key=lambda file: -file[0].st_mtime_ns)
    for count, (status, path) in enumerate(files, 2):
        size += status.st_size
        if count > MOST_FILES or size > MOST_BYTES:
            Path(path).unlink(missing_ok=True)
