"""The measure of accuracy: the largest difference from a reference, as a share of the reference's largest value."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

TOLERANCE = {"exact": 1e-4, "fast": 1e-2}


def reference_session(model: Path | bytes, optimise: bool = True) -> Any:
    """ONNX Runtime on the CPU."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 3
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


def relative_error(actual: np.ndarray, expected: np.ndarray, scale: float | None = None) -> float:
    """Infinite if the shapes differ, or if the two disagree on a value that is not finite."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    difference = np.abs(actual[finite] - expected[finite]).max(initial=0)
    return np.inf if np.isnan(difference) else difference / (scale or np.abs(expected[finite]).max(initial=0) or 1)


def model_error(name: str, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst error among the outputs of the zoo's model `name`."""
    if [np.shape(output) for output in actual] != [np.shape(output) for output in expected]:
        return np.inf
    if name == "yolov8n":  # boxes in pixels and probabilities share one output
        boxes = relative_error(actual[0][:, :4], expected[0][:, :4])
        return max(boxes, relative_error(actual[0][:, 4:], expected[0][:, 4:], scale=1))
    scale = 1 if name == "ocr-det" else None  # a map of probabilities, all near 0 where there is no text
    return max(relative_error(ours, theirs, scale) for ours, theirs in zip(actual, expected))
