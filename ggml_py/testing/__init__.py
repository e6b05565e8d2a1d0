"""Strategies and checks for property tests of operators. Needs hypothesis."""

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
    "broadcast_pairs",
    "convolutions",
    "dtypes",
    "poolings",
    "shapes",
    "slices",
    "views",
]
