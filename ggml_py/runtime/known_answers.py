"""Small graphs that run each family of the GPU's kernels. The primitives' references in numpy give their answers."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ggml_py.backends.vulkan.kernel import Limits
from ggml_py.compiler.modes import Mode
from ggml_py.ir import ops
from ggml_py.ir.blocks import BlockFormat
from ggml_py.ir.node import Node, constant

FLOAT16 = np.dtype(np.float16)
_EXACT, _HALF, _BYTES = 2e-5, 5e-3, 3e-2  # of the largest value
# What kernels can do without, and the limits that keep them from it.
FEATURES: dict[str, dict[str, object]] = {
    "matrices": {"matrix": None, "splits": False, "fragments": None},
    "split arithmetic": {"splits": False},
    "matrix fragments": {"fragments": None},
    "integer dot products": {"has_integer_dots": False},
}


class Case(NamedTuple):
    name: str
    graph: Callable[..., Node]
    arguments: Sequence[np.ndarray]
    tolerance: float = _EXACT
    mode: Mode = Mode.SAFE
    feature: str = ""  # which is to blame if it fails
    times: str = ""  # which of the device's speeds it shows


def has_feature(limits: Limits, feature: str) -> bool:
    return bool(feature) and limits != without(limits, feature)


def without(limits: Limits, feature: str) -> Limits:
    return limits._replace(**FEATURES[feature])  # type: ignore[arg-type]


def _numbers(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).random(shape, np.float32) * 2 - 1


def matmul_case(side: int, arithmetic: str) -> Case:
    tolerance, mode, feature = {
        "plain": (_EXACT, Mode.SAFE, ""),
        "half": (_HALF, Mode.HALF, "matrices"),
        "split": (_EXACT, Mode.FULL, "split arithmetic"),
    }[arithmetic]
    arguments = _numbers(side, 512), _numbers(512, side)
    return Case(f"matmul, {arithmetic}", ops.matmul, arguments, tolerance, mode, feature, arithmetic)


def _rounding(x: Node) -> Node:
    return ops.bitcast(ops.cast(x, FLOAT16), np.dtype(np.int16))


def _quotients(a: Node, b: Node) -> Node:
    return ops.elementwise("divide", a, b)


def _functions(x: Node) -> Node:
    for name in ("exp", "log", "sin", "tanh", "erf", "gelu"):
        x = ops.elementwise(name, x)
    return x


def _quantized(dtype: np.dtype, *, is_coarse: bool) -> Callable[[Node], Node]:
    levels = np.random.default_rng(0).integers(0, 256, (128, 128), np.uint8)
    operands = [constant(levels), constant((_numbers(128, 8) + 2).astype(FLOAT16))]

    def graph(x: Node) -> Node:
        matrix = ops.dequantize(operands, BlockFormat(4, 32), (128, 256), dtype, is_coarse=is_coarse)
        return ops.matmul(x, ops.swap_last_axes(matrix))

    return graph


def _attention(q: Node, k: Node, v: Node) -> Node:
    return ops.causal_attention(q, k, v, None, 0.5, k.shape[-2] - q.shape[-2], 0)


def _convolution(x: Node, w: Node) -> Node:
    return ops.conv(x, w, (2, 1), (1, 1), ((1, 1), (1, 1)), 1)


def _keeps_nan(x: Node) -> Node:
    clipped = ops.elementwise("maximum", x, ops.scalar(0, x.dtype))
    return ops.elementwise("not_equal", clipped, clipped)


def _timed_side(limits: Limits) -> int:
    """A case that is timed has work for every core."""
    return 128 * (1 if limits.is_software else math.isqrt(2 * limits.core_count))


def cases_for_ggml(limits: Limits) -> list[Case]:
    side, prompt = _timed_side(limits), [_numbers(4, 30, 16), _numbers(4, 40, 16), _numbers(1, 40, 16)]
    cases = [
        Case("NaN", _keeps_nan, [np.array([np.nan, -np.inf, 1], np.float32)], 0, times="submission"),
        Case("rows", ops.softmax, [_numbers(2 * side, 1024)], times="memory"),
        matmul_case(side, "plain"),
        Case("attention", _attention, prompt),
        Case("convolution", _convolution, [_numbers(2, 12, 15, 17), _numbers(40, 12, 3, 3)]),
    ]
    return [case._replace(name=f"ggml's {case.name}") for case in cases]


def cases_for(limits: Limits, *, in_full: bool) -> list[Case]:
    side = _timed_side(limits)
    quotients, divisors = np.mgrid[1:129, 1:129].astype(np.float32)
    near_limits = np.concatenate([_numbers(1000), [65519, 65520, 1e5, 3e-8, 1e-6, 2049, 2051, -7e4]], dtype=np.float32)
    head = 16 if limits.is_software else 64
    prompt, step = ([_numbers(4, rows, head), _numbers(4, 140, head), _numbers(1, 140, head)] for rows in (130, 1))
    half_rows, coarse = _quantized(FLOAT16, is_coarse=False), _quantized(ops.FLOAT32, is_coarse=True)
    cases = [
        Case("rounding to float16", _rounding, [near_limits], 0, feature="matrices", times="submission"),
        Case("exact quotients", _quotients, [quotients * divisors, divisors], 0),
        Case("rows", ops.softmax, [_numbers(2 * side, 1024)], times="memory"),
        matmul_case(side, "plain"),
        Case("attention for one query", _attention, step),
        Case("quantised matvec", half_rows, [_numbers(4, 256).astype(FLOAT16)], _HALF, Mode.FULL, "matrix fragments"),
    ]
    if limits.matrix:
        feature = "matrix fragments" if limits.fragments else "matrices"
        cases += [matmul_case(side, "half"), Case("attention, half", _attention, prompt, _HALF, Mode.HALF, feature)]
    if limits.splits:
        cases.append(matmul_case(side, "split"))
    if in_full or not limits.splits:
        cases.append(Case("attention, plain", _attention, prompt))
    if limits.has_integer_dots and (in_full or not limits.splits):
        cases.append(Case("matmul, bytes", coarse, [_numbers(70, 256)], _BYTES, feature="integer dot products"))
    if in_full:
        image = [_numbers(2, 12, 45, 47), _numbers(40, 12, 3, 3)]
        cases += [
            Case("functions", _functions, [3 * _numbers(4000)]),
            Case("norms", lambda x: ops.normalize(x, 1e-5, True), [_numbers(33, 700) + 5]),
            Case("first largest", lambda x: ops.reduce(x, "argmax", (1,)), [_numbers(9, 3000)], 0),
            Case("quantised matvec, plain", _quantized(ops.FLOAT32, is_coarse=False), [_numbers(1, 256)]),
            Case("quantised matmul", half_rows, [_numbers(70, 256).astype(FLOAT16)], _HALF, Mode.FULL, "matrices"),
            Case("convolution, plain", _convolution, image),
        ]
        if limits.splits:
            cases += [
                Case("convolution, split", _convolution, image, _EXACT, Mode.FULL, "split arithmetic"),
                Case("attention, split", _attention, prompt, _EXACT, Mode.FULL, "split arithmetic"),
            ]
    return cases
