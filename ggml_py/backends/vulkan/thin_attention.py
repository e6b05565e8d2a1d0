"""Attention for a few queries, as in decoding: at the speed at which memory gives the keys and values.

A team of threads takes a key at a time, each thread a few of its elements. Every team keeps a softmax of its own. These
are merged within the subgroup, then within the workgroup, and where workgroups share the keys by the kernel that
reads their `Parts`.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ggml_py.backends.vulkan import storage
from ggml_py.backends.vulkan import transcendental as real
from ggml_py.backends.vulkan.computed import Computed
from ggml_py.backends.vulkan.epilogue import Epilogue
from ggml_py.backends.vulkan.kernel import Kernel, Limits, is_aligned
from ggml_py.backends.vulkan.masks import Causal, Mask
from ggml_py.backends.vulkan.pointwise import Place
from ggml_py.backends.vulkan.spirv import Shared, Variable, exchange
from ggml_py.backends.vulkan.values import F32, I32, Value, dot
from ggml_py.compiler.views import View, dense_strides
from ggml_py.ir.sizes import Dim, Shape, ceil_div, hint, product, same

LARGEST_HEAD = 256
STATISTICS = 4  # after a part's sums: its highest score, the sum of its weights, and a gap that keeps loads aligned
SHORT = 1024  # keys: up to here, a second kernel costs more than sharing them saves
_MOST_SUMS = 1024  # of one workgroup
_MOST_PARTS = 32
_SHARE = 8  # elements of a head, for one thread


class ThinTiling(NamedTuple):
    heads: int  # that share their keys, for one workgroup: neighbours along the last batch axis
    parts: int  # of the keys, each for a workgroup
    subgroups: int
    together: int  # keys that a team loads at once
    prefetches: bool = True  # the next of those, while it works

    def registers(self, subgroup_size: int) -> int:
        """Each head's query and sums, and the keys and values that are at hand and on their way. It errs low."""
        return (2 * self.heads + (2 + self.prefetches) * self.together) * _SHARE


class Newest(NamedTuple):
    """A key and a value that the kernel itself puts in the cache, at this place plus any shift."""

    key: Computed
    value: Computed
    place: Dim
    shifts: View | None


class Operands(NamedTuple):
    """All have the result's batch axes."""

    shape: Shape  # of the result
    q: Computed
    k: View
    v: View
    mask: Mask
    scale: float
    zero_nan: bool
    newest: Newest | None = None


def thin_tilings(limits: Limits, operands: Operands, *, reader_merges: bool) -> list[ThinTiling]:
    """The best first. The others need fewer registers: keys at once go first, since fewer heads mean more reading."""
    best = _best_tiling(limits, operands, reader_merges=reader_merges)
    tilings = [
        best._replace(heads=heads, together=together)
        for heads in range(best.heads, 0, -1)
        for together in (4, 2, 1)
        if best.heads % heads == 0 and together <= best.together
    ]
    return [*tilings, tilings[-1]._replace(prefetches=False)]


