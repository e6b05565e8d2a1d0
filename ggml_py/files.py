"""Writing a file so that a failure loses nothing, and an interruption leaves nothing that piles up."""

import fcntl
import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ggml_py.errors import Error, FileNotFound, InvalidArgument, InvalidType, WriteError


class _PermissionError(WriteError, PermissionError): ...


class _IsADirectoryError(WriteError, IsADirectoryError): ...


class _NotADirectoryError(WriteError, NotADirectoryError): ...


class _FileNotFoundError(WriteError, FileNotFound): ...


class _BrokenPipeError(WriteError, BrokenPipeError): ...


_WRITE_ERRORS = {
    PermissionError: _PermissionError,
    IsADirectoryError: _IsADirectoryError,
    NotADirectoryError: _NotADirectoryError,
    FileNotFoundError: _FileNotFoundError,
    BrokenPipeError: _BrokenPipeError,
}


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole, so that a reader of the old one is not disturbed."""
    if not isinstance(path, (str, os.PathLike)):
        raise InvalidType(f"the target must be a path, not {type(path).__name__}")
    if "\0" in (name := os.fsdecode(path)) or not name:
        raise InvalidArgument(f"no file can have the name {name!r}")
    # A device or a pipe must stay what it is, and `open` refuses a folder.
    is_special = name.endswith(os.sep) or (os.path.exists(name) and not os.path.isfile(name))
    with writing(repr(name)), open(name, "wb") if is_special else _drafted(Path(name)) as file:
        yield file


@contextmanager
def writing(what: str) -> Iterator[None]:
    """Turns the system's errors into ours, which are still of their built-in kinds."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        failure = _WRITE_ERRORS.get(type(error), WriteError)(f"cannot write {what}: {error.strerror or error}")
        failure.errno = error.errno
        raise failure from error


@contextmanager
def _drafted(path: Path) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFound(f"there is no folder {path.parent} for {path.name}")
    mode = target.stat().st_mode if target.exists() else None
    # One name for each target, so that the next writer finds what a killed one left. The target's own may be too long.
    digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    draft = target.with_name(f".ggml_py-{os.geteuid()}-{digest}.partial")  # another user's could not be opened
    with _claimed(draft) as descriptor, open(descriptor, "wb", closefd=False) as file:
        if mode is not None:
            os.fchmod(descriptor, mode | stat.S_IWUSR)  # the next writer must be able to open it
        yield file
        file.flush()
        os.fsync(descriptor)  # some file systems report a full disk only now
        draft.replace(target)
        if mode is not None:
            os.fchmod(descriptor, mode)


@contextmanager
def _claimed(draft: Path) -> Iterator[int]:
    """An empty file of this name. Only who holds its lock may write, rename or remove it, so writers take turns."""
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
