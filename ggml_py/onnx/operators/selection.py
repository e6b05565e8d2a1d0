"""Operators whose output's size depends on their input's values."""

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import normalize_axis
from ggml_py.array.creation import in_numpy
from ggml_py.ir.ops import require
from ggml_py.ir.reference import is_numpys_own
from ggml_py.onnx.operators.common import size
from ggml_py.onnx.registry import Flag, operator


@operator("NonZero", since=9, eager=True)
def non_zero(x: np.ndarray) -> np.ndarray:
    return np.array(np.nonzero(np.atleast_1d(x)), np.int64)


@operator("Compress", since=9)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    """Only the condition goes to the host."""
    require(condition.ndim == 1, f"the condition must be a vector, not of shape {list(condition.shape)}")
    condition = condition[: x.size if axis is None else x.shape[normalize_axis(axis, x.ndim)]]
    chosen = in_numpy(_true_places, condition, shape=[size(xp.count_nonzero(condition))], dtype=xp.int64)
    return xp.take(x, chosen, axis=axis)


@operator("Unique", since=11, eager=True)
def unique(x: np.ndarray, *, axis: int | None = None, sorted: Flag = 1) -> tuple[np.ndarray, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    # Ranks order as the elements do, and numpy can compare rows of them whatever the elements' type.
    ranks = np.unique(x if is_numpys_own(x.dtype) else x.astype(np.float32), return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    return x.take(first[order], axis), first[order], np.argsort(order)[inverse.ravel()], counts[order]


@operator("NonMaxSuppression", since=10, eager=True)
def non_max_suppression(
    boxes: np.ndarray,
    scores: np.ndarray,
    most: np.ndarray | None = None,
    iou_threshold: np.ndarray | None = None,
    score_threshold: np.ndarray | None = None,
    *,
    center_point_box: Flag = 0,
) -> np.ndarray:
    require(
        scores.ndim == 3 and boxes.shape == (len(scores), scores.shape[2], 4),
        f"boxes {list(boxes.shape)} do not fit scores {list(scores.shape)}",
    )
    require(np.bool_ not in (boxes.dtype, scores.dtype), "boxes and scores must be numbers, not booleans")
    limits = {"max_output_boxes_per_class": most, "iou_threshold": iou_threshold, "score_threshold": score_threshold}
    for name, each in limits.items():
        if each is not None:
            require(each.size == 1, f"{name} has shape {list(each.shape)}, and needs one element")
    limit, overlap = (0 if each is None else each.item() for each in (most, iou_threshold))
    require(0 <= overlap <= 1, f"iou_threshold must be from 0 to 1, not {overlap}")
    a, b = boxes[..., :2].mT, boxes[..., 2:].mT
    lows, highs = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    passing = np.ones(scores.shape, bool) if score_threshold is None else scores > score_threshold.item()
    selected = []
    for image, kind in np.argwhere(passing.any(-1)):
        candidates = np.flatnonzero(passing[image, kind])
        candidates = candidates[np.argsort(-scores[image, kind, candidates], kind="stable")]
        kept = _survivors(lows[image][:, candidates], highs[image][:, candidates], overlap, limit)
        selected += [(image, kind, box) for box in candidates[kept]]
    return np.array(selected, np.int64).reshape(-1, 3)


@np.errstate(all="ignore")
def _survivors(lows: np.ndarray, highs: np.ndarray, overlap: float, limit: int) -> list[int]:
    """Of boxes from the best down, those that no better survivor overlaps by too much."""
    areas, alive = (highs - lows).prod(0), np.ones(lows.shape[1], bool)
    kept: list[int] = []
    for box in range(len(alive)):
        if len(kept) >= limit:
            break
        if alive[box]:
            kept.append(box)
            sides = np.minimum(highs[:, box:], highs[:, box, None]) - np.maximum(lows[:, box:], lows[:, box, None])
            shared = np.multiply(*np.maximum(sides, 0))
            alive[box:] &= ~(shared / (areas[box] + areas[box:] - shared) > overlap)
    return kept


def _true_places(condition: np.ndarray) -> np.ndarray:
    return np.flatnonzero(condition)
