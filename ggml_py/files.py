"""Writing a file so that a failure loses nothing, and an interruption leaves nothing that piles up."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO

from ggml_py import system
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
    is_special = not os.path.basename(name) or (os.path.exists(name) and not os.path.isfile(name))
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


def _drafted(path: Path) -> AbstractContextManager[BinaryIO]:
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFound(f"there is no folder {path.parent} for {path.name}")
    # One name for each target, so that the next writer finds what a killed one left. The target's own may be too long.
    return system.drafting(target, hashlib.sha256(os.fsencode(os.path.normcase(target.name))).hexdigest()[:16])
