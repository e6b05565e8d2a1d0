"""Property tests of operators on every device. Usage: pytest examples/property_test.py"""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ggml_py import testing

QUICK = settings(max_examples=10, deadline=None)


@QUICK
@given(testing.convolutions(rank=2, symmetric=True, depthwise=True), st.data())
def test_depthwise_convolution(geometry, data):
    image = data.draw(testing.views(testing.arrays(geometry.input_shape)))
    kernel = data.draw(testing.arrays(geometry.weight_shape))
    pads = [before for before, _ in geometry.pads]

    def build(ctx, image, kernel):
        return ctx.conv_2d_dw_direct(kernel, image, *geometry.strides[::-1], *pads[::-1], *geometry.dilations[::-1])

    testing.check_operator(build, geometry.reference, image, kernel)


@QUICK
@given(testing.broadcast_pairs(), st.data())
def test_broadcast_product(shapes, data):
    a, b = (data.draw(testing.arrays(shape)) for shape in shapes)
    testing.check_function(lambda a, b: a * b, np.multiply, a, b)
