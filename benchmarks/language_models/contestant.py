"""The measurements, as they are made in a runtime's own process."""

import functools
import statistics
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.language_models.decoder import Decoder, room_for, some_tokens
from benchmarks.memory import bytes_of
from benchmarks.peers import Variant

WARM_UP = 3  # steps
_MOST_PROMPTS = 7


class Contestant:
    def __init__(self, variant: Variant) -> None:
        self._variant = variant

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return self._variant.load(**self._variant.options)

    def decoding(self, lengths: Sequence[int], is_shared: bool, steps: int, seconds: float) -> float:
        """Tokens a second. Every step has a length that is new, and all count, as they do in llama-bench."""
        times = self._times(self._warmed_up(lengths, is_shared, steps), steps, seconds)
        return len(lengths) / statistics.fmean(times)

    def prompt(self, length: int, seconds: float) -> float:
        """Tokens a second, once it is compiled."""
        tokens, times = some_tokens(1, length), []
        while len(times) < 2 or (len(times) < _MOST_PROMPTS and sum(times[1:]) < seconds):
            self._decoder.start(room=room_for(length))
            times += self._times(functools.partial(self._decoder.step, tokens), 1, seconds)
        return length / statistics.median(times[1:])

    def logits(self, is_shared: bool, prompt: int) -> np.ndarray:
        """After a prompt, and after each of some steps."""
        self._decoder.start(room=room_for(prompt + 4) if is_shared else 0)
        turns = [some_tokens(1, prompt), *some_tokens(4, 1, seed=1)[:, None]]
        return np.array([self._decoder.step(tokens)[0, -1] for tokens in turns], np.float32)

    def logits_of_rows(self, lengths: Sequence[int]) -> np.ndarray:
        self._decoder.start(lengths, room_for(max(lengths) + 2))
        return np.array([self._decoder.step(some_tokens(len(lengths), 1, seed)) for seed in range(2)], np.float32)

    def memory(self, length: int) -> tuple[int, int]:
        """The peak bytes on the host and on the GPU, for a prompt and some steps. The process must be new."""
        from ggml_py.backends.vulkan.device import Gpu

        held, allocate = [0], Gpu.allocate

        def counted(gpu: Gpu, nbytes: int) -> Any:
            allocation = allocate(gpu, nbytes)
            held.append(held[-1] + nbytes)
            weakref.finalize(allocation.owner, lambda: held.append(held[-1] - nbytes))
            return allocation

        before = bytes_of("VmRSS")
        with mock.patch.object(Gpu, "allocate", counted):
            self.logits(True, length)
        return bytes_of("VmHWM") - before, max(held)

    def profile(self, lengths: Sequence[int], is_shared: bool, steps: int, seconds: float) -> str:
        """A step's time on the host and on the device, and its kernels by kind, each timed alone."""
        step = self._warmed_up(lengths, is_shared, steps + 1)
        with _DeviceClock() as clock:
            totals, on_device = [], []
            while len(totals) < steps and sum(totals) < seconds:
                clock.seconds = 0.0
                totals += self._times(step, 1, seconds)
                on_device.append(clock.seconds)
        host = np.subtract(totals, on_device) * 1e3
        lines = [
            f"host {np.median(host):.3f} ms (least {host.min():.3f}, mean {host.mean():.3f}), "
            f"device {np.median(on_device) * 1e3:.3f} ms, in {len(totals)} steps"
        ]
        kinds = defaultdict(list)
        for each in self._decoder.session._runtime.explain(step):
            kinds[f"{each.where} {each.what}"].append(each.seconds * 1e6)
        kinds["all"] = [each for times in kinds.values() for each in times]
        for kind, times in sorted(kinds.items(), key=lambda item: -sum(item[1]))[:25]:
            lines.append(f"{sum(times):10.1f} µs = {len(times):4} × {statistics.fmean(times):8.1f}  {kind}")
        return "\n".join(lines)

    def _warmed_up(self, lengths: Sequence[int], is_shared: bool, steps: int) -> Callable[[], np.ndarray]:
        """What makes a step, with `lengths` cached at the first."""
        starts = [max(length - WARM_UP, 0) for length in lengths]
        self._decoder.start(starts, room_for(max(starts) + WARM_UP + steps) if is_shared else 0)
        step = functools.partial(self._decoder.step, some_tokens(len(lengths), 1))
        for _ in range(WARM_UP):
            step()
        return step

    def _times(self, step: Callable[[], np.ndarray], most: int, seconds: float) -> list[float]:
        marks = [time.perf_counter()]
        while len(marks) <= most and marks[-1] - marks[0] < seconds:
            logits = step()
            marks.append(time.perf_counter())
        if not np.isfinite(logits).all():
            raise ArithmeticError("the logits are not finite")
        return np.diff(marks).tolist()


class _DeviceClock(ExitStack):
    """Adds up the time in which stages' commands run."""

    def __enter__(self) -> "_DeviceClock":
        from ggml_py.backends.cpu_commands import CpuCommands
        from ggml_py.backends.vulkan.commands import Recorded

        self.seconds = 0.0
        for kind in (CpuCommands, Recorded):
            self.enter_context(mock.patch.object(kind, "run", self._timed(kind.run)))
        return self

    def _timed(self, run: Callable[[Any], None]) -> Callable[[Any], None]:
        def timed(commands: Any) -> None:
            start = time.perf_counter()
            run(commands)
            self.seconds += time.perf_counter() - start

        return timed
