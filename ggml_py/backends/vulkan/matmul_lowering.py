"""The kernels, and their operands, for matmuls."""

import math

from ggml_py.backends.vulkan import matvec, pointwise, row_reductions, tiled_matmul
from ggml_py.backends.vulkan.block_matrices import BlockMatrix
from ggml_py.backends.vulkan.byte_tiles import suits_bytes
from ggml_py.backends.vulkan.epilogue import Epilogue
from ggml_py.backends.vulkan.lowering import GpuLowering
from ggml_py.backends.vulkan.matvec_tilings import matvec_tilings
from ggml_py.backends.vulkan.repair import block_scales, ggml_block_scales, weight_scales
from ggml_py.backends.vulkan.samples import sample_of
from ggml_py.backends.vulkan.staged_rows import Rows
from ggml_py.backends.vulkan.storage import FLOAT16
from ggml_py.backends.vulkan.stored_weights import (
    as_stored,
    block_matrix,
    has_short_floats,
    in_blocks,
    is_batched_matvec,
    is_matvec,
    rows_of,
)
from ggml_py.backends.vulkan.tiles import Matrix, Patches
from ggml_py.backends.vulkan.tilings import MOST_THIN_ROWS, arithmetic_for, ranked_tilings
from ggml_py.compiler.quantized import is_quantized_matrix
from ggml_py.compiler.simplify import was_float16
from ggml_py.compiler.views import View, dense_strides, new_view
from ggml_py.ir import ops
from ggml_py.ir.blocks import BlockFormat
from ggml_py.ir.constants import derived
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import ceil_div, hint, product, same

_SMALLEST_WEIGHTS = 2.0**-12  # that float16 can carry
_FEWEST_TERMS = 24  # weights other than 0 in a row
_SMALLEST_TILED = 1 << 14  # multiply-adds


def second_operand(on: GpuLowering, node: Node, arranged: Node) -> View:
    """Weights are stored as arranged."""
    if not arranged.is_constant:
        return on.view(arranged)
    if has_short_floats(arranged):
        return on.weights(as_stored(arranged))
    if on.arithmetic_of(node) != "half" or sample_of(arranged).magnitude <= _SMALLEST_WEIGHTS:
        return on.weights(arranged)
    is_stored_so = was_float16(arranged) and arranged.ndim == 2
    return on.weights(as_stored(arranged) if is_stored_so else ops.cast(arranged, FLOAT16))


def _format_name(matrix: Node) -> str:
    return f" {matrix.attrs['format'].name.lower()}" if is_quantized_matrix(matrix) else ""


def _matvec(on: GpuLowering, node: Node) -> None:
    matrices: list[matvec.Weights] = []
    is_narrowed = False  # so that a weight may have become infinite
    roots = [each for each in (node, on.group.twin) if each]
    for each in roots:
        if in_blocks(matrix := rows_of(each)):
            matrices.append(block_matrix(on, matrix))
        elif (stored := as_stored(matrix)).dtype != FLOAT32:
            matrices.append(matvec.DenseMatrix(on.weights(stored)))
        else:
            matrices.append(matvec.DenseMatrix(view := second_operand(on, each, matrix)))
            is_narrowed |= view.dtype == FLOAT16
    if len({each.width for each in matrices}) > 1:
        matrices = [matvec.DenseMatrix(on.weights(rows_of(each))) for each in roots]
    if (prologue := on.prologue_of(node.inputs[0])) and (norm := prologue.root):
        rows = Rows(on.view(norm.inputs[0]), on.terms_of(prologue), norm.attrs["epsilon"], norm.attrs["centre"])
    elif parts := on.unmerged.get(x := node.inputs[0]):
        rows = Rows(View(parts.view.buffer, x.shape, dense_strides(x.shape)), parts=parts)
    else:
        rows = Rows(on.view(x))
    rows = rows._replace(x=rows.x._replace(shape=(*rows.x.shape[:-1], matrices[0].depth)))
    count = product(node.shape[:-1])
    is_half = all(on.arithmetic_of(each) == "half" and was_float16(each.inputs[1]) for each in roots)
    names = ["normalize"] if rows.terms else ["merge"] if rows.parts else []
    what = " + ".join(names + [f"matvec{_format_name(rows_of(node))}"] * len(matrices))
    tilings = matvec_tilings(
        on.limits, next(n for n in (1, 2, 4, 8) if count <= n), matrices, rows.x if is_half else None, matrices[0].rows
    )
    tiling = _choose_matvec(on, what, matrices[0], tilings)
    may_overflow = is_narrowed or tiling.uses_matrices or isinstance(matrices[0], BlockMatrix)
    on.launch(
        matvec.matvec,
        on.epilogue(),
        ceil_div(matrices[0].rows, tiling.columns),
        *(tiling, rows, tuple(matrices)),
        may_overflow=may_overflow,
        arithmetic="half" if tiling.uses_matrices else "plain",
        what=what,
    )


