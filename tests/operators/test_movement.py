"""Operators that move elements: any rank, any dtype, empty tensors, negative axes and indices, at every opset."""

import numpy as np
from node_trials import I64_MAX, I64_MIN, i64, trials


@trials(60)
def test_slice(t):
    x, opset = t.anything(*t.shape(empty=True)), t.pick(9, 10, 13)
    axes = t.axes(x.ndim)
    starts, ends = ([t.pick(t.int(-6, 6), t.int(-3, 3), I64_MIN, I64_MAX, 2**31, -(2**31)) for _ in axes] for _ in "se")
    steps = t.maybe([t.pick(1, -1, 2, -2, 3, 2**40, -(2**40)) for _ in axes])
    if opset == 9:
        return t.check("Slice", x, opset=9, starts=starts, ends=ends, axes=[axis % x.ndim for axis in axes])
    t.check("Slice", x, i64(starts), i64(ends), t.maybe(i64(axes)), steps and i64(steps), opset=opset)
    t.check("Slice", t.floats(*x.shape), i64(starts), i64(ends), i64(axes), steps and i64(steps), grow=range(x.ndim))


@trials(30)
def test_squeeze_and_unsqueeze(t):
    x = t.anything(*t.shape(0, 3, empty=True))
    axes = t.axes(x.ndim + 2, 2)[:2]
    for op, data, given in ("Unsqueeze", x, axes), ("Squeeze", np.expand_dims(x, axes), t.maybe(axes)):
        t.check(op, data, opset=11, axes=given)
        t.check(op, data, given and i64(given))


@trials(30)
def test_reshape_flatten_and_shape(t):
    x = t.anything(*t.shape(2, 6))
    t.check("Reshape", x, i64(t.pick([0, -1], [-1], [-1, 0, 1], [1, x.size], [*x.shape[::-1]])), opset=t.pick(7, 21))
    t.check("Flatten", x, axis=t.maybe(t.int(-x.ndim, x.ndim)))
    t.check("Shape", x, start=t.maybe(t.int(-8, 8)), end=t.maybe(t.int(-8, 8)))
    t.check("Reshape", x[:0], i64([3, 0, 5]), allowzero=1)


@trials(30)
def test_transpose_expand_and_tile(t):
    shape = t.shape(1, 7, empty=True)
    t.check("Transpose", t.anything(*shape), perm=t.maybe(t.random.permutation(len(shape)).tolist()))
    t.check("Expand", t.anything(*t.broadcasts_to(shape)), i64(t.broadcasts_to(shape)))
    t.check("Tile", t.anything(*shape[:4]), i64(t.ints(len(shape[:4]), 0, 3)))


@trials(30)
def test_concat_and_split(t):
    shape, sizes = t.shape(), t.ints(t.int(1, 4), 0, 3)
    axis = t.axis(len(shape))
    shape[axis] = sum(sizes)
    x = t.anything(*shape)
    t.check("Concat", *np.split(x, np.cumsum(sizes)[:-1], axis), axis=axis)
    t.check("Split", x, opset=11, outputs=len(sizes), split=sizes, axis=axis)
    t.check("Split", x, i64(sizes), outputs=len(sizes), axis=axis)
    t.check("Split", t.anything(2, t.pick(5, 6, 8)), outputs=3, num_outputs=3, axis=-1)


@trials(45)
def test_pad(t):
    mode, shape = t.pick("constant", "edge", "reflect", "wrap"), t.ints(t.int(1, 4), 5, 6)
    x, axes = t.floats(*shape), t.maybe(t.axes(len(shape)))
    pads = t.ints(2 * len(axes or shape), -1 if mode != "wrap" else 0, 2)
    t.check("Pad", x, i64(pads), t.maybe(t.floats()), axes and i64(axes), mode=mode, grow=range(x.ndim))
    if not axes and mode != "wrap":
        t.check("Pad", x, opset=10, pads=pads, mode=mode, value=t.maybe(1.5))


