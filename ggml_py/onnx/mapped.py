"""Noticing that a file was rewritten while its weights are mapped. Reading on would give wrong results, or SIGBUS."""

import os
import weakref
from pathlib import Path
from typing import BinaryIO

from ggml_py import system
from ggml_py.errors import InvalidState


class MappedFile:
    """Follows the file and not its name: one that was deleted or replaced lives on for those who map it."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._path, self._descriptor = os.path.realpath(path), os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._changed, self._then = system.change_time(self._descriptor), os.fstat(self._descriptor)

    def is_untouched(self) -> bool:
        """Stricter than `check`: a new name or mode counts too, and a write cannot be hidden."""
        try:
            return system.change_time(self._descriptor) == self._changed
        except OSError:
            return False

    def check(self) -> None:
        try:
            now, then = os.fstat(self._descriptor), self._then
        except OSError as error:  # as when another machine deletes it on NFS
            raise InvalidState(f"{self._path!r} holds the model's weights and is gone: {error.strerror}") from error
        if now.st_mtime_ns != then.st_mtime_ns or now.st_size != then.st_size:
            raise InvalidState(f"{self._path!r} holds the model's weights and was written to; load the model again")
