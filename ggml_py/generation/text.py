"""Text from tokens as they come, in whole characters, up to a stop string."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """A token's text may depend on the one before it, so each is decoded after those that gave the last piece."""

    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str], before: Sequence[int] = ()) -> None:
        self.has_stopped = False
        self._decode, self._stops = decode, stops
        self._done, self._waiting = list(before), list[int]()
        self._held = ""  # what may be the start of a stop string

    def add(self, tokens: list[int], is_last: bool) -> str:
        text = self._held + self._whole_characters(tokens, is_last)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(found)]
        starts = (
            at
            for stop in self._stops
            for at in range(max(len(text) - len(stop) + 1, 0), len(text))
            if not is_last and stop.startswith(text[at:])
        )
        safe = min(starts, default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def _whole_characters(self, tokens: list[int], is_last: bool) -> str:
        self._waiting += tokens
        new = self._decode(self._done + self._waiting)
        if new.endswith(_INCOMPLETE) and not is_last:
            return ""
        new = new.rstrip(_INCOMPLETE)[len(self._decode(self._done)) :]
        if new:
            self._done, self._waiting = self._waiting, []
        return new
