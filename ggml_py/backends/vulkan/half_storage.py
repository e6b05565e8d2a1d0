"""Which float32 activations are kept in 16 bits."""

from collections.abc import Callable, Collection

import numpy as np

from ggml_py.compiler.fusion import Readers
from ggml_py.compiler.gains import Powers
from ggml_py.compiler.modes import Mode
from ggml_py.compiler.precision import LAYERS
from ggml_py.compiler.target import PlacedGraph
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.primitives import MOVEMENT
from ggml_py.ir.sizes import hint

_COPIES = {*MOVEMENT, "concat", "pad", "pool"}  # these pass their readers' needs on
_MILD = {*_COPIES, "add", "subtract", "multiply", "maximum", "minimum", "silu", "gelu", "gelu_tanh", "reduce"}
_LARGEST_SHIFT = 8  # times the size of what is shifted
_FEWEST_ELEMENTS = 1 << 16  # with fewer, the bytes take no time


def after_rounding(graph: PlacedGraph, rounds: Callable[[Node], bool]) -> set[Node]:
    """The layers that round their operands, and all that depends on them."""
    found: set[Node] = set()
    for node in graph.nodes:
        if (node.op in LAYERS and rounds(node)) or not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def rounded_anyway(graph: PlacedGraph, readers: Readers, rounds: Callable[[Node], bool]) -> set[Node]:
    """Some layer would round these, and nobody needs more of them."""
    rounded, needed_in_full = set(), set(graph.kept)
    for node in reversed(graph.nodes):
        for reader in readers[node]:
            if reader.op in _COPIES:
                if reader in rounded:
                    rounded.add(node)
                if reader in needed_in_full:
                    needed_in_full.add(node)
            elif reader.op in LAYERS and rounds(reader):
                if node in reader.inputs[:3]:
                    rounded.add(node)
            elif reader in graph.wide:
                needed_in_full.add(node)
    return {node for node in rounded - needed_in_full if node.dtype == FLOAT32}


def reached_from(sources: Collection[Node], graph: PlacedGraph) -> set[Node]:
    """These, and what follows from them by steps that pass an offset or a rounding on."""
    found = set(sources)
    for node in graph.nodes if sources else ():
        if node.op in _MILD and not found.isdisjoint(node.inputs):
            found.add(node)
    return found


def rounded_already(graph: PlacedGraph, readers: Readers, inexact: set[Node]) -> set[Node]:
    """Those of the `inexact` that only lead to layers and norms, and by no step that would enlarge their rounding.

    A norm's kernel checks that the rounding was small beside the spread.
    """
    if graph.mode != Mode.HALF:
        return set()
    powers, floats = Powers(), (node for node in inexact - graph.wide if node.dtype == FLOAT32)
    with np.errstate(all="ignore"):
        shifts = {node for node in floats if powers.is_large_shift(node, _LARGEST_SHIFT)}
    tolerant: set[Node] = set()
    large: set[Node] = set()

    def tolerates(reader: Node, node: Node) -> bool:
        if reader.op in LAYERS:
            return node not in reader.inputs[3:]
        if reader.op == "moments":  # a single channel is often flat
            return reader.attrs["groups"] < hint(node.shape[1])
        return reader.op == "normalize" or (reader.op in _MILD and reader in tolerant and reader not in shifts)

    for node in reversed(graph.nodes):
        is_free = node in inexact and node not in graph.wide and node not in graph.kept
        if is_free and all(tolerates(reader, node) for reader in readers[node]):
            tolerant.add(node)
            is_part = any(reader.op == "concat" and reader in large for reader in readers[node])
            if node.dtype == FLOAT32 and node.op != "moments" and (is_part or hint(node.size) >= _FEWEST_ELEMENTS):
                large.add(node)
    return large - reached_from(shifts, graph)
