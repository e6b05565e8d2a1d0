"""Random graphs of several nodes, each node with its meaning in numpy. Arrays are float64 and have four axes."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from operator_cases import Draw
from operator_cases.drawing import sigmoid, softmax, tiled
from operator_cases.products import rotated

import ggml_py as gg

UNARY = {
    "neg": np.negative,
    "sqr": np.square,
    "sin": np.sin,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "silu": lambda x: x * sigmoid(x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "gelu": lambda x: x * sigmoid(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)),
    "soft_max": softmax,
}
BINARY = {"add": np.add, "sub": np.subtract, "mul": np.multiply}

# What ggml fuses, and then single steps.
CHAINS = """activation mul, rms_norm mul, rms_norm mul add, rms_norm mul add scalar_mul, rms_norm mul rope, add rms_norm
    mul, add add add, mul_mat add, mul_mat add add, snake, experts, router, ssm_conv silu, ssm_conv add silu, rope
    store, rms_norm store, rms_norm mul rope store, unary, sub, scale, view, view, alias, view cont, permute, transpose,
    reshape, cpy, cpy, cont, custom, cpu_only, concat, masked_soft_max, rms_norm_back, soft_max_back, silu_back, swiglu,
    norm, sum_rows, repeat, get_rows, window, halved, reread, reindex"""


@dataclass(eq=False)
class Value:
    tensor: gg.Tensor
    sources: tuple
    """In the order of ggml's slots, which is the order of computing them."""
    meaning: Callable
    """A view returns a view, and a node that works in place writes to its operand."""

    @property
    def shape(self):
        return self.tensor.ne[::-1]


def computed(outputs):
    """The array of each value that the outputs need, once all have been computed."""
    arrays = {}

    def visit(value):
        if value not in arrays:
            arrays[value] = value.meaning(*map(visit, value.sources))
        return arrays[value]

    with np.errstate(all="ignore"):
        for output in outputs:
            visit(output)
    return arrays


def assigned(target, values):
    target[...] = np.reshape(values, target.shape).copy()
    return target


