"""Rewrites into what the GPU's kernels do best."""

import functools

from ggml_py.plan.costs import multiply_adds
from ggml_py.plan.gpu.attention import Blocks, choose_blocks
from ggml_py.plan.gpu.kernel import Limits
from ggml_py.plan.gpu.tilings import MOST_THIN_ROWS, arithmetic_for
from ggml_py.plan.patterns import unfused_attention
from ggml_py.plan.rewriting import Rule
from ggml_py.plan.target import Arithmetic
from ggml_py.trace.node import Node

_LARGEST_HEAD = 128  # its queries and sums live in registers


def flash_blocks(node: Node, arithmetic: Arithmetic, limits: Limits) -> Blocks | None:
    """None if separate products would serve this attention better."""
    q, _, v, *_ = node.inputs
    arithmetic = arithmetic_for(arithmetic, limits, multiply_adds(node))
    if arithmetic == "plain" or q.shape[-2] <= MOST_THIN_ROWS or max(q.shape[-1], v.shape[-1]) > _LARGEST_HEAD:
        return None
    return choose_blocks(arithmetic, limits, int(q.shape[-1]), int(v.shape[-1]))


def _attention(arithmetic: Arithmetic, limits: Limits, node: Node) -> Node | None:
    return unfused_attention(node) if node.op == "attention" and not flash_blocks(node, arithmetic, limits) else None


def rules_for(arithmetic: Arithmetic, limits: Limits) -> list[Rule]:
    return [functools.partial(_attention, arithmetic, limits)]
