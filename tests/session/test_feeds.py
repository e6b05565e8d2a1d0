import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from small_models import assert_same, model, normal

import ggml_py as gg


def echo(declared, feed):
    session = gg.InferenceSession(model(f"g ({declared} x) => ({declared} x) {{}}", opset=23), device="cpu")
    return session.run(None, {"x": feed})[0]


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "disguise",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        unaligned,
        np.ma.array,
        lambda x: x.astype(">f4"),
        lambda x: x.astype(float),
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        lambda x: x.repeat(2, 1)[:, ::2],
        lambda x: tuple(x),
        lambda x: np.broadcast_to(x, x.shape),
        gg.OrtValue.ortvalue_from_numpy,
    ],
)
def test_any_form_of_the_same_numbers(device, disguise):
    x = normal(4, 3)
    session = gg.InferenceSession(model("g (float[n,3] x) => (float[n,3] y) { y = Add(x, x) }"), device=device)
    assert_same(session.run(None, {"x": disguise(x)}), [normal(4, 3) * 2])
    np.testing.assert_array_equal(x, normal(4, 3))


@pytest.mark.parametrize(
    ("declared", "feed", "expected"),
    [
        ("int64[2]", np.array([3.0, -2.0]), np.array([3, -2])),
        ("int64[2]", [2**62 + 1, 1.0], np.array([2**62 + 1, 1])),
        ("uint64[1]", [2**64 - 1], np.array([2**64 - 1], np.uint64)),
        ("int32[1,2]", [[1, 2]], np.int32([[1, 2]])),
        ("int64", 16000, np.array(16000)),
        ("int64", np.array([16000]), np.array([16000])),
        ("bool[2]", [1, 0], np.array([True, False])),
        ("float[3]", [np.inf, np.nan, 0.1], np.float32([np.inf, np.nan, 0.1])),
        ("float[2]", np.array([True, False]), np.float32([1, 0])),
        ("float[0]", [], np.float32([])),
        ("float16[1]", np.float32([0.1]), np.float16([0.1])),
        ("bfloat16[2]", [1.5, 3], np.array([1.5, 3], ml_dtypes.bfloat16)),
        ("float4e2m1[2]", [1.4, -6.0], np.array([1.5, -6], ml_dtypes.float4_e2m1fn)),
        ("int4[2]", [7, -8], np.array([7, -8], ml_dtypes.int4)),
        ("string[2]", np.array(["a", "é"]), np.array(["a", "é"], object)),
        ("string[1]", [b"a"], np.array(["a"], object)),
    ],
)
def test_conversions(declared, feed, expected):
    np.testing.assert_array_equal(echo(declared, feed), expected, strict=True)


@pytest.mark.parametrize(
    ("declared", "feed", "message"),
    [
        ("int64[2]", np.array([1, 2.5]), "must be int64.* 2.5"),
        ("int64[1]", [2.5], "must be int64.* 2.5"),
        ("int64[1]", [float("nan")], "must be int64"),
        ("int64[1]", np.array([np.inf]), "must be int64.* inf"),
        ("int64[1]", [2**70], "must be int64"),
        ("int32[1]", [2**31], "must be int32.* 2147483648"),
        ("uint8[1]", np.int8([-1]), "must be uint8.* -1"),
        ("bool[1]", [2], "must be bool.* 2"),
        ("float[1]", [1e39], r"must be float32.* 1e\+39"),
        ("float[1]", [2**24 + 1], "must be float32.* 16777217"),
        ("float16[1]", np.float32([1e5]), "must be float16"),
        ("float4e2m1[1]", [100.0], "must be float4"),
        ("int4[1]", [8], "must be int4"),
        ("float[1]", [1j], "must be float32, and is complex"),
        ("float[1]", ["1"], "must be float32, and is <U1"),
        ("float[1]", [None], "must be float32, and is object"),
        ("string[1]", [1], "must be strings"),
        ("float[1]", None, r"must be tensor\(float\), not NoneType"),
        ("float[2,?]", [[1], [1, 2]], "is no array"),
        ("float[n,3]", normal(2, 4), r"must have shape \['n', 3\], and has \[2, 4\]: axis 1"),
        ("float[n,3]", normal(3), r"must have shape \['n', 3\], and has \[3\]: rank 1, not 2"),
        ("float", normal(2), r"must have shape \[\]"),
        ("seq(float[1])", normal(2, 1), "must be seq"),
        ("seq(int64[1])", [[1], [0.5]], "must be int64"),
        ("map(int64, float)", {0.5: 1}, "must be int64"),
    ],
)
def test_refusals_name_the_input_what_was_expected_and_what_came(declared, feed, message):
    with pytest.raises((gg.InvalidArgument, gg.InvalidType), match=f"input 'x' {message}"):
        echo(declared, feed)


INTEGERS = st.sampled_from([np.dtype(kind + size) for kind in "iu" for size in "1248"])


@settings(max_examples=200)
@given(arrays.arrays(INTEGERS | arrays.floating_dtypes(), 1), INTEGERS)
def test_an_integer_input_takes_exactly_the_values_that_it_can_hold(feed, dtype):
    number, limits = feed.item(), np.iinfo(dtype)
    if limits.min <= number <= limits.max and number == int(number):
        assert echo(f"{dtype}[1]", feed).tolist() == [number]
    else:
        with pytest.raises(gg.InvalidArgument):
            echo(f"{dtype}[1]", feed)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a"], "nothing is fed for 'b'"),
        (["a", "b", "c"], "no input named 'c'"),
        (["a", "B"], r"no input named 'B'; nothing is fed for 'b'. The model needs \['a', 'b'\]"),
    ],
)
def test_wrong_names(names, message):
    session = gg.InferenceSession(model("g (float a, float b, optional(float) o) => (float y) { y = Add(a, b) }"))
    with pytest.raises(ValueError, match=message):
        session.run(None, dict.fromkeys(names, 1.0))
    with pytest.raises(gg.InvalidType, match="dict"):
        session.run(None, [1.0, 2.0])
    assert session.run(None, {"b": 1, "a": 2}) == [3]


def test_sizes_of_minus_one_and_sizes_of_one_name_are_free(device):
    proto = model("g (float[n] a, float[n] b, float[1] c) => (float[1] y) { y = Concat<axis = 0>(a, b, c) }")
    proto.graph.input[2].type.tensor_type.shape.dim[0].dim_value = -1
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.INT8, [7, 7]))
    session = gg.InferenceSession(proto, device=device)
    for sizes in (2, 2, 2), (2, 3, 4):
        parts = list(map(normal, sizes))
        assert_same(session.run(None, dict(zip("abc", parts))), [np.concatenate(parts)])


def test_a_map_passes_through():
    assert echo("map(string, double)", {"a": 1, "b": 0.1}) == {"a": 1.0, "b": 0.1}


@pytest.mark.parametrize(("name", "dtype"), [("uint8", np.uint8), ("int64", np.int64), ("int4", ml_dtypes.int4)])
def test_a_feed_from_another_process_is_as_good_as_any(device, name, dtype):
    """Pickle gives an array a dtype that is equal to numpy's own, and another object."""
    x = np.array([2**40 + 200, 2**40 + 3, 2**40 + 200]).astype(dtype)
    proto = model(f"g ({name}[3] x) => (float[3] y, {name}[2] u) {{ y = Cast<to = 1>(x) u = Unique(x) }}", opset=21)
    y, u = gg.InferenceSession(proto, device=device).run(None, {"x": pickle.loads(pickle.dumps(x))})
    assert (y.tolist(), u.tolist()) == (x.astype(np.float32).tolist(), sorted(set(x.tolist())))
