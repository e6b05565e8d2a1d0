"""The loop that takes prompts to their ends, a token for each row at a time."""

from collections import deque
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from ggml_py.errors import InvalidModel, Unsupported
from ggml_py.generation.batch import Batch
from ggml_py.generation.embedder import Embedder
from ggml_py.generation.layout import EMBEDDINGS, State
from ggml_py.generation.options import GenerationOptions
from ggml_py.generation.replies import Reply
from ggml_py.generation.sampler import Sampler
from ggml_py.generation.session import VOCABULARY, DecoderSession, size_output
from ggml_py.onnx.value_types import TensorType

_AHEAD = 256  # positions that a cache has room for after the prompt, at first
Pieces = Generator[tuple[int, Any], None, None]


class Decoder:
    def __init__(
        self, path: Path, embedder: Path | None, context: int | None, head_size: int | None, **settings: Any
    ) -> None:
        self.session = DecoderSession(path, **settings)
        self._layout = layout = self.session.layout
        self.context = min(filter(None, (context, layout.most_positions)), default=None)
        self._embedder = None
        if wanted := [name for name in EMBEDDINGS if name in layout.inputs]:
            if not embedder:
                raise InvalidModel(
                    f"{str(path)!r} takes {wanted[0]}, and its folder has no model that makes them from tokens: "
                    "embed_tokens.onnx, or the embedding that genai_config.json names"
                )
            self._embedder = Embedder(embedder, wanted, **settings)
        self._states = self._sized_states(head_size)
        declared = layout.logits.type.shape if isinstance(layout.logits.type, TensorType) else None
        last = declared[-1] if declared else None
        self.vocabulary: int = last if isinstance(last, int) else self._size(VOCABULARY, self._states)
        self._idle: deque[Batch] = deque(maxlen=1)  # the last conversation. A stream takes it, so no two share it.

    def close(self) -> None:
        self._idle.clear()
        self.session.close()
        if self._embedder:
            self._embedder.session.close()

    def pieces(self, replies: Sequence[Reply], options: GenerationOptions) -> Pieces:
        """Each reply's position and its next piece."""
        live = [(row, reply) for row, reply in enumerate(replies) if not reply.finish_reason]
        fits = self._layout.padding or len({len(reply.prompt) for reply in replies}) == 1
        short = self._layout.longest_short  # the longest row would choose the rotary tables for all
        are_short = not short or all(reply.limit and len(reply.prompt) + reply.limit <= short for _, reply in live)
        is_one_batch = live and fits and are_short and self._layout.takes_batches
        for group in [live] if is_one_batch else [[each] for each in live]:
            yield from self._decode(group, options, is_conversation=len(replies) == 1)

    def _decode(self, group: list[tuple[int, Reply]], options: GenerationOptions, *, is_conversation: bool) -> Pieces:
        batch, is_alone = self._last_conversation() if is_conversation else self._batch(self._states), len(group) == 1
        self._prefill(batch, [reply for _, reply in group], options)
        sampler = Sampler(options, self.vocabulary, [reply.prompt for _, reply in group])
        tokens = [reply.prompt[-1] for _, reply in group]
        while True:
            tokens = sampler.step(batch, tokens)
            pieces = [(row, reply.add(token)) for (row, reply), token in zip(group, tokens) if not reply.finish_reason]
            live = [at for at, (_, reply) in enumerate(group) if not reply.finish_reason]
            if is_conversation and not live:  # now, since the caller need not come back after the last piece
                self._idle.append(batch)
            yield from ((row, piece) for row, piece in pieces if piece is not None)
            if not live:
                return
            if is_alone and batch.length == self._layout.longest_short:  # the cached keys need the other tables now
                batch.prefill(list(batch.tokens[0]), _AHEAD)
            if batch.length == self.context:  # a row that has ended goes on idly, until it would leave the context
                rows = batch.rows()
                batch.load([rows[at] for at in live])
                sampler.keep(live)
                group, tokens = [group[at] for at in live], [tokens[at] for at in live]

    def _last_conversation(self) -> Batch:
        try:
            return self._idle.pop()
        except IndexError:
            return self._batch(self._states)

    def _prefill(self, batch: Batch, replies: list[Reply], options: GenerationOptions) -> None:
        """With all but each prompt's last token. Prompts go one by one, so that no state ever reads padding."""
        ahead, rows = min(options.max_tokens or _AHEAD, _AHEAD), []
        for reply in replies:
            reply.cached_tokens = batch.prefill(reply.prompt[:-1], ahead)
            if len(replies) == 1:
                return
            rows += batch.rows()
        batch.load(rows, ahead)

    def _batch(self, states: Sequence[State]) -> Batch:
        return Batch(self.session, self._embedder, states, self.context)

    def _size(self, output: str, states: Sequence[State]) -> int:
        """A trace tells it; nothing is computed."""
        return int(self._batch(states).peek(output)[0])

    def _sized_states(self, head_size: int | None) -> list[State]:
        states = self._layout.states
        for name, (_, divisor) in self._layout.head_sizes.items():
            size = self._size(size_output(name), [each for each in states if not each.unknown_axes]) // divisor
            states = [_with_head_size(each, size) if each.shape[-1] == name else each for each in states]
        states = [_with_head_size(each, head_size) for each in states] if head_size else states
        if unsized := next((each for each in states if each.unknown_axes), None):
            raise Unsupported(f"the sizes of the cache {unsized.past!r} are not known: {list(unsized.shape)}")
        return states


def _with_head_size(state: State, size: int) -> State:
    return state._replace(shape=(*state.shape[:-1], size)) if state.unknown_axes == [len(state.shape) - 1] else state
