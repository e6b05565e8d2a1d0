"""Operators on 16-bit and quantised operands: the right answer, to their precision, or a refusal."""

import contextlib

import numpy as np
import pytest
from operator_cases import CASES, Draw, call

import ggml_py as gg
from ggml_py.core.quantize import ACTIVATION_BLOCKS, QUANTIZED_TYPES
from ggml_py.raw import lib
from ggml_py.testing import assert_close

RANDOM = np.random.default_rng(0)
GRIDS = "IQ1", "IQ2", "IQ3"  # whose quantisers take seconds to start
COMMON = (gg.Type.F16, gg.Type.Q8_0)
WEIGHT_TYPES = sorted({gg.Type.F16, gg.Type.BF16} | QUANTIZED_TYPES - ACTIVATION_BLOCKS.keys())


class Coarse(Draw):
    """Values that F16 and BF16 both hold exactly."""

    def floats(self, *shape, **limits):
        return np.round(32 * super().floats(*shape, **limits)) / 32


def mixed_results(backend, name, seed):
    """Give each float operand a drawn type. Yields (result, expected) unless that is refused."""
    draw, ctx = Coarse(seed), gg.Context()
    arguments, expected = CASES[name](draw)
    floats = [at for at, x in enumerate(arguments) if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
    kinds = {at: draw.choice(gg.Type.F32, gg.Type.F16, gg.Type.F16, gg.Type.BF16) for at in floats}
    if set(kinds.values()) - {gg.Type.F32}:
        with contextlib.suppress(gg.Error):
            tensors = [
                ctx.tensor(x, kinds.get(at)) if isinstance(x, np.ndarray) else x for at, x in enumerate(arguments)
            ]
            yield backend.evaluate(call(ctx, name, tensors)).reshape(np.shape(expected)), expected


def check_every_operator(device, seeds):
    backend, computed = gg.Backend(device, threads=2), 0
    # The cases for views count their strides in F32 bytes.
    for name in sorted(CASES.keys() - {f"view_{rank}d" for rank in range(1, 5)}):
        for seed in seeds:
            for actual, expected in mixed_results(backend, name, seed):
                assert_close(actual, expected, 2e-2, label=f"{name}, seed {seed}")
                computed += 1
    assert computed > 40 * len(seeds)


def test_every_operator_on_the_cpu():
    check_every_operator("cpu", range(8))


@pytest.mark.slow
def test_every_operator_on_the_gpu(gpu):
    check_every_operator(gpu, range(8))


@pytest.mark.parametrize(
    ("kind", "columns"),
    [pytest.param(kind, 1, marks=() if kind in COMMON else pytest.mark.slow) for kind in WEIGHT_TYPES]
    + [(gg.Type.F16, 20), pytest.param(gg.Type.Q8_0, 20, marks=pytest.mark.slow)],
    ids=lambda value: getattr(value, "name", value),
)
def test_product_with_narrow_weights(device, kind, columns):
    ctx, backend, x = gg.Context(), gg.Backend(device), RANDOM.standard_normal((columns, 256), np.float32)
    weights = ctx.tensor(RANDOM.standard_normal((20, 256)), kind)
    product = backend.evaluate(ctx.mul_mat(weights, ctx.tensor(x)))
    assert_close(product.reshape(columns, 20), x @ weights.numpy().astype(np.float64).T, 2e-2)


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=pytest.mark.slow if kind.name[:3] in GRIDS else ()) for kind in WEIGHT_TYPES],
    ids=lambda kind: kind.name,
)
def test_the_cpu_multiplies_an_odd_number_of_blocks(kind):
    """Kernels take two blocks at a time, and leave the last to other code. Many columns go to other kernels."""
    ctx, backend, depth = gg.Context(), gg.Backend("cpu"), 3 * lib.ggml_blck_size(kind)
    weights = ctx.tensor(RANDOM.standard_normal((64, depth)), kind)
    for columns in 1, 2, 70:
        x = RANDOM.standard_normal((columns, depth), np.float32)
        product = backend.evaluate(ctx.mul_mat(weights, ctx.tensor(x)))
        assert_close(product.reshape(columns, 64), x @ weights.numpy().astype(np.float64).T, 2e-2)


@pytest.mark.parametrize("kind", [gg.Type.F16, gg.Type.BF16, gg.Type.Q8_0, gg.Type.Q4_0], ids=lambda kind: kind.name)
def test_casting_there_and_back(device, kind):
    ctx, values = gg.Context(), RANDOM.standard_normal((3, 64), np.float32)
    backend, stored = gg.Backend(device), ctx.tensor(values, kind)
    assert_close(
        backend.evaluate(ctx.cast(ctx.cast(ctx.tensor(values), kind), gg.Type.F32)), backend.evaluate(stored), 1e-3
    )
