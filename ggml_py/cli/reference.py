"""ONNX Runtime on the CPU, and how far a result is from its result."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ggml_py.cli.model import Feeds
from ggml_py.cli.targets import begins_with
from ggml_py.errors import Error
from ggml_py.onnx.loading.converted import MAGIC
from ggml_py.ort.swap import real_runtime
from ggml_py.ort.transformers.io_binding_helper import TypeHelper

TOLERANCE = {"exact": 1e-4, "fast": 1e-2}
_FATAL_ONLY = 4


class ReferenceFailed(Error):
    """ONNX Runtime is absent, or cannot load or run the model."""


class Reference:
    """A session of the real runtime, with feeds of exactly the types that it insists on."""

    def __init__(self, model: Any, feeds: Feeds, threads: int | None) -> None:
        if (runtime := real_runtime()) is None:
            raise ReferenceFailed("ONNX Runtime is not installed; pip install onnxruntime")
        if begins_with(Path(model), MAGIC):
            raise ReferenceFailed("ONNX Runtime cannot open a GGUF file; give it the ONNX model, with --weights")
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, threads or 0
        with _blamed():
            self.session = runtime.InferenceSession(model, options, ["CPUExecutionProvider"])
        ports = [*self.session.get_inputs(), *self.session.get_overridable_initializers()]
        types = {port.name: port.type for port in ports if port.type.startswith("tensor")}
        self._feeds: Feeds = feeds | {
            name: np.asarray(feeds[name], TypeHelper.ort_type_to_numpy_type(types[name]))
            for name in feeds.keys() & types
        }

    def run(self) -> list[Any]:
        with _blamed():
            return self.session.run(None, self._feeds)


@contextlib.contextmanager
def _blamed() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its exceptions share no other base
        raise ReferenceFailed(f"ONNX Runtime failed: {error}") from error


def relative_error(actual: np.ndarray, expected: np.ndarray, scale: float | None = None) -> float:
    """Infinite if the shapes differ, or if the two disagree on a value that is not finite."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    difference = np.abs(actual[finite] - expected[finite]).max(initial=0)
    return np.inf if np.isnan(difference) else difference / (scale or np.abs(expected[finite]).max(initial=0) or 1)
