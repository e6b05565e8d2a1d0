"""Telling a model from every other by its files' content. A name, a size and a time can all stay as they were."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

from blake3 import blake3

from ggml_py.busy import Helpers

_PIECE, _BUFFER = 1 << 23, 1 << 18  # bytes: a thread's share at a time, and what stays in its cache


class Stamp(NamedTuple):
    """It shows whether a file was written to or replaced while it was being read."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int


def stamp(file: BinaryIO | os.PathLike[str]) -> Stamp:
    status = os.stat(file if isinstance(file, os.PathLike) else file.fileno())
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_digest(file: BinaryIO, helpers: Helpers, most_bytes: int) -> bytes | None:
    """None if it is larger than that."""
    if (size := os.fstat(file.fileno()).st_size) > most_bytes:
        return None
    pieces = [
        helpers.submit(functools.partial(_piece_digest, file.fileno(), start)) for start in range(0, size, _PIECE)
    ]
    return blake3(b"".join(piece.result() for piece in pieces)).digest()


def files_digest(stamps: Mapping[Path, Stamp], helpers: Helpers, most_bytes: int) -> dict[Path, bytes] | None:
    """None if they are larger than that, or one is no longer as it was when it got its stamp."""
    if sum(each.size for each in stamps.values()) > most_bytes:
        return None
    digests = {}
    for path, then in stamps.items():
        try:
            with path.open("rb") as file:
                digest = file_digest(file, helpers, most_bytes)
                if digest is None or stamp(file) != then:
                    return None
                digests[path] = digest
        except OSError:
            return None
    return digests


def _piece_digest(descriptor: int, start: int) -> bytes:
    digest, buffer, stop = blake3(), memoryview(bytearray(_BUFFER)), start + _PIECE
    while start < stop and (count := os.preadv(descriptor, [buffer[: stop - start]], start)):
        digest.update(buffer[:count])
        start += count
    return digest.digest()
