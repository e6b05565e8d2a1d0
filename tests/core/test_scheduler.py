import gc

import numpy as np
import pytest

import ggml_py as gg

F32 = gg.Type.F32


def chain(length=20):
    ctx = gg.Context()
    x = ctx.new_tensor(F32, 1024)
    nodes = [x]
    for _ in range(length):
        nodes.append(nodes[-1] + 1)
    return x, nodes[length // 2], nodes[-1], ctx.graph(nodes[-1])


def test_the_allocator_reuses_intermediates_but_not_leaves(device):
    (x, middle, result, graph), backend = chain(), gg.Backend(device)
    allocator = gg.GraphAllocator(backend)
    allocator.alloc(graph)
    assert x.nbytes < allocator.size < 5 * x.nbytes
    x.set(np.arange(1024))
    for _ in range(2):
        backend.compute(graph)
        np.testing.assert_array_equal(result.numpy(), np.arange(1024) + 20)
    with pytest.raises(gg.InvalidState, match="make it an output"):
        middle.numpy()


def test_the_next_graph_takes_the_memory_back(device):
    (_, _, result, first), backend = chain(), gg.Backend(device)
    allocator = gg.GraphAllocator(backend)
    allocator.alloc(first)
    dependent = result.context.graph(result.context.sqr(result))
    other = gg.Scheduler(backend)
    other.alloc(dependent)
    other.compute(dependent)
    allocator.alloc(chain(100)[-1])
    for use in (result.numpy, lambda: backend.compute(first), lambda: allocator.compute(first)):
        with pytest.raises(gg.InvalidState, match="no memory"):
            use()
    with pytest.raises(gg.InvalidState, match="no memory"):
        other.compute(dependent)


def test_the_same_nodes_with_another_output_get_a_plan_of_their_own(device):
    allocator = gg.GraphAllocator(gg.Backend(device))
    for wants_hidden in False, True:
        ctx = gg.Context()
        hidden = ctx.scale(ctx.tensor([1.0, 2.0, 3.0]), 2)
        allocator.alloc(graph := ctx.graph(*[hidden] * wants_hidden, ctx.neg(ctx.sqr(hidden))))
        allocator.compute(graph)
    assert hidden.numpy().tolist() == [2, 4, 6]


def test_intermediates_that_get_memory_after_an_allocator_are_filled(device):
    (_, middle, _, graph), backend = chain(), gg.Backend(device)
    allocator = gg.GraphAllocator(backend)
    allocator.alloc(graph)
    backend.alloc(middle.context)
    backend.compute(graph)
    assert (middle.numpy() == 10).all()


def scheduled(result, *devices):
    with gg.Scheduler(*map(gg.Backend, devices)) as scheduler:
        scheduler.alloc(graph := result.context.graph(result))
        scheduler.compute(graph)
        return result.numpy()


def test_an_activation_times_itself(device):
    x = np.linspace(-2, 2, 64, dtype=np.float32)
    y = (ctx := gg.Context()).silu(ctx.tensor(x))
    np.testing.assert_allclose(scheduled(y * y, device), (x / (1 + np.exp(-x))) ** 2, rtol=1e-5)


def test_a_product_added_in_place_to_its_own_operand(device):
    matrix, x = np.random.default_rng(0).integers(-3, 4, (2, 512, 512)).astype(np.float32)
    residual = (ctx := gg.Context()).tensor(x[0])
    result = ctx.add_inplace(residual, ctx.mul_mat(ctx.tensor(matrix), residual))
    np.testing.assert_array_equal(scheduled(result, device), x[0] + matrix @ x[0])


def test_an_operand_that_overlaps_the_destination_is_read_first(device):
    values = np.arange(64 * 64, dtype=np.float32).reshape(64, 64) + 1
    x = (ctx := gg.Context()).tensor(values)
    np.testing.assert_array_equal(scheduled(ctx.sub_inplace(x, ctx.view_1d(x, 64, 0)), device), values - values[0])
    np.testing.assert_array_equal(scheduled(ctx.cpy(ctx.transpose(x), x), device), values.T)


def test_another_device_sees_a_tensor_change(gpu):
    x = (ctx := gg.Context()).tensor([0.0])
    slope = ctx.tensor([4.0])
    before, doubled, after = ctx.sigmoid_back(slope, x), ctx.scale_inplace(slope, 2), ctx.sigmoid_back(slope, x)
    assert scheduled(ctx.concat(ctx.concat(before, doubled, 0), after, 0), gpu, "cpu").tolist() == [1, 8, 2]


@pytest.mark.parametrize("before", [gg.Context.neg, lambda ctx, x: ctx.sigmoid_back(x, x)])
def test_another_device_waits_for_a_custom_node(gpu, before):
    x = (ctx := gg.Context()).tensor([0.0])
    custom = ctx.custom(lambda values: values + 4, before(ctx, x))
    assert scheduled(ctx.sigmoid_back(custom, x), gpu, "cpu") == 1


def test_outputs_outlive_a_forgotten_allocator(device):
    _, _, result, graph = chain()
    allocator = gg.GraphAllocator(gg.Backend(device))
    allocator.alloc(graph)
    allocator.compute(graph)
    del allocator, graph
    gc.collect()
    assert (np.asarray(result) == 20).all()


def test_a_graph_too_large_raises_and_a_small_one_then_works(device):
    ctx, allocator = gg.Context(), gg.GraphAllocator(gg.Backend(device))
    with pytest.raises((gg.OutOfMemory, gg.Unsupported), match="repeat"):
        allocator.alloc(ctx.graph(ctx.sum(ctx.repeat_4d(ctx.tensor([1.0]), 2**24, 2**24, 1, 1))))
    _, _, result, graph = chain()
    allocator.alloc(graph)
    allocator.compute(graph)
    assert (result.numpy() == 20).all()


def test_the_scheduler_gives_the_cpu_what_the_gpu_lacks(gpu):
    ctx, values = gg.Context(), np.linspace(-1, 1, 6, dtype=np.float32)
    doubled = ctx.tensor(values) * 2
    slope = ctx.sigmoid_back(doubled, doubled)
    result = ctx.neg(slope)
    graph = ctx.graph(result)
    with pytest.raises(gg.Unsupported, match=r"sigmoid_back\(F32\[6\], F32\[6\]\).*cannot run on gpu"):
        gg.GraphAllocator(gg.Backend(gpu)).alloc(graph)
    with gg.Scheduler(gg.Backend(gpu), gg.Backend("cpu")) as scheduler:
        scheduler.alloc(graph)
        scheduler.compute(graph)
        assert [scheduler.placement(graph)[node].is_gpu for node in (doubled, slope, result)] == [True, False, True]
        np.testing.assert_allclose(result.numpy(), -values / 2 / np.cosh(values) ** 2, rtol=1e-5)
    assert not result.is_allocated
