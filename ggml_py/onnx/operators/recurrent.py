"""RNN, GRU and LSTM. Both directions advance together, so a state is [directions, batch, hidden]."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.ir.ops import require
from ggml_py.onnx.operators import activations as functions
from ggml_py.onnx.operators.common import require_shape, widen
from ggml_py.onnx.operators.indexing import checked_lengths, reverse_prefixes
from ggml_py.onnx.registry import Flag, operator

Direction = Literal["forward", "reverse", "bidirectional"]
Floats = Sequence[float]
State = tuple[Array, ...]
Activation = Callable[[Array], Array]


def _affine(x: Array, *, alpha: float = 1.0, beta: float = 0.0) -> Array:
    return x * alpha + beta


def _scaled_tanh(x: Array, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return xp.tanh(x * beta) * alpha


_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "relu": functions.relu,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "elu": functions.elu,
    "leakyrelu": functions.leaky_relu,
    "thresholdedrelu": functions.thresholded_relu,
    "softsign": functions.softsign,
    "hardsigmoid": functions.hard_sigmoid,
    "softplus": functions.softplus,
    "affine": _affine,
    "scaledtanh": _scaled_tanh,
}


@dataclass
class Recurrence:
    """What the three operators have in common."""

    direction: Direction
    layout: int
    activations: Sequence[str]
    alphas: Floats
    betas: Floats
    clip: float | None

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def functions(self, *defaults: str) -> list[Activation]:
        """Each activation takes the next alpha and the next beta, if it has a use for them."""
        names, unused = self.activations or defaults * self.directions, {"alpha": [*self.alphas], "beta": [*self.betas]}
        require(
            len(names) >= len(defaults) * self.directions and all(name.lower() in _ACTIVATIONS for name in names),
            f"needs {len(defaults)} known activations for each direction, not {list(names)}",
        )
        chosen = [
            (
                function,
                {
                    name: values.pop(0)
                    for name, values in unused.items()
                    if values and name in inspect.signature(function).parameters
                },
            )
            for function in (_ACTIVATIONS[name.lower()] for name in names)
        ]
        roles = len(defaults)
        return [functools.partial(_activate, chosen[role::roles][: self.directions]) for role in range(roles)]

    def clipped(self, x: Array) -> Array:
        return x if self.clip is None else xp.clip(x, -self.clip, self.clip)

    def project(self, x: Array, w: Array, r: Array, gates: int, hidden_size: int | None) -> Array:
        """Every step's input at once, as [steps, directions, batch, gates · hidden]."""
        require_shape("R", r, (None, None, None))
        hidden = r.shape[-1] if hidden_size is None else hidden_size
        require(
            x.ndim == 3
            and w.shape == (self.directions, gates * hidden, x.shape[2])
            and r.shape == (self.directions, gates * hidden, hidden),
            f"weights {list(w.shape)} and {list(r.shape)} do not fit input {list(x.shape)}, "
            f"{self.directions} direction(s) and hidden size {hidden}",
        )
        rows = widen(xp.moveaxis(x, self.layout, 0)) @ widen(xp.flatten(w, 0, 2)).T
        return xp.moveaxis(xp.reshape(rows, (*rows.shape[:2], *w.shape[:2])), 2, 1)

    def run(
        self,
        cell: Callable[..., State],
        inputs: Array,
        gates: int,
        initial: Sequence[Array | None],
        lengths: Array | None,
        *shared: Array,
        dtype: Any,
    ) -> State:
        """Y and the last states. `cell(input, *state, *shared)` gives the next state, whose first part is Y."""
        steps, _, batch, width = inputs.shape
        shape = (self.directions, batch, width // gates)
        for name, each in zip(("initial_h", "initial_c"), initial):
            require_shape(name, each, (batch, self.directions, shape[2]) if self.layout else shape)
        require_shape("sequence_lens", lengths, (batch,))
        start = [
            xp.zeros(shape, dtype=inputs.dtype) if each is None else widen(xp.moveaxis(each, self.layout, 0))
            for each in initial
        ]
        lengths = None if lengths is None else checked_lengths(lengths, steps)
        live = [] if lengths is None else [(xp.arange(steps)[:, None] < lengths)[..., None]]

        def step(state: State, now: State, *shared: Array) -> tuple[State, State]:
            new = cell(now[0], *state, *shared)
            if len(now) == 1:
                return new, new[:1]
            return tuple(xp.where(now[1], a, b) for a, b in zip(new, state)), (xp.where(now[1], new[0], 0),)

        last, (y,) = xp.scan(step, tuple(start), (self._in_order(inputs, lengths), *live), *shared)
        last = last if lengths is None else tuple(xp.where(lengths[:, None] > 0, each, 0) for each in last)
        y = xp.moveaxis(self._in_order(y, lengths), 2, 0 if self.layout else 2)
        return y.astype(dtype), *(xp.moveaxis(each, 0, self.layout).astype(dtype) for each in last)

    def _in_order(self, x: Array, lengths: Array | None) -> Array:
        """Turns the reverse direction's steps round, each sequence from its own end."""
        if self.direction == "forward":
            return x
        backwards = xp.flip(x[:, -1:], axis=0) if lengths is None else reverse_prefixes(x[:, -1:], lengths, 0, 2)
        return xp.concat([x[:, :-1], backwards], axis=1)


def _activate(by_direction: list[tuple[Callable[..., Array], dict[str, float]]], x: Array) -> Array:
    if by_direction[0] == by_direction[-1]:
        return by_direction[0][0](x, **by_direction[0][1])
    return xp.stack([function(part, **settings) for (function, settings), part in zip(by_direction, x)])


def _biases(inputs: Array, bias: Array) -> list[Array]:
    """The input's, then the state's."""
    _, directions, _, width = inputs.shape
    require_shape("B", bias, (directions, 2 * width))
    return xp.split(widen(bias)[:, None], 2, axis=-1)


def with_biases(inputs: Array, bias: Array | None) -> Array:
    return inputs if bias is None else inputs + xp.add(*_biases(inputs, bias))


@operator("RNN")
def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h0: Array | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Flag = 0,
) -> State:
    net = Recurrence(direction, layout, activations, activation_alpha, activation_beta, clip)
    (f,), inputs = net.functions("Tanh"), with_biases(net.project(x, w, r, 1, hidden_size), bias)

    def cell(now: Array, h: Array, r: Array) -> State:
        return (f(net.clipped(now + h @ r.mT)),)

    return net.run(cell, inputs, 1, [h0], lengths, widen(r), dtype=x.dtype)