@trials(36)
def test_gather(t):
    x, dtype = t.anything(*t.shape()), t.pick(np.int32, np.int64)
    axis = t.axis(x.ndim)
    size = x.shape[axis]
    t.check("Gather", x, t.between(-size, size - 1, *t.shape(0, 2, empty=True), dtype=dtype), axis=axis)
    shape = [t.int(1, 5 if at == axis % x.ndim else each) for at, each in enumerate(x.shape)]
    t.check("GatherElements", x, t.between(-size, size - 1, *shape, dtype=dtype), axis=axis)


@trials(30)
def test_gather_nd(t):
    x = t.anything(*t.shape(2))
    batch = t.int(0, x.ndim - 1)
    rows, indexed = (*x.shape[:batch], *t.shape(0, 2)), x.shape[batch : t.int(batch + 1, x.ndim)]
    t.check("GatherND", x, np.stack([t.between(-size, size - 1, *rows) for size in indexed], -1), batch_dims=batch)


@trials(36)
def test_scatter_combines_repeated_indices(t):
    shape, reduction, dtype = t.shape(), t.pick("add", "mul", "max", "min"), t.pick(np.float32, np.int64)
    x, axis, depth = t.between(-3, 3, *shape, dtype=dtype), t.axis(len(shape)), t.int(1, len(shape))
    indices = t.between(-shape[axis], shape[axis] - 1, *(t.int(1, size) for size in shape))
    t.check(
        "ScatterElements", x, indices, t.between(-3, 3, *indices.shape, dtype=dtype), axis=axis, reduction=reduction
    )
    tuples = np.stack([t.between(-size, size - 1, 2, 3) for size in shape[:depth]], -1)
    t.check("ScatterND", x, tuples, t.between(-3, 3, 2, 3, *shape[depth:], dtype=dtype), reduction=reduction)


@trials(18)
def test_scatter_replaces(t):
    x = t.anything(5, *t.shape(0, 3))
    rows = t.random.permutation(5)[: t.int(0, 5)] - t.pick(0, 5)
    t.check("ScatterND", x, rows[:, None], x[::-1][: len(rows)])


@trials(18)
def test_rearranged_blocks_and_triangles(t):
    block = t.int(1, 3)
    t.check("DepthToSpace", t.floats(2, 2 * block**2, 2, 3), blocksize=block, mode=t.pick("DCR", "CRD"))
    t.check("SpaceToDepth", t.floats(2, 3, 2 * block, 3 * block), blocksize=block)
    t.check("Trilu", t.floats(*t.shape(2, empty=True), special=True), t.maybe(i64(t.int(-5, 5))), upper=t.int(0, 1))
    t.check("CenterCropPad", t.floats(*t.ints(3, 1, 6)), i64(t.ints(2, 1, 7)), axes=t.axes(3, 2)[:2])
    time = t.int(0, 1)
    t.check("ReverseSequence", t.floats(4, 4, 2), t.between(1, 4, 4), time_axis=time, batch_axis=1 - time)


@trials(24)
def test_new_tensors(t):
    dtype = t.pick(np.int32, np.int64, np.float32, np.float64)
    start, limit, delta = np.array([t.int(-9, 9), t.int(-9, 9), t.pick(1, -1, 1.5, 3, -2.25)]).astype(dtype)
    t.check("Range", start, limit, delta)
    indices = t.between(-6, 6, *t.shape(1, 3))
    t.check("OneHot", indices, i64(t.int(1, 5)), t.floats(2), axis=t.axis(indices.ndim + 1))
    t.check("ConstantOfShape", i64(t.shape(0, empty=True)), value=None)
    t.check("EyeLike", t.floats(*t.shape(2, 2)), k=t.int(-4, 4), dtype=t.maybe(7))


@trials(30)
def test_sizes_that_depend_on_values(t):
    x = t.between(0, t.int(0, 2), *t.shape(1, 4), dtype=t.pick(np.float32, np.int64))
    axis = t.maybe(t.axis(x.ndim))
    t.check("NonZero", t.pick(x, x > 0, x[:0]))
    t.check("Unique", x, outputs=4, axis=axis, sorted=t.int(0, 1))
    t.check("Compress", x, t.between(0, 1, t.int(1, x.size if axis is None else x.shape[axis]), dtype=bool), axis=axis)
