"""The measure of accuracy: the largest difference from a reference, as a share of the reference's largest value."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ggml_py.cli.reference import TOLERANCE, relative_error

__all__ = ["TOLERANCE", "model_error", "reference_session", "relative_error"]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def reference_session(model: Path | bytes, optimise: bool = True, threads: int = 0) -> Any:
    """ONNX Runtime on the CPU."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, threads
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


def model_error(name: str, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """The worst error among the outputs of the zoo's model `name`."""
    if [np.shape(output) for output in actual] != [np.shape(output) for output in expected]:
        return np.inf
    if name == "yolov8n":  # boxes in pixels and probabilities share one output
        boxes = relative_error(actual[0][:, :4], expected[0][:, :4])
        return max(boxes, relative_error(actual[0][:, 4:], expected[0][:, 4:], scale=1))
    scale = 1 if name == "ocr-det" else None  # a map of probabilities, all near 0 where there is no text
    return max(relative_error(ours, theirs, scale) for ours, theirs in zip(actual, expected))


def perplexity_of(logits: np.ndarray, ids: np.ndarray | Sequence[int]) -> float:
    """Each row of the logits foretells the next token."""
    rows = logits[:-1] - logits[:-1].max(1, keepdims=True)
    losses = np.log(np.exp(rows).sum(1)) - rows[np.arange(len(rows)), ids[1:]]
    return float(np.exp(losses.mean(dtype=np.float64)))
