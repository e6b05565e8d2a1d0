"""Time the candidates for a model's kernels on this GPU, and keep the fastest for every later run."""

import argparse

from ggml_py import disk_cache
from ggml_py.backends.vulkan.device import gpu_for
from ggml_py.backends.vulkan.tuning import Choice
from ggml_py.cli.model import add_model, complete_feeds, doubting_made_up_inputs, open_session, positive
from ggml_py.cli.report import Report, progress, table
from ggml_py.core.device import find_device
from ggml_py.errors import InvalidArgument
from ggml_py.runtime import first_use
from ggml_py.runtime.runtime import best_device

GAINS_SHOWN = 10
_PROFILES = 3  # of each candidate, whose best counts: the first may include the driver's compiler


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--candidates", type=positive, default=8, help="for each kernel, at most; default: 8")


def main(arguments: argparse.Namespace) -> Report:
    device = best_device() if arguments.device == "auto" else find_device(arguments.device)
    if not device.is_gpu or arguments.kernels == "ggml":
        chosen = "--kernels is ggml" if device.is_gpu else f"the device is {device.name}; name one with --device"
        raise InvalidArgument(f"only a GPU's generated kernels can be tuned, and {chosen}")
    if not disk_cache.is_on():
        raise InvalidArgument("the winners could not be kept, since the disk cache is off (GGML_PY_CACHE)")
    first_use.prepare(gpu := gpu_for(device))  # now, or its kernels would count as the model's
    tuning, rounds = gpu.tuning, list[dict[Choice, float]]()
    for rank in progress(range(arguments.candidates), "tuning"):
        tried = {choice for each in rounds for choice in each}
        with tuning.trying(rank) as seconds, open_session(arguments, device=device, kernels="generated") as session:
            feeds = complete_feeds(session, arguments)
            with doubting_made_up_inputs(arguments):
                for _ in range(_PROFILES):
                    seconds.clear()
                    session.explain(feeds)
                    rounds.append(dict(seconds))
        if seconds.keys() <= tried:
            break  # no kernel has another candidate
    times = {name: (1e3 * before, 1e3 * after) for name, (before, after) in tuning.keep_winners(rounds).items()}
    return _report(device.name, times)


def _report(device: str, times: dict[str, tuple[float, float]]) -> Report:
    ranked = sorted(times.items(), key=lambda each: each[1][1] - each[1][0])
    kernels = [{"kernel": name, "before_ms": before, "after_ms": after} for name, (before, after) in ranked]
    facts = {"device": device, "kernels": kernels}
    if not times:
        return Report(facts, "None of this model's kernels has candidates at these shapes.")
    gains = [(f"{before:.3f}", f"{after:.3f}", name) for name, (before, after) in ranked if after < before]
    before, after = map(sum, zip(*times.values()))
    summary = f"{len(gains)} of {len(times)} kernels got faster on {device}: {before:.3f} ms in all, now {after:.3f}."
    shown = [table("Milliseconds before and after", gains[:GAINS_SHOWN])] if gains else []
    return Report(facts, "\n".join([*shown, summary]))
