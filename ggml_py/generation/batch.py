"""Some rows of tokens that a decoder has read, with their caches and states on its device."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ggml_py.generation.embedder import Embedder
from ggml_py.generation.layout import State
from ggml_py.generation.session import DecoderSession
from ggml_py.ir.sizes import round_up
from ggml_py.onnx.ortvalue import OrtValue

CHUNK = 512  # tokens of a prompt in one run
_ROOM_STEP = 256  # positions


class Row(NamedTuple):
    """One row of a batch, on the host."""

    tokens: list[int]
    arrays: list[np.ndarray]  # one for each state, with no padding


class Batch:
    """It starts as one empty row."""

    def __init__(
        self, session: DecoderSession, embedder: Embedder | None, states: Sequence[State], context: int | None
    ) -> None:
        self.session, self._embedder, self._states, self._context = session, embedder, states, context
        self._layout = session.layout
        self._growing = [(at, each.past) for at, each in enumerate(states) if not each.is_shared]
        self._has_room = any(each.is_shared and each.length_axis is not None for each in states)
        self._binding = session.io_binding()
        self._least_width = 0  # of the mask, so that every chunk of a long sequence takes the long rotary tables
        self.load([self._empty_row()])

    @property
    def length(self) -> int:
        """Of the longest row."""
        return max(map(len, self.tokens))

    def load(self, rows: Sequence[Row], ahead: int = 1) -> None:
        """Hold these rows, with room for so many more positions."""
        self.tokens = [list(row.tokens) for row in rows]
        room = int(round_up(self.length + ahead, _ROOM_STEP))
        self._room = min(room, self._context or room)
        self._values = [
            OrtValue(self._joined(state, [row.arrays[at] for row in rows]), "gpu")
            for at, state in enumerate(self._states)
        ]
        self._bound: tuple[Any, ...] | None = None

    def rows(self) -> list[Row]:
        """Copies, since a view would keep all of a cache's room."""
        pairs = [(state, value.numpy()) for state, value in zip(self._states, self._values)]
        return [
            Row(list(tokens), [array[self._part(state, array, row, len(tokens))].copy() for state, array in pairs])
            for row, tokens in enumerate(self.tokens)
        ]

    def prefill(self, tokens: list[int], ahead: int) -> int:
        """Make the one row hold these tokens. Returns how many of them it held already."""
        (held,) = self.tokens
        kept = next((at for at, (old, new) in enumerate(zip(held, tokens)) if old != new), min(len(held), len(tokens)))
        if not self._states:
            self.tokens = [list(tokens)]
            return 0
        short = self._layout.longest_short
        if self._least_width != (least_width := short + 1 if short and len(tokens) >= short else 0):
            self._least_width, kept = least_width, 0
        if kept == 1 or not self._layout.resumes or (kept < len(held) and not self._can_rewind()):
            kept = 0  # a cache of one position would need a plan of its own
        if kept < len(held):
            self._rewind(kept)
        self._reserve(len(tokens) - kept + ahead)
        if rest := tokens[kept:]:
            # Chunks are of even sizes, since a last one of a single token would need a plan of its own.
            for chunk in np.array_split(rest, -(len(rest) // -CHUNK) if self._layout.resumes else 1):
                self.run([chunk.tolist()], {})
        return kept

    def run(
        self, tokens: list[list[int]], feeds: Mapping[str, Any], to_host: str | None = None, to_keep: str | None = None
    ) -> list[OrtValue]:
        """Add tokens to each row, and return the named outputs. Without any, the logits are not even computed."""
        self._reserve(len(tokens[0]))
        binding = self._binding
        if self._bound != (bound := (to_host, to_keep, *feeds)):
            self._bind(to_host, to_keep)
            self._bound = bound
        for name, feed in (*self.feeds(tokens).items(), *feeds.items()):
            binding.bind_cpu_input(name, feed)
        self.session.run_with_iobinding(binding)
        outputs = binding.get_outputs()
        for at, past in self._growing:
            self._values[at] = outputs[at]
            binding.bind_ortvalue_input(past, outputs[at])
        for row, new in zip(self.tokens, tokens):
            row += new
        return outputs[len(self._states) :]

    def peek(self, output: str) -> np.ndarray:
        """An output of a first step, which is not taken."""
        states = {state.past: value for state, value in zip(self._states, self._values)}
        return self.session.run([output], self.feeds([[0]]) | states)[0]

    def feeds(self, tokens: list[list[int]]) -> dict[str, Any]:
        """What the model's own inputs take for these new tokens."""
        starts = [len(row) for row in self.tokens]
        if not self._states:
            tokens, starts = [[*old, *new] for old, new in zip(self.tokens, tokens)], [0] * len(starts)
        ids, start = np.array(tokens, np.int64), max(starts)
        end = start + ids.shape[1]
        feeds: dict[str, Any] = self._embedder(ids) if self._embedder else {}
        for name, declared in self._layout.inputs.items():
            match name:
                case "input_ids":
                    feeds[name] = ids
                case "attention_mask":
                    feeds[name] = self._mask(starts, end, declared.dtype)
                case "position_ids":
                    positions = np.add.outer(starts, np.arange(ids.shape[1]))
                    if declared.shape and len(declared.shape) == 3:  # time, height and width, which text has alike
                        count = declared.shape[0]
                        positions = np.stack([positions] * (count if isinstance(count, int) else 3))
                    feeds[name] = positions
                case "cache_position":
                    feeds[name] = np.arange(start, end)
                case "use_cache_branch":
                    feeds[name] = np.array([start > 0])
                case "num_logits_to_keep" | "logits_to_keep":
                    feeds[name] = np.ones([1] * len(declared.shape or ()), np.int64)
                case _:
                    assert name in feeds, "an embedding"
        return feeds

    def _mask(self, starts: list[int], end: int, dtype: np.dtype) -> np.ndarray:
        mask, longest = np.ones((len(starts), max(end, self._least_width)), dtype), max(starts)
        if end < self._least_width:
            mask[:, end:] = 0
        for row, start in enumerate(starts):
            if start < longest:
                gap = longest - start
                mask[row, slice(gap) if self._layout.padding == "left" else slice(-gap, None)] = 0
        return mask

    def _bind(self, to_host: str | None, to_keep: str | None) -> None:
        binding = self._binding
        binding.clear_binding_inputs()
        binding.clear_binding_outputs()
        for state, value in zip(self._states, self._values):
            binding.bind_ortvalue_input(state.past, value)
            if state.is_shared:
                binding.bind_ortvalue_output(state.present, value)
            else:
                binding.bind_output(state.present, "gpu")
        for name, place in ((to_host, "cpu"), (to_keep, "gpu")):
            if name:
                binding.bind_output(name, place)

    def _reserve(self, ahead: int) -> None:
        if self._has_room and self.length + ahead > self._room != self._context:
            self.load(self.rows() if self.length else [self._empty_row()], max(ahead, self.length))

    def _can_rewind(self) -> bool:
        """Not once a state has taken a token in, or a window has evicted one."""
        return all(
            each.length_axis is not None and (not each.is_shared or self.length <= self._capacity(each))
            for each in self._states
        )

    def _rewind(self, length: int) -> None:
        if not length and (self._growing or not self._can_rewind()):
            self.load([self._empty_row()])
        elif self._growing:
            ((tokens, arrays),) = self.rows()
            cut = [np.take(each, range(length), state.length_axis) for state, each in zip(self._states, arrays)]
            self.load([Row(tokens[:length], cut)])
        del self.tokens[0][length:]

    def _capacity(self, state: State) -> int:
        assert state.length_axis is not None
        if not state.is_shared:
            return self.length
        if isinstance(fixed := state.shape[state.length_axis], int):
            return fixed
        return min(max(self._room, state.window), state.window + CHUNK) if state.window else self._room

    def _empty_row(self) -> Row:
        return Row([], [np.zeros(_shape(each, 1, 0), each.dtype) for each in self._states])

    def _joined(self, state: State, parts: list[np.ndarray]) -> np.ndarray:
        length = 0 if state.length_axis is None else self._capacity(state)
        array = np.zeros(_shape(state, len(parts), length), state.dtype)
        for row, (part, tokens) in enumerate(zip(parts, self.tokens)):
            array[self._part(state, array, row, len(tokens))] = part
        return array

    def _part(self, state: State, array: np.ndarray, row: int, length: int) -> tuple[slice, ...]:
        """Where a row of this length lies."""
        part = [slice(None)] * array.ndim
        part[state.batch_axis] = slice(row, row + 1)
        if (axis := state.length_axis) is not None:
            part[axis] = slice(length) if state.is_shared else slice(array.shape[axis] - length, None)
        return tuple(part)


def _shape(state: State, rows: int, length: int) -> list[Any]:
    sizes = {state.batch_axis: rows, state.length_axis: length}
    return [sizes.get(axis, size) for axis, size in enumerate(state.shape)]
