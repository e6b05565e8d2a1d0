"""A GPU repeats a scan's step by itself. The reference is a loop in numpy."""

import numpy as np
import onnx
import pytest
from plan_trials import assert_matches, steps_of, wide

import ggml_py as gg
from benchmarks.accuracy import reference_session
from ggml_py import array as xp
from ggml_py.array.indexing import update_slice
from ggml_py.backends.vulkan import loops, pieces

RNG = np.random.default_rng(0)
W = RNG.standard_normal((2, 64, 64), np.float32) / 8


def put_first(n, table, row):
    return update_slice(table, row[None], (0, 0)) if n is xp else np.concatenate([row[None], table[1:]])


# From a namespace, the carry, a row and an invariant, to the next carry and the ys.
STEPS = {
    "a carry that is stacked": lambda n, a, b, x, t: ((y := n.tanh(a + x), b), (y,)),
    "carries that swap": lambda n, a, b, x, t: ((b, a), (a * x,)),
    "one value for all": lambda n, a, b, x, t: ((y := n.tanh(a - b + x), y), (y, y)),
    "a result that reads another": lambda n, a, b, x, t: ((n.tanh(c := b * 0.5 + x) * n.cos(a), c), (c + 1,)),
    "invariants and rows as results": lambda n, a, b, x, t: ((t[0], x), (t[1], x, a)),
    "moved results": lambda n, a, b, x, t: ((n.flip(a + x, axis=0), b), (n.concat([a[:2], (b + x)[1:]]), n.sum(a))),
    "an update of an invariant": lambda n, a, b, x, t: ((a + x, b), (n.sum(put_first(n, t, a), axis=0) + t[0],)),
}


def in_numpy(step, carry, xs, *shared):
    rows = []
    for x in xs:
        carry, row = step(np, *carry, x, *shared)
        rows.append(row)
    return [*carry, *map(np.stack, zip(*rows))]


def scanning(step, **settings):
    def function(a, b, xs, *shared):
        shared = [each * 1.5 for each in shared]
        last, ys = xp.scan(
            lambda carry, x, *others: step(xp, *carry, *x, *others), [a, b], [xp.flip(xs, axis=0)], *shared
        )
        return [*last, *ys]

    return gg.jit(function, **settings)


def check(function, step, length, *shape, shared=()):
    a, b, *xs = RNG.standard_normal((length + 2, *shape), np.float32)
    expected = in_numpy(step, (wide(a), wide(b)), wide(np.stack(xs))[::-1], *(wide(each) * 1.5 for each in shared))
    for actual, each in zip(function(a, b, np.stack(xs), *shared), expected, strict=True):
        assert_matches(actual, each, rtol=1e-4, scale=abs(each).max())


@pytest.mark.parametrize("name", STEPS)
def test_steps(device, name):
    function = scanning(STEPS[name], device=device, host="forbid")
    for length, width in (17, 5), (18, 5), (19, 16), (40, 13), (2, 13):
        check(function, STEPS[name], length, width, shared=[RNG.standard_normal((3, width), np.float32)])


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("rows", [1, 3, 8, 20])
def test_a_recurrence_keeps_float32(gpu, precision, rows):
    def step(n, a, b, x):
        return (y := n.tanh(a @ W + x), b), (y,)

    function = scanning(step, device=gpu, precision=precision, host="forbid")
    check(function, step, 30, 2, rows, 64)
    a = np.zeros((2, rows, 64), np.float32)
    assert sum(each.startswith("loop") for each in steps_of(function, a, a, np.stack([a] * 30))) == 1


@pytest.mark.parametrize(("most", "longest"), [(16, 0.1), (2048, 1e-9)])
def test_a_long_loop_goes_in_several_submissions(gpu, monkeypatch, most, longest):
    monkeypatch.setattr(loops, "MOST_LAUNCHES", most)
    monkeypatch.setattr(pieces, "LONGEST", longest)
    function = scanning(step := STEPS["a result that reads another"], device=gpu)
    for length in 21, 22, 23, 24, 25, 26, 21, 21:
        check(function, step, length, 8, shared=[np.ones(1, np.float32)])


