"""Rewrites into what the GPU's kernels do best."""

import functools
from collections import defaultdict
from collections.abc import Sequence

from ggml_py.backends.vulkan import thin_attention
from ggml_py.backends.vulkan.arithmetic import Arithmetic
from ggml_py.backends.vulkan.attention_tilings import LARGEST_SPLIT_WEIGHT, AttentionTiling, matrix_tilings
from ggml_py.backends.vulkan.coarse_weights import coarse_in_float16
from ggml_py.backends.vulkan.image_passes import group_norms, nested_concats
from ggml_py.backends.vulkan.kernel import Limits
from ggml_py.backends.vulkan.plain_attention import PlainTiling, plain_tilings
from ggml_py.backends.vulkan.prologues import is_one_pixel
from ggml_py.backends.vulkan.storage import FLOAT16
from ggml_py.backends.vulkan.stored_weights import rows_of
from ggml_py.backends.vulkan.tilings import MOST_THIN_ROWS, SMALLEST_SPLIT_WORK, arithmetic_for
from ggml_py.compiler.costs import multiply_adds
from ggml_py.compiler.expansions import in_query_blocks, masked_attention, unfused_attention
from ggml_py.compiler.passes import Pass
from ggml_py.compiler.precision import ATTENTIONS
from ggml_py.compiler.rewriting import Rule, either_order, rewrite
from ggml_py.compiler.simplify import unwidened
from ggml_py.ir import ops
from ggml_py.ir.node import Node, emit
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.reference import is_float
from ggml_py.ir.sizes import Dim, divides, hint, product, same

_MOST_JOINED, _SMALL_RESULT = 4, 1 << 18  # more would keep results alive long before they are read, unless small
_LONG_ROW, _FEW_ROWS = 1 << 13, 1 << 9
_REARRANGING = ("reshape", "transpose")
_LARGEST_FUSED_HEAD = 160
_MOST_THIN_QUERIES = 16  # under a causal mask, on a GPU without matrix units


def flash_tilings(node: Node, arithmetic: Arithmetic, limits: Limits) -> list[AttentionTiling | PlainTiling]:
    """The best first. There are none if thin attention or separate matmuls would serve better."""
    (q, _, v, *_), work, is_causal = node.inputs, multiply_adds(node), node.op == "causal_attention"
    arithmetic = arithmetic_for(arithmetic, limits, work)
    if q.shape[-2] <= MOST_THIN_ROWS or (arithmetic == "plain" and work < SMALLEST_SPLIT_WORK):
        return []
    # Separate matmuls are quicker with large heads, but a causal mask would have to be written out.
    largest = 16 if limits.is_software else thin_attention.LARGEST_HEAD if is_causal else _LARGEST_FUSED_HEAD
    magnifies = arithmetic == "split" and abs(node.attrs["scale"]) > 1  # what tiny queries and keys lose
    rows = hint(product(node.shape[:-1]))
    suits_matrices = arithmetic != "plain" and not magnifies and max(q.shape[-1], v.shape[-1]) <= largest
    if suits_matrices and (tilings := matrix_tilings(arithmetic, limits, int(q.shape[-1]), int(v.shape[-1]), rows)):
        return [*tilings, *plain_tilings(limits, int(v.shape[-1]))]
    has_better = q.shape[-2] <= _MOST_THIN_QUERIES if is_causal else arithmetic != "plain"
    return [] if has_better else [*plain_tilings(limits, int(v.shape[-1]))]


def can_watch(node: Node, limits: Limits) -> bool:
    """Whether its kernel can report a large operand, or large scores."""
    if node.op != "attention":
        return node.op == "sigmoid"
    # Beside wide attention, one that has no split kernel would be taken apart.
    if len(node.inputs) > 3 or not flash_tilings(node, "split", limits):
        return False
    return any(isinstance(each, AttentionTiling) for each in flash_tilings(node, "half", limits))


def has_float16_keys(node: Node) -> bool:
    """Attention in a model that computes in float16."""
    return node.op in ATTENTIONS and node.inputs[1].dtype == node.inputs[2].dtype == FLOAT16


def _attention(arithmetic: Arithmetic, limits: Limits, node: Node) -> Node | None:
    """Its kernels read 16-bit operands as they are. Where none of them serves, it is taken apart."""
    if node.op not in ATTENTIONS:
        return None
    direct = ops.with_inputs(node, [*map(unwidened, node.inputs[:3]), *node.inputs[3:]])
    if flash_tilings(direct, "half" if arithmetic != "plain" and has_float16_keys(direct) else arithmetic, limits):
        return direct
    q, _, v, *_ = node.inputs
    is_thin = q.shape[-2] <= MOST_THIN_ROWS or node.op == "causal_attention"
    if is_thin and max(q.shape[-1], v.shape[-1]) <= thin_attention.LARGEST_HEAD:
        return direct
    if node.op == "attention":
        return in_query_blocks(node, functools.partial(_unfused, arithmetic, limits))
    return rewrite([masked_attention(node)], [functools.partial(_attention, arithmetic, limits)], node.inputs)[0]


def _unfused(arithmetic: Arithmetic, limits: Limits, node: Node) -> Node:
    """On matrix units the weights use all of float16's range, or many sums over long rows would need repair."""
    work = node.size * node.inputs[1].shape[-2]
    is_on_matrices = node.shape[-2] > MOST_THIN_ROWS and arithmetic_for(arithmetic, limits, work) == "split"
    return unfused_attention(node, LARGEST_SPLIT_WEIGHT if is_on_matrices else 1)


