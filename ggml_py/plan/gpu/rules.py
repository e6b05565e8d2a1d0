"""Rewrites into what the GPU's kernels do best."""

from ggml_py.plan.patterns import unfused_attention
from ggml_py.trace.node import Node


def attention(node: Node) -> Node | None:
    return unfused_attention(node) if node.op == "attention" else None


RULES = (attention,)
