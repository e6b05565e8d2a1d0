"""Time zoo models on ggml_py and on other runtimes, from numpy to numpy, and check every output.

    python -m benchmarks.compare resnet50:32 minilm:large --device gpu --precision exact fast --peers ort webgpu

The runtimes take turns in short bursts, so that a change in the machine's load falls on all alike.
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks import peers, zoo
from benchmarks.accuracy import TOLERANCE, model_error, reference_session
from benchmarks.report import Result, settings_table, speedups_table, times_table
from benchmarks.workers import Worker, load_all

ROUNDS = 5


def measure(name: str, size: str, workers: list[Worker], seconds: float) -> list[Result]:
    expected = reference_session(zoo.path(name)).run(None, zoo.feeds(name, size))
    results = [Result(f"{name}:{size}", *worker.variant[:3]) for worker in workers]
    for result, outputs in zip(results, load_all(workers, results, name, size)):
        result.error = model_error(name, outputs or [], expected)
    share = seconds / len(workers)
    for _ in range(ROUNDS):
        for worker, result in zip(workers, results):
            if sum(result.seconds) < share:
                result.seconds += worker.attempt(result, "time", share / ROUNDS) or []
    return results


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("cases", nargs="+", metavar="MODEL[:SIZE]", help="SIZE: small (default), large, a batch size, or all as 2x64")
    add("--device", default="auto")
    add("--precision", nargs="*", choices=list(TOLERANCE), default=["exact"], help="none: time only the peers")
    add("--kernels", choices=["auto", "generated", "ggml"], default="auto")
    add("--host", choices=["allow", "forbid"], default="allow")
    add("--threads", type=int, nargs="+", default=[], help="time us and ort with each of these counts")
    add("--peers", nargs="*", choices=list(peers.MODULES), help="default: those that are installed")
    add("--random-weights", action="store_true", help="export the architectures here, without the network")
    add("--seconds", type=float, default=5, help="time to spend timing each case, shared among the runtimes")
    add("--timeout", type=float, default=120, help="seconds that a runtime may take to load and run twice")
    add("--explain", action="store_true", help="also print our steps and their times")
    add("--json", type=Path, metavar="FILE", help="write every result here, again after each case")
    arguments = parser.parse_args()
    try:
        parts = (case.partition(":") for case in arguments.cases)
        arguments.cases = [(zoo.resolve(name, arguments.random_weights), size or "small") for name, _, size in parts]
        for case in arguments.cases:
            zoo.feeds(*case)
    except (ValueError, TypeError) as error:
        parser.error(f"bad model or size: {error}")
    return arguments


def chosen_variants(arguments: argparse.Namespace) -> list[peers.Variant]:
    settings = {"device": arguments.device, "host": arguments.host, "kernels": arguments.kernels}
    ours = [peers.Variant("ggml", p, p, peers.ggml, settings | {"precision": p}) for p in arguments.precision]
    chosen = peers.present(arguments.device) if arguments.peers is None else arguments.peers
    precisions = {"exact", *(arguments.precision or TOLERANCE)}
    theirs = [variant for variant in peers.VARIANTS if variant.peer in chosen and variant.precision in precisions]
    return [
        variant._replace(setting=f"{variant.setting} × {threads}", options=variant.options | {"threads": threads})
        for threads in arguments.threads
        for variant in ours + theirs
        if variant.peer in ("ggml", "ort")
    ] or ours + theirs


def main() -> None:
    arguments = parse_arguments()
    absent = zoo.fetch(name for name, _ in arguments.cases)
    workers = [Worker(variant, arguments.timeout) for variant in chosen_variants(arguments)]
    results: list[Result] = []
    for name, size in arguments.cases:
        if name in absent:
            print(f"{name} could not be fetched: {absent[name]!r}", file=sys.stderr)
            continue
        for worker, result in zip(workers, measure(name, size, workers, arguments.seconds)):
            results.append(result)
            print(f"{result.case} {worker.variant}: {result}", file=sys.stderr)
            if arguments.explain and result.peer == "ggml" and not result.failure:
                print(worker.attempt(result, "explain"), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps([asdict(result) for result in results]))
    for worker in workers:
        worker.close()
    tables = [settings_table] if arguments.threads else [times_table, speedups_table]
    print(*(make(results) for make in tables), sep="\n\n")
    raise SystemExit(bool(absent) or not all(result.is_right for result in results if result.peer == "ggml"))


if __name__ == "__main__":
    main()
