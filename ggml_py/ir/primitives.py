"""One record for each primitive. Its shape rule is its constructor in `ops`, and its kernels are in the back ends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ggml_py.errors import BAD_VALUES, blamed
from ggml_py.ir import reference
from ggml_py.ir.sizes import Dim, Shape, product

Kind = Literal[
    "source",  # it has no operands
    "movement",  # it only changes a view
    "copy",  # it takes its elements from its operands
    "elementwise",
    "compute",
    "host",  # no device runs it
]


@dataclass(frozen=True, slots=True)
class Primitive:
    kind: Kind
    reference: Callable[..., np.ndarray] | None = None  # in numpy, from the operands and the attributes
    multiply_adds: Callable[..., Dim] | None = None  # from the result's shape and the operands'
    compares: bool = False  # so its result is boolean
    folds_on_sizes: bool = False  # shape arithmetic uses it, and its reference runs on arrays of `Size` objects too


def _matmul_cost(result: Shape, a: Shape, b: Shape) -> Dim:
    return product(result) * a[-1]


def _conv_cost(result: Shape, x: Shape, w: Shape) -> Dim:
    return product(result) * product(w[1:])


def _attention_cost(result: Shape, q: Shape, k: Shape, *_: Shape) -> Dim:
    return 2 * product(result) * k[-2]


def _linear_attention_cost(result: Shape, q: Shape, k: Shape, v: Shape, *_: Shape) -> Dim:
    return (product(q) + 2 * product(k)) * v[-1]


def _expert_matmul_cost(result: Shape, x: Shape, *_: Shape) -> Dim:
    return product(result) * x[-1]


def _scan(*inputs: np.ndarray, xs: int, nodes: Any, after: tuple[int, ...], ys: Any) -> np.ndarray:
    """An array of one object: the list of its results."""
    carry, wholes, invariants = inputs[: len(after)], inputs[len(after) :][:xs], inputs[len(after) + xs :]
    calls = [(REFERENCES[op], sources, dict(attrs), dtype, origin) for op, sources, _, dtype, attrs, origin in nodes]
    stacks = [np.empty((len(wholes[0]), *shape), dtype) for _, shape, dtype in ys]
    for at in range(len(wholes[0])):
        values = [*carry, *[x[at, ...] for x in wholes], *invariants]
        for function, sources, attrs, dtype, origin in calls:
            try:
                values.append(np.asarray(function(*[values[source] for source in sources], **attrs), dtype))
            except BAD_VALUES as error:
                raise blamed(origin, error) from error
        for stack, (value, _, _) in zip(stacks, ys):
            stack[at, ...] = values[value]
        carry = tuple([values[value] for value in after])
    held = np.empty((), object)
    held[()] = [*carry, *stacks]
    return held


_UFUNCS = (
    "sign", "floor", "ceil", "trunc", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "asin", "acos",
    "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "divide", "bitwise_and", "bitwise_or",
    "bitwise_xor", "bitwise_invert", "bitwise_left_shift", "bitwise_right_shift",
)  # fmt: skip

PRIMITIVES: dict[str, Primitive] = {
    "input": Primitive("source"),
    "row": Primitive("source"),  # what a scan's step is given
    "constant": Primitive("source", lambda *, rebuild: rebuild()),  # for one whose value was freed
    "sizes": Primitive("source", lambda *, sizes, shape: np.array(sizes, np.int64).reshape(shape)),
    "iota": Primitive("source", lambda *, size: np.arange(size)),

    "reshape": Primitive("movement", lambda x, *, shape: x.reshape(shape), folds_on_sizes=True),
    "transpose": Primitive("movement", lambda x, *, axes: x.transpose(axes), folds_on_sizes=True),
    "broadcast": Primitive("movement", lambda x, *, shape: np.broadcast_to(x, shape), folds_on_sizes=True),
    "slice": Primitive("movement", reference.slice_, folds_on_sizes=True),

    "concat": Primitive("copy", lambda *parts, axis, **_marks: np.concatenate(parts, axis), folds_on_sizes=True),
    "take": Primitive("copy", lambda x, indices, *, axis: np.take(x, indices, axis), folds_on_sizes=True),
    "pad": Primitive("copy", reference.pad),
    "scatter": Primitive("copy", reference.scatter),
    "update_slice": Primitive("copy", reference.update_slice),

    **{name: Primitive("elementwise", getattr(np, name)) for name in _UFUNCS},
    "abs": Primitive("elementwise", np.abs, folds_on_sizes=True),
    "negative": Primitive("elementwise", np.negative, folds_on_sizes=True),
    "add": Primitive("elementwise", np.add, folds_on_sizes=True),
    "subtract": Primitive("elementwise", np.subtract, folds_on_sizes=True),
    "multiply": Primitive("elementwise", np.multiply, folds_on_sizes=True),
    "maximum": Primitive("elementwise", np.maximum, folds_on_sizes=True),
    "minimum": Primitive("elementwise", np.minimum, folds_on_sizes=True),
    "where": Primitive("elementwise", np.where, folds_on_sizes=True),
    "floor_divide": Primitive("elementwise", reference.floor_divide, folds_on_sizes=True),
    "truncating_divide": Primitive("elementwise", reference.truncating_divide, folds_on_sizes=True),
    "remainder": Primitive("elementwise", reference.remainder, folds_on_sizes=True),
    "equal": Primitive("elementwise", np.equal, compares=True, folds_on_sizes=True),
    "not_equal": Primitive("elementwise", np.not_equal, compares=True, folds_on_sizes=True),
    "less": Primitive("elementwise", np.less, compares=True, folds_on_sizes=True),
    "less_equal": Primitive("elementwise", np.less_equal, compares=True, folds_on_sizes=True),
    "fmod": Primitive("elementwise", reference.fmod),
    "pow": Primitive("elementwise", reference.power),
    "round": Primitive("elementwise", np.rint),
    "erf": Primitive("elementwise", reference.erf),
    "sigmoid": Primitive("elementwise", reference.sigmoid),
    "silu": Primitive("elementwise", reference.silu),
    "gelu": Primitive("elementwise", reference.gelu),
    "gelu_tanh": Primitive("elementwise", reference.gelu_tanh),
    "cast": Primitive("elementwise", lambda x, *, dtype, **_marks: x.astype(dtype)),
    "bitcast": Primitive("elementwise", lambda x, *, dtype: x.view(dtype)),
    "check_index": Primitive("elementwise", reference.check_index),

    "reduce": Primitive("compute", reference.reduce, folds_on_sizes=True),
    "cumsum": Primitive("compute", lambda x, *, axis: np.cumsum(x, axis, x.dtype)),
    "argsort": Primitive("compute", reference.argsort),
    "pool": Primitive("compute", reference.pool),
    "softmax": Primitive("compute", reference.softmax),
    "normalize": Primitive("compute", reference.normalize),
    "moments": Primitive("compute", reference.moments),  # a pass for the GPU makes it
    "matmul": Primitive("compute", np.matmul, _matmul_cost),
    "conv": Primitive("compute", reference.conv, _conv_cost),
    "attention": Primitive("compute", reference.attention, _attention_cost),
    "causal_attention": Primitive("compute", reference.causal_attention, _attention_cost),
    "linear_attention": Primitive("compute", reference.linear_attention, _linear_attention_cost),
    "expert_matmul": Primitive("compute", reference.expert_matmul, _expert_matmul_cost),
    "rotary": Primitive("compute", reference.rotary),
    "scan": Primitive("compute", _scan, lambda *_: 0),  # its cost is in its step
    "scan_result": Primitive("compute", lambda held, *, position: held.item()[position]),
    "byte_range": Primitive("compute", reference.byte_range),  # a pass for the CPU makes it
    # A pass for the CPU makes these two, of 8-bit operands, and only its kernels run them.
    "byte_matmul": Primitive("compute", None, _matmul_cost),
    "byte_conv": Primitive("compute", None, _conv_cost),
    "flash_attention": Primitive("compute", None, _attention_cost),  # likewise, of causal attention

    "dequantize": Primitive("host", reference.dequantize),  # but a matmul or a lookup reads constant bytes as they are
    "host": Primitive("host", lambda *inputs, function, sizes, **_: function(*inputs, *sizes)),
}  # fmt: skip


def of_kind(*kinds: Kind) -> frozenset[str]:
    return frozenset(name for name, primitive in PRIMITIVES.items() if primitive.kind in kinds)


ELEMENTWISE, MOVEMENT = of_kind("elementwise"), of_kind("movement")
REFERENCES = {name: primitive.reference for name, primitive in PRIMITIVES.items() if primitive.reference}
