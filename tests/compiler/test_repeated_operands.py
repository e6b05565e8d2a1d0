"""Operands that repeat along some axes, and so have strides of zero, against numpy in float64."""

import numpy as np
import pytest
from plan_trials import assert_close, wide

import ggml_py as gg
from ggml_py import array as xp


def repeating(shape, transposed):
    """For each axis, and for the last two together: an array, and the view of it that has `shape`."""
    for axes in [(), *((axis,) for axis in range(len(shape))), (len(shape) - 2, len(shape) - 1)]:
        sizes = [1 if axis in axes else size for axis, size in enumerate(shape)]
        array = np.random.default_rng(0).standard_normal(sizes, np.float32)
        yield array.mT.copy() if transposed else array


def check(function, reference, shapes, transposed):
    def viewed(namespace, arrays):
        return [namespace.broadcast_to(x.mT if transposed else x, shape) for x, shape in zip(arrays, shapes)]

    choices = [list(repeating(shape, transposed)) for shape in shapes]
    for at, arrays in enumerate(choices):
        for array in arrays[1:]:
            operands = [array if position == at else each[0] for position, each in enumerate(choices)]
            actual = gg.jit(lambda *operands: function(*viewed(xp, operands)), device="cpu")(*operands)
            assert_close(actual, reference(*map(wide, viewed(np, operands))))


@pytest.fixture(params=[True, False], ids=["oneDNN", "ggml"], autouse=True)
def onednn(request, monkeypatch):
    if not request.param:
        monkeypatch.setenv("GGML_PY_ONEDNN", "off")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("batch", [(), (2,), (2, 3, 2)])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 4, 5), (3, 4, 5), (3, 4, 1), (3, 1, 5), (40, 32, 48)])
def test_matmul(batch, m, k, n, transposed):
    check(xp.matmul, np.matmul, [(*batch, m, k), (*batch, k, n)], transposed)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("queries", [1, 3, 40])
def test_attention(queries, transposed):
    def reference(q, k, v, mask):
        weights = np.exp(q @ k.mT * 0.25 + mask)
        return weights / weights.sum(-1, keepdims=True) @ v

    shapes = [(2, 3, queries, 16), (2, 3, 24, 16), (2, 3, 24, 8), (2, 3, queries, 24)]
    check(lambda q, k, v, mask: xp.softmax(q @ k.mT * 0.25 + mask, axis=-1) @ v, reference, shapes, transposed)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("name", ["add", "softmax", "sum", "concat"])
def test_other_steps(name, transposed):
    function, reference = {
        "add": (lambda a, b: xp.tanh(a + b) * a, lambda a, b: np.tanh(a + b) * a),
        "softmax": (lambda a, b: xp.softmax(a, axis=-1) + b, lambda a, b: np.exp(a) / np.exp(a).sum(-1)[..., None] + b),
        "sum": (lambda a, b: xp.sum(a, axis=1) + xp.max(b, axis=1), lambda a, b: a.sum(1) + b.max(1)),
        "concat": (lambda a, b: xp.concat([a, b], axis=1), lambda a, b: np.concatenate([a, b], 1)),
    }[name]
    check(function, reference, [(3, 20, 24)] * 2, transposed)
