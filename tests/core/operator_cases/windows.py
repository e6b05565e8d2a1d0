"""Convolutions, pools and resizing."""

import numpy as np

import ggml_py as gg
from ggml_py.testing import Convolution
from operator_cases.drawing import case


def convolution(draw, rank, *, depthwise=False, batch=None, half=False, **fixed):
    channels = draw.size(1, 3)
    kernel = draw.sizes(rank, 1, 3)
    settings = {"strides": draw.sizes(rank, 1, 2), "dilations": draw.sizes(rank, 1, 2)}
    settings["pads"] = tuple((size // 2 if half else draw.size(0, size - 1),) * 2 for size in kernel)
    settings |= {key: kernel if value == "kernel" else (value,) * rank for key, value in fixed.items()}
    shape = (batch or draw.size(1, 2), channels, *draw.sizes(rank, 5, 7))
    groups, outputs = (channels, channels) if depthwise else (1, draw.size(1, 3))
    geometry = Convolution(shape, kernel, **settings, groups=groups, out_channels=outputs)
    return geometry, draw.floats(*geometry.weight_shape), draw.floats(*shape)


def settings_of(window):
    """ggml's order: strides, pads, dilations, each innermost first."""
    return [*window.strides[::-1], *(before for before, _ in window.pads[::-1]), *window.dilations[::-1]]


def register_convolution(names, rank, settings=settings_of, **options):
    @case(*names.split())
    def _(draw):
        geometry, weights, x = convolution(draw, rank, **options)
        return [weights, x, *settings(geometry)], geometry.reference(x, weights)


register_convolution("conv_1d", 1)
register_convolution("conv_1d_ph", 1, lambda window: settings_of(window)[::2], half=True)
register_convolution("conv_1d_dw", 1, depthwise=True, batch=1)
register_convolution("conv_1d_dw_ph", 1, lambda window: settings_of(window)[::2], depthwise=True, batch=1, half=True)
register_convolution("conv_2d conv_2d_direct", 2)
register_convolution("conv_2d_dw conv_2d_dw_direct", 2, depthwise=True)
register_convolution("conv_2d_s1_ph", 2, lambda _: [], half=True, strides=1, dilations=1)
register_convolution("conv_2d_sk_p0", 2, lambda _: [], strides="kernel", dilations=1, pads=(0, 0))


def merged(array):
    """ggml has four axes, so its 3-D convolutions merge the outer two."""
    return array.reshape(-1, *array.shape[2:])


@case("conv_3d")
def _(draw):
    geometry, weights, x = convolution(draw, 3)
    return [merged(weights), merged(x), x.shape[1], *settings_of(geometry)], merged(geometry.reference(x, weights))


@case("conv_3d_direct")
def _(draw):
    geometry, weights, x = convolution(draw, 3)
    counts = [x.shape[1], len(x), len(weights)]
    return [merged(weights), merged(x), *settings_of(geometry), *counts], merged(geometry.reference(x, weights))


def unfolded(geometry, x):
    patches = np.moveaxis(geometry.patches(x), 1, x.ndim - 1)
    return patches.reshape(len(x), *geometry.output_sides, -1)


def folded(geometry, columns):
    """The transpose of `unfolded`."""
    places = np.arange(1, np.prod(geometry.input_shape) + 1).reshape(geometry.input_shape)
    return np.bincount(unfolded(geometry, places).ravel(), columns.ravel(), places.size + 1)[1:].reshape(places.shape)


@case("im2col")
def _(draw):
    geometry, weights, x = convolution(draw, 2)
    return [weights, x, *settings_of(geometry), True, gg.Type.F32], unfolded(geometry, x)


@case("im2col_3d")
def _(draw):
    geometry, weights, x = convolution(draw, 3)
    return [merged(weights), merged(x), x.shape[1], *settings_of(geometry), gg.Type.F32], merged(unfolded(geometry, x))


@case("im2col_back")
def _(draw):
    geometry, weights, x = convolution(draw, 2)
    columns = draw.floats(*unfolded(geometry, x).shape)
    return [columns, weights, x.shape[::-1], *settings_of(geometry), True], folded(geometry, columns)


def overlapped(stamps, stride, rank):
    """Add up stamps of shape (..., *positions, *kernel), placed `stride` apart."""
    positions, kernel = stamps.shape[-2 * rank : -rank], stamps.shape[-rank:]
    result = np.zeros(stamps.shape[: -2 * rank] + tuple(stride * (p - 1) + k for p, k in zip(positions, kernel)))
    for at in np.ndindex(positions):
        window = (slice(stride * start, stride * start + size) for start, size in zip(at, kernel))
        result[(..., *window)] += stamps[(..., *at, *(slice(None),) * rank)]
    return result


@case("conv_transpose_1d")
def _(draw):
    weights, stride = draw.floats(*draw.sizes(3)), draw.size()
    x = draw.floats(len(weights), draw.size(1, 9))
    return [weights, x, stride, 0, 1], overlapped(np.einsum("iok,il->olk", weights, x), stride, 1)


@case("conv_transpose_2d_p0")
def _(draw):
    weights, stride = draw.floats(*draw.sizes(4)), draw.size()
    x = draw.floats(draw.size(), len(weights), *draw.sizes(2))
    return [weights, x, stride], overlapped(np.einsum("iokl,nihw->nohwkl", weights, x), stride, 2)


@case("col2im_1d")
def _(draw):
    stamps, stride, crop = draw.floats(draw.size(3, 6), *draw.sizes(2)), draw.size(), draw.size(0, 1)
    signal = overlapped(stamps.swapaxes(0, 1), stride, 1)
    return [stamps.reshape(len(stamps), -1), stride, len(signal), crop], signal[:, crop : signal.shape[1] - crop]


def pooling(draw, rank):
    window, _, x = convolution(draw, rank, dilations=1)
    kind = draw.choice(*gg.Pool)
    return window, x, kind, [kind, *window.kernel[::-1], *settings_of(window)[:-rank]]


@case("pool_1d")
def _(draw):
    window, x, kind, settings = pooling(draw, 1)
    return [x, *settings], (np.nanmax if kind == gg.Pool.MAX else np.nanmean)(window.patches(x, np.nan), -1)


@case("pool_2d")
def _(draw):
    window, x, kind, settings = pooling(draw, 2)
    maxima, means = window.patches(x, -np.inf).max((-2, -1)), window.patches(x).mean((-2, -1))
    return [x, *settings], maxima if kind == gg.Pool.MAX else means


@case("pool_2d_back")
def _(draw):
    window, x, kind, settings = pooling(draw, 2)
    patches, gradient = window.patches(x, -np.inf), draw.floats(*x.shape[:2], *window.output_sides)
    chosen = patches == patches.max((-2, -1), keepdims=True)
    shares = chosen if kind == gg.Pool.MAX else np.full(patches.shape, 1 / np.prod(window.kernel))
    return [gradient, x, *settings], folded(window, np.moveaxis(shares * gradient[..., None, None], 1, 3))


def cubic(distance):
    near, far = (1.25 * distance - 2.25) * distance**2 + 1, -0.75 * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def resampling(old, new, mode):
    """The matrix that resizes one axis, as torch.nn.functional.interpolate does."""
    if mode == gg.ScaleMode.NEAREST:
        return np.eye(old)[np.arange(new) * old // new]
    taps = np.arange(-2, old + 2)
    distance = np.abs((np.arange(new)[:, None] + 0.5) * old / new - 0.5 - taps)
    weights = np.maximum(1 - distance, 0) if mode == gg.ScaleMode.BILINEAR else cubic(distance)
    return weights @ np.eye(old)[taps.clip(0, old - 1)]


def resized(x, height, width, mode):
    return resampling(x.shape[2], height, mode) @ x @ resampling(x.shape[3], width, mode).T


@case("upscale")
def _(draw):
    x, factor, mode = draw.floats(*draw.sizes(4)), draw.size(2, 3), draw.choice(*gg.ScaleMode)
    return [x, factor, mode], resized(x, factor * x.shape[2], factor * x.shape[3], mode)


@case("interpolate")
def _(draw):
    x, (height, width), mode = draw.floats(*draw.sizes(4)), draw.sizes(2, 1, 9), draw.choice(*gg.ScaleMode)
    return [x, width, height, x.shape[1], x.shape[0], mode], resized(x, height, width, mode)
