"""Building graphs, and what happens when it is done wrong."""

import gc
import mmap
import shutil
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest
from platforms import forbid_page

import ggml_py as gg
from ggml_py.raw import ffi, lib

F32 = gg.Type.F32


@pytest.fixture
def ctx():
    with gg.Context() as context:
        yield context


def test_arithmetic_broadcasts_both_ways_and_takes_numbers(ctx, device):
    def formula(a, b):
        return (2 - a) / b * 3 + 1 / b - (-a) * np.float32(0.5) + np.arange(3.0) * a

    column, row = np.array([[1.0], [2.0]]), np.array([4.0, 5.0, 8.0])
    result = formula(ctx.tensor(column, F32), ctx.tensor(row, F32))
    np.testing.assert_allclose(gg.Backend(device).evaluate(result), formula(column, row), rtol=1e-6)


def test_methods_take_keywords(ctx):
    x = ctx.new_tensor_2d(type=F32, ne0=6, ne1=4)
    assert ctx.pool_2d(a=x, op=gg.Pool.MAX, k0=2, k1=2, s0=2, s1=2, p0=0, p1=0).shape == (2, 3)


def test_the_younger_context_gets_the_node(ctx):
    weight, x = ctx.new_tensor(F32, 3), gg.Context().new_tensor(F32, 3)
    assert (weight * x).context is x.context


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda c, x: c.mul_mat(x, c.new_tensor(F32, 5)), gg.InvalidArgument, r"mul_mat\(F32\[4, 3\], F32\[5\]\)"),
        (lambda c, x: c.conv_1d(x, x, 0, 0, 1), gg.InvalidArgument, r"conv_1d\(F32\[4, 3\].*s0: 0 is less than 1"),
        (lambda c, x: c.new_tensor_1d(F32, -1), gg.InvalidArgument, "ne0: -1 is negative"),
        (lambda c, x: c.new_tensor_1d(4, 32), gg.InvalidArgument, "4 is not a gg.Type"),
        (lambda c, x: c.new_tensor(F32, 1, 2, 3, 4, 5), gg.InvalidArgument, "at most four"),
        (lambda c, x: c.cast(x, gg.Type.Q4_0), gg.InvalidArgument, "type=Q4_0.*whole number of q4_0 blocks"),
        (lambda c, x: c.relu(np.ones(3)), gg.InvalidType, "expected a Tensor, not ndarray"),
        (lambda c, x: c.add(x, None), gg.InvalidType, "expected a Tensor, not NoneType"),
        (lambda c, x: c.scale(x, "2"), gg.InvalidType, "s: '2' is not a number"),
        (lambda c, x: c.view_1d(x, 12, 4), gg.InvalidArgument, r"view_1d\(F32\[4, 3\], ne0=12, offset=4\)"),
        (lambda c, x: c.graph(c.view_1d(x, 2, 1)), gg.InvalidArgument, "cuts across F32 elements"),
        (lambda c, x: c.graph(c.relu(c.cast(x, gg.Type.I32))), gg.Unsupported, r"relu\(I32\[4, 3\]\).*must be F32"),
        (lambda c, x: c.graph(c.set_1d(x, x, 4)), gg.InvalidArgument, "do not land on"),
        (lambda c, x: c.prec_set_acc(c.relu(x), gg.Prec.F32), gg.Unsupported, "no such setting"),
        (lambda c, x: c.graph(), gg.InvalidType, "one or more tensors"),
        (lambda c, x: c.graph(x, precision="f16"), gg.InvalidArgument, "precision must be"),
        (lambda c, x: gg.Backend().compute(x), gg.InvalidType, "expected a Graph"),
        (lambda c, x: gg.Backend().compute(c.graph(c.relu(x))), gg.InvalidState, r"F32\[4, 3\]> has no memory"),
        (lambda c, x: gg.Backend().evaluate(c.relu(x)), gg.InvalidState, "has no values"),
        (lambda c, x: x.numpy(), gg.InvalidState, r"cannot read <Tensor F32\[4, 3\]>: it has no memory"),
        (lambda c, x: setattr(x, "name", "n" * 64), gg.InvalidArgument, "under 64 bytes"),
        (lambda c, x: gg.Backend("tpu"), gg.InvalidArgument, "device must be"),
        (lambda c, x: gg.Backend("gpu:99"), gg.DeviceError, "no Vulkan device 'gpu:99'; this machine has cpu"),
        (lambda c, x: gg.Backend(threads=0), gg.InvalidArgument, "threads must be"),
    ],
)
def test_a_mistake_is_named(ctx, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(ctx, ctx.new_tensor(F32, 4, 3))


def test_a_cycle_is_refused(ctx):
    node = ctx.soft_max(ctx.new_tensor(F32, 4))
    ctx.soft_max_add_sinks(node, ctx.sum(node))
    with pytest.raises(gg.InvalidArgument, match="depends on itself"):
        ctx.graph(node)


@pytest.mark.parametrize("index", [-1, 3, 2**31 - 1])
@pytest.mark.parametrize("computed", [False, True])
def test_an_index_out_of_range_raises_and_the_graph_still_works(ctx, device, index, computed):
    indices = ctx.tensor([0, index])
    rows = ctx.get_rows(ctx.tensor([[1.0], [2.0], [3.0]]), ctx.repeat(indices, indices) if computed else indices)
    backend, graph = gg.Backend(device), ctx.graph(rows)
    backend.alloc(ctx)
    with pytest.raises(gg.OutOfRange, match=rf"get_rows\(F32\[1, 3\], I32\[2\]\).*index {index} is not from 0 to 2"):
        backend.compute(graph)
    indices.set([2, 1])
    backend.compute(graph)
    assert rows.numpy().tolist() == [[3], [2]]


def test_use_after_close(device):
    weights, ctx, backend = gg.Context(), gg.Context(), gg.Backend(device)
    w = weights.tensor([1.0, 2.0])
    view, result = ctx.view_1d(w, 1, 0), ctx.sqr(w)
    graph = ctx.graph(result)
    backend.alloc(weights, ctx)
    backend.compute(graph)
    weights.close()
    uses = [w.numpy, view.numpy, lambda: w.set(0), lambda: ctx.sqr(w), lambda: weights.new_tensor(F32, 1)]
    for use in [*uses, lambda: backend.compute(graph), lambda: ctx.graph(result), lambda: backend.alloc(weights)]:
        with pytest.raises(gg.InvalidState, match="closed"):
            use()
    backend.close()
    assert result.numpy().tolist() == [1, 4]
    with pytest.raises(gg.InvalidState, match="back end is closed"):
        backend.evaluate(ctx.tensor([1.0]))


def test_a_tensor_keeps_its_owners_alive_and_no_longer(device):
    weight = gg.Context().tensor([3.0])
    gg.Backend(device).alloc(weight.context)
    result, owner, backend = gg.Context().sqr(weight), weakref.ref(weight.context), gg.Backend(device)
    del weight
    gc.collect()
    assert backend.evaluate(result) == 9
    del result
    assert owner() is None


def test_a_tensor_on_another_device_is_refused(ctx, gpu):
    x = ctx.tensor([1.0], name="x")
    gg.Backend("cpu").alloc(ctx)
    with pytest.raises(gg.InvalidState, match=r"'x'.*on another device"):
        gg.Backend(gpu).evaluate(ctx.sqr(x))


def test_too_much_memory_raises_and_less_then_works(device):
    backend, large = gg.Backend(device), gg.Context().new_tensor(F32, 2**24, 2**24)
    with pytest.raises(gg.OutOfMemory, match=r"F32\[16777216, 16777216\]"):
        backend.alloc(large.context)
    assert backend.evaluate(gg.Context().tensor([2.0]) + 1) == 3


def test_a_chain_200_000_deep(ctx):
    x = one = ctx.tensor([1.0])
    for _ in range(200_000):
        x = ctx.add(x, one)
    assert gg.Backend(threads=1).evaluate(x) == 200_001


def test_threads_share_a_context_and_a_back_end(ctx, device):
    backend = gg.Backend(device, threads=1)

    def total(start):
        x = ctx.tensor([float(start)])
        for _ in range(100):
            x = x + 1
        return backend.evaluate(x)[0]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(8))) == list(range(100, 108))


