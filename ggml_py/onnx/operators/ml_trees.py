"""`ai.onnx.ml`: decision forests. Every sample descends every tree together, one level at a time."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.errors import OutOfRange
from ggml_py.ir import ops
from ggml_py.ir.limits import check_array
from ggml_py.ir.ops import require
from ggml_py.onnx.operators.ml_features import (
    Floats,
    Ints,
    Strings,
    as_list,
    as_rows,
    ml_operator,
    one_of,
    require_same_length,
)
from ggml_py.onnx.operators.ml_models import Transform, transformed
from ggml_py.onnx.site import Site

Aggregate = Literal["AVERAGE", "SUM", "MIN", "MAX"]
Mode = Literal["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "LEAF"]
Tensor = np.ndarray | None
# Whether each mode's test holds of a feature that is below the threshold, equal to it, above it, or NaN.
_HOLDS = ((1, 1, 0, 0), (1, 0, 0, 0), (0, 1, 1, 0), (0, 0, 1, 0), (0, 1, 0, 0), (1, 0, 1, 1))
_EQUAL, _MEMBER = 4, 6
_AGGREGATES: dict[Aggregate, tuple[Callable[..., Array], np.ufunc, float]] = {
    "AVERAGE": (xp.mean, np.add, 0),
    "SUM": (xp.sum, np.add, 0),
    "MIN": (xp.min, np.minimum, math.inf),
    "MAX": (xp.max, np.maximum, -math.inf),
}


class _Branch(NamedTuple):
    feature: int
    threshold: float
    mode: int
    nan_is_true: int
    if_true: Hashable
    if_false: Hashable

    def children(self) -> list[Hashable]:
        """For each outcome of `_HOLDS`."""
        *ordered, of_nan = _HOLDS[self.mode]
        holds = [*([of_nan] * 3 if math.isnan(self.threshold) else ordered), of_nan or self.nan_is_true]
        return [self.if_true if each else self.if_false for each in holds]


class _Forest:
    """Nodes go by any hashable name. One that is not a branch is a leaf, which leads to itself."""

    def __init__(
        self,
        roots: Sequence[Hashable],
        branches: dict[Hashable, _Branch],
        votes: Iterable[tuple[Hashable, int, float]],
        targets: int,
        aggregate: Aggregate,
        dtype: np.dtype,
    ) -> None:
        require(len(roots) > 0 and targets > 0, f"it has {len(roots)} trees and {targets} targets")
        self.depth, level = 0, set(roots)
        while level := {child for name in level & branches.keys() for child in branches[name][-2:]}:
            self.depth += 1
            require(self.depth <= len(branches), "a tree has a cycle")
        names = dict.fromkeys([*roots, *branches, *(child for branch in branches.values() for child in branch[-2:])])
        numbers = {name: number for number, name in enumerate(names)}
        nodes = [branches.get(name) or _Branch(0, 0, 0, 0, name, name) for name in names]
        require(all(node.feature >= 0 for node in nodes), "a feature's number is negative")
        self._roots = xp.asarray([numbers[name] for name in roots])
        self._last_feature = max(node.feature for node in nodes)
        ways = [[numbers[child] for child in node.children()] for node in nodes]
        with np.errstate(over="ignore"):
            thresholds = np.array([node.threshold for node in nodes], dtype)
            tables = np.array([node.feature for node in nodes]), thresholds, np.array(ways)
            simpler = _as_one_test(*tables) if all(node.mode < _EQUAL for node in nodes) else None
        self._is_ordered = simpler is not None
        self._features, self._thresholds, self._children = (xp.asarray(each.ravel()) for each in simpler or tables)
        self.aggregate, combine, self.neutral = _AGGREGATES[aggregate]
        check_array([len(nodes), targets], dtype)
        values = np.full((len(nodes), targets), self.neutral, dtype)
        for name, target, weight in votes:
            require(0 <= target < targets, f"target {target} is not one of {targets}")
            if name in numbers:
                values[numbers[name], target] = combine(values[numbers[name], target], weight)
        self.values = xp.asarray(values)

    def scores(self, x: Array) -> Array:
        rows = as_rows(x).astype(self._thresholds.dtype)
        if self.depth and self._last_feature >= rows.shape[1]:
            raise OutOfRange(f"a tree tests feature {self._last_feature}, but a row has only {rows.shape[1]}")
        if self._is_ordered:
            rows = xp.flatten(xp.stack([rows, -rows], axis=-1), 1, 3)
        at = xp.broadcast_to(self._roots, (rows.shape[0], self._roots.size))
        starts = xp.arange(rows.shape[0]) * rows.shape[1]
        for _ in range(self.depth):
            feature = _look_up(xp.flatten(rows), _look_up(self._features, at) + starts[:, None])
            threshold = _look_up(self._thresholds, at)
            if self._is_ordered:
                way = at + (feature <= threshold) * self._thresholds.size
            else:
                way = at * 4 + xp.where(
                    xp.isnan(feature), 3, xp.where(feature < threshold, 0, 1 + (feature != threshold))
                )
            at = _look_up(self._children, way)
        total = self.aggregate(_look_up(self.values, at), axis=1)
        return xp.where(total == self.neutral, 0, total)


def _as_one_test(features: np.ndarray, thresholds: np.ndarray, ways: np.ndarray) -> tuple[np.ndarray, ...] | None:
    """As `feature <= threshold`, which NaN fails, with the children of all failures before those of the successes.

    Each feature is followed by its negative, for the nodes that send NaN the way of small values.
    """
    below, equal, above, of_nan = ways.T
    is_negated = of_nan != above
    passed, failed = np.where(is_negated, (above, below), (below, above))
    thresholds = np.where(is_negated, -thresholds, thresholds)
    limits = np.where(equal == passed, thresholds, np.nextafter(thresholds, -np.inf))
    is_subnormal = (limits != 0) & (abs(limits) < np.finfo(limits.dtype).tiny)  # which a GPU takes for 0
    if is_subnormal.any() or not np.isfinite(thresholds).all():
        return None
    return 2 * features + is_negated, limits, np.stack([failed, passed])


def _look_up(table: Array, places: Array) -> Array:
    """They are known to be in range."""
    return Array(ops.take(table.node, places.node, 0))


def _scores(x: Array, site: Site, build: Callable[[np.dtype], _Forest]) -> Array:
    dtype = xp.result_type(x, np.dtype(np.float32))
    if dtype not in site.node.state:
        site.node.state[dtype] = build(dtype)
    return site.node.state[dtype].scores(x)  # type: ignore[no-any-return]


def _numbers(tensor: np.ndarray) -> list[Any]:
    require(tensor.dtype.kind not in "Oc", "thresholds and weights must be real numbers")
    return as_list(tensor).tolist()  # type: ignore[no-any-return]


@ml_operator("TreeEnsemble", since=5)
def tree_ensemble(
    x: Array,
    *,
    leaf_targetids: Ints,
    leaf_weights: np.ndarray,
    n_targets: int,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: np.ndarray,
    nodes_splits: np.ndarray,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    tree_roots: Ints,
    aggregate_function: int = 1,
    membership_values: Tensor = None,
    nodes_hitrates: Tensor = None,
    nodes_missing_value_tracks_true: Ints = (),
    post_transform: int = 0,
    site: Site,
) -> Array:
    require(0 <= aggregate_function < len(_AGGREGATES), f"there is no aggregate_function {aggregate_function}")
    require(0 <= post_transform < len(get_args(Transform)), f"there is no post_transform {post_transform}")

    def build(dtype: np.dtype) -> _Forest:
        members = iter([] if membership_values is None else _numbers(membership_values))
        modes, splits, weights = map(_numbers, (nodes_modes, nodes_splits, leaf_weights))
        require(nodes_modes.dtype.kind in "iu" and set(modes) <= set(range(_MEMBER + 1)), "a node has no valid mode")
        require_same_length(leaf_targetids=leaf_targetids, leaf_weights=weights)
        require_same_length(
            nodes_featureids=nodes_featureids,
            nodes_splits=splits,
            nodes_modes=modes,
            nodes_missing_value_tracks_true=nodes_missing_value_tracks_true or modes,
            nodes_trueleafs=nodes_trueleafs,
            nodes_truenodeids=nodes_truenodeids,
            nodes_falseleafs=nodes_falseleafs,
            nodes_falsenodeids=nodes_falsenodeids,
        )
        branches: dict[Hashable, _Branch] = {}
        for number, branch in enumerate(
            map(
                _Branch,
                nodes_featureids,
                splits,
                modes,
                nodes_missing_value_tracks_true or itertools.repeat(0),
                zip(nodes_trueleafs, nodes_truenodeids, strict=True),
                zip(nodes_falseleafs, nodes_falsenodeids, strict=True),
            )
        ):
            if branch.mode == _MEMBER:  # a chain of tests for equality
                branch = branch._replace(mode=_EQUAL, threshold=math.nan)
                for member in itertools.takewhile(lambda value: value == value, members):
                    branches["member", number, member] = branch
                    branch = branch._replace(threshold=member, if_false=("member", number, member))
            branches[0, number] = branch
        leaves = [(1, leaf) for leaf in range(leaf_weights.size)]
        votes = zip(leaves, leaf_targetids, weights, strict=True)
        return _Forest(
            [(0, root) for root in tree_roots],
            branches,
            votes,
            n_targets,
            get_args(Aggregate)[aggregate_function],
            dtype,
        )

    return transformed(_scores(x, site, build), get_args(Transform)[post_transform]).astype(x.dtype)


def _listed_trees(
    trees: Ints,
    ids: Ints,
    modes: Sequence[Mode],
    features: Ints,
    thresholds: np.ndarray,
    nan_is_true: Ints,
    if_true: Ints,
    if_false: Ints,
) -> tuple[Sequence[Hashable], dict[Hashable, _Branch]]:
    """Roots and branches, from the older operators' lists. A tree's first node is its root."""
    require_same_length(
        nodes_treeids=trees,
        nodes_nodeids=ids,
        nodes_modes=modes,
        nodes_featureids=features,
        nodes_values=thresholds,
        nodes_missing_value_tracks_true=nan_is_true or modes,
        nodes_truenodeids=if_true,
        nodes_falsenodeids=if_false,
    )
    names = list(zip(trees, ids, strict=True))
    branches = map(
        _Branch,
        features,
        _numbers(thresholds),
        map(get_args(Mode).index, modes),
        nan_is_true or itertools.repeat(0),
        zip(trees, if_true),
        zip(trees, if_false),
    )
    roots = dict(reversed(names))
    return list(roots.items())[::-1], {
        name: branch for name, mode, branch in zip(names, modes, branches, strict=True) if mode != "LEAF"
    }


@ml_operator("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Array,
    *,
    n_targets: int,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Sequence[Mode],
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    target_ids: Ints,
    target_nodeids: Ints,
    target_treeids: Ints,
    aggregate_function: Aggregate = "SUM",
    base_values: Floats = (),
    base_values_as_tensor: Tensor = None,
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Tensor = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: Tensor = None,
    post_transform: Transform = "NONE",
    target_weights: Floats = (),
    target_weights_as_tensor: Tensor = None,
    site: Site,
) -> Array:
    def build(dtype: np.dtype) -> _Forest:
        trees = _listed_trees(
            nodes_treeids,
            nodes_nodeids,
            nodes_modes,
            nodes_featureids,
            one_of(floats=nodes_values, tensor=nodes_values_as_tensor),
            nodes_missing_value_tracks_true,
            nodes_truenodeids,
            nodes_falsenodeids,
        )
        weights = one_of(floats=target_weights, tensor=target_weights_as_tensor)
        require_same_length(treeids=target_treeids, nodeids=target_nodeids, ids=target_ids, weights=weights)
        votes = zip(zip(target_treeids, target_nodeids), target_ids, _numbers(weights), strict=True)
        return _Forest(*trees, votes, n_targets, aggregate_function, dtype)

    scores, base = _scores(x, site, build), one_of(floats=base_values, tensor=base_values_as_tensor)
    return transformed(scores + base if base.size else scores, post_transform).astype(xp.float32)


@ml_operator("TreeEnsembleClassifier")
def tree_ensemble_classifier(
    x: Array,
    *,
    class_ids: Ints,
    class_nodeids: Ints,
    class_treeids: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Sequence[Mode],
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    base_values: Floats = (),
    base_values_as_tensor: Tensor = None,
    class_weights: Floats = (),
    class_weights_as_tensor: Tensor = None,
    classlabels_int64s: Ints = (),
    classlabels_strings: Strings = (),
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Tensor = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: Tensor = None,
    post_transform: Transform = "NONE",
    site: Site,
) -> tuple[Array, Array]:
    """With two classes, the votes may all be for one: that score is the second class's probability, or its margin."""
    labels = one_of(ints=classlabels_int64s, strings=classlabels_strings)
    weights = one_of(floats=class_weights, tensor=class_weights_as_tensor)
    one_score = len(labels) == 2 and len(set(class_ids)) == 1
    scores = tree_ensemble_regressor(
        x,
        n_targets=1 if one_score else len(labels),
        nodes_falsenodeids=nodes_falsenodeids,
        nodes_featureids=nodes_featureids,
        nodes_modes=nodes_modes,
        nodes_nodeids=nodes_nodeids,
        nodes_treeids=nodes_treeids,
        nodes_truenodeids=nodes_truenodeids,
        nodes_missing_value_tracks_true=nodes_missing_value_tracks_true,
        nodes_values=nodes_values,
        nodes_values_as_tensor=nodes_values_as_tensor,
        base_values=base_values,
        base_values_as_tensor=base_values_as_tensor,
        target_ids=[0] * len(class_ids) if one_score else class_ids,
        target_nodeids=class_nodeids,
        target_treeids=class_treeids,
        target_weights_as_tensor=weights,
        site=site,
    )
    if one_score:
        is_probability, score = post_transform == "NONE" and weights.min() >= 0, scores[:, -1:]
        scores = xp.concat([1 - score if is_probability else -score, score], axis=1)
    return xp.asarray(labels)[xp.argmax(scores, axis=1)], transformed(scores, post_transform)