def test_a_step_that_the_gpu_lacks_runs_on_the_host(gpu):
    function = gg.jit(lambda x: xp.scan(lambda sums, row: ([sums[0] + row[0]], []), [x[0]], [x])[0][0], device=gpu)
    assert function(np.full((20, 3), 1 + 2.0**-40)).tolist() == [21 + 21 * 2.0**-40] * 3


def model_of(nodes, inputs="int64 count, float[length, 4] xs, float[4] first"):
    text = f"""<ir_version: 10, opset_import: ["": 18]>
    loops ({inputs}) => (float[4] last, float[a, b] ys) <bool yes = {{1}}> {{ {nodes} }}"""
    return onnx.parser.parse_model(text)


def loop_with(nodes, condition="yes", going="again = Identity(going)"):
    return f"""last, ys = Loop(count, {condition}, first) <body = body (int64 i, bool going, float[4] old)
        => (bool again, float[4] new, float[n] y) {{ {going} {nodes} }}>"""


COUNTED = "x = Gather(xs, i) sum = Add(old, x) new = Tanh(sum) y = Mul(new, x)"
# And whether the GPU repeats it.
LOOPS = {
    "counted": (loop_with(COUNTED), True),
    "no condition": (loop_with(COUNTED, '""'), True),
    "ended by its body": (loop_with(COUNTED, going="five = Constant<value_int = 5>() again = Less(i, five)"), False),
    "a shape from its counter": (
        loop_with("""new = Neg(old) one = Constant<value_ints = [1]>() from = Reshape(i, one) to = Add(from, one)
            rows = Slice(xs, from, to) y = ReduceMax<keepdims = 0>(rows, one)"""),
        False,
    ),
    "scan": (
        """last, ys = Scan<num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [-1],
            scan_output_directions = [1], body = body (float[4] old, float[4] x) => (float[4] new, float[4] y) {
            sum = Add(old, x) new = Tanh(sum) y = Mul(old, first) }>(first, xs)""",
        True,
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_onnx_loops(gpu, name):
    model = model_of(LOOPS[name][0])
    session, reference = gg.InferenceSession(model, device=gpu), reference_session(model.SerializeToString())
    for count in 1, 30, 7, 8:
        xs = RNG.standard_normal((count + 1, 4), np.float32)
        feeds = {"count": np.array(count), "xs": xs, "first": xs[-1] * 2}
        for actual, expected in zip(session.run(None, feeds), reference.run(None, feeds)):
            assert_matches(actual, expected, scale=1)
    assert any(step.what.startswith("loop") for step in session.explain(feeds)) == LOOPS[name][1]


def test_an_index_out_of_range_in_a_step_names_its_node(gpu):
    session = gg.InferenceSession(model_of(loop_with(COUNTED)), device=gpu)
    with pytest.raises(gg.OutOfRange, match=r"Gather.*out of range"):
        session.run(None, {"count": np.array(30), "xs": np.ones((20, 4), np.float32), "first": np.ones(4, np.float32)})


def test_each_step_draws_its_own_random_numbers(gpu):
    session = gg.InferenceSession(model_of(loop_with("new = Neg(old) y = RandomNormal<shape = [4]>()")), device=gpu)
    _, ys = session.run(
        None, {"count": np.array(20), "xs": np.ones((1, 4), np.float32), "first": np.ones(4, np.float32)}
    )
    assert len(np.unique(ys)) == 80


def test_a_function_may_branch_on_one_result_of_a_scan_and_use_another(gpu):
    def function(x):
        (last,), (ys,) = xp.scan(lambda carry, row: ([carry[0] + row[0]], [carry[0] * row[0]]), [x[0]], [x])
        return ys * 2 if xp.sum(last) > 0 else ys

    assert gg.jit(function, device=gpu)(np.ones((20, 4), np.float32))[:, 0].tolist() == list(range(2, 42, 2))


def test_timing_a_loop_does_not_run_its_index_out_of_range(gpu):
    def function(table, first):
        return xp.scan(lambda carry, _: ([carry[0] + 1], [xp.take(table, carry[0], axis=0)]), [first], [table])[1][0]

    jitted, arguments = gg.jit(function, device=gpu), (W[0], np.array(0))
    np.testing.assert_array_equal(jitted(*arguments), W[0])
    assert any(step.startswith("loop") for step in steps_of(jitted, *arguments))
