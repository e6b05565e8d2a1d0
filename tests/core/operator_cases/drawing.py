import numpy as np
from hypothesis import strategies as st

import ggml_py as gg

CASES = {}
draws = st.integers(0, 2**32).map(lambda seed: Draw(seed))


def case(*names):
    """Register a function from a `Draw` to (arguments, expected result). Arrays among the arguments become tensors."""

    def register(function):
        CASES.update(dict.fromkeys(names, function))
        return function

    return register


def with_inplace(*names):
    return case(*names, *(f"{name}_inplace" for name in names))


class Draw:
    """Sizes come from a seed. Hypothesis would spend a short run on its simplest case, all sizes 1."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.seed = seed

    def __repr__(self):
        return f"Draw({self.seed})"

    def size(self, low=1, high=4):
        return int(self.random.integers(low, high, endpoint=True))

    def sizes(self, count, low=1, high=4):
        return tuple(self.size(low, high) for _ in range(count))

    def choice(self, *options):
        return options[self.size(0, len(options) - 1)]

    def shape(self):
        return (*self.sizes(3), self.choice(1, 2, 5, 8, 37, 70))

    def floats(self, *shape, low=-2, high=2):
        """Values that F32 holds exactly, as float64 so that references keep that precision."""
        return self.random.uniform(low, high, shape or self.shape()).astype(np.float32).astype(np.float64)

    def halves(self, *shape):
        return self.floats(*shape).astype(np.float16)

    def indices(self, limit, *shape, low=0):
        return self.random.integers(low, limit, shape).astype(np.int32)

    def divisor_shape(self, shape):
        return tuple(self.choice(*(n for n in range(1, side + 1) if side % n == 0)) for side in shape)

    def layout(self):
        return self.choice("dense", "gaps", "offset", "permuted", "transposed")


def as_tensor(ctx, array, layout="dense", kind=None):
    """A tensor that will hold `array`: a leaf, or a view of a differently laid out one. float64 becomes F32."""
    kind = gg.Type.F32 if kind is None and array.dtype == np.float64 else kind
    array = array.reshape((1,) * (4 - array.ndim) + array.shape)
    if layout == "permuted":
        return ctx.permute(ctx.tensor(array.swapaxes(1, 2), kind), 0, 2, 1, 3)
    if layout == "transposed":
        return ctx.transpose(ctx.tensor(array.swapaxes(2, 3), kind))
    if layout == "gaps":
        base = ctx.tensor(np.pad(array, [(0, 0), (0, 1), (0, 1), (1, 2)], constant_values=96), kind)
        return ctx.view_4d(base, *array.shape[::-1], *base.nb[1:], base.nb[0])
    if layout == "offset":
        base = ctx.tensor(np.pad(array.ravel(), (1, 0), constant_values=96), kind)
        return ctx.reshape_4d(ctx.view_1d(base, array.size, base.nb[0]), *array.shape[::-1])
    return ctx.tensor(array, kind)


def call(ctx, name, arguments):
    if name.startswith("opt_step") and isinstance(arguments[0], gg.Tensor):
        arguments[0].set_param()
    return getattr(ctx, name)(*arguments)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def tiled(array, shape):
    return np.tile(array, np.array(shape) // array.shape)


def grouped(array, shape):
    """Broadcast the two outer axes as products do, where neighbours share an entry."""
    return array.repeat(shape[0] // array.shape[0], 0).repeat(shape[1] // array.shape[1], 1)
