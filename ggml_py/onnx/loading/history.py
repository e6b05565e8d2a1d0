"""What an earlier load of the same file found out, from the disk cache, and the digest that tells it is the same."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ggml_py import disk_cache, system
from ggml_py.busy import Helpers
from ggml_py.core.weight_memory import Slabs
from ggml_py.onnx.graph import ModelMetadata, Ports
from ggml_py.onnx.loading.constants import Listed
from ggml_py.onnx.loading.digests import Contents, file_digest, files_digest, stamp
from ggml_py.onnx.loading.protos import ONNX_VERSION
from ggml_py.onnx.loading.tensors import TensorReader
from ggml_py.onnx.loading.wire import Span, Stripped
from ggml_py.runtime.serialization import NotData, dumps, loads

# Mapped files are hashed only if that takes less time than compiling would.
_HASHED_PER_GRAPH_BYTE = 10_000  # by each thread
_LARGEST_PROTOBUF = 1 << 31


class Summary(NamedTuple):
    stripped: Stripped | None  # None for a converted file
    ports: Ports
    metadata: ModelMetadata
    weights: list[Listed]

    def spans(self) -> list[Span]:
        """Those of the file that a later load reads, in order."""
        return sorted({each.stub.span for each in self.weights if each.stub.span and each.twin is None})


class History:
    """A model that comes as bytes has none, and so no saved plans: its owner may keep it encrypted."""

    def __init__(self, file: BinaryIO, path: Path | None, settings: Any, helpers: Helpers, threads: int) -> None:
        self._file, self._path, self._settings, self._helpers, self._threads = file, path, settings, helpers, threads
        self._stamp = stamp(file) if path and disk_cache.is_on() else None
        self._key: bytes | None = None
        self.contents: Contents = {}  # what was read while the file was hashed

    def recall(self, graph_bytes: int | None = None) -> Summary | None:
        """Call it first. `graph_bytes` is for a file that is mapped, and not read."""
        most_bytes = _LARGEST_PROTOBUF if graph_bytes is None else self._most_hashed(graph_bytes)
        if not self._stamp or self._stamp.size > most_bytes:
            return None
        contents = self._room_for_weights() if graph_bytes is None else {}
        if digest := file_digest(self._file, self._stamp.size, self._helpers, contents):
            self.contents = contents
            self._key = dumps((digest, self._settings, ONNX_VERSION))
            if content := disk_cache.read(self._key):
                return loads(content)
        return None

    def remember(self, summary: Summary) -> None:
        if self._key and self._is_unchanged():
            with suppress(NotData):
                disk_cache.write(self._key, dumps(summary))
                if spans := summary.spans():
                    disk_cache.write(self._spans_key(), np.array(spans, np.int64).tobytes())

    def _room_for_weights(self) -> Contents:
        """Where the last file of this size had them. A wrong guess costs only time."""
        spans, slabs = np.frombuffer(disk_cache.read(self._spans_key()) or b"", np.int64).reshape(-1, 2), Slabs()
        return {Span(offset, length): slabs.take(length) for offset, length in spans.tolist()}

    def _spans_key(self) -> bytes:
        assert self._stamp
        return dumps(("spans", self._stamp.size, self._settings))

    def digest(self, tensors: TensorReader, graph_bytes: Callable[[], int]) -> bytes | None:
        """Of the model as it was loaded. None if that is not known for sure."""
        if not (self._key and self._is_unchanged()):
            return None
        files = tensors.external_files
        if (digests := files_digest(files, self._helpers, self._most_hashed(graph_bytes()) if files else 0)) is None:
            return None
        return disk_cache.digest(self._key + b"".join([digests[path] for path in tensors.external_reads]))

    def _most_hashed(self, graph_bytes: int) -> int:
        return _HASHED_PER_GRAPH_BYTE * graph_bytes * self._threads

    def _is_unchanged(self) -> bool:
        if self._path is None:
            return False
        try:
            with open(self._path, "rb", opener=system.open_without_waiting) as named:
                return stamp(self._file) == stamp(named) == self._stamp
        except OSError:
            return False
