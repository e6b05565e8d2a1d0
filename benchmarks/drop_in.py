"""Time libraries that call onnxruntime, on ggml_py and on ONNX Runtime's CPU provider.

    python -m benchmarks.drop_in [--device D] [NAME...]

Each round starts a process for each runtime in turn. docs/onnxruntime.md says what to install.
"""

import argparse
import statistics

from benchmarks.clients import CLIENTS, SENTENCES, outcome
from benchmarks.report import table


def medians(rounds: list[list[float]]) -> tuple[float, float]:
    """Milliseconds to load and make the first call, and the mean of the later ones, some of which plan again."""
    firsts, later = [each[0] for each in rounds], [statistics.mean(each[1:]) for each in rounds]
    return 1e3 * statistics.median(firsts), 1e3 * statistics.median(later)


def row(name: str, arguments: argparse.Namespace) -> list[str]:
    rounds: dict[str | None, list[list[float]]] = {arguments.device: [], None: []}
    outcome(name, 1)  # fetches the models, so that no round waits for the network
    for _ in range(arguments.rounds):
        for device, times in rounds.items():
            times.append(outcome(name, len(SENTENCES), device, HF_HUB_OFFLINE="1")["seconds"])
    cells = [name]
    for ours, theirs in zip(*map(medians, rounds.values())):
        cells += [f"{ours:,.0f}", f"{theirs:,.0f}", f"{theirs / ours:.2f}"]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CLIENTS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CLIENTS):
        parser.error(f"no client is called {unknown.pop()!r}")
    # Parallel fastembed starts its workers on every call, so its time is that of importing.
    names = arguments.names or [name for name in CLIENTS if name != "fastembed-parallel"]
    beside = "ONNX Runtime", "Times faster"
    print(
        table(["Median ms", "First result", *beside, "Later call", *beside], [row(name, arguments) for name in names])
    )


if __name__ == "__main__":
    main()
