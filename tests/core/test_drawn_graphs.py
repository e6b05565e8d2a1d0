"""Graphs of several nodes against numpy: shared operands, views, nodes that work in place, and reused allocators."""

import numpy as np
import pytest
from drawn_graphs import CHAINS, DrawnGraph, computed

import ggml_py as gg

SEEDS = pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 2000), marks=pytest.mark.slow)], ids=["few", "many"]
)
ON_ANY_DEVICE = CHAINS.replace("cpu_only,", "")
DIFFERENTIABLE = """add, sub, mul, silu mul, sigmoid, softplus, tanh, sin, sqr, soft_max, scale, rms_norm mul rope,
    mul_mat add, snake, view, view cont, permute, transpose, reshape, cont, cpy, swiglu, sum_rows, repeat, get_rows,
    window, alias, transpose mul_mat"""


def assert_same(seed, graph, arrays, values):
    largest = max(np.abs(array).max() for array in arrays.values())
    for value in values if largest < 1e3 else ():  # beyond that, sines amplify rounding
        actual, tolerance = value.tensor.numpy().reshape(value.shape), 5e-5 * max(np.abs(arrays[value]).max(), 1)
        if not np.abs(actual - arrays[value]).max() <= tolerance + 1e-6 * largest:
            pytest.fail(f"seed {seed}: {value.tensor} is {actual}, not {arrays[value]}, in\n{graph}")


def check_each(seeds, check):
    refused = 0
    for seed in seeds:
        try:
            check(seed)
        except gg.Unsupported as error:
            assert "which this device cannot use here" in str(error), seed
            refused += 1
    assert refused < len(seeds) / 10


@SEEDS
def test_every_tensor_with_its_own_memory_can_be_read(device, seeds):
    backend = gg.Backend(device, threads=2)

    def check(seed):
        drawn = DrawnGraph(seed, chains=ON_ANY_DEVICE)
        outputs = drawn.outputs()
        graph = drawn.ctx.graph(*(output.tensor for output in outputs))
        backend.alloc(drawn.ctx, drawn.weights)
        backend.compute(graph)
        arrays = computed(outputs)
        assert_same(seed, graph, arrays, [value for value in arrays if value.tensor.type == gg.Type.F32])

    check_each(seeds, check)


def check_scheduler(scheduler, seeds, chains):
    def check(seed):
        drawn = DrawnGraph(seed, in_place=0.2 * (seed % 3), chains=chains)
        outputs = drawn.outputs()
        if drawn.chance(0.5):
            drawn.draw.choice(*scheduler.backends).alloc(drawn.weights)
        first = {leaf: array.copy() for leaf, array in drawn.leaves.items()}
        for _ in range(2):
            graph = drawn.ctx.graph(*(output.tensor for output in outputs))
            scheduler.alloc(graph)
            for leaf in (leaf for leaf in first if leaf.tensor.is_allocated):
                drawn.leaves[leaf][...] = first[leaf]
                leaf.tensor.set(first[leaf])
            for _ in range(2):  # Vulkan fuses more on a second run
                scheduler.compute(graph)
                assert_same(seed, graph, arrays := computed(outputs), outputs)
            # The same nodes with one more output: the last memory plan would fit them.
            outputs.append(drawn.draw.choice(*(value for value in drawn.values if value in arrays)))

    check_each(seeds, check)


@SEEDS
def test_a_reused_allocator(device, seeds):
    check_scheduler(gg.GraphAllocator(gg.Backend(device, threads=2)), seeds, ON_ANY_DEVICE)


@SEEDS
def test_a_reused_scheduler_over_two_devices(gpu, seeds):
    check_scheduler(gg.Scheduler(gg.Backend(gpu), gg.Backend("cpu", threads=2)), seeds, CHAINS + ", cpu_only" * 4)


@SEEDS
def test_reading_again_what_another_device_has_changed(gpu, seeds):
    check_scheduler(gg.Scheduler(gg.Backend(gpu), gg.Backend("cpu", threads=2)), seeds, "reread, reindex, cpu_only")


@SEEDS
def test_gradients_match_finite_differences(device, seeds):
    scheduler, differentiated = gg.Scheduler(*map(gg.Backend, dict.fromkeys([device, "cpu"]))), 0
    for seed in seeds:
        drawn = DrawnGraph(seed, in_place=0.05 * (seed % 2), chains=DIFFERENTIABLE)
        drawn.in_place = 0  # or the last product might be refused
        loss = drawn.node("sum", [drawn.step("mul", drawn.cont(drawn.values[-1]))], np.sum)
        first = {leaf: array.copy() for leaf, array in drawn.leaves.items()}
        arrays = computed([loss])
        leaves = [leaf for leaf in first if leaf in arrays]
        try:
            gradients = drawn.ctx.gradients(loss.tensor, [leaf.tensor for leaf in leaves])
        except gg.Unsupported:
            continue
        scheduler.alloc(graph := drawn.ctx.graph(*gradients))
        scheduler.compute(graph)
        differentiated += 1
        for leaf, gradient in zip(leaves, gradients):
            direction, losses = drawn.draw.floats(*leaf.shape), []
            for step in (1e-6, -1e-6):
                for each, array in first.items():
                    drawn.leaves[each][...] = array + (step * direction if each is leaf else 0)
                losses.append(computed([loss])[loss])
            terms = gradient.numpy().ravel() * direction.ravel()
            tolerance = 1e-4 * np.abs(terms).sum() + 1e-5 * max(np.abs(array).max() for array in arrays.values())
            assert terms.sum() == pytest.approx((losses[0] - losses[1]) / 2e-6, abs=tolerance), f"{seed}\n{graph}"
    assert differentiated > len(seeds) / 2
