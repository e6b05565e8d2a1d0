"""Symbolic sizes, the reuse of traces, and `jit` as its users meet it."""

import itertools
import operator
import pickle
import re
import threading
import types
import weakref
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from plan_trials import assert_matches, wide

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.compiler.memory_planning import shared_layout
from ggml_py.compiler.views import Buffer
from ggml_py.ir.guard_checker import GuardChecker
from ggml_py.ir.guards import RELATIONS, bind
from ggml_py.ir.sizes import Scope, evaluate
from ggml_py.raw import checked

OPERATIONS = st.sampled_from([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max])
EXPRESSIONS = st.recursive(st.sampled_from("abc") | st.integers(-4, 9), lambda part: st.tuples(OPERATIONS, part, part))
TRIPLES = st.tuples(*[st.integers(0, 12)] * 3)


def value_of(expression, names):
    if isinstance(expression, tuple):
        return expression[0](*(value_of(part, names) for part in expression[1:]))
    return names.get(expression, expression)


@settings(max_examples=300)
@given(expression=EXPRESSIONS, first=TRIPLES, others=st.lists(TRIPLES, min_size=5, max_size=5))
def test_a_size_is_right_wherever_its_guards_hold(expression, first, others):
    scope = Scope(first)
    try:
        size = value_of(expression, {name: scope.symbol(at) for at, name in enumerate("abc")})
    except ZeroDivisionError:
        assume(False)
    assert bind(scope.guards, [SimpleNamespace(shape=first)]) is not None
    for values in (first, *others):
        if (symbols := bind(scope.guards, [SimpleNamespace(shape=values)])) is not None:
            assert evaluate(size, symbols) == value_of(expression, dict(zip("abc", values)))


@settings(max_examples=300)
@given(
    questions=st.lists(st.tuples(st.sampled_from(list(RELATIONS.values())), EXPRESSIONS, EXPRESSIONS), max_size=4),
    first=st.tuples(*[st.integers(0, 4)] * 3),
)
def test_merged_guards_hold_where_the_recorded_ones_do(questions, first):
    scope = Scope(first)
    names = {name: scope.symbol(at) for at, name in enumerate("abc")}
    try:
        for relation, left, right in questions:
            relation(value_of(left, names), value_of(right, names))
    except ZeroDivisionError:
        assume(False)
    checker = GuardChecker(scope.guards, len(first))
    for shape in itertools.product(range(5), repeat=3):
        assert checker.bind([shape], []) == bind(scope.guards, [SimpleNamespace(shape=shape)])


@given(
    lives=st.lists(
        st.tuples(st.integers(0, 80), st.integers(0, 40), st.integers(1, 99), st.integers(1, 99)), min_size=1
    )
)
def test_buffers_that_live_together_never_overlap_at_other_sizes(lives):
    buffers = {Buffer(np.dtype(np.uint8), size): (start, start + span, later) for start, span, size, later in lives}
    stack = shared_layout([[buffer for buffer, life in buffers.items() if step in life[:2]] for step in range(121)])
    sizes = np.array([buffers[buffer][2] for buffer in stack.buffers])
    for step in range(121):
        places = zip(stack.buffers, stack.starts(sizes, 1 << 40), sizes)
        spans = sorted(
            (at, at + size) for buffer, at, size in places if buffers[buffer][0] <= step <= buffers[buffer][1]
        )
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))


def test_one_trace_serves_many_shapes(device):
    traced = []

    @gg.jit(device=device)
    def halves(x):
        traced.append(x.shape)
        return xp.reshape(x, (x.shape[0] * 2, -1))[1:] * 2

    for rows in (3, 4, 9, 5, 200, 4, 3):
        x = np.float32(np.arange(rows * 6)).reshape(rows, 6)
        assert_matches(halves(x), x.reshape(-1, 3)[1:] * 2)
    assert len(traced) == 2  # once with today's sizes, and once when the rows are seen to vary


