"""Damage small models and GGUF files, then load and run them in a child process with capped memory.

Each must give a result or a `gg.Error`. An `InternalError`, any other exception, a crash or a hang is a fault, and its
file is kept.
"""

import argparse
import faulthandler
import multiprocessing
import resource
import signal
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import trial

import ggml_py as gg

SPARE_MEMORY = 512 << 20  # bytes of address space, beyond what a child has once it has run a model
HANG_SECONDS = 20  # of processor time
DEADLOCK_SECONDS = 600
BATCHES = {"cpu": 5000, "gpu": 250}  # lavapipe keeps its kernels in the capped memory, and crashes if that runs out


def work(pipe, originals, seeds, device, folder):
    """Sends the outcome for each seed in turn."""
    warnings.simplefilter("ignore")
    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    content, (feeds, *_) = originals["composed"][0]
    gg.InferenceSession(content, device=device).run(None, feeds)
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + SPARE_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        content, runs = trial.draw(originals, seed)
        (path := folder / "damaged").unlink(missing_ok=True)  # an earlier one may still be mapped
        path.write_bytes(content)
        try:
            pipe.send(trial.outcome(path, runs, device))
        except Exception:
            traceback.print_exc(-6)
            pipe.send("fault: another exception")


def outcomes(originals, seeds, device, folder):
    """A new child takes over after each batch, and from one that died."""
    batch = BATCHES[device]
    spawning = multiprocessing.get_context("spawn")
    while seeds:
        ours, theirs = spawning.Pipe(duplex=False)
        child = spawning.Process(target=work, args=(theirs, originals, seeds[:batch], device, folder), daemon=True)
        child.start()
        theirs.close()
        for seed in seeds[:batch]:
            seeds = seeds[1:]
            if not ours.poll(DEADLOCK_SECONDS):
                child.terminate()
            try:
                yield seed, ours.recv()
            except EOFError:
                child.join()
                yield seed, "fault: hang" if -child.exitcode in (signal.SIGPROF, signal.SIGTERM) else "fault: crash"
                break
        child.join()


def main():
    from originals import originals  # the children need none of what it imports

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed; each mutation has its own")
    parser.add_argument("--device", choices=BATCHES, default="cpu")
    parser.add_argument("--keep", type=Path, default=Path("build/fuzz"), help="where the files of faults go")
    arguments = parser.parse_args()
    counts = Counter()
    with tempfile.TemporaryDirectory() as name:
        folder, seeds = Path(name), range(arguments.first, arguments.first + arguments.count)
        files = originals(folder)
        for seed, outcome in outcomes(files, seeds, arguments.device, folder):
            counts[outcome] += 1
            if outcome.startswith("fault"):
                print(f"seed {seed}: {outcome}", flush=True)
                arguments.keep.mkdir(parents=True, exist_ok=True)
                (arguments.keep / str(seed)).write_bytes(trial.draw(files, seed).content)
    print(f"{counts.total():,} mutations:", ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items()))
    return any(outcome.startswith("fault") for outcome in counts)


if __name__ == "__main__":
    raise SystemExit(main())
