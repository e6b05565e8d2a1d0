"""Tiled matmuls and convolutions, on cooperative matrices or in plain arithmetic."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ggml_py.backends.vulkan.arithmetic import ON_MATRICES, Arithmetic
from ggml_py.backends.vulkan.block_matrices import BlockMatrix
from ggml_py.backends.vulkan.byte_tiles import ByteTile
from ggml_py.backends.vulkan.epilogue import Epilogue
from ggml_py.backends.vulkan.fragments import matrix_types
from ggml_py.backends.vulkan.kernel import Kernel, Limits
from ggml_py.backends.vulkan.repair import ProductRepair
from ggml_py.backends.vulkan.spirv import Shared, Variable
from ggml_py.backends.vulkan.storage import register_type
from ggml_py.backends.vulkan.tiles import LOW_PART_SCALE, BlockTile, Matrix, Patches, Source, Tile
from ggml_py.backends.vulkan.values import F32, U32, Type, Value, dot_bytes
from ggml_py.ir.sizes import Dim, ceil_div, product

_MOST_IN_FLIGHT = 16  # results whose other operands a thread loads at once


class Tiling(NamedTuple):
    """A workgroup computes `rows` × `columns` results, `depth` at a time, over one of `parts` of the whole depth."""

    arithmetic: Arithmetic
    rows: int
    columns: int
    depth: int
    grid: tuple[int, int]  # subgroups, or in plain arithmetic threads, down and across
    split_k: int = 1

    @property
    def floor_bytes(self) -> int:
        """Of shared memory, beside the tiles."""
        return 4 * (self.rows + 2 * self.columns) if self.arithmetic == "split" else 0

    def registers(self, subgroup_size: int) -> int:
        """The sums, the next tile on its way, the operands of one step, and some for addresses."""
        down, across = self.grid
        sides = self.rows // down, self.columns // across
        if self.arithmetic in ON_MATRICES:
            threads = down * across * subgroup_size
            operands = (sides[1] + 16) * (min(self.depth, 24) if self.arithmetic == "split" else 8) // subgroup_size
        else:
            threads, operands = down * across, 4 * sum(sides)
        return (self.rows * self.columns + (self.rows + self.columns) * self.depth) // threads + operands + 50

    def groups(self, batch: Dim, rows: Dim, columns: Dim) -> Dim:
        return batch * ceil_div(rows, self.rows) * ceil_div(columns, self.columns) * self.split_k


class Axes(NamedTuple):
    """Which axes of the result make up the matmul's parts, batch, rows and columns."""

    parts: tuple[int, ...]
    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]


