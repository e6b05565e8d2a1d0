"""What a shader can take in: any tree of elementwise nodes, after one of these roots or by itself."""

from ggml_py.backends.vulkan.stored_weights import are_twins
from ggml_py.compiler.fusion import FusionRules, Operation
from ggml_py.compiler.rewriting import scalar_value
from ggml_py.ir import ops
from ggml_py.ir.node import Node
from ggml_py.ir.primitives import ELEMENTWISE

ROOTS = {
    "matmul",
    "expert_matmul",
    "conv",
    "attention",
    "causal_attention",
    "rotary",
    "pool",
    "reduce",
    "softmax",
    "normalize",
    "take",
    "pad",
    "iota",
}
MAX_LOADS = 5  # each takes registers, and room in the kernel's row of the table
MAX_OPERATIONS = 48


def _is_built_in(source: Node, reader: Node) -> bool:
    """A single number is written into the kernel. Not so a zero in arithmetic: drivers fold x·0 and x/0 wrongly."""
    number = scalar_value(source)
    return number is not None and (number != 0 or reader.op in ("maximum", "minimum", "where", *ops.COMPARISONS))


def _room_after(node: Node) -> int:
    return MAX_OPERATIONS if node.op in ROOTS else 0


def _operations_ending_at(node: Node) -> list[Operation]:
    if node.op not in ELEMENTWISE:
        return []
    return [Operation((node,), tuple(source for source in node.inputs if not _is_built_in(source, node)))]


FUSION_RULES = FusionRules(_room_after, _operations_ending_at, MAX_OPERATIONS, MAX_LOADS, are_twins, overlaps=True)