def test_a_custom_operator_between_others(ctx, device):
    x = ctx.tensor([[3.0, 1.0, 2.0], [9.0, 7.0, 8.0]])
    medians = ctx.custom(lambda a, b: np.median(a + b, axis=0), ctx.transpose(x * 2), ctx.tensor([1.0]), ne=[2])
    assert gg.Backend(device).evaluate(ctx.neg(medians)).tolist() == [-5, -17]


def test_a_custom_operators_failure_reaches_the_caller(ctx, device):
    x, backend = ctx.tensor([1.0, 2.0]), gg.Backend(device)
    with pytest.raises(ZeroDivisionError):
        backend.evaluate(ctx.sqr(ctx.custom(lambda _: 1 // 0, x)))
    with pytest.raises(gg.InvalidArgument, match=r"custom\(F32\[2\]\).*expected shape \(2,\)"):
        backend.evaluate(ctx.custom(lambda _: [1, 2, 3], x))
    assert backend.evaluate(ctx.custom(np.flip, x)).tolist() == [2, 1]


def test_a_custom_operator_sees_its_operand_before_it_is_overwritten(ctx, device):
    x = ctx.tensor([1.0, 2.0])
    before, after = gg.Backend(device).evaluate(ctx.custom(np.copy, x), ctx.neg_inplace(x))
    assert (before.tolist(), after.tolist()) == ([1, 2], [-1, -2])


def test_a_graph_as_a_table_and_as_dot(ctx):
    x = ctx.new_tensor(F32, 4, 3)
    x.name = 'x"<\n'
    graph = ctx.graph(ctx.relu(ctx.mul_mat(x, x)))
    assert str(graph).splitlines() == [
        "node  operator  operands  type[ne]   name",
        '%0    leaf                F32[4, 3]  x"<',
        "%1    mul_mat   %0, %0    F32[3, 3]",
        "%2*   relu      %1        F32[3, 3]",
    ]
    assert "0 [label=<x&quot;&lt;<br/>leaf<br/>F32[4, 3]>" in graph.dot() and "1 -> 2;" in graph.dot()


@pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")
def test_a_graph_draws_itself_in_a_notebook(ctx):
    x = ctx.tensor([1.0], name='<b>"\\N')
    picture = ElementTree.fromstring(ctx.graph(ctx.relu(x))._repr_svg_())
    assert {'<b>"\\N', "relu", "F32[1]"} <= set(picture.itertext())


def test_devices_describe_themselves(device):
    found = gg.find_device(device)
    assert found in gg.devices() and found.is_gpu == (device == "gpu")
    assert found.description and found.features and found.memory.total > 2**20


def test_a_partial_rope_reads_only_its_own_factors(ctx):
    # The factors end where their page does, and the next page cannot be read.
    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.float32)
    pages[:], end = 1, pages.ctypes.data + mmap.PAGESIZE
    forbid_page(end)
    buffer = ffi.gc(
        lib.ggml_backend_cpu_buffer_from_ptr(ffi.from_buffer(pages), mmap.PAGESIZE), lib.ggml_backend_buffer_free
    )
    factors = ctx.new_tensor(F32, 8)
    lib.ggml_backend_tensor_alloc(buffer, factors.handle, ffi.cast("void *", end - factors.nbytes))
    turned = ctx.rope_ext(ctx.tensor(np.ones(64), F32), ctx.tensor([0]), factors, 16, 0, 0, 100, 1, 0, 1, 0, 0)
    assert (gg.Backend().evaluate(turned) == 1).all()


@pytest.mark.parametrize("has_memory", [True, False])
def test_arithmetic_on_weights_leaves_nothing_in_their_context(has_memory):
    backend, weights = gg.Backend(), gg.Context()
    gain, allocator = weights.tensor([1.0, 2.0]), gg.GraphAllocator(backend)
    backend.alloc(*[weights] * has_memory)
    kept, sizes = 1 + gain, set()
    for _ in range(5):
        step = gg.Context()
        result = step.tensor([1.0, 1.0]) * (-gain * gain + 2 * kept)
        allocator.alloc(graph := step.graph(result))
        allocator.compute(graph)
        assert result.numpy().tolist() == [3, 2]
        sizes.add(len(weights.tensors))
    assert max(sizes) < 20 and len(sizes) <= 2


def test_later_arithmetic_is_allocated_and_closed_with_its_context(device):
    backend, ctx = gg.Backend(device), gg.Context()
    x = ctx.tensor([1.0, 2.0])
    backend.alloc(ctx)
    y = ctx.sqr(x + 1) * 2
    backend.alloc(ctx)
    backend.compute(ctx.graph(y))
    assert y.numpy().tolist() == [8, 18]
    ctx.close()
    for use in y.numpy, lambda: y + 1, lambda: -x:
        with pytest.raises(gg.InvalidState, match="closed"):
            use()


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_arithmetic_that_reaches_no_graph_does_not_pile_up(no_collector, ctx):
    w = ctx.tensor([1.0, 2.0])
    (backend := gg.Backend()).alloc(ctx)
    kept, sizes = w + 1, set()
    for _ in range(50):
        y = (w + np.ones(2)) * (kept - np.ones(2))
        sizes.add(len(ctx.tensors))
    assert len(sizes) == 1 and backend.evaluate(y).tolist() == [2, 6]


@pytest.mark.parametrize("last", ["sum", "arithmetic", "another context"])
def test_a_context_that_uses_its_later_arithmetic_goes_with_its_last_tensor(no_collector, last):
    backend, ctx = gg.Backend(), gg.Context()
    x = ctx.tensor([1.0, 2.0])
    backend.alloc(ctx)
    doubled = x * 2
    y = ctx.sum(doubled)
    assert backend.evaluate(y) == 6 and doubled.context is ctx and doubled in ctx.tensors
    y = y if last == "sum" else y + doubled - x if last == "arithmetic" else gg.Context().sum(y + doubled)
    references = [weakref.ref(ctx), weakref.ref(doubled.owner)]
    del ctx, x, doubled
    assert backend.evaluate(y).tolist() == {"sum": [6], "arithmetic": [7, 8], "another context": [18]}[last]
    del y
    assert not any(reference() for reference in references)


def test_a_step_does_no_work_for_the_arithmetic_of_earlier_steps(no_collector):
    backend, weights, ctx = gg.Backend(), gg.Context(), gg.Context()
    gain, x = weights.reshape_1d(weights.tensor([1.0, 1.0]), 2), ctx.tensor([1.0, 2.0])
    backend.alloc(weights, ctx)
    kept = x + 1

    def lines_of_a_step():
        lines, earlier = [], sys.gettrace()
        sys.settrace(trace := lambda *_: lines.append(None) or trace)
        try:
            assert backend.evaluate(ctx.sum(ctx.add(x * 2, kept) * ctx.reshape_1d(gain, 2))) == 11
        finally:
            sys.settrace(earlier)
        return len(lines)

    counts = [lines_of_a_step() for _ in range(200)]
    assert min(counts[-5:]) < min(counts[:5]) + 100


def test_any_node_of_later_arithmetic_is_found_by_its_handle(ctx):
    x = ctx.tensor([1.0, 2.0])
    gg.Backend().alloc(ctx)
    y = x * 3
    assert gg.Backend().evaluate(ctx.tensor_at(y.handle.src[1])) == 3
