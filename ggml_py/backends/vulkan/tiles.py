"""Bringing tiles of a matmul's operands into shared memory, in the form that the arithmetic wants."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ggml_py.backends.vulkan import storage
from ggml_py.backends.vulkan.arithmetic import Arithmetic
from ggml_py.backends.vulkan.block_matrices import BlockMatrix
from ggml_py.backends.vulkan.epilogue import Term, begin_terms
from ggml_py.backends.vulkan.kernel import Kernel, is_aligned
from ggml_py.backends.vulkan.pointwise import Windows, inside, is_padded
from ggml_py.backends.vulkan.spirv import Shared, Variable
from ggml_py.backends.vulkan.values import F32, U32, Value
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import Dim, Shape, divides, product, same

LOW_PART_SCALE = 2048.0  # keeps a low part out of float16's subnormal range


def _widest(view: View, axis: int) -> int:
    return next((width for width in (8, 4, 2) if is_aligned(view, axis, width)), 1)


Finish = Callable[[list[Value]], list[Value]]


class Matrix(NamedTuple):
    """An operand [batch..., rows..., depth]."""

    view: View
    batch_rank: int
    # For weights in split arithmetic, each of the same shape and with one value to a row:
    scales: View | None = None  # powers of two, which bring the rows into float16's range
    biases: View | None = None  # what will be added to the row's sums

    @property
    def rows(self) -> Dim:
        return product(self.view.shape[self.batch_rank : -1])

    @property
    def depth(self) -> Dim:
        return self.view.shape[-1]

    @property
    def along_depth(self) -> bool:
        """Whether neighbours in memory are neighbours in depth, rather than in rows."""
        return not same(self.view.strides[-2], 1)

    @property
    def width(self) -> int:
        return _widest(self.view, -1 if self.along_depth else -2)

    def start(self, kernel: Kernel, batch: Value, row: Value) -> Any:
        axes = range(self.view.ndim)
        return kernel.offset(self.view, axes[: self.batch_rank], batch) + kernel.offset(
            self.view, axes[self.batch_rank : -1], row
        )

    def locate(self, kernel: Kernel, start: Any, depth: Value) -> tuple[Any, Value | None]:
        return start + kernel.dot([depth], self.view.strides[-1:]), None

    def of_row(self, kernel: Kernel, view: View, batch: Value, row: Value) -> Value:
        """A row's scale or bias."""
        return kernel.read(view, Matrix(view, self.batch_rank).start(kernel, batch, row))[0]


class Patches(NamedTuple):
    """A convolution's input [groups, batch, ..., channels], as a matrix with a row for each window."""

    view: View
    windows: Windows
    counts: Shape
    prologue: tuple[Term, ...] = ()  # what is made of each element, where no window is padded

    @property
    def rows(self) -> Dim:
        return self.view.shape[1] * product(self.counts)

    @property
    def depth(self) -> Dim:
        return self.view.shape[-1] * math.prod(self.windows.window)

    @property
    def along_depth(self) -> bool:
        return True

    @property
    def width(self) -> int:
        return _widest(self.view, -1)

    def start(self, kernel: Kernel, group: Value, row: Value) -> Any:
        image, *position = kernel.unravel(row, (self.view.shape[1], *self.counts))
        corner = self.windows.corner(kernel, position)
        return kernel.dot([group, image, *corner], self.view.strides), corner

    def locate(self, kernel: Kernel, start: Any, depth: Value) -> tuple[Any, Value | None]:
        first, corner = start
        *taps, channel = kernel.unravel(depth, (*self.windows.window, self.view.shape[-1]))
        steps = [tap * dilation for tap, dilation in zip(taps, self.windows.dilations)]
        cell = [at + step for at, step in zip(corner, steps)]
        valid = inside(kernel, cell, self.view.shape[2:], is_padded(self.windows.pads))
        return first + kernel.dot([*steps, channel], self.view.strides[2:]), valid

    def begin_prologue(self, kernel: Kernel, group: Value, row: Value, depth: Value, lanes: int) -> Finish:
        def offset(view: View) -> Any:
            other = self._replace(view=view)
            return other.locate(kernel, other.start(kernel, group, row), depth)[0]

        return begin_terms(kernel, self.prologue, offset, -1, lanes)


Source = Matrix | Patches | BlockMatrix


class Piece(NamedTuple):
    words: list[Value]
    valid: Value | None  # whether they count
    finish: Finish | None  # their prologue


Fetched = list[list[Piece]]  # for each chunk


