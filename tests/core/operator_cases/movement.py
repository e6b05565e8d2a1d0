"""Operators that copy, select or rearrange."""

import numpy as np

import ggml_py as gg
from operator_cases.drawing import case, tiled, with_inplace


@case("dup", "dup_inplace", "cont", "view_tensor")
def _(draw):
    x = draw.choice(draw.floats(), draw.halves(), draw.indices(9, *draw.shape()))
    return [x], x


@case("sleep")
def _(draw):
    x = draw.floats()
    return [x, 1], x


@case("dup_tensor")
def _(draw):
    x = draw.floats()
    return [x], np.zeros(x.shape)


@case("cpy")
def _(draw):
    x = draw.floats()
    return [x, draw.floats(*x.shape[::-1])], x.reshape(x.shape[::-1])


@case("cast")
def _(draw):
    x, (kind, dtype) = 9 * draw.floats(), draw.choice((gg.Type.I32, np.int32), (gg.Type.F32, np.float32))
    return [x, kind], x.astype(dtype)


@case("reshape")
def _(draw):
    x = draw.floats()
    return [x, draw.floats(*x.shape[::-1])], x.reshape(x.shape[::-1])


def register_rank(rank):
    @case(f"new_tensor_{rank}d")
    def _(draw):
        shape = draw.sizes(rank)
        return [gg.Type.F32, *shape[::-1]], np.zeros(shape)

    @case(f"reshape_{rank}d", f"cont_{rank}d")
    def _(draw):
        x = draw.floats()
        expected = x.reshape(*x.shape[::-1][: rank - 1], -1)
        return [x, *expected.shape[::-1]], expected

    @case(f"view_{rank}d")
    def _(draw):
        x, shape, steps, start = draw.floats(200), draw.sizes(rank), draw.sizes(rank - 1, 0, 15), draw.size(0, 9)
        expected = np.lib.stride_tricks.as_strided(x[start:], shape, [8 * step for step in (*steps, 1)])
        return [x, *shape[::-1], *(4 * step for step in steps[::-1]), 4 * start], expected


for rank in (1, 2, 3, 4):
    register_rank(rank)


@case("permute")
def _(draw):
    x, axes = draw.floats(), draw.random.permutation(4).tolist()
    return [x, *axes], np.moveaxis(x.T, range(4), axes).T


@case("transpose")
def _(draw):
    x = draw.floats()
    return [x], x.swapaxes(2, 3)


def repetition(draw):
    large = draw.floats()
    return draw.floats(*draw.divisor_shape(large.shape)), large


@case("repeat")
def _(draw):
    small, large = repetition(draw)
    return [small, large], tiled(small, large.shape)


@case("repeat_4d")
def _(draw):
    small, large = repetition(draw)
    return [small, *large.shape[::-1]], tiled(small, large.shape)


