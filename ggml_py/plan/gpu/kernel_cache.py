"""Written kernels on disk, for the next process. A cache that is damaged, stale, full or read-only costs only time."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_SLOTS = 1 << 14  # files, of about 6 kB: a kernel takes the place of another that has its slot


class Written(NamedTuple):
    spirv: bytes
    push_bytes: int
    parameters: list[dict[tuple[int, ...], int]]  # the terms of each size that it takes


@functools.cache
def _generators_digest() -> bytes:
    package = Path(__file__).parents[2]
    sources = [
        *sorted(package.glob("plan/gpu/*.py")),
        *(package / name for name in ("plan/views.py", "trace/sizes.py")),
    ]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()


def cached(description: str, write: Callable[[], Written]) -> Written:
    digest = hashlib.sha256(_generators_digest() + description.encode()).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ggml_py", "kernels")
    path = folder / str(int(digest, 16) % _SLOTS)
    with contextlib.suppress(OSError, ValueError, zlib.error):
        header, spirv = zlib.decompress(path.read_bytes()).split(b"\n", 1)
        owner, push_bytes, parameters = json.loads(header)
        if owner == digest:
            return Written(spirv, push_bytes, [{tuple(atoms): factor for atoms, factor in each} for each in parameters])
    written = write()
    fields: list[Any] = [digest, written.push_bytes, [list(terms.items()) for terms in written.parameters]]
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            draft = Path(drafts, path.name)
            draft.write_bytes(zlib.compress(json.dumps(fields).encode() + b"\n" + written.spirv, 1))
            draft.replace(path)
    return written