def test_a_branch_on_a_size_or_a_value_is_followed(device):
    function = gg.jit(lambda x, flip: (-x if flip else x) + (x.shape[0] > 3), device=device)
    for size, flip in [(2, True), (3, True), (5, True), (5, False), (3, False), (2, True)]:
        assert function(np.ones(size, np.float32), np.array(flip)).tolist() == [(-1 if flip else 1) + (size > 3)] * size


def test_arguments_and_results_may_be_nested(device):
    @gg.jit(device=device)
    def function(pair, *, scale, extra):
        return {"sum": (pair[0] + pair[1]) * scale, "rest": [extra["x"], None, scale]}

    x = np.float32([1, 2])
    for scale in (2, 3):
        result = function((x, x), scale=scale, extra={"x": x})
        assert result["sum"].tolist() == [2 * scale, 4 * scale]
        assert result["rest"][1:] == [None, scale]
        assert result["rest"][0].tolist() == [1, 2]
        assert not np.shares_memory(result["rest"][0], x)


class Exported:
    """Hashable by identity, as tensors are."""

    def __init__(self, values):
        self.values = values


class WithArray(Exported):
    def __array__(self, dtype=None, copy=None):
        return self.values


class WithDlpack(Exported):
    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)


@pytest.mark.parametrize("wrap", [WithArray, WithDlpack, gg.OrtValue.ortvalue_from_numpy])
def test_arrays_of_other_libraries_are_arrays(device, wrap):
    traced, values = [], np.float32([1, 2])
    double, x = gg.jit(lambda pair: traced.append(1) or pair[0] * 2, device=device), wrap(values)
    assert double([x]).tolist() == [2, 4]
    values *= 10
    assert (double([x]).tolist(), len(traced)) == ([20, 40], 1)
    assert gg.jit(lambda y: y + x, device=device)(values).tolist() == [20, 40]


def test_an_object_that_was_changed_is_traced_again():
    traced, layer = [], Exported(np.float32([1, 2]))
    layer.inner, layer.lock, layer.itself = Exported({"shift": 0.0}), threading.Lock(), layer
    layer.scale, layer.activation = WithDlpack(np.float32([1])), gg.jit(lambda x: x, device="cpu")

    @gg.jit(device="cpu")
    def apply(x, layer, dtype):
        traced.append(1)
        return layer.activation(x * layer.values * layer.scale + layer.inner.values["shift"]).astype(dtype)

    def results():
        first, second = (apply(np.float32([1, 1]), layer, np.int32).tolist() for _ in range(2))
        assert first == second
        return first

    assert results() == [1, 2]
    layer.values[0] = 3
    assert results() == [3, 2]
    layer.inner.values["shift"] = 1.0
    assert results() == [4, 3]
    layer.scale.values[0] = 2
    assert results() == [7, 5]
    layer.activation = lambda x: -x
    assert (results(), len(traced)) == ([-7, -5], 5)


class Unreadable(Exported):
    def __array__(self, dtype=None, copy=None):
        raise RuntimeError("it needs gradients")


class WithoutState(Exported):
    def __getstate__(self):
        return {}


def deep(values):
    holder = Exported(values)
    for _ in range(2000):
        holder.next = Exported(getattr(holder, "next", None))
    return holder


@pytest.mark.parametrize(
    "hold", [Unreadable, WithoutState, deep, lambda values: Exported(types.MappingProxyType(values))]
)
def test_a_change_is_seen_wherever_it_hides(hold):
    values, apply = {"scale": 2.0}, gg.jit(lambda x, outer: x * outer.values.values["scale"], device="cpu")
    outer = Exported(hold(values))
    assert apply(np.float32(1), outer) == 2
    values["scale"] = 3.0
    assert apply(np.float32(1), outer) == 3