@case("repeat_back")
def _(draw):
    small, large = repetition(draw)
    copies = large.reshape([n for whole, part in zip(large.shape, small.shape) for n in (whole // part, part)])
    return [large, small], copies.sum((0, 2, 4, 6))


@case("concat")
def _(draw):
    a, axis = draw.floats(), draw.size(0, 3)
    b = draw.floats(*a.shape[:axis], draw.size(0, 3), *a.shape[axis + 1 :])
    return [a, b, 3 - axis], np.concatenate([a, b], axis)


def register_window(name, combine):
    @with_inplace(name)
    def _(draw):
        a = draw.floats()
        starts = [draw.size(0, side - 1) for side in a.shape]
        window = tuple(slice(start, draw.size(start + 1, side)) for start, side in zip(starts, a.shape))
        b, expected = draw.floats(*a[window].shape), a.copy()
        expected[window] = combine(a[window], b)
        strides = np.array(a.strides) // 2
        return [a, b, *strides[2::-1].tolist(), int(strides @ starts)], expected


register_window("acc", np.add)
register_window("set", lambda _, new: new)


@with_inplace("set_1d")
def _(draw):
    a, b, start = draw.floats(12), draw.floats(draw.size()), draw.size(0, 8)
    return [a, b, 4 * start], np.concatenate([a[:start], b, a[start + b.size :]])


@with_inplace("set_2d")
def _(draw):
    a, b, (row, column) = draw.floats(6, 7), draw.floats(*draw.sizes(2)), draw.sizes(2, 0, 2)
    expected = a.copy()
    expected[row : row + b.shape[0], column : column + b.shape[1]] = b
    return [a, b, 4 * 7, 4 * (7 * row + column)], expected


@case("get_rows")
def _(draw):
    table = draw.choice(draw.floats(), draw.halves(), draw.indices(9, *draw.shape()))
    indices = draw.indices(table.shape[2], *table.shape[:2], draw.size())
    return [table, indices], np.take_along_axis(table, indices[..., None], 2)


@case("set_rows")
def _(draw):
    table = draw.floats()
    indices = draw.random.permutation(table.shape[2])[: draw.size()].astype(draw.choice(np.int32, np.int64))
    rows, expected = draw.floats(*table.shape[:2], len(indices), table.shape[3]), table.copy()
    expected[:, :, indices] = rows
    return [table, rows, indices], expected


@case("add_id")
def _(draw):
    a = draw.floats(*draw.shape()[1:])
    table = draw.floats(draw.size(), a.shape[-1])
    ids = draw.indices(len(table), *a.shape[:2], low=-1)
    return [a, table, ids], a + table[ids] * (ids[..., None] >= 0)


@case("diag")
def _(draw):
    x = draw.floats(*draw.sizes(2), 1, draw.size(1, 9))
    return [x], x * np.eye(x.shape[-1])


@case("tri")
def _(draw):
    side, kind = draw.size(1, 9), draw.choice(*gg.TriType)
    x, strict = draw.floats(*draw.sizes(2), side, side), "DIAG" not in kind.name
    return [x, kind], np.triu(x, int(strict)) if "UPPER" in kind.name else np.tril(x, -strict)


def register_pad(name, mode):
    @case(f"pad{name}")
    def _(draw):
        x = draw.floats()
        after = [draw.size(0, min(side, 2)) for side in x.shape]
        return [x, *after[::-1]], np.pad(x, [(0, width) for width in after], mode)

    @case(f"pad_ext{name}")
    def _(draw):
        x = draw.floats()
        widths = [draw.sizes(2, 0, min(side, 2)) for side in x.shape]
        return [x, *(width for pair in widths[::-1] for width in pair)], np.pad(x, widths, mode)


register_pad("", "constant")
register_pad("_circular", "wrap")


@case("pad_reflect_1d")
def _(draw):
    x = draw.floats()
    widths = draw.sizes(2, 0, x.shape[-1] - 1)
    return [x, *widths], np.pad(x, [(0, 0)] * 3 + [widths], "reflect")


@case("roll")
def _(draw):
    x = draw.floats()
    shifts = [draw.size(1 - side, side - 1) for side in x.shape]
    return [x, *shifts[::-1]], np.roll(x, shifts, range(4))


def partitioned(image, side):
    padded = np.pad(image, [(0, -image.shape[0] % side), (0, -image.shape[1] % side), (0, 0)])
    blocks = padded.reshape(len(padded) // side, side, -1, side, image.shape[2])
    return blocks.swapaxes(1, 2).reshape(-1, side, side, image.shape[2])


@case("win_part")
def _(draw):
    image, side = draw.floats(*draw.sizes(3, 1, 7)), draw.size()
    return [image, side], partitioned(image, side)


@case("win_unpart")
def _(draw):
    image, side = draw.floats(*draw.sizes(3, 1, 7)), draw.size()
    return [partitioned(image, side), image.shape[1], image.shape[0], side], image


@case("get_rel_pos")
def _(draw):
    side = draw.size()
    table, places = draw.halves(2 * side - 1, draw.size()), np.arange(side)
    return [table, side, side], table[places[:, None] - places + side - 1]


@with_inplace("add_rel_pos")
def _(draw):
    batch, height, width, side = draw.sizes(4)
    scores, (across, down) = draw.floats(batch, height * width, side**2), draw.floats(2, batch, height, width, side)
    return [scores, across, down], scores + (across[..., None, :] + down[..., None]).reshape(scores.shape)