def _best_tiling(limits: Limits, operands: Operands, *, reader_merges: bool) -> ThinTiling:
    shape, _, k, v, mask, *_ = operands
    rows, head = product(shape[:-1]), int(max(k.shape[-1], v.shape[-1]))
    others = (k, v, mask.shifts) if isinstance(mask, Causal) else (k, v)
    shares = len(shape) > 2 and all(same(x.strides[-3], 0) for x in others if x)
    room = limits.shared_bytes // (4 * (head + STATISTICS))  # for softmaxes: one of each head in each subgroup
    most = min(8, room // 8, _MOST_SUMS * min(limits.subgroup_size, 32) // 32 // head) if shares else 1
    choices = [1, *(count for count in range(2, most + 1) if int(shape[-3]) % count == 0)]
    if limits.is_software:
        return ThinTiling(choices[-1], 1 if k.shape[-2] <= SHORT and not reader_merges else 3, 2, 1)
    if reader_merges:
        return ThinTiling(1, 4, min(12, 512 // limits.subgroup_size), 2)
    if rows > 4 * limits.core_count:
        return ThinTiling(choices[-1], 1, 4, 2)
    if k.shape[-2] <= SHORT:
        heads = 2 if rows > limits.core_count and 2 in choices and head <= 128 else 1
        return ThinTiling(heads, 1, min(16, 512 // limits.subgroup_size), 4 // heads)
    heads = max(count for count in choices if count == 1 or hint(rows) * _MOST_PARTS >= count * limits.core_count)
    parts = min(_MOST_PARTS, ceil_div(2 * limits.core_count * heads, hint(rows)))
    return ThinTiling(heads, parts, 8, 2)


def grid_for(tiling: ThinTiling, shape: Shape) -> Shape:
    """The workgroups, by batch axes, query and part."""
    *batch, queries, _ = shape
    return (*batch[:-1], *(count // tiling.heads for count in batch[-1:]), queries, tiling.parts)


class Softmax(NamedTuple):
    """Over some of the keys."""

    peak: Value
    total: Value  # of the weights, which are relative to the peak
    sums: list[Value]


def shift_for(peak: Value) -> Value:
    return peak.equals(-math.inf).select(0, peak)


def _merged(parts: Sequence[Softmax]) -> Softmax:
    peak = functools.reduce(Value.at_least, (part.peak for part in parts))
    factors = [real.exp(part.peak - shift_for(peak)) for part in parts]
    columns = zip(*([part.total, *part.sums] for part in parts))
    total, *sums = (functools.reduce(operator.add, map(operator.mul, column, factors)) for column in columns)
    return Softmax(peak, total, sums)


def normalized(softmax: Softmax, is_causal: bool, zero_nan: bool) -> list[Value]:
    _, total, sums = softmax
    inverse = 1 / total
    if zero_nan:
        return [(total > 0).select(each * inverse, total.equals(0).select(each, 0)) for each in sums]
    return [total.equals(0).select(0, each * inverse) if is_causal else each * inverse for each in sums]


class _Team:
    """Its threads take runs of a head's elements in turn. Those past the end count as zero."""

    def __init__(self, kernel: Kernel, k: View, v: View) -> None:
        self._kernel = kernel
        widest = 16 // max(k.dtype.itemsize, v.dtype.itemsize)
        self.width = next(
            n for n in (8, 4, 2, 1) if n == 1 or (n <= widest and is_aligned(k, -1, n) and is_aligned(v, -1, n))
        )
        members = ceil_div(int(max(k.shape[-1], v.shape[-1])), _SHARE)
        self.size = min(1 << (members - 1).bit_length(), kernel.limits.subgroup_size)
        self.member, self.number = kernel.thread % self.size, kernel.thread // self.size

    def places(self, view: View) -> list[Value]:
        return [self.member * self.width + at for at in range(0, int(view.shape[-1]), self.size * self.width)]

    def inside(self, view: View) -> list[tuple[Value, Value | None]]:
        """Its places, kept within the head, each with whether it counts."""
        size = int(view.shape[-1])
        if size % (self.size * self.width) == 0:
            return [(at, None) for at in self.places(view)]
        return [(at.at_most(size - self.width), at < size) for at in self.places(view)]

    def fetch(self, view: View, row: Sequence[Any]) -> list[Value]:
        offsets = (self._kernel.dot([*row, at], view.strides) for at, _ in self.inside(view))
        return [word for offset in offsets for word in self._kernel.read_words(view, offset, self.width)]

    def decode(self, view: View, words: list[Value], counts: Value | None = None) -> list[Value]:
        places, values = self.inside(view), []
        each = len(words) // len(places)
        for number, (_, valid) in enumerate(places):
            valid = counts if valid is None else valid if counts is None else valid & counts
            kept = [word if valid is None else valid.select(word, 0) for word in words[number * each :][:each]]
            values += storage.unpack(kept, view.dtype, self.width)
        return values

    def compute(self, source: Computed, like: View, row: Sequence[Any]) -> list[Value]:
        return [
            value if valid is None else valid.select(value, 0)
            for at, valid in self.inside(like)
            for value in source.read(self._kernel, row, at, self.width)
        ]

    def write(self, view: View, row: Sequence[Any], values: list[Value]) -> None:
        for number, (at, valid) in enumerate(self.inside(view)):
            with self._kernel.when(valid):
                offset = self._kernel.dot([*row, at], view.strides)
                self._kernel.write(view, offset, values[number * self.width :][: self.width], -1)


def attend_thinly(kernel: Kernel, result: Epilogue | View, tiling: ThinTiling, operands: Operands) -> None:
    """With parts, the result is a view [parts, ..., size + STATISTICS]."""
    kernel.threads = tiling.subgroups * kernel.limits.subgroup_size
    grid, size = grid_for(tiling, operands.shape), int(operands.shape[-1])
    with kernel.when(kernel.group < kernel.size(product(grid))):
        *batch, query, part = kernel.unravel(kernel.group, grid)

        def row_of(head: Any) -> list[Any]:
            return [*batch[:-1], *(each * tiling.heads + head for each in batch[-1:]), query]

        team = _Team(kernel, operands.k, operands.v)
        walk = _Walk(kernel, team, tiling, operands, list(map(row_of, range(tiling.heads))), part)
        board, pitch = _publish(kernel, team, walk.softmaxes(), operands.v), size + STATISTICS
        for index in kernel.loop(kernel.thread, tiling.heads * size, kernel.threads):
            head, column = index // size, index % size
            starts = [(head + each * tiling.heads) * pitch for each in range(tiling.subgroups)]
            merged = _merged([Softmax(board[s + size], board[s + size + 1], [board[s + column]]) for s in starts])
            if isinstance(result, Epilogue):
                positions = [((axis,), kernel.value(each)) for axis, each in enumerate([*row_of(head), column])]
                result.store(
                    kernel, positions, normalized(merged, isinstance(operands.mask, Causal), operands.zero_nan)
                )
            else:
                start = kernel.dot([part, *row_of(head)], result.strides)
                kernel.write(result, start + column, merged.sums)
                with kernel.when(column.equals(0)):
                    kernel.write(result, start + size, [merged.peak])
                    kernel.write(result, start + size + 1, [merged.total])


def _publish(kernel: Kernel, team: _Team, softmaxes: list[Softmax], v: View) -> Shared:
    """Each subgroup's softmaxes, as [subgroup, head, size + STATISTICS]."""
    size, subgroup_size = int(v.shape[-1]), kernel.limits.subgroup_size
    board = Shared(kernel, F32, kernel.threads // subgroup_size * len(softmaxes) * (size + STATISTICS))
    places = [first + lane for first in team.places(v) for lane in range(team.width)]
    for head, softmax in enumerate(softmaxes):
        peak, total, sums = _across_teams(softmax, team.size, subgroup_size)
        start = (kernel.thread // subgroup_size * len(softmaxes) + head) * (size + STATISTICS)
        with kernel.when(kernel.thread % subgroup_size < team.size):
            for place, value in zip(places, sums):
                with kernel.when(place < size if size % (team.size * team.width) else None):
                    board[start + place] = value
        with kernel.when((kernel.thread % subgroup_size).equals(0)):
            board[start + size], board[start + size + 1] = peak, total
    kernel.barrier()
    return board


class _Walk:
    """A team's keys, for each of the workgroup's rows. The last subgroup has the newest key, if any, and no other."""

    def __init__(
        self, kernel: Kernel, team: _Team, tiling: ThinTiling, operands: Operands, rows: list[list[Any]], part: Any
    ) -> None:
        self._kernel, self._team, self._operands, self._rows, self._part = kernel, team, operands, rows, part
        *self._batch, query = rows[0]
        first, stop = kernel.value(0), kernel.value(kernel.size(operands.k.shape[-2]))
        if isinstance(mask := operands.mask, Causal):
            first, stop = mask.keys_seen(mask.last_key(kernel, self._batch, query), stop)
        self._seen, self._together, self._prefetches = (first, stop), tiling.together, tiling.prefetches
        self._teams = (kernel.threads - bool(operands.newest) * kernel.limits.subgroup_size) // team.size
        if tiling.parts > 1:
            round_ = tiling.parts * self._teams
            share = ((stop - first).at_least(0) + (round_ - 1)) // round_ * self._teams
            first, stop = first + part * share, stop.at_most(first + (part + 1) * share)
        self._first, self._stop, self._place = first, stop, None
        if newest := operands.newest:
            self._place = kernel.value(kernel.size(newest.place))
            if newest.shifts:
                self._place += kernel.read(newest.shifts, kernel.dot(self._batch, newest.shifts.strides))[0].to(I32)
        zero, sum_count = kernel.constant(0, F32), len(team.places(operands.v)) * team.width
        self._peaks = [Variable(kernel.constant(-math.inf, F32)) for _ in rows]
        self._totals = [[Variable(zero) for _ in range(1 + sum_count)] for _ in rows]

    def softmaxes(self) -> list[Softmax]:
        kernel, team, (_, q, k, v, *_, newest) = self._kernel, self._team, self._operands
        ahead = self._fetch(self._first) if self._prefetches else []
        upcoming = [[Variable(word) for word in words] for words in ahead]
        self._queries = [team.compute(q, k, row) for row in self._rows]
        if newest:
            with kernel.when((team.number >= self._teams) & kernel.value(self._part).equals(0)):
                self._add_newest(newest)
        stop, step = (team.number < self._teams).select(self._stop, 0), self._teams * self._together
        for start in kernel.loop(self._first, stop, step, unroll=False):
            fetched = [[variable.get() for variable in each] for each in upcoming] or self._fetch(start)
            if upcoming:
                with kernel.when(start + step < stop):
                    exchange(upcoming, self._fetch(start + step))
            numbers = self._numbers(start)
            counts = [n < stop if self._place is None else (n < stop) & n.differs(self._place) for n in numbers]
            keys = [team.decode(k, words) for words in fetched[: self._together]]
            values = [team.decode(v, words, each) for words, each in zip(fetched[self._together :], counts)]
            self._add(keys, values, numbers, counts)
        return [
            Softmax(peak.get(), total.get(), [each.get() for each in sums])
            for peak, (total, *sums) in zip(self._peaks, self._totals)
        ]

    def _numbers(self, start: Value) -> list[Value]:
        return [start + self._team.number + at * self._teams for at in range(self._together)]

    def _inside(self, number: Value) -> Value:
        return number.at_most(self._stop - 1).at_least(0)

    def _fetch(self, start: Value) -> list[list[Value]]:
        """Keys, and then values."""
        numbers, operands = list(map(self._inside, self._numbers(start))), self._operands
        return [self._team.fetch(view, [*self._batch, n]) for view in (operands.k, operands.v) for n in numbers]

    def _add_newest(self, newest: Newest) -> None:
        kernel, team, place, (first, stop) = self._kernel, self._team, self._place, self._seen
        assert place is not None
        k, v, is_mine = self._operands.k, self._operands.v, team.number.equals(self._teams)
        key, value = (team.compute(source, view, [*self._batch, 0]) for source, view in zip(newest[:2], (k, v)))
        for view, values in ((k, key), (v, value)):
            sharers = sum(at for at, stride in zip(self._batch, view.strides) if same(stride, 0))
            with kernel.when(is_mine & kernel.value(sharers).equals(0)):
                team.write(view, [*self._batch, place], values)
        counts = is_mine & (place >= first) & (place < stop)
        self._add([key], [[counts.select(each, 0) for each in value]], [place], [counts])

    def _add(
        self, keys: list[list[Value]], values: list[list[Value]], numbers: list[Value], counts: list[Value]
    ) -> None:
        kernel, mask, scale = self._kernel, self._operands.mask, self._operands.scale
        for row, query, peak, (total, *sums) in zip(self._rows, self._queries, self._peaks, self._totals):
            scores = [dot(query, key).across(self._team.size, operator.add) * scale for key in keys]
            if isinstance(mask, View):
                last = kernel.size(mask.shape[-1] - 1)
                places = (kernel.dot([*row, number.at_most(last)], mask.strides) for number in numbers)
                scores = [score + kernel.read(mask, place)[0] for score, place in zip(scores, places)]
            scores = [each.select(score, -math.inf) for score, each in zip(scores, counts)]
            highest = functools.reduce(Value.at_least, scores, peak.get())
            shift = shift_for(highest)
            weights, factor = [real.exp(score - shift) for score in scores], real.exp(peak.get() - shift)
            peak.set(highest)
            total.set(sum(weights, total.get() * factor))
            for variable, column in zip(sums, zip(*values)):
                variable.set(dot(weights, column, variable.get() * factor))


def _across_teams(softmax: Softmax, team_size: int, subgroup_size: int) -> Softmax:
    masks = [1 << bit for bit in range(team_size.bit_length() - 1, subgroup_size.bit_length() - 1)]
    peak = softmax.peak
    for mask in masks:
        peak = peak.at_least(peak.shuffle_xor(mask))
    factor = real.exp(softmax.peak - shift_for(peak))
    values = [each * factor for each in (softmax.total, *softmax.sums)]
    for mask in masks:
        values = [each + each.shuffle_xor(mask) for each in values]
    return Softmax(peak, values[0], values[1:])


class Parts(NamedTuple):
    """Attention's result, before the workgroups that shared its keys are merged."""

    view: View  # [parts, ..., size + STATISTICS], dense
    is_causal: bool
    zero_nan: bool

    @property
    def size(self) -> int:
        return int(self.view.shape[-1]) - STATISTICS

    def fetch(self, kernel: Kernel, head: Any, column: Any, lanes: int) -> list[Value]:
        """`head` counts all the axes but the last."""
        view, words = self.view, []
        for part in range(int(view.shape[0])):
            start = kernel.dot([part], view.strides) + head * int(view.shape[-1])
            words += [kernel.read_words(view, start + self.size + at, 1)[0] for at in range(2)]
            words += kernel.read_words(view, start + column, lanes)
        return words

    def merged(self, words: list[Value], lanes: int) -> list[Value]:
        values = [word.bits_as(F32) for word in words]
        parts = [values[at : at + 2 + lanes] for at in range(0, len(values), 2 + lanes)]
        softmax = _merged([Softmax(peak, total, sums) for peak, total, *sums in parts])
        return normalized(softmax, self.is_causal, self.zero_nan)


def merge_parts(kernel: Kernel, place: Place, parts: Parts) -> list[Value]:
    *row, column = place.coordinates
    head = kernel.dot(row, dense_strides(parts.view.shape[1:-1]))
    return parts.merged(parts.fetch(kernel, head, column, 1), 1)