def test_an_object_s_earlier_weights_are_let_go():
    layer, copies = Exported(np.ones((64, 64), np.float32)), []

    @gg.jit(device="cpu")
    def apply(x, layer):
        copies.append(weakref.ref((weights := xp.asarray(layer.values)).node))
        return x + weights

    for step in range(1, 4):
        assert apply(np.zeros((64, 64), np.float32), layer)[0, 0] == step
        layer.values += 1
    assert [copy() is not None for copy in copies] == [False, False, True]


def test_traces_share_a_copy_of_weights_that_have_not_changed(device):
    w, nodes = np.ones((128, 128), np.float32), []
    layer = gg.jit(lambda x: nodes.append((weights := xp.asarray(w)).node) or x @ weights, device=device)
    for shape in (20, 128), (2, 3, 128), (128,):
        assert (layer(np.ones(shape, np.float32)) == 128).all()
    w[1, 1] = 2  # which no sample of its elements meets
    assert layer(np.ones((1, 1, 1, 128), np.float32))[0, 0, 0, :2].tolist() == [128, 129]
    assert [node is nodes[0] for node in nodes] == [True, True, True, False]
    assert (layer(np.ones((20, 128), np.float32)) == 128).all()


def test_named_tuples_and_ordered_dicts_hold_arrays():
    pair, traced = namedtuple("Pair", "first second"), []
    swap = gg.jit(lambda p: traced.append(1) or OrderedDict(out=pair(p.second * 2, p.first)), device="cpu")
    for number in (1, 2):
        result = swap(pair(np.float32([number]), np.float32([5])))
        assert type(result) is OrderedDict
        assert (result["out"].first.tolist(), result["out"].second.tolist(), len(traced)) == ([10], [number], 1)


def test_numpy_cannot_read_a_symbolic_array():
    with pytest.raises(gg.InvalidType, match=r"value\(\)"):
        gg.jit(lambda x: np.asarray(x), device="cpu")(np.ones(3))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_boolean_mask_says_which_keys_are_seen(device, dtype):
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 5, 8)).astype(dtype)
    mask = np.tri(5, k=-1, dtype=bool)
    powers = np.exp(wide(q) @ wide(k).mT / 8**0.5) * mask
    expected = powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300) @ wide(v)
    for y in (
        gg.jit(xp.attention, device=device)(q, k, v, mask),
        gg.jit(lambda *operands: xp.attention(*operands, mask), device=device)(q, k, v),
    ):
        assert y.dtype == dtype
        np.testing.assert_allclose(y, expected, atol=20 * np.finfo(dtype).eps)
    with pytest.raises(gg.InvalidType, match="not int64"):
        gg.jit(xp.attention, device=device)(q, k, v, np.int64(mask))


def test_one_jitted_function_calls_another(device):
    double = gg.jit(lambda x: x * 2, device=device)
    assert gg.jit(lambda x: double(x + 1), device=device)(np.float32([1, 2])).tolist() == [4, 6]


def test_the_function_in_the_manual(device):
    layer = gg.jit(lambda x, w, b: xp.maximum(x @ w + b, 0), device=device)
    x, w, b = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((2, 3, 1, 2, 5), (5, 4), 4))
    assert_matches(layer(x, w, b), np.maximum(wide(x) @ w + b, 0), scale=1)
    assert {step.where for step in layer.explain(x, w, b)} == {device}


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x @ x, gg.InvalidArgument, r"cannot multiply matrices \[2, 3\] and \[2, 3\]"),
        (lambda x: x + x.T, gg.InvalidArgument, "do not broadcast"),
        (lambda x: xp.reshape(x, (4, -1)), gg.InvalidArgument, "cannot reshape"),
        (lambda x: xp.sum(x, axis=2), gg.InvalidArgument, "axis 2 is out of range for rank 2"),
        (lambda x: x[2], gg.OutOfRange, "index 2 is out of range"),
        (lambda x: x[x], gg.InvalidType, "indices must be integers"),
        (lambda x: x & x, gg.InvalidType, "needs integers"),
        (lambda x: xp.zeros(2**50) + x[0, 0], gg.Error, "no room|more elements"),
    ],
)
def test_mistakes_are_named(device, function, error, message):
    with pytest.raises(error, match=message):
        gg.jit(function, device=device)(np.ones((2, 3), np.float32))


