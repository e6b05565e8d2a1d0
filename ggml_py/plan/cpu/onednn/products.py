"""Products with packed weights. One layout serves any number of rows, by whichever primitives are fastest for it."""

from ggml_py.plan.cpu.onednn import library as dnnl
from ggml_py.plan.cpu.onednn.layouts import Layout, dense_layout
from ggml_py.plan.cpu.onednn.library import Handle
from ggml_py.plan.cpu.onednn.primitives import Engine, InParts, Primitive, Recipe, Runnable
from ggml_py.plan.views import channels_last

# What follows holds for AVX2. An inner product deals rows out to its threads in blocks, so a short last block leaves
# one idle: 197 rows took a quarter longer. And it shares out long sums over few rows, which took half as long again.
_BLOCK = 128
_MANY_ROWS, _FEW_ROWS = 2048, 64
_LONG_SUM = 2048


def _sizes(product: Recipe) -> tuple[int, int, int]:
    """Rows, depth and width."""
    _, (_, (rows, depth), _), (_, (width, _), _), *_ = product.arguments
    return rows, depth, width


def _with_rows(product: Recipe, rows: int) -> Recipe:
    def resized(matrix: Layout) -> Layout:
        return dense_layout(matrix[0], (rows, matrix[1][1]))

    mode, source, weights, bias, result = product.arguments
    post_ops = tuple((op[0], resized(op[1])) if len(op) == 2 and op[1][1][0] > 1 else op for op in product.post_ops)
    return product._replace(arguments=(mode, resized(source), weights, bias, resized(result)), post_ops=post_ops)


def _as_convolution(product: Recipe) -> Recipe:
    def signal(matrix: Layout) -> Layout:
        return dense_layout(matrix[0], (1, *matrix[1][::-1]), channels_last(3))

    mode, source, (dtype, shape, _), bias, result = product.arguments
    layouts = signal(source), Layout(dtype, (*shape, 1), None), bias, signal(result)
    post_ops = tuple((op[0], signal(op[1])) if len(op) == 2 else op for op in product.post_ops)
    arguments = mode, dnnl.DIRECT, *layouts, (1,), (0,), (0,), (0,)
    return Recipe("convolution_forward", arguments, product.operands, post_ops)


def _matrix_layout(engine: Engine, primitive: Primitive, product: Recipe) -> Handle:
    _, depth, width = _sizes(product)
    return engine.library.new(
        "memory_desc", "memory_desc_reshape", primitive.weights_layout(), 2, dnnl.dims((width, depth))
    )


def _needs_convolution(engine: Engine, product: Recipe) -> bool:
    """Without VNNI, the inner product packs 8-bit weights afresh on each call."""
    return product.arguments[1][0].itemsize == 1 and not engine.library.has_vnni


def layout_for(engine: Engine, product: Recipe) -> Handle:
    typical = _with_rows(product, _MANY_ROWS)
    if _needs_convolution(engine, product):
        return _matrix_layout(engine, Primitive(engine, _as_convolution(typical)), product)
    return Primitive(engine, typical).weights_layout()


def best_for(engine: Engine, product: Recipe, layout: Handle) -> Runnable:
    rows, depth, _ = _sizes(product)
    library, shares_rows = engine.library, engine.threads > 1 and not engine.library.has_avx512
    if _needs_convolution(engine, product) or (shares_rows and rows <= _FEW_ROWS and depth > _LONG_SUM):
        convolution = Primitive(engine, _as_convolution(product))  # which picks its own layout, by the rows
        if library.arrangement(_matrix_layout(engine, convolution, product)) == library.arrangement(layout):
            return convolution
    if shares_rows and _BLOCK < rows < _MANY_ROWS and rows % _BLOCK:
        return _in_two_parts(engine, product, layout, rows - rows % _BLOCK)
    return Primitive(engine, product, layout)


def _in_two_parts(engine: Engine, product: Recipe, layout: Handle, first_rows: int) -> InParts:
    rows, depth, width = _sizes(product)
    spans = (0, first_rows), (first_rows, rows - first_rows)
    parts = [(best_for(engine, _with_rows(product, count), layout), first) for first, count in spans]
    _, (source, *_), *_, (result, *_) = product.arguments
    steps = {dnnl.DST: width * result.itemsize, dnnl.SRC: depth * source.itemsize}
    addends = (width * op[1][0].itemsize * (op[1][1][0] > 1) for op in product.post_ops if len(op) == 2)
    return InParts(parts, [*(steps.get(operand, 0) for operand in product.operands), *addends])
