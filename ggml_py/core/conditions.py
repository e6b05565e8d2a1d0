"""Conditions on a node's sizes and settings. Each yields what is wrong with the node, if anything."""

from collections.abc import Callable, Iterator

from ggml_py.core.enums import Hint, Op, RopeMode, ScaleFlag, Type
from ggml_py.core.graph_node import GraphNode
from ggml_py.core.layouts import dense
from ggml_py.core.quantize import ACTIVATION_BLOCKS, QUANTIZED_TYPES
from ggml_py.raw import lib

Reasons = Iterator[str]
Condition = Callable[[GraphNode], Reasons]

_FLOATS = (Type.F32, Type.F16, Type.BF16)


def operands_alike(node: GraphNode) -> Reasons:
    a, b = node.operands
    if (a.ne, a.type) != (b.ne, b.type):
        yield "the operands must have the same type and sizes"


def binary(node: GraphNode) -> Reasons:
    a, b = node.operands
    if a.type in _FLOATS:
        if b.type not in (a.type, Type.F32) or node.type not in (a.type, b.type):
            yield "the second operand must have the first's type or F32, and the result one of theirs"
    elif b.type != Type.F32 or a.ne != b.ne or not _can_encode(node.type):
        yield "a quantised tensor can only be added to F32 of the same sizes, giving F32 or a type ggml can write"


def _can_encode(kind: Type) -> bool:
    """Whether ggml's CPU kernels can round floats to this type."""
    return kind not in (Type.I32, *ACTIVATION_BLOCKS) and bool(lib.ggml_get_type_traits_cpu(kind).from_float)


def copy(node: GraphNode) -> Reasons:
    source, target = node.sources[0].type, node.type
    if {source, target} & QUANTIZED_TYPES and not (dense(node) and dense(node.sources[0])):
        yield "quantised tensors are copied only when contiguous"
    converts = (
        {source, target} == {Type.F32, Type.I32}
        or (source in _FLOATS and _can_encode(target))
        or (target == Type.F32 and bool(lib.ggml_get_type_traits(source).to_float))
    )
    if source != target and not converts:
        yield f"ggml cannot convert {source.name} to {target.name}"


def set_rows(node: GraphNode) -> Reasons:
    if not _can_encode(node.type):
        yield f"ggml cannot write rows of {node.type.name}"


def product(node: GraphNode) -> Reasons:
    width, height, *_ = node.sources[0].ne
    if node.params[1] == Hint.SRC0_IS_HADAMARD and (width != height or width & (width - 1)):
        yield "a Hadamard matrix is square, with a power of two as its side"


def epsilon(node: GraphNode) -> Reasons:
    if not node.float_param(0) >= 0:
        yield "eps must not be negative"


def even_groups(node: GraphNode) -> Reasons:
    if node.ne[2] % node.params[0]:
        yield f"{node.params[0]} groups do not divide {node.ne[2]} channels"


def gated(node: GraphNode) -> Reasons:
    if node.sources[1] is None and node.sources[0].ne[0] % 2:
        yield "rows of odd length cannot be split into value and gate"


def vector(node: GraphNode) -> Reasons:
    if node.sources[0].size != node.sources[0].ne[0]:
        yield "the operand must be a vector"


def arange(node: GraphNode) -> Reasons:
    if not node.float_param(2) > 0:
        yield "the step must be positive"


def add_id(node: GraphNode) -> Reasons:
    _, b, ids = node.operands
    if (node.ne[3], *b.ne[2:], *ids.ne[2:]) != (1,) * 5:
        yield "a has at most three dimensions, and b and ids at most two"


def row_per_index(node: GraphNode) -> Reasons:
    rows, indices = node.operands
    if rows.ne[1] != indices.ne[0]:
        yield "there must be one index for each row"


def window_inside(node: GraphNode) -> Reasons:
    """For `acc` and `set`, which place their second operand at byte strides and an offset."""
    a, b = node.operands
    *strides, offset = node.params[:4]
    last = offset + sum((size - 1) * step for size, step in zip(b.ne, (4, *strides)))
    if a.type != b.type:
        yield "the operands must have the same type"
    if any(step < 0 or step % 4 for step in (*strides, offset)) or last >= 4 * a.size:
        yield f"strides {strides} from offset {offset} do not land on the first operand's elements"


def window_nested(node: GraphNode) -> Reasons:
    strides = (4, *node.params[:3])
    if any(step * size > outer for size, step, outer in zip(node.sources[1].ne, strides, strides[1:])):
        yield "each stride must span the axes inside it"


