import _thread
import itertools
import signal
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import assert_agrees, assert_same, model, normal

import ggml_py as gg
from ggml_py.backends.memory import DeviceArray

ROW = "float[n,3]"
RECURRENCE = model(
    """g (float[n,3] x, int64 count, float limit) => (float[n,3] last, float[?,n,3] all) {
    bias = Sigmoid(x)
    last, all = Loop(count, yes, x) <body = b (int64 i, bool c, float[n,3] s) => (bool go, float[n,3] r, float[n,3] o) {
        product = MatMul(s, w)
        squashed = Tanh(product)
        r = Add(squashed, bias)
        step = Cast<to = 1>(i)
        o = Mul(r, step)
        peak = ReduceMax<keepdims = 0>(o)
        go = Less(peak, limit)
    }>
}""",
    w=normal(3, 3) / 2,
    yes=np.array(True),
)


def recurrence(rows, count, limit=1e9):
    return {"x": normal(rows, 3), "count": np.array(count), "limit": np.array(limit, np.float32)}


def nested_graph(draw, visible, depth, names):
    """Random nodes that read any value in scope, and their last result."""
    visible, lines = list(visible), []
    for _ in range(draw(st.integers(1, 3))):
        name, (a, b) = next(names), (draw(st.sampled_from(visible[::-1])) for _ in range(2))
        kind = draw(st.sampled_from(["If", "Loop"] * depth + ["Add", "Tanh"]))
        if kind == "If":
            condition = draw(st.sampled_from(["p", "q", "yes", f"{name}_computed"]))
            lines.append(
                f"{name}_mixed = MatMul({a}, mix) {name}_sum = ReduceSum<keepdims = 0>({name}_mixed) "
                f"{name}_computed = Less({name}_sum, third)"
            )
            branches = [nested_graph(draw, visible, depth - 1, names) for _ in range(2)]
            then, other = (f"b () => ({ROW} {result}) {{ {nodes} }}" for nodes, result in branches)
            lines.append(f"{name} = If({condition}) <then_branch = {then}, else_branch = {other}>")
        elif kind == "Loop":
            nodes, result = nested_graph(draw, [*visible, f"{name}_s"], depth - 1, names)
            lines.append(
                f"{name} = Loop(count, yes, {a}) <body = b (int64 {name}_i, bool {name}_c, {ROW} {name}_s) "
                f"=> (bool {name}_go, {ROW} {result}) {{ {name}_go = Identity({name}_c) {nodes} }}>"
            )
        else:
            b = draw(st.sampled_from([b, "bias"]))
            lines.append(f"{name} = Add({a}, {b})" if kind == "Add" else f"{name} = Tanh({a})")
        visible.append(name)
    return "\n".join(lines), visible[-1]


@settings(max_examples=15)
@given(st.data())
def test_nested_graphs_read_any_outer_value(device, data):
    nodes, result = nested_graph(data.draw, ["x", "biased"], 2, (f"v{n}" for n in itertools.count()))
    proto = model(
        f"""g ({ROW} x, bool p, bool q, int64 count, float[3] bias) => ({ROW} {result}) {{
        biased = Add(x, bias)
        {nodes}
    }}""",
        bias=normal(3, seed=9),
        mix=normal(3, 2),
        yes=np.array(True),
        third=np.array(1 / 3, np.float32),
    )
    runs = [
        {"x": normal(n, 3, seed=n), "p": np.array(p), "q": np.array(q), "count": np.array(count)}
        for n, p, q, count in [(2, True, False, 2), (4, False, True, 0), (2, False, False, 3), (3, True, True, 1)]
    ]
    assert_agrees(proto, device, *runs, runs[0] | {"bias": normal(3, seed=8)}, runs[0])


def test_a_branch_that_is_not_taken_is_not_run_and_may_differ_in_shape(device):
    proto = model(
        """g (float[n] x, int64 i) => (float[?] y) {
        n = Size(x)
        inside = Less(i, n)
        y = If(inside) <
            then_branch = t () => (float[1] p) { one = Gather(x, i) p = Unsqueeze(one, zero) },
            else_branch = e () => (float[?] q) { q = Concat<axis = 0>(x, x) }>
    }""",
        zero=np.array([0]),
    )
    assert_agrees(proto, device, *({"x": normal(n), "i": np.array(i)} for n, i in [(3, 1), (3, 7), (9, 7), (2, 2)]))


