"""Keeps `fork` and the end of the process out of other threads' work.

A child forked in mid-run would inherit locks that nobody will release, ours and those of native libraries. An exit in
mid-run would tear those libraries down under a daemon thread. So each thread holds a lock of its own while it works,
and both events first take all of these.
"""

import atexit
import logging  # noqa: F401
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Generic, TypeVar

from ggml_py import system

_PATIENCE_AT_EXIT = 30  # seconds

Value = TypeVar("Value")

_gate = threading.RLock()
_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_pauses: list[ExitStack] = []


class _ThisThread(threading.local):
    lock: Any

    def __getattr__(self, name: str) -> Any:
        lock = threading.RLock()
        with _gate:
            _locks.add(lock)
        self.lock = lock
        return lock


_this_thread = _ThisThread()


def busy() -> AbstractContextManager[object]:
    """Hold this around native work, and outside any other lock."""
    lock = _this_thread.lock
    if _pauses and not lock._is_owned():
        with _gate:  # locks are not fair: a thread that runs without a break would never give its own up
            pass
    return lock


class Job(Generic[Value]):
    """Work that any thread may wait for. Ctrl-C can leave a `Future` locked for good, since its lock is in Python."""

    def __init__(self, work: Callable[[], Value]) -> None:
        self.error: BaseException | None = None
        self._work, self._pending = work, threading.Lock()
        self._pending.acquire()

    def do(self) -> None:
        try:
            self._value = self._work()
        except BaseException as error:
            self.error = error
        finally:
            del self._work
            self._pending.release()

    def wait(self) -> BaseException | None:
        """Gives what the work raised."""
        with self._pending:
            return self.error

    def result(self) -> Value:
        with self._pending:
            if self.error:
                raise self.error
            return self._value


class Helpers:
    """Threads that work for a busy thread, which waits for them. A pause must therefore let them go on."""

    def __init__(self, count: int, name: str) -> None:
        self._pool = ThreadPoolExecutor(count, f"ggml_py {name}", self._exempt)

    @staticmethod
    def _exempt() -> None:
        _this_thread.lock = threading.RLock()
        _this_thread.lock.acquire()

    def submit(self, work: Callable[[], Value]) -> Job[Value]:
        job = Job(work)
        try:
            self._pool.submit(job.do)
        except RuntimeError:  # the main thread has ended, or there is no room for another
            job = Job(work)  # the first may still be in the queue
            job.do()
        return job

    def close(self) -> None:
        self._pool.shutdown()


def _pause(patience: float = -1) -> None:
    held = ExitStack()
    held.enter_context(_gate)
    _pauses.append(held)
    for lock in list(_locks):
        if lock.acquire(timeout=patience):
            held.callback(lock.release)


def _resume() -> None:
    _pauses.pop().close()


class _PauseForGood:
    """atexit drops this once every handler has run. Until then one may still wait for a daemon thread's results."""

    is_exiting = False  # multiprocessing drops the handlers in a new worker, too

    def __call__(self) -> None:
        self.is_exiting = True

    def __del__(self) -> None:
        if self.is_exiting:
            _pause(_PATIENCE_AT_EXIT)


# The last to register goes first. Busy threads need the locks that logging and concurrent.futures take for a fork.
system.at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume)
atexit.register(_PauseForGood())