def element(kernel: Kernel, source: Source, batch: Value, row: Value, depth: Value) -> Value:
    if isinstance(source, BlockMatrix):
        return source.element(kernel, row, depth)
    offset, valid = source.locate(kernel, source.start(kernel, batch, row), depth)
    if isinstance(source, Patches) and source.prologue:
        return source.begin_prologue(kernel, batch, row, depth, 1)(kernel.read(source.view, offset))[0]
    if valid is None:
        return kernel.read(source.view, offset)[0]
    return valid.select(kernel.read(source.view, valid.select(kernel.value(offset), 0))[0], 0)


class Tile:
    """`rows` × `depth` of an operand, in 16-byte chunks. Lines are one chunk apart, to spread them over the banks.

    Split arithmetic keeps two planes of float16: the leading 11 bits of each value, and the next 11.
    """

    def __init__(self, source: Any, rows: int, depth: int, arithmetic: Arithmetic) -> None:
        """`source` is a Source, or None for a tile that the kernel fills itself."""
        self.source, self.rows, self.depth, self.arithmetic = source, rows, depth, arithmetic
        self.per_chunk = 4 if arithmetic == "plain" else 8
        self.by_rows = source is None or source.along_depth or arithmetic == "plain"  # whether a line is a row
        self.pitch = (depth if self.by_rows else rows) // self.per_chunk + 1
        self.plane = self.pitch * (rows if self.by_rows else depth)
        self.chunks = self.plane * (2 if arithmetic == "split" else 1)
        self.is_scaled = isinstance(source, Matrix | BlockMatrix) and source.scales is not None
        self._has_prologue = isinstance(source, Patches) and bool(source.prologue)
        self._norms: list[Variable] = []

    def aim(self, kernel: Kernel, batch: Value, first_row: Any) -> None:
        """Work out this thread's chunks. Rows past the end repeat the last ones; their results are dropped."""
        self._kernel, source = kernel, self.source
        self._width = min(source.width, self.per_chunk)
        self._per_line = per_line = (self.depth if source.along_depth else self.rows) // self.per_chunk
        count = self.rows * self.depth // self.per_chunk
        self._mine, self._scales, self._batch, self._first_row = [], [], batch, first_row
        for first in range(0, count, kernel.threads):
            chunk = kernel.thread + first
            chunk = chunk if first + kernel.threads <= count else chunk.at_most(count - 1)
            line, along = chunk // per_line, chunk % per_line * self.per_chunk
            if kernel.threads % per_line == 0 and count % kernel.threads == 0:  # the driver then sees what is shared
                line, along = kernel.thread // per_line + first // per_line, kernel.thread % per_line * self.per_chunk
            row, depth = (line, along) if source.along_depth else (along, line)
            last = kernel.size(source.rows - (1 if source.along_depth else self._width))
            steps = [0] if source.along_depth else range(0, self.per_chunk, self._width)
            self._mine.append(
                (row, depth, [source.start(kernel, batch, (first_row + row + step).at_most(last)) for step in steps])
            )
            if self.is_scaled:
                self._scales.append(source.of_row(kernel, source.scales, batch, (first_row + row).at_most(last)))

    def fetch(self, first_depth: Any, stop: Any = None) -> Fetched:
        """Start the loads. Nothing waits for them until `keep`. From `stop` on, or the operand's end, all is zero."""
        kernel, source = self._kernel, self.source
        if stop is None and not divides(self.depth, source.depth):
            stop = kernel.size(source.depth)
        fetched: Fetched = []
        for row, depth, starts in self._mine:
            fetched.append([])
            for piece in range(self.per_chunk // self._width):
                at = first_depth + depth + (piece * self._width if source.along_depth else 0)
                offset, valid = source.locate(kernel, starts[0 if source.along_depth else piece], at)
                if stop is not None:
                    valid = at < stop if valid is None else valid & (at < stop)
                offset = offset if valid is None else valid.select(kernel.value(offset), 0)
                finish = None
                if self._has_prologue:
                    inner = (self._first_row + row).at_most(kernel.size(source.rows - 1))
                    at = at if valid is None else valid.select(at, 0)
                    finish = source.begin_prologue(kernel, self._batch, inner, at, self._width)
                fetched[-1].append(Piece(kernel.read_words(source.view, offset, self._width), valid, finish))
        return fetched

    def keep(self, fetched: Fetched, shared: Shared, first_chunk: Any) -> None:
        dtype = self.source.view.dtype
        for at, ((row, depth, _), loaded) in enumerate(zip(self._mine, fetched)):
            if self.arithmetic == "half" and dtype == storage.FLOAT16 and self._width > 1 and not self._has_prologue:
                planes = [[word for words, valid, _ in loaded for word in _or_zeros(words, valid)]]
            else:
                values = [value for piece in loaded for value in self._values_of(piece)]
                values = [(value * self._scales[at]).exactly() for value in values] if self.is_scaled else values
                planes = to_planes(values, self.arithmetic)
                if self._norms:
                    combine = Value.__add__ if self.source.along_depth else Value.at_least
                    self._norms[at].set(self._norms[at].get() + functools.reduce(combine, map(abs, values)))
            if self.by_rows != self.source.along_depth:
                for lane, word in enumerate(planes[0]):
                    shared[first_chunk + (row + lane) * self.pitch + depth // 4, depth % 4] = word
                continue
            for plane, words in enumerate(planes):
                shared[first_chunk + plane * self.plane + self.chunk_at(row, depth)] = self._kernel.vector(words)

    def _values_of(self, piece: Piece) -> list[Value]:
        words, valid, finish = piece
        if finish:
            return _or_zeros(finish(storage.unpack(words, self.source.view.dtype, self._width)), valid)
        return storage.unpack(_or_zeros(words, valid), self.source.view.dtype, self._width)

    def chunk_at(self, row: Any, depth: Any) -> Any:
        line, along = (row, depth) if self.by_rows else (depth, row)
        return line * self.pitch + along // self.per_chunk

    def track_norms(self) -> None:
        self._norms = [Variable(self._kernel.constant(0, F32)) for _ in self._mine]

    def norms(self) -> Iterator[tuple[Value, Value]]:
        """Rows, each with an estimate of its 1-norm. The largest that any thread has for a row is an upper bound."""
        sharers, rows = (self._per_line, 1) if self.source.along_depth else (self.depth, self.per_chunk)
        for (first, _, _), norm in zip(self._mine, self._norms):
            for row in self._kernel.loop(first, first + rows, unroll=False) if rows > 1 else [first]:
                yield row, norm.get() * float(sharers)


def _or_zeros(values: list[Value], valid: Value | None) -> list[Value]:
    return values if valid is None else [valid.select(value, 0) for value in values]


class BlockTile(Tile):
    """Of a `BlockMatrix`. A thread loads a run of one block, which fills several chunks."""

    def aim(self, kernel: Kernel, batch: Value, first_row: Any) -> None:
        self._kernel, source = kernel, self.source
        self._width = math.gcd(source.width, self.depth)
        while self._width > 8 and self.rows * self.depth < self._width * kernel.threads:
            self._width //= 2
        self._runs = runs_of_tile(kernel, source, first_row, self.rows, self.depth, self._width)
        self._scales = [
            source.of_row(kernel, source.scales, batch, row) if self.is_scaled else None for *_, row in self._runs
        ]

    def fetch(self, first_depth: Any, stop: Any = None) -> Any:
        """Past the end, the other operand is zero, and the last weights stand in."""
        source = self.source
        last = (source.depth - 1) // self._width * self._width
        return [
            source.fetch(self._kernel, row, (first_depth + depth).at_most(last), self._width)
            for _, depth, row in self._runs
        ]

    def keep(self, fetched: Any, shared: Shared, first_chunk: Any) -> None:
        kernel, source = self._kernel, self.source
        for (line, depth, _), row_scale, loaded in zip(self._runs, self._scales, fetched):
            run = source.decode(loaded, self._width)
            if self.arithmetic == "half" and source.blocks.decodes_in_float16:
                planes = [run.float16_words(kernel)]
            else:
                planes = to_planes(run.weights(kernel, row_scale), self.arithmetic)
            for plane, words in enumerate(planes):
                start = first_chunk + plane * self.plane + self.chunk_at(line, depth)
                for at in range(len(words) // 4):
                    shared[start + at] = kernel.vector(words[4 * at : 4 * at + 4])


def runs_of_tile(
    kernel: Kernel, source: Source, first_row: Any, rows: int, depth: int, width: int
) -> list[tuple[Value, Value, Value]]:
    """This thread's runs of `width` elements: the line of each, where it begins along that, and the operand's row."""
    shape, last_row = (rows, depth // width), kernel.size(source.rows - 1)
    count = math.prod(shape)
    places = [kernel.unravel((kernel.thread + at).at_most(count - 1), shape) for at in range(0, count, kernel.threads)]
    return [(line, kernel.value(run * width), (first_row + line).at_most(last_row)) for line, run in places]


def to_planes(values: Sequence[Value], arithmetic: Arithmetic) -> list[list[Value]]:
    """The words of each plane."""
    if arithmetic == "plain":
        return [[value.bits_as(U32) for value in values]]
    high = storage.pack(list(values), storage.FLOAT16)
    if arithmetic == "half":
        return [high]
    kept = storage.unpack([word.opaque() for word in high], storage.FLOAT16, len(values))
    return [
        high,
        storage.pack([(value - part).exactly() * LOW_PART_SCALE for value, part in zip(values, kept)], storage.FLOAT16),
    ]
