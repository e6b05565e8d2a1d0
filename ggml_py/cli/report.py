"""What a subcommand has to say, to scripts and to people."""

import errno
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from typing import Any, NamedTuple, TypeVar, cast

from tqdm import tqdm

from ggml_py import system
from ggml_py.errors import printable

Item = TypeVar("Item")
TICK_SECONDS = 0.5


class Report(NamedTuple):
    facts: dict[str, Any]
    text: str
    passed: bool = True


def show(text: str, end: str = "\n") -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding=system.output_encoding(), errors="backslashreplace")
    try:
        print(text, end=end, flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain
        if system.is_broken_pipe(error):
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
        raise


def table(title: str, rows: Iterable[Iterable[object]]) -> str:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join([printable(title), *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)])


def progress(items: Iterable[Item], what: str) -> Iterable[Item]:
    """With a bar on standard error, if that is a terminal."""
    return tqdm(items, what, leave=False, disable=None)


@contextmanager
def waiting(what: str) -> Iterator[None]:
    """Likewise, a running clock for work that has no steps to count."""
    ended = threading.Event()

    def tick() -> None:
        with tqdm(desc=what, bar_format="{desc}: {elapsed}", leave=False, disable=None, delay=TICK_SECONDS) as clock:
            while not ended.wait(TICK_SECONDS):
                clock.update()

    (ticking := threading.Thread(target=tick)).start()
    try:
        yield
    finally:
        ended.set()
        ticking.join()


def one_line(error: BaseException) -> str:
    first, *rest = map(str.strip, str(error).splitlines() or [type(error).__name__])
    return printable(f"{first} {'; '.join(rest)}".rstrip())
