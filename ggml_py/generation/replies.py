"""What a call gives: a stream of pieces, and for each prompt a reply that fills as the stream is read."""

from __future__ import annotations

from collections.abc import Collection, Generator
from typing import Any, Literal

from ggml_py.generation.text import TextStream


class Reply:
    """`tokens` lack the one that ends the sequence. `cached_tokens` of the prompt did not have to be read again."""

    def __init__(
        self, prompt: list[int], limit: int | None, ends: Collection[int], text: TextStream | None, gives_text: bool
    ) -> None:
        self.prompt, self.cached_tokens, self.text = prompt, 0, ""
        self.tokens: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = "length" if limit == 0 else None
        self.limit, self._ends, self._text, self._gives_text = limit, ends, text, gives_text

    def add(self, token: int) -> str | int | None:
        """The piece to pass on, if there is one."""
        is_end = token in self._ends
        if is_end:
            self.finish_reason = "stop"
        else:
            self.tokens.append(token)
            if len(self.tokens) == self.limit:
                self.finish_reason = "length"
        if self._text:
            piece = self._text.add([] if is_end else [token], is_last=bool(self.finish_reason))
            if self._text.has_stopped:
                self.finish_reason = "stop"
            if self._gives_text:
                self.text += piece
                return piece or None
        return None if is_end else token


class Stream:
    """An iterator of text or of token ids. For a batch, each comes in a pair, after its prompt's position.

    Closing it, or dropping it, frees its cache.
    """

    def __init__(self, pieces: Generator[tuple[int, Any], None, None], replies: list[Reply], is_batch: bool) -> None:
        self.replies, self._pieces, self._is_batch = replies, pieces, is_batch

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Any:
        pair = next(self._pieces)
        return pair if self._is_batch else pair[1]

    def close(self) -> None:
        self._pieces.close()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