class DrawnGraph:
    """Leaves are made in `ctx` or in `weights`. The same seed gives the same graph."""

    def __init__(self, seed, *, in_place=0.2, chains=CHAINS):
        self.draw, self.in_place = Draw(seed), in_place
        self.weights, self.ctx = gg.Context(), gg.Context()
        self.values, self.leaves, self.first_outputs = [], {}, []
        draw = self.draw
        self.leaf(*draw.choice((1, 1, 1), (1, 1, 1), (1, 1, 4), (1, 4, 4), (2, 2, 2)), draw.choice(4, 8, 64, 260))
        for _ in range(draw.size(2, 7)):
            value = self.operand()
            with suppress(gg.InvalidArgument, gg.Unsupported):  # ggml wants many operands contiguous
                for step in draw.choice(*chains.split(",")).split():
                    value = self.step(step, value)

    def chance(self, share):
        return self.draw.random.random() < share

    def outputs(self):
        """Those that must be computed in order, then the last value and some others."""
        others = [value for value in self.values if self.chance(0.15) and value.tensor.type == gg.Type.F32]
        last = self.draw.random.permutation(np.array([*others, self.operand(), self.values[-1]]))
        return [*self.first_outputs, *last]

    def leaf(self, *shape):
        array = self.draw.floats(*shape, low=-1, high=1)
        tensor = self.draw.choice(self.ctx, self.weights).tensor(array, gg.Type.F32)
        self.values.append(value := Value(tensor, (), lambda: array))
        self.leaves[value] = array
        return value

    def integers(self, array, kind=np.int32):
        return Value(self.ctx.tensor(array.astype(kind)), (), lambda: array)

    def operand(self):
        return self.values[-1] if self.chance(0.5) else self.draw.choice(*self.values)

    def like(self, *shape):
        """An earlier value of this shape, or a new leaf."""
        known = [value for value in self.values if value.shape == shape]
        return self.draw.choice(*known) if known and self.chance(0.7) else self.leaf(*shape)

    def node(self, name, sources, meaning, *settings, may_overwrite=False):
        overwrites = may_overwrite and self.chance(self.in_place)
        tensor = getattr(self.ctx, name + "_inplace" * overwrites)(*(source.tensor for source in sources), *settings)
        if overwrites:
            return self.keep(tensor, sources, lambda *arrays: assigned(arrays[0], meaning(*arrays)))
        return self.keep(tensor, sources, lambda *arrays: np.array(meaning(*arrays), order="C"))

    def keep(self, tensor, sources, meaning):
        self.ctx.graph(tensor)  # raises if no kernel takes it
        value = Value(tensor, tuple(sources), meaning)
        if tensor.type == gg.Type.F32:
            self.values.append(value)
        return value

    def step(self, name, x):
        if name in UNARY:
            return self.node(name, [x], UNARY[name], may_overwrite=True)
        if name not in BINARY:
            return getattr(self, name)(x)
        shape = self.draw.choice(x.shape, x.shape, (1, 1, 1, x.shape[3]), self.draw.divisor_shape(x.shape))
        other = x if self.chance(0.15) else self.like(*shape)
        return self.binary(name, *((other, x) if other.shape == x.shape and self.chance(0.5) else (x, other)))

    def binary(self, name, a, b):
        return self.node(name, [a, b], lambda a, b: BINARY[name](a, tiled(b, a.shape)), may_overwrite=True)

    def unary(self, x):
        return self.step(self.draw.choice(*UNARY), x)

    def activation(self, x):
        return self.step(self.draw.choice("silu", "sigmoid", "gelu", "softplus"), x)

    def scale(self, x):
        return self.node("scale", [x], lambda x: x * 0.75, 0.75, may_overwrite=True)

    def scalar_mul(self, x):
        return self.binary("mul", x, self.like(1, 1, 1, 1))

    def rms_norm(self, x):
        def meaning(x):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.25)

        return self.node("rms_norm", [x], meaning, 0.25, may_overwrite=True)

    def rope(self, x):
        pairs = self.draw.choice(x.shape[3] // 2, x.shape[3] // 4)
        mode = self.draw.choice(gg.RopeMode.NORMAL, gg.RopeMode.NEOX)

        def meaning(x, positions):
            return rotated(x, positions[:, None] * 1e4 ** (-np.arange(pairs) / pairs), mode == gg.RopeMode.NORMAL)

        positions = self.integers(self.draw.indices(9, x.shape[1]))
        return self.node("rope", [x, positions], meaning, 2 * pairs, mode, may_overwrite=True)

    def mul_mat(self, x):
        width = x.shape[3]
        matrix = self.like(1, 1, self.draw.choice(width, width, 4), width)
        return self.node("mul_mat", [matrix, x], lambda matrix, x: x @ matrix.mT)

    def snake(self, x):
        frequency, gain = (self.like(1, 1, x.shape[2], 1) for _ in range(2))
        wave = self.step("sqr", self.step("sin", self.binary("mul", x, frequency)))
        return self.binary("add", x, self.binary("mul", wave, gain))

    def experts(self, x):
        x = self.reshaped(x, 1, int(np.prod(x.shape[:3])), 1, x.shape[3])
        _, tokens, _, width = x.shape
        ids = self.integers(np.argsort(self.draw.floats(tokens, 4))[:, :2] - 1)  # -1 is no expert
        used = ids.meaning()[..., None] >= 0
        sources = [self.like(1, 3, 4, width), x, ids]
        y = self.node("mul_mat_id", sources, lambda experts, x, ids: (experts[0, ids] @ x[..., None])[..., 0] * used)
        if self.chance(0.5):
            y = self.node("add_id", [y, self.like(1, 1, 3, 4), ids], lambda y, bias, ids: y + bias[0, 0, ids] * used)
        return self.binary("mul", y, self.like(1, self.draw.choice(1, tokens), 2, 1))

    def router(self, x):
        """The weights of some experts, as llama.cpp picks them, but also in rising order and from the second on."""
        tokens, count = int(np.prod(x.shape[:3])), x.shape[3]
        weights = self.step("soft_max", self.reshaped(x, 1, 1, tokens, count))
        rows, order, first = (
            self.reshaped(weights, 1, tokens, count, 1),
            self.draw.choice(*gg.SortOrder),
            self.draw.size(0, 1),
        )
        sign = 1 if order == gg.SortOrder.ASC else -1
        copy = self.cont(weights) if self.in_place else weights  # ties must not come apart later
        ranks = self.node("argsort", [copy], lambda x: np.argsort(sign * x), order)
        tensor = self.ctx.view_2d(ranks.tensor, 2, tokens, 4 * count, 4 * first)
        chosen = self.keep(tensor, [ranks], lambda ranks: ranks[..., first : first + 2])
        return self.node("get_rows", [rows, chosen], lambda rows, ids: np.take_along_axis(rows, ids[0, ..., None], 2))

    def ssm_conv(self, x):
        def meaning(x, kernel):
            return np.einsum("nsctk,ck->nstc", sliding_window_view(x, 2, 3), kernel[0, 0])

        return self.node("ssm_conv", [x, self.like(1, 1, x.shape[2], 2)], meaning) if x.shape[3] > 1 else x

    def store(self, x):
        """Write rows into a cache."""
        if not self.in_place:
            return x
        count, width = x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]
        x = x if x.tensor.base == x.tensor else self.cont(x)
        tensor = self.ctx.view_2d(x.tensor, width, count, 4 * width, 0)
        rows = self.keep(tensor, [x], lambda x: x.reshape(1, 1, count, width))
        cache = self.like(1, 1, count + self.draw.size(0, 1), width)
        places = self.integers(self.draw.random.permutation(cache.shape[2])[:count], np.int64)

        def meaning(rows, places, cache):
            cache[0, 0, places] = rows[0, 0].copy()
            return cache

        return self.keep(self.ctx.set_rows(cache.tensor, rows.tensor, places.tensor), [rows, places, cache], meaning)

    def view(self, x):
        if x.tensor.nb[0] != 4:
            return x
        sides = [self.draw.choice(side, max(side // 2, 1)) for side in x.shape]
        starts = [
            self.draw.choice(0, whole - side, self.draw.size(0, whole - side)) for whole, side in zip(x.shape, sides)
        ]
        offset = int(np.dot(starts[::-1], x.tensor.nb))
        key = tuple(slice(start, start + side) for start, side in zip(starts, sides))
        return self.keep(self.ctx.view_4d(x.tensor, *sides[::-1], *x.tensor.nb[1:], offset), [x], lambda x: x[key])

    def alias(self, x):
        return self.keep(self.ctx.view_tensor(x.tensor), [x], lambda x: x)

    def permute(self, x):
        return self.keep(self.ctx.permute(x.tensor, 0, 2, 1, 3), [x], lambda x: x.swapaxes(1, 2))

    def transpose(self, x):
        return self.keep(self.ctx.transpose(x.tensor), [x], lambda x: x.mT)

    def reshape(self, x):
        return self.reshaped(x, *self.draw.choice((1, 1, 1, int(np.prod(x.shape))), x.shape[::-1]))

    def reshaped(self, x, *shape):
        return self.keep(self.ctx.reshape_4d(x.tensor, *shape[::-1]), [x], lambda x: x.reshape(shape))

    def cont(self, x):
        return self.node("cont", [x], lambda x: x)

    def cpy(self, x):
        if not self.in_place:
            return x
        target = self.like(*x.shape)
        return self.keep(self.ctx.cpy(x.tensor, target.tensor), [x, target], lambda x, target: assigned(target, x))

    def concat(self, x):
        return self.node("concat", [x, self.like(*x.shape)], lambda a, b: np.concatenate([a, b], 2), 1)

    def masked_soft_max(self, x):
        sources = [x, self.like(*x.shape)]
        return self.node("soft_max_ext", sources, lambda x, mask: softmax(x / 2 + mask), 0.5, 0, may_overwrite=True)

    def soft_max_back(self, x):
        def meaning(dy, y):
            return y * (dy - (y * dy).sum(-1, keepdims=True))

        return self.node("soft_max_ext_back", self.paired(x), meaning, 1, 0, may_overwrite=True)

    def rms_norm_back(self, x):
        def meaning(dy, x):
            power = (x * x).mean(-1, keepdims=True) + 0.5
            return (dy - x * (x * dy).mean(-1, keepdims=True) / power) / np.sqrt(power)

        return self.node("rms_norm_back", self.paired(x), meaning, 0.5)

    def silu_back(self, x):
        return self.node("silu_back", self.paired(x), lambda dy, x: dy * sigmoid(x) * (1 + x * sigmoid(-x)))

    def swiglu(self, x):
        return self.node("swiglu_split", self.paired(x), lambda a, b: a * sigmoid(a) * b)

    def paired(self, x):
        return [x, self.like(*x.shape)][:: self.draw.choice(1, -1)]

    def norm(self, x):
        def meaning(x):
            return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.25)

        return self.node("norm", [x], meaning, 0.25, may_overwrite=True)

    def sum_rows(self, x):
        return self.node("sum_rows", [x], lambda x: x.sum(-1, keepdims=True))

    def repeat(self, x):
        shape = (x.shape[0], 2 * x.shape[1], *x.shape[2:])
        return self.node("repeat_4d", [x], lambda x: tiled(x, shape), *shape[::-1])

    def get_rows(self, x):
        return self.rows_at(x, self.integers(self.draw.indices(x.shape[2], *x.shape[:2], 4)))

    def rows_at(self, x, ids):
        return self.node("get_rows", [x, ids], lambda x, ids: np.take_along_axis(x, ids[..., None], 2))

    def window(self, x):
        """Add to, or replace, the end of each row."""
        name, start = self.draw.choice("acc", "set"), x.shape[3] // 2
        part, row = self.like(*x.shape[:3], x.shape[3] - start), 4 * x.shape[3]
        strides = row, row * x.shape[2], row * x.shape[2] * x.shape[1]

        def meaning(x, part):
            return np.concatenate([x[..., :start], part + x[..., start:] * (name == "acc")], -1)

        return self.node(name, [x, part], meaning, *strides, 4 * start, may_overwrite=True)

    def reread(self, x):
        """Read one view before and after its memory changes, with kernels that may need a dense copy of it."""
        if not self.in_place:
            return x
        x = self.draw.choice(x, self.leaf(*x.shape))
        view, read = (
            self.step(self.draw.choice("transpose", "view", "permute"), x),
            self.draw.choice("repeat", "mul_mat"),
        )
        before = self.step(read, view)
        write = self.keep(self.ctx.neg_inplace(x.tensor), [x], lambda x: assigned(x, -x))
        self.first_outputs += [before, write, after := self.step(read, view)]
        return after

    def reindex(self, x):
        """Look rows up before and after the indices change."""
        if not self.in_place:
            return x
        old, new = (self.draw.indices(x.shape[2], *x.shape[:2], 4) for _ in range(2))
        ids = Value(self.weights.tensor(old.astype(np.int32)), (), lambda: old)
        self.leaves[ids] = old
        before, after = (self.rows_at(x, ids) for _ in range(2))
        source = self.integers(new)
        write = self.keep(self.ctx.cpy(source.tensor, ids.tensor), [source, ids], lambda new, ids: assigned(ids, new))
        self.first_outputs += [before, write, after]
        return after

    def halved(self, x):
        """Through F16, in which signs are exact."""
        signs = np.sign(self.draw.floats(*x.shape))
        half = self.node("cast", [Value(self.ctx.tensor(signs, gg.Type.F32), (), lambda: signs)], np.array, gg.Type.F16)
        return self.binary("mul", x, self.node("cast", [self.step("neg", half)], np.array, gg.Type.F32))

    def custom(self, x):
        return self.keep(self.ctx.custom(np.cos, x.tensor), [x], lambda x: np.cos(x, order="C"))

    def cpu_only(self, x):
        return self.node("sigmoid_back", [self.like(*x.shape), x], lambda dy, x: dy * sigmoid(x) * sigmoid(-x))