@operator("GRU")
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h0: Array | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Flag = 0,
    linear_before_reset: Flag = 0,
) -> State:
    net = Recurrence(direction, layout, activations, activation_alpha, activation_beta, clip)
    (f, g), inputs = net.functions("Sigmoid", "Tanh"), net.project(x, w, r, 3, hidden_size)
    bias = xp.zeros((net.directions, 2 * r.shape[1]), dtype=x.dtype) if bias is None else bias
    input_bias, state_bias = _biases(inputs, bias)

    def cell(now: Array, h: Array, r: Array, state_bias: Array) -> State:
        cut = 2 * h.shape[-1]
        recalled = h @ r.mT + state_bias if linear_before_reset else h @ r[:, :cut].mT + state_bias[..., :cut]
        update, reset = xp.split(f(net.clipped(now[..., :cut] + recalled[..., :cut])), 2, axis=-1)
        memory = (
            reset * recalled[..., cut:] if linear_before_reset else (reset * h) @ r[:, cut:].mT + state_bias[..., cut:]
        )
        return ((1 - update) * g(net.clipped(now[..., cut:] + memory)) + update * h,)

    return net.run(cell, inputs + input_bias, 3, [h0], lengths, widen(r), state_bias, dtype=x.dtype)


def run_lstm(
    net: Recurrence,
    inputs: Array,
    recall: Callable[..., Array],
    weights: Sequence[Array],
    lengths: Array | None,
    h0: Array | None,
    c0: Array | None,
    peepholes: Array | None,
    input_forget: int,
    dtype: Any,
) -> State:
    """`inputs` are projected, with their biases. `recall(h, *weights)` is the state's part of the four gates."""
    f, g, squash = net.functions("Sigmoid", "Tanh", "Tanh")
    require_shape("P", peepholes, (net.directions, 3 * (inputs.shape[-1] // 4)))
    peeps = [] if peepholes is None else xp.split(widen(peepholes)[:, None], 3, axis=-1)

    def cell(now: Array, h: Array, c: Array, *shared: Array) -> State:
        gates, peeps = xp.split(now + recall(h, *shared[: len(weights)]), 4, axis=-1), shared[len(weights) :]

        def gate(at: int, c: Array) -> Array:
            return f(net.clipped(gates[at] + peeps[at] * c if peeps else gates[at]))

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(net.clipped(gates[3]))
        return gate(1, c) * squash(c), c

    return net.run(cell, inputs, 4, [h0, c0], lengths, *weights, *peeps, dtype=dtype)


@operator("LSTM")
def lstm(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h0: Array | None = None,
    c0: Array | None = None,
    peepholes: Array | None = None,
    *,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: Flag = 0,
    layout: Flag = 0,
) -> State:
    net = Recurrence(direction, layout, activations, activation_alpha, activation_beta, clip)
    inputs = with_biases(net.project(x, w, r, 4, hidden_size), bias)
    return run_lstm(net, inputs, lambda h, r: h @ r.mT, [widen(r)], lengths, h0, c0, peepholes, input_forget, x.dtype)