def multiply(kernel: Kernel, epilogue: Epilogue, axes: Axes, tiling: Tiling, a: Matrix | Patches, b: Source) -> None:
    """a @ bᵀ. While one tile is multiplied, the next is on its way from memory."""
    tiles, type_ = _tiles_for(tiling, a, b), register_type(a.view.dtype)
    sums = {"plain": PlainSums, "bytes": _ByteSums}.get(tiling.arithmetic, _MatrixSums)(kernel, tiling, type_)
    chunks, room = tiles[0].chunks + tiles[1].chunks, (kernel.limits.shared_bytes - tiling.floor_bytes) // 16
    doubled = 2 * chunks <= room
    exit_ = Exit(tiling, sums.strips, max(chunks * (1 + doubled), min(room, 1200)))
    shared = Shared(kernel, U32.times(4), max(chunks * (1 + doubled), exit_.chunks))

    across, down = (ceil_div(kernel.size(source.rows), tile.rows) for source, tile in ((b, tiles[1]), (a, tiles[0])))
    first_column, rest = kernel.group % across * tiling.columns, kernel.group // across
    first_row, rest = rest % down * tiling.rows, rest // down
    part, batch = rest % tiling.split_k, rest // tiling.split_k
    with kernel.when(batch < kernel.size(product(epilogue.out.shape[axis] for axis in axes.batch))):
        steps = ceil_div(kernel.size(a.depth), tiling.depth)
        first, stop = (0, steps) if tiling.split_k == 1 else ((part + at) * steps // tiling.split_k for at in (0, 1))
        starts = (0, tiles[0].chunks)
        for tile, row in zip(tiles, (first_row, first_column)):
            tile.aim(kernel, batch, row)
        upcoming, repair = [tile.fetch(first * tiling.depth) for tile in tiles], None
        if tiling.arithmetic == "split":
            depths = first * tiling.depth, kernel.value(stop * tiling.depth).at_most(kernel.size(a.depth))
            repair = ProductRepair(kernel, tiles, (batch, first_row, first_column), depths)
        for tile, start, fetched in zip(tiles, starts, upcoming):
            tile.keep(fetched, shared, start)
        kernel.barrier()
        for step in kernel.loop(first, stop, unroll=False):
            upcoming = [tile.fetch((step + 1).at_most(stop - 1) * tiling.depth) for tile in tiles]
            side = (step - first & 1) * chunks if doubled else 0
            sums.add(shared, tiles, [start + side for start in starts])
            if not doubled:
                kernel.barrier()
            for tile, start, fetched in zip(tiles, starts, upcoming):
                tile.keep(fetched, shared, start + (chunks - side if doubled else 0))
            kernel.barrier()

        if repair:
            repair.publish()

        def begin(row: Value, column: Value) -> Callable[[list[Value]], None]:
            row, column = first_row + row, first_column + column
            inner = row.at_most(kernel.size(a.rows - 1)), column.at_most(kernel.size(b.rows - lanes))
            finish = epilogue.begin(kernel, list(zip(axes, (part, batch, *inner))), lanes)

            def finish_if_inside(words: list[Value]) -> None:
                with kernel.when((row < kernel.size(a.rows)) & (column < kernel.size(b.rows))):
                    finish([word.bits_as(type_) for word in words], check_root=True)

            return finish_if_inside

        lanes = epilogue.lanes(axes.columns[-1])
        exit_.drain(kernel, shared, sums, repair, lanes, begin)


def _tiles_for(tiling: Tiling, a: Matrix | Patches, b: Source) -> list[Any]:
    sides = (a, tiling.rows), (b, tiling.columns)
    if tiling.arithmetic == "bytes":
        assert isinstance(a, Matrix)
        assert isinstance(b, BlockMatrix)
        return [ByteTile(a, b, tiling.rows, tiling.depth), ByteTile(b, b, tiling.columns, tiling.depth)]
    return [
        (BlockTile if isinstance(source, BlockMatrix) else Tile)(source, rows, tiling.depth, tiling.arithmetic)
        for source, rows in sides
    ]


def may_overflow(arithmetic: Arithmetic, *sources: Source) -> bool:
    """Whether some value may have become infinite on its way into the matmul."""
    return arithmetic in ON_MATRICES or any(
        not isinstance(each, BlockMatrix) and each.view.dtype.name == "float16" for each in sources
    )


class Exit:
    """Sums leave through shared memory, a band of rows at a time, so that threads store neighbouring results."""

    def __init__(self, tiling: Tiling, strips: int, room: int) -> None:
        self._tiling, self.pitch = tiling, tiling.columns // 4 + 1
        self._bands = next(
            n
            for n in range(1, strips + 1)
            if strips % n == 0 and (tiling.rows // n * self.pitch <= room or n == strips)
        )
        self._strips, self._rows = strips // self._bands, tiling.rows // self._bands
        self.chunks = self._rows * self.pitch

    def drain(
        self,
        kernel: Kernel,
        shared: Shared,
        sums: Any,
        repair: ProductRepair | None,
        lanes: int,
        begin: Callable[..., Any],
    ) -> None:
        per_row = self._tiling.columns // lanes
        count = self._rows * per_row
        together = (
            1
            if kernel.limits.is_software or count % kernel.threads
            else math.gcd(count // kernel.threads, _MOST_IN_FLIGHT // max(lanes, 4))
        )
        for band in kernel.loop(0, self._bands, unroll=False):
            for each in range(self._bands):
                with kernel.when(band.equals(each)):
                    sums.spill(shared, range(each * self._strips, (each + 1) * self._strips), self.pitch)
            kernel.barrier()
            if repair:
                repair.apply(shared, band * self._rows, self._rows, self.pitch)
            for first in kernel.loop(kernel.thread, count, together * kernel.threads, unroll=False):
                places = [
                    (at // per_row, at % per_row * lanes)
                    for at in (first + n * kernel.threads for n in range(together))
                ]
                for (row, column), finish in zip(
                    places, [begin(band * self._rows + row, column) for row, column in places]
                ):
                    chunk = row * self.pitch + column // 4
                    finish(
                        [word for at in range(lanes // 4) for word in shared[chunk + at].parts()]
                        or [shared[chunk, column % 4]]
                    )
            kernel.barrier()


class PlainSums:
    """Each thread keeps a block of sums, whose rows and columns are a grid's width apart."""

    def __init__(self, kernel: Kernel, tiling: Tiling, type_: Type) -> None:
        self._kernel, self._tiling, self._type = kernel, tiling, type_
        down, across = tiling.grid
        kernel.threads, self.strips = down * across, tiling.rows // down
        self.row, self.column = kernel.thread // across, kernel.thread % across
        self.variables = [
            [Variable(kernel.constant(0, type_)) for _ in range(tiling.columns // across)] for _ in range(self.strips)
        ]

    def add(self, shared: Shared, tiles: Sequence[Tile], starts: Sequence[Any]) -> None:
        for chunk in self._kernel.loop(0, self._tiling.depth // 4, unroll=not self._kernel.limits.is_software):
            rows, columns = (
                [
                    shared[start + (mine + at) * tile.pitch + chunk].bits_as(self._type.times(4)).parts()
                    for at in range(0, tile.rows, step)
                ]
                for tile, start, mine, step in zip(tiles, starts, (self.row, self.column), self._tiling.grid)
            )
            for row, sums in zip(rows, self.variables):
                for column, variable in zip(columns, sums):
                    total = variable.get()
                    for x, y in zip(row, column):
                        total = x.call("Fma", y, total) if self._type == F32 else total + x * y
                    variable.set(total)

    def spill(self, shared: Shared, strips: range, pitch: int) -> None:
        down, across = self._tiling.grid
        for at, strip in enumerate(strips):
            for first, variable in zip(range(0, self._tiling.columns, across), self.variables[strip]):
                column = self.column + first
                shared[(self.row + at * down) * pitch + column // 4, column % 4] = variable.get().bits_as(U32)


class _ByteSums(PlainSums):
    """A run's products are added up as integers."""

    def add(self, shared: Shared, tiles: Sequence[Any], starts: Sequence[Any]) -> None:
        (a, b), (down, across) = tiles, self._tiling.grid
        for run in self._kernel.loop(0, a.depth // a.width, unroll=False):
            columns = [b.read(shared, starts[1], self.column + at, run) for at in range(0, b.rows, across)]
            for at, sums in zip(range(0, a.rows, down), self.variables):
                words, (scale, *total) = a.read(shared, starts[0], self.row + at, run)
                for (levels, (own_scale, *minimum)), variable in zip(columns, sums):
                    onto = total[0].call("Fma", minimum[0], variable.get()) if minimum else variable.get()
                    variable.set((dot_bytes(words, levels).to(F32) * own_scale).call("Fma", scale, onto))


class Matrices:
    """The device's cooperative matrices. An operand is a list: of one part, or of a high and a low part."""

    def __init__(self, limits: Limits, arithmetic: Arithmetic) -> None:
        assert limits.matrix
        self.m, self.n, self.k = limits.matrix
        self.is_split = arithmetic == "split"
        *self._types, self.sum_type = matrix_types(limits.matrix)
        self.left_type = self._types[0]

    def load(self, shared: Shared, tile: Tile, start: Any, side: int, row: Any, depth: Any) -> list[Value]:
        """As the left (0) or the right (1) operand."""
        return [
            shared.load_matrix(
                self._types[side],
                start + plane + tile.chunk_at(row, depth),
                tile.pitch,
                by_columns=tile.by_rows == bool(side),
            )
            for plane in range(0, tile.chunks, tile.plane)
        ]

    def multiply_add(self, lefts: Sequence[list[Value]], rights: Sequence[list[Value]], onto: Value) -> Value:
        """`onto` plus the products of the pairs. The product of two low parts is too small to matter."""

        def added(total: Value, *parts: tuple[int, int]) -> Value:
            for left, right in zip(lefts, rights):
                for i, j in parts:
                    total = total.module.emit("CooperativeMatrixMulAddKHR", total.type, left[i], right[j], total)
            return total

        if not self.is_split:
            return added(onto, (0, 0))
        # Matrix units truncate their sums, so a long one drifts. Short ones start from zero, and are added outside.
        return onto + added(added(onto.like(0), (0, 1), (1, 0)) * (1 / LOW_PART_SCALE), (0, 0))


class _MatrixSums:
    """Each subgroup keeps a block of matrices, a grid's width apart."""

    def __init__(self, kernel: Kernel, tiling: Tiling, type_: Type) -> None:
        self._tiling, self._matrices = tiling, Matrices(kernel.limits, tiling.arithmetic)
        m, n, (down, across) = self._matrices.m, self._matrices.n, tiling.grid
        kernel.threads, self.strips = down * across * kernel.limits.subgroup_size, tiling.rows // (down * m)
        subgroup = kernel.thread // kernel.limits.subgroup_size
        self._rows = [subgroup // across * m + at for at in range(0, tiling.rows, down * m)]
        self._columns = [subgroup % across * n + at for at in range(0, tiling.columns, across * n)]
        zero = kernel.constant(0, self._matrices.sum_type)
        self._sums = [[Variable(zero) for _ in self._columns] for _ in self._rows]

    def add(self, shared: Shared, tiles: Sequence[Tile], starts: Sequence[Any]) -> None:
        matrices = self._matrices
        together = min(2 * matrices.k if matrices.is_split else matrices.k, self._tiling.depth)
        for first in range(0, self._tiling.depth, together):
            depths = range(first, first + together, matrices.k)
            rights = [
                [matrices.load(shared, tiles[1], starts[1], 1, at, depth) for depth in depths] for at in self._columns
            ]
            for row, sums in zip(self._rows, self._sums):
                left = [matrices.load(shared, tiles[0], starts[0], 0, row, depth) for depth in depths]
                for right, variable in zip(rights, sums):
                    variable.set(matrices.multiply_add(left, right, variable.get()))

    def spill(self, shared: Shared, strips: range, pitch: int) -> None:
        for row, strip in zip(self._rows, strips):
            for column, variable in zip(self._columns, self._sums[strip]):
                shared.store_matrix(variable.get(), row * pitch + column // 4, pitch)