def _batched_matvec(on: GpuLowering, node: Node) -> None:
    stacked, x = rows_of(node), on.view(node.inputs[0])
    count, depth = int(product(stacked.shape[:-1])), int(stacked.shape[-1])
    weights = matvec.DenseMatrix(on.weights(ops.reshape(stacked, (count, depth))))
    rows = next(n for n in (1, 2, 4, 8) if node.shape[-2] <= n)
    tiling = _choose_matvec(on, "batched matvec", weights, matvec_tilings(on.limits, rows, [weights], None, count))
    columns = int(node.shape[-1])
    shape = (*map(int, node.shape[:-2]), node.shape[-2], columns)
    on.launch(
        matvec.matvec,
        on.epilogue().viewed(lambda view: view._replace(shape=shape)),
        count // columns * ceil_div(columns, tiling.columns),
        *(tiling, Rows(x._replace(shape=(*x.shape[:-1], depth))), (weights,), None, True),
        may_overflow=x.dtype == FLOAT16,
        what="batched matvec",
    )


def _choose_matvec(
    on: GpuLowering, what: str, matrix: matvec.Weights, tilings: list[matvec.MatvecTiling]
) -> matvec.MatvecTiling:
    return on.choose(f"{what} {tilings[0]} {[matrix.rows, matrix.depth, matrix.width]}", tilings)


def matmul(on: GpuLowering, node: Node) -> None:
    if is_matvec(node):
        return _matvec(on, node)
    if is_batched_matvec(node):
        return _batched_matvec(on, node)
    arranged = rows_of(node)
    if in_blocks(arranged):
        axes = tiled_matmul.Axes((), (), tuple(range(node.ndim - 1)), (node.ndim - 1,))
        x = on.view(node.inputs[0])
        x = x._replace(shape=(*x.shape[:-1], int(x.shape[-1])))
        return multiply(on, node, on.epilogue(), axes, Matrix(x, 0), block_matrix(on, arranged), arranged)
    a, b = on.view(node.inputs[0]), second_operand(on, node, arranged)
    a, b = (each.broadcast((*node.shape[:-2], *each.shape[-2:])) for each in (a, b))
    rank = node.ndim - 2
    while rank and same(b.strides[rank - 1], 0):  # batches that share `b` are more rows
        rank -= 1
    if product(node.shape[rank:-1]) <= MOST_THIN_ROWS or node.size * a.shape[-1] < _SMALLEST_TILED:
        return thin_matmul(on, on.epilogue(), a, b)
    b = b._replace(shape=b.shape[:rank] + b.shape[-2:], strides=b.strides[:rank] + b.strides[-2:])
    axes = tiled_matmul.Axes((), tuple(range(rank)), tuple(range(rank, node.ndim - 1)), (node.ndim - 1,))
    multiply(on, node, on.epilogue(), axes, Matrix(a, rank), Matrix(b, rank), arranged)


def expert_matmul(on: GpuLowering, node: Node) -> None:
    x, matrices, chosen = node.inputs
    columns, depth = int(node.shape[2]), int(matrices.shape[1])
    if in_blocks(matrices):
        weights: matvec.Weights = block_matrix(on, matrices)
    else:
        stored = on.weights(as_stored(matrices)) if matrices.is_constant else on.dense(on.view(matrices))
        weights = matvec.DenseMatrix(stored._replace(shape=(int(stored.shape[0]), depth), strides=(depth, 1)))
    rows = on.view(x)._replace(shape=(*x.shape[:2], depth)).broadcast((*chosen.shape, depth))
    is_half = on.arithmetic != "plain" and was_float16(matrices)
    tilings = matvec_tilings(on.limits, 1, [weights], rows if is_half else None, columns * hint(chosen.size))
    tiling = _choose_matvec(on, "expert matvec", weights, tilings)
    epilogue = on.epilogue().viewed(lambda view: view._replace(shape=(*view.shape[:2], columns)))
    on.launch(
        matvec.matvec,
        epilogue,
        chosen.size * ceil_div(columns, tiling.columns),
        *(tiling, Rows(rows), (weights,), on.view(chosen)),
        may_overflow=tiling.uses_matrices or isinstance(weights, BlockMatrix),
        arithmetic="half" if tiling.uses_matrices else "plain",
        what="expert matvec",
    )


def thin_matmul(on: GpuLowering, epilogue: Epilogue, a: View, b: View) -> None:
    """a @ bᵀ, as a reduction for each result."""
    shape = (*epilogue.out.shape, a.shape[-1])
    a = a._replace(shape=shape, strides=(*a.strides[:-1], 0, a.strides[-1]))
    b = b._replace(shape=shape, strides=(*b.strides[:-2], 0, *b.strides[-2:]))
    plan = row_reductions.RowReduction.choose([a, b], [len(shape) - 1], on.limits)
    may_overflow = FLOAT16 in (a.dtype, b.dtype)
    operands = (plan, "sum", a, b)
    on.launch(row_reductions.reduce, epilogue, plan.groups(a), *operands, what="thin matmul", may_overflow=may_overflow)