def test_an_array_does_not_outlive_its_trace():
    leaked = []
    gg.jit(leaked.append, device="cpu")(np.ones(2, np.float32))
    with pytest.raises(gg.InvalidState, match="outside"):
        leaked[0] + 1
    with pytest.raises(gg.InvalidState, match="outside"):
        gg.jit(lambda x: x + leaked[0], device="cpu")(np.ones(2, np.float32))


def test_float64_goes_to_the_host_unless_forbidden(gpu):
    def function(x):
        return ((x * 2).astype(np.float64) + 1e-12 - 2).astype(np.float32) * 1e12

    x = np.ones(2, np.float32)
    assert gg.jit(function, device=gpu)(x) == pytest.approx(1, rel=1e-3)
    assert "have no float64" in str(gg.jit(function, device=gpu).explain(x))
    with pytest.raises(gg.Unsupported, match="would leave the GPU"):
        gg.jit(function, device=gpu, host="forbid")(x)


def test_threads_share_a_function(device):
    function = gg.jit(lambda x: xp.sum(x * 2, axis=1), device=device)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: function(np.full((2 + n % 5, 3), n, np.float32)), range(100)))
    assert [result.tolist() for result in results] == [[6 * n] * (2 + n % 5) for n in range(100)]


def test_one_recording_serves_every_size_and_address(gpu):
    function, x = gg.jit(lambda x: xp.cumulative_sum(x + 1) * 2, device=gpu), np.zeros(70_000, np.float32)
    for size in (2, 9):
        function(x[:size])
    with mock.patch.object(checked, "ggml_backend_vk_commands_new", side_effect=AssertionError):
        for size, value in [(9, 1), (9, 2), (5, 3), (70_000, 4), (300, 5)]:
            assert function(x[:size] + value).tolist() == [2 * (value + 1) * (at + 1) for at in range(size)]


def test_the_manual_runs(capsys):
    (block,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/arrays.md").read_text("utf-8"), re.DOTALL
    )
    exec(block, {})
    assert "total" in capsys.readouterr().out


USES_OF_A_SIZE = """n == 3.0; n != 3.0; n > 2.5; 3.5 <= n; n * 0.5; n + 0.5; n - 0.5; 0.5 - n; n / 2; 1 / n
    n / n; n // 1.5; 7.5 // n; n % 1.5; 7.5 % n; n**2; n**-0.5; 2**n; n >> 1; 1 << n; n & 1; 8 | n; n ^ 1; ~n; +n
    round(n); divmod(n, 3)[1]; n.bit_length(); np.sqrt(n); np.float32(2) * n; (np.arange(3) / n).sum()
    n in {3, 5}; {3: 7}.get(n, 1); str(n) == "3"; f"{n:02d}" == "03"; (n, 1) in {(3, 1)}"""


@pytest.mark.parametrize("use", re.split(r"[;\n] +", USES_OF_A_SIZE))
def test_a_size_acts_as_its_integer(use):
    scaled = gg.jit(lambda x: x * eval(use, {"np": np, "n": x.shape[0]}), device="cpu")
    for n in 2, 4, 3, 5, 4:
        np.testing.assert_allclose(scaled(np.ones(n, np.float32)), eval(use, {"np": np, "n": n}), 1e-6)


@gg.jit(device="cpu")
def doubled(x):
    return 2 * x


def test_a_function_can_be_pickled():
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    negated = pickle.loads(pickle.dumps(gg.jit(operator.neg, device="cpu")))
    assert negated(np.arange(3)).tolist() == [0, -1, -2]