def test_a_loop_ends_by_its_count_or_its_condition(device):
    assert_agrees(RECURRENCE, device, recurrence(2, 3), recurrence(4, 40), recurrence(2, 99, 5), recurrence(2, 1))


@pytest.mark.parametrize("count", [0, -3])
@pytest.mark.parametrize("declared", ["float[3]", "float[]", ""])
def test_a_loop_that_never_runs(device, count, declared):
    proto = model(f"""g (float[3] x, int64 count) => (float[3] last, float[?,3] all) {{
        last, all = Loop(count, , x) <body = b (int64 i, bool c, float[3] s) => (bool c, float[3] r, {declared} o) {{
            r = Neg(s)
            o = Abs(s)
        }}>
    }}""")
    outputs = gg.InferenceSession(proto, device=device).run(None, {"x": normal(3), "count": count})
    assert_same(outputs, [normal(3), np.empty((0, 3), np.float32)])


def test_a_state_that_grows_and_a_counter_with_an_axis(device):
    proto = model(
        """g (float[n] x, int64[1] count) => (float[?] y) {
        y = Loop(count, yes, x) <body = b (int64[1] i, bool[1] c, float[?] s) => (bool[1] go, float[?] r) {
            go = Identity(c)
            picked = Gather(s, i)
            r = Concat<axis = 0>(s, picked)
        }>
    }""",
        yes=np.array([True]),
    )
    assert_agrees(proto, device, {"x": normal(2), "count": np.array([7])})


def test_a_fault_in_a_body_names_both_nodes_and_the_session_lives_on(device):
    session = gg.InferenceSession(
        model(
            """g (float[n] x, float[2] y) => (float[?] z) {
        [outer] z = Loop(two, , x) <body = b (int64 i, bool c, float[?] s) => (bool c, float[?] r) {
            [inner] r = Add(s, y)
        }>
    }""",
            two=np.array(2),
        ),
        device=device,
    )
    with pytest.raises(gg.InvalidArgument, match=r"'outer'.*'inner'"):
        session.run(None, {"x": [1, 2, 3], "y": [1, 2]})
    assert_same(session.run(None, {"x": [1, 2], "y": [1, 2]}), [np.float32([3, 6])])


