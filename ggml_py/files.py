"""Writing a file so that a failure loses nothing, and an interruption leaves nothing."""

import errno
import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ggml_py.errors import Error, FileNotFound, InvalidArgument, InvalidType, WriteError

_DRAFT = ".ggml_py-{}.partial"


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
    """Turns the system's errors into ours."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        failure = WriteError(f"cannot write {what}: {error.strerror or error}")
        failure.errno = error.errno
        raise failure from error


@contextmanager
def _drafted(path: Path) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFound(f"there is no folder {path.parent} for {path.name}")
    mode = target.stat().st_mode if target.exists() else None
    _remove_abandoned_drafts(target.parent)
    draft = target.with_name(_DRAFT.format(secrets.token_hex(8)))
    try:
        with open(_new_draft(draft), "wb") as file:
            with suppress(OSError):  # where there are no locks, no draft counts as abandoned
                fcntl.flock(file, fcntl.LOCK_EX)
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            yield file
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only now
            if not draft.exists():
                # Python follows the link only if it is given a folder's descriptor, which an absolute path overrides.
                os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
            draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


def _new_draft(draft: Path) -> int:
    """A file without a name vanishes with its process, however that ends. NFS and FAT have no such files."""
    try:
        return os.open(draft.parent, os.O_WRONLY | os.O_TMPFILE, 0o666)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
    return os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)


def _remove_abandoned_drafts(folder: Path) -> None:
    """A writer holds the lock on its draft for as long as it lives."""
    for draft in folder.glob(_DRAFT.format("*")):
        with suppress(OSError), draft.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            draft.unlink()
