"""Methods that adjust a node. A case gives the operator, its arguments, those of the setting, and the result."""

import numpy as np

import ggml_py as gg
from operator_cases.drawing import CASES, softmax
from operator_cases.products import attended, rotated

SETTINGS = {}


def setting(function):
    SETTINGS[function.__name__] = function
    return function


def unchanged(draw, name, *extra):
    arguments, expected = CASES[name](draw)
    return name, arguments, extra, expected


@setting
def prec_set_acc(draw):
    return unchanged(draw, "mul_mat", gg.Prec.F32)


@setting
def prec_set_src(draw):
    return unchanged(draw, "mul_mat", gg.Prec.F32, 1)


@setting
def flash_attn_ext_set_n_kv_max(draw):
    return unchanged(draw, "flash_attn_ext", 70)


@setting
def rope_set_truncate(draw):
    return unchanged(draw, "rope", False)


@setting
def mul_mat_set_hint(draw):
    signs = np.array([[1, 1], [1, -1]])
    hadamard, x = (
        np.kron(np.kron(np.kron(signs, signs), np.kron(signs, signs)), np.kron(signs, signs)) / 8,
        draw.floats(3, 64),
    )
    return "mul_mat", [hadamard, x], [gg.Hint.SRC0_IS_HADAMARD], x @ hadamard


@setting
def rope_set_offset(draw):
    x, positions = draw.floats(3, 2, 10), draw.indices(9, 3)
    turned = rotated(x[..., 2:], positions[:, None] * np.array([1, 0.01]), interleaved=True)
    return "rope", [x, positions, 4, gg.RopeMode.NORMAL], [2], np.concatenate([x[..., :2], turned], -1)


def with_sinks(scores, sinks):
    column = np.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    return softmax(np.concatenate([scores, column], -1))[..., :-1]


@setting
def soft_max_add_sinks(draw):
    x = draw.floats()
    sinks = draw.floats(x.shape[1])
    return "soft_max", [x], [sinks], with_sinks(x, sinks)


@setting
def flash_attn_ext_add_sinks(draw):
    (q, k, v), sinks = draw.floats(3, 1, 2, 9, 16), draw.floats(2)
    expected = (with_sinks(0.25 * q @ k.mT, sinks) @ v).swapaxes(1, 2)
    return "flash_attn_ext", [q, k, v, None, 0.25, 0.0, 0.0], [sinks], expected


@setting
def flash_attn_ext_add_indexed_bias(draw):
    (q, k, v), mask = draw.floats(3, 1, 2, 5, 8), draw.halves(5, 5)
    table, bins = draw.floats(5, 2, 3), draw.indices(3, 5, 5)
    bias = np.take_along_axis(table, bins[:, None], 2).swapaxes(0, 1)
    return "flash_attn_ext", [q, k, v, mask, 0.25, 0.0, 0.0], [table, bins], attended(q, k, v, mask + bias)
