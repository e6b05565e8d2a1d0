"""llama.cpp's own benchmark. Build it with `-DGGML_VULKAN=ON`, or take Debian's llama.cpp-tools and
libggml0-backend-vulkan."""

import json
import statistics
import subprocess
from collections.abc import Sequence
from pathlib import Path

_COMPILING_REPEATS = 2  # on a GPU, the first ones compile kernels
_TIMED_REPEATS = 3


class LlamaBench:
    def __init__(self, program: Path, model: Path, on_gpu: bool, threads: int | None) -> None:
        self._dropped = _COMPILING_REPEATS if on_gpu else 0
        self._command = [str(program.absolute()), "-m", str(model.absolute()), "-o", "json", "-fa", "on"]
        self._command += ["-r", str(self._dropped + _TIMED_REPEATS)]
        self._command += [] if on_gpu else ["-ngl", "0", "-dev", "none"]
        self._command += ["-t", str(threads)] if threads else []

    def decoding(self, depths: Sequence[int], steps: int) -> dict[int, float]:
        """Tokens a second, by the number that are cached."""
        return self._rates("n_depth", "-p", "0", "-n", str(steps), "-d", ",".join(map(str, depths)))

    def prompts(self, lengths: Sequence[int]) -> dict[int, float]:
        return self._rates("n_prompt", "-n", "0", "-p", ",".join(map(str, lengths)))

    def _rates(self, key: str, *arguments: str) -> dict[int, float]:
        done = subprocess.run([*self._command, *arguments], capture_output=True, text=True)
        if done.returncode:
            print(f"llama-bench failed: {done.stderr[-500:]}")
            return {}
        return {test[key]: statistics.median(test["samples_ts"][self._dropped :]) for test in json.loads(done.stdout)}
