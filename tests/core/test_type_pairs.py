"""Every pair of types, through the operators that take many: a result or a gg.Error, and never a crash."""

import contextlib
import itertools

import pytest

import ggml_py as gg

F32 = gg.Type.F32
BUILDERS = {
    "cast": lambda ctx, a, b: ctx.cast(a, b.type),
    "cpy": lambda ctx, a, b: ctx.cpy(a, b),
    "strided cpy": lambda ctx, a, b: ctx.cpy(ctx.transpose(a), b),
    "add": lambda ctx, a, b: ctx.add(a, b),
    "add_cast": lambda ctx, a, b: ctx.add_cast(a, ctx.new_tensor(F32, *a.ne), b.type),
    "concat": lambda ctx, a, b: ctx.concat(a, b, 0),
    "set_rows": lambda ctx, a, b: ctx.set_rows(a, b, ctx.tensor([1, 0])),
    "mul_mat": lambda ctx, a, b: ctx.mul_mat(a, b),
    "mul_mat_id": lambda ctx, a, b: ctx.mul_mat_id(a, b, ctx.tensor([0, 0])),
    "out_prod": lambda ctx, a, b: ctx.out_prod(a, b),
    "flash_attn_ext": lambda ctx, a, b: ctx.flash_attn_ext(ctx.new_tensor(F32, *a.ne), a, b, None, 1, 0, 0),
    "lightning_indexer": lambda ctx, a, b: ctx.lightning_indexer(
        b, ctx.reshape_3d(a, 256, 1, 2), ctx.new_tensor(F32, 2), ctx.new_tensor(gg.Type.F16, 2)
    ),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_zeros_of_any_two_types(name):
    backend, results = gg.Backend("cpu", threads=2), 0
    for kinds in itertools.product(gg.Type, repeat=2):
        with gg.Context() as ctx, contextlib.suppress(gg.Error):
            graph = ctx.graph(BUILDERS[name](ctx, *(ctx.new_tensor(kind, 256, 2) for kind in kinds)))
            backend.alloc(ctx)
            backend.compute(graph)
            results += 1
    assert results
