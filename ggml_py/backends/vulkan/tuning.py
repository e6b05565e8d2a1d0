"""Which of its candidate configurations a kernel takes: the best guess that fits the registers, or a timed winner."""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeVar

from ggml_py import disk_cache, system
from ggml_py.errors import WriteError

_LEAST_GAIN = 0.03  # of the time: less may be noise


class Configuration(Protocol):
    def registers(self, subgroup_size: int) -> int:
        """For each thread, by estimate."""


Candidate = TypeVar("Candidate", bound=Configuration)


class Choice(NamedTuple):
    problem: str
    configuration: str


class Tuning:
    """One device's winners, which are kept on disk."""

    def __init__(self, device: Hashable) -> None:
        self._key = repr(("tuning", device)).encode()
        self.winners = self._saved()
        self.rank: int | None = None  # of the candidates that are being tried
        self._seconds: dict[Choice, float] = defaultdict(float)

    def _saved(self) -> dict[str, str]:
        return json.loads(disk_cache.read(self._key) or b"{}")

    def preferred(self, problem: str, candidates: Sequence[Candidate]) -> Candidate:
        """`candidates` begin with the best guess."""
        if self.rank is not None:
            return candidates[min(self.rank, len(candidates) - 1)]
        winner = self.winners.get(problem)
        return next((each for each in candidates if repr(each) == winner), candidates[0]) if winner else candidates[0]

    @contextmanager
    def trying(self, rank: int) -> Iterator[dict[Choice, float]]:
        """Plans that are compiled meanwhile take each problem's candidate of this rank. Gives what `explain` times."""
        self.rank, self._seconds = rank, defaultdict(float)
        try:
            yield self._seconds
        finally:
            self.rank = None

    def note(self, choice: Choice | None, seconds: float) -> None:
        if choice and self.rank is not None:
            self._seconds[choice] += seconds

    def keep_winners(self, rounds: Sequence[dict[Choice, float]]) -> dict[str, tuple[float, float]]:
        """From what `trying` gave, rank by rank. Gives each problem's seconds by the best guess, and from now on."""
        timings: dict[str, dict[str, float]] = defaultdict(dict)
        for seconds in rounds:
            for (problem, configuration), each in seconds.items():
                timings[problem][configuration] = min(each, timings[problem].get(configuration, each))
        winners, outcome = self.winners | self._saved(), {}  # another process may have added some
        for problem, times in timings.items():
            guess, best = next(iter(times)), min(times, key=times.__getitem__)
            winners[problem] = best if times[best] < (1 - _LEAST_GAIN) * times[guess] else guess
            outcome[problem] = times[guess], times[winners[problem]]
        self.winners = winners
        disk_cache.write(self._key, json.dumps(winners).encode())
        if not winners.keys() <= self._saved().keys():
            raise WriteError(f"cannot keep the winners in {system.cache_folder()}")
        return outcome
