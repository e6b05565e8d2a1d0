import numpy as np
import pytest
from small_models import assert_agrees, assert_same, model, normal

import ggml_py as gg
from ggml_py.onnx.registry import OPERATORS

LOCAL = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def test_calls_with_attributes_defaults_and_absent_inputs(device):
    assert_agrees(
        model(f"""g (float[n,3] x, float top) => (float[n,3] a, float[n,3] b, float[n,3] c) {{
        a, unused = local.Outer<slope = 0.5>(x, top)
        b, c = local.Outer(a)
    }}
    {LOCAL} Outer <slope: float = 0.25> (x, top) => (a, b) {{
        leaked = local.Leak<alpha: float = @slope>(x)
        a = Clip(leaked, , top)
        b = local.Leak(a)
    }}
    {LOCAL} Leak <alpha> (x) => (y) {{ y = LeakyRelu<alpha: float = @alpha>(x) }}
    """),
        device,
        {"x": normal(2, 3), "top": np.array(0.1, np.float32)},
    )


def test_a_branch_inside_a_function_sees_its_inputs_and_attributes(device):
    proto = model(f"""g (float[3] x, bool c) => (float[3] y) {{ y = local.Maybe<by = 3.0>(x, c) }}
    {LOCAL} Maybe <by> (v, flag) => (r) {{
        r = If(flag) <
            then_branch = t () => (float[3] p) {{ k = Constant<value_float: float = @by>() p = Mul(v, k) }},
            else_branch = e () => (float[3] q) {{ q = Neg(v) }}>
    }}""")
    assert_agrees(proto, device, *({"x": normal(3), "c": np.array(c)} for c in (True, False)))


def test_overloads_and_a_functions_own_opset():
    proto = model("""g (float[1,2,2] x) => (float[1,2,2] a, float[1,2,2] b) { a = local.F:old(x) b = local.F(x) }
    <domain: "local", overload: "old", opset_import: ["": 11]> F (x) => (y) { y = Softmax<axis = 1>(x) }
    <domain: "local", opset_import: ["": 18]> F (x) => (y) { y = Softmax<axis = 1>(x) }""")
    outputs = gg.InferenceSession(proto, device="cpu").run(None, {"x": np.zeros((1, 2, 2))})
    assert_same(outputs, [np.full((1, 2, 2), share, np.float32) for share in (0.25, 0.5)])


def tower(height, calls):
    """Each function calls the next so many times."""
    bodies = [" ".join(f"v{n + 1} = local.F{level + 1}(v{n})" for n in range(calls)) for level in range(height)]
    functions = [f"{LOCAL} F{level} (v0) => (v{calls}) {{ {body} }}" for level, body in enumerate(bodies)]
    return f"{' '.join(functions)} {LOCAL} F{height} (x) => (y) {{ y = Neg(x) }}"


@pytest.mark.parametrize(
    ("functions", "error", "message"),
    [
        (tower(40, 2), gg.InvalidModel, "more than 1,000,000 nodes"),
        (tower(2000, 1), gg.InvalidModel, "more than 64 deep"),
        (
            f"{LOCAL} F0 (x) => (y) {{ y = local.G(x) }} {LOCAL} G (x) => (y) {{ y = local.F0(x) }}",
            gg.InvalidModel,
            "itself",
        ),
        (f"{LOCAL} F0 (a) => (y) {{ y = Neg(x) }}", gg.InvalidModel, "reads 'x', which nothing defines"),
        (f"{LOCAL} F0 () => (y) {{ y = Constant<value_int = 1>() }}", gg.InvalidModel, "more inputs"),
        (tower(0, 0) * 2, gg.InvalidModel, "twice"),
        (
            f"{LOCAL} F0 (x) => (y) {{ [inner] y = Nonesuch(x) }}",
            gg.Unsupported,
            r"'inner' \(Nonesuch\) in node 'call'",
        ),
    ],
    ids=["wide", "deep", "recursive", "leaking", "overfed", "twice", "unsupported"],
)
def test_bad_functions(functions, error, message):
    with pytest.raises(error, match=message):
        gg.InferenceSession(model(f"g (float x) => (float y) {{ [call] y = local.F0(x) }} {functions}"), device="cpu")


@pytest.mark.parametrize(
    ("operator", "call"),
    [
        ("HardSwish", "HardSwish(x)"),
        ("Elu", "Elu(x)"),
        ("Selu", "Selu<gamma = 2.0>(x)"),
        ("LayerNormalization", "LayerNormalization<epsilon = 0.5>(x, w)"),
        ("Clip", "Clip(x, , top)"),
    ],
)
def test_an_operator_that_we_lack_runs_as_its_definition(device, monkeypatch, operator, call):
    monkeypatch.delitem(OPERATORS, ("", operator))
    proto = model(f"g (float[n,3] x) => (float[n,3] y) {{ y = {call} }}", w=normal(3), top=np.array(0.2, np.float32))
    assert_agrees(proto, device, {"x": normal(2, 3)}, {"x": normal(5, 3)}, {"x": normal(1, 3)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("Elu<beta = 1.0>(x)", "attribute 'beta' of Elu"),
        ("Elu<alpha = 1>(x)", "must be float"),
        ("Elu(x, x)", "2 inputs"),
    ],
)
def test_a_definition_is_checked_like_a_signature(monkeypatch, call, message):
    monkeypatch.delitem(OPERATORS, ("", "Elu"))
    with pytest.raises(gg.Error, match=message):
        gg.InferenceSession(model(f"g (float x) => (float y) {{ y = {call} }}"), device="cpu")
