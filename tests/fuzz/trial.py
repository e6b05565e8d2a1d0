"""One damaged file, loaded and run."""

import random
import signal
from typing import NamedTuple

import numpy as np
from mutations import damaged_array, damaged_bytes, damaged_gguf_number, damaged_model

import ggml_py as gg

KINDS = {"operator": 64, "graph": 8, "composed": 16, "gguf": 12}  # how often each is drawn
LOOP_SECONDS = 0.2  # of processor time, after which a run is asked to stop: a damaged loop may well be endless


class Trial(NamedTuple):
    content: bytes
    runs: list[dict]


def draw(originals, seed):
    choices = random.Random(seed)
    (kind,) = choices.choices(list(KINDS), list(KINDS.values()))
    content, runs = original = choices.choice(originals[kind])
    damages = [damaged_bytes, *([damaged_gguf_number] if kind == "gguf" else [damaged_model] * 7)]
    while content == original.content:
        content = choices.choice(damages)(choices, content)
    feeds = dict(runs[0])
    for name in choices.sample(sorted(feeds), min(len(feeds), 1)):
        feeds[name] = damaged_array(choices, feeds[name])
    return Trial(content, [*runs, feeds])


def outcome(path, runs, device):
    """How far the file gets. Raises whatever is no refusal."""
    reached = "refused at load"
    try:
        if path.read_bytes().startswith(b"GGUF"):
            for tensor in gg.GGUF(path).load(gg.Backend(device)).values():
                tensor.numpy()
        with gg.InferenceSession(path, device=device, threads=1) as session:
            reached = "refused at run"
            for feeds in runs:
                reached = "result" if gives_result(session, feeds) else reached
    except gg.Error as error:
        _check_error(error)
    return reached


def gives_result(session, feeds):
    options = gg.RunOptions()
    signal.signal(signal.SIGVTALRM, lambda *_: setattr(options, "terminate", True))
    signal.setitimer(signal.ITIMER_VIRTUAL, LOOP_SECONDS)
    try:
        results = session.run(None, feeds, options)
    except gg.Error as error:
        _check_error(error)
        return False
    assert all(each is None or isinstance(each, (np.ndarray, list, dict)) for each in results)
    return True


def _check_error(error):
    if isinstance(error, gg.InternalError):
        raise error
    assert str(error).replace("\n", "").isprintable(), "the message could steer a terminal"
