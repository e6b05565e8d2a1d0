"""A folder's tokenizer, under which a user's text stays text."""

import functools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ggml_py.errors import InvalidArgument, InvalidModel
from ggml_py.generation.extra import from_extra

MARK = "\ufdd0\ufdef"  # noncharacters, which Unicode keeps for such uses


class Tokenizer:
    def __init__(self, path: Path) -> None:
        tokenizers = from_extra("tokenizers", "text")
        try:
            self.library: Any = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise InvalidModel(f"cannot read the tokenizer {str(path)!r}: {error}") from error
        self.library.no_truncation()
        self.library.no_padding()
        added = self.library.get_added_tokens_decoder()
        self._special = {token: each.content for token, each in added.items() if each.special}
        self._typed = re.compile(f"(?={_any_of(self._special.values())}).", re.DOTALL)

    def escape(self, text: str) -> str:
        """With a mark inside whatever spells a special token, so that `encode` takes it as text."""
        return self._typed.sub(rf"\g<0>{MARK}", text)

    def escaping_starts(self, spared: Iterable[str]) -> Callable[[str], str]:
        """Puts a mark after each character that begins a special token, but not in spared words that cannot."""
        special = self._special.values()
        beginnings = tuple({each[:length] for each in special for length in range(1, len(each))})
        words = sorted({each for each in spared if each and not each.endswith(beginnings)}, key=len, reverse=True)
        pattern = re.compile(f"{_any_of(words)}|({_any_of({each[0] for each in special})})")
        return functools.partial(pattern.sub, lambda match: match[0] + MARK if match[1] else match[0])

    def count_special(self, text: str) -> int:
        return len(self._typed.findall(text))

    def special_stops(self, stops: list[str]) -> list[int]:
        """The special tokens that these spell. Decoded text lacks them, so they must be found as tokens."""
        for stop in stops:
            if self.count_special(stop) and stop not in self._special.values():
                raise InvalidArgument(f"the stop string {stop!r} has more than a special token; give that one alone")
        return [token for token, content in self._special.items() if content in stops]

    def encode(self, text: str, *, framed: bool) -> list[int]:
        """`framed` adds the tokens with which the tokenizer begins any text."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"the text is not valid Unicode: it has {text[error.start]!a}") from None
        encoding = self.library.encode(text, add_special_tokens=framed)
        inside = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        if not inside:
            return encoding.ids
        # A stretch between special tokens is encoded again if it has a mark, or was normalised into a special token.
        first, last = inside[0], inside[-1] + 1  # what frames the text has no place in it
        spans = list(zip(encoding.ids, encoding.offsets))[first:last]
        tokens: list[int] = encoding.ids[:first]
        stretch: list[int] = []
        begin = 0
        for token, (start, end) in [*spans, (None, (len(text), len(text)))]:
            if token is not None and not (token in self._special and self._special[token] in text[start:end]):
                stretch.append(token)
                continue
            if MARK in (part := text[begin:start]) or not self._special.keys().isdisjoint(stretch):
                stretch = self._as_plain_text(part, is_first=not begin)
            tokens += stretch if token is None else [*stretch, token]
            stretch, begin = [], max(begin, end)
        return tokens + encoding.ids[last:]

    def decode(self, tokens: list[int]) -> str:
        return self.library.decode(tokens, skip_special_tokens=True)

    def _as_plain_text(self, text: str, is_first: bool) -> list[int]:
        lead = "" if is_first else MARK  # a token in front, since a text's very start may gain a space
        tokens = self._plain.encode(lead + text.replace(MARK, ""), add_special_tokens=False).ids
        if not self._special.keys().isdisjoint(tokens):  # a Unigram model has them among its own pieces
            tokens = self._plain.encode(lead + text, add_special_tokens=False).ids
        mark = self._plain.token_to_id(MARK)
        return [each for each in tokens if each != mark]

    @functools.cached_property
    def _plain(self) -> Any:
        plain = type(self.library).from_str(self.library.to_str())
        plain.encode_special_tokens = True
        plain.add_tokens([from_extra("tokenizers", "text").AddedToken(MARK, normalized=False)])
        return plain


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, words)) or "(?!)"