def _scaled(on: GpuLowering, b: Matrix, weights: Node, addend: View | None, axes: tiled_matmul.Axes) -> Matrix:
    """`b`, a dense view of `weights`, with its rows' scales and biases."""
    shape = b.view.shape
    scales = on.weights(ops.host(weight_scales, [weights], (*weights.shape[:-1], 1), FLOAT32, (), False))
    strides = (stride // shape[-1] for stride in b.view.strides[:-1])
    b = b._replace(scales=scales._replace(shape=shape, strides=(*strides, 0)))
    if addend is None or not all(same(addend.strides[axis], 0) for axis in axes.rows):
        return b
    strides = (addend.strides[axis] for axis in axes.batch + axes.columns)
    return b._replace(biases=addend._replace(shape=shape, strides=(*strides, 0)))


def _scaled_blocks(on: GpuLowering, b: BlockMatrix, weights: Node, addend: View | None) -> BlockMatrix:
    if isinstance(format := weights.attrs["format"], BlockFormat):
        largest = math.ceil(max(map(abs, format.table), default=1 << format.bits))
        scales = derived(block_scales, weights.inputs[1:], (b.rows, 1), FLOAT32, format.block, largest)
    else:
        scales = derived(ggml_block_scales, weights.inputs, (b.rows, 1), FLOAT32, format.value)
    is_by_column = addend is not None and all(same(stride, 0) for stride in addend.strides[:-1])
    biases = addend._replace(shape=(b.rows, 1), strides=(addend.strides[-1], 0)) if addend and is_by_column else None
    return b._replace(scales=on.weights(scales), biases=biases)


def multiply(
    on: GpuLowering,
    node: Node,
    epilogue: Epilogue,
    axes: tiled_matmul.Axes,
    a: Matrix | Patches,
    b: Matrix | BlockMatrix,
    arranged: Node,
) -> None:
    """`b` is a view of `arranged`."""
    out, wanted = epilogue.out, on.arithmetic_of(node)
    if isinstance(b, BlockMatrix):
        if wanted == "half" and not was_float16(arranged):  # its scales may be beyond float16's range
            wanted = "split"
    elif wanted != "plain" and arranged.is_constant:
        magnitude, density = sample_of(arranged)
        if magnitude <= _SMALLEST_WEIGHTS:
            wanted = "split"
        # Many sums of a permutation or a filter bank are tiny or 0. Each would have to be repaired.
        is_sparse = density < 0.5 and density * hint(b.depth) < _FEWEST_TERMS and not epilogue.addend
        if wanted == "split" and is_sparse:
            wanted = "plain"
    arithmetic = arithmetic_for(wanted, on.limits, out.size * a.depth)
    if arithmetic == "plain" and isinstance(b, BlockMatrix) and isinstance(a, Matrix):
        if arranged.attrs["is_coarse"] and on.limits.has_integer_dots and suits_bytes(a, b):
            arithmetic = "bytes"
    elif arithmetic == "split" and isinstance(b, BlockMatrix):
        b = _scaled_blocks(on, b, arranged, epilogue.addend)
    elif arithmetic == "split" and isinstance(b, Matrix) and arranged.is_constant and b.along_depth:
        b = _scaled(on, b, arranged, epilogue.addend, axes)
    batch = product(out.shape[axis] for axis in axes.batch)
    problem, tilings = ranked_tilings(arithmetic, on.limits, batch, a.rows, b.rows, a.depth)
    tiling = on.choose(f"{node.op}{_format_name(arranged)} {type(b).__name__} {problem}", tilings)
    first = epilogue
    if tiling.split_k > 1:
        partial_sums = new_view(node.dtype, (tiling.split_k, *out.shape), (0, *(axis + 1 for axis in out.order)))
        first = Epilogue.storing(partial_sums, node.dtype)
        axes = tiled_matmul.Axes((0,), *(tuple(axis + 1 for axis in each) for each in axes[1:]))
    on.launch(
        tiled_matmul.multiply,
        first,
        tiling.groups(batch, a.rows, b.rows),
        axes,
        tiling,
        a,
        b,
        may_overflow=tiled_matmul.may_overflow(arithmetic, a, b),
        arithmetic=arithmetic,
        what=f"{node.op}{_format_name(arranged)} {arithmetic} {tiling.rows}x{tiling.columns}",
    )
    if tiling.split_k > 1:
        on.pointwise(epilogue, pointwise.combine_parts, partial_sums, "sum")


RULES = (matmul, expert_matmul)