def rope(node: GraphNode) -> Reasons:
    width, factors = node.ne[0], node.sources[2]
    _, rotated, mode, *_, offset = params = node.params
    if width % 2 or rotated % 2 or offset % 2 or not 0 < rotated <= width - offset:
        yield f"cannot rotate pairs in {rotated} elements from {offset}, in rows of {width}"
    if mode & RopeMode.MROPE and not (any(params[11:14]) and sum(params[11:15]) <= width):
        yield "this mode needs rope_multi, with sections that fit in a row"
    if mode == RopeMode.VISION and (2 * rotated != width or (factors is not None and factors.ne[0] < rotated)):
        yield "vision mode needs n_dims to be half a row, and a frequency factor for each"


def unfolded_type(node: GraphNode) -> Reasons:
    if node.type not in (Type.F16, node.sources[1].type):
        yield "the result must be F16, or of the data's type"


def unfold_3d(node: GraphNode) -> Reasons:
    yield from unfolded_type(node)
    if any(operand.ne[3] % node.params[9] for operand in node.operands):
        yield f"{node.params[9]} channels do not divide the operands' last axes"


def _positions(side: int, kernel: int, stride: int, pad: int, dilation: int = 1) -> int:
    return (side + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1


def fold(node: GraphNode) -> Reasons:
    gradient, kernel = node.operands
    s0, s1, p0, p1, d0, d1, is_2d, *_ = node.params
    width = _positions(node.ne[0], kernel.ne[0], s0, p0, d0)
    if is_2d:
        height = _positions(node.ne[1], kernel.ne[1], s1, p1, d1)
        expected = (kernel.ne[0] * kernel.ne[1] * node.ne[2], width, height, node.ne[3])
    else:
        expected = (kernel.ne[0] * node.ne[1], width, node.ne[2], 1)
    if gradient.ne != expected or (not is_2d and node.ne[3] != 1):
        yield f"the gradient must have im2col's sizes, {list(expected)}"


def unpool(node: GraphNode) -> Reasons:
    _, k0, k1, s0, s1, p0, p1, *_ = node.params
    expected = (_positions(node.ne[0], k0, s0, p0), _positions(node.ne[1], k1, s1, p1), *node.ne[2:])
    if node.sources[0].ne != expected:
        yield f"the gradient must have the pooled sizes, {list(expected)}"


def pad(node: GraphNode) -> Reasons:
    if node.params[8] and any(before > size for before, size in zip(node.params[::2], node.sources[0].ne)):
        yield "circular padding cannot be wider than the tensor"


def scale_mode(node: GraphNode) -> Reasons:
    if node.params[0] & ~(0xFF | ScaleFlag.ALIGN_CORNERS | ScaleFlag.ANTIALIAS):
        yield f"{node.params[0]:#x} is not a gg.ScaleMode with gg.ScaleFlags"


def windows(node: GraphNode) -> Reasons:
    side = node.params[0]
    expected = (node.ne[0], side, side, -(-node.ne[1] // side) * -(-node.ne[2] // side))
    if node.sources[0].ne != expected:
        yield f"the windows must have sizes {list(expected)}"


def attention(node: GraphNode) -> Reasons:
    q, k, v, mask, _, rows, *_ = node.sources
    if k.ne[1] != v.ne[1] or q.ne[2] % v.ne[2]:
        yield "there must be a value for each key, in a number of heads that divides the queries'"
    if mask is not None and (mask.ne[0] != (k.ne[1] if rows is None else rows.ne[0]) or mask.ne[1] < q.ne[1]):
        yield "the mask needs a column for each key and a row for each query"


def keys_not_f32(node: GraphNode) -> Reasons:
    if node.sources[1].type == Type.F32:
        yield "it would round the F32 keys to F16; cast them if that is good enough"


def recurrence(node: GraphNode) -> Reasons:
    first, *others, state = node.operands
    width, heads, tokens, _ = first.ne
    if tokens % state.ne[1] or any(operand.ne[3] != 1 for operand in node.operands):
        yield "the tokens must divide evenly among the sequences, along the third axis"
    if node.op == Op.RWKV_WKV6 and others[2].size != width * heads:
        yield "tf needs one value for each channel"
    if node.op == Op.RWKV_WKV7 and width % 64:
        yield "the head size must be a multiple of 64"


def heads_of_64(node: GraphNode) -> Reasons:
    if node.sources[0].ne[0] != 64:
        yield "the head size must be 64"


def scan(node: GraphNode) -> Reasons:
    if node.sources[1].ne[1] % node.sources[4].ne[1]:
        yield "the groups of B and C must divide the heads"


def delta_net(node: GraphNode) -> Reasons:
    q, k, v, gate, beta, *_ = node.sources
    width, heads, tokens, sequences = v.ne
    if q.ne != k.ne or (q.ne[0], q.ne[2]) != (width, tokens) or heads % q.ne[1] or sequences % q.ne[3]:
        yield "q and k must be alike, and match v except in having fewer heads"
    if not gate.ne[1:] == beta.ne[1:] == v.ne[1:]:
        yield "g and beta must have v's heads, tokens and sequences"
