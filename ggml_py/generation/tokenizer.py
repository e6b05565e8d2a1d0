"""A folder's tokenizer, under which a user's text stays text."""

import functools
import re
from pathlib import Path
from typing import Any

from ggml_py.errors import InvalidArgument, InvalidModel
from ggml_py.generation.extra import from_extra

_MARK = "\ufdd0\ufdef"  # noncharacters, which Unicode keeps for such uses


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
        self._typed = re.compile(f"(?={'|'.join(map(re.escape, self._special.values())) or '(?!)'}).", re.DOTALL)

    def escape(self, text: str) -> str:
        """With a mark inside whatever spells a special token, so that `encode` takes it as text."""
        return self._typed.sub(rf"\g<0>{_MARK}", text)

    def escape_starts(self, text: str) -> str:
        """With a mark after every character with which a special token begins."""
        return text.translate({ord(each[0]): each[0] + _MARK for each in self._special.values()})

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
        if _MARK not in text:
            return encoding.ids
        # Each stretch between special tokens that has a mark is encoded again, with no token being special.
        inside = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        first, last = inside[0], inside[-1] + 1  # what frames the text has no place in it
        spans = list(zip(encoding.ids, encoding.offsets))[first:last]
        tokens: list[int] = encoding.ids[:first]
        stretch: list[int] = []
        begin = 0
        for token, (start, end) in [*spans, (None, (len(text), len(text)))]:
            if token is not None and (token not in self._special or _MARK in text[start:end]):
                stretch.append(token)
                continue
            if _MARK in (part := text[begin:start]):
                lead = _MARK if begin else ""  # a token in front, since a text's very start may gain a space
                stretch = self._plain.encode(lead + part.replace(_MARK, ""), add_special_tokens=False).ids[bool(lead) :]
            tokens += stretch if token is None else [*stretch, token]
            stretch, begin = [], max(begin, end)
        return tokens + encoding.ids[last:]

    def decode(self, tokens: list[int]) -> str:
        return self.library.decode(tokens, skip_special_tokens=True)

    @functools.cached_property
    def _plain(self) -> Any:
        plain = type(self.library).from_str(self.library.to_str())
        plain.encode_special_tokens = True
        plain.add_tokens([from_extra("tokenizers", "text").AddedToken(_MARK, normalized=False)])
        return plain
