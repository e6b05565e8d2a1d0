"""Which results may be written over the arguments that they update.

Such a result is a chain of `update_slice`s, and nothing else reads the argument or a link of the chain. Nothing then
depends on the elements that get replaced, so a run that stops halfway can be repeated on the same memory, in any mode.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from ggml_py.compiler.placement import Placement
from ggml_py.ir.node import Node, Result


def updates_in_place(
    nodes: Sequence[Node],
    results: Sequence[Result],
    outputs: Sequence[Node],
    frozen: Collection[Node],
    placement: Placement,
) -> dict[Node, list[Node]]:
    """For each such result its chain, from the argument on. `outputs` are the results' nodes after the passes."""
    if all(result.overwrites is None for result in results):
        return {}
    uses = Counter([*outputs, *frozen, *(source for node in nodes for source in node.inputs)])
    chains = {}
    for result, output in zip(results, outputs):
        chain = [output]
        while chain[0].op == "update_slice" and chain[0] in placement.on_device:
            chain.insert(0, chain[0].inputs[0])
        starts_right = len(chain) > 1 and chain[0].op == "input" and chain[0].attrs["position"] == result.overwrites
        if starts_right and outputs.count(output) == 1 and all(uses[link] == 1 for link in chain[:-1]):
            chains[output] = chain
    return chains
