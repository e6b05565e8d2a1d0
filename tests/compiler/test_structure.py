"""The primitives that move, select, reduce and sort, against numpy in float64."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from plan_trials import assert_matches, run, wide

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.testing import strategies as gs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DTYPES = st.sampled_from([np.float32, np.float32, np.int64, np.uint8, np.bool_, np.float16])
NUMBERS = st.sampled_from([np.float32, np.float32, np.int64, np.int32])
LONG_SIDES = st.lists(st.sampled_from([1, 3, 8, 64, 300]), min_size=1, max_size=3).filter(lambda s: np.prod(s) < 30000)
RANKED = gs.shapes(min_rank=1) | LONG_SIDES.map(tuple)


def axis_of(x):
    return st.integers(-x.ndim, x.ndim - 1)


def check(data, device, name, *arrays, **keywords):
    """The function of this name in both namespaces."""
    expected = getattr(np, name)(*arrays, **keywords)
    assert_matches(
        run(data, device, lambda *x: getattr(xp, name)(*x, **keywords), *arrays), expected, expected.dtype, rtol=0
    )


@given(data=st.data(), x=gs.arrays(dtype=DTYPES))
def test_transpose_then_reshape(device, data, x):
    axes, shape = data.draw(st.permutations(range(x.ndim))), data.draw(st.permutations(x.shape))
    joined = data.draw(st.integers(0, x.ndim))
    shape = (int(np.prod(shape[:joined])), *shape[joined:])
    actual = run(data, device, lambda x: xp.reshape(xp.permute_dims(x, axes), shape), x)
    assert_matches(actual, x.transpose(axes).reshape(shape), x.dtype, rtol=0)


@given(data=st.data(), x=gs.arrays(dtype=DTYPES))
def test_slice(device, data, x):
    key = data.draw(gs.slices(x.shape))
    assert_matches(run(data, device, lambda x: x[key], x), x[key], x.dtype, rtol=0)


@given(data=st.data(), shapes=gs.broadcast_pairs())
def test_broadcast(device, data, shapes):
    check(data, device, "broadcast_to", data.draw(gs.arrays(shapes[0], DTYPES)), shape=np.broadcast_shapes(*shapes))


@given(
    data=st.data(),
    x=gs.arrays(gs.shapes(min_rank=1), DTYPES),
    sizes=st.lists(st.integers(0, 8), min_size=1, max_size=3),
)
def test_concat(device, data, x, sizes):
    axis = data.draw(axis_of(x)) % x.ndim
    parts = [x, *(data.draw(gs.arrays((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)) for size in sizes)]
    actual = run(data, device, lambda x, *rest: xp.concat([xp.maximum(x, x), *rest, x], axis=axis), *parts, weights=[1])
    assert_matches(actual, np.concatenate([*parts, x], axis), x.dtype, rtol=0)


@given(
    data=st.data(),
    x=gs.arrays(gs.shapes(min_rank=1, max_side=4), DTYPES),
    mode=st.sampled_from(["constant", "constant", "edge", "reflect", "wrap"]),
)
def test_pad(device, data, x, mode):
    assume(x.size or mode == "constant")
    pads = [data.draw(st.just((0, 0)) | st.tuples(st.integers(0, 5), st.integers(0, 2))) for _ in x.shape]
    expected = np.pad(x, pads, mode, **({"constant_values": 1} if mode == "constant" else {}))
    assert_matches(run(data, device, lambda x: xp.pad(x, pads, mode=mode, value=1), x), expected, x.dtype, rtol=0)


@given(data=st.data(), x=gs.arrays(gs.shapes(min_rank=1, max_rank=1, max_side=40)))
def test_iota(device, data, x):
    assert_matches(
        run(data, device, lambda x: xp.arange(3, 3 - 2 * x.shape[0], -2) + x, x), 3 - 2 * np.arange(len(x)) + wide(x)
    )


@given(
    data=st.data(),
    x=gs.arrays(gs.shapes(min_rank=1, max_rank=4, max_side=8, empty=False), DTYPES),
    shape=gs.shapes(max_rank=3),
)
def test_take(device, data, x, shape):
    axis = data.draw(axis_of(x))
    indices = data.draw(gs.arrays(shape, np.int32, low=-x.shape[axis], high=x.shape[axis] - 1))
    check(data, device, "take", x, indices, axis=axis)


@given(data=st.data(), x=gs.arrays(gs.shapes(min_rank=1, empty=False), DTYPES), count=st.integers(0, 4))
def test_take_along_axis(device, data, x, count):
    axis = data.draw(axis_of(x)) % x.ndim
    indices = data.draw(
        gs.arrays((*x.shape[:axis], count, *x.shape[axis + 1 :]), np.int64, low=0, high=x.shape[axis] - 1)
    )
    check(data, device, "take_along_axis", x, indices, axis=axis)


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_index_computed_out_of_range_raises_and_does_no_harm(device, index):
    lookup = gg.jit(lambda table, x: table[x.astype(np.int64)], device=device, host="forbid")
    table = np.float32([10, 11, 12, 13, 14])
    with pytest.raises(gg.OutOfRange, match=f"index {index} is out of range for an axis of size 5"):
        lookup(table, np.float32([0, index]))
    assert lookup(table, np.float32([4, -5])).tolist() == [14, 10]


def test_no_index_is_in_range_of_an_empty_axis(device):
    with pytest.raises(gg.OutOfRange):
        gg.jit(lambda table, at: table[at], device=device)(np.zeros((0, 3), np.float32), np.array([0]))


@given(
    data=st.data(),
    x=gs.arrays(gs.shapes(min_rank=1, max_rank=5, empty=False), NUMBERS),
    count=st.integers(0, 7),
    combine=st.sampled_from(["replace", "sum", "prod", "max", "min"]),
)
def test_scatter_applies_repeated_indices_in_order(device, data, x, count, combine):
    rows = data.draw(gs.arrays((count, 1), np.int64, low=-len(x), high=len(x) - 1))
    updates, expected = data.draw(gs.arrays((count, *x.shape[1:]), x.dtype)), wide(x).copy()
    apply = {"replace": lambda _, b: b, "sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[
        combine
    ]
    for (row,), update in zip(rows, updates):
        expected[row] = apply(expected[row], update)
    assert_matches(
        run(data, device, lambda *x: xp.put_nd(*x, combine=combine), x, rows, updates), expected, x.dtype, scale=4
    )


def test_long_rows(device):
    x = np.float32(np.random.default_rng(0).integers(0, 3, 300_007))
    x[-2] = 5
    sums, total, last = gg.jit(lambda x: (xp.cumulative_sum(x), xp.sum(x), xp.argmax(x)), device=device)(x)
    assert_matches(sums, wide(x).cumsum(), rtol=0)
    assert (total, last) == (wide(x).sum(), len(x) - 2)


def test_more_workgroups_than_one_row_of_the_grid_holds(device):
    total = gg.jit(lambda x: xp.max(xp.abs(x[:, None] - x), axis=1), device=device)(np.float32(np.arange(4099)))
    assert_matches(total, np.maximum(np.arange(4099), np.arange(4099)[::-1]), rtol=0)


def test_large_scatter(device):
    x, rows = np.zeros((5000, 4), np.float32), np.random.default_rng(0).permutation(5000)[:2000, None]
    updates, expected = np.arange(8000, dtype=np.float32).reshape(2000, 4), x.copy()
    expected[rows[:, 0]] = updates
    assert_matches(gg.jit(xp.put_nd, device=device, host="forbid")(x, rows, updates), expected, rtol=0)


@pytest.mark.parametrize("kind", ["sum", "mean", "prod", "max", "min"])
@given(data=st.data(), shape=gs.shapes() | RANKED, dtype=NUMBERS, special=st.booleans())
def test_reduce(device, kind, data, shape, dtype, special):
    span = {"low": 0.98, "high": 1.02} if kind == "prod" and dtype == np.float32 else {}
    x = data.draw(gs.arrays(shape, np.float32 if kind == "mean" else dtype, non_finite=special and not span, **span))
    axes = tuple(axis for axis in range(x.ndim) if data.draw(st.booleans()))
    lowest, highest = (-np.inf, np.inf) if x.dtype == np.float32 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    start = {"max": {"initial": lowest}, "min": {"initial": highest}}.get(kind, {})
    expected = getattr(np, kind)(wide(x), axes, **start)
    actual = run(data, device, lambda x: getattr(xp, kind)(x, axis=axes), x)
    terms = x.size // max(actual.size, 1)
    assert_matches(
        actual,
        expected,
        np.float32 if x.dtype == np.float32 else expected.dtype,
        scale=terms**0.5 if kind == "sum" else 1,
    )


@given(
    data=st.data(),
    x=gs.arrays(RANKED, st.sampled_from([np.float32, np.int64, np.uint8, np.bool_]), non_finite=True),
    name=st.sampled_from(["argmax", "argmin"]),
)
def test_the_first_extreme_is_found(device, data, x, name):
    axis = data.draw(axis_of(x))
    assume(x.shape[axis])
    check(data, device, name, x, axis=axis)


@given(data=st.data(), x=gs.arrays(RANKED, NUMBERS))
def test_cumulative_sum(device, data, x):
    axis = data.draw(axis_of(x))
    assert_matches(
        run(data, device, lambda x: xp.cumulative_sum(x, axis=axis, dtype=x.dtype), x),
        wide(x).cumsum(axis),
        x.dtype,
        scale=10,
    )


@given(data=st.data(), x=gs.arrays(RANKED, NUMBERS, non_finite=True), descending=st.booleans())
def test_argsort_is_stable(device, data, x, descending):
    axis = data.draw(axis_of(x))
    keys = np.nan_to_num(wide(x), nan=1e300, posinf=1e200, neginf=-1e200)
    expected = np.argsort(-keys if descending else keys, axis, kind="stable")
    assert_matches(run(data, device, lambda x: xp.argsort(x, axis=axis, descending=descending), x), expected, np.int64)


@given(data=st.data(), x=gs.arrays(RANKED, low=-30, high=30), masked=st.booleans())
def test_softmax(device, data, x, masked):
    x, axis = np.where(masked & (x < -15), -np.inf, x), data.draw(axis_of(x))
    powers = np.exp(wide(x))
    assert_matches(run(data, device, lambda x: xp.softmax(x, axis=axis), x), powers / powers.sum(axis, keepdims=True))


@given(data=st.data(), x=gs.arrays(RANKED), centre=st.booleans())
def test_normalize(device, data, x, centre):
    centred = wide(x) - centre * wide(x).mean(-1, keepdims=True)
    expected = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 0.01)
    assert_matches(run(data, device, lambda x: xp.normalize(x, epsilon=0.01, centre=centre), x), expected, scale=1)


@pytest.mark.parametrize("length", [3, 40])
def test_scan(device, length):
    def step(carry, row, gain):
        total = xp.tanh(carry[0] * gain + row[0])
        return (total,), (total * 2,)

    x, gain, total, rows = (
        np.float32(np.cos(np.arange(length * 4))).reshape(length, 4),
        np.float32(0.5),
        np.zeros(4),
        [],
    )
    for row in x:
        total = np.tanh(total * 0.5 + row)
        rows.append(total * 2)
    (last,), (stacked,) = gg.jit(lambda x, gain: xp.scan(step, [xp.zeros(4)], [x], gain), device=device)(x, gain)
    assert_matches(last, total, scale=1)
    assert_matches(stacked, rows, scale=1)
