"""Not trying a mode on every call, once several calls in a row have had to be repeated in a safer one."""

from ggml_py.compiler.modes import Mode

MAX_MISSES = 3  # calls in a row that needed a safer mode, before the next ones start with it
LONGEST_BACKOFF = 256  # calls that do so, before the usual mode is tried again


class Backoff:
    def __init__(self) -> None:
        self._safer, self._misses, self._calls_left = Mode.SAFE, 0, 0

    def first_mode(self, usual: Mode) -> Mode:
        return self._safer if self._calls_left else usual

    def record(self, first: Mode, last: Mode) -> None:
        """Of one call: the mode that it started in, and the one that served it."""
        if calls_left := self._calls_left:
            self._safer, self._calls_left = last, calls_left - 1
        elif last == first:
            self._misses = 0
        else:
            self._safer, self._misses = last, self._misses + 1
            self._calls_left = min(2 ** min(self._misses, 16), LONGEST_BACKOFF) if self._misses >= MAX_MISSES else 0
