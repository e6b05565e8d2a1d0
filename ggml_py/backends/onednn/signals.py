"""Convolutions of long signals, a stretch at a time.

The time to make a kernel grows with its length, up to 80 ms for a second of speech, and each sentence has a new length.
"""

from collections.abc import Callable

from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.layouts import Layout, dense_layout
from ggml_py.backends.onednn.parts import InParts, from_row
from ggml_py.backends.onednn.primitives import Descriptor, Made
from ggml_py.compiler.views import channels_last
from ggml_py.ir.sizes import ceil_div

STRETCH = 768  # outputs
_STEP = 192  # the last stretch is a multiple of this, and overlaps the one before


def is_long(descriptor: Descriptor) -> bool:
    if descriptor.kind != "convolution_forward":
        return False
    *_, (_, (batch, _, *sides), _), _, _, before, after = descriptor.arguments
    return batch == len(sides) == 1 and sides[0] > STRETCH and not any(before + after)


def _shortened(descriptor: Descriptor, outputs: int) -> Descriptor:
    def cut(signal: Layout, length: int) -> Layout:
        return dense_layout(signal[0], (*signal[1][:2], length), channels_last(3))

    mode, algorithm, source, weights, bias, result, *geometry = descriptor.arguments
    (stride,), (gap,), *_ = geometry
    inputs = (outputs - 1) * stride + (weights[1][-1] - 1) * (gap + 1) + 1
    post_ops = tuple(
        (op[0], cut(op[1], outputs)) if len(op) == 2 and op[1][1][2] > 1 else op for op in descriptor.post_ops
    )
    arguments = mode, algorithm, cut(source, inputs), weights, bias, cut(result, outputs), *geometry
    return descriptor._replace(arguments=arguments, post_ops=post_ops)


def in_stretches(descriptor: Descriptor, make: Callable[[Descriptor], Made]) -> Made:
    _, _, source, _, _, result, (stride,), *_ = descriptor.arguments
    length = result[1][2]
    whole, layout = make(_shortened(descriptor, STRETCH))
    parts = [(whole, start) for start in range(0, length - STRETCH + 1, STRETCH)]
    if rest := min(int(ceil_div(length % STRETCH, _STEP)) * _STEP, STRETCH):
        last, its_layout = make(_shortened(descriptor, rest))
        parts.append((last, length - rest) if its_layout is layout else (whole, length - STRETCH))

    def position(signal: Layout) -> int:
        return int(signal[1][1]) * signal[0].itemsize * (signal[1][2] > 1)

    steps = {dnnl.DST: position(result), dnnl.SRC: position(source) * stride}
    addends = (position(op[1]) for op in descriptor.post_ops if len(op) == 2)
    row_bytes = [*(steps.get(operand, 0) for operand in descriptor.operands), *addends]
    return InParts([from_row(*part, row_bytes) for part in parts]), layout
