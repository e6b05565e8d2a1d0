"""Written kernels on disk, for the next process. A cache that is damaged, stale, full or read-only costs only time."""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_SLOTS = 1 << 14  # files, of about 6 kB: a kernel takes the place of another that has its slot


class Written(NamedTuple):
    spirv: bytes
    push_bytes: int
    parameters: list[dict[tuple[int, ...], int]]  # the terms of each size that it takes


def _generators_digest() -> bytes:
    package = Path(__file__).parents[2]
    patterns = ("backends/vulkan/*.py", "compiler/views.py", "ir/sizes.py")
    sources = sorted(source for pattern in patterns for source in package.glob(pattern))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()


_GENERATORS = _generators_digest()  # now, while the files are those that were imported: an upgrade may replace them


def cached(description: str, write: Callable[[], Written]) -> Written:
    """A file's seal covers the key and the content, so one that is another kernel's, or half written, is a miss."""
    key = hashlib.sha256(_GENERATORS + description.encode()).digest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ggml_py", "kernels")
    path = folder / str(int.from_bytes(key) % _SLOTS)
    with contextlib.suppress(OSError):
        sealed = path.read_bytes()
        if sealed == _sealed(key, content := sealed[len(key) :]):
            header, spirv = zlib.decompress(content).split(b"\n", 1)
            push_bytes, parameters = json.loads(header)
            return Written(
                spirv, push_bytes, [{tuple(symbols): factor for symbols, factor in each} for each in parameters]
            )
    written = write()
    header = json.dumps([written.push_bytes, [list(terms.items()) for terms in written.parameters]]).encode()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # so as not to write through a link
        with path.open("xb") as file:
            file.write(_sealed(key, zlib.compress(header + b"\n" + written.spirv, 1)))
    return written


def _sealed(key: bytes, content: bytes) -> bytes:
    return hashlib.sha256(key + content).digest() + content