def round_before_moving(node: Node) -> Node | None:
    """A cast to 16 bits then joins the kernel before it. Moves that it stood between, as of heads, may cancel."""
    if node.op == "cast" and node.dtype.itemsize == 2 and is_float(node.dtype) and node.inputs[0].op in _REARRANGING:
        move = node.inputs[0]
        cast = emit("cast", move.inputs, move.inputs[0].shape, node.dtype, **node.attrs)
        return _rearranged(round_before_moving(cast) or cast, move)
    return _rearranged(node.inputs[0], node) if node.op in _REARRANGING and node.inputs[0].op == node.op else None


def _rearranged(x: Node, like: Node) -> Node:
    return ops.reshape(x, like.shape) if like.op == "reshape" else ops.transpose(x, like.attrs["axes"])


def short_rotary_operands(node: Node) -> Node | None:
    """The kernel reads 16-bit ones as they are."""
    return ops.with_inputs(node, list(map(unwidened, node.inputs))) if node.op == "rotary" else None


def whole_channel_vectors(node: Node) -> Node | None:
    """An image's three channels become four, which a convolution loads as one."""
    if node.op != "conv" or node.attrs["groups"] > 1 or node.inputs[1].shape[0] < 4:
        return None
    channels = node.inputs[1].shape[1]
    if channels < 3 or channels % 4 == 0 or is_one_pixel(node):
        return None
    pads = ((0, 0), (0, -channels % 4), *[(0, 0)] * (node.ndim - 2))
    x, w = (ops.pad(each, ops.scalar(0, node.dtype), pads) for each in node.inputs)
    return ops.conv(x, w, **node.attrs)


def reduction_in_two_steps(node: Node) -> Node | None:
    """Few long rows would occupy few cores, so reduce stretches of them first."""
    if node.op != "reduce" or node.attrs["kind"].startswith("arg"):
        return None
    (x,), kind = node.inputs, node.attrs["kind"]
    outer, *inner = [axis for axis in node.attrs["axes"] if not same(x.shape[axis], 1)]
    if product(x.shape[axis] for axis in (outer, *inner)) < _LONG_ROW or node.size > _FEW_ROWS:
        return None
    if not inner:
        stretches = next((n for n in range(256, 15, -1) if divides(n, x.shape[outer])), None)
        if not stretches:
            return None
        x, inner = (
            ops.reshape(x, (*x.shape[:outer], stretches, x.shape[outer] // stretches, *x.shape[outer + 1 :])),
            [outer + 1],
        )
    return ops.reshape(ops.reduce(ops.reduce(x, kind, tuple(inner)), kind, (outer,)), node.shape)


def _weights_of(node: Node) -> Node | None:
    return node.inputs[1] if node.op == "matmul" and node.inputs[1].is_constant and node.inputs[1].ndim == 2 else None


def _are_worth_joining(family: list[Node]) -> bool:
    are_small = all(hint(each.size) <= _SMALL_RESULT for each in family)
    return 3 <= len(family) <= (ops.MOST_PARTS if are_small else _MOST_JOINED)


def joined_projections(nodes: Sequence[Node]) -> Rule:
    """Three or more matmuls of one input with weights, such as Q, K and V, become one. So do their biases."""
    readers, siblings = defaultdict(list), defaultdict(list)
    for node in nodes:
        for source in node.inputs:
            readers[source].append(node)
        if _weights_of(node) and node.dtype == FLOAT32 and rows_of(node).op != "dequantize":
            siblings[node.inputs[0]].append(node)
    members: dict[tuple[Node, Node | None], tuple[Node, Node, Dim]] = {}
    for family in filter(_are_worth_joining, siblings.values()):
        biases = [
            next(
                (
                    bias
                    for reader in readers[node]
                    for _, bias in either_order(reader, "add")
                    if bias.is_constant and bias.shape == node.shape[-1:] and len(readers[node]) == 1
                ),
                None,
            )
            for node in family
        ]
        weights = ops.concat([node.inputs[1] for node in family], 1)
        joined = ops.concat(
            [bias or ops.broadcast(ops.scalar(0, FLOAT32), node.shape[-1:]) for node, bias in zip(family, biases)], 0
        )
        for at, (node, bias) in enumerate(zip(family, biases)):
            members[node.inputs[1], bias] = (weights, joined, sum(each.shape[-1] for each in family[:at]))

    def rule(node: Node) -> Node | None:
        for matmul, bias in [(node, None), *either_order(node, "add")]:
            if (own := _weights_of(matmul)) and (own, bias) in members and len(readers[own]) == 1:
                weights, joined, start = members[own, bias]
                whole = ops.elementwise("add", ops.matmul(matmul.inputs[0], weights), joined)
                return ops.slice_axis(whole, node.ndim - 1, start, node.shape[-1])
        return None

    return rule


OPTIONAL = (
    "round_before_moving",
    "short_rotary_operands",
    "coarse_in_float16",
    "whole_channel_vectors",
    "reduction_in_two_steps",
    "group_norms",
    "nested_concats",
    "joined_projections",
)


def passes_for(nodes: Sequence[Node], arithmetic: Arithmetic, limits: Limits) -> list[Pass]:
    has_fast_float16 = arithmetic != "plain" and limits.splits
    return [
        Pass("round_before_moving", round_before_moving),
        Pass("attention_kernel", functools.partial(_attention, arithmetic, limits)),
        Pass("short_rotary_operands", short_rotary_operands),
        Pass("coarse_in_float16", coarse_in_float16 if has_fast_float16 else lambda _: None),
        Pass("whole_channel_vectors", whole_channel_vectors),
        Pass("reduction_in_two_steps", reduction_in_two_steps),
        Pass("group_norms", group_norms()),
        Pass("nested_concats", nested_concats()),
        Pass("joined_projections", joined_projections(nodes)),
    ]
