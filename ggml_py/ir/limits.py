"""How large an array may be. What is beyond this is refused before any time or memory goes into it."""

import math
from collections.abc import Iterable

import numpy as np

from ggml_py.errors import OutOfMemory, Unsupported

MAX_BYTES = 1 << 39
MAX_AXES = 64  # numpy's own limit
MAX_SIZES = 1 << 16  # elements of an array that is read as sizes
MAX_WINDOW = 1 << 24  # cells of a window, and the most that a stride, a dilation or a pad may be


def check_bytes(nbytes: int, what: str) -> None:
    if nbytes > MAX_BYTES:
        raise OutOfMemory(f"{what}: there is no room for {nbytes >> 30:,} GiB; the limit is {MAX_BYTES >> 30} GiB")


def check_array(shape: Iterable[int], dtype: np.dtype, place: str = "") -> None:
    """An empty axis counts as 1: the strides of the others must not overflow either."""
    shape = list(shape)
    if (nbytes := math.prod(filter(None, shape)) * dtype.itemsize) > MAX_BYTES:
        check_bytes(nbytes, f"{place}{': ' * bool(place)}{dtype}{shape}")


def check_rank(ndim: int) -> None:
    if ndim > MAX_AXES:
        raise Unsupported(f"an array of {ndim} axes; the limit is {MAX_AXES}")
