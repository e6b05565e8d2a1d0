"""Attention for a few queries, as in decoding: at the speed at which memory gives the keys and values.

A team of threads takes a key at a time, each thread a few of its elements. Every team keeps a softmax of its own. These
are merged within the subgroup, then within the workgroup, and where workgroups share the keys by `merge_parts`.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ggml_py.backends.vulkan import storage
from ggml_py.backends.vulkan import transcendental as real
from ggml_py.backends.vulkan.epilogue import Epilogue
from ggml_py.backends.vulkan.kernel import Kernel, Limits, is_aligned
from ggml_py.backends.vulkan.masks import Causal, Mask
from ggml_py.backends.vulkan.pointwise import Place
from ggml_py.backends.vulkan.spirv import Shared, Variable
from ggml_py.backends.vulkan.values import F32, Value
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import Dim, Size, ceil_div, hint, product, same

LARGEST_HEAD = 256
STATISTICS = 2  # after a part's sums: its highest score, and the sum of its weights
_SHORT = 1024  # keys: up to here, a second kernel costs more than sharing them saves
_MOST_SUMS = 1024  # of one workgroup
_MOST_PARTS = 32
_SHARE = 8  # elements of a head, for one thread


class ThinTiling(NamedTuple):
    heads: int  # that share their keys, for one workgroup: neighbours along the last batch axis
    parts: int  # of the keys, each for a workgroup
    subgroups: int
    together: int  # keys that a team loads at once


def choose_tiling(limits: Limits, q: View, k: View, v: View, mask: Mask) -> ThinTiling:
    rows, head = product(q.shape[:-1]), int(max(q.shape[-1], v.shape[-1]))
    together = 1 if limits.is_software else 4
    is_busy = rows > 2 * limits.core_count
    if not is_busy and k.shape[-2] <= _SHORT:
        return ThinTiling(1, 1, 2 if limits.is_software else min(16, 512 // limits.subgroup_size), together)
    others = (k, v, mask.shifts) if isinstance(mask, Causal) else (k, v)
    shares = q.ndim > 2 and not isinstance(q.shape[-3], Size) and all(same(x.strides[-3], 0) for x in others if x)
    most = min(8, _MOST_SUMS * min(limits.subgroup_size, 32) // 32 // head) if shares else 1
    heads = max(count for count in range(1, max(most, 1) + 1) if count == 1 or q.shape[-3] % count == 0)
    parts = 1 if is_busy else min(_MOST_PARTS, ceil_div(2 * limits.core_count * heads, hint(rows)))
    return ThinTiling(heads, parts, 4, together)


def groups_for(tiling: ThinTiling, q: View) -> Dim:
    return product(_by_group(q, tiling.heads).shape[:-1]) * tiling.parts


def _by_group(view: View, heads: int) -> View:
    """Only each workgroup's first head."""
    if heads == 1:
        return view
    *outer, count, rows, size = view.shape
    steps = (*[1] * len(outer), heads, 1, 1)
    return view.slice((0,) * view.ndim, steps, (*outer, count // heads, rows, size))


class _Softmax(NamedTuple):
    """Over some of the keys."""

    peak: Value
    total: Value  # of the weights, which are relative to the peak
    sums: list[Value]


def _shift(peak: Value) -> Value:
    return peak.equals(-math.inf).select(0, peak)


def _merged(parts: Sequence[_Softmax]) -> _Softmax:
    peak = functools.reduce(Value.at_least, (part.peak for part in parts))
    factors = [real.exp(part.peak - _shift(peak)) for part in parts]
    columns = zip(*([part.total, *part.sums] for part in parts))
    total, *sums = (functools.reduce(operator.add, map(operator.mul, column, factors)) for column in columns)
    return _Softmax(peak, total, sums)


def _normalized(softmax: _Softmax, mask: Mask, zero_nan: bool) -> list[Value]:
    _, total, sums = softmax
    if zero_nan:
        return [(total > 0).select(each / total, total.equals(0).select(each, 0)) for each in sums]
    return [total.equals(0).select(0, each / total) if isinstance(mask, Causal) else each / total for each in sums]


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

    def read(self, view: View, start: Any, counts: Value | None = None) -> list[Value]:
        kernel, size, values = self._kernel, int(view.shape[-1]), []
        for at in self.places(view):
            valid = counts
            if size % (self.size * self.width):
                valid, at = at < size if valid is None else valid & (at < size), at.at_most(size - self.width)
            offset = start + kernel.dot([at], view.strides[-1:])
            if valid is None or not is_aligned(view, -1, self.width):
                loaded = kernel.read(view, offset, -1, self.width)
                values += [value if valid is None else valid.select(value, 0) for value in loaded]
            else:
                words = [valid.select(word, 0) for word in kernel.read_words(view, offset, self.width)]
                values += storage.unpack(words, view.dtype, self.width)
        return values


def attend_thinly(
    kernel: Kernel,
    result: Epilogue | View,
    tiling: ThinTiling,
    q: View,
    k: View,
    v: View,
    mask: Mask,
    scale: float,
    zero_nan: bool,
) -> None:
    """The operands have the result's batch axes. With parts, that is a view [parts, ..., size + STATISTICS]."""
    kernel.threads = tiling.subgroups * kernel.limits.subgroup_size
    grouped = _by_group(q, tiling.heads).shape[:-1]
    with kernel.when(kernel.group < kernel.size(product(grouped) * tiling.parts)):
        *batch, query, part = kernel.unravel(kernel.group, (*grouped, tiling.parts))
        rows = [[*batch[:-1], *(at * tiling.heads + head for at in batch[-1:]), query] for head in range(tiling.heads)]
        team = _Team(kernel, k, v)
        softmaxes = _walk(kernel, team, tiling, rows, part, q, k, v, mask, scale)

        size, subgroup_size = int(v.shape[-1]), kernel.limits.subgroup_size
        pitch = size + STATISTICS
        board = Shared(kernel, F32, tiling.subgroups * tiling.heads * pitch)
        for head, softmax in enumerate(softmaxes):
            peak, total, sums = _across_teams(softmax, team.size, subgroup_size)
            start = (kernel.thread // subgroup_size * tiling.heads + head) * pitch
            places = [first + lane for first in team.places(v) for lane in range(team.width)]
            with kernel.when(kernel.thread % subgroup_size < team.size):
                for place, value in zip(places, sums):
                    with kernel.when(place < size if size % (team.size * team.width) else None):
                        board[start + place] = value
            with kernel.when((kernel.thread % subgroup_size).equals(0)):
                board[start + size], board[start + size + 1] = peak, total
        kernel.barrier()

        for index in kernel.loop(kernel.thread, tiling.heads * size, kernel.threads):
            own, column = index // size, index % size
            starts = [(own + each * tiling.heads) * pitch for each in range(tiling.subgroups)]
            merged = _merged([_Softmax(board[s + size], board[s + size + 1], [board[s + column]]) for s in starts])
            row = [*batch[:-1], *(each * tiling.heads + own for each in batch[-1:]), query]
            if isinstance(result, Epilogue):
                positions = [((axis,), kernel.value(each)) for axis, each in enumerate([*row, column])]
                result.store(kernel, positions, _normalized(merged, mask, zero_nan))
            else:
                start = kernel.dot([part, *row], result.strides)
                kernel.write(result, start + column, merged.sums)
                with kernel.when(column.equals(0)):
                    kernel.write(result, start + size, [merged.peak])
                    kernel.write(result, start + size + 1, [merged.total])


def _walk(
    kernel: Kernel,
    team: _Team,
    tiling: ThinTiling,
    rows: list[list[Any]],
    part: Any,
    q: View,
    k: View,
    v: View,
    mask: Mask,
    scale: float,
) -> list[_Softmax]:
    """The team's softmax for each of the workgroup's rows, which are given by their coordinates."""
    *batch, query = rows[0]
    queries = [team.read(q, kernel.dot(row, q.strides)) for row in rows]
    first, stop = kernel.value(0), kernel.value(kernel.size(k.shape[-2]))
    if isinstance(mask, Causal):
        first, stop = mask.keys_seen(mask.last_key(kernel, batch, query), stop)
    teams = kernel.threads // team.size
    if tiling.parts > 1:
        share = ((stop - first).at_least(0) + (tiling.parts * teams - 1)) // (tiling.parts * teams) * teams
        first, stop = first + part * share, stop.at_most(first + (part + 1) * share)
    zero, sum_count = kernel.constant(0, F32), len(team.places(v)) * team.width
    peaks = [Variable(kernel.constant(-math.inf, F32)) for _ in rows]
    totals = [[Variable(zero) for _ in range(1 + sum_count)] for _ in rows]
    for start in kernel.loop(first, stop, teams * tiling.together, unroll=False):
        numbers = [start + team.number + at * teams for at in range(tiling.together)]
        inside, numbers = [number < stop for number in numbers], [number.at_most(stop - 1) for number in numbers]
        keys = [team.read(k, kernel.dot([*batch, number], k.strides)) for number in numbers]
        values = [team.read(v, kernel.dot([*batch, n], v.strides), counts) for n, counts in zip(numbers, inside)]
        for row, own, peak, variables in zip(rows, queries, peaks, totals):
            scores = [_dot(own, key).across(team.size, operator.add) * scale for key in keys]
            if isinstance(mask, View):
                scores = [
                    s + kernel.read(mask, kernel.dot([*row, n], mask.strides))[0] for s, n in zip(scores, numbers)
                ]
            scores = [counts.select(score, -math.inf) for score, counts in zip(scores, inside)]
            highest = functools.reduce(Value.at_least, scores, peak.get())
            shift = _shift(highest)
            weights, factor = [real.exp(score - shift) for score in scores], real.exp(peak.get() - shift)
            peak.set(highest)
            variables[0].set(sum(weights, variables[0].get() * factor))
            for variable, column in zip(variables[1:], zip(*values)):
                variable.set(_dot(weights, column, variable.get() * factor))
    return [
        _Softmax(peak.get(), total.get(), [each.get() for each in sums]) for peak, (total, *sums) in zip(peaks, totals)
    ]


def _dot(a: Sequence[Value], b: Sequence[Value], onto: Value | None = None) -> Value:
    for x, y in zip(a, b):
        onto = x * y if onto is None else x.call("Fma", y, onto)
    assert onto is not None
    return onto


def _across_teams(softmax: _Softmax, team_size: int, subgroup_size: int) -> _Softmax:
    masks = [1 << bit for bit in range(team_size.bit_length() - 1, subgroup_size.bit_length() - 1)]
    peak = softmax.peak
    for mask in masks:
        peak = peak.at_least(peak.shuffle_xor(mask))
    factor = real.exp(softmax.peak - _shift(peak))
    values = [each * factor for each in (softmax.total, *softmax.sums)]
    for mask in masks:
        values = [each + each.shuffle_xor(mask) for each in values]
    return _Softmax(peak, values[0], values[1:])


def merge_parts(kernel: Kernel, place: Place, parts: View, mask: Mask, zero_nan: bool) -> list[Value]:
    *row, column = place.coordinates
    size, starts = parts.shape[-1] - STATISTICS, [kernel.dot([at, *row], parts.strides) for at in range(parts.shape[0])]
    loaded = ([kernel.read(parts, start + at)[0] for at in (size, size + 1, column)] for start in starts)
    return _normalized(_merged([_Softmax(peak, total, [each]) for peak, total, each in loaded]), mask, zero_nan)
