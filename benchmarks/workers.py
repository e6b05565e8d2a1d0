"""Each runtime in a process of its own, so that a crash or a hang costs only its own result."""

import gc
import multiprocessing
import os
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks import zoo
from benchmarks.peers import Variant
from benchmarks.report import Result

SETTLE = 0.1  # seconds, for the threads of the runtime before to stop spinning


class Failure(Exception):
    """A worker raised, died or did not answer in time."""


class Contestant:
    """What lives in the worker: one loaded model and its inputs."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    def load(self, name: str, size: str) -> list[np.ndarray]:
        self.run: Any = None
        gc.collect()
        # The first inputs differ from the checked ones, or a replay that ignores its inputs would pass.
        example, self.feeds = zoo.feeds(name, size, seed=1), zoo.feeds(name, size)
        self.run = self.variant.load(name, example, **self.variant.options)
        self.run(example)
        return self.run(self.feeds)

    def time(self, seconds: float) -> list[float]:
        """The time of each run in a burst. The first of several is dropped: it wakes the device and fills caches."""
        time.sleep(SETTLE)
        marks = [time.perf_counter()]
        while len(marks) < 2 or marks[-1] - marks[0] < seconds:
            self.run(self.feeds)
            marks.append(time.perf_counter())
        times = np.diff(marks).tolist()
        return times[1:] or times

    def explain(self) -> str:
        return str(self.run.func.__self__.explain(self.feeds))


def _serve(role: type, variant: Variant, connection: Connection) -> None:
    contestant = role(variant)
    while True:
        method, arguments = connection.recv()
        try:
            connection.send(getattr(contestant, method)(*arguments))
        except Exception as error:
            if variant.peer == "ggml":
                traceback.print_exc()
            connection.send(Failure(f"{type(error).__name__}: {error}"))


class Worker:
    """Calls the methods of a `role(variant)` in another process, which is started again after a crash."""

    def __init__(self, variant: Variant, timeout: float, role: type = Contestant) -> None:
        self.variant, self._timeout, self._role = variant, timeout, role
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, far_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._role, self.variant, far_end), daemon=True)
        self._process.start()
        far_end.close()

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(self._timeout):
                raise TimeoutError
            answer = self._connection.recv()
        except (EOFError, OSError) as error:
            self.close()
            hung = isinstance(error, TimeoutError)
            answer = Failure(f"no answer in {self._timeout} s" if hung else f"died with code {self._process.exitcode}")
            self._start()
        if isinstance(answer, Failure):
            raise answer
        return answer

    def attempt(self, result: Result, method: str, *arguments: Any) -> Any:
        """A call's answer; or None, with the cause in `result`, once a call for that result has failed."""
        try:
            return None if result.failure else self.call(method, *arguments)
        except Failure as failure:
            result.failure = str(failure)
            return None

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def load_all(workers: list[Worker], results: list[Result], *arguments: Any) -> list[Any]:
    """Loading is not timed, so all do it at once."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda worker, result: worker.attempt(result, "load", *arguments), workers, results))
