import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_models import assert_agrees, assert_same, model, normal

import ggml_py as gg
from ggml_py.runtime.function import Function


@given(st.data())
def test_edits_match_a_python_list(device, data):
    """The sequence is fed or built in the graph, and each position is fed or constant."""
    expected, x = [normal(2, seed=1), normal(3, seed=2)], normal(4)
    lines = [data.draw(st.sampled_from(["s0 = Identity(fed)", "s0 = SequenceConstruct(a, b)"])), "h = Neg(x)"]
    feeds, constants = {"fed": list(expected), "a": expected[0], "b": expected[1], "x": x}, {}
    for n in range(count := data.draw(st.integers(1, 4))):
        edit = data.draw(st.sampled_from(["insert", "repeat", "erase"] if len(expected) > 1 else ["insert"]))
        at = data.draw(st.integers(-len(expected), len(expected) - (edit != "insert")))
        data.draw(st.sampled_from([feeds, constants]))[f"p{n}"] = np.array(at)
        if edit == "insert":
            lines.append(f"s{n + 1} = SequenceInsert(s{n}, h, p{n})")
            expected.insert(at, -x)
        elif edit == "repeat":
            lines.append(f"e{n} = SequenceAt(s{n}, p{n}) d{n} = Abs(e{n}) s{n + 1} = SequenceInsert(s{n}, d{n})")
            expected.append(abs(expected[at]))
        else:
            lines.append(f"s{n + 1} = SequenceErase(s{n}, p{n})")
            del expected[at]
    positions = "".join(f", int64 {name}" for name in feeds if name.startswith("p"))
    proto = model(
        f"""g (seq(float[?]) fed, float[2] a, float[3] b, float[4] x{positions})
        => (seq(float[?]) s{count}, float[?] joined, int64 length) {{
        {" ".join(lines)}
        joined = ConcatFromSequence<axis = 0>(s{count})
        length = SequenceLength(s{count})
    }}""",
        **constants,
    )
    session, everything = gg.InferenceSession(proto, device=device), [expected, np.concatenate(expected)]
    assert_same(session.run(None, feeds), [*everything, np.array(len(expected))])
    (edited,) = session.run([f"s{count}"], feeds)
    assert_same(edited, expected)
    assert len(feeds["fed"]) == 2
    assert not any(np.shares_memory(part, fed) for part in edited for fed in feeds["fed"])


@pytest.mark.parametrize(
    "append",
    [
        "more = SequenceInsert(s, h)",
        "more = If(c) <then_branch = t () => (seq(float[3]) p) { p = SequenceInsert(s, h) }, "
        "else_branch = e () => (seq(float[3]) q) { q = Identity(s) }>",
    ],
    ids=["always", "in a branch"],
)
def test_a_sequence_that_grows_in_a_loop_is_not_traced_for_each_length(device, monkeypatch, append):
    traces, trace = [], Function._compile
    monkeypatch.setattr(Function, "_compile", lambda *arguments: traces.append(1) or trace(*arguments))
    proto = model(
        f"""g (float[n,3] x, int64 count) => (float[n,3] y) {{
        none = SequenceEmpty()
        all = Loop(count, yes, none) <body = b (int64 i, bool c, seq(float[3]) s) => (bool go, seq(float[3]) more) {{
            go = Identity(c)
            row = Gather(x, i)
            h = Tanh(row)
            {append}
        }}>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(all)
    }}""",
        yes=np.array(True),
    )
    assert_agrees(proto, device, {"x": normal(40, 3), "count": np.array(40)})
    assert len(traces) < 10


@pytest.mark.parametrize(
    "arguments",
    [
        "<axis = 1>(x)",
        "<axis = -1, keepdims = 0>(x)",
        "<axis = 1>(x, two)",
        "(x, cuts)",
    ],
)
def test_split_to_sequence(device, arguments):
    proto = model(
        f"g (float[3,n] x) => (seq(float[]) y) {{ y = SplitToSequence{arguments} }}",
        two=np.array(2),
        cuts=np.array([1, 0, 2]),
    )
    assert_agrees(proto, device, *({"x": normal(3, n)} for n in (4, 5, 1, 6)))


def test_sequence_map_with_a_shared_tensor_and_an_outer_value(device):
    proto = model("""g (seq(float[?]) s, float k) => (seq(float[?]) y, seq(int64[1]) shapes) {
        outer = Neg(k)
        y, shapes = SequenceMap(s, k) <body = b (float[?] e, float m) => (float[?] r, int64[1] shape) {
            p = Mul(e, m)
            r = Add(p, outer)
            shape = Shape(e)
        }>
    }""")
    session, parts = gg.InferenceSession(proto, device=device), [normal(2), normal(5), normal(0)]
    expected = [[3 * x - 3 for x in parts], [np.array(x.shape) for x in parts]]
    assert_same(session.run(None, {"s": parts, "k": 3}), expected)
    assert session.run(None, {"s": [], "k": 3}) == [[], []]


@pytest.mark.parametrize(
    ("node", "error", "message"),
    [
        ("y = SequenceAt(s, i)", gg.OutOfRange, "position 2 is out of range for a sequence of 1"),
        ("y = SequenceInsert(s, x, i)", gg.OutOfRange, "position 2"),
        ("y = SequenceErase(s, i)", gg.OutOfRange, "position 2"),
        ("y = SequenceInsert(s, i)", gg.InvalidType, "mix float32 and int64"),
        ("y = SequenceLength(x)", gg.InvalidType, "needs a sequence"),
        ("y = Neg(s)", gg.Error, "Neg"),
        (
            "n = Constant<value_ints = [1000000000000]>() h = Expand(x, n) y = SplitToSequence(h)",
            gg.Unsupported,
            "limit",
        ),
        ("o = Optional<type = float>() y = OptionalGetElement(o)", gg.InvalidArgument, "empty"),
    ],
)
def test_misuse(node, error, message):
    proto = model(f"g (seq(float[1]) s, float[1] x, int64 i) => (float y) {{ {node} }}")
    with pytest.raises(error, match=message):
        gg.InferenceSession(proto, device="cpu").run(None, {"s": [[1]], "x": [1], "i": 2})


def test_an_optional_input_may_be_fed_left_out_or_none(device):
    session = gg.InferenceSession(
        model("""g (optional(float[2]) o, float[2] x)
        => (float[2] y, optional(float[2]) same) {
        there = OptionalHasElement(o)
        y = If(there) <
            then_branch = t () => (float[2] p) { v = OptionalGetElement(o) p = Add(v, x) },
            else_branch = e () => (float[2] q) { q = Neg(x) }>
        same = Identity(o)
    }"""),
        device=device,
    )
    x = normal(2)
    assert_same(session.run(None, {"x": x}), [-x, None])
    assert_same(session.run(None, {"x": x, "o": x}), [2 * x, x])
    assert_same(session.run(None, {"x": x, "o": None}), [-x, None])


def test_maps_go_in_and_out(device):
    session = gg.InferenceSession(
        model("""g (map(string, float) m) => (seq(map(int64, float)) y) {
        row = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(m)
        negated = Neg(row)
        y = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 8]>(negated)
    }"""),
        device=device,
    )
    assert session.run(None, {"m": {"b": 2, "a": 1}}) == [[{7: -1, 8: -2}]]
    assert session.run(None, {"m": {"b": 5}}) == [[{7: 0, 8: -5}]]
