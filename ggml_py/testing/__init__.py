"""Strategies and checks for property tests of operators. Needs hypothesis."""

from ggml_py.testing.checks import assert_close, check_function, check_operator
from ggml_py.testing.strategies import (
    Convolution,
    Window,
    arrays,
    broadcast_pairs,
    convolutions,
    dtypes,
    poolings,
    shapes,
    slices,
    views,
)

__all__ = [
    "Convolution",
    "Window",
    "arrays",
    "assert_close",
    "broadcast_pairs",
    "check_function",
    "check_operator",
    "convolutions",
    "dtypes",
    "poolings",
    "shapes",
    "slices",
    "views",
]
