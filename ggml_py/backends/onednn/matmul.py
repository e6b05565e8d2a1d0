"""Products with packed weights. One layout serves any number of rows, by whichever primitives are fastest for it."""

import ctypes
from collections.abc import Callable

from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.layouts import Layout, dense_layout
from ggml_py.backends.onednn.library import Handle
from ggml_py.backends.onednn.primitives import Descriptor, Engine, InParts, Made, Primitive
from ggml_py.compiler.views import channels_last

_BLOCK, _MANY_ROWS = 128, 1024


def _sizes(product: Descriptor) -> tuple[int, int, int]:
    """Rows, depth and width."""
    _, (_, (rows, depth), _), (_, (width, _), _), *_ = product.arguments
    return rows, depth, width


def _with_rows(product: Descriptor, rows: int) -> Descriptor:
    def resized(matrix: Layout) -> Layout:
        return dense_layout(matrix[0], (rows, matrix[1][1]))

    mode, source, weights, bias, result = product.arguments
    post_ops = tuple((op[0], resized(op[1])) if len(op) == 2 and op[1][1][0] > 1 else op for op in product.post_ops)
    return product._replace(arguments=(mode, resized(source), weights, bias, resized(result)), post_ops=post_ops)


def _as_convolution(product: Descriptor) -> Descriptor:
    def signal(matrix: Layout) -> Layout:
        return dense_layout(matrix[0], (1, *matrix[1][::-1]), channels_last(3))

    mode, source, (dtype, shape, _), bias, result = product.arguments
    layouts = signal(source), Layout(dtype, (*shape, 1), None), bias, signal(result)
    post_ops = tuple((op[0], signal(op[1])) if len(op) == 2 else op for op in product.post_ops)
    arguments = mode, dnnl.DIRECT, *layouts, (1,), (0,), (0,), (0,)
    return Descriptor("convolution_forward", arguments, product.operands, post_ops)


def _as_matmul(product: Descriptor) -> Descriptor:
    """oneDNN's inner product is this in a wrapper, which doubles its size."""
    _, source, (dtype, shape, _), bias, result = product.arguments
    arguments = source, Layout(dtype, shape[::-1], None), bias and dense_layout(bias[0], (1, *bias[1])), result
    return Descriptor("matmul", arguments, product.operands, product.post_ops)


def _matrix_layout(engine: Engine, primitive: Primitive, product: Descriptor) -> Handle:
    _, depth, width = _sizes(product)
    return engine.library.new(
        "memory_desc", "memory_desc_reshape", primitive.weights_layout(), 2, dnnl.dims((width, depth))
    )


def _needs_convolution(engine: Engine, product: Descriptor) -> bool:
    """Without VNNI, the inner product packs 8-bit weights afresh on each call."""
    return product.arguments[1][0].itemsize == 1 and not engine.library.has_vnni


def _gains_from_convolution(engine: Engine, product: Descriptor) -> bool:
    """With VNNI, many rows of bytes take up to a fifth longer as a matmul."""
    return product.arguments[1][0].itemsize == 1 and _sizes(product)[0] >= _BLOCK and not engine.library.has_amx


def layout_for(engine: Engine, product: Descriptor) -> Handle:
    typical = _with_rows(product, _MANY_ROWS)
    if _needs_convolution(engine, product):
        return _matrix_layout(engine, Primitive(engine, _as_convolution(typical)), product)
    return Primitive(engine, typical).weights_layout()


def best_for(engine: Engine, product: Descriptor, layout: Handle) -> Primitive:
    library = engine.library
    if _needs_convolution(engine, product) or _gains_from_convolution(engine, product):
        convolution = Primitive(engine, _as_convolution(product))  # which picks its own layout, by the rows
        if library.arrangement(_matrix_layout(engine, convolution, product)) == library.arrangement(layout):
            return convolution
    transposed = library.new("memory_desc", "memory_desc_permute_axes", layout, (ctypes.c_int * 2)(1, 0))
    return Primitive(engine, _as_matmul(product), transposed)


def is_uneven(descriptor: Descriptor) -> bool:
    """Whether its last rows should be a product of their own. With many rows, that lets lengths share kernels."""
    if descriptor.kind != "inner_product_forward":
        return False
    rows = _sizes(descriptor)[0]
    return bool(rows % _BLOCK) and rows > _MANY_ROWS


def in_two_parts(product: Descriptor, make: Callable[[Descriptor], Made]) -> Made:
    rows, depth, width = _sizes(product)
    whole = rows - rows % _BLOCK
    (first, layout), (last, its_layout) = (make(_with_rows(product, count)) for count in (whole, rows - whole))
    if its_layout is not layout:
        return make(product)
    _, (source, *_), *_, (result, *_) = product.arguments
    steps = {dnnl.DST: width * result.itemsize, dnnl.SRC: depth * source.itemsize}
    addends = (width * op[1][0].itemsize * (op[1][1][0] > 1) for op in product.post_ops if len(op) == 2)
    return InParts([(first, 0), (last, whole)], [*(steps.get(each, 0) for each in product.operands), *addends]), layout
