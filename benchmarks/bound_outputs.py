"""A call through IO binding, with the outputs bound to the host and to the device.

python -m benchmarks.bound_outputs minilm:1 yolov8n --device gpu
"""

import argparse
import statistics
import time

import ggml_py as gg
from benchmarks import zoo
from benchmarks.feeds import Feeds
from benchmarks.report import table

ROUNDS, CALLS = 5, 20


def milliseconds(session: gg.InferenceSession, feeds: Feeds, where: str) -> float:
    binding, times = session.io_binding(), []
    for name, value in feeds.items():
        binding.bind_cpu_input(name, value)
    for output in session.get_outputs():
        binding.bind_output(output.name, where)
    for _ in range(CALLS):
        start = time.perf_counter()
        session.run_with_iobinding(binding)
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", metavar="MODEL[:SIZE]")
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--random-weights", action="store_true")
    arguments = parser.parse_args()
    rows = []
    for case in arguments.cases:
        model, _, size = case.partition(":")
        name = zoo.resolve(model, arguments.random_weights)
        with gg.InferenceSession(zoo.path(name), device=arguments.device) as session:
            feeds = zoo.feeds(name, size or "small")
            rounds = [[milliseconds(session, feeds, where) for where in ("cpu", "gpu")] for _ in range(ROUNDS)]
        rows.append([case, *(f"{statistics.median(each):.3f}" for each in zip(*rounds))])
    print(table(["ms", "To the host", "To the device"], rows))


if __name__ == "__main__":
    main()
