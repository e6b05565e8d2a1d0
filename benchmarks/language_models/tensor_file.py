"""A file of tensors, which are made and written on every core."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np


class TensorFile:
    def __init__(self, alignment: int) -> None:
        self._alignment, self._size = alignment, 0
        self._tensors: list[tuple[int, Callable[[], np.ndarray]]] = []

    def add(self, nbytes: int, make: Callable[[], np.ndarray]) -> int:
        """Gives the tensor's offset from the end of the header."""
        offset = self._size
        self._tensors.append((offset, make))
        self._size += nbytes + -nbytes % self._alignment
        return offset

    def write(self, path: Path, header: bytes = b"") -> None:
        """A file that has its name is complete."""
        header += bytes(-len(header) % self._alignment)
        partial = path.with_name(f"{path.name}.{os.getpid()}")
        partial.write_bytes(header)
        os.truncate(partial, len(header) + self._size)

        def write_one(offset: int, make: Callable[[], np.ndarray]) -> None:
            with partial.open("r+b") as file:
                file.seek(len(header) + offset)
                file.write(np.ascontiguousarray(make()).data)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(write_one, *zip(*self._tensors)))
        partial.replace(path)
