"""Matmuls with packed weights. One layout serves any number of rows, by whichever primitives are fastest for it."""

import ctypes
from collections.abc import Callable

from ggml_py.backends.onednn import library as dnnl
from ggml_py.backends.onednn.layouts import Layout, dense_layout
from ggml_py.backends.onednn.library import Handle
from ggml_py.backends.onednn.parts import InParts, from_row
from ggml_py.backends.onednn.primitives import Descriptor, Made, Primitive, Team
from ggml_py.compiler.views import channels_last

_BLOCK, _MANY_ROWS = 128, 1024


def _sizes(matmul: Descriptor) -> tuple[int, int, int]:
    """Rows, depth and width."""
    _, (_, (rows, depth), _), (_, (width, _), _), *_ = matmul.arguments
    return rows, depth, width


def _with_rows(matmul: Descriptor, rows: int) -> Descriptor:
    def resized(matrix: Layout) -> Layout:
        return dense_layout(matrix[0], (rows, matrix[1][1]))

    mode, source, weights, bias, result = matmul.arguments
    post_ops = tuple((op[0], resized(op[1])) if len(op) == 2 and op[1][1][0] > 1 else op for op in matmul.post_ops)
    return matmul._replace(arguments=(mode, resized(source), weights, bias, resized(result)), post_ops=post_ops)


def _as_convolution(matmul: Descriptor) -> Descriptor:
    def signal(matrix: Layout) -> Layout:
        return dense_layout(matrix[0], (1, *matrix[1][::-1]), channels_last(3))

    mode, source, (dtype, shape, _), bias, result = matmul.arguments
    layouts = signal(source), Layout(dtype, (*shape, 1), None), bias, signal(result)
    post_ops = tuple((op[0], signal(op[1])) if len(op) == 2 else op for op in matmul.post_ops)
    arguments = mode, dnnl.DIRECT, *layouts, (1,), (0,), (0,), (0,)
    return Descriptor("convolution_forward", arguments, matmul.operands, post_ops)


def _as_matmul(matmul: Descriptor) -> Descriptor:
    """oneDNN's inner product is this in a wrapper, which doubles its size."""
    _, source, (dtype, shape, _), bias, result = matmul.arguments
    arguments = source, Layout(dtype, shape[::-1], None), bias and dense_layout(bias[0], (1, *bias[1])), result
    return Descriptor("matmul", arguments, matmul.operands, matmul.post_ops)


def _matrix_layout(team: Team, primitive: Primitive, matmul: Descriptor) -> Handle:
    _, depth, width = _sizes(matmul)
    return team.library.new(
        "memory_desc", "memory_desc_reshape", primitive.weights_layout(), 2, dnnl.dims((width, depth))
    )


def _needs_convolution(team: Team, matmul: Descriptor) -> bool:
    """Without VNNI, the inner product packs 8-bit weights afresh on each call."""
    return matmul.arguments[1][0].itemsize == 1 and not team.library.has_vnni


def _gains_from_convolution(team: Team, matmul: Descriptor) -> bool:
    """With VNNI, many rows of bytes take up to a fifth longer as a matmul."""
    return matmul.arguments[1][0].itemsize == 1 and _sizes(matmul)[0] >= _BLOCK and not team.library.has_amx


def layout_for(team: Team, matmul: Descriptor) -> Handle:
    typical = _with_rows(matmul, _MANY_ROWS)
    if _needs_convolution(team, matmul):
        return _matrix_layout(team, Primitive(team, _as_convolution(typical)), matmul)
    return Primitive(team, typical).weights_layout()


def best_for(team: Team, matmul: Descriptor, layout: Handle) -> Primitive:
    library = team.library
    if _needs_convolution(team, matmul) or _gains_from_convolution(team, matmul):
        convolution = Primitive(team, _as_convolution(matmul))  # which picks its own layout, by the rows
        if library.arrangement(_matrix_layout(team, convolution, matmul)) == library.arrangement(layout):
            return convolution
    transposed = library.new("memory_desc", "memory_desc_permute_axes", layout, (ctypes.c_int * 2)(1, 0))
    return Primitive(team, _as_matmul(matmul), transposed)


def is_uneven(descriptor: Descriptor) -> bool:
    """Whether its last rows should be a matmul of their own. With many rows, that lets lengths share kernels."""
    if descriptor.kind != "inner_product_forward":
        return False
    rows = _sizes(descriptor)[0]
    return bool(rows % _BLOCK) and rows > _MANY_ROWS


def in_two_parts(matmul: Descriptor, make: Callable[[Descriptor], Made]) -> Made:
    rows, depth, width = _sizes(matmul)
    whole = rows - rows % _BLOCK
    (first, layout), (last, its_layout) = (make(_with_rows(matmul, count)) for count in (whole, rows - whole))
    if its_layout is not layout:
        return make(matmul)
    _, (source, *_), *_, (result, *_) = matmul.arguments
    steps = {dnnl.DST: width * result.itemsize, dnnl.SRC: depth * source.itemsize}
    addends = (width * op[1][0].itemsize * (op[1][1][0] > 1) for op in matmul.post_ops if len(op) == 2)
    row_bytes = [*(steps.get(each, 0) for each in matmul.operands), *addends]
    return InParts([from_row(first, 0, row_bytes), from_row(last, whole, row_bytes)]), layout
