"""Which keys an attention kernel's query sees."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ggml_py.backends.vulkan.epilogue import Term, begin_terms
from ggml_py.backends.vulkan.kernel import Kernel
from ggml_py.backends.vulkan.values import I32, Value
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import Dim, ceil_div, divides, product


class Causal(NamedTuple):
    """The attributes of `causal_attention`, and its shifts with the result's batch axes."""

    offset: Dim
    window: int
    shifts: View | None

    def last_key(self, kernel: Kernel, batch: Sequence[Any], query: Any) -> Value:
        """It may lie outside the keys. `batch` are coordinates."""
        last = kernel.value(query + kernel.size(self.offset))
        if self.shifts:
            (shift,) = kernel.read(self.shifts, kernel.dot(batch, self.shifts.strides))
            return last + shift.at_least(-(1 << 30)).at_most(1 << 30).to(I32)
        return last

    def keys_seen(self, last: Value, count: Any) -> tuple[Value, Value]:
        """The first, and the one after the last."""
        return (last - (self.window - 1)).at_least(0) if self.window else last.like(0), (last + 1).at_most(count)


class Bias(NamedTuple):
    """What is added to the scores. Its views may divide the scores' axes further."""

    terms: tuple[Term, ...]
    first_query: int  # the first of the axes that make up the queries
    first_key: int

    def read(self, kernel: Kernel, batch: Value, query: Value, keys: Sequence[Value], run: int) -> list[Value]:
        """The keys come in aligned runs of neighbours. Those past the end repeat the last."""
        shape = next(term.detail.shape for term in self.terms if term.op == "load")
        width, count = run if divides(run, shape[-1]) else 1, kernel.size(product(shape[self.first_key :]))
        axes = range(self.first_query), range(self.first_query, self.first_key), range(self.first_key, len(shape))

        def offset(key: Value, view: View) -> Any:
            return sum(kernel.offset(view, each, index) for each, index in zip(axes, (batch, query, key)))

        places = (functools.partial(offset, key.at_most(count - width)) for key in keys[::width])
        return [bias for place in places for bias in begin_terms(kernel, self.terms, place, -1, width)(())]


Mask = View | Causal | None  # a view is added to the scores
FlashMask = Bias | Causal | None


class QueryBlock:
    """One workgroup's queries in flash attention. The operands have the result's batch axes."""

    def __init__(self, kernel: Kernel, group: Value, size: int, q: View, k: View, mask: FlashMask) -> None:
        self._kernel, self._size, self._mask, self._batch_shape = kernel, size, mask, q.shape[:-2]
        self.count, self.key_count, self._keys = kernel.size(q.shape[-2]), kernel.size(k.shape[-2]), k.shape[-2]
        down = ceil_div(self.count, size)
        self.first, self.batch = group % down * size, group // down
        if isinstance(mask, Causal):  # the last queries take longest, so they start first
            count = kernel.size(product(self._batch_shape))
            block, batch = down - 1 - group // count, group % count
            self.first, self.batch = block * size, (block < 0).select(count, batch)

    def keys_seen(self, step: int) -> tuple[Value, Value]:
        """By any of the queries: where the first block of `step` keys begins, and where they end. Ask this first."""
        kernel, mask = self._kernel, self._mask
        self._has_part_block = not divides(step, self._keys)
        if not isinstance(mask, Causal):
            return kernel.value(0), kernel.value(self.key_count)
        self._last = last = mask.last_key(kernel, kernel.unravel(self.batch, self._batch_shape), self.first)
        others = (self.count - self.first).at_most(self._size) - 1
        (first, _), (_, stop) = (mask.keys_seen(each, self.key_count) for each in (last, last + others))
        return first // step * step, stop

    def may_mask(self, first_key: Value, count: int) -> Value | None:
        """Whether `masked` may change a score of these keys. None if it always may."""
        if isinstance(mask := self._mask, Bias):
            return None
        if not mask:
            return first_key + count > self.key_count
        reaches_end = first_key + count > mask.keys_seen(self._last, self.key_count)[1]
        return reaches_end | (first_key < mask.keys_seen(self._last + (self._size - 1), self.key_count)[0])

    def masked(self, row: Value, keys: list[Value], scores: list[Value], run: int = 1) -> list[Value]:
        """One query's scores. The keys come in aligned runs of neighbours."""
        kernel, mask = self._kernel, self._mask
        if isinstance(mask, Causal):
            first, stop = mask.keys_seen(self._last + row, self.key_count)
            are_seen = ((key >= first) & (key < stop) if mask.window else key < stop for key in keys)
            return [is_seen.select(score, -math.inf) for is_seen, score in zip(are_seen, scores)]
        if mask:
            biases = mask.read(kernel, self.batch, (self.first + row).at_most(self.count - 1), keys, run)
            scores = [score + bias for score, bias in zip(scores, biases)]
        if not self._has_part_block:
            return scores
        return [(key < self.key_count).select(score, -math.inf) for key, score in zip(keys, scores)]
