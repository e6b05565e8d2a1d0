"""What each operator's kernels assume, beyond what ggml checks when it builds the node.

They read and write out of bounds, or give wrong answers, when an assumption is broken.
"""

from collections.abc import Callable, Set
from dataclasses import dataclass

from ggml_py.core import conditions as when
from ggml_py.core.enums import Op, Type, UnaryOp
from ggml_py.core.graph_node import GraphNode
from ggml_py.core.layouts import Layout, block_of, dense, rows, strided, vector_rows
from ggml_py.core.quantize import ACTIVATION_BLOCKS, QUANTIZED_TYPES
from ggml_py.errors import InvalidArgument, Unsupported

F32 = frozenset({Type.F32})
F16 = frozenset({Type.F16})
I32 = frozenset({Type.I32})
F32_F16 = F32 | F16
FLOAT = F32_F16 | {Type.BF16}
WEIGHT = FLOAT | (QUANTIZED_TYPES - ACTIVATION_BLOCKS.keys()) | {Type.F8_E4M3}
ANY = frozenset(Type)


@dataclass(frozen=True)
class Indices:
    """A source that selects from another tensor."""

    slot: int
    limit: Callable[[GraphNode], int]
    lowest: int = 0


@dataclass(frozen=True)
class Rule:
    types: tuple[Set[Type], ...] = (F32,)
    """For each source. The last entry goes for all further ones."""
    layout: Layout = dense
    condition: when.Condition | None = None
    gpu_condition: when.Condition | None = None
    indices: tuple[Indices, ...] = ()


_ELEMENTWISE = Rule((FLOAT,), rows)
_DENSE_FLOAT = Rule((FLOAT,))
_BINARY = Rule((FLOAT,), rows, when.binary)
_COPY = Rule((ANY,), strided, when.copy)
_PAIR = Rule((F32_F16,), condition=when.operands_alike)
_CONVOLUTION = Rule((F32_F16, F32))
_ROPE = Rule((FLOAT, I32, F32), condition=when.rope)
_RECURRENCE = Rule(condition=when.recurrence, gpu_condition=when.heads_of_64)

