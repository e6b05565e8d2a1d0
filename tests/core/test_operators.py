"""Every operator against numpy in float64, on dense operands and on views."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from operator_cases import CASES, SETTINGS, as_tensor, call, draws

import ggml_py as gg
from ggml_py.core.operators import Operators

FEW = settings(max_examples=max(settings().max_examples // 8, 3))

# lightning_indexer would round its F32 keys, and dsv4_hc_comb needs wider subgroups than some devices have.
REFUSED_BY_VULKAN = {
    "add_rel_pos",
    "add_rel_pos_inplace",
    "dsv4_hc_comb",
    "flash_attn_ext_add_indexed_bias",
    "flash_attn_ext_rows",
    "get_rel_pos",
    "im2col_back",
    "lightning_indexer",
    "pool_2d_back",
    "sigmoid_back",
    "win_part",
    "win_unpart",
}


def build(ctx, name, arguments, layouts):
    result = call(ctx, name, [as_tensor(ctx, x, layouts()) if isinstance(x, np.ndarray) else x for x in arguments])
    return result, ctx.graph(result)


def assert_computes(backend, name, result, graph, expected):
    backend.alloc(result.context)
    backend.compute(graph)
    actual, expected = result.numpy(), np.asarray(expected, np.float64)
    assert result.ne[::-1] == (1,) * (4 - expected.ndim) + expected.shape
    if name == "top_k":  # Its order is unspecified.
        actual, expected = (np.sort(x.reshape(expected.shape)) for x in (actual, expected))
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, rtol=0, atol=1e-5 * largest)


def computes_or_is_refused(backend, name, result, graph, expected):
    try:
        assert_computes(backend, name, result, graph, expected)
    except gg.Unsupported as refusal:
        assert name in REFUSED_BY_VULKAN and "cannot run on gpu" in str(refusal)
        return False
    return True


def test_every_operator_has_a_case():
    assert {name for name in vars(Operators) if not name.startswith("_")} - set(SETTINGS) - set(CASES) == {
        "flash_attn_back"
    }


@pytest.mark.parametrize("name", sorted(CASES))
@FEW
@given(draw=draws)
def test_operator_matches_numpy(name, device, draw):
    backend = gg.Backend(device, threads=2)
    arguments, expected = CASES[name](draw)
    result, graph = build(gg.Context(), name, arguments, lambda: "dense")
    if not computes_or_is_refused(backend, name, result, graph, expected):
        return
    if re.fullmatch(r"view_\dd", name):
        return  # Their strides count from the operand's memory, whatever its layout.
    try:
        result, graph = build(gg.Context(), name, arguments, draw.layout)
    except gg.Error:
        return  # ggml insists on contiguous operands for many operators.
    try:
        assert_computes(backend, name, result, graph, expected)
    except gg.Unsupported:
        assert device == "gpu" and (result.base != result or name.startswith("set_"))


@pytest.mark.parametrize("name", sorted(SETTINGS))
@FEW
@given(draw=draws)
def test_setting_matches_numpy(name, device, draw):
    ctx = gg.Context()
    operator, arguments, extra, expected = SETTINGS[name](draw)
    node, _ = build(ctx, operator, arguments, lambda: "dense")
    computes_or_is_refused(gg.Backend(device), name, *build(ctx, name, [node, *extra], lambda: "dense"), expected)


def test_attention_has_no_backward_operator():
    ctx = gg.Context()
    x = ctx.new_tensor(gg.Type.F32, 8, 8)
    with pytest.raises(gg.Error, match="flash_attn_back"):
        ctx.flash_attn_back(x, x, x, x, False)
