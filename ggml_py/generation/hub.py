"""A repository on the Hugging Face Hub, through its own client and cache."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ggml_py.errors import FileNotFound
from ggml_py.generation.extra import from_extra


class Repository:
    def __init__(self, name: str) -> None:
        self._name, self._hub = name, _client(name)
        with _failing_as(f"{name!r} is no local path, and the hub does not give it"):
            self.names: list[str] = self._hub.list_repo_files(name)

    def fetch(self, names: Sequence[str]) -> Path:
        """The folder that these files are then in."""
        with _failing_as(f"cannot fetch the files of {self._name!r}"):
            return Path(self._hub.snapshot_download(self._name, allow_patterns=[glob.escape(each) for each in names]))


@contextmanager
def _failing_as(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's errors and those of its HTTP library have no common base
        raise FileNotFound(f"{message}: {' '.join(str(error).split())}") from error


def cached(name: str) -> Path | None:
    """The folder of whatever was fetched before."""
    try:
        return Path(_client(name).snapshot_download(name, local_files_only=True, allow_patterns=[]))
    except (OSError, ValueError):
        return None


def _client(name: str) -> Any:
    return from_extra("huggingface_hub", f"{name!r} is no local path, and the hub")