# An operator that is not listed takes dense F32 operands.
RULES = {
    Op.ADD: Rule((WEIGHT, FLOAT), rows, when.binary),
    Op.SUB: _BINARY,
    Op.MUL: _BINARY,
    Op.DIV: _BINARY,
    Op.DUP: _COPY,
    Op.CONT: _COPY,
    Op.CPY: _COPY,
    **dict.fromkeys((Op.SQR, Op.SQRT, Op.LOG, Op.SIN, Op.COS, Op.UNARY, Op.SCALE), _ELEMENTWISE),
    **dict.fromkeys((Op.SUM, Op.CLAMP, Op.LEAKY_RELU, Op.DIAG, Op.TRI, Op.FILL, Op.COL2IM_1D), _DENSE_FLOAT),
    **dict.fromkeys((Op.NORM, Op.L2_NORM), Rule(condition=when.epsilon)),
    **dict.fromkeys((Op.SILU_BACK, Op.SIGMOID_BACK), _PAIR),
    **dict.fromkeys((Op.CONV_2D, Op.CONV_3D, Op.CONV_TRANSPOSE_1D, Op.CONV_TRANSPOSE_2D), _CONVOLUTION),
    **dict.fromkeys((Op.POOL_1D, Op.POOL_2D), Rule((F32_F16,))),
    **dict.fromkeys((Op.RWKV_WKV6, Op.GATED_LINEAR_ATTN, Op.RWKV_WKV7), _RECURRENCE),
    Op.ROPE: _ROPE,
    Op.ROPE_BACK: _ROPE,
    Op.ACC: Rule(condition=when.window_inside, gpu_condition=when.window_nested),
    Op.SET: Rule((F32 | I32,), condition=when.window_inside, gpu_condition=when.window_nested),
    Op.ADD_ID: Rule((F32, F32, I32), condition=when.add_id, indices=(Indices(2, lambda n: n.sources[1].ne[1], -1),)),
    Op.ARANGE: Rule(condition=when.arange),
    Op.CONCAT: Rule((ANY,)),
    Op.CONV_2D_DW: _CONVOLUTION,
    Op.COUNT_EQUAL: Rule((I32,)),
    Op.CUSTOM: Rule((ANY,), strided),
    Op.FLASH_ATTN_EXT: Rule(
        (F32, WEIGHT, WEIGHT, F16, F32, I32, F32, I32),
        vector_rows,
        when.attention,
        indices=(Indices(5, lambda n: n.sources[1].ne[1], -(2**31)), Indices(7, lambda n: n.sources[6].ne[0])),
    ),
    Op.GATED_DELTA_NET: Rule(
        (F32,) * 9 + (I32,), condition=when.delta_net, indices=(Indices(9, lambda n: n.sources[6].ne[2] + 1),)
    ),
    Op.GET_REL_POS: Rule((F16,)),
    Op.GET_ROWS: Rule((WEIGHT | I32, I32), rows, indices=(Indices(1, lambda n: n.sources[0].ne[1]),)),
    Op.GET_ROWS_BACK: Rule((F32_F16, I32), condition=when.row_per_index, indices=(Indices(1, lambda n: n.ne[1]),)),
    Op.GLU: Rule((FLOAT,), condition=when.gated),
    Op.GROUP_NORM: Rule(condition=when.even_groups),
    Op.IM2COL: Rule((ANY, F32_F16), condition=when.unfolded_type),
    Op.IM2COL_3D: Rule((ANY, F32), condition=when.unfold_3d),
    Op.IM2COL_BACK: Rule((F32, F32_F16), condition=when.fold),
    Op.LIGHTNING_INDEXER: Rule((F32, WEIGHT, F32, F16), gpu_condition=when.keys_not_f32),
    Op.MUL_MAT: Rule((WEIGHT, FLOAT), vector_rows, when.product),
    Op.MUL_MAT_ID: Rule((WEIGHT, F32, I32), indices=(Indices(2, lambda n: n.sources[0].ne[2], -1),)),
    Op.OUT_PROD: Rule(((WEIGHT - FLOAT) | F32_F16, F32)),
    Op.PAD: Rule(condition=when.pad),
    Op.POOL_2D_BACK: Rule(condition=when.unpool),
    Op.REPEAT: Rule((FLOAT | I32 | {Type.I16},)),
    Op.RMS_NORM: Rule((F32 | {Type.BF16},), condition=when.epsilon),
    Op.RMS_NORM_BACK: Rule(condition=when.operands_alike),
    Op.SET_ROWS: Rule((FLOAT, I32 | {Type.I64}, WEIGHT), rows, when.set_rows, indices=(Indices(1, lambda n: n.ne[1]),)),
    Op.SLEEP: Rule((ANY,)),
    Op.SOFT_MAX: Rule((F32, F32_F16, F32)),
    Op.SOFT_MAX_BACK: Rule(condition=when.operands_alike),
    Op.SSM_SCAN: Rule((F32,) * 6 + (I32,), condition=when.scan, indices=(Indices(6, lambda n: n.sources[0].ne[3]),)),
    Op.TIMESTEP_EMBEDDING: Rule(condition=when.vector),
    Op.TOP_K_MASK: Rule((F32_F16, I32, F32, I32)),
    Op.UPSCALE: Rule(condition=when.scale_mode),
    Op.WIN_UNPART: Rule(condition=when.windows),
}
_DEFAULT = Rule()


def rule_for(node: GraphNode) -> Rule:
    if node.op == Op.UNARY and node.params[0] == UnaryOp.XIELU:
        return _DENSE_FLOAT
    return RULES.get(node.op, _DEFAULT)


def _names(types: Set[Type]) -> str:
    names = [kind.name for kind in sorted(types - QUANTIZED_TYPES)]
    return " or ".join(names + ["a quantised weight type"] * bool(types & QUANTIZED_TYPES))


def check(node: GraphNode) -> None:
    """Raise unless some device could compute the node safely."""
    if not node.size:
        return
    if node.base is not None:
        elements, size = block_of(node.type)
        cut = elements > 1 and (node.nb[0] != size or node.ne[0] % elements)
        if cut or any(step % size for step in (*node.nb, node.snapshot.view_offs)):
            raise InvalidArgument(f"{node}: the view cuts across {node.type.name} {'blocks' if cut else 'elements'}")
    if not node.computes:
        return
    rule = rule_for(node)
    for slot, source in enumerate(node.sources):
        if source is None:
            continue
        if source.type not in (types := rule.types[min(slot, len(rule.types) - 1)]):
            raise Unsupported(f"{node}: operand {slot} must be {_names(types)}")
        if not source.size and node.op not in (Op.CONCAT, Op.CUSTOM):
            raise Unsupported(f"{node}: ggml cannot compute values from an empty operand")
    if node.base is not None and not rule.layout(node):
        raise Unsupported(f"{node}: cannot write in place to a view with strides {list(node.nb)}")
    if rule.condition and (reason := next(rule.condition(node), None)):
        raise InvalidArgument(f"{node}: {reason}")
