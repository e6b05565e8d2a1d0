import math

import numpy as np

import ggml_py as gg
from operator_cases.drawing import case, sigmoid, tiled, with_inplace

UNARY = {
    "abs": np.abs,
    "ceil": np.ceil,
    "cos": np.cos,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "exp": np.exp,
    "expm1": np.expm1,
    "floor": np.floor,
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "gelu_erf": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_quick": lambda x: x * sigmoid(1.702 * x),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "neg": np.negative,
    "relu": lambda x: np.maximum(x, 0),
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "sgn": np.sign,
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "sin": np.sin,
    "softplus": lambda x: np.log1p(np.exp(x)),
    "sqr": np.square,
    "step": lambda x: np.heaviside(x, 0),
    "tanh": np.tanh,
    "trunc": np.trunc,
}
GATES = {"reglu": "relu", "geglu": "gelu", "swiglu": "silu", "geglu_erf": "gelu_erf", "geglu_quick": "gelu_quick"}


def register_unary(name, reference, low=-4):
    @(case if name.startswith("hard") else with_inplace)(name)
    def _(draw):
        x = draw.floats(low=low, high=4)
        return [x], reference(x)


def register_binary(name, reference):
    @with_inplace(name)
    def _(draw):
        a = draw.floats()
        b = draw.floats(*draw.divisor_shape(a.shape), low=0.5)
        return [a, b], reference(a, tiled(b, a.shape))


def register_gate(name, activation):
    def halves(draw):
        gate = draw.floats()
        value = draw.floats(*gate.shape)
        return gate, value, activation(gate) * value

    @case(name)
    def _(draw):
        gate, value, expected = halves(draw)
        return [np.concatenate([gate, value], -1)], expected

    @case(f"{name}_swapped")
    def _(draw):
        gate, value, expected = halves(draw)
        return [np.concatenate([value, gate], -1)], expected

    @case(f"{name}_split")
    def _(draw):
        gate, value, expected = halves(draw)
        return [gate, value], expected


for name, reference in UNARY.items():
    register_unary(name, reference)
for name, reference in {"sqrt": np.sqrt, "log": np.log}.items():
    register_unary(name, reference, low=0.1)
for name, reference in {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}.items():
    register_binary(name, reference)
for name, activation in GATES.items():
    register_gate(name, UNARY[activation])


@with_inplace("unary")
def _(draw):
    x, op = draw.floats(), draw.choice(*(op for op in gg.UnaryOp if op != gg.UnaryOp.XIELU))
    return [x, op], UNARY[op.name.lower()](x)


@case("glu")
def _(draw):
    x, name, swapped = draw.floats(*draw.sizes(3), 2 * draw.size()), draw.choice(*GATES), draw.choice(False, True)
    gate, value = np.split(x, 2, -1)[:: -1 if swapped else 1]
    return [x, gg.GluOp[name.upper()], swapped], UNARY[GATES[name]](gate) * value


@case("glu_split")
def _(draw):
    gate, name = draw.floats(), draw.choice(*GATES)
    value = draw.floats(*gate.shape)
    return [gate, value, gg.GluOp[name.upper()]], UNARY[GATES[name]](gate) * value


@case("swiglu_oai")
def _(draw):
    gate = draw.floats()
    value, capped = draw.floats(*gate.shape), np.minimum(gate, 1.5)
    return [gate, value, 1.75, 1.5], capped * sigmoid(1.75 * capped) * (np.clip(value, -1.5, 1.5) + 1)


@case("swiglu_clamp")
def _(draw):
    gate = draw.floats()
    value = draw.floats(*gate.shape)
    return [gate, value, 1.5], UNARY["silu"](np.minimum(gate, 1.5)) * np.clip(value, -1.5, 1.5)


@case("xielu")
def _(draw):
    x, softplus = draw.floats(), UNARY["softplus"]
    negative = (np.expm1(np.minimum(x, -0.125)) - x) * (0.5 + softplus(0.75)) + 0.5 * x
    return [x, 0.75, 0.25, 0.5, -0.125], np.where(x > 0, softplus(0.25) * x * x + 0.5 * x, negative)


@case("leaky_relu")
def _(draw):
    x = draw.floats()
    return [x, 0.25, draw.choice(False, True)], np.where(x > 0, x, 0.25 * x)


@with_inplace("clamp")
def _(draw):
    x = draw.floats()
    return [x, -0.5, 1.0], np.clip(x, -0.5, 1)


@with_inplace("scale")
def _(draw):
    x = draw.floats()
    return [x, -1.5], -1.5 * x


@with_inplace("scale_bias")
def _(draw):
    x = draw.floats()
    return [x, -1.5, 0.25], -1.5 * x + 0.25


@with_inplace("fill")
def _(draw):
    x = draw.floats()
    return [x, 2.5], np.full(x.shape, 2.5)


@case("add_cast")
def _(draw):
    a = draw.halves()
    b = draw.floats(*a.shape)
    return [a, b, gg.Type.F32], a + b


@case("arange")
def _(draw):
    start, count = draw.size(-3, 3), draw.size(1, 40)
    return [float(start), start + count / 2, 0.5], np.arange(start, start + count / 2, 0.5)


@case("timestep_embedding")
def _(draw):
    steps, half = draw.floats(draw.size()), draw.size(1, 20)
    angles = steps[:, None] * 100.0 ** (-np.arange(half) / half)
    return [steps, 2 * half, 100], np.concatenate([np.cos(angles), np.sin(angles)], -1)
