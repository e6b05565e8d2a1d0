"""Tokens per second of a language model, with its cache passed through numpy or kept on the device.

    python -m benchmarks.decoding --device gpu --precision exact fast --peers webgpu

The cache grows with every token, so no step has a shape that was seen before. Every runtime is fed the same tokens,
and its last logits are checked against those of ONNX Runtime on the CPU.
"""

import argparse
import time
from typing import Any

import numpy as np

from benchmarks import peers, zoo
from benchmarks.accuracy import TOLERANCE, reference_session, relative_error
from benchmarks.feeds import Feeds
from benchmarks.peers import Variant
from benchmarks.report import Result, table
from benchmarks.sources import cache_names
from benchmarks.workers import Worker, load_all

ROUNDS = 4


class Decoder:
    """`variant.load` gives a session, and the option `cache_on` names the device that keeps the cache."""

    def __init__(self, variant: Variant) -> None:
        self._open, self._options = variant.load, dict(variant.options)
        self._cache_on = self._options.pop("cache_on", None)

    def load(self, name: str, past: int) -> None:
        feeds = zoo.feeds(name, f"1x1x{past}")
        self._session: Any = self._open(
            name, {key: feeds[key] for key in ("input_ids", "position_ids")}, **self._options
        )
        dtype = np.float16 if self._options.get("half_io") else np.float32
        self._cache: dict[str, Any] = {key: feeds[key].astype(dtype) for key in cache_names(feeds)}
        self._position = past
        self.decode(2)

    def decode(self, count: int) -> tuple[list[float], np.ndarray]:
        """The time of each step, and the last logits."""
        marks = [time.perf_counter()]
        for _ in range(count):
            tokens = {
                "input_ids": np.array([[256 + self._position]]),
                "attention_mask": np.ones((1, self._position + 1), np.int64),
                "position_ids": np.array([[self._position]]),
            }
            logits, *cache = (
                self._bound_step(tokens) if self._cache_on else self._session.run(None, tokens | self._cache)
            )
            self._cache = dict(zip(self._cache, cache))
            self._position += 1
            marks.append(time.perf_counter())
        return np.diff(marks).tolist(), logits

    def _bound_step(self, tokens: Feeds) -> list[Any]:
        binding = self._session.io_binding()
        for key, value in (tokens | self._cache).items():
            (binding.bind_cpu_input if isinstance(value, np.ndarray) else binding.bind_ortvalue_input)(key, value)
        binding.bind_output("output")
        for key in self._cache:
            binding.bind_output(key.replace("past", "present"), self._cache_on)
        self._session.run_with_iobinding(binding)
        logits, *cache = binding.get_outputs()
        return [logits.numpy(), *cache]


def ggml_session(name: str, _: Feeds, **settings: Any) -> Any:
    import ggml_py as gg

    return gg.InferenceSession(zoo.path(name), **settings)


def cpu_session(name: str, _: Feeds) -> Any:
    return reference_session(zoo.path(name))


def variants(device: str, precisions: list[str], chosen: list[str], weights: list[str]) -> list[Variant]:
    """The reference comes first."""
    result = [Variant("ort", "exact", "F32, run", cpu_session, {})]
    for precision in precisions:
        settings = {"device": device, "precision": precision}
        result.append(Variant("ggml", precision, f"{precision}, run", ggml_session, settings))
        result.append(Variant("ggml", precision, f"{precision}, bound", ggml_session, settings | {"cache_on": "gpu"}))
    for kind in weights:
        settings = {"device": device, "weights": kind}
        result.append(Variant("narrow", "fast", f"{kind}, run", ggml_session, settings))
        result.append(Variant("narrow", "fast", f"{kind}, bound", ggml_session, settings | {"cache_on": "gpu"}))
    if "webgpu" in chosen:
        bound, half = {"cache_on": "webgpu"}, {"half": True, "half_io": True}
        result.append(Variant("webgpu", "exact", "F32, run", peers.webgpu_session, {}))
        result.append(Variant("webgpu", "exact", "F32, bound", peers.webgpu_session, bound))
        result.append(Variant("webgpu", "fast", "F16, bound", peers.webgpu_session, bound | half))
    return result


def measure(name: str, past: int, tokens: int, workers: list[Worker]) -> list[Result]:
    results = [Result(f"{past} cached", *worker.variant[:3]) for worker in workers]
    load_all(workers, results, name, past)
    for _ in range(ROUNDS):
        answers = [worker.attempt(result, "decode", -(-tokens // ROUNDS)) for worker, result in zip(workers, results)]
        for result, answer in zip(results, answers):
            if answer and answers[0]:
                result.seconds += answer[0]
                result.error = relative_error(answer[1], answers[0][1])
    return results


def row(result: Result) -> list[str]:
    rate = "–" if result.failure else f"{len(result.seconds) / sum(result.seconds):.1f}"
    if result.peer == "narrow" and not result.failure:
        return [f"ggml {result.setting}", result.case, rate, f"{result.milliseconds:.3f} ms"]
    return [f"{result.peer} {result.setting}", result.case, rate, str(result)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", choices=["smollm2", "gpt2"], default="smollm2")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", nargs="*", choices=list(TOLERANCE), default=["exact"])
    parser.add_argument("--peers", nargs="*", choices=["ort", "webgpu"], default=["ort"], help="ort always runs")
    parser.add_argument("--weights", nargs="*", default=[], help="also in these types; their error is not judged")
    parser.add_argument("--past", nargs="+", type=int, default=[32], help="tokens in the cache at the start")
    parser.add_argument("--tokens", type=int, default=64, help="tokens to decode")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--timeout", type=float, default=120, help="seconds that a runtime may take over one request")
    arguments = parser.parse_args()
    name = zoo.resolve(arguments.model, arguments.random_weights)
    zoo.path(name)
    chosen = variants(arguments.device, arguments.precision, arguments.peers, arguments.weights)
    workers = [Worker(variant, arguments.timeout, Decoder) for variant in chosen]
    results = [result for past in arguments.past for result in measure(name, past, arguments.tokens, workers)]
    for worker in workers:
        worker.close()
    print(table([name, "Start", "Tokens/s", "Median step"], map(row, results)))
    raise SystemExit(not all(result.is_right for result in results if result.peer == "ggml"))


if __name__ == "__main__":
    main()
