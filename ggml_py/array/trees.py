"""Nested lists, tuples and dicts of arrays, taken apart into their arrays and a hashable treedef, and put together."""

import enum
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any


class _Mark(enum.Enum):
    LEAF = 0


_LEAF = _Mark.LEAF


def is_container(kind: type) -> bool:
    return kind in (list, tuple, dict, OrderedDict) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def flatten(tree: Any, is_leaf: Callable[[Any], bool], leaves: list[Any]) -> Any:
    """Append the leaves to `leaves`. Whatever is neither a leaf nor a container becomes part of the treedef."""
    if is_leaf(tree):
        leaves.append(tree)
        return _LEAF
    if type(tree) in (dict, OrderedDict):
        return type(tree), tuple([(key, flatten(part, is_leaf, leaves)) for key, part in tree.items()])
    if is_container(type(tree)):
        return type(tree), tuple([flatten(part, is_leaf, leaves) for part in tree])
    if type(tree) is float:
        return math.copysign(1, tree), tree  # 0.0 and -0.0 are equal, and give other results
    return type(tree), tree


def unflatten(treedef: Any, leaves: Iterator[Any]) -> Any:
    if treedef is _LEAF:
        return next(leaves)
    kind, content = treedef
    if kind in (dict, OrderedDict):
        return kind({key: unflatten(part, leaves) for key, part in content})
    if kind in (list, tuple):
        return kind([unflatten(part, leaves) for part in content])
    if isinstance(kind, type) and is_container(kind):
        return kind._make([unflatten(part, leaves) for part in content])  # type: ignore[attr-defined]
    return content
