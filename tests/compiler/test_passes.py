"""Each pass that only gains speed can be skipped by itself, and the IR and the plan can be read."""

import numpy as np
import pytest
from plan_trials import assert_close, erf, steps_of, wide

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.backends.onednn.library import find_library
from ggml_py.compiler.passes import PassRunner
from ggml_py.runtime.pass_names import OPTIONAL_PASSES

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 3, 12, 16), np.float32)
KERNEL = RANDOM.standard_normal((8, 3, 1, 1), np.float32)
Q, K, V = RANDOM.standard_normal((3, 16, 16), np.float32) / 4


def network(n, x):
    x = xp.conv(x, xp.asarray(KERNEL)) if n is xp else np.einsum("bchw,oc->bohw", x, KERNEL[..., 0, 0])
    x = x * 0.5 * (1 + (xp.erf if n is xp else erf)(x * 0.5**0.5))
    x = x / n.sqrt(n.mean(x * x, axis=-1, keepdims=True) + 1e-5)
    scores = (x @ Q) @ (x @ K).mT
    weights = xp.softmax(scores) if n is xp else np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    return weights @ (x @ V) * 1


@pytest.mark.parametrize("skipped", [*([name] for name in OPTIONAL_PASSES), OPTIONAL_PASSES], ids=" ".join)
def test_results_are_right_without_any_of_them(device, skipped):
    assert_close(gg.jit(lambda x: network(xp, x), device=device, skip_passes=skipped)(X), network(np, wide(X)))


def test_skipping_one_leaves_the_others(device):
    def steps(**settings):
        return " ".join(steps_of(gg.jit(lambda x: network(xp, x), device=device, **settings), X))

    assert "gelu" in steps() and "gelu" in steps(skip_passes=["normalization"])
    assert "gelu" not in steps(skip_passes=["activation"]) and "norm" in steps(skip_passes=["activation"])


def test_the_names_are_those_of_the_passes_that_run(gpu, monkeypatch):
    names, run = set(), PassRunner.run
    monkeypatch.setattr(
        PassRunner,
        "run",
        lambda self, passes, *more, **how: names.update(dict(passes)) or run(self, passes, *more, **how),
    )
    for device in ("cpu", gpu):
        gg.jit(xp.tanh, device=device)(X)
    assert names - set(OPTIONAL_PASSES) == {"drop_empty", "compute_in_float32", "expand", "attention_kernel"}
    absent = set() if find_library() else {"half_cache", "float_sums", "byte_matmul", "qdq_matmul"}
    assert set(OPTIONAL_PASSES) - names <= {"fusion", *absent}


@pytest.mark.parametrize("names", [["drop_empty"], ["Fusion"], "fusion", [1], None])
def test_other_names_are_refused(names):
    with pytest.raises((gg.InvalidArgument, gg.InvalidType), match="pass"):
        gg.jit(xp.tanh, skip_passes=names)


def test_the_ir_and_the_plan_are_printed(device, capsys):
    function = gg.jit(lambda x: x * xp.sigmoid(x) + 1, device=device, print_passes=True)
    for rows in (2, 30):
        capsys.readouterr()
        x = np.ones((rows, 40), np.float32)
        assert_close(function(x), x / (1 + np.exp(-x)) + 1)
    sections = dict(part.split("\n", 1) for part in capsys.readouterr().err.split("=== ")[1:])
    assert "%1: float32[s0, 40] = sigmoid(%0)" in sections["traced"]
    assert sections["after drop_neutral"] == "unchanged\n"
    assert "= silu(%0)" in sections["after activation"] and "sigmoid" not in sections["after activation"]
    assert "guard s1 == 40" in sections["plan"] and "silu" in sections["plan"]
