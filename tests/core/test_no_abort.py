"""Any call of any operator, valid or spoiled, gives a result or a gg.Error on each device. A crash ends pytest."""

import collections
import contextlib
import enum

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from operator_cases import CASES, SETTINGS, as_tensor, call, draws

import ggml_py as gg

INTEGERS = (-(2**31), -4, -1, 0, 1, 2, 3, 4, 8, 33, 256, 2**31 - 1, 2**32 + 1, 2**62, 2**64)
FLOATS = (0.0, -1.0, 1e-30, 1e30, float("inf"), float("-inf"), float("nan"))
JUNK = (None, "x", 1.5, [1, 2], b"\0")
# They would take as long as they are told to.
DURATIONS = ("sleep", "dsv4_hc_comb")


class Operand:
    def __init__(self, values):
        self.values, self.type, self.layout = values, None, "dense"

    def spoil(self, draw):
        how = draw.choice("type", "type", "size", "size", "shape", "layout", "values")
        if how == "type":
            self.type = draw.choice(gg.Type.F16, gg.Type.I32, gg.Type.Q8_0, draw.choice(*gg.Type))
        elif how == "layout":
            self.layout = draw.layout()
        elif how == "values":
            extremes = FLOATS if self.values.dtype.kind == "f" else (-(2**31), -2, -1, 5, 70, 2**31 - 1)
            with np.errstate(over="ignore"):
                extreme = np.array(draw.choice(*extremes)).astype(self.values.dtype)
            self.values = np.where(draw.random.random(self.values.shape) < 0.5, extreme, self.values)
        else:
            shape, axis = [1] * (4 - self.values.ndim) + list(self.values.shape), draw.size(0, 3)
            shape[axis] = draw.choice(0, 1, shape[axis] + 1, 2 * shape[axis], shape[axis] // 2, 32)
            self.values = np.resize(self.values, shape if how == "size" else draw.sizes(draw.size(), 0, 5))

    def tensor(self, ctx):
        if self.type is None:
            return as_tensor(ctx, self.values, self.layout)
        tensor = ctx.new_tensor(self.type, *self.values.shape[::-1])
        return ctx.transpose(tensor) if self.layout == "transposed" else tensor


def spoiled(name, arguments, faults, draw):
    arguments = [Operand(x) if isinstance(x, np.ndarray) else x for x in arguments]
    for _ in range(faults):
        at = draw.size(0, len(arguments) - 1)
        argument = arguments[at]
        if draw.size(0, 15) == 0 or argument is None:
            arguments[at] = draw.choice(*JUNK, *arguments, Operand(draw.floats()))
        elif isinstance(argument, Operand):
            argument.spoil(draw)
        elif isinstance(argument, enum.IntEnum):
            arguments[at] = draw.choice(*type(argument), -1, 4, 99)
        elif isinstance(argument, float):
            arguments[at] = draw.choice(*FLOATS)
        elif isinstance(argument, list | tuple):
            arguments[at] = [draw.choice(item, item, draw.choice(*INTEGERS)) for item in argument]
        elif isinstance(argument, int):
            arguments[at] = draw.choice(argument + 1, argument - 1, *INTEGERS[: 11 if name in DURATIONS else None])
    return arguments


def draw_calls(name, faults, draw):
    """The calls to make: an operator, and perhaps a setting on its result."""
    if name in CASES:
        return [(name, spoiled(name, CASES[name](draw)[0], faults, draw))]
    operator, arguments, extra, _ = SETTINGS[name](draw)
    if draw.size() == 1:
        operator = draw.choice(*CASES)
        arguments = CASES[operator](draw)[0]
    first = draw.size(0, faults)
    return [(operator, spoiled(operator, arguments, first, draw)), (name, spoiled(name, extra, faults - first, draw))]


def run(backend, calls):
    with gg.Context() as ctx:
        previous = []
        for name, arguments in calls:
            previous = [call(ctx, name, previous + [x.tensor(ctx) if isinstance(x, Operand) else x for x in arguments])]
        graph = ctx.graph(*previous)
        if 2**22 < sum(tensor.nbytes for tensor in ctx.tensors if tensor.base == tensor) <= backend.device.memory.total:
            return  # It would fit, but take long.
        backend.alloc(ctx)
        backend.compute(graph)
        if np.prod(previous[0].ne, dtype=float) < 2**22:
            assert previous[0].numpy().shape == previous[0].shape


def survive(count, backends, seed_value=0):
    outcomes = collections.Counter()

    @seed(seed_value)
    @settings(max_examples=count, database=None)
    @given(st.sampled_from([*CASES, *SETTINGS]), st.integers(0, 3), draws)
    def one_draw(name, faults, draw):
        calls = draw_calls(name, faults, draw)
        for backend in backends:
            with contextlib.suppress(gg.Error):
                run(backend, calls)
                outcomes["results"] += 1
            outcomes["runs"] += 1

    one_draw()
    assert 0 < outcomes["results"] < outcomes["runs"]
    for backend in backends:
        assert backend.evaluate(gg.Context().tensor([1.0, 2.0]) * 3).tolist() == [3, 6]
    return outcomes


def test_a_few_draws(device):
    survive(2000 if device == "cpu" else 100, [gg.Backend(device, threads=3)])


@pytest.mark.slow
@pytest.mark.parametrize("part", range(20))
def test_100_000_draws(gpu, part):
    survive(5000, [gg.Backend("cpu", threads=3), gg.Backend(gpu)], part + 1)