@pytest.fixture
def interruptible():
    """A process started in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("how", ["terminate", "interrupt"])
def test_an_endless_loop_can_be_stopped(device, how, interruptible):
    session, options = gg.InferenceSession(RECURRENCE, device=device), gg.RunOptions()
    before = session.run(None, recurrence(2, 3))
    stop = _thread.interrupt_main if how == "interrupt" else lambda: setattr(options, "terminate", True)
    with pytest.raises(KeyboardInterrupt if how == "interrupt" else gg.InvalidState):
        threading.Timer(0.05, stop).start()
        session.run(None, recurrence(2, 2**63 - 1, np.inf), options)
    assert_same(session.run(None, recurrence(2, 3)), before)


@given(st.integers(-2, 1), st.integers(-2, 1), st.booleans(), st.booleans(), st.sampled_from([1, 3, 18]))
@settings(max_examples=12)
def test_scan_along_any_axis_in_either_direction(device, in_axis, out_axis, in_back, out_back, length):
    proto = model(f"""g (float[3] start, float[?,?] x, float[?] gain) => (float[3] last, float[?,?] all) {{
        computed = Tanh(x)
        last, all = Scan(start, computed, gain) <
            num_scan_inputs = 2, scan_input_axes = [{in_axis}, 0], scan_input_directions = [{+in_back}, 0],
            scan_output_axes = [{out_axis}], scan_output_directions = [{+out_back}],
            body = b (float[3] s, float[3] row, float k) => (float[3] r, float[3] o) {{
                scaled = Mul(row, k)
                r = Add(s, scaled)
                o = Sub(r, start)
            }}>
    }}""")
    x = np.ascontiguousarray(np.moveaxis(normal(length, 3), 0, in_axis))
    assert_agrees(proto, device, {"start": normal(3, seed=1), "x": x, "gain": normal(length, seed=2)})


def test_scan_of_nothing_and_of_unequal_lengths(device):
    session = gg.InferenceSession(
        model("""g (float[?,2] a, float[?,2] b) => (float[2,?] y) {
        y = Scan(a, b) <num_scan_inputs = 2, scan_output_axes = [1],
                        body = b (float[2] p, float[2] q) => (float[2] r) { r = Add(p, q) }>
    }"""),
        device=device,
    )
    assert_same(session.run(None, {"a": normal(0, 2), "b": normal(0, 2)}), [normal(2, 0)])
    with pytest.raises(gg.InvalidArgument, match=r"differ in length: \[2, 3\]"):
        session.run(None, {"a": normal(2, 2), "b": normal(3, 2)})


@pytest.mark.parametrize("direction", [0, 1])
def test_scan_of_opset_8_with_a_length_for_each_batch(device, direction):
    proto = model(
        f"""g (int64[2] lengths, float[2,3] start, float[2,4,3] x) => (float[2,3] last, float[2,4,3] all) {{
        last, all = Scan(lengths, start, x) <num_scan_inputs = 1, directions = [{direction}],
            body = b (float[3] s, float[3] row) => (float[3] r, float[3] o) {{ r = Add(s, row) o = Neg(r) }}>
    }}""",
        opset=8,
    )
    session = gg.InferenceSession(proto, device=device)
    start, x, sums = normal(2, 3), normal(2, 4, 3, seed=1), np.zeros((2, 4, 3), np.float32)
    for batch, length in enumerate([4, 2]):
        sums[batch, :length] = start[batch] + x[batch, :length][:: -1 if direction else 1].cumsum(0)
    assert_same(session.run(None, {"lengths": [4, 2], "start": start, "x": x}), [sums[[0, 1], [3, 1]], -sums])


def test_carried_and_gathered_values_stay_on_the_device(gpu, monkeypatch):
    fetched, fetch = [], DeviceArray.__array__
    monkeypatch.setattr(DeviceArray, "__array__", lambda x, *a, **k: fetched.append(x.shape) or fetch(x, *a, **k))
    assert_agrees(RECURRENCE, gpu, recurrence(4, 20), host="forbid")
    assert fetched == [(4, 3), (20, 4, 3)]


def test_a_large_feed_that_a_body_reads(device):
    proto = model(
        """g (float[n,80] table, float[80] x) => (float[80] y) {
        y = Loop(three, , x) <body = b (int64 i, bool c, float[80] s) => (bool go, float[80] r) {
            go = Identity(c)
            row = Gather(table, i)
            r = Add(s, row)
        }>
    }""",
        three=np.array(3),
    )
    assert_agrees(proto, device, *({"table": normal(70, 80, seed=n).T.copy().T, "x": normal(80)} for n in range(2)))


@pytest.mark.parametrize(
    "source",
    [
        "h = MatMul(x, w)",
        "h = Loop(two, , x) <body = b (int64 i, bool c, float[2,3] s) => (bool c, float[2,3] r) { r = MatMul(s, w) }>",
    ],
    ids=["computed", "carried"],
)
@pytest.mark.parametrize(
    "culprit",
    [
        "[culprit] found = NonZero(h) y = Cast<to = 1>(found)",
        "[culprit] wide = Cast<to = 11>(h) [culprit] e = Exp(wide) [culprit] n = Cast<to = 1>(e) y = MatMul(n, w)",
        "top = MatMul(h, w) s = ReduceMax<keepdims = 0>(top) c = Cast<to = 9>(s) "
        "[culprit] y = If(c) <then_branch = t () => (float[] p) { p = Neg(h) }, "
        "else_branch = e () => (float[] q) { q = Abs(h) }>",
    ],
    ids=["eager", "float64", "branch"],
)
def test_a_forbidden_trip_to_the_host_names_the_node(gpu, source, culprit):
    proto = model(f"g (float[2,3] x) => (float[?,?] y) {{ {source} {culprit} }}", w=normal(3, 3), two=np.array(2))
    with pytest.raises(gg.Error, match="culprit"):
        gg.InferenceSession(proto, device=gpu, host="forbid").run(None, {"x": normal(2, 3)})
    assert len(gg.InferenceSession(proto, device="cpu", host="forbid").run(None, {"x": normal(2, 3)})) == 1


def test_a_branch_on_a_feed_is_no_trip_to_the_host(gpu):
    proto = model(
        """g (float[2,3] x, bool c) => (float[2,3] y) {
        h = MatMul(x, w)
        y = If(c) <then_branch = t () => (float[2,3] p) { p = Neg(h) },
                   else_branch = e () => (float[2,3] q) { q = Abs(h) }>
    }""",
        w=normal(3, 3),
    )
    assert_agrees(proto, gpu, *({"x": normal(2, 3), "c": np.array(c)} for c in (True, False)), host="forbid")
