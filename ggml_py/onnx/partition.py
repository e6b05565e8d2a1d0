"""How a graph falls into segments, each of which is one trace.

Most graphs are one segment. Another begins where an operator needs a computed value to know its shape, or is eager: it
runs on values, outside any trace.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from ggml_py.array import trees
from ggml_py.onnx.graph import Graph, OnnxNode
from ggml_py.onnx.values import TENSOR_TYPES, Values, is_tensor

SEALED = "sealed"  # in a signature: a sequence or map that the trace does not look into
Signature = tuple[Any, ...]


class Goal(NamedTuple):
    """What a graph is run for.

    The outputs in `to_host` come back as numpy arrays, and any other may be on the device. All belong to the caller,
    unless `to_host` is None, as for a subgraph: then one may be an input, or a constant's own read-only array.
    """

    outputs: tuple[int, ...]
    to_host: frozenset[int] | None = None
    shared: tuple[tuple[int, int], ...] = ()  # an output, and an input that it may overwrite


class Remainder(NamedTuple):
    """What is left of a graph when a segment begins. The segment is as much of it as can be traced."""

    goal: Goal
    axis_names: tuple[tuple[int, tuple[Hashable | None, ...]], ...] = ()  # of values, as the runtime takes them
    nodes: tuple[int, ...] | None = None  # by number; None for all that the goal needs of the model's graph
    inputs: frozenset[int] | None = None  # the values that those read from earlier segments
    earlier: int = 0  # segments


def needed(nodes: Sequence[OnnxNode], outputs: Collection[int]) -> list[OnnxNode]:
    wanted: set[int | None] = set(outputs)
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]


def opened_by(nodes: Sequence[OnnxNode]) -> Iterator[int | None]:
    """A sequence stays sealed unless arithmetic reads it, so that one trace serves a loop in which it grows."""
    for node in nodes:
        if not (node.eager or node.structural):
            yield from node.inputs
            for branch in node.attributes.values():
                yield from opened_by(branch.nodes) if isinstance(branch, Graph) else ()


def flatten(
    values: Values, inputs: Collection[int] | None, opens: Callable[[int], bool]
) -> tuple[Signature, list[Any]]:
    """The tensors of some values, and a signature: a number for a tensor, and a number and a treedef for the others."""
    if inputs is None and TENSOR_TYPES.issuperset(map(type, values.values())):
        return tuple(values), list(values.values())
    tensors: list[Any] = []
    signature: list[Hashable] = []
    for value, content in values.items():
        if inputs is not None and value not in inputs:
            continue
        if type(content) in TENSOR_TYPES:
            tensors.append(content)
            signature.append(value)
        elif type(content) is dict or (type(content) is list and not opens(value)):
            signature.append((value, SEALED))
        else:
            signature.append((value, trees.flatten(content, is_tensor, tensors)))
    return tuple(signature), tensors


def unflatten(signature: Signature) -> Values:
    """With the position of an argument in place of each tensor."""
    positions = itertools.count()
    values: Values = {}
    for entry in signature:
        if isinstance(entry, int):
            values[entry] = next(positions)
        else:
            values[entry[0]] = SEALED if entry[1] is SEALED else trees.unflatten(entry[1], positions)
    return values
