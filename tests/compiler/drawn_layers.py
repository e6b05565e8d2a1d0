"""Layers drawn from a seed, each run on the CPU at three sizes and compared with float64.

`python tests/compiler/drawn_layers.py FIRST STOP` tries those seeds, and prints a line before each and one after.
"""

import dataclasses
import math
import sys
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np
from plan_trials import LINKS, assert_close, assert_matches, chained, steps_of, wide

import ggml_py as gg
from ggml_py import array as xp
from ggml_py.testing.strategies import Convolution, Window

CHANNELS = 1, 2, 3, 4, 6, 8, 15, 16, 17, 24, 32, 40, 48, 64, 80, 128
WIDTHS = 1, 5, 16, 33, 64, 72, 100, 128, 257, 384, 1000, 2304
MOST_WORK, MOST_ELEMENTS = 1 << 22, 1 << 16  # the reference's multiply-adds; the elements of an input or a result


class Layer(NamedTuple):
    """`function` takes a namespace first, xp or numpy. `arguments` draws the rest, for sizes so much larger."""

    description: str
    function: Callable
    arguments: Callable
    precision: str = "exact"


class Draw:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def __call__(self, *choices):
        return choices[self.random.integers(len(choices))]

    def up_to(self, most):
        return int(self.random.integers(most + 1))

    def floats(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def operand(self, shape, precision, scale=1.0):
        """For "fast", numbers that bfloat16 holds, so that one layer must be as accurate as in float32."""
        values = self.floats(*shape) * np.float32(scale)
        return values.astype(ml_dtypes.bfloat16).astype(np.float32) if precision == "fast" else values

    def spoiled(self, values):
        """Now and then with a few NaN or infinities, or with nothing else."""
        if self(True, False, False):
            places = self(..., *[self.random.integers(values.size, size=count) for count in (1, 1, 1, 2, 5)])
            values.reshape(-1)[places] = self(np.nan, np.nan, np.inf, -np.inf)
        return values

    def levels(self, dtype, *shape):
        return self.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)

    def chain(self):
        return [self(*LINKS) for _ in range(self(0, 1, 1, 2, 3))]

    def window(self, channels, rank):
        axes, is_tiny = [], self(False, False, True)
        for _ in range(rank):
            size, gap = self(1, 1, 2, 3, 3, 3, 4, 5, 7, *[16, 41] * (rank == 1)), self(1, 1, 1, 1, 2, 3)
            span = gap * (size - 1) + 1
            pads = self((0, 0), (span // 2,) * 2, (span // 2,) * 2, (self.up_to(span), self.up_to(span)))
            spare = self(0, 0, 1) if is_tiny else self.up_to(self(0, 6, 30, 2000 if rank == 1 else 60))
            axes.append((max(1, span - sum(pads)) + spare, size, self(1, 1, 1, 2, 2, 3, size), gap, pads))
        if rank > 1 and self(False, False, False, True):  # one plane or row, under a window that is deeper
            axes[0] = 1, 3, 1, 1, (1, 1)
        sides, *geometry = zip(*axes)
        return Window((self(1, 1, 1, 2, 3, 8), channels, *sides), *geometry)

    def convolution(self, kind):
        rank = self(1, 2, 2, 3)
        while True:
            groups, inputs, outputs = {
                "plain": (1, self(1, 3, *CHANNELS), self(*CHANNELS)),
                "grouped": (self(2, 3, 4, 8, 16), self(*CHANNELS[1:11]), self(*CHANNELS[:11])),
                "depthwise": (self(*CHANNELS[1:]), 1, self(1, 1, 1, 2, 3, 4, 8, 16)),
            }[kind]
            conv = Convolution(**vars(self.window(groups * inputs, rank)), groups=groups, out_channels=groups * outputs)
            results = math.prod(result_shape(conv))
            is_small = max(results, math.prod(conv.input_shape)) <= MOST_ELEMENTS
            if is_small and results * math.prod(conv.weight_shape[1:]) <= MOST_WORK:
                return conv

    def matrices(self):
        while True:
            batch, rows = self((), (), (2,), (2, 3)), self(1, 2, 7, 16, 33, 64, 129, 197, 300, 1100)
            depth, width = self(*WIDTHS), self(*WIDTHS)
            if math.prod(batch) * rows * max(depth, width) <= 2 * MOST_ELEMENTS and depth * width <= 4 * MOST_ELEMENTS:
                return batch, rows, depth, width


def grown(window, by):
    batch, channels, first, *others = window.input_shape
    return dataclasses.replace(window, input_shape=(batch, channels, first + by, *others))


def result_shape(conv):
    return conv.input_shape[0], conv.out_channels, *conv.output_sides


def geometry_of(window):
    return {name: getattr(window, name) for name in ("strides", "dilations", "pads")}


def convolved(n, conv, x, w):
    if n is xp:
        return xp.conv(x, xp.asarray(w), groups=conv.groups, **geometry_of(conv))
    return dataclasses.replace(conv, input_shape=x.shape).reference(x, w)


def quantized(n, x, dtype):
    limits, whole = np.iinfo(dtype), n.round(x) + 3
    return n.where(whole > int(limits.min), n.minimum(whole, int(limits.max)), int(limits.min)).astype(dtype)


def float_convolution(draw):
    conv, names = draw.convolution(draw("plain", "plain", "grouped", "depthwise")), draw.chain()
    precision = draw("exact", "exact", "fast")
    w = draw.operand(conv.weight_shape, precision, math.prod(conv.weight_shape[1:]) ** -0.5)
    channel = draw.floats(conv.out_channels, *[1] * len(conv.kernel))

    def arguments(by):
        larger = grown(conv, by)
        return draw.spoiled(draw.operand(larger.input_shape, precision)), draw.floats(*result_shape(larger))

    def function(n, x, other):
        return chained(names, n, convolved(n, conv, x, w), channel, other)

    return Layer(f"{conv} {names}", function, arguments, precision)


def transposed_convolution(draw):
    """The transpose of a drawn convolution, so that it takes what that one gives."""
    conv = draw.convolution(draw("plain", "plain", "grouped", "depthwise"))
    names = [name for name in draw.chain() if name not in ("residual", "minus", "from", "rows")]
    rank, channel = len(conv.kernel), draw.floats(conv.input_shape[1], *[1] * len(conv.kernel))
    w = draw.floats(*conv.weight_shape) / np.float32(math.sqrt(conv.out_channels // conv.groups))
    pads = [(before // 2, after // 3) if size > 3 else (0, 0) for (before, after), size in zip(conv.pads, conv.kernel)]

    def reference(x):
        axes = list(zip(x.shape[2:], conv.strides, conv.dilations))
        sides = [(side - 1) * step + (size - 1) * gap + 1 for (side, step, gap), size in zip(axes, conv.kernel)]
        result, grouped = np.zeros((len(x), len(channel), *sides)), x.reshape(len(x), conv.groups, -1, *x.shape[2:])
        for tap in np.ndindex(conv.kernel):
            reached = [
                slice(at * gap, at * gap + (side - 1) * step + 1, step) for at, (side, step, gap) in zip(tap, axes)
            ]
            weights = w[..., *tap].reshape(conv.groups, -1, w.shape[1])
            result[..., *reached] += np.einsum("ngc...,gcf->ngf...", grouped, weights).reshape(len(x), -1, *x.shape[2:])
        return result[..., *(slice(before, side - after) for side, (before, after) in zip(sides, pads))]

    def function(n, x):
        geometry = geometry_of(conv) | {"pads": pads, "groups": conv.groups}
        y = xp.conv_transpose(x, xp.asarray(w), **geometry) if n is xp else reference(x)
        return chained(names, n, y, channel, None)

    def arguments(by):
        return (draw.spoiled(draw.floats(*result_shape(grown(conv, by)))),)

    return Layer(f"{rank}-D, of {conv} {names}", function, arguments)


def of_bytes(draw, description, multiply, w, scales_shape, channel_shape, shapes):
    """Integer sums; or those of dequantised operands, with a chain, or quantised again."""
    dtype, result = draw(np.uint8, np.int8), draw(np.int32, np.float32, np.float32, np.uint8, np.int8)
    zero, is_fed = dtype(draw(0, 0, 7, np.iinfo(dtype).min, np.iinfo(dtype).max)), draw(False, False, True)
    # Scales that are powers of two leave nothing to round before the chain.
    exponent = round(math.log2(w.size // math.prod(channel_shape)) / 2) + (12 if result == np.float32 else 6)
    scales = np.exp2(-exponent - draw.random.integers(0, 3, draw((), scales_shape))).astype(np.float32)
    channel = draw.random.integers(-3, 4, channel_shape).astype(np.float32)
    names = draw.chain() if result == np.float32 else draw([], ["bias"], ["bias", "relu"])

    def function(n, x, fed_zero, other):
        whole = x.astype(np.int32) - (fed_zero if is_fed else n.asarray(zero)).astype(np.int32)
        weights, real = n.asarray(w).astype(np.int32), np.float32 if n is xp else np.float64
        if result == np.int32:
            return multiply(n, whole, weights).astype(np.int32)
        y = chained(names, n, multiply(n, whole.astype(real) * 0.5, weights.astype(real) * scales), channel, other)
        return y if result == np.float32 else quantized(n, y, result)

    def arguments(by):
        source, target = shapes(by)
        return draw.levels(dtype, *source), zero, draw.spoiled(draw.floats(*target))

    details = f"{dtype.__name__} less {zero}{' (fed)' * is_fed} to {result.__name__}, weights to {w.max()}"
    return Layer(f"{description} {details} {names}", function, arguments)


def byte_convolution(draw):
    conv = draw.convolution(draw("plain", "grouped", "depthwise", "depthwise"))
    w, ones = draw.levels(np.int8, *conv.weight_shape) // draw(1, 2), (1,) * len(conv.kernel)
    return of_bytes(
        draw,
        conv,
        lambda n, x, weights: convolved(n, conv, x, weights),
        w,
        (conv.out_channels, 1, *ones),
        (conv.out_channels, *ones),
        lambda by: (grown(conv, by).input_shape, result_shape(grown(conv, by))),
    )


def byte_product(draw):
    batch, rows, depth, width = sizes = draw.matrices()
    return of_bytes(
        draw,
        sizes,
        lambda n, x, weights: x @ weights if n is xp else x.astype(float) @ weights,
        draw.levels(np.int8, depth, width) // draw(1, 2),
        (width,),
        (width,),
        lambda by: ((*batch, rows + by, depth), (*batch, rows + by, width)),
    )


def float_product(draw):
    batch, rows, depth, width = sizes = draw.matrices()
    names, precision, has_weights = draw.chain(), draw("exact", "exact", "fast"), draw(True, True, False)
    w = draw.operand((depth, width) if has_weights else (*draw((), batch), depth, width), precision, depth**-0.5)
    channel, is_transposed = draw.floats(width), draw(False, True)

    def function(n, x, fed, other):
        return chained(names, n, x @ (w if has_weights else fed.mT if is_transposed else fed), channel, other)

    def arguments(by):
        x = draw.spoiled(draw.operand((*batch, rows + by, depth), precision))
        return x, w.mT.copy() if is_transposed else w, draw.floats(*batch, rows + by, width)

    return Layer(f"{sizes} {has_weights=} {is_transposed=} {names}", function, arguments, precision)


def pooling(draw):
    """The channels are last, as after a convolution."""
    conv, kind, first = draw.convolution("depthwise"), draw("max", "sum"), draw("relu", "silu", "tanh", "scale")
    conv = dataclasses.replace(conv, dilations=draw(conv.dilations, *[(1,) * len(conv.kernel)] * 3))

    def function(n, x):
        image = chained([first], n, n.moveaxis(x, -1, 1), None, None)
        if n is xp:
            return xp.pool(image, kind, conv.kernel, **geometry_of(conv))
        patches = conv.patches(image, -np.inf if kind == "max" else 0)
        return getattr(patches, kind)(tuple(range(x.ndim, patches.ndim)))

    def arguments(by):
        batch, channels, *sides = grown(conv, by).input_shape
        return (draw.spoiled(draw.floats(batch, *sides, channels)),)

    return Layer(f"{first}, {kind} of {conv}", function, arguments)


def attention(draw):
    heads, queries, keys = draw(1, 2, 3), draw(2, 17, 64, 129, 200), draw(9, 16, 33, 64, 150)
    head, mask_rows = draw(1, 8, 26, 32, 64, 80), draw(0, 1, queries)

    def function(n, q, k, v, mask):
        scores = q @ k.mT * head**-0.5 + (mask if mask_rows else 0)
        if n is xp:
            return xp.softmax(scores) @ v
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True) @ v

    def arguments(by):
        q, k, v = (draw.floats(2, heads, length, head) for length in (queries, keys + by, keys + by))
        mask = np.where(draw.floats(mask_rows or 1, keys + by) > 1, np.float32(-np.inf), np.float32(0))
        return draw.spoiled(q), k, v, mask

    return Layer(f"{heads=} {queries=} {keys=} {head=} {mask_rows=}", function, arguments)


def without_weights(draw):
    """A layer norm or a transpose, and a chain."""
    (batch, rows, _, width), names, first = draw.matrices(), draw.chain(), draw("norm", "transpose", "tanh")
    gain, channel = draw.floats(2, width)

    def function(n, x, other):
        if first != "norm":
            return chained(names, n, x.mT if first == "transpose" else n.tanh(x), channel, other)
        normal = xp.normalize(x) if n is xp else (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1)[..., None] + 1e-5)
        return chained(names, n, normal * gain + channel, channel, other)

    def arguments(by):
        x, other = (draw.floats(*batch, rows + by, width) for _ in range(2))
        return draw.spoiled(x.mT.copy() if first == "transpose" else x), draw.spoiled(other)

    return Layer(f"{first} of {(*batch, rows, width)} {names}", function, arguments)


KINDS = [
    *[float_convolution, byte_convolution] * 4,
    *[float_product, transposed_convolution] * 2,
    *[byte_product, pooling, attention, without_weights],
]


def check(seed):
    """The first size is planned as fixed, the second as varying, and the third meets the plan of the second."""
    draw, kind = Draw(seed), KINDS[seed % len(KINDS)]
    layer, threads = kind(draw), draw(1, 2, 2, 3, 5, 16)
    print(seed, kind.__name__, layer.description, layer.precision, f"{threads=}", flush=True)
    jitted = gg.jit(lambda *each: layer.function(xp, *each), device="cpu", precision=layer.precision, threads=threads)
    for by in (0, draw(1, 2), draw(3, 4)):
        arguments = layer.arguments(by)
        actual, expected = jitted(*arguments), layer.function(np, *map(wide, arguments))
        if actual.dtype == np.float32:
            assert_close(actual, expected)
        else:
            assert_matches(actual, expected, expected.dtype)
    return any(step.startswith("oneDNN") for step in steps_of(jitted, *arguments))


@np.errstate(all="ignore")
@mock.patch("ggml_py.ir.node.SMALL", 1)  # or small weights would be dequantised while tracing
@mock.patch("ggml_py.compiler.placement.LARGEST_PREPARED", -1)  # or small integer work would stay on the host
@mock.patch("ggml_py.compiler.pipeline.amplifiers", lambda *_: [])  # or few layers would be tried in bfloat16
@mock.patch("ggml_py.backends.onednn.layers.SMALLEST_HALVED", 2)
def main(first, stop):
    for seed in range(first, stop):
        try:
            print("right, with oneDNN" if check(seed) else "right", flush=True)
        except (AssertionError, gg.Error) as error:
            print("WRONG:", " ".join(str(error).split())[:400], flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
