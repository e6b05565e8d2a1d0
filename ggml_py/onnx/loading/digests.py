"""Telling a model from every other by its files' content. A name, a size and a time can all stay as they were."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from blake3 import blake3

from ggml_py import system
from ggml_py.busy import Helpers
from ggml_py.ir.sizes import ceil_div
from ggml_py.onnx.loading.wire import Span

_BLOCK = 1 << 19  # bytes: it is hashed while it is still in the processor's cache
_MOST_BLOCKS, _FEWEST_PIECES = 16, 8  # a piece is a thread's share at a time

Contents = dict[Span, np.ndarray]  # in the order of the file
Block = list[tuple[int, memoryview]]  # the parts of it that are kept, each with its start in the block


class Stamp(NamedTuple):
    """It shows whether a file was written to or replaced while it was being read."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int


def stamp(file: BinaryIO) -> Stamp:
    status = os.fstat(file.fileno())
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, system.change_time(file.fileno()))


def file_digest(file: BinaryIO, size: int, helpers: Helpers, kept: Contents) -> bytes | None:
    """Fills `kept` on the way, which is faster than reading the file twice. None if the file is shorter than that."""
    blocks: list[Block] = [[] for _ in range(0, size, _BLOCK)]
    for span, data in kept.items():
        for number in range(span.offset // _BLOCK, ceil_div(span.offset + span.length, _BLOCK)):
            start = number * _BLOCK - span.offset
            blocks[number].append((max(-start, 0), data.data[max(start, 0) : start + _BLOCK]))
    step = min(max(len(blocks) // _FEWEST_PIECES, 2), _MOST_BLOCKS)
    pieces = [
        functools.partial(_piece_digest, file.fileno(), first * _BLOCK, size, blocks[first : first + step])
        for first in range(0, len(blocks), step)
    ]
    digests = [pieces[0]()] if len(pieces) == 1 else [job.result() for job in list(map(helpers.submit, pieces))]
    return blake3(b"".join(digests)).digest() if all(digests) else None


def files_digest(stamps: Mapping[Path, Stamp], helpers: Helpers, most_bytes: int) -> dict[Path, bytes] | None:
    """None if they are larger than that, or one is no longer as it was when it got its stamp."""
    if sum(each.size for each in stamps.values()) > most_bytes:
        return None
    digests = {}
    for path, then in stamps.items():
        try:
            with path.open("rb") as file:
                digest = file_digest(file, then.size, helpers, {})
                if digest is None or stamp(file) != then:
                    return None
                digests[path] = digest
        except OSError:
            return None
    return digests


def _piece_digest(descriptor: int, start: int, size: int, blocks: Sequence[Block]) -> bytes:
    """Empty if the file ends early."""
    digest, scratch = blake3(), np.empty(_BLOCK, np.uint8).data
    for offset, block in zip(range(start, size, _BLOCK), blocks):
        length, filled, buffers = min(_BLOCK, size - offset), 0, list[memoryview]()
        for at, data in block:
            buffers += scratch[filled:at], data
            filled = at + len(data)
        buffers.append(scratch[filled:length])
        if system.read_at(descriptor, buffers, offset) != length:
            return b""
        for buffer in buffers:
            digest.update(buffer)
    return digest.digest()
