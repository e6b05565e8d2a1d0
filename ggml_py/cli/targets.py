"""The files that commands write."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

from ggml_py.errors import InvalidArgument
from ggml_py.onnx.loading.converted import MAGIC


def check_target(target: Path, kind: str, sources: Iterable[Path]) -> None:
    """Only an earlier result may be replaced. A slip of the hand must not cost a model, its weights or an input."""
    if not target.is_file() or not target.stat().st_size:
        return
    if any(source.exists() and target.samefile(source) for source in sources):
        raise InvalidArgument(f"{str(target)!r} is read too, and would be lost; name another file to write")
    if _kind_of(target) != kind:
        raise InvalidArgument(f"{str(target)!r} exists and is no {kind}; remove it, or name another file to write")


def begins_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start


def _kind_of(path: Path) -> str | None:
    if begins_with(path, MAGIC):
        return "GGUF file"
    if begins_with(path, b'{"traceEvents"'):
        return "trace"
    try:
        with zipfile.ZipFile(path) as archive:
            return ".npz file" if all(name.endswith(".npy") for name in archive.namelist()) else None
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return None
