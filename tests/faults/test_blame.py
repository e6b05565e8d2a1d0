"""A check of ours blames an input. Any other exception is a bug of ours, and says so."""

import numpy as np
import onnx
import pytest

import ggml_py as gg
import ggml_py.onnx.operators
from ggml_py.ir.primitives import REFERENCES
from ggml_py.onnx import registry
from ggml_py.onnx.element_types import refused_kinds
from ggml_py.onnx.loading.tensors import TensorReader

BUGS = [AttributeError, TypeError, KeyError, IndexError, ValueError, ZeroDivisionError]
X = np.float32([1, 2])


def model(body, port="float[2] x"):
    header = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>'
    return onnx.parser.parse_model(f"{header} g ({port}) => (float y) <float[2] w = {{1, 2}}> {{ {body} }}")


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize("place", ["load", "trace", "eager", "folded", "host"])
def test_our_own_bug_is_reported_as_ours(monkeypatch, bug, place):
    def broken(x, *_, **__):
        raise bug("oops")

    body = {"folded": "y = Neg(w)", "host": "y = Det(x)"}.get(place, "y = Neg(x)")
    if place == "load":
        monkeypatch.setattr(TensorReader, "read", broken)
    elif place == "host":
        monkeypatch.setitem(REFERENCES, "host", broken)
    else:
        monkeypatch.setitem(
            registry.OPERATORS, ("", "Neg"), [registry.Operator("Neg", "", 1, broken, place != "trace", False)]
        )
    with pytest.raises(gg.InternalError, match=f"a bug in ggml_py.*{bug.__name__}.*oops") as raised:
        gg.InferenceSession(model(body, "float[2, 2] x"), device="cpu").run(None, {"x": np.eye(2, dtype="f4")})
    assert type(raised.value.__cause__) is bug and not isinstance(raised.value, ValueError)


@pytest.mark.parametrize("function", [lambda x: x.nonesuch, lambda x: np.ones(3), np.linalg.inv])
def test_a_callers_function_is_no_bug_of_ours(device, function):
    with pytest.raises(gg.InvalidArgument, match="function given to on_host"):
        gg.jit(lambda x: gg.array.on_host(function, x, shape=x.shape, dtype=x.dtype), device=device)(X)


@pytest.mark.parametrize(
    ("body", "port", "feed", "cause"),
    [
        ("y = Abs(x)", "string[1] x", ["a"], "input 0 cannot be of type string"),
        ("y = Floor(x)", "complex64[1] x", [1j], "input 0 cannot be of type complex64"),
        ("y = Compress(w, x)", "string[1] x", ["a"], "input 1 cannot be of type string"),
        ("y, z = StringSplit(x)", "float[2] x", X, "needs strings"),
        ('y = RegexFullMatch<pattern = "a">(x)', "string[1] x", [b"\xff"], "not UTF-8"),
        ("y = RandomNormal<shape = [1], dtype = 8>()", "float[2] x", X, "'dtype' cannot be the type string"),
        ("y = ai.onnx.ml.CastMap(x)", "float[2] x", X, "is a tensor where it needs a map"),
        ("y = SequenceLength(x)", "float[2] x", X, "is a tensor where it needs a sequence"),
        ("y = Neg(x)", "optional(float[2]) x", None, "is an empty optional where it needs a tensor"),
        ("s = SequenceConstruct(x) y = SequenceAt(s, x)", "float[2] x", X, "position must be one integer"),
        ("y = ai.onnx.ml.LabelEncoder<keys_floats = [1.0, 2.0], values_int64s = [1]>(x)", "float[2] x", X, "length"),
        ("y = ai.onnx.ml.Scaler<offset = [1.0, 2.0]>(x)", "float[2, 1] x", X[:, None], "2 offsets for 1 column"),
    ],
)
def test_a_bad_node_is_told_its_cause(body, port, feed, cause):
    with pytest.raises(gg.Error, match=cause) as raised:
        gg.InferenceSession(model(body, port), device="cpu").run(None, {"x": feed})
    assert not isinstance(raised.value, gg.InternalError)


def test_the_transform_of_no_samples_is_zero(device):
    body = "n = Constant<value_int = 4>() y = DFT(x, n)"
    (y,) = gg.InferenceSession(model(body, "float[1, t, 1] x"), device=device).run(None, {"x": np.ones((1, 0, 1))})
    assert y.shape == (1, 4, 2) and not y.any()


def test_no_type_that_onnx_allows_is_refused():
    """Two operators list strings, and compute sums."""
    for schema in onnx.defs.get_all_schemas_with_history():
        types = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
        if (
            schema.domain,
            schema.name,
        ) in registry.OPERATORS and schema.name not in ("Col2Im", "GridSample"):
            for position, port in enumerate(schema.inputs):
                allowed, refused = types.get(port.type_str, [port.type_str]), refused_kinds(schema.name, position)
                for kind, name in ("O", "tensor(string)"), ("c", "tensor(complex64)"):
                    assert name not in allowed or kind not in refused, (schema.name, port.name)
