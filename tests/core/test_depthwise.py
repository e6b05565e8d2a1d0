"""Depthwise convolution of ramps, through the C API and through `core`."""

import numpy as np
import pytest

import ggml_py as gg
from examples.depthwise_raw import depthwise
from ggml_py.testing import Convolution, assert_close

pytestmark = pytest.mark.parametrize(
    ("channels", "side", "stride", "pad", "dilation"), [(3, 1, 1, 0, 1), (42, 3, 2, 1, 1), (8, 5, 1, 2, 2)]
)


def ramp(shape):
    return np.linspace(-1, 1, np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.fixture
def case(channels, side, stride, pad, dilation):
    window = ((side,) * 2, (stride,) * 2, (dilation,) * 2, ((pad, pad),) * 2)
    geometry = Convolution((2, channels, 6, 8), *window, groups=channels, out_channels=channels)
    image, kernel = ramp(geometry.input_shape), ramp(geometry.weight_shape)
    return image, kernel, geometry.reference(image, kernel)


def test_through_raw(device, case, stride, pad, dilation):
    image, kernel, expected = case
    backend = gg.Backend(device, threads=2)
    assert_close(depthwise(image, kernel, backend.handle, stride, pad, dilation), expected, 1e-5)


def test_through_core(device, case, channels, side, stride, pad, dilation):
    image, kernel, expected = case
    with gg.Context() as ctx:
        src = ctx.new_tensor_4d(gg.Type.F32, 8, 6, channels, 2)
        knl = ctx.new_tensor_4d(gg.Type.F32, side, side, 1, channels)
        out = ctx.conv_2d_dw_direct(knl, src, stride, stride, pad, pad, dilation, dilation)
        backend = gg.Backend(device, threads=2)
        backend.alloc(ctx)
        src.set(image), knl.set(kernel)
        backend.compute(ctx.graph(out))
        assert_close(out.numpy(), expected, 1e-5)


@pytest.mark.parametrize("in_the_kernel_too", [True, False])
def test_with_channels_innermost(device, case, stride, pad, dilation, in_the_kernel_too):
    image, kernel, expected = case
    ctx = gg.Context()
    src = ctx.permute(ctx.tensor(image.transpose(0, 2, 3, 1)), 2, 0, 1, 3)
    knl = ctx.permute(ctx.tensor(kernel.transpose(2, 3, 1, 0)), 3, 2, 0, 1)
    knl = knl if in_the_kernel_too else ctx.tensor(kernel)
    out = ctx.conv_2d_dw_direct(knl, src, stride, stride, pad, pad, dilation, dilation)
    assert_close(gg.Backend(device).evaluate(out), expected, 1e-5)
