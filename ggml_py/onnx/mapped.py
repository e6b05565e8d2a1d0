"""Noticing that a file was rewritten while its weights are mapped. Reading on would give wrong results, or SIGBUS."""

import os
from pathlib import Path

from ggml_py.errors import InvalidState


class MappedFile:
    def __init__(self, path: Path) -> None:
        self._path = os.path.realpath(path)
        self._then = os.stat(self._path)

    def check(self) -> None:
        """A file that was deleted, or replaced by another, lives on unchanged for those who map it."""
        try:
            now, then = os.stat(self._path), self._then
        except OSError:
            return
        if (now.st_mtime_ns, now.st_size) != (then.st_mtime_ns, then.st_size) and os.path.samestat(now, then):
            raise InvalidState(f"{self._path!r} holds this session's weights and was written to; load the model again")
